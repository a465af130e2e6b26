//! Where each setting lives, and in what form.

use std::io;

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::setting::{Key, Knob};
use shortwire_sys::ethtool::{self, Block, FLOW_TYPES};

use super::machine::Machine;
use super::values::{bad_value, show_cpus};

pub enum Place {
    Channels,
    Table,
    Hash(u32),
    Field(Block, &'static str, Form),
    Feature(&'static str),
    File(String, Form),
    /// The rule at a location.
    Rule(u32),
    /// Whether the rule that the key spells out is at any location.
    RuleAnywhere,
    Ban(Vec<u32>),
    Notrack(u16),
    Module,
    Thread,
}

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

impl Machine {
    pub(super) fn place(&self, key: &Key) -> io::Result<Place> {
        use Knob::*;
        let (name, index) = (
            self.interface.as_deref().unwrap_or_default(),
            key.index.unwrap_or(0),
        );
        let of_nic = |file: &str, form| Place::File(format!("/sys/class/net/{name}/{file}"), form);
        let of_cpu = |file: &str, form| {
            Place::File(format!("/sys/devices/system/cpu/cpu{index}/{file}"), form)
        };
        let hash = |flow: &str| {
            Place::Hash(
                FLOW_TYPES
                    .iter()
                    .find(|(name, _)| *name == flow)
                    .map_or(0, |(_, code)| *code),
            )
        };
        Ok(match key.knob {
            Channels => Place::Channels,
            RxRing => Place::Field(ethtool::RINGS, "rx", Form::Plain),
            TxRing => Place::Field(ethtool::RINGS, "tx", Form::Plain),
            PauseAutoneg => Place::Field(ethtool::PAUSE, "autoneg", Form::Switch),
            PauseRx => Place::Field(ethtool::PAUSE, "rx", Form::Switch),
            PauseTx => Place::Field(ethtool::PAUSE, "tx", Form::Switch),
            Lro => Place::Feature("rx-lro"),
            Ntuple => Place::Feature("rx-ntuple-filter"),
            Gro => Place::Feature("rx-gro"),
            Rxhash => Place::Feature("rx-hashing"),
            RssTable => Place::Table,
            Rule => key
                .index
                .map_or(Place::RuleAnywhere, |location| Place::Rule(location as u32)),
            Irqbalance => {
                let irqs: Vec<u32> = [Irq, TxIrq]
                    .iter()
                    .filter_map(|knob| self.irq(&knob.at(index)))
                    .collect();
                Place::Ban(
                    Some(irqs)
                        .filter(|irqs| !irqs.is_empty())
                        .ok_or(io::ErrorKind::NotFound)?,
                )
            }
            Notrack => Place::Notrack(index as u16),
            Module => Place::Module,
            Pin => Place::Thread,
            HashUdp4 => hash("udp4"),
            HashUdp6 => hash("udp6"),
            HashTcp4 => hash("tcp4"),
            HashTcp6 => hash("tcp6"),
            AdaptiveRx => Place::Field(ethtool::COALESCING, "adaptive_rx", Form::Switch),
            AdaptiveTx => Place::Field(ethtool::COALESCING, "adaptive_tx", Form::Switch),
            RxUsecs => Place::Field(ethtool::COALESCING, "rx_usecs", Form::Plain),
            TxUsecs => Place::Field(ethtool::COALESCING, "tx_usecs", Form::Plain),
            RxFrames => Place::Field(ethtool::COALESCING, "rx_frames", Form::Plain),
            TxFrames => Place::Field(ethtool::COALESCING, "tx_frames", Form::Plain),
            Irq | TxIrq => Place::File(
                format!(
                    "/proc/irq/{}/smp_affinity",
                    self.irq(key).ok_or(io::ErrorKind::NotFound)?
                ),
                Form::Mask,
            ),
            Xps => of_nic(&format!("queues/tx-{index}/xps_cpus"), Form::Mask),
            Rps => of_nic(&format!("queues/rx-{index}/rps_cpus"), Form::Mask),
            Rfs => of_nic(&format!("queues/rx-{index}/rps_flow_cnt"), Form::Plain),
            ThreadedNapi => of_nic("threaded", Form::Switch),
            DeferIrqs => of_nic("napi_defer_hard_irqs", Form::Plain),
            GroFlushTimeout => of_nic("gro_flush_timeout", Form::Nanoseconds),
            RpFilter => Place::File(
                format!("/proc/sys/net/ipv4/conf/{name}/rp_filter"),
                Form::Plain,
            ),
            Sysctl => Place::File(
                format!("/proc/sys/{}", key.name.replace('.', "/")),
                Form::Plain,
            ),
            CStateLimit => of_cpu("power/pm_qos_resume_latency_us", Form::Latency),
            Governor => of_cpu("cpufreq/scaling_governor", Form::Plain),
        })
    }
}
