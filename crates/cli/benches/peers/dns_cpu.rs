//! The client's CPU time for each DNS query, against dnsperf's. It is the whole process's, start-up
//! included.

use shortwire_experiment::statistics::median;
use shortwire_model::units::show_duration;
use shortwire_testbed::{Bed, Nsd, SERVER_IP};

use crate::contestant::{SHORTWIRE, number_after, thread_napi};
use crate::summary::{Summary, show_rounded_rate};

const NAMES: usize = 1000;
const QUERIES: usize = 300_000;

struct Cost {
    cpu_ns_per_query: f64,
    queries_per_s: f64,
}

struct Client {
    name: String,
    line: String,
    /// One for each round so far.
    costs: Vec<Cost>,
}

impl Client {
    fn dnsperf(queries: &str, window: usize) -> Self {
        let passes = QUERIES / NAMES;
        Self {
            name: format!("dnsperf `-q {window}`"),
            line: format!("dnsperf -s {SERVER_IP} -d {queries} -n {passes} -q {window}"),
            costs: Vec::new(),
        }
    }

    fn shortwire(queries: &str, io: &str) -> Self {
        let line = format!(
            "{SHORTWIRE} load {SERVER_IP} --io {io} --protocol dns --queries {queries} \
             --count {QUERIES} --warmup 0 --json --quiet"
        );
        Self {
            name: format!("shortwire, `{io}`"),
            line,
            costs: Vec::new(),
        }
    }

    fn median(&self, figure: fn(&Cost) -> f64) -> f64 {
        let values: Vec<f64> = self.costs.iter().map(figure).collect();
        median(&values).unwrap_or(f64::NAN)
    }

    fn cpu_ns_per_query(&self) -> f64 {
        self.median(|cost| cost.cpu_ns_per_query)
    }

    fn print_row(&self, reference: &Client) {
        let mut ratios = Vec::new();
        for (ours, theirs) in self.costs.iter().zip(&reference.costs) {
            ratios.push(ours.cpu_ns_per_query / theirs.cpu_ns_per_query);
        }
        let ratio = Summary::of(&ratios).expect("there was a round");
        let rate = show_rounded_rate(self.median(|cost| cost.queries_per_s));
        let cpu = show_duration(self.cpu_ns_per_query());
        println!(
            "| {} | {rate} | {cpu} | {} |",
            self.name,
            ratio.ratio_cells()
        );
    }
}

fn measure(bed: &Bed, client: &str) -> Cost {
    let line = format!(
        "bash -c 'TIMEFORMAT=\"user %3U system %3S real %3R\"; time taskset -c 0 {client}'"
    );
    let finished = bed
        .client
        .spawn(&line)
        .finish_undisturbed()
        .expect_status(0);
    let answered = number_after(&finished.stdout, "Queries completed:")
        .or_else(|| number_after(&finished.stdout, "\"NOERROR\":"));
    assert_eq!(answered, Some(QUERIES as f64), "{}", finished.stdout);
    let [user, system, real] =
        ["user ", "system ", "real "].map(|name| number_after(&finished.stderr, name).expect(name));
    Cost {
        cpu_ns_per_query: 1e9 * (user + system) / QUERIES as f64,
        queries_per_s: QUERIES as f64 / real,
    }
}

pub fn run(rounds: usize) {
    println!("The server's kernel work on the client's CPU, as veth has it:\n");
    table(rounds, false);
    println!("\nThe server's kernel work on its own CPU (threaded NAPI):\n");
    table(rounds, true);
    println!();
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

fn table(rounds: usize, is_threaded: bool) {
    let bed = Bed::new().expect("the benchmark needs root");
    bed.server.must("ethtool -K eth0 tx off");
    if is_threaded {
        bed.server.must("ethtool -K eth0 gro on");
        thread_napi(&bed);
    }
    let records: String = (0..NAMES)
        .map(|name| format!("host{name} A 192.0.2.1\n"))
        .collect();
    let nsd = Nsd::start_on(&bed.server, "taskset -c 1", 53, &records);
    let path = nsd.file("queries", &queries()).display().to_string();

    let mut dnsperfs = [100, 200].map(|window| Client::dnsperf(&path, window));
    let datapaths = ["socket", "mmsg", "io-uring", "af-packet", "af-xdp"];
    let mut ours = datapaths.map(|io| Client::shortwire(&path, io));
    for _ in 0..rounds {
        for client in dnsperfs.iter_mut().chain(&mut ours) {
            client.costs.push(measure(&bed, &client.line));
        }
    }

    let [narrow, wide] = &dnsperfs;
    let reference = if wide.cpu_ns_per_query() < narrow.cpu_ns_per_query() {
        wide
    } else {
        narrow
    };
    println!("| Client | Queries/s | CPU for each | Ratio | Range |\n|---|--:|--:|--:|--:|");
    reference.print_row(reference);
    for client in &ours {
        client.print_row(reference);
    }
}
