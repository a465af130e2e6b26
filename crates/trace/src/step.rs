//! The finest steps of a round trip. A stage is one of them, or a run of them that no probe
//! separates.

use shortwire_model::names::{Group, Side};

/// In the order in which one host takes a message in and answers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Softirq,
    IpInput,
    TransportInput,
    SocketQueue,
    Wakeup,
    ContextSwitch,
    Copy,
    SyscallReturn,
    Application,
    TransportOutput,
    IpOutput,
    Retransmission,
    Qdisc,
    Driver,
    Network,
}

const STEPS: [(Step, &str, Group); 15] = [
    (Step::Softirq, "softirq", Group::Receive),
    (Step::IpInput, "ip_input", Group::Receive),
    (Step::TransportInput, "transport_input", Group::Receive),
    (Step::SocketQueue, "socket_queue", Group::Queue),
    (Step::Wakeup, "wakeup", Group::Wakeup),
    (Step::ContextSwitch, "context_switch", Group::Wakeup),
    (Step::Copy, "copy", Group::Receive),
    (Step::SyscallReturn, "syscall_return", Group::Receive),
    (Step::Application, "application", Group::Application),
    (Step::TransportOutput, "transport_output", Group::Send),
    (Step::IpOutput, "ip_output", Group::Send),
    (Step::Retransmission, "retransmission", Group::Network),
    (Step::Qdisc, "qdisc", Group::Queue),
    (Step::Driver, "driver", Group::Send),
    (Step::Network, "network", Group::Network),
];

impl Step {
    pub fn name(self) -> &'static str {
        STEPS[self as usize].1
    }

    pub fn group(self) -> Group {
        STEPS[self as usize].2
    }
}

/// The client sends the request, the server answers it, and the client takes the reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leg {
    Request,
    Server,
    Reply,
}

impl Leg {
    pub const fn at(self, step: Step) -> Slot {
        Slot(self as usize * STEPS.len() + step as usize)
    }
}

/// One step of one leg. Slots are numbered in path order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(pub usize);

pub const FIRST: Slot = Leg::Request.at(Step::Application);
pub const LAST: Slot = Leg::Reply.at(Step::Application);
pub const SLOTS: usize = LAST.0 + 1;

impl Slot {
    pub fn step(self) -> Step {
        STEPS[self.0 % STEPS.len()].0
    }

    pub fn side(self) -> Side {
        if self.0 / STEPS.len() == Leg::Server as usize {
            Side::Server
        } else {
            Side::Client
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slots(u64);

impl Slots {
    pub fn has(self, slot: Slot) -> bool {
        self.0 >> slot.0 & 1 == 1
    }

    pub fn add(&mut self, slot: Slot) {
        self.0 |= 1 << slot.0;
    }

    pub fn includes(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl FromIterator<Slot> for Slots {
    fn from_iter<I: IntoIterator<Item = Slot>>(slots: I) -> Self {
        Self(slots.into_iter().fold(0, |bits, slot| bits | 1 << slot.0))
    }
}
