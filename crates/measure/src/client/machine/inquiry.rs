//! A question to the server that is no request of the run. It is repeated until it is answered.

const RETRY_NS: u64 = 250_000_000;
/// A server that is still working through a flood drops or delays the question.
const TRIES_AROUND_A_FLOOD: u64 = 20;
const TRIES_AFTER_INTERRUPTION: u64 = 4;

#[derive(Default)]
pub struct Inquiry {
    pub message: Vec<u8>,
    /// Whether a try waits to be queued.
    pub is_due: bool,
    pub next_try_ns: u64,
    pub tries: u64,
    most_tries: u64,
    /// How often ICMP had said "port unreachable" by the first try.
    earlier_refusals: u64,
}

impl Inquiry {
    pub fn new(message: Vec<u8>, first_try_ns: u64, most_tries: u64) -> Self {
        Self {
            message,
            next_try_ns: first_try_ns,
            most_tries,
            ..Self::default()
        }
    }

    pub fn tries_around_a_flood(timeout_ns: u64) -> u64 {
        TRIES_AROUND_A_FLOOD.max(timeout_ns.div_ceil(RETRY_NS))
    }

    /// Makes the next try due, or returns false if there is no point in one.
    pub fn try_again(&mut self, now: u64, refusals: u64, is_interrupted: bool) -> bool {
        if self.tries == 0 {
            self.earlier_refusals = refusals;
        }
        // One refusal may still be for an earlier message.
        let is_refused = refusals > self.earlier_refusals + 1;
        let is_out_of_tries = self.tries >= self.most_tries
            || (is_interrupted && self.tries >= TRIES_AFTER_INTERRUPTION);
        if is_refused || is_out_of_tries {
            return false;
        }
        self.tries += 1;
        self.is_due = true;
        self.next_try_ns = now + RETRY_NS;
        true
    }
}
