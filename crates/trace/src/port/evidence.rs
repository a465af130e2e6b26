//! Whether a packet that follows a request is its reply, or only happened to come next.
//!
//! A server that sends on a tick, or that has several of a client's requests in hand, can alternate
//! with its client as neatly as one that answers each at once. So order alone proves nothing.

use shortwire_sys::trace::Event;

use super::request::{Pickup, Request};

/// Two things this close together are one step of a program, and no coincidence.
const AT_ONCE_NS: u64 = 200_000;

/// How the replies were paired.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub proven: u64,
    /// Replies whose request is a guess, and those that had none.
    pub doubtful: u64,
    pub orphans: u64,
}

impl Tally {
    pub fn count(&mut self, is_proven: bool) {
        if is_proven {
            self.proven += 1;
        } else {
            self.doubtful += 1;
        }
    }
}

/// When the server has sent to one client.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rhythm {
    pub last_ns: Option<u64>,
    interval_ns: Option<u64>,
}

impl Rhythm {
    pub fn note(&mut self, ns: u64) {
        self.interval_ns = self.last_ns.map(|last_ns| ns.saturating_sub(last_ns));
        self.last_ns = Some(ns);
    }

    /// Whether a packet at `ns` comes after the same interval as the last one did, within a tenth.
    fn is_periodic(&self, ns: u64) -> bool {
        let (Some(last_ns), Some(interval_ns)) = (self.last_ns, self.interval_ns) else {
            return false;
        };
        ns.saturating_sub(last_ns).abs_diff(interval_ns) <= interval_ns / 10
    }
}

pub struct Exchange<'a> {
    pub request: &'a Request,
    pub reply: &'a Event,
    pub pickup: Pickup,
    /// Before this reply.
    pub rhythm: Rhythm,
    /// Whether the server had no other request of this client in hand.
    pub is_alone: bool,
}

impl Exchange<'_> {
    /// The thread that read the request went on to send, and no clock of its own set the time.
    pub fn is_caused(&self) -> bool {
        let Self { request, reply, .. } = self;
        let is_quick = reply.ns.saturating_sub(request.arrived.ns) < AT_ONCE_NS;
        match self.pickup {
            // Without probes on the socket, nothing is known of the reader.
            _ if request.read.is_none() => is_quick,
            _ if !request.is_answered_at_once(reply) => false,
            Pickup::Woken => true,
            Pickup::WhileAwake => {
                is_quick
                    || request.left_more
                    || self.takes_turns()
                    || !self.rhythm.is_periodic(reply.ns)
            }
            Pickup::AfterASleep => false,
        }
    }

    /// The client sent the request as soon as it had the last reply, or the server took it from a
    /// backlog then.
    fn takes_turns(&self) -> bool {
        let Some(last_ns) = self.rhythm.last_ns else {
            return false;
        };
        let soon_ns = AT_ONCE_NS.max(self.reply.ns.saturating_sub(last_ns) / 50);
        let follows = |ns: u64| {
            ns.checked_sub(last_ns)
                .is_some_and(|gap_ns| gap_ns < soon_ns)
        };
        follows(self.request.arrived.ns)
            || (self.request.left_more && follows(self.request.last_ns()))
    }

    /// Nothing else could have been answered, and the time of the reply follows from that of the
    /// request.
    pub fn is_only_match(&self) -> bool {
        self.is_alone && (self.takes_turns() || !self.rhythm.is_periodic(self.reply.ns))
    }
}
