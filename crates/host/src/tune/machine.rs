//! Reads and writes one value of the host, through the kernel's own interfaces. A key here names one queue or CPU.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::setting::{Key, Knob};
use shortwire_model::snapshot::{FlowRule, Nic, Snapshot};
use shortwire_sys::ethtool::{self, Block, Device, FLOW_TYPES, HASH_FIELDS, StoredRule};
use shortwire_sys::netlink;

use super::services;
use super::values::{show_channels, show_cpus, show_hash, show_table, switch};
use crate::{Result, read};

/// Copper links take several seconds to negotiate.
pub const RELINK_PATIENCE: Duration = Duration::from_secs(10);

/// Where a value lives.
enum Place {
    Channels,
    Table,
    Hash(u32),
    Field(Block, &'static str, Form),
    Feature(&'static str),
    File(String, Form),
    Rule(u32),
    Ban(Vec<u32>),
    Notrack(u16),
    Module,
    Thread,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Plain,
    Switch,
    Mask,
    Nanoseconds,
    /// `pm_qos_resume_latency_us`, where 0 is no limit and `n/a` is a limit of 0.
    Latency,
}

pub struct Machine {
    /// With only the one interface.
    pub host: Snapshot,
    pub interface: Option<String>,
}

fn bad_value<T>(_: T) -> io::Error {
    io::ErrorKind::InvalidData.into()
}

impl Form {
    fn show(self, text: &str) -> io::Result<String> {
        Ok(match (self, text.trim()) {
            (Self::Switch, "0") | (Self::Latency, "0") => "off".into(),
            (Self::Switch, "1") => "on".into(),
            (Self::Mask, mask) => show_cpus(&CpuSet::from_mask(mask).ok_or(io::ErrorKind::InvalidData)?),
            (Self::Nanoseconds, number) => format!("{number}ns"),
            (Self::Latency, number) => format!("{}us", number.replace("n/a", "0")),
            (_, text) => text.split_whitespace().collect::<Vec<_>>().join(" "),
        })
    }

    fn encode(self, value: &str) -> io::Result<String> {
        Ok(match (self, value) {
            (Self::Switch | Self::Mask | Self::Latency, "off") => "0".into(),
            (Self::Switch, "on") => "1".into(),
            (Self::Mask, cpus) => cpus.parse::<CpuSet>().map_err(bad_value)?.mask(),
            (Self::Latency, "0us") => "n/a".into(),
            (Self::Latency | Self::Nanoseconds, time) => time.trim_end_matches(char::is_alphabetic).into(),
            _ => value.into(),
        })
    }
}

impl Machine {
    pub fn open(interface: Option<&str>) -> Result<Self> {
        Ok(Self { host: read::for_tuning(interface)?, interface: interface.map(Into::into) })
    }

    /// Finds the queues and IRQs again, which a reset of the link may have replaced.
    fn refresh(&mut self) -> Result<()> {
        *self = Self::open(self.interface.as_deref())?;
        Ok(())
    }

    pub fn nic(&self) -> Option<&Nic> {
        self.host.nics.iter().find(|nic| Some(&nic.name) == self.interface.as_ref())
    }

    /// The queues or CPUs that a knob has a value for.
    pub fn indexes(&self, knob: Knob) -> Vec<usize> {
        if knob.is_per_cpu() {
            return self.host.cpus.iter().map(|cpu| cpu.id).collect();
        }
        if knob == Knob::Rule {
            return self
                .nic()
                .iter()
                .flat_map(|nic| nic.flow_rules.iter().flatten())
                .map(|rule| rule.location as usize)
                .collect();
        }
        let queues = self.nic().into_iter().flat_map(|nic| &nic.queues);
        let mut seen = std::collections::HashSet::new();
        let has_it = |queue: &&shortwire_model::snapshot::Queue| match knob {
            // Queues that share an IRQ have one value between them.
            Knob::Irq | Knob::Irqbalance => queue.rx_irq.is_some_and(|irq| seen.insert(irq)),
            Knob::TxIrq => queue.tx_irq.is_some_and(|irq| queue.rx_irq != Some(irq) && seen.insert(irq)),
            Knob::Xps => queue.has_tx,
            _ => queue.has_rx,
        };
        queues.filter(has_it).map(|queue| queue.index).collect()
    }

    pub fn irq(&self, key: &Key) -> Option<u32> {
        let queue = self.nic()?.queues.iter().find(|queue| Some(queue.index) == key.index)?;
        if key.knob == Knob::Irq { queue.rx_irq } else { queue.tx_irq }
    }

    fn place(&self, key: &Key) -> io::Result<Place> {
        use Knob::*;
        let (name, index) = (self.interface.as_deref().unwrap_or_default(), key.index.unwrap_or(0));
        let of_nic = |file: &str, form| Place::File(format!("/sys/class/net/{name}/{file}"), form);
        let of_cpu =
            |file: &str, form| Place::File(format!("/sys/devices/system/cpu/cpu{index}/{file}"), form);
        let hash = |flow: &str| {
            Place::Hash(FLOW_TYPES.iter().find(|(name, _)| *name == flow).map_or(0, |(_, code)| *code))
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
            Rule => Place::Rule(index as u32),
            Irqbalance => {
                let irqs: Vec<u32> =
                    [Irq, TxIrq].iter().filter_map(|knob| self.irq(&knob.at(index))).collect();
                Place::Ban(Some(irqs).filter(|irqs| !irqs.is_empty()).ok_or(io::ErrorKind::NotFound)?)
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
            Irq | TxIrq => Place::File(
                format!("/proc/irq/{}/smp_affinity", self.irq(key).ok_or(io::ErrorKind::NotFound)?),
                Form::Mask,
            ),
            Xps => of_nic(&format!("queues/tx-{index}/xps_cpus"), Form::Mask),
            Rps => of_nic(&format!("queues/rx-{index}/rps_cpus"), Form::Mask),
            Rfs => of_nic(&format!("queues/rx-{index}/rps_flow_cnt"), Form::Plain),
            ThreadedNapi => of_nic("threaded", Form::Switch),
            DeferIrqs => of_nic("napi_defer_hard_irqs", Form::Plain),
            GroFlushTimeout => of_nic("gro_flush_timeout", Form::Nanoseconds),
            RpFilter => Place::File(format!("/proc/sys/net/ipv4/conf/{name}/rp_filter"), Form::Plain),
            Sysctl => Place::File(format!("/proc/sys/{}", key.name.replace('.', "/")), Form::Plain),
            CStateLimit => of_cpu("power/pm_qos_resume_latency_us", Form::Latency),
            Governor => of_cpu("cpufreq/scaling_governor", Form::Plain),
        })
    }

    fn device(&self) -> io::Result<Device> {
        Device::open(self.interface.as_deref().unwrap_or_default())
    }

    /// The file behind a key, if it has one.
    pub fn file(&self, key: &Key) -> Option<String> {
        if let Ok(Place::File(path, _)) = self.place(key) { Some(path) } else { None }
    }

    pub fn read(&self, key: &Key) -> io::Result<String> {
        match self.place(key)? {
            Place::File(path, form) => form.show(&fs::read_to_string(path)?),
            Place::Field(block, field, form) => {
                form.show(&self.device()?.get(block)?[block.position(field)].to_string())
            }
            Place::Feature(name) => self.device()?.feature(name).map(switch),
            Place::Rule(location) => Ok(match self.device()?.flow_rule(location)? {
                None => "off".into(),
                Some(StoredRule::Plain(rule)) => read::flow_rule(rule).to_string(),
                Some(StoredRule::Raw(words)) => {
                    format!("raw:{}", words.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
                }
            }),
            Place::Ban(irqs) => services::banned_irqs().map(|banned| {
                if irqs.iter().all(|irq| banned.contains(irq)) { "ban" } else { "allow" }.into()
            }),
            Place::Notrack(port) => Ok(switch(
                netlink::nftables()?.0.iter().any(|chain| chain.path[1] == netlink::notrack_table(port)),
            )),
            Place::Module => Ok(switch(services::is_loaded(&key.name))),
            Place::Thread => services::affinity(&key.name),
            Place::Channels => self
                .device()?
                .get(ethtool::CHANNELS)
                .map(|all| show_channels([all[4], all[5], all[7]].map(u64::from))),
            Place::Hash(flow) => show_hash(self.device()?.hash_fields(flow)?),
            Place::Table => match self.device()?.rss_table()? {
                table if table.is_empty() => Err(io::ErrorKind::Unsupported.into()),
                table => Ok(show_table(
                    &table.into_iter().map(|queue| queue as usize).collect::<Vec<_>>(),
                    self.indexes(Knob::Rps).len(),
                )),
            },
        }
    }

    fn write_channels(&self, value: &str) -> io::Result<()> {
        let (device, counts) = (
            self.device()?,
            value
                .split(':')
                .map(str::parse)
                .collect::<std::result::Result<Vec<u32>, _>>()
                .map_err(bad_value)?,
        );
        let mut all = device.get(ethtool::CHANNELS)?;
        [all[4], all[5], all[7]] = match counts[..] {
            [rx, tx, combined] => [rx, tx, combined],
            [count] if all[7] > 0 => [0, 0, count],
            [count] => [count, count, 0],
            _ => return Err(bad_value(())),
        };
        device.set(ethtool::CHANNELS, &all)
    }

    fn write_table(&self, value: &str) -> io::Result<()> {
        let device = self.device()?;
        let queues: Vec<u32> = match value.strip_prefix("table:") {
            Some(entries) => entries
                .split(',')
                .map(str::parse)
                .collect::<std::result::Result<_, _>>()
                .map_err(bad_value)?,
            // A table that is reset, rather than written, is the driver's to manage again.
            None if value == "default" => Vec::new(),
            None => value.parse::<CpuSet>().map_err(bad_value)?.iter().map(|queue| queue as u32).collect(),
        };
        device.set_rss_table(&queues.into_iter().cycle().take(device.rss_table()?.len()).collect::<Vec<_>>())
    }

    fn write(&self, key: &Key, value: &str) -> io::Result<()> {
        match self.place(key)? {
            Place::File(path, form) => {
                let line = form.encode(value)? + "\n";
                OpenOptions::new().write(true).open(&path)?.write_all(line.as_bytes())?;
                // Open connections keep their validated route, so an SSH login would not show that it is cut off.
                if path.ends_with("/rp_filter") {
                    fs::write("/proc/sys/net/ipv4/route/flush", "1")?;
                }
                Ok(())
            }
            Place::Field(block, field, form) => {
                let mut all = self.device()?.get(block)?;
                all[block.position(field)] = form.encode(value)?.parse().map_err(bad_value)?;
                self.device()?.set(block, &all)
            }
            Place::Feature(name) => self.device()?.set_feature(name, value == "on"),
            Place::Channels => self.write_channels(value),
            Place::Rule(location) if value == "off" => self.device()?.delete_flow_rule(location),
            Place::Rule(_) if let Some(words) = value.strip_prefix("raw:") => {
                let words: std::result::Result<Vec<u32>, _> = words.split(',').map(str::parse).collect();
                self.device()?.insert_raw_flow_rule(&words.map_err(bad_value)?)
            }
            Place::Rule(location) => {
                let FlowRule { flow_type, source, destination, source_port, destination_port, queue, .. } =
                    value.parse().map_err(bad_value)?;
                let flow_type =
                    FLOW_TYPES.iter().map(|(name, _)| *name).find(|name| flow_type.as_deref() == Some(name));
                self.device()?.insert_flow_rule(&ethtool::FlowRule {
                    location,
                    flow_type,
                    source,
                    destination,
                    source_port,
                    destination_port,
                    queue,
                })
            }
            Place::Ban(irqs) => services::set_banned(&irqs, value == "ban"),
            Place::Notrack(port) => netlink::set_notrack(port, value == "on"),
            Place::Module => services::set_loaded(&key.name, value == "on"),
            Place::Thread => services::set_affinity(&key.name, &value.parse().map_err(bad_value)?),
            Place::Table => self.write_table(value),
            Place::Hash(flow) => {
                let bits = HASH_FIELDS
                    .iter()
                    .filter(|(letter, _)| value.contains(*letter))
                    .map(|(_, bit)| bit)
                    .sum();
                self.device()?.set_hash_fields(flow, bits)
            }
        }
    }

    /// Unlike the link's operational state, this changes as soon as the driver says so.
    fn has_carrier(&self) -> bool {
        let name = self.interface.as_deref().unwrap_or_default();
        fs::read_to_string(format!("/sys/class/net/{name}/carrier")).is_ok_and(|text| text.trim() == "1")
    }

    /// A link that comes back is negotiated anew, which overwrites pause settings that were made meanwhile.
    fn wait_for_carrier(&self) {
        let deadline = Instant::now() + RELINK_PATIENCE;
        while !self.has_carrier() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// Writes a value and reads it back, since drivers round, drop and ignore what they don't like.
    pub fn set(&mut self, key: &Key, value: &str) -> std::result::Result<(), String> {
        let failed =
            |error: io::Error| format!("cannot set {} to {value}: {}", self.name(key), crate::cause(&error));
        let may_lose_carrier = key.knob.resets_link() && self.has_carrier();
        self.write(key, value).map_err(failed)?;
        if may_lose_carrier {
            self.wait_for_carrier();
        }
        if key.knob.resets_link() {
            self.refresh().map_err(|error| error.to_string())?;
        }
        match self.read(key) {
            Ok(now) if now == value => Ok(()),
            Ok(now) => Err(format!("cannot set {} to {value}: the kernel made it {now}", self.name(key))),
            Err(error) => Err(format!("cannot read {} back: {}", self.name(key), crate::cause(&error))),
        }
    }

    /// `rps.3 of eth0`.
    pub fn name(&self, key: &Key) -> String {
        self.interface
            .as_ref()
            .filter(|_| key.knob.needs_interface())
            .map_or(key.to_string(), |name| format!("{key} of {name}"))
    }
}
