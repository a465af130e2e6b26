//! `watch`: the loop that takes each second from the collector to the store and the metrics.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use shortwire_base::{Context, Result};
use shortwire_measure::{nanos, this_host};
use shortwire_model::history::{Incident, Service};
use shortwire_model::moment::SECOND_NS;
use shortwire_model::names::GapCause;
use shortwire_model::watch::{PortTotals, Totals};
use shortwire_sys::namespace::Network;
use shortwire_sys::stop::Stop;
use shortwire_sys::{clock, poll};

pub use shortwire_trace::ports::MOST_PORTS;

use crate::checks::Checks;
use crate::collector::{Collector, Second};
use crate::container::Container;
use crate::incidents::{Detector, Update};
use crate::store::{Entry, Limits, Origin, Store};
use crate::writer::Writer;

/// The store is written after this many seconds, and at once when an incident begins or ends.
const SECONDS_PER_WRITE: u64 = 2;
/// A look that comes this late can't say when things happened.
const LONGEST_SECOND_NS: u64 = 3 * SECOND_NS;
/// Less than this is the usual correction of a clock.
const SMALLEST_STEP_NS: u64 = SECOND_NS / 2;

pub struct Config {
    pub services: Vec<Service>,
    pub network: Network,
    /// What named that namespace, if anything did.
    pub pid: Option<u32>,
    pub netns: Option<String>,
    pub store: PathBuf,
    pub limits: Limits,
    /// Gets warnings and notes, as they arise.
    pub say: fn(&str),
}

/// The totals, for other threads to read while the recorder runs.
#[derive(Clone, Default)]
pub struct SharedTotals(Arc<Mutex<Totals>>);

impl SharedTotals {
    pub fn with<T>(&self, work: impl FnOnce(&mut Totals) -> T) -> T {
        work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// How far two other clocks are ahead of the monotonic one.
#[derive(Clone, Copy)]
struct Offsets {
    wall_ns: u64,
    /// It grows while the host is suspended.
    uptime_ns: u64,
}

impl Offsets {
    fn read() -> Self {
        Self {
            wall_ns: clock::wall_offset_ns(),
            uptime_ns: clock::uptime_ns().wrapping_sub(clock::now_ns()),
        }
    }

    /// Why a second that took `length_ns` since `earlier` has no place on the clock.
    fn gap_since(self, earlier: Self, length_ns: u64) -> Option<GapCause> {
        let has_moved = |now: u64, then: u64| {
            (now.wrapping_sub(then) as i64).unsigned_abs() >= SMALLEST_STEP_NS
        };
        if length_ns >= LONGEST_SECOND_NS || has_moved(self.uptime_ns, earlier.uptime_ns) {
            Some(GapCause::Paused)
        } else {
            has_moved(self.wall_ns, earlier.wall_ns).then_some(GapCause::ClockStep)
        }
    }
}

fn add_to_totals(totals: &mut PortTotals, second: &Second) {
    totals.tally.add(&second.tally);
    totals.is_listening = second.is_listening;
    for (cause, count, ns) in &second.stalled {
        let (all, all_ns) = totals.stalls.entry(cause.to_string()).or_default();
        *all += count;
        *all_ns += ns;
    }
}

pub struct Recorder {
    services: Vec<Service>,
    collector: Collector,
    detectors: Vec<Detector>,
    checks: Checks,
    writer: Writer,
    totals: SharedTotals,
    offsets: Offsets,
    first_incident_id: i64,
    notes: Vec<String>,
    say: fn(&str),
    /// When its first second began, since 1970.
    started_ns: Option<u64>,
}

impl Recorder {
    pub fn start(config: Config) -> Result<Self> {
        let services = config.services;
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let origin = Origin {
            host: this_host(),
            boot_id: boot_id.unwrap_or_default().trim().into(),
            services: services.clone(),
        };
        let store = Store::open(&config.store, config.limits, origin)?;
        let container = Container::of(&config.network, config.pid, config.netns.as_deref());
        let collector = Collector::start(config.network, container, &services)?;
        let port = |&service: &Service| PortTotals {
            service,
            ..PortTotals::default()
        };
        let totals = Totals {
            updated_ns: clock::wall_ns(),
            sees_messages: collector.sees_messages(),
            is_storing: true,
            ports: services.iter().map(port).collect(),
            check: None,
        };
        Ok(Self {
            detectors: services.iter().copied().map(Detector::new).collect(),
            services,
            collector,
            checks: Checks::start()?,
            first_incident_id: store.free_incident_id()?,
            writer: Writer::start(store, config.say)?,
            totals: SharedTotals(Arc::new(Mutex::new(totals))),
            offsets: Offsets::read(),
            notes: Vec::new(),
            say: config.say,
            started_ns: None,
        })
    }

    pub fn totals(&self) -> SharedTotals {
        self.totals.clone()
    }

    pub fn closed_ports(&self) -> Vec<Service> {
        self.collector.closed_ports()
    }

    fn add_notes(&mut self, mut notes: Vec<String>) {
        notes.retain(|note| !self.notes.contains(note));
        if !notes.is_empty() {
            notes
                .iter()
                .for_each(|note| (self.say)(&format!("note: {note}")));
            self.notes.extend(notes);
            self.writer.add(Entry::Notes(self.notes.clone()));
        }
    }

    fn check_host(&mut self) {
        match self.checks.poll(self.collector.network()) {
            Ok(None) => {}
            Ok(Some(check)) => {
                self.collector
                    .set_accelerated(|service| check.is_accelerated(service));
                self.writer.add(Entry::Findings(check.problems()));
                self.totals
                    .with(|totals| totals.check = Some((check.doctor, check.host)));
            }
            Err(error) => {
                let note = format!("A check of the host failed: {error}");
                // Each failure may have other words, and the notes must not grow for ever.
                if !self.notes.iter().any(|known| known.starts_with("A check")) {
                    self.add_notes(vec![note]);
                }
                self.totals.with(|totals| totals.check = None);
            }
        }
        self.add_notes(self.collector.limits());
    }

    fn publish(&mut self, port: usize, update: Update, announce: &impl Fn(&Incident)) {
        let incident = update.incident;
        if update.is_new {
            self.checks.hurry();
            let key = (
                incident.kind.to_string(),
                incident.cause.clone().unwrap_or_default(),
            );
            self.totals
                .with(|totals| *totals.ports[port].incidents.entry(key).or_default() += 1);
        }
        if update.is_last {
            announce(&incident);
        }
        let number = update.number * self.services.len() as u64 + port as u64;
        self.writer.add(Entry::Incident {
            id: self.first_incident_id + number as i64,
            incident: Box::new(incident),
        });
    }

    fn store_second(&mut self, seconds: &[Second]) {
        let earlier = std::mem::replace(&mut self.offsets, Offsets::read());
        let (start_ns, end_ns) = (seconds[0].start_ns, seconds[0].end_ns);
        if let Some(cause) = self.offsets.gap_since(earlier, end_ns - start_ns) {
            return self.writer.add(Entry::Gap(cause));
        }
        let [start_ns, end_ns] = [start_ns, end_ns].map(|ns| ns.wrapping_add(self.offsets.wall_ns));
        self.started_ns.get_or_insert(start_ns);
        let tallies = seconds.iter().map(|second| second.tally.clone());
        self.writer.add(Entry::Second {
            start_ns,
            end_ns,
            tallies: self.services.iter().copied().zip(tallies).collect(),
        });
    }

    /// Returns whether an incident has begun or ended.
    fn take_second(&mut self, announce: &impl Fn(&Incident)) -> Result<bool> {
        let seconds = self.collector.look()?;
        self.store_second(&seconds);
        self.totals.with(|totals| {
            totals.updated_ns = clock::wall_ns();
            totals.is_storing = self.writer.is_storing();
            for (port, second) in totals.ports.iter_mut().zip(&seconds) {
                add_to_totals(port, second);
            }
        });
        let mut has_news = false;
        for (port, second) in seconds.into_iter().enumerate() {
            for update in self.detectors[port].take(second, self.offsets.wall_ns) {
                has_news |= update.is_new || update.is_last;
                self.publish(port, update, announce);
            }
        }
        Ok(has_news)
    }

    fn record(&mut self, end_ns: u64, stop: &Stop, announce: &impl Fn(&Incident)) -> Result<()> {
        for count in 0.. {
            self.check_host();
            // Just past the turn of the second, so that rounding can't put it in the one before.
            let to_next_ns = SECOND_NS - clock::wall_ns() % SECOND_NS + SECOND_NS / 1000;
            let deadline_ns = end_ns.min(clock::now_ns() + to_next_ns);
            while let Some(ns @ 1..) = deadline_ns.checked_sub(clock::now_ns())
                && !stop.is_raised()
            {
                poll::wait_readable([Some(stop.as_fd())], Some(ns)).doing("wait")?;
            }
            let has_news = self.take_second(announce)?;
            if stop.is_raised() || deadline_ns == end_ns {
                break;
            }
            if has_news || count % SECONDS_PER_WRITE == 0 {
                self.writer.flush();
            }
        }
        Ok(())
    }

    /// Records until the time is up or `stop` is raised, and returns when it began, since 1970.
    /// `announce` gets each incident that has ended.
    pub fn run(
        mut self,
        duration: Option<Duration>,
        stop: &Stop,
        announce: impl Fn(&Incident),
    ) -> Result<Option<u64>> {
        let end_ns = clock::now_ns().saturating_add(duration.map_or(u64::MAX, nanos));
        let recorded = self.record(end_ns, stop, &announce);
        for (port, detector) in std::mem::take(&mut self.detectors).into_iter().enumerate() {
            for update in detector.finish(self.offsets.wall_ns) {
                self.publish(port, update, &announce);
            }
        }
        let stored = self.writer.finish();
        recorded.and(stored).map(|()| self.started_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_of_the_clock_is_told_from_a_pause_and_from_a_correction() {
        let offsets = |wall_ms: i64, uptime_ms: i64| Offsets {
            wall_ns: (1_000_000 * wall_ms) as u64,
            uptime_ns: (1_000_000 * uptime_ms) as u64,
        };
        for (now, length_s, expected) in [
            (offsets(-20, 0), 1, None),
            (offsets(-3_600_000, 0), 1, Some(GapCause::ClockStep)),
            (offsets(2000, 0), 1, Some(GapCause::ClockStep)),
            (offsets(60_000, 60_000), 1, Some(GapCause::Paused)),
            (offsets(0, 0), 9, Some(GapCause::Paused)),
        ] {
            assert_eq!(now.gap_since(offsets(0, 0), length_s * SECOND_NS), expected);
        }
    }
}
