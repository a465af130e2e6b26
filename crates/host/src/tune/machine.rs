//! Reads and writes one value of the host. A key here names one queue or CPU.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use shortwire_base::Result;
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::setting::{Key, Knob};
use shortwire_model::snapshot::{Nic, Queue, Snapshot};
use shortwire_sys::ethtool::{self, HASH_FIELDS};
use shortwire_sys::netlink;

use super::kernel::{Driver, Kernel};
use super::place::Place;
use super::values::{
    bad_value, numbers, parse_rule, show_channels, show_hash, show_rule, show_table, switch,
};
use super::{irqbalance, services};
use crate::{cause, drivers};

/// Copper links take several seconds to negotiate.
pub const RELINK_PATIENCE: Duration = Duration::from_secs(10);
const GLANCE: Duration = Duration::from_millis(20);
const RULE_PATIENCE: Duration = Duration::from_secs(2);
/// `ENOTSUPP`, which some drivers return although it is the kernel's own.
const NOT_SUPPORTED_IN_KERNEL: i32 = 524;

pub struct Machine {
    pub kernel: Rc<dyn Kernel>,
    /// With only the one interface.
    pub host: Snapshot,
    pub interface: Option<String>,
}

/// Why a value could not be set.
#[derive(Debug)]
pub struct Refusal {
    pub message: String,
    /// Whether the driver has no such setting, or can't change it.
    pub is_not_offered: bool,
}

impl From<String> for Refusal {
    fn from(message: String) -> Self {
        Self {
            message,
            is_not_offered: false,
        }
    }
}

pub fn is_not_offered(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::Unsupported
        || error.raw_os_error() == Some(NOT_SUPPORTED_IN_KERNEL)
}

/// Makes each step, and tries those that fail again for as long as others succeed, since drivers
/// differ in what must come first. Returns the failures that are left.
pub fn in_any_order<T, E>(
    steps: &[T],
    mut make: impl FnMut(&T) -> std::result::Result<(), E>,
) -> Vec<E> {
    let mut left: Vec<&T> = steps.iter().collect();
    loop {
        let (tried, mut failures) = (left.len(), Vec::new());
        left.retain(|step| {
            make(step)
                .map_err(|failure| failures.push(failure))
                .is_err()
        });
        if left.is_empty() || left.len() == tried {
            return failures;
        }
    }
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

    /// The queues or CPUs that a knob has a value for.
    pub fn indexes(&self, knob: Knob) -> Vec<usize> {
        if knob.is_per_cpu() {
            return self.host.cpus.iter().map(|cpu| cpu.id).collect();
        }
        let queues = self.nic().into_iter().flat_map(|nic| &nic.queues);
        let mut seen = std::collections::HashSet::new();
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

    pub fn irq(&self, key: &Key) -> Option<u32> {
        let queue = self
            .nic()?
            .queues
            .iter()
            .find(|queue| Some(queue.index) == key.index)?;
        if key.knob == Knob::Irq {
            queue.rx_irq
        } else {
            queue.tx_irq
        }
    }

    fn driver(&self) -> io::Result<Box<dyn Driver + '_>> {
        self.kernel
            .driver(self.interface.as_deref().unwrap_or_default())
    }

    /// The file behind a key, if it has one.
    pub fn file(&self, key: &Key) -> Option<String> {
        if let Ok(Place::File(path, _)) = self.place(key) {
            Some(path)
        } else {
            None
        }
    }

    pub fn picks_rule_locations(&self) -> bool {
        self.nic().is_some_and(|nic| nic.picks_rule_locations)
    }

    pub fn rule_at(&self, location: u32) -> io::Result<Option<String>> {
        let driver = self.driver()?;
        let is_there = driver.rule_locations()?.contains(&location);
        is_there
            .then(|| driver.rule(location).map(show_rule))
            .transpose()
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
        let has_rfs = nic.queues.iter().any(|queue| queue.rfs_flows > Some(0));
        let may_be_for_rfs = has_rfs && drivers::of(nic).lists_rfs_rules;
        let mut keys = Vec::new();
        for rule in nic.flow_rules.iter().flatten() {
            if may_be_for_rfs && rule.source.is_some() && rule.source_port.is_some() {
                continue;
            }
            if !nic.picks_rule_locations {
                keys.push(Knob::Rule.at(rule.location as usize));
            } else if let Ok(Some(name)) = self.rule_at(rule.location) {
                keys.push(Key {
                    name,
                    ..Knob::Rule.key()
                });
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
        let chosen_values = |queue: usize| {
            let values = driver.queue_coalescing(queue as u32).ok()?;
            let field = |name: String| values[ethtool::COALESCING.position(&name)];
            // While a queue adapts, its times are the driver's own.
            let fixed = |way: &str| {
                let adapts = field(format!("adaptive_{way}")) != 0;
                (!adapts).then(|| {
                    [
                        field(format!("{way}_usecs")),
                        field(format!("{way}_frames")),
                    ]
                })
            };
            Some(["rx", "tx"].map(fixed))
        };
        let paired = self
            .nic()
            .into_iter()
            .flat_map(|nic| &nic.queues)
            .filter(|queue| queue.has_rx && queue.has_tx);
        let all: Vec<_> = paired
            .filter_map(|queue| chosen_values(queue.index))
            .collect();
        all.iter().any(|values| *values != all[0])
    }

    fn default_table_queues(&self) -> usize {
        self.nic().map_or(0, Nic::default_table_queues)
    }

    /// `value` as [`Self::read`] would give it now. A table over all the queues that it may name is
    /// the default.
    pub fn spelling<'a>(&self, key: &Key, value: &'a str) -> &'a str {
        let is_all = |queues: CpuSet| queues.iter().eq(0..self.default_table_queues());
        let is_default_in_full = || {
            let entries = numbers(value.strip_prefix("table:")?, ',').ok()?;
            let table: Vec<usize> = entries.into_iter().map(|queue| queue as usize).collect();
            Some(show_table(&table, self.nic()?) == "default")
        };
        if key.knob == Knob::RssTable
            && (value.parse().is_ok_and(is_all) || is_default_in_full() == Some(true))
        {
            "default"
        } else {
            value
        }
    }

    pub fn has(&self, key: &Key, value: &str) -> bool {
        self.read(key)
            .is_ok_and(|now| now == self.spelling(key, value))
    }

    pub fn read(&self, key: &Key) -> io::Result<String> {
        match self.place(key)? {
            Place::File(path, form) => form.show(&self.kernel.read(&path)?),
            Place::Field(block, field, form) => {
                form.show(&self.driver()?.get(block)?[block.position(field)].to_string())
            }
            Place::Feature(name) => self.driver()?.feature(name).map(switch),
            Place::Rule(location) => Ok(self.rule_at(location)?.unwrap_or("off".into())),
            Place::RuleAnywhere => Ok(switch(self.location_of(&key.name)?.is_some())),
            Place::Ban(irqs) => {
                let banned = irqbalance::banned_irqs()?;
                Ok(if irqs.iter().all(|irq| banned.contains(irq)) {
                    "ban"
                } else {
                    "allow"
                }
                .into())
            }
            Place::Notrack(port) => {
                let (chains, _) = netlink::nftables()?;
                Ok(switch(chains.iter().any(|chain| {
                    chain.path[1] == netlink::notrack_table(port)
                })))
            }
            Place::Module => Ok(switch(services::is_loaded(&key.name))),
            Place::Thread => services::affinity(&key.name),
            Place::Channels => {
                let all = self.driver()?.get(ethtool::CHANNELS)?;
                Ok(show_channels(
                    channel_fields().map(|field| all[field].into()),
                ))
            }
            Place::Hash(flow) => show_hash(self.driver()?.hash_fields(flow)?),
            Place::Table => {
                let table: Vec<usize> = self
                    .driver()?
                    .rss_table()?
                    .into_iter()
                    .map(|queue| queue as usize)
                    .collect();
                if table.is_empty() {
                    return Err(io::ErrorKind::Unsupported.into());
                }
                Ok(show_table(
                    &table,
                    self.nic().ok_or(io::ErrorKind::NotFound)?,
                ))
            }
        }
    }

    fn write_channels(&self, value: &str) -> io::Result<()> {
        let driver = self.driver()?;
        let (mut all, [rx, tx, combined]) = (driver.get(ethtool::CHANNELS)?, channel_fields());
        [all[rx], all[tx], all[combined]] = match numbers(value, ':')?[..] {
            [rx, tx, combined] => [rx, tx, combined],
            [count] if all[combined] > 0 => [0, 0, count],
            [count] => [count, count, 0],
            _ => return Err(bad_value(())),
        };
        driver.set(ethtool::CHANNELS, &all)
    }

    fn write_table(&self, value: &str) -> io::Result<()> {
        let driver = self.driver()?;
        let queues: Vec<u32> = match value.strip_prefix("table:") {
            Some(entries) => numbers(entries, ',')?,
            // A table that is reset, rather than written, is the driver's to manage again.
            None if value == "default" => Vec::new(),
            None => value
                .parse::<CpuSet>()
                .map_err(bad_value)?
                .iter()
                .map(|queue| queue as u32)
                .collect(),
        };
        driver.set_rss_table(
            &queues
                .into_iter()
                .cycle()
                .take(driver.rss_table()?.len())
                .collect::<Vec<_>>(),
        )
    }

    fn write(&self, key: &Key, value: &str) -> io::Result<()> {
        match self.place(key)? {
            Place::File(path, form) => {
                self.kernel.write(&path, &form.encode(value)?)?;
                // Open connections keep their validated route, so an SSH login would not show that
                // it is cut off.
                if path.ends_with("/rp_filter") {
                    self.kernel.write("/proc/sys/net/ipv4/route/flush", "1")?;
                }
                Ok(())
            }
            Place::Field(block, field, form) => {
                let mut all = self.driver()?.get(block)?;
                all[block.position(field)] = form.encode(value)?.parse().map_err(bad_value)?;
                self.driver()?.set(block, &all)
            }
            Place::Feature(name) => self.driver()?.set_feature(name, value == "on"),
            Place::Channels => self.write_channels(value),
            Place::Rule(location) if value == "off" => self.driver()?.delete_rule(location),
            Place::Rule(location) => self
                .driver()?
                .insert_rule(Some(location), &parse_rule(value)?),
            Place::RuleAnywhere if value == "off" => match self.location_of(&key.name)? {
                Some(location) => self.driver()?.delete_rule(location),
                None => Ok(()),
            },
            Place::RuleAnywhere => self.driver()?.insert_rule(None, &parse_rule(&key.name)?),
            Place::Ban(irqs) => irqbalance::set_banned(&irqs, value == "ban"),
            Place::Notrack(port) => netlink::set_notrack(port, value == "on"),
            Place::Module => services::set_loaded(&key.name, value == "on"),
            Place::Thread => services::set_affinity(&key.name, &value.parse().map_err(bad_value)?),
            Place::Table => self.write_table(value),
            Place::Hash(flow) => {
                let fields = HASH_FIELDS
                    .iter()
                    .filter(|(letter, _)| value.contains(*letter));
                self.driver()?
                    .set_hash_fields(flow, fields.map(|(_, bit)| bit).sum())
            }
        }
    }

    fn link_number(&self, file: &str) -> Option<u64> {
        self.kernel
            .read(&format!(
                "/sys/class/net/{}/{file}",
                self.interface.as_ref()?
            ))
            .ok()?
            .trim()
            .parse()
            .ok()
    }

    /// Unlike the link's operational state, this changes as soon as the driver says so.
    pub fn has_carrier(&self) -> bool {
        self.link_number("carrier") == Some(1)
    }

    pub fn carrier_changes(&self) -> Option<u64> {
        self.link_number("carrier_changes")
    }

    /// A link that comes back is negotiated anew, which overwrites pause settings that were made
    /// meanwhile.
    fn wait_for_carrier(&self) {
        let mut waited = Duration::ZERO;
        while !self.has_carrier() && waited < RELINK_PATIENCE {
            self.kernel.sleep(GLANCE);
            waited += GLANCE;
        }
    }

    fn refusal(&self, key: &Key, value: &str, error: &io::Error) -> Refusal {
        let adapts = |knob: Knob| self.has(&knob.key(), "on");
        let hint = match key.knob {
            _ if error.kind() == io::ErrorKind::PermissionDenied => "",
            Knob::RxUsecs if adapts(Knob::AdaptiveRx) => {
                ". Some drivers need adaptive-rx=off for that"
            }
            Knob::TxUsecs if adapts(Knob::AdaptiveTx) => {
                ". Some drivers need adaptive-tx=off for that"
            }
            Knob::Rule if self.has(&Knob::Ntuple.key(), "off") => {
                ". Most drivers need ntuple=on for that"
            }
            Knob::Channels => {
                ". An RSS table, a rule, an AF_XDP socket or RDMA may hold the queues"
            }
            _ => "",
        };
        Refusal {
            message: format!(
                "cannot set {} to {value}: {}{hint}",
                self.name(key),
                cause(error)
            ),
            is_not_offered: is_not_offered(error),
        }
    }

    /// iavf only queues a change of a rule for the physical function, and is busy until that
    /// answers (`iavf_fdir_del_fltr`).
    fn write_rule(&self, key: &Key, value: &str) -> io::Result<()> {
        let mut waited = Duration::ZERO;
        let mut may_wait = || {
            self.kernel.sleep(GLANCE);
            waited += GLANCE;
            waited < RULE_PATIENCE
        };
        loop {
            match self.write(key, value) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy && may_wait() => {}
                written => break written?,
            }
        }
        while !self.has(key, value) && may_wait() {}
        Ok(())
    }

    /// Writes a value and reads it back, since drivers round, drop and ignore what they don't like.
    fn write_and_check(&mut self, key: &Key, value: &str) -> std::result::Result<(), Refusal> {
        let had_carrier = key.knob.is_drivers() && self.has_carrier();
        let written = match key.knob {
            Knob::Rule => self.write_rule(key, value),
            _ => self.write(key, self.spelling(key, value)),
        };
        // Any request to a driver may reset the link, and with it replace the queues and IRQs.
        if had_carrier {
            self.wait_for_carrier();
        }
        if key.knob.is_drivers() {
            self.host = self
                .kernel
                .snapshot(self.interface.as_deref())
                .map_err(|error| error.to_string())?;
        }
        written.map_err(|error| self.refusal(key, value, &error))?;
        match self.read(key) {
            Ok(now) if now == self.spelling(key, value) => Ok(()),
            Ok(now) => {
                // i40e reports what was negotiated, and would go on asking its partner for what we
                // wrote (`i40e_get_pauseparam`).
                if key.knob.is_pause() && self.write(key, &now).is_ok() && had_carrier {
                    self.wait_for_carrier();
                }
                Err(format!(
                    "cannot set {} to {value}: the kernel made it {now}",
                    self.name(key)
                )
                .into())
            }
            Err(error) => {
                Err(format!("cannot read {} back: {}", self.name(key), cause(&error)).into())
            }
        }
    }

    /// `table_follows` says that the RSS table is set afterwards, so that the present one need not
    /// be kept.
    pub fn set(
        &mut self,
        key: &Key,
        value: &str,
        table_follows: bool,
    ) -> std::result::Result<(), Refusal> {
        if key.knob != Knob::Channels {
            return self.write_and_check(key, value);
        }
        let table = Knob::RssTable.key();
        let was_default = self.has(&table, "default");
        if let Err(refusal) = self.write_and_check(key, value) {
            // A table that someone has written holds on to its queues, even one that looks like the
            // default.
            if !(table_follows || was_default) || self.write_and_check(&table, "default").is_err() {
                return Err(refusal);
            }
            self.write_and_check(key, value)?;
        }
        // Nor does such a table take in new queues, and i40e keeps any that it was ever given
        // (`i40e_pf_config_rss`).
        if was_default && !self.has(&table, "default") {
            self.write_and_check(&table, "default")?;
        }
        Ok(())
    }

    /// `rps.3 of eth0`.
    pub fn name(&self, key: &Key) -> String {
        self.interface
            .as_ref()
            .filter(|_| key.knob.needs_interface())
            .map_or(key.to_string(), |name| format!("{key} of {name}"))
    }
}

fn channel_fields() -> [usize; 3] {
    ["rx", "tx", "combined"].map(|name| ethtool::CHANNELS.position(name))
}
