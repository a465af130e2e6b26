//! Runs `doctor`'s checks now and then, on a thread of their own, since a large host takes long to
//! read.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use shortwire_base::{Context, Result};
use shortwire_host::doctor::{Extras, diagnose};
use shortwire_host::read::Place;
use shortwire_model::doctor::{Doctor, Severity};
use shortwire_model::history::{Found, Service};
use shortwire_model::moment::{Moment, SECOND_NS};
use shortwire_model::names::Goal;
use shortwire_model::snapshot::Snapshot;
use shortwire_sys::clock;
use shortwire_sys::namespace::Network;

use crate::DropReasons;

/// The least time between two checks, and how many times the CPU time of the last one must pass.
/// An incident brings the next one forward.
const USUAL_PAUSE: (u64, u64) = (10 * SECOND_NS, 500);
const URGENT_PAUSE: (u64, u64) = (SECOND_NS, 50);

pub struct Check {
    pub doctor: Doctor,
    pub host: Snapshot,
    /// Since 1970.
    ended_ns: u64,
}

impl Check {
    pub fn problems(&self) -> Vec<Found> {
        let duration_ns = self.doctor.duration_ns.unwrap_or(0);
        let findings = self.doctor.findings.iter();
        findings
            .filter(|finding| finding.severity > Severity::Info)
            .map(|finding| Found {
                started_at: Moment::utc(self.ended_ns.saturating_sub(duration_ns)),
                duration_ns,
                sampled_ns: duration_ns,
                id: finding.id.clone(),
                severity: finding.severity,
                subject: finding.subject.clone(),
                summary: finding.summary.clone(),
                fix: finding.fix.clone(),
            })
            .collect()
    }

    pub fn is_accelerated(&self, service: Service) -> bool {
        self.host.sockets.iter().flatten().any(|socket| {
            let port = socket.address.map(|address| address.port());
            socket.is_accelerated
                && (socket.transport, port) == (service.transport, Some(service.port))
        })
    }
}

fn address_in(word: &str) -> Option<IpAddr> {
    let with_port = word.parse().map(|address: SocketAddr| address.ip());
    let bare = word.trim_matches(['[', ']']).parse();
    with_port.or(bare).ok()
}

/// A finding may name a client, as a neighbour that doesn't answer. Only `own` addresses stay.
fn without_addresses(text: &str, own: &[IpAddr]) -> String {
    let is_part = |c: char| c.is_ascii_alphanumeric() || ".:[]".contains(c);
    let mut kept = String::new();
    for piece in text.split_inclusive(|c| !is_part(c)) {
        let word = piece.trim_end_matches(|c| !is_part(c));
        // A sentence's punctuation may follow it, and an IPv6 prefix may end with colons.
        let candidates = [
            word,
            word.trim_end_matches('.'),
            word.trim_end_matches(['.', ':']),
        ];
        let found = candidates
            .into_iter()
            .find_map(|word| Some((word, address_in(word)?)));
        match found {
            Some((word, address)) if !own.contains(&address) && !address.is_unspecified() => {
                kept += "ADDRESS";
                kept += &piece[word.len()..];
            }
            _ => kept += piece,
        }
    }
    kept
}

fn examine(before: &Snapshot, now: &Snapshot, extras: Extras) -> Result<Doctor> {
    let mut doctor = diagnose(Some(before), now, Goal::default(), extras)?;
    let sockets = now.sockets.iter().flatten();
    let own: Vec<IpAddr> = sockets
        .filter_map(|socket| Some(socket.address?.ip()))
        .collect();
    for finding in &mut doctor.findings {
        let texts = [&mut finding.summary, &mut finding.fix];
        for text in texts.into_iter().chain(&mut finding.subject) {
            *text = without_addresses(text, &own);
        }
    }
    Ok(doctor)
}

/// A check if there was an earlier snapshot to compare with, and the CPU time that it took.
type Outcome = (Result<Option<Check>>, u64);

/// One namespace, from one check to the next.
struct Checker {
    place: Place,
    drops: DropReasons,
    earlier: Snapshot,
}

impl Checker {
    fn start(network: &Network) -> Result<Self> {
        let place = Place {
            network: network.try_clone().doing("open the network namespace")?,
            pid: None,
            interface: None,
        };
        Ok(Self {
            drops: DropReasons::start(&place),
            earlier: place.snapshot()?,
            place,
        })
    }

    fn check(&mut self) -> Result<Check> {
        let extras = self.drops.take(&self.place);
        let host = self.place.snapshot()?;
        let before = std::mem::replace(&mut self.earlier, host.clone());
        Ok(Check {
            doctor: examine(&before, &host, extras)?,
            host,
            ended_ns: clock::wall_ns(),
        })
    }
}

/// It begins again after a failure, and when the container has moved.
fn check(network: &Network, checker: &mut Option<Checker>) -> Result<Option<Check>> {
    let Some(mut known) = checker
        .take()
        .filter(|known| known.place.network.inode == network.inode)
    else {
        *checker = Some(Checker::start(network)?);
        return Ok(None);
    };
    let check = known.check()?;
    *checker = Some(known);
    Ok(Some(check))
}

pub struct Checks {
    requests: Sender<Arc<Network>>,
    outcomes: Receiver<Outcome>,
    /// When the last one was asked for, and its cost once it is done.
    asked_ns: u64,
    cost_ns: Option<u64>,
    is_urgent: bool,
}

impl Checks {
    pub fn start() -> Result<Self> {
        let (requests, wanted) = channel::<Arc<Network>>();
        let (done, outcomes) = channel();
        let work = move || {
            let mut checker = None;
            for network in wanted {
                // A snapshot is read on further threads, and the recorder's own do little.
                let before_ns = clock::process_cpu_ns();
                let checked = check(&network, &mut checker);
                let _ = done.send((checked, clock::process_cpu_ns() - before_ns));
            }
        };
        let thread = thread::Builder::new().name("sw-checks".into());
        thread.spawn(work).doing("start a thread")?;
        Ok(Self {
            requests,
            outcomes,
            asked_ns: 0,
            cost_ns: Some(0),
            is_urgent: false,
        })
    }

    pub fn hurry(&mut self) {
        self.is_urgent = true;
    }

    /// Starts a check if one is due, and returns one that has finished.
    pub fn poll(&mut self, network: Arc<Network>) -> Result<Option<Check>> {
        let mut finished = Ok(None);
        if let Ok((outcome, cost_ns)) = self.outcomes.try_recv() {
            // The first gives no findings and has loaded the probes, so the second follows soon.
            let was_first = matches!(outcome, Ok(None));
            self.cost_ns = Some(if was_first { 0 } else { cost_ns });
            self.is_urgent |= was_first;
            finished = outcome;
        }
        let (least_ns, factor) = if self.is_urgent {
            URGENT_PAUSE
        } else {
            USUAL_PAUSE
        };
        let now = clock::now_ns();
        if let Some(cost_ns) = self.cost_ns
            && (self.asked_ns == 0 || now >= self.asked_ns + least_ns.max(factor * cost_ns))
        {
            let _ = self.requests.send(network);
            (self.asked_ns, self.cost_ns, self.is_urgent) = (now, None, false);
        }
        finished
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_hosts_own_addresses_and_other_numbers_stay() {
        let text = "UDP 10.0.0.2:53 and [::]:53 lost 1.5% at 03:00:12, see net.core.rmem_max.";
        assert_eq!(
            without_addresses(text, &["10.0.0.2".parse().unwrap()]),
            text
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn any_other_address_goes(
            address: IpAddr,
            port: Option<u16>,
            before in "[ (`=]?",
            after in "(|[.,:)`/%]|\\. x|: x)",
        ) {
            prop_assume!(!address.is_unspecified());
            let shown = port.map_or(address.to_string(), |port| SocketAddr::new(address, port).to_string());
            let text = without_addresses(&format!("{before}{shown}{after}"), &[]);
            prop_assert_eq!(text, format!("{before}ADDRESS{after}"));
        }
    }
}
