//! Attaching and detaching an XDP program changes more of an interface than that. This puts it back.

use std::thread;
use std::time::{Duration, Instant};

use shortwire_sys::ethtool::Device;
use shortwire_sys::netlink::{Link, Netlink};

/// Copper links take several seconds to negotiate.
const RELINK_PATIENCE: Duration = Duration::from_secs(10);
const GLANCE: Duration = Duration::from_millis(10);
/// Generic mode turns these off, and never on again (`generic_xdp_install`).
const MERGING: [&str; 2] = ["rx-lro", "rx-gro-hw"];

/// An interface as it was before. Drop it after the program has been detached.
pub struct Intact {
    link: Link,
    merging: Vec<&'static str>,
    rss_table: Option<Vec<u32>>,
}

impl Intact {
    pub fn remember(link: &Link) -> Self {
        let device = Device::open(&link.name).ok();
        let is_on = |name: &&str| device.as_ref().is_some_and(|device| device.feature(name).unwrap_or(false));
        Self {
            link: link.clone(),
            merging: MERGING.into_iter().filter(is_on).collect(),
            rss_table: device.as_ref().and_then(|device| device.rss_table().ok()),
        }
    }

    /// Intel's drivers restart the whole interface for the first program and after the last (`ice_xdp_setup_prog`).
    /// Returns whether the link is back.
    pub fn await_restart(&self) -> bool {
        let began = Instant::now();
        let now = || Netlink::open().and_then(|netlink| netlink.link(self.link.index)).ok();
        let is_away = |now: Link| self.link.is_running && !(now.has_carrier && now.is_running);
        while now().is_some_and(is_away) {
            if began.elapsed() > RELINK_PATIENCE {
                return false;
            }
            thread::sleep(GLANCE);
        }
        // Any restart of ixgbe resets its table (`ixgbe_setup_mrqc`). Without it, the run only has other queues.
        if let (Ok(device), Some(table)) = (Device::open(&self.link.name), &self.rss_table)
            && device.rss_table().is_ok_and(|now| now != *table)
        {
            let _ = device.set_rss_table(table);
        }
        true
    }
}

impl Drop for Intact {
    fn drop(&mut self) {
        if let Ok(device) = Device::open(&self.link.name) {
            for name in self.merging.iter().filter(|name| device.feature(name).is_ok_and(|is_on| !is_on)) {
                // The interface may have gone.
                let _ = device.set_feature(name, true);
            }
        }
        // Otherwise the next run would find the link down.
        if self.link.kind.is_none() {
            self.await_restart();
        }
    }
}
