//! Reads one value of the host, and in `write` sets one. A key here names one queue or CPU.

mod write;

use std::collections::HashSet;
use std::io;
use std::rc::Rc;

use shortwire_base::Result;
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::setting::{Key, Knob};
use shortwire_model::snapshot::{Nic, Queue, Snapshot};
use shortwire_sys::ethtool::{self, FLOW_TYPES};
use shortwire_sys::netlink;

use super::kernel::{Driver, Kernel};
use super::place::{File, Place};
use super::values::{numbers, show_channels, show_hash, show_rule, show_table, switch};
use super::{irqbalance, services};
use crate::drivers;
pub use write::{RELINK_PATIENCE, in_any_order, is_not_offered};

pub struct Machine {
    pub kernel: Rc<dyn Kernel>,
    /// With only the one interface.
    pub host: Snapshot,
    pub interface: Option<String>,
}

impl Machine {
    pub fn open(kernel: Rc<dyn Kernel>, interface: Option<&str>) -> Result<Self> {
        Ok(Self {
            host: kernel.snapshot(interface)?,
            kernel,
            interface: interface.map(Into::into),
        })
    }

    pub fn nic(&self) -> Option<&Nic> {
        self.host
            .nics
            .iter()
            .find(|nic| Some(&nic.name) == self.interface.as_ref())
    }

    /// The interface's queues, if there is an interface.
    pub fn queues(&self) -> &[Queue] {
        self.nic().map_or(&[], |nic| &nic.queues)
    }

    /// The queues or CPUs that a knob has a value for.
    pub fn indexes(&self, knob: Knob) -> Vec<usize> {
        if knob.is_per_cpu() {
            return self.host.cpus.iter().map(|cpu| cpu.id).collect();
        }
        let queues = self.queues().iter();
        let mut seen = HashSet::new();
        let has_it = |queue: &&Queue| match knob {
            // Queues that share an IRQ have one value between them.
            Knob::Irq | Knob::Irqbalance => queue.rx_irq.is_some_and(|irq| seen.insert(irq)),
            Knob::TxIrq => queue
                .tx_irq
                .is_some_and(|irq| queue.rx_irq != Some(irq) && seen.insert(irq)),
            Knob::Xps => queue.has_tx,
            _ => queue.has_rx,
        };
        queues.filter(has_it).map(|queue| queue.index).collect()
    }

    /// A key for each queue or CPU that a knob has a value for.
    pub fn keys(&self, knob: Knob) -> Vec<Key> {
        let indexes = self.indexes(knob);
        indexes.into_iter().map(|index| knob.at(index)).collect()
    }

    pub fn irq(&self, key: &Key) -> Option<u32> {
        let index = key.index?;
        let queue = self.queues().iter().find(|queue| queue.index == index)?;
        if key.knob == Knob::Irq {
            queue.rx_irq
        } else {
            queue.tx_irq
        }
    }

    /// The receive IRQ and the transmit IRQ of the key's queue.
    fn queue_irqs(&self, key: &Key) -> io::Result<Vec<u32>> {
        let queue = key.index.unwrap_or(0);
        let irqs = [
            self.irq(&Knob::Irq.at(queue)),
            self.irq(&Knob::TxIrq.at(queue)),
        ];
        let irqs: Vec<u32> = irqs.into_iter().flatten().collect();
        if irqs.is_empty() {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(irqs)
    }

    fn driver(&self) -> io::Result<Box<dyn Driver + '_>> {
        self.kernel
            .driver(self.interface.as_deref().unwrap_or_default())
    }

    /// The file behind a key, if it has one.
    pub fn file(&self, key: &Key) -> Option<String> {
        match Place::of(key.knob) {
            Place::File(file, _) => self.path(file, key).ok(),
            _ => None,
        }
    }

    fn path(&self, file: File, key: &Key) -> io::Result<String> {
        let nic = self.interface.as_deref().unwrap_or_default();
        let index = key.index.unwrap_or(0);
        Ok(match file {
            File::Interface(name) => format!("/sys/class/net/{nic}/{name}"),
            File::RxQueue(name) => format!("/sys/class/net/{nic}/queues/rx-{index}/{name}"),
            File::TxQueue(name) => format!("/sys/class/net/{nic}/queues/tx-{index}/{name}"),
            File::Ipv4Conf(name) => format!("/proc/sys/net/ipv4/conf/{nic}/{name}"),
            File::Cpu(name) => format!("/sys/devices/system/cpu/cpu{index}/{name}"),
            File::Sysctl => format!("/proc/sys/{}", key.name.replace('.', "/")),
            File::IrqAffinity => {
                let irq = self.irq(key).ok_or(io::ErrorKind::NotFound)?;
                format!("/proc/irq/{irq}/smp_affinity")
            }
        })
    }

    pub fn picks_rule_locations(&self) -> bool {
        self.nic().is_some_and(|nic| nic.picks_rule_locations)
    }

    pub fn rule_at(&self, location: u32) -> io::Result<Option<String>> {
        let driver = self.driver()?;
        if !driver.rule_locations()?.contains(&location) {
            return Ok(None);
        }
        Ok(Some(show_rule(driver.rule(location)?)))
    }

    pub fn location_of(&self, rule: &str) -> io::Result<Option<u32>> {
        let driver = self.driver()?;
        for location in driver.rule_locations()? {
            if show_rule(driver.rule(location)?) == rule {
                return Ok(Some(location));
            }
        }
        Ok(None)
    }

    /// A key for each rule that someone has set.
    pub fn rules(&self) -> Vec<Key> {
        let Some(nic) = self.nic() else {
            return Vec::new();
        };
        let has_rfs = nic
            .queues
            .iter()
            .any(|queue| queue.rfs_flows.unwrap_or(0) > 0);
        let may_be_for_rfs = has_rfs && drivers::of(nic).lists_rfs_rules;
        let mut keys = Vec::new();
        for rule in nic.flow_rules.iter().flatten() {
            if may_be_for_rfs && rule.source.is_some() && rule.source_port.is_some() {
                continue;
            }
            if !nic.picks_rule_locations {
                keys.push(Knob::Rule.at(rule.location as usize));
            } else if let Ok(Some(name)) = self.rule_at(rule.location) {
                keys.push(Knob::Rule.named(name));
            }
        }
        keys
    }

    /// Whether someone has given the queues different coalescing. Only the first queue's could be
    /// put back.
    pub fn has_per_queue_coalescing(&self) -> bool {
        let Ok(driver) = self.driver() else {
            return false;
        };
        let mut all = Vec::new();
        for queue in self.queues() {
            if queue.has_rx
                && queue.has_tx
                && let Ok(values) = driver.queue_coalescing(queue.index as u32)
            {
                all.push(["rx", "tx"].map(|direction| fixed_coalescing(&values, direction)));
            }
        }
        all.iter().any(|values| *values != all[0])
    }

    fn default_table_queues(&self) -> usize {
        self.nic().map_or(0, Nic::default_table_queues)
    }

    /// `value` as [`Self::read`] would give it now. A table over all the queues that it may name is
    /// the default.
    pub fn spelling<'a>(&self, key: &Key, value: &'a str) -> &'a str {
        if key.knob == Knob::RssTable && self.is_default_table(value) {
            "default"
        } else {
            value
        }
    }

    fn is_default_table(&self, value: &str) -> bool {
        if let Ok(queues) = value.parse::<CpuSet>() {
            return queues.iter().eq(0..self.default_table_queues());
        }
        if let Some(entries) = value.strip_prefix("table:")
            && let Ok(entries) = numbers(entries, ',')
            && let Some(nic) = self.nic()
        {
            let table: Vec<usize> = entries.into_iter().map(|queue| queue as usize).collect();
            return show_table(&table, nic) == "default";
        }
        false
    }

    pub fn has(&self, key: &Key, value: &str) -> bool {
        self.read(key)
            .is_ok_and(|now| now == self.spelling(key, value))
    }

    pub fn read(&self, key: &Key) -> io::Result<String> {
        match Place::of(key.knob) {
            Place::Channels => {
                let values = self.driver()?.get(ethtool::CHANNELS)?;
                let [rx, tx, combined] = channel_fields().map(|field| values[field]);
                Ok(show_channels(rx, tx, combined))
            }
            Place::RssTable => self.read_rss_table(),
            Place::Hash(flow) => show_hash(self.driver()?.hash_fields(flow_type(flow))?),
            Place::Field(block, field, form) => {
                let values = self.driver()?.get(block)?;
                form.show(&values[block.position(field)].to_string())
            }
            Place::Feature(name) => self.driver()?.feature(name).map(switch),
            Place::File(file, form) => form.show(&self.kernel.read(&self.path(file, key)?)?),
            Place::Rule => match key.index {
                Some(location) => Ok(self.rule_at(location as u32)?.unwrap_or("off".into())),
                None => Ok(switch(self.location_of(&key.name)?.is_some())),
            },
            Place::Ban => {
                let irqs = self.queue_irqs(key)?;
                let banned = irqbalance::banned_irqs()?;
                let is_banned = irqs.iter().all(|irq| banned.contains(irq));
                Ok(if is_banned { "ban" } else { "allow" }.into())
            }
            Place::Notrack => {
                let table = netlink::notrack_table(port(key));
                let (chains, _) = netlink::nftables()?;
                Ok(switch(chains.iter().any(|chain| chain.path[1] == table)))
            }
            Place::Module => Ok(switch(services::is_loaded(&key.name))),
            Place::Thread => services::affinity(&key.name),
        }
    }

    fn read_rss_table(&self) -> io::Result<String> {
        let entries = self.driver()?.rss_table()?;
        if entries.is_empty() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let table: Vec<usize> = entries.into_iter().map(|queue| queue as usize).collect();
        let nic = self.nic().ok_or(io::ErrorKind::NotFound)?;
        Ok(show_table(&table, nic))
    }

    fn link_number(&self, file: &str) -> Option<u64> {
        let path = format!("/sys/class/net/{}/{file}", self.interface.as_ref()?);
        self.kernel.read(&path).ok()?.trim().parse().ok()
    }

    /// Unlike the link's operational state, this changes as soon as the driver says so.
    pub fn has_carrier(&self) -> bool {
        self.link_number("carrier") == Some(1)
    }

    pub fn carrier_changes(&self) -> Option<u64> {
        self.link_number("carrier_changes")
    }

    /// `rps.3 of eth0`.
    pub fn name(&self, key: &Key) -> String {
        match &self.interface {
            Some(interface) if key.knob.needs_interface() => format!("{key} of {interface}"),
            _ => key.to_string(),
        }
    }
}

fn channel_fields() -> [usize; 3] {
    ["rx", "tx", "combined"].map(|name| ethtool::CHANNELS.position(name))
}

/// The kernel's number for a flow type such as `udp4`.
fn flow_type(name: &str) -> u32 {
    let known = FLOW_TYPES.iter().find(|(known, _)| *known == name);
    known.map_or(0, |(_, code)| *code)
}

fn port(key: &Key) -> u16 {
    key.index.unwrap_or(0) as u16
}

/// The time and the number of frames of one direction. `None` while it adapts, since those are then
/// the driver's own choice.
fn fixed_coalescing(values: &[u32], direction: &str) -> Option<(u32, u32)> {
    let field = |name: String| values[ethtool::COALESCING.position(&name)];
    if field(format!("adaptive_{direction}")) != 0 {
        return None;
    }
    let usecs = field(format!("{direction}_usecs"));
    let frames = field(format!("{direction}_frames"));
    Some((usecs, frames))
}
