//! What a datapath did and saw, besides moving messages.

/// Counts by reason. Reasons are `snake_case` names that reach the user's JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reasons(Vec<(&'static str, u64)>);

impl Default for Reasons {
    fn default() -> Self {
        // Reserved now, so that the packet path doesn't allocate.
        Self(Vec::with_capacity(16))
    }
}

impl Reasons {
    #[cold]
    pub fn add(&mut self, reason: &'static str, count: u64) {
        match self.0.iter_mut().find(|(known, _)| *known == reason) {
            Some((_, total)) => *total += count,
            None if count > 0 => self.0.push((reason, count)),
            None => {}
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (reason, count) in other.iter() {
            self.add(reason, count);
        }
    }

    pub fn get(&self, reason: &str) -> u64 {
        self.iter()
            .find(|(known, _)| *known == reason)
            .map_or(0, |(_, count)| count)
    }

    pub fn total(&self) -> u64 {
        self.iter().map(|(_, count)| count).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + '_ {
        self.0.iter().copied()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The datapath that really ran.
    pub io: crate::Io,
    /// Messages that reached this host but never the caller.
    pub receive_drops: Reasons,
    /// Messages that were queued but never left.
    pub send_failures: Reasons,
    /// Failed sends that were tried again. A qdisc counts these among its drops.
    pub send_retries: u64,
    /// ICMP errors that came back.
    pub icmp: Reasons,
    /// Replies that came to another worker's queue, and were passed on.
    pub handed_over: u64,
    /// Those of the current request, while a client asks for them.
    pub stamps: crate::Stamps,
    /// TCP connections that were opened, and those that ended, by cause.
    pub connections: u64,
    pub closed: Reasons,
    /// Those of a client's connections that took the place of one that had ended.
    pub reconnects: u64,
    /// Connections that ended while part of a reply had come.
    pub cut_replies: u64,
    /// The first TLS handshake, and the connections whose session never got ready.
    pub handshake: Option<crate::stream::session::Handshake>,
    pub failed_sessions: Reasons,
    /// What was wrong with the first session that broke.
    pub fault: Option<String>,
    /// Whether these were still on at the end.
    pub gso: bool,
    pub gro: bool,
    pub ip_id_shortcut: bool,
    /// Whether a peer got a connected socket of its own.
    pub peer_socket: bool,
    /// Whether packets came from a device queue that can be busy-polled.
    pub can_busy_poll: bool,
    /// The CPU on which the kernel last handled a packet for the first flow.
    pub incoming_cpu: Option<usize>,
    pub receive_buffer_bytes: Option<usize>,
    pub congestion: Option<String>,
    pub xdp_mode: Option<crate::XdpMode>,
    pub zero_copy: Option<bool>,
    pub qdisc_bypass: Option<bool>,
    /// The device queues that have a socket.
    pub queues: Option<usize>,
    /// The kernel's own counters for the rings, zeros included. The drops among them are in
    /// `receive_drops` too.
    pub rings: Vec<(&'static str, u64)>,
}

impl Report {
    /// Adds the report of another worker on the same datapath.
    pub fn merge(&mut self, other: &Self) {
        self.receive_drops.merge(&other.receive_drops);
        self.send_failures.merge(&other.send_failures);
        self.icmp.merge(&other.icmp);
        self.closed.merge(&other.closed);
        self.send_retries += other.send_retries;
        self.connections += other.connections;
        self.reconnects += other.reconnects;
        self.handed_over += other.handed_over;
        self.cut_replies += other.cut_replies;
        self.failed_sessions.merge(&other.failed_sessions);
        if self.fault.is_none() {
            self.fault.clone_from(&other.fault);
        }
        self.gso &= other.gso;
        self.ip_id_shortcut &= other.ip_id_shortcut;
        self.can_busy_poll |= other.can_busy_poll;
        self.queues = match (self.queues, other.queues) {
            (Some(ours), Some(theirs)) => Some(ours + theirs),
            _ => None,
        };
        for ((_, ours), (_, theirs)) in self.rings.iter_mut().zip(&other.rings) {
            *ours += theirs;
        }
    }
}

/// Says when to read one of the kernel's 32-bit counts of drops: often enough that it can't wrap in
/// between.
#[derive(Default)]
pub(crate) struct DropSampler {
    batches: u32,
}

impl DropSampler {
    /// Call it once for each batch.
    #[inline]
    pub fn is_due(&mut self) -> bool {
        self.batches = self.batches.wrapping_add(1);
        self.batches.is_multiple_of(1 << 14)
    }
}
