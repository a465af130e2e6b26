//! The drops of watched ports, with their reasons in words.

use std::collections::HashMap;
use std::io;

use shortwire_model::drops::{Cause, TracedDrop};
use shortwire_sys::trace::watch::{DropKey, PortTracer};

use crate::drop_watch::traffic;
use crate::drops::Names;

/// Packets of one port that were lost for one reason since the last look.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dropped {
    /// The kernel's name for it, such as `NO_SOCKET`.
    pub reason: String,
    pub cause: Cause,
    pub meaning: Option<&'static str>,
    /// If not, they were replies.
    pub is_request: bool,
    pub count: u64,
    /// The first of them, and the last.
    pub since_ns: u64,
    pub last_ns: u64,
}

impl Dropped {
    /// Whether the server didn't read or accept fast enough.
    pub fn is_overflow(&self) -> bool {
        matches!(
            self.cause,
            Cause::ReceiveBuffer | Cause::TcpBuffer | Cause::AcceptQueue
        )
    }
}

pub(super) struct DropLog {
    earlier: HashMap<DropKey, u64>,
    names: Names,
}

impl DropLog {
    pub fn new(tracer: &PortTracer) -> Self {
        Self {
            earlier: HashMap::new(),
            names: Names::new(tracer.drop_reasons.clone()),
        }
    }

    /// Those that lose a message, each with its port's place in the list.
    pub fn take(&mut self, tracer: &mut PortTracer) -> io::Result<Vec<(usize, Dropped)>> {
        let mut all = Vec::new();
        let totals = tracer.drops()?;
        self.names.learn(totals.iter().map(|(key, _)| key.cause));
        for (key, total) in totals {
            let count = total.count - self.earlier.insert(key, total.count).unwrap_or(0);
            if count == 0 {
                continue;
            }
            let (reason, place) = self.names.of(key.cause);
            let traced = TracedDrop {
                reason,
                place,
                traffic: traffic(key.traffic),
                is_incoming: key.is_incoming,
                // A packet that only passes by, as on a bridge, may have the same port.
                is_ours: false,
                is_outer: false,
                count,
            };
            if traced.cause() == Cause::Routine {
                continue;
            }
            let dropped = Dropped {
                cause: traced.cause(),
                meaning: traced.meaning(),
                reason: traced.reason,
                is_request: key.is_incoming,
                count,
                since_ns: total.first_ns,
                last_ns: total.last_ns,
            };
            all.push((key.port, dropped));
        }
        Ok(all)
    }
}
