//! The metrics of `watch`.
//!
//! A counter that first appears with its first event shows no increase, and no alert would fire. So
//! those that alerts use are there from the start, at 0.

use shortwire_model::names::StallCause;
use shortwire_model::tally::{Tally, Times, bucket_start_ns};
use shortwire_model::watch::{LOSS_CAUSES, PortTotals, STEAL, Totals};

use super::{Exposition, Labels, label_set};

/// The store's buckets at which one of Prometheus's ends: each power of two from 1 µs to 17 s.
const EDGES: std::ops::RangeInclusive<usize> = 12..=108;
const BUCKETS_PER_EDGE: usize = 4;

fn labels<'a>(port: &PortTotals, more: &[(&'a str, &str)]) -> Labels<'a> {
    let mut labels = vec![
        ("port", port.service.port.to_string()),
        ("transport", port.service.transport.to_string()),
    ];
    labels.extend(more.iter().map(|(name, value)| (*name, (*value).into())));
    labels
}

/// Each kind of incident with each cause that it can have.
fn kinds_of_incident() -> Vec<(&'static str, &'static str)> {
    let of_threads = || StallCause::NAMES.iter().copied();
    let stalls = of_threads().map(|cause| ("stall", cause));
    let slow = of_threads().chain([STEAL, ""]).map(|cause| ("slow", cause));
    let losses = LOSS_CAUSES.map(|cause| ("loss", cause));
    stalls.chain(slow).chain(losses).collect()
}

impl Exposition {
    fn histogram(
        &mut self,
        name: &str,
        help: &str,
        ports: &[PortTotals],
        part: fn(&Tally) -> &Times,
    ) {
        self.heading(name, help, "histogram");
        for port in ports {
            let times = part(&port.tally);
            let mut sample = |suffix: &str, more: &[(&str, &str)], value: f64| {
                let labels = label_set(&labels(port, more));
                self.0 += &format!("shortwire_{name}_{suffix}{labels} {value}\n");
            };
            for edge in EDGES.step_by(BUCKETS_PER_EDGE) {
                let seconds = (bucket_start_ns(edge) as f64 / 1e9).to_string();
                let count: u64 = times.counts.iter().take(edge).sum();
                sample("bucket", &[("le", &seconds)], count as f64);
            }
            sample("bucket", &[("le", "+Inf")], times.count() as f64);
            sample("sum", &[], times.sum_ns / 1e9);
            sample("count", &[], times.count() as f64);
        }
    }

    fn for_each_port(
        &mut self,
        name: &str,
        help: &str,
        ports: &[PortTotals],
        value: fn(&PortTotals) -> Option<u64>,
    ) {
        let sample = |port| Some((labels(port, &[]), value(port)? as f64));
        self.family(name, help, ports.iter().filter_map(sample));
    }

    fn messages(&mut self, ports: &[PortTotals]) {
        self.for_each_port(
            "requests_total",
            "Requests that reached the port's sockets.",
            ports,
            |port| Some(port.tally.requests),
        );
        self.for_each_port(
            "replies_total",
            "What the port's sockets sent.",
            ports,
            |port| Some(port.tally.replies),
        );
        self.histogram(
            "wait_seconds",
            "The time from a request's arrival to its read.",
            ports,
            |tally| &tally.wait,
        );
        self.histogram(
            "reply_seconds",
            "The time from a request's read to its reply, where they can be paired.",
            ports,
            |tally| &tally.reply,
        );

        let (mut counts, mut times) = (Vec::new(), Vec::new());
        for port in ports {
            for &cause in StallCause::NAMES {
                let (count, ns) = port.stalls.get(cause).copied().unwrap_or_default();
                counts.push((labels(port, &[("cause", cause)]), count as f64));
                times.push((labels(port, &[("cause", cause)]), ns as f64 / 1e9));
            }
        }
        self.family(
            "stalls_total",
            "Stalls of 20 ms or more, by what the server's thread was doing.",
            counts,
        );
        self.family(
            "stalled_seconds_total",
            "The time that those stalls took.",
            times,
        );
    }

    fn trouble(&mut self, ports: &[PortTotals]) {
        let (mut drops, mut incidents) = (Vec::new(), Vec::new());
        for port in ports {
            let commonest =
                ["SOCKET_RCVBUFF", "NETFILTER_DROP", "NO_SOCKET"].map(|reason| (reason, 0));
            let seen = port
                .tally
                .drops
                .iter()
                .map(|(reason, &count)| (reason.as_str(), count));
            for (reason, count) in seen.chain(commonest) {
                drops.push((labels(port, &[("reason", reason)]), count as f64));
            }
            for (kind, cause) in kinds_of_incident() {
                let count = port.incidents.get(&(kind.into(), cause.into()));
                let labels = labels(port, &[("kind", kind), ("cause", cause)]);
                incidents.push((labels, count.copied().unwrap_or(0) as f64));
            }
        }
        self.family(
            "drops_total",
            "The port's packets that the kernel dropped, by its reason.",
            drops,
        );
        self.family(
            "incidents_total",
            "Incidents, by their kind and their cause when they began.",
            incidents,
        );
        self.for_each_port(
            "listening",
            "Whether a socket is bound to the port.",
            ports,
            |port| port.is_listening.map(u64::from),
        );
    }

    pub(super) fn watch(&mut self, totals: &Totals) {
        for (name, help, value) in [
            (
                "watch_updated_timestamp_seconds",
                "When the last second was recorded.",
                totals.updated_ns as f64 / 1e9,
            ),
            (
                "watch_probing",
                "Whether requests, times and stalls can be seen.",
                u8::from(totals.sees_messages).into(),
            ),
            (
                "watch_storing",
                "Whether the store can be written.",
                u8::from(totals.is_storing).into(),
            ),
        ] {
            self.family(name, help, [(Vec::new(), value)]);
        }
        if totals.sees_messages {
            self.messages(&totals.ports);
        }
        self.trouble(&totals.ports);
    }
}
