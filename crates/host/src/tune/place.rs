//! Where each setting lives, and in what form.

use std::io;

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::setting::Knob;
use shortwire_sys::ethtool::{self, Block};

use super::values::{bad_value, show_cpus};

/// Reading, writing and exporting a setting all go by this.
pub enum Place {
    Channels,
    RssTable,
    /// The RSS hash fields of a flow type.
    Hash(&'static str),
    /// A field of an ethtool request.
    Field(Block, &'static str, Form),
    /// An offload, by the kernel's name for it.
    Feature(&'static str),
    File(File, Form),
    /// The ntuple rule at the key's location. A key without one spells out a rule, and its value
    /// says whether that is at any location.
    Rule,
    /// irqbalance's ban on a queue's IRQs.
    Ban,
    Notrack,
    Module,
    Thread,
}

/// A file in `/sys` or `/proc`, by the folder that it is in.
pub enum File {
    Interface(&'static str),
    RxQueue(&'static str),
    TxQueue(&'static str),
    /// Among the interface's own IPv4 sysctls.
    Ipv4Conf(&'static str),
    Cpu(&'static str),
    /// The one that the key names.
    Sysctl,
    IrqAffinity,
}

impl Place {
    pub fn of(knob: Knob) -> Self {
        use Form::{Latency, Mask, Nanoseconds, Plain, Switch};
        use Knob::*;
        use ethtool::{COALESCING, PAUSE, RINGS};

        match knob {
            Channels => Self::Channels,
            RxRing => Self::Field(RINGS, "rx", Plain),
            TxRing => Self::Field(RINGS, "tx", Plain),
            PauseAutoneg => Self::Field(PAUSE, "autoneg", Switch),
            PauseRx => Self::Field(PAUSE, "rx", Switch),
            PauseTx => Self::Field(PAUSE, "tx", Switch),
            Lro => Self::Feature("rx-lro"),
            Ntuple => Self::Feature("rx-ntuple-filter"),
            Gro => Self::Feature("rx-gro"),
            Rxhash => Self::Feature("rx-hashing"),
            AdaptiveRx => Self::Field(COALESCING, "adaptive_rx", Switch),
            AdaptiveTx => Self::Field(COALESCING, "adaptive_tx", Switch),
            RxUsecs => Self::Field(COALESCING, "rx_usecs", Plain),
            TxUsecs => Self::Field(COALESCING, "tx_usecs", Plain),
            RxFrames => Self::Field(COALESCING, "rx_frames", Plain),
            TxFrames => Self::Field(COALESCING, "tx_frames", Plain),
            RssTable => Self::RssTable,
            Rule => Self::Rule,
            HashUdp4 => Self::Hash("udp4"),
            HashUdp6 => Self::Hash("udp6"),
            HashTcp4 => Self::Hash("tcp4"),
            HashTcp6 => Self::Hash("tcp6"),
            Irqbalance => Self::Ban,
            Irq | TxIrq => Self::File(File::IrqAffinity, Mask),
            Xps => Self::File(File::TxQueue("xps_cpus"), Mask),
            Rps => Self::File(File::RxQueue("rps_cpus"), Mask),
            Rfs => Self::File(File::RxQueue("rps_flow_cnt"), Plain),
            ThreadedNapi => Self::File(File::Interface("threaded"), Switch),
            DeferIrqs => Self::File(File::Interface("napi_defer_hard_irqs"), Plain),
            GroFlushTimeout => Self::File(File::Interface("gro_flush_timeout"), Nanoseconds),
            RpFilter => Self::File(File::Ipv4Conf("rp_filter"), Plain),
            Sysctl => Self::File(File::Sysctl, Plain),
            CStateLimit => Self::File(File::Cpu("power/pm_qos_resume_latency_us"), Latency),
            Governor => Self::File(File::Cpu("cpufreq/scaling_governor"), Plain),
            Notrack => Self::Notrack,
            Module => Self::Module,
            Pin => Self::Thread,
        }
    }
}

/// How the kernel writes a value.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Plain,
    Switch,
    Mask,
    Nanoseconds,
    /// `pm_qos_resume_latency_us`, where 0 is no limit and `n/a` is a limit of 0.
    Latency,
}

impl Form {
    /// From the kernel's text to ours.
    pub fn show(self, text: &str) -> io::Result<String> {
        Ok(match (self, text.trim()) {
            (Self::Switch, "0") | (Self::Latency, "0") => "off".into(),
            (Self::Switch, "1") => "on".into(),
            (Self::Mask, mask) => {
                show_cpus(&CpuSet::from_mask(mask).ok_or(io::ErrorKind::InvalidData)?)
            }
            (Self::Nanoseconds, number) => format!("{number}ns"),
            (Self::Latency, number) => format!("{}us", number.replace("n/a", "0")),
            (_, text) => text.split_whitespace().collect::<Vec<_>>().join(" "),
        })
    }

    /// From our text to the kernel's.
    pub fn encode(self, value: &str) -> io::Result<String> {
        Ok(match (self, value) {
            (Self::Switch | Self::Mask | Self::Latency, "off") => "0".into(),
            (Self::Switch, "on") => "1".into(),
            (Self::Mask, cpus) => cpus.parse::<CpuSet>().map_err(bad_value)?.mask(),
            (Self::Latency, "0us") => "n/a".into(),
            (Self::Latency | Self::Nanoseconds, time) => {
                time.trim_end_matches(char::is_alphabetic).into()
            }
            _ => value.into(),
        })
    }
}
