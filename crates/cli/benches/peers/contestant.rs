//! Running one contestant once, on a fresh bed, and checking its figure against the interface's counters.

use shortwire_testbed::{Bed, Finished, SERVER_IP};

use crate::sections::Section;

const SHORTWIRE: &str = env!("CARGO_BIN_EXE_shortwire");
const PORT: u16 = 11111;
const MAX_LOSS: f64 = 0.001;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    RoundTrip,
    Transactions,
}

/// What a client's output says.
pub struct Reading {
    p50_ns: f64,
    per_s: f64,
    sent: f64,
    received: f64,
}

pub struct Contestant {
    pub name: String,
    /// Ratios are taken to the reference with the best median.
    pub is_reference: bool,
    pub server: String,
    pub client: String,
    pub read: fn(&Finished) -> Option<Reading>,
}

/// The number that follows the first `label` in `text`.
fn number_after(text: &str, label: &str) -> Option<f64> {
    let rest = text.split_once(label)?.1.trim_start();
    rest[..rest.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(rest.len())].parse().ok()
}

fn read_shortwire(finished: &Finished) -> Option<Reading> {
    let run: serde_json::Value = serde_json::from_str(&finished.stdout).ok()?;
    let (counts, number) = (&run["counts"], serde_json::Value::as_f64);
    Some(Reading {
        p50_ns: number(&run["rtt_ns"]["p50"])?,
        per_s: number(&run["transactions_per_s"])?,
        sent: number(&counts["sent"])? + number(&counts["send_errors"])?,
        received: number(&counts["received"])?,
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

impl Contestant {
    pub fn shortwire(name: &str, client: &str, server: &str) -> Self {
        Self {
            name: format!("shortwire, {name}"),
            is_reference: false,
            server: format!("{SHORTWIRE} serve --listen {SERVER_IP}:{PORT} --cpus 1 {server}"),
            client: format!(
                "{SHORTWIRE} {client} {SERVER_IP}:{PORT} --cpus 0 --duration 1s --warmup 400ms --json --quiet"
            ),
            read: read_shortwire,
        }
    }

    /// `flags` go to both ends, and `client` only to that one.
    pub fn sockperf(flags: &str, client: &str, size: usize) -> Self {
        Self {
            name: format!(
                "sockperf `{}`",
                format!("pp {flags} {client}").split_whitespace().collect::<Vec<_>>().join(" ")
            ),
            is_reference: true,
            server: format!("sockperf sr -i {SERVER_IP} -p {PORT} {flags}"),
            client: format!(
                "sockperf pp -i {SERVER_IP} -p {PORT} --full-rtt -t 1 -m {size} {flags} {client}"
            ),
            read: read_sockperf,
        }
    }

    pub fn netperf(test: &str, options: &str, size: usize) -> Self {
        Self {
            name: format!("netperf `{}`", format!("{test} {options}").trim_end()),
            is_reference: false,
            server: format!("netserver -D -f -4 -L {SERVER_IP} -p {PORT}"),
            client: format!(
                "netperf -H {SERVER_IP} -p {PORT} -l 1 -t {test} -- -r {size},{size} {options} -k TRANSACTION_RATE,P50_LATENCY"
            ),
            read: read_netperf,
        }
    }

    /// The section's figure, or why this round is void.
    pub fn measure(&self, section: &Section) -> Result<f64, String> {
        let bed = Bed::new().expect("the benchmark needs root");
        let _server = bed.server.spawn(&format!("taskset -c 1 {}", self.server));
        bed.server.wait_for_port(PORT);
        let finished = bed.client.spawn(&format!("taskset -c 0 {}", self.client)).finish_undisturbed();
        let reading = (self.read)(&finished)
            .ok_or_else(|| format!("no result: {}{}", finished.stdout, finished.stderr))?;
        let packets = bed.client.link_counter("tx_packets").min(bed.client.link_counter("rx_packets"));
        if reading.received < reading.sent * (1.0 - MAX_LOSS) {
            return Err(format!("only {} of {} requests were answered", reading.received, reading.sent));
        }
        if (packets as f64) < reading.received * (1.0 - MAX_LOSS) {
            return Err(format!("{} transactions took only {packets} packets each way", reading.received));
        }
        Ok(if section.metric == Metric::RoundTrip { reading.p50_ns } else { reading.per_s })
    }
}
