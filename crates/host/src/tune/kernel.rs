//! The seam between `tune` and the host that it changes. Tests put simulated drivers behind it.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::time::Duration;

use shortwire_base::{Error, Result};
use shortwire_model::snapshot::Snapshot;
use shortwire_sys::capability::Capability;
use shortwire_sys::ethtool::{Block, Device, StoredRule};
use shortwire_sys::netlink::Netlink;

use crate::{cause, read};

pub trait Kernel {
    /// The host, with only `interface`.
    fn snapshot(&self, interface: Option<&str>) -> Result<Snapshot>;
    fn interface_name(&self, index: u32) -> Result<Option<String>>;
    fn driver(&self, interface: &str) -> io::Result<Box<dyn Driver + '_>>;
    fn read(&self, path: &str) -> io::Result<String>;
    fn write(&self, path: &str, text: &str) -> io::Result<()>;
    /// Fails with the reason, if it is known beforehand that a setting can't be changed. `path` is
    /// its file, if any.
    fn check_writable(&self, path: Option<&str>) -> Result<()>;
    fn sleep(&self, duration: Duration);
}

/// The requests of `ethtool`, as [`Device`] describes them.
pub trait Driver {
    fn get(&self, block: Block) -> io::Result<Vec<u32>>;
    fn set(&self, block: Block, values: &[u32]) -> io::Result<()>;
    fn queue_coalescing(&self, queue: u32) -> io::Result<Vec<u32>>;
    fn feature(&self, name: &str) -> io::Result<bool>;
    fn set_feature(&self, name: &str, on: bool) -> io::Result<()>;
    fn rss_table(&self) -> io::Result<Vec<u32>>;
    fn set_rss_table(&self, table: &[u32]) -> io::Result<()>;
    fn hash_fields(&self, flow_type: u32) -> io::Result<u32>;
    fn set_hash_fields(&self, flow_type: u32, bits: u32) -> io::Result<()>;
    fn rule_locations(&self) -> io::Result<Vec<u32>>;
    fn rule(&self, location: u32) -> io::Result<StoredRule>;
    fn insert_rule(&self, location: Option<u32>, rule: &StoredRule) -> io::Result<()>;
    fn delete_rule(&self, location: u32) -> io::Result<()>;
}

/// The kernel that this process runs on.
pub struct Live;

impl Kernel for Live {
    fn snapshot(&self, interface: Option<&str>) -> Result<Snapshot> {
        read::for_tuning(interface)
    }

    fn interface_name(&self, index: u32) -> Result<Option<String>> {
        let links = Netlink::open().and_then(|netlink| netlink.links());
        let links = links.map_err(|error| {
            Error::failed(format!("cannot list the interfaces: {}.", cause(&error)))
        })?;
        Ok(links
            .into_iter()
            .find(|link| link.index == index)
            .map(|link| link.name))
    }

    fn driver(&self, interface: &str) -> io::Result<Box<dyn Driver + '_>> {
        Ok(Box::new(Device::open(interface)?))
    }

    fn read(&self, path: &str) -> io::Result<String> {
        fs::read_to_string(path)
    }

    fn write(&self, path: &str, text: &str) -> io::Result<()> {
        OpenOptions::new()
            .write(true)
            .open(path)?
            .write_all(format!("{text}\n").as_bytes())
    }

    fn check_writable(&self, path: Option<&str>) -> Result<()> {
        let mut refused = None;
        if let Some(path) = path
            && let Err(error) = OpenOptions::new().write(true).open(path)
        {
            refused = Some((path, error));
        }
        match refused {
            Some((path, error)) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {
                Err(Error::failed(format!(
                    "{path} is read-only, as in most containers. Tune from the host"
                )))
            }
            _ if !Capability::NetAdmin.is_held() => Err(Error::forbidden("that needs root")),
            Some((path, error)) => Err(Error::failed(format!(
                "{path} can't be written: {}",
                cause(&error)
            ))),
            None => Ok(()),
        }
    }

    fn sleep(&self, duration: Duration) {
        std::thread::sleep(duration);
    }
}

impl Driver for Device {
    fn get(&self, block: Block) -> io::Result<Vec<u32>> {
        self.get(block)
    }

    fn set(&self, block: Block, values: &[u32]) -> io::Result<()> {
        self.set(block, values)
    }

    fn queue_coalescing(&self, queue: u32) -> io::Result<Vec<u32>> {
        self.queue_coalescing(queue)
    }

    fn feature(&self, name: &str) -> io::Result<bool> {
        self.feature(name)
    }

    fn set_feature(&self, name: &str, on: bool) -> io::Result<()> {
        self.set_feature(name, on)
    }

    fn rss_table(&self) -> io::Result<Vec<u32>> {
        self.rss_table()
    }

    fn set_rss_table(&self, table: &[u32]) -> io::Result<()> {
        self.set_rss_table(table)
    }

    fn hash_fields(&self, flow_type: u32) -> io::Result<u32> {
        self.hash_fields(flow_type)
    }

    fn set_hash_fields(&self, flow_type: u32, bits: u32) -> io::Result<()> {
        self.set_hash_fields(flow_type, bits)
    }

    fn rule_locations(&self) -> io::Result<Vec<u32>> {
        self.rule_locations()
    }

    fn rule(&self, location: u32) -> io::Result<StoredRule> {
        self.rule(location)
    }

    fn insert_rule(&self, location: Option<u32>, rule: &StoredRule) -> io::Result<()> {
        self.insert_rule(location, rule)
    }

    fn delete_rule(&self, location: u32) -> io::Result<()> {
        self.delete_rule(location)
    }
}
