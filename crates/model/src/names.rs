//! Choices that have the same name on the command line and in documents.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ParseError;

macro_rules! named {
    (
        $(#[$doc:meta])*
        $name:ident { $($(#[$attribute:meta])* $variant:ident = $text:literal),+ $(,)? }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        pub enum $name {
            $($(#[$attribute])* #[serde(rename = $text)] $variant),+
        }

        impl $name {
            pub const NAMES: &[&str] = &[$($text),+];
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(match self { $(Self::$variant => $text),+ })
            }
        }

        impl FromStr for $name {
            type Err = ParseError;

            fn from_str(text: &str) -> Result<Self, ParseError> {
                match text.trim().to_lowercase().replace('_', "-").as_str() {
                    $($text => Ok(Self::$variant),)+
                    _ => Err(ParseError(format!("choose one of {}", Self::NAMES.join(", ")))),
                }
            }
        }
    };
}

named! {
    StallCause {
        #[default]
        Running = "running",
        Sleeping = "sleeping",
        Stopped = "stopped",
        Preempted = "preempted",
        Throttled = "throttled",
    }
}

named! {
    IncidentKind {
        #[default]
        Stall = "stall",
        Loss = "loss",
        Slow = "slow",
    }
}

named! {
    /// Why nothing was recorded.
    GapCause {
        #[default]
        NotRunning = "not_running",
        /// It ended without closing the store.
        Killed = "killed",
        Reboot = "reboot",
        /// As on a full disk.
        Unwritable = "unwritable",
        ClockStep = "clock_step",
        /// It got no CPU, or was stopped, or the host was suspended.
        Paused = "paused",
        /// It was older than the store keeps.
        Removed = "removed",
        /// It has neither written since nor closed the store.
        Unknown = "unknown",
    }
}

named! {
    Transport {
        #[default]
        Udp = "udp",
        Tcp = "tcp",
    }
}

named! {
    Io {
        #[default]
        Auto = "auto",
        Socket = "socket",
        Mmsg = "mmsg",
        IoUring = "io-uring",
        AfPacket = "af-packet",
        AfXdp = "af-xdp",
        Xdp = "xdp",
    }
}

named! {
    XdpMode {
        #[default]
        Auto = "auto",
        Native = "native",
        Generic = "generic",
    }
}

named! {
    /// Where the lab's server end does its receive work: on the sender's CPU, or on a thread of its
    /// own.
    Napi {
        #[default]
        Auto = "auto",
        Inline = "inline",
        Threaded = "threaded",
    }
}

named! {
    Steer {
        Shared = "shared",
        #[default]
        Hash = "hash",
        Cpu = "cpu",
    }
}

named! {
    /// How the requests of an open loop are spaced.
    Pacing {
        #[default]
        Even = "even",
        Poisson = "poisson",
        Captured = "captured",
    }
}

named! {
    /// The state of an optimisation.
    Switch {
        #[default]
        Auto = "auto",
        On = "on",
        Off = "off",
    }
}

named! {
    Side {
        #[default]
        Client = "client",
        Server = "server",
        Network = "network",
    }
}

named! {
    /// The part of the path that a stage belongs to.
    Group {
        #[default]
        Application = "application",
        Send = "send",
        Queue = "queue",
        Network = "network",
        Receive = "receive",
        Wakeup = "wakeup",
    }
}

named! {
    /// How `explain` saw the stages.
    Method {
        #[default]
        Bpf = "bpf",
        Timestamps = "timestamps",
    }
}

named! {
    Limiter {
        #[default]
        Server = "server",
        Generator = "generator",
    }
}

named! {
    Better {
        #[default]
        Lower = "lower",
        Higher = "higher",
    }
}

named! {
    Verdict {
        Better = "better",
        Worse = "worse",
        Same = "same",
        #[default]
        Unclear = "unclear",
    }
}

named! {
    Goal {
        #[default]
        Throughput = "throughput",
        Latency = "latency",
    }
}

named! {
    /// What `tune` can change, in the order in which it must: each comes after those that would
    /// undo it.
    Knob {
        #[default]
        Channels = "channels",
        RxRing = "rx-ring",
        TxRing = "tx-ring",
        PauseAutoneg = "pause-autoneg",
        PauseRx = "pause-rx",
        PauseTx = "pause-tx",
        Lro = "lro",
        Ntuple = "ntuple",
        Gro = "gro",
        Rxhash = "rxhash",
        AdaptiveRx = "adaptive-rx",
        AdaptiveTx = "adaptive-tx",
        RxUsecs = "rx-usecs",
        TxUsecs = "tx-usecs",
        RxFrames = "rx-frames",
        TxFrames = "tx-frames",
        RssTable = "rss-table",
        Rule = "rule",
        HashUdp4 = "hash-udp4",
        HashUdp6 = "hash-udp6",
        HashTcp4 = "hash-tcp4",
        HashTcp6 = "hash-tcp6",
        Irqbalance = "irqbalance",
        Irq = "irq",
        TxIrq = "tx-irq",
        Xps = "xps",
        Rps = "rps",
        Rfs = "rfs",
        ThreadedNapi = "threaded-napi",
        DeferIrqs = "defer-irqs",
        GroFlushTimeout = "gro-flush-timeout",
        RpFilter = "rp-filter",
        Sysctl = "sysctl",
        CStateLimit = "c-state-limit",
        Governor = "governor",
        Notrack = "notrack",
        Module = "module",
        Pin = "pin",
    }
}

named! {
    /// A change that weakens security, and so must be allowed by name.
    Weakening {
        #[default]
        NoSourceValidation = "no-source-validation",
        ConntrackBypass = "conntrack-bypass",
        ModuleUnload = "module-unload",
    }
}

impl Io {
    pub fn uses_xdp(self) -> bool {
        matches!(self, Self::AfXdp | Self::Xdp)
    }

    /// Whether it goes past the kernel's UDP stack.
    pub fn is_bypass(self) -> bool {
        self.uses_xdp() || self == Self::AfPacket
    }
}
