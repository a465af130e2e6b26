//! One of the program's sockets, and the reasons for which the kernel may have to keep it.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use shortwire_base::parameter::{ALLOW, PORT};
use shortwire_model::accelerate;
use shortwire_preload::protocol::Refusal;
use shortwire_preload::shared::Slot;
use shortwire_sys::claim::Name;
use shortwire_sys::poll::Epoll;

use crate::facts::Facts;
use crate::lanes::Counts;

/// After a stall, the kernel keeps a socket for this long. That doubles with each stall that
/// follows.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    OtherPort,
    OtherInterface,
    TooMany,
    Refused(Refusal),
    Option(&'static str),
    Firewall(String),
    SourceCheck,
    MacChanged,
    NoLane(String),
    Stalled,
    Shared,
    NotRead,
}

fn explain(refusal: Refusal) -> &'static str {
    match refusal {
        Refusal::OneShot => "it waits with EPOLLONESHOT",
        Refusal::ManyEpollSets => "it is in too many epoll sets, or too deep in them",
        Refusal::ShutDown => "the program has shut it down",
        Refusal::UnreadErrors => "the program leaves errors unread in its error queue",
        Refusal::OwnSteering => "the program steers its reuseport group with a filter of its own",
        Refusal::OwnSeccomp => {
            "the program has a seccomp filter, which could kill it for the library's calls"
        }
        Refusal::AsksForStamp => "the program asks for times of arrival with SIOCGSTAMP",
        Refusal::DescriptorTaken => "the program has replaced a descriptor of the library's",
        Refusal::StickyPacketInfo => "it sets its source with the option IPV6_PKTINFO",
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OtherPort => write!(out, "its port was not given with {PORT}"),
            Self::OtherInterface => write!(out, "it has no address that this interface serves"),
            Self::TooMany => write!(out, "the program has too many UDP sockets"),
            Self::Refused(refusal) => out.write_str(explain(*refusal)),
            Self::Option(name) => write!(out, "it uses {name}, which needs the kernel"),
            Self::Firewall(rule) => write!(
                out,
                "its packets would go past {rule}. To accept that, pass {ALLOW} firewall-bypass"
            ),
            Self::SourceCheck => write!(
                out,
                "rp_filter is on, with routing rules or too many routes to follow"
            ),
            Self::MacChanged => write!(out, "the interface has gone, or has a new MAC address"),
            Self::NoLane(cause) => write!(out, "it could not be given an AF_XDP socket: {cause}"),
            Self::Stalled => write!(
                out,
                "its packets lay unread for 100 ms, and were handed back"
            ),
            Self::Shared => write!(
                out,
                "it shares its address with a socket that is not accelerated"
            ),
            Self::NotRead => write!(
                out,
                "it had no traffic, or is not read through the C library, as with io_uring"
            ),
        }
    }
}

pub struct Socket {
    pub facts: Facts,
    pub slot: &'static Slot,
    /// It is readable while any of its lanes is. The program waits on it.
    pub ready: Epoll,
    /// By queue.
    pub lanes: BTreeMap<usize, u16>,
    pub counts: Counts,
    /// One that lasts for as long as the socket.
    pub refusal: Option<Reason>,
    /// Why it has no lanes now.
    pub reason: Option<Reason>,
    pub was_read: bool,
    pub is_closed: bool,
    /// The polls in a row that did not find it in the kernel's table.
    pub times_missed: u32,
    /// It tells `doctor` and `explain` that they can't see in.
    pub claim: Option<Name>,
    /// The end of the pause after its last stall, and that pause's length.
    pause: Option<(Instant, Duration)>,
}

impl Socket {
    pub fn new(facts: Facts, slot: &'static Slot, ready: Epoll) -> Self {
        Self {
            facts,
            slot,
            ready,
            lanes: BTreeMap::new(),
            counts: Counts::default(),
            refusal: None,
            reason: Some(Reason::NotRead),
            was_read: false,
            is_closed: false,
            times_missed: 0,
            claim: None,
            pause: None,
        }
    }

    pub fn pause(&mut self) {
        let length = match self.pause {
            Some((end, length)) if end.elapsed() < LONGEST_PAUSE => (2 * length).min(LONGEST_PAUSE),
            _ => FIRST_PAUSE,
        };
        self.pause = Some((Instant::now() + length, length));
        self.was_read = false;
        self.slot.was_read.set(false);
    }

    pub fn is_paused(&self) -> bool {
        self.pause.is_some_and(|(end, _)| Instant::now() < end)
    }

    /// Its lanes must have been taken back.
    pub fn row(&self) -> accelerate::Socket {
        let Counts {
            received,
            sent,
            drops,
            bad_frames,
        } = self.counts;
        let stalled = self.pause.map(|_| Reason::Stalled);
        let reason = self
            .reason
            .clone()
            .filter(|reason| *reason != Reason::NotRead || stalled.is_none())
            .or(stalled);
        accelerate::Socket {
            received,
            sent,
            through_kernel: self
                .refusal
                .is_none()
                .then(|| self.slot.through_kernel.get()),
            drops,
            bad_frames,
            ..declined_row(&self.facts, reason)
        }
    }
}

pub fn declined_row(facts: &Facts, reason: Option<Reason>) -> accelerate::Socket {
    accelerate::Socket {
        address: facts.local,
        peer: facts.peer,
        received: 0,
        sent: 0,
        through_kernel: None,
        drops: 0,
        bad_frames: 0,
        why_not: reason.map(|reason| reason.to_string()),
    }
}
