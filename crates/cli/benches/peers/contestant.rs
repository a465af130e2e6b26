//! Running one contestant once, on a fresh bed, and checking its figure against the interface's
//! counters.

use std::fs;
use std::path::Path;

use shortwire_sys::cpu;
use shortwire_sys::netlink::{Netlink, napi_threads};
use shortwire_testbed::{Bed, DnsProgram, DnsServer, Finished, Process, SERVER_IP, Signal};

pub const SHORTWIRE: &str = env!("CARGO_BIN_EXE_shortwire");
pub const PORT: u16 = 11111;
const MAX_LOSS: f64 = 0.001;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    RoundTrip,
    Transactions,
}

/// What a client's output says.
pub struct Reading {
    pub p50_ns: f64,
    pub per_s: f64,
    pub sent: f64,
    pub received: f64,
}

#[derive(Clone)]
pub struct Contestant {
    pub name: String,
    /// Ratios are taken to the reference with the best median.
    pub is_reference: bool,
    /// Whether the server's end of the veth pair receives on a NAPI thread, pinned to the server's
    /// CPU.
    pub threaded_napi: bool,
    /// With one, `server` is only what goes before its command.
    pub dns_program: Option<DnsProgram>,
    pub floor: Option<Box<Contestant>>,
    /// Command lines. `FOLDER` stands for the folder of DNS files, and `SECONDS` for the duration.
    pub server: String,
    pub client: String,
    pub read: fn(&Finished) -> Option<Reading>,
}

/// The number that follows the first `label` in `text`.
pub fn number_after(text: &str, label: &str) -> Option<f64> {
    let rest = text.split_once(label)?.1.trim_start();
    let mut numbers = rest.split(|c: char| !c.is_ascii_digit() && c != '.');
    numbers.next()?.parse().ok()
}

fn read_shortwire(finished: &Finished) -> Option<Reading> {
    let run: serde_json::Value = serde_json::from_str(&finished.stdout).ok()?;
    let count = |name: &str| run["counts"][name].as_f64();
    Some(Reading {
        p50_ns: run["rtt_ns"]["p50"].as_f64()?,
        per_s: run["transactions_per_s"].as_f64()?,
        sent: count("sent")? + count("send_errors")?,
        received: count("received")? - count("refused")?,
    })
}

/// sockperf exits with 0 whatever happened, so only its counts say whether it worked.
fn read_sockperf(finished: &Finished) -> Option<Reading> {
    let valid = finished.stdout.split_once("[Valid Duration]")?.1;
    let received = number_after(valid, "ReceivedMessages=")?;
    Some(Reading {
        p50_ns: number_after(valid, "percentile 50.000 =")? * 1e3,
        per_s: received / number_after(valid, "RunTime=")?,
        sent: number_after(valid, "SentMessages=")?,
        received,
    })
}

fn read_netperf(finished: &Finished) -> Option<Reading> {
    let per_s = number_after(&finished.stdout, "TRANSACTION_RATE=")?;
    Some(Reading {
        p50_ns: number_after(&finished.stdout, "P50_LATENCY=")? * 1e3,
        per_s,
        sent: per_s,
        received: per_s,
    })
}

/// Moves the receive work of the server's end to a thread on the server's CPU.
pub fn thread_napi(bed: &Bed) {
    bed.server
        .must("sh -c 'echo 1 > /sys/class/net/eth0/threaded'");
    let threads = bed
        .server
        .enter(|| napi_threads(Netlink::open()?.link_named("eth0")?.index))
        .expect("it needs Linux 6.8");
    for thread in threads {
        cpu::pin_thread(thread, 1).expect("CPU 1 exists");
    }
}

/// The example's hosts file, and a query for each name in it.
fn dns_files() -> tempfile::TempDir {
    let folder = tempfile::tempdir().expect("a temporary folder");
    for (file, before, after) in [("hosts", "192.0.2.1 ", ""), ("queries", "", " A")] {
        let lines: String = (0..DnsServer::NAMES)
            .map(|name| format!("{before}host{name}.example.test{after}\n"))
            .collect();
        fs::write(folder.path().join(file), lines).expect("room for a small file");
    }
    folder
}

impl Contestant {
    pub fn shortwire(name: &str, client: &str, server: &str) -> Self {
        Self {
            name: format!("shortwire, {name}"),
            is_reference: false,
            threaded_napi: false,
            dns_program: None,
            floor: None,
            server: format!("{SHORTWIRE} serve --listen {SERVER_IP}:{PORT} --cpus 1 {server}"),
            client: format!(
                "{SHORTWIRE} {client} {SERVER_IP}:{PORT} --cpus 0 --duration SECONDSs --warmup \
                 400ms --json --quiet"
            ),
            read: read_shortwire,
        }
    }

    /// `flags` go to both ends, and `client` only to that one.
    pub fn sockperf(flags: &str, client: &str, size: usize) -> Self {
        let args = format!("pp {flags} {client}");
        let words: Vec<&str> = args.split_whitespace().collect();
        Self {
            name: format!("sockperf `{}`", words.join(" ")),
            is_reference: true,
            threaded_napi: false,
            dns_program: None,
            floor: None,
            server: format!("sockperf sr -i {SERVER_IP} -p {PORT} {flags}"),
            client: format!(
                "stdbuf -oL sockperf pp -i {SERVER_IP} -p {PORT} --full-rtt -t SECONDS -m {size} \
                 {flags} {client}"
            ),
            read: read_sockperf,
        }
    }

    pub fn netperf(test: &str, options: &str, size: usize) -> Self {
        Self {
            name: format!("netperf `{}`", format!("{test} {options}").trim_end()),
            is_reference: false,
            threaded_napi: false,
            dns_program: None,
            floor: None,
            server: format!("netserver -D -f -4 -L {SERVER_IP} -p {PORT}"),
            client: format!(
                "netperf -H {SERVER_IP} -p {PORT} -l SECONDS -t {test} -- -r {size},{size} \
                 {options} -k TRANSACTION_RATE,P50_LATENCY"
            ),
            read: read_netperf,
        }
    }

    /// The client that every DNS server gets.
    fn dns_load() -> Self {
        let client = "load --protocol dns --queries FOLDER/queries --io af-xdp --xdp-mode generic \
                      --spin --flows 256";
        Self::shortwire("", client, "")
    }

    pub fn dns(name: &str, program: DnsProgram) -> Self {
        Self {
            name: name.into(),
            is_reference: true,
            dns_program: Some(program),
            server: String::new(),
            ..Self::dns_load()
        }
    }

    pub fn dns_example(io: &str) -> Self {
        let example = Path::new(SHORTWIRE).with_file_name("examples").join("dns");
        let example = example.display();
        Self {
            name: format!("DNS example, `{io}`, spinning"),
            server: format!("{example} {SERVER_IP}:{PORT} {io} FOLDER/hosts spin"),
            ..Self::dns_load()
        }
    }

    pub fn is_sockperf(&self) -> bool {
        self.client.contains("sockperf pp")
    }

    fn start_server(&self, bed: &Bed, folder: &Path) -> Process {
        let line = self.server.replace("FOLDER", &folder.display().to_string());
        let mut server = bed.server.spawn(&format!("taskset -c 1 {line}"));
        if line.contains("sockperf sr") || line.starts_with("netserver") {
            bed.server.wait_for_port(PORT);
        } else {
            server.wait_for_output("listening on");
        }
        server
    }

    /// Starts its server on a fresh bed.
    pub fn prepare(&self) -> Trial<'_> {
        let bed = Bed::new().expect("the benchmark needs root");
        let folder = dns_files();
        if self.threaded_napi {
            // GRO gives each end a NAPI instance, as an XDP program does.
            bed.client.must("ethtool -K eth0 gro on");
            bed.server.must("ethtool -K eth0 gro on");
        }
        let mut dns_server = None;
        let mut server = None;
        if let Some(program) = self.dns_program {
            let launcher = format!("taskset -c 1 {}", self.server);
            let started = DnsServer::start(&bed.server, program, &launcher, PORT);
            // Knot pins its worker to CPU 0, which is the client's.
            let pid = started.process.pid();
            bed.server.must(&format!("taskset -a -p -c 1 {pid}"));
            dns_server = Some(started);
        } else {
            server = Some(self.start_server(&bed, folder.path()));
        }
        if self.threaded_napi {
            thread_napi(&bed);
        }
        Trial {
            contestant: self,
            client: None,
            server,
            _dns_server: dns_server,
            folder,
            bed,
        }
    }
}

/// One contestant in one round.
pub struct Trial<'a> {
    pub contestant: &'a Contestant,
    client: Option<Process>,
    server: Option<Process>,
    _dns_server: Option<DnsServer>,
    folder: tempfile::TempDir,
    bed: Bed,
}

impl Trial<'_> {
    pub fn start(&mut self, seconds: u32) -> &mut Process {
        let line = self
            .contestant
            .client
            .replace("FOLDER", &self.folder.path().display().to_string());
        let line = line.replace("SECONDS", &seconds.to_string());
        let client = self.bed.client.spawn(&format!("taskset -c 0 {line}"));
        self.client.insert(client)
    }

    pub fn has_started(&self) -> bool {
        self.client.is_some()
    }

    /// sockperf then sorts its samples, which in slices would take a minute.
    pub fn is_measuring(&mut self) -> bool {
        self.client
            .as_mut()
            .is_some_and(|client| client.is_running() && !client.has_printed("Test end"))
    }

    pub fn signal(&mut self, signal: Signal) {
        for process in [&mut self.client, &mut self.server].into_iter().flatten() {
            if process.is_running() {
                process.signal(signal);
            }
        }
    }

    /// The figure, or why this round is void.
    pub fn finish(mut self, metric: Metric) -> Result<f64, String> {
        self.signal(Signal::CONT);
        let finished = self
            .client
            .take()
            .expect("it was started")
            .finish_undisturbed();
        let reading = (self.contestant.read)(&finished)
            .ok_or_else(|| format!("no result: {}{}", finished.stdout, finished.stderr))?;
        let [sent, received] =
            ["tx_packets", "rx_packets"].map(|name| self.bed.client.link_counter(name));
        let packets = sent.min(received);
        if reading.received < reading.sent * (1.0 - MAX_LOSS) {
            return Err(format!(
                "only {} of {} requests were answered",
                reading.received, reading.sent
            ));
        }
        if (packets as f64) < reading.received * (1.0 - MAX_LOSS) {
            return Err(format!(
                "{} transactions took only {packets} packets each way",
                reading.received
            ));
        }
        Ok(match metric {
            Metric::RoundTrip => reading.p50_ns,
            Metric::Transactions => reading.per_s,
        })
    }
}
