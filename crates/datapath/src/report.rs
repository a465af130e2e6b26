//! What a datapath did and saw, besides moving messages.

/// Counts by reason. Reasons are `snake_case` names that reach the user's JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reasons(Vec<(&'static str, u64)>);

impl Default for Reasons {
    fn default() -> Self {
        // Room made now is not allocated on the packet path.
        Self(Vec::with_capacity(16))
    }
}

impl Reasons {
    pub fn add(&mut self, reason: &'static str, count: u64) {
        match self.0.iter_mut().find(|(known, _)| *known == reason) {
            Some((_, total)) => *total += count,
            None if count > 0 => self.0.push((reason, count)),
            None => {}
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.iter().for_each(|(reason, count)| self.add(reason, count));
    }

    pub fn get(&self, reason: &str) -> u64 {
        self.iter().find(|(known, _)| *known == reason).map_or(0, |(_, count)| count)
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
    /// TCP connections that were opened, and those that ended, by cause.
    pub connections: u64,
    pub closed: Reasons,
    /// Whether these were still on at the end.
    pub gso: bool,
    pub gro: bool,
    pub ip_id_shortcut: bool,
    /// Whether packets came from a device queue that can be busy-polled.
    pub can_busy_poll: bool,
    /// The CPU on which the kernel last handled a packet for the first flow.
    pub incoming_cpu: Option<usize>,
    pub receive_buffer_bytes: Option<usize>,
    pub congestion: Option<String>,
}
