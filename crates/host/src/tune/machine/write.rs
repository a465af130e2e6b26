//! Sets one value of the host, waits for what that disturbs, and reads it back.

use std::io;
use std::time::Duration;

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::setting::{Key, Knob};
use shortwire_sys::ethtool::{self, HASH_FIELDS};
use shortwire_sys::netlink;

use super::{Machine, channel_fields, flow_type, port};
use crate::cause;
use crate::tune::place::Place;
use crate::tune::values::{bad_value, numbers, parse_rule};
use crate::tune::{irqbalance, services};

/// Copper links take several seconds to negotiate.
pub const RELINK_PATIENCE: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const RULE_PATIENCE: Duration = Duration::from_secs(2);
/// `ENOTSUPP`, which some drivers return although it is the kernel's own.
const NOT_SUPPORTED_IN_KERNEL: i32 = 524;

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
pub fn in_any_order<T, E>(steps: &[T], mut make: impl FnMut(&T) -> Result<(), E>) -> Vec<E> {
    let mut left: Vec<&T> = steps.iter().collect();
    loop {
        let tried = left.len();
        let mut failed = Vec::new();
        let mut failures = Vec::new();
        for step in left {
            if let Err(failure) = make(step) {
                failed.push(step);
                failures.push(failure);
            }
        }
        left = failed;
        if left.is_empty() || left.len() == tried {
            return failures;
        }
    }
}

impl Machine {
    fn write_channels(&self, value: &str) -> io::Result<()> {
        let driver = self.driver()?;
        let mut all = driver.get(ethtool::CHANNELS)?;
        let [rx, tx, combined] = channel_fields();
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
            None => {
                let queues: CpuSet = value.parse().map_err(bad_value)?;
                queues.iter().map(|queue| queue as u32).collect()
            }
        };
        let size = driver.rss_table()?.len();
        let table: Vec<u32> = queues.into_iter().cycle().take(size).collect();
        driver.set_rss_table(&table)
    }

    fn write_rule(&self, key: &Key, value: &str) -> io::Result<()> {
        let location = key.index.map(|location| location as u32);
        match (location, value) {
            (Some(location), "off") => self.driver()?.delete_rule(location),
            (Some(_), rule) => self.driver()?.insert_rule(location, &parse_rule(rule)?),
            (None, "off") => match self.location_of(&key.name)? {
                Some(location) => self.driver()?.delete_rule(location),
                None => Ok(()),
            },
            (None, _) => self.driver()?.insert_rule(None, &parse_rule(&key.name)?),
        }
    }

    fn write(&self, key: &Key, value: &str) -> io::Result<()> {
        match Place::of(key.knob) {
            Place::File(file, form) => {
                let path = self.path(file, key)?;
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
            Place::Rule => self.write_rule(key, value),
            Place::Ban => irqbalance::set_banned(&self.queue_irqs(key)?, value == "ban"),
            Place::Notrack => netlink::set_notrack(port(key), value == "on"),
            Place::Module => services::set_loaded(&key.name, value == "on"),
            Place::Thread => services::set_affinity(&key.name, &value.parse().map_err(bad_value)?),
            Place::RssTable => self.write_table(value),
            Place::Hash(flow) => {
                let fields = HASH_FIELDS
                    .iter()
                    .filter(|(letter, _)| value.contains(*letter));
                let bits = fields.map(|(_, bit)| bit).sum();
                self.driver()?.set_hash_fields(flow_type(flow), bits)
            }
        }
    }

    /// A link that comes back is negotiated anew, which overwrites pause settings that were made
    /// meanwhile.
    fn wait_for_carrier(&self) {
        let mut waited = Duration::ZERO;
        while !self.has_carrier() && waited < RELINK_PATIENCE {
            self.kernel.sleep(POLL_INTERVAL);
            waited += POLL_INTERVAL;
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
    fn write_rule_and_wait(&self, key: &Key, value: &str) -> io::Result<()> {
        let mut waited = Duration::ZERO;
        let mut may_wait = || {
            self.kernel.sleep(POLL_INTERVAL);
            waited += POLL_INTERVAL;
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
    fn write_and_check(&mut self, key: &Key, value: &str) -> Result<(), Refusal> {
        let had_carrier = key.knob.is_drivers() && self.has_carrier();
        let written = match key.knob {
            Knob::Rule => self.write_rule_and_wait(key, value),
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
                .map_err(|error| error.to_string().trim_end_matches('.').to_owned())?;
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
                let name = self.name(key);
                Err(format!("cannot set {name} to {value}: the kernel made it {now}").into())
            }
            Err(error) => {
                Err(format!("cannot read {} back: {}", self.name(key), cause(&error)).into())
            }
        }
    }

    /// `table_follows` says that the RSS table is set afterwards, so that the present one need not
    /// be kept.
    pub fn set(&mut self, key: &Key, value: &str, table_follows: bool) -> Result<(), Refusal> {
        if key.knob != Knob::Channels {
            return self.write_and_check(key, value);
        }
        let table = Knob::RssTable.key();
        let was_default = self.has(&table, "default");
        if let Err(refusal) = self.write_and_check(key, value) {
            // A table that someone has written holds on to its queues, even one that looks like the
            // default.
            let may_reset_table = table_follows || was_default;
            if !may_reset_table || self.write_and_check(&table, "default").is_err() {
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
}
