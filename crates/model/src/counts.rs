//! What became of the requests of a run.

use std::ops::AddAssign;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Counts {
    pub sent: u64,
    pub received: u64,
    pub lost: u64,
    pub late: u64,
    pub duplicated: u64,
    pub reordered: u64,
    pub invalid: u64,
    pub send_errors: u64,
    pub refused: u64,
}

impl Counts {
    pub fn named(&self) -> [(&'static str, u64); 9] {
        [
            ("sent", self.sent),
            ("received", self.received),
            ("lost", self.lost),
            ("late", self.late),
            ("duplicated", self.duplicated),
            ("reordered", self.reordered),
            ("invalid", self.invalid),
            ("send_errors", self.send_errors),
            ("refused", self.refused),
        ]
    }

    pub fn attempts(&self) -> u64 {
        self.sent + self.send_errors
    }

    /// Attempts that got no useful answer.
    pub fn failures(&self) -> u64 {
        self.lost + self.send_errors + self.refused
    }

    /// False only after a `--one-way` flood whose server never said how much had arrived.
    pub fn is_settled(&self) -> bool {
        self.received.saturating_add(self.lost) >= self.sent
    }

    pub fn loss(&self) -> Option<f64> {
        (self.sent > 0 && self.is_settled()).then(|| self.lost as f64 / self.sent as f64)
    }

    pub fn failure(&self) -> Option<f64> {
        (self.attempts() > 0 && self.is_settled())
            .then(|| self.failures() as f64 / self.attempts() as f64)
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.sent += other.sent;
        self.received += other.received;
        self.lost += other.lost;
        self.late += other.late;
        self.duplicated += other.duplicated;
        self.reordered += other.reordered;
        self.invalid += other.invalid;
        self.send_errors += other.send_errors;
        self.refused += other.refused;
    }
}
