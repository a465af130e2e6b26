//! The document of `history` and `watch`.

use std::fmt;

use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::doctor::Severity;
use crate::explain::Process;
use crate::moment::Moment;
use crate::names::{GapCause, IncidentKind, Transport};
use crate::tally::{Tally, bucket_start_ns};
use crate::{Breakdown, Host};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Service {
    pub port: u16,
    pub transport: Transport,
}

/// `port 53`, or `TCP port 6379`.
impl fmt::Display for Service {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.transport {
            Transport::Udp => write!(formatter, "port {}", self.port),
            Transport::Tcp => write!(formatter, "TCP port {}", self.port),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct History {
    pub version: u32,
    pub since: Moment,
    pub until: Moment,
    /// The length of each step of `series`.
    pub step_ns: u64,
    /// In order of time. Where there are too many, these are the longest.
    pub incidents: Vec<Incident>,
    pub incidents_left_out: u64,
    /// The whole time, for each port.
    pub ports: Vec<Step>,
    /// By port, and then in order of time. A step in which nothing was recorded is left out.
    pub series: Vec<Step>,
    pub gaps: Vec<Gap>,
    /// The problems that `doctor`'s checks found.
    pub findings: Vec<Found>,
    /// Where it was recorded. `None` if nothing was in this time.
    pub host: Option<Host>,
    pub notes: Vec<String>,
}

impl History {
    /// Shows every time as that zone's clocks did.
    pub fn move_to(&mut self, zone: &TimeZone) {
        let mut moments = vec![&mut self.since, &mut self.until];
        let mut steps: Vec<&mut Step> = self.ports.iter_mut().chain(&mut self.series).collect();
        let mut findings: Vec<&mut Found> = self.findings.iter_mut().collect();
        for incident in &mut self.incidents {
            moments.push(&mut incident.started_at);
            steps.extend(&mut incident.seconds);
            findings.extend(&mut incident.findings);
        }
        moments.extend(self.gaps.iter_mut().map(|gap| &mut gap.started_at));
        moments.extend(steps.into_iter().map(|step| &mut step.started_at));
        moments.extend(findings.into_iter().map(|found| &mut found.started_at));
        for moment in moments {
            moment.move_to(zone);
        }
    }

    pub fn steps_of(&self, service: Service) -> impl Iterator<Item = &Step> {
        self.series
            .iter()
            .filter(move |step| step.service == service)
    }

    pub fn length_ns(&self) -> u64 {
        self.until.ns.saturating_sub(self.since.ns)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Percentiles {
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p99_9: u64,
    pub max: u64,
}

/// One port in one stretch of time. What could not be seen is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Step {
    pub started_at: Moment,
    #[serde(flatten)]
    pub service: Service,
    /// How much of the step was recorded, and how much of that with probes on the sockets.
    pub recorded_ns: u64,
    pub probed_ns: u64,
    /// Those that reached the socket.
    pub requests: Option<u64>,
    pub replies: Option<u64>,
    pub drops: u64,
    pub drops_by_reason: Breakdown,
    pub stalls: Option<u64>,
    pub stalled_ns: Option<u64>,
    /// The time inside this host: from arrival to reply, or to the read where replies could not be
    /// paired.
    pub time_ns: Option<Percentiles>,
    /// Its two parts: from arrival to read, and from read to reply.
    pub wait_ns: Option<Percentiles>,
    pub reply_ns: Option<Percentiles>,
    /// Of `time_ns`: the start and end of each bucket that has any, and its count.
    pub histogram: Vec<[u64; 3]>,
}

impl Step {
    pub fn new(started_ns: u64, service: Service, tally: &Tally) -> Self {
        let probed = |count: u64| (tally.probed_ns > 0).then_some(count);
        let buckets = tally.time.counts.iter().enumerate();
        Self {
            started_at: Moment::utc(started_ns),
            service,
            recorded_ns: tally.recorded_ns,
            probed_ns: tally.probed_ns,
            requests: probed(tally.requests),
            replies: probed(tally.replies),
            drops: tally.dropped(),
            drops_by_reason: tally.drops.clone(),
            stalls: probed(tally.stalls),
            stalled_ns: probed(tally.stalled_ns),
            time_ns: tally.time.percentiles(),
            wait_ns: tally.wait.percentiles(),
            reply_ns: tally.reply.percentiles(),
            histogram: buckets
                .filter(|(_, count)| **count > 0)
                .map(|(at, &count)| [bucket_start_ns(at), bucket_start_ns(at + 1), count])
                .collect(),
        }
    }

    pub fn requests_per_s(&self) -> Option<f64> {
        Some(self.requests? as f64 * 1e9 / self.probed_ns.max(1) as f64)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Incident {
    pub started_at: Moment,
    pub duration_ns: u64,
    pub kind: IncidentKind,
    #[serde(flatten)]
    pub service: Service,
    /// For a stall or a slow spell, what the server's thread was doing, and for a loss its place.
    /// `None` if the evidence shows none.
    pub cause: Option<String>,
    pub summary: String,
    pub fix: Option<String>,
    /// Whether it still lasted when it was last seen.
    pub is_ongoing: bool,
    pub drops: u64,
    pub drops_by_reason: Breakdown,
    /// The thread that was waited for, and the task that had its CPU for longest.
    pub reader: Option<Process>,
    pub holder: Option<Process>,
    /// Where that thread was, innermost function first.
    pub stack: Vec<String>,
    /// The problems that `doctor`'s checks found then.
    pub findings: Vec<Found>,
    /// The seconds around its start and its end, without their histograms.
    pub seconds: Vec<Step>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Gap {
    pub started_at: Moment,
    /// It is 0 where the clock was set back.
    pub duration_ns: u64,
    pub cause: GapCause,
    pub summary: String,
}

/// A finding of `doctor`, and the time that the checks which gave it cover.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Found {
    pub started_at: Moment,
    pub duration_ns: u64,
    pub id: String,
    pub severity: Severity,
    pub subject: Option<String>,
    /// The summary is that of the first check, which covers this much.
    pub sampled_ns: u64,
    pub summary: String,
    pub fix: String,
}
