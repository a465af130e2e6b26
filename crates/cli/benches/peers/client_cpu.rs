//! The client's CPU time for each transaction, against a peer's. It is the whole process's,
//! start-up included.

use shortwire_experiment::statistics::median;
use shortwire_model::units::show_duration;
use shortwire_testbed::{Bed, Certificates, Nsd, Redis, SERVER_IP, Unbound};

use crate::contestant::{SHORTWIRE, number_after, thread_napi};
use crate::summary::{Summary, show_rounded_rate};

const NAMES: usize = 1000;
const SERVER_CPU: &str = "taskset -c 1";

struct Cost {
    cpu_ns: f64,
    per_s: f64,
}

struct Client {
    name: String,
    line: String,
    requests: usize,
    /// What its output has before the number of replies.
    replies_label: Option<&'static str>,
    /// One for each round so far.
    costs: Vec<Cost>,
}

impl Client {
    fn dnsperf(queries: &str, requests: usize, flags: &str) -> Self {
        let passes = requests / NAMES;
        Self {
            name: format!("dnsperf `{flags}`"),
            line: format!("dnsperf -s {SERVER_IP} -d {queries} -n {passes} {flags}"),
            requests,
            replies_label: Some("Queries completed:"),
            costs: Vec::new(),
        }
    }

    /// Half of the requests write. It fails unless each has its reply.
    fn redis_benchmark(requests: usize, flags: &str) -> Self {
        let each = requests / 2;
        Self {
            name: format!("redis-benchmark `{flags}`"),
            line: format!(
                "redis-benchmark -h {SERVER_IP} -q -t set,get -r 10000 -d 32 -n {each} {flags}"
            ),
            requests,
            replies_label: None,
            costs: Vec::new(),
        }
    }

    /// Its name leaves out the flags of the `workload`.
    fn shortwire(workload: &str, requests: usize, flags: &str) -> Self {
        Self {
            name: format!("shortwire `{flags}`"),
            line: format!(
                "{SHORTWIRE} load {SERVER_IP} {workload} {flags} --count {requests} --warmup 0 \
                 --json --quiet"
            ),
            requests,
            replies_label: Some("\"received\":"),
            costs: Vec::new(),
        }
    }

    fn measure(&mut self, bed: &Bed) {
        let line = format!(
            "bash -c 'TIMEFORMAT=\"user %3U system %3S real %3R\"; time taskset -c 0 {}'",
            self.line
        );
        let finished = bed
            .client
            .spawn(&line)
            .finish_undisturbed()
            .expect_status(0);
        let requests = self.requests as f64;
        if let Some(label) = self.replies_label {
            assert_eq!(
                number_after(&finished.stdout, label),
                Some(requests),
                "{}",
                finished.stdout
            );
        }
        let [user, system, real] = ["user ", "system ", "real "]
            .map(|name| number_after(&finished.stderr, name).expect(name));
        self.costs.push(Cost {
            cpu_ns: 1e9 * (user + system) / requests,
            per_s: requests / real,
        });
    }

    fn median(&self, figure: fn(&Cost) -> f64) -> f64 {
        let values: Vec<f64> = self.costs.iter().map(figure).collect();
        median(&values).unwrap_or(f64::NAN)
    }

    fn cpu_ns(&self) -> f64 {
        self.median(|cost| cost.cpu_ns)
    }

    fn print_row(&self, reference: &Client) {
        let mut ratios = Vec::new();
        for (ours, theirs) in self.costs.iter().zip(&reference.costs) {
            ratios.push(ours.cpu_ns / theirs.cpu_ns);
        }
        let ratio = Summary::of(&ratios).expect("there was a round");
        let rate = show_rounded_rate(self.median(|cost| cost.per_s));
        let cpu = show_duration(self.cpu_ns());
        println!(
            "| {} | {rate} | {cpu} | {} |",
            self.name,
            ratio.ratio_cells()
        );
    }
}

fn print_heading() {
    println!("| Client | Per second | CPU for each | Ratio | Range |\n|---|--:|--:|--:|--:|");
}

/// Prints the best of `peers`, and each of `ours` against it.
fn compare(bed: &Bed, rounds: usize, peers: &mut [Client], ours: &mut [Client]) {
    for _ in 0..rounds {
        for client in peers.iter_mut().chain(&mut *ours) {
            client.measure(bed);
        }
    }
    let best = peers
        .iter()
        .min_by(|a, b| a.cpu_ns().total_cmp(&b.cpu_ns()));
    let reference = best.expect("there is a peer");
    reference.print_row(reference);
    for client in ours {
        client.print_row(reference);
    }
}

fn bed() -> Bed {
    Bed::new().expect("the benchmark needs root")
}

/// Names of mixed length, as real ones are, so that GSO finds few to join.
fn queries() -> String {
    let mut queries = String::new();
    for line in 0..NAMES {
        let limit = [10, NAMES, 100][line % 3];
        queries += &format!("host{}.example.test A\n", line * 7 % limit);
    }
    queries
}

fn udp_table(rounds: usize, is_threaded: bool) {
    const QUERIES: usize = 300_000;
    let bed = bed();
    bed.server.must("ethtool -K eth0 tx off");
    if is_threaded {
        bed.server.must("ethtool -K eth0 gro on");
        thread_napi(&bed);
    }
    let records: String = (0..NAMES)
        .map(|name| format!("host{name} A 192.0.2.1\n"))
        .collect();
    let nsd = Nsd::start_on(&bed.server, SERVER_CPU, 53, &records);
    let path = nsd.file("queries", &queries()).display().to_string();

    let mut peers = ["-q 100", "-q 200"].map(|flags| Client::dnsperf(&path, QUERIES, flags));
    let workload = format!("--protocol dns --queries {path}");
    let mut ours = vec![Client::shortwire(&workload, QUERIES, "--flows 256")];
    for io in ["socket", "mmsg", "io-uring", "af-packet", "af-xdp"] {
        ours.push(Client::shortwire(
            &workload,
            QUERIES,
            &format!("--flows 1 --io {io}"),
        ));
    }
    print_heading();
    compare(&bed, rounds, &mut peers, &mut ours);
}

pub fn dns(rounds: usize) {
    println!("The server's kernel work on the client's CPU, as veth has it:\n");
    udp_table(rounds, false);
    println!("\nThe server's kernel work on its own CPU (threaded NAPI):\n");
    udp_table(rounds, true);
    println!();
}

pub fn encrypted_dns(rounds: usize) {
    const QUERIES: usize = 50_000;
    let (bed, certificates) = (bed(), Certificates::make());
    let settings = "incoming-num-tcp: 100";
    let _unbound =
        Unbound::start_encrypted(&bed.server, SERVER_CPU, &certificates, "server", settings);
    let path = certificates.path("queries");
    std::fs::write(&path, queries()).expect("the folder is ours");
    let workload = format!(
        "--protocol dns --queries {path} --ca-file {}",
        certificates.path("ca.pem")
    );
    print_heading();
    for (mode, flags) in [
        ("dot", &["--tls", "--tls --flows 1"][..]),
        ("doh", &["--https", "--https --https-get"]),
    ] {
        let peer = |shape| Client::dnsperf(&path, QUERIES, &format!("-m {mode} {shape}"));
        let mut ours: Vec<Client> = flags
            .iter()
            .map(|flags| Client::shortwire(&workload, QUERIES, flags))
            .collect();
        compare(
            &bed,
            rounds,
            &mut ["-c 1 -q 100", "-c 8 -q 128", "-c 8 -q 500"].map(peer),
            &mut ours,
        );
    }
}

pub fn redis(rounds: usize) {
    let bed = bed();
    let _redis = Redis::start(&bed.server, SERVER_CPU, "");
    print_heading();
    for (depth, requests) in [(1, 100_000), (16, 800_000), (128, 1_280_000)] {
        let peer = |connections| {
            Client::redis_benchmark(requests, &format!("-c {connections} -P {depth}"))
        };
        let ours = |connections: usize| {
            let flags = format!("--flows {connections} --window {}", connections * depth);
            Client::shortwire("--protocol redis --writes 50%", requests, &flags)
        };
        compare(
            &bed,
            rounds,
            &mut [10, 50, 200].map(peer),
            &mut [10, 50].map(ours),
        );
    }
}
