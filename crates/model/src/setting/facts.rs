//! The table of settings: all that is known of each [`Knob`] without a host to look at.

use super::syntax::Syntax;
use crate::names::{Knob, Weakening};

pub struct Facts {
    pub scope: Scope,
    pub syntax: Syntax,
    /// `None` if the driver has no part in it.
    pub request: Option<Request>,
    pub resets_link: bool,
    /// A value that is not set in the knob's usual turn, and when it is set instead.
    pub out_of_turn: Option<(&'static str, Turn)>,
    pub weakens: Option<Weakens>,
}

/// What a setting has one value for. That decides what may follow the dot in its key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Interface,
    Queue,
    /// The IRQ of a queue. Unlike the queue, it belongs to the whole host.
    QueueIrq,
    /// A location in the interface's table of ntuple rules.
    RuleLocation,
    Cpu,
    Sysctl,
    UdpPort,
    Module,
    Thread,
}

/// The `ethtool` request that carries a setting to the driver.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Request {
    Pause,
    Coalescing,
    /// One whose settings don't depend on each other.
    Other,
}

#[derive(Clone, Copy)]
pub enum Turn {
    Before(Knob),
    After(Knob),
}

/// Which values turn a protection off.
#[derive(Clone, Copy)]
pub enum Weakens {
    At(&'static str, Weakening),
    ExceptAt(&'static str, Weakening),
}

/// Only strict mode validates the source.
pub const RP_FILTER_WEAKENS: Weakens = Weakens::ExceptAt("1", Weakening::NoSourceValidation);

impl Facts {
    pub fn of(knob: Knob) -> Self {
        use Knob::*;
        use Syntax::{CpuList, Number, Switch};
        use Turn::{After, Before};

        match knob {
            Channels => Self::ethtool(Number(1..=8192)).resetting_link(),
            RxRing | TxRing => Self::ethtool(Number(1..=1 << 20)).resetting_link(),
            PauseAutoneg | PauseRx => Self::pause(),
            // sfc sends pause frames only if it obeys them too (`efx_ethtool_set_pauseparam`).
            PauseTx => Self::pause().setting("off", Before(PauseRx)),
            Lro | Ntuple => Self::ethtool(Switch).resetting_link(),
            Gro | Rxhash => Self::ethtool(Switch),
            // Intel's drivers refuse a new time while they adapt (`ice_set_rc_coalesce`).
            AdaptiveRx | AdaptiveTx => Self::coalescing(Switch).setting("on", After(TxFrames)),
            RxUsecs | TxUsecs | RxFrames | TxFrames => Self::coalescing(Number(0..=1_000_000)),
            RssTable => Self::ethtool(CpuList(&["default"])),
            // A rule may name a queue that is about to go.
            Rule => Self::ethtool(Syntax::FlowRule)
                .per(Scope::RuleLocation)
                .setting("off", Before(Channels)),
            HashUdp4 | HashUdp6 | HashTcp4 | HashTcp6 => Self::ethtool(Syntax::HashFields),
            Irqbalance => Self::new(Syntax::BanOrAllow).per(Scope::QueueIrq),
            Irq | TxIrq => Self::new(Syntax::IrqCpus).per(Scope::QueueIrq),
            Xps => Self::new(Syntax::XpsCpus).per(Scope::Queue),
            Rps => Self::new(CpuList(&["off"])).per(Scope::Queue),
            Rfs => Self::new(Syntax::FlowCount).per(Scope::Queue),
            // A veth loses its NAPI when its GRO is turned off.
            ThreadedNapi => Self::new(Switch).setting("off", Before(Channels)),
            DeferIrqs => Self::new(Number(0..=1_000_000)),
            GroFlushTimeout => Self::new(Syntax::Nanoseconds),
            RpFilter => Self::new(Number(0..=2)).weakening(RP_FILTER_WEAKENS),
            Sysctl => Self::new(Syntax::Numbers).per(Scope::Sysctl),
            CStateLimit => Self::new(Syntax::MicrosecondsOrOff).per(Scope::Cpu),
            Governor => Self::new(Syntax::GovernorName).per(Scope::Cpu),
            Notrack => Self::new(Switch)
                .per(Scope::UdpPort)
                .weakening(Weakens::At("on", Weakening::ConntrackBypass)),
            Module => Self::new(Switch)
                .per(Scope::Module)
                .weakening(Weakens::At("off", Weakening::ModuleUnload)),
            Pin => Self::new(CpuList(&[])).per(Scope::Thread),
        }
    }

    /// One value for the whole interface, which the kernel sets without its driver.
    fn new(syntax: Syntax) -> Self {
        Self {
            scope: Scope::Interface,
            syntax,
            request: None,
            resets_link: false,
            out_of_turn: None,
            weakens: None,
        }
    }

    fn ethtool(syntax: Syntax) -> Self {
        Self {
            request: Some(Request::Other),
            ..Self::new(syntax)
        }
    }

    fn pause() -> Self {
        Self {
            request: Some(Request::Pause),
            resets_link: true,
            ..Self::new(Syntax::Switch)
        }
    }

    fn coalescing(syntax: Syntax) -> Self {
        Self {
            request: Some(Request::Coalescing),
            ..Self::new(syntax)
        }
    }

    fn per(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    fn resetting_link(self) -> Self {
        Self {
            resets_link: true,
            ..self
        }
    }

    fn setting(self, value: &'static str, turn: Turn) -> Self {
        Self {
            out_of_turn: Some((value, turn)),
            ..self
        }
    }

    fn weakening(self, weakens: Weakens) -> Self {
        Self {
            weakens: Some(weakens),
            ..self
        }
    }
}
