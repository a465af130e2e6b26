//! A stretch of one kind of trouble, and the sentences that describe it.

use shortwire_model::Breakdown;
use shortwire_model::drops::Cause;
use shortwire_model::history::{Incident, Service, Step};
use shortwire_model::moment::Moment;
use shortwire_model::names::{IncidentKind, StallCause, Transport};
use shortwire_model::units::{show_count, show_duration};
use shortwire_model::watch::STEAL;
use shortwire_trace::ports::{Blame, Dropped, Stall};

use crate::collector::Second;

/// Stalls are an incident once they add up to this.
const SHORTEST_STALLS_NS: u64 = 100_000_000;
/// So are this many drops, or a few that were most of a busy port's traffic.
pub const FEWEST_DROPS: u64 = 100;
const FEWEST_DROPS_OF_OUTAGE: u64 = 3;
const FEWEST_SLOW_SECONDS: usize = 3;
/// A slow spell is put down to steal that took this share of its time.
const STEAL_SHARE: f64 = 0.02;
/// The evidence keeps this many of the first seconds, and of the last.
const FIRST_SECONDS: usize = 15;
const LAST_SECONDS: usize = 8;

/// Where packets are lost. Each is one of the model's `LOSS_CAUSES`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    SocketBuffer,
    AcceptQueue,
    Firewall,
    NoListener,
    Backlog,
    Qdisc,
    Other,
}

impl Place {
    pub fn of(dropped: &Dropped) -> Self {
        match dropped.cause {
            Cause::ReceiveBuffer | Cause::TcpBuffer => Self::SocketBuffer,
            Cause::AcceptQueue => Self::AcceptQueue,
            Cause::Firewall | Cause::Queue => Self::Firewall,
            Cause::NoListener => Self::NoListener,
            Cause::Backlog => Self::Backlog,
            Cause::Qdisc => Self::Qdisc,
            _ => Self::Other,
        }
    }

    /// Its name, who dropped the packets, and what to do about it.
    fn words(self) -> [&'static str; 3] {
        match self {
            Self::SocketBuffer => [
                "socket_buffer",
                "The full socket",
                "Requests came faster than the server read them. A larger receive buffer rides \
                 out a burst, and a lasting excess needs more workers.",
            ],
            Self::AcceptQueue => [
                "accept_queue",
                "The full accept queue",
                "Connections came faster than the server accepted them. Raise its backlog and \
                 net.core.somaxconn.",
            ],
            Self::Firewall => [
                "firewall",
                "The firewall",
                "Find what changed the rules then. A rate limit, a full conntrack table and an \
                 NFQUEUE drop here too.",
            ],
            Self::NoListener => [
                "no_listener",
                "With nothing listening, the kernel",
                "The server's own log, or its service manager's, says why it ended.",
            ],
            Self::Backlog => [
                "backlog",
                "A CPU's full backlog",
                "Spread the packets over more CPUs, or raise net.core.netdev_max_backlog.",
            ],
            Self::Qdisc => [
                "qdisc",
                "The qdisc",
                "The link or its shaper was full: `tc -s qdisc` shows which.",
            ],
            Self::Other => [
                "other",
                "The kernel",
                "Run `shortwire doctor` if it happens again.",
            ],
        }
    }
}

#[derive(Clone, Debug)]
pub enum Trouble {
    Stalls {
        count: u64,
        stalled_ns: u64,
        longest: Box<Stall>,
    },
    Loss {
        place: Place,
        /// Whether a busy port lost most of its traffic in some second.
        was_outage: bool,
    },
    /// The server's sockets were closed.
    Absence { has_returned: bool },
    Slow {
        usual_ns: u64,
        /// 1 if it is the time to the reply that was slow.
        measure: usize,
        /// The p99 of each slow second, and what was to blame in it.
        seconds: Vec<(u64, Option<Blame>)>,
    },
}

#[derive(Clone, Debug)]
pub struct Spell {
    pub number: u64,
    pub trouble: Trouble,
    pub start_ns: u64,
    pub end_ns: u64,
    stolen_ns: u64,
    /// When it was last given out as an incident.
    pub published_ns: Option<u64>,
    /// One for each reason and direction.
    drops: Vec<Dropped>,
    seconds: Vec<Step>,
}

fn duration(ns: u64) -> String {
    show_duration(ns as f64)
}

/// What a spell comes down to.
#[derive(Default)]
struct Verdict {
    kind: IncidentKind,
    cause: Option<String>,
    sentences: Vec<String>,
    fix: Option<String>,
    blame: Option<Blame>,
}

impl Verdict {
    fn blaming(kind: IncidentKind, first: String, blame: &Blame) -> Self {
        Self {
            kind,
            cause: Some(blame.cause.to_string()),
            sentences: vec![first, blame.summary.clone()],
            fix: Some(blame.fix.clone()),
            blame: Some(blame.clone()),
        }
    }
}

/// The blame of the slowest second among those that have the commonest cause, if most have it.
fn commonest(seconds: &[(u64, Option<Blame>)]) -> Option<&Blame> {
    let blamed = || {
        seconds
            .iter()
            .filter_map(|(p99_ns, blame)| Some((*p99_ns, blame.as_ref()?)))
    };
    let count = |cause: StallCause| blamed().filter(|(_, blame)| blame.cause == cause).count();
    let (_, blame) = blamed()
        .max_by_key(|(p99_ns, blame)| (count(blame.cause), blame.holder.is_some(), *p99_ns))?;
    (2 * count(blame.cause) > seconds.len()).then_some(blame)
}

impl Spell {
    /// `seconds` are those that led up to it.
    pub fn new(number: u64, trouble: Trouble, start_ns: u64, seconds: Vec<Step>) -> Self {
        Self {
            number,
            trouble,
            start_ns,
            end_ns: start_ns,
            stolen_ns: 0,
            published_ns: None,
            drops: Vec::new(),
            seconds,
        }
    }

    pub fn dropped(&self) -> u64 {
        self.drops.iter().map(|dropped| dropped.count).sum()
    }

    pub fn add_drops(&mut self, more: &Dropped) {
        let is_alike = |known: &&mut Dropped| {
            (&known.reason, known.is_request) == (&more.reason, more.is_request)
        };
        match self.drops.iter_mut().find(is_alike) {
            Some(known) => known.count += more.count,
            None => self.drops.push(more.clone()),
        }
    }

    pub fn add_second(&mut self, step: Step) {
        if self.seconds.len() == FIRST_SECONDS + LAST_SECONDS {
            self.seconds.remove(FIRST_SECONDS);
        }
        self.seconds.push(step);
    }

    pub fn add_steal(&mut self, second: &Second) {
        if self.start_ns < second.end_ns && self.end_ns > second.start_ns {
            self.stolen_ns += second.stolen_ns;
        }
    }

    /// Whether what it is made of is known only a second later.
    pub fn is_judged_late(&self) -> bool {
        matches!(self.trouble, Trouble::Loss { .. } | Trouble::Slow { .. })
    }

    pub fn is_incident(&self) -> bool {
        let dropped = self.dropped();
        match &self.trouble {
            _ if dropped >= FEWEST_DROPS => true,
            Trouble::Stalls { stalled_ns, .. } => *stalled_ns >= SHORTEST_STALLS_NS,
            Trouble::Loss { was_outage, .. } => *was_outage && dropped >= FEWEST_DROPS_OF_OUTAGE,
            Trouble::Absence { .. } => true,
            Trouble::Slow { seconds, .. } => seconds.len() >= FEWEST_SLOW_SECONDS,
        }
    }

    /// One for each reason, most packets first.
    fn sentences_on_drops(&self, transport: Transport) -> Vec<String> {
        let mut drops: Vec<&Dropped> = self.drops.iter().collect();
        drops.sort_by_key(|dropped| std::cmp::Reverse(dropped.count));
        let sentence = |dropped: &Dropped| {
            let place = Place::of(dropped);
            let [_, who, _] = place.words();
            let [one, many] = match (transport, dropped.is_request) {
                (Transport::Udp, true) => ["request", "requests"],
                (Transport::Udp, false) => ["reply", "replies"],
                (Transport::Tcp, true) => ["incoming segment", "incoming segments"],
                (Transport::Tcp, false) => ["outgoing segment", "outgoing segments"],
            };
            let what = if dropped.count == 1 { one } else { many };
            let why = match place {
                Place::Other => format!(": {}", dropped.meaning.unwrap_or(&dropped.reason)),
                _ => String::new(),
            };
            format!("{who} dropped {} {what}{why}.", show_count(dropped.count))
        };
        drops.into_iter().map(sentence).collect()
    }

    fn sentence_on_steal(&self) -> String {
        format!(
            "The hypervisor took a CPU away for {} then, which may be the real cause.",
            duration(self.stolen_ns)
        )
    }

    fn of_stalls(&self, count: u64, stalled_ns: u64, longest: &Stall) -> Verdict {
        let first = match count {
            1 => format!("Stalled for {}.", duration(stalled_ns)),
            _ => format!(
                "Stalled {} times in {}, for {} in all and {} at most.",
                show_count(count),
                duration(self.end_ns - self.start_ns),
                duration(stalled_ns),
                duration(longest.duration_ns())
            ),
        };
        let mut verdict = Verdict::blaming(IncidentKind::Stall, first, &longest.blame);
        let could_be_steal = matches!(
            longest.blame.cause,
            StallCause::Running | StallCause::Preempted
        );
        // To the kernel, whichever task had the CPU went on running meanwhile.
        if could_be_steal && 2 * self.stolen_ns >= stalled_ns {
            verdict.sentences.push(self.sentence_on_steal());
        }
        verdict
    }

    fn of_slowness(&self, usual_ns: u64, seconds: &[(u64, Option<Blame>)]) -> Verdict {
        let length_ns = self.end_ns - self.start_ns;
        let worst_ns = seconds.iter().map(|(p99_ns, _)| *p99_ns).max().unwrap_or(0);
        let first = format!(
            "Slow for {}: p99 reached {}, where up to {} is usual.",
            duration(length_ns),
            duration(worst_ns),
            duration(usual_ns)
        );
        let was_stolen = self.stolen_ns as f64 >= STEAL_SHARE * length_ns as f64;
        let (cause, then, fix) = match commonest(seconds) {
            // To the kernel, stolen time is time in which the thread ran, or waited for nobody.
            Some(blame)
                if !was_stolen
                    || blame.holder.is_some()
                    || !matches!(blame.cause, StallCause::Running | StallCause::Preempted) =>
            {
                return Verdict::blaming(IncidentKind::Slow, first, blame);
            }
            _ if was_stolen => (
                Some(STEAL.into()),
                self.sentence_on_steal(),
                Some("Ask for dedicated CPUs, or move to a host that is less crowded.".into()),
            ),
            _ => (None, "The probes show no cause.".into(), None),
        };
        Verdict {
            kind: IncidentKind::Slow,
            cause,
            sentences: vec![first, then],
            fix,
            blame: None,
        }
    }

    fn verdict(&self) -> Verdict {
        let length = duration(self.end_ns - self.start_ns);
        let loss = |cause: &str, first: String, place: Place| Verdict {
            kind: IncidentKind::Loss,
            cause: Some(cause.into()),
            sentences: vec![first],
            fix: Some(place.words()[2].into()),
            blame: None,
        };
        match &self.trouble {
            Trouble::Stalls {
                count,
                stalled_ns,
                longest,
            } => self.of_stalls(*count, *stalled_ns, longest),
            Trouble::Slow {
                usual_ns, seconds, ..
            } => self.of_slowness(*usual_ns, seconds),
            Trouble::Loss { place, .. } => loss(
                place.words()[0],
                format!("Lost packets for {length}."),
                *place,
            ),
            Trouble::Absence { has_returned: true } => {
                loss("restart", "The server restarted.".into(), Place::NoListener)
            }
            Trouble::Absence {
                has_returned: false,
            } => loss(
                "no_listener",
                "The server closed the port.".into(),
                Place::NoListener,
            ),
        }
    }

    /// `wall_offset_ns` is how far the time of day is ahead of the monotonic clock.
    pub fn describe(&self, service: Service, wall_offset_ns: u64, is_ongoing: bool) -> Incident {
        let mut verdict = self.verdict();
        verdict
            .sentences
            .extend(self.sentences_on_drops(service.transport));
        let blame = verdict.blame.unwrap_or_default();
        let mut drops_by_reason = Breakdown::new();
        for dropped in &self.drops {
            *drops_by_reason.entry(dropped.reason.clone()).or_default() += dropped.count;
        }
        let on_the_wall = |ns: u64| Moment::utc(ns.wrapping_add(wall_offset_ns));
        let mut seconds = self.seconds.clone();
        for second in &mut seconds {
            second.started_at = on_the_wall(second.started_at.ns);
        }
        Incident {
            started_at: on_the_wall(self.start_ns),
            duration_ns: self.end_ns - self.start_ns,
            kind: verdict.kind,
            service,
            cause: verdict.cause,
            summary: verdict.sentences.join(" "),
            fix: verdict.fix,
            is_ongoing,
            drops: self.dropped(),
            drops_by_reason,
            reader: blame.reader,
            holder: blame.holder,
            stack: match &self.trouble {
                Trouble::Stalls { longest, .. } => longest.stack.clone(),
                _ => Vec::new(),
            },
            findings: Vec::new(),
            seconds,
        }
    }
}
