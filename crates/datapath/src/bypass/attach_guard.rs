//! Attaching or detaching an XDP program can restart an interface, erase its steering and turn off
//! its offloads. This module restores them.

use std::io;
use std::thread;
use std::time::{Duration, Instant};

use shortwire_sys::ethtool::{Device, StoredRule};
use shortwire_sys::netlink::{Link, Netlink};
use shortwire_sys::xdp::Attachment;

/// Copper links take several seconds to negotiate.
const RELINK_PATIENCE: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// Generic mode turns these off, and never on again (`generic_xdp_install`).
const MERGING_OFFLOADS: [&str; 2] = ["rx-lro", "rx-gro-hw"];

fn link_now(index: u32) -> Option<Link> {
    Netlink::open().and_then(|netlink| netlink.link(index)).ok()
}

/// What a restart of ixgbe erases (`ixgbe_setup_mrqc`, `ixgbe_fdir_filter_exit`).
struct Steering {
    table: Option<Vec<u32>>,
    rules: Vec<(u32, StoredRule)>,
}

impl Steering {
    fn read(device: &Device) -> Self {
        // The drivers that pick the locations keep their rules, and list those of RFS, which come
        // and go.
        let locations = match device.picks_rule_locations() {
            Ok(false) => device.rule_locations().unwrap_or_default(),
            _ => Vec::new(),
        };
        let read_rule = |location| Some((location, device.rule(location).ok()?));
        Self {
            table: device.rss_table().ok(),
            rules: locations.into_iter().filter_map(read_rule).collect(),
        }
    }

    fn restore(&self, device: &Device) -> io::Result<()> {
        if let Some(table) = &self.table
            && device.rss_table()? != *table
        {
            device.set_rss_table(table)?;
        }
        for (location, rule) in &self.rules {
            if device.rule(*location).is_err() {
                device.insert_rule(Some(*location), rule)?;
            }
        }
        Ok(())
    }
}

/// Waits until the link is as usable as it was `before`, and says whether it is.
fn await_link(before: &Link) -> bool {
    let is_away = |now: Link| {
        let is_down = before.is_running && !(now.has_carrier && now.is_running);
        // Were the next member restarted before this one is back in its bond, the bond would have
        // none.
        is_down || (before.is_up_in_bond && !now.is_up_in_bond)
    };
    let began = Instant::now();
    while link_now(before.index).is_some_and(is_away) {
        if began.elapsed() > RELINK_PATIENCE {
            return false;
        }
        thread::sleep(POLL_INTERVAL);
    }
    true
}

/// Intel's drivers restart the whole interface for the first program and after the last
/// (`ice_xdp_setup_prog`). Runs such a `change`, and also says whether the link came back.
fn across_restart<T>(index: u32, change: impl FnOnce() -> T) -> (T, bool) {
    let Some(before) = link_now(index) else {
        return (change(), true);
    };
    let device = Device::open(&before.name).ok();
    let steering = device.as_ref().map(Steering::read);
    let outcome = change();
    let is_back = await_link(&before);
    if let Some((device, steering)) = device.zip(steering) {
        // The interface may have gone.
        let _ = steering.restore(&device);
    }
    (outcome, is_back)
}

/// The names of a link and of all below it, upper ones first. `dev_disable_lro` goes through them
/// all.
fn with_lower_links(link: &Link) -> Vec<String> {
    let all = Netlink::open()
        .and_then(|netlink| netlink.links())
        .unwrap_or_default();
    let mut found = vec![link];
    let mut next = 0;
    while let Some(&upper) = found.get(next) {
        for other in &all {
            let is_lower =
                other.master == Some(upper.index) || upper.parent == Some((other.index, None));
            if is_lower && found.iter().all(|known| known.index != other.index) {
                found.push(other);
            }
        }
        next += 1;
    }
    found.into_iter().map(|link| link.name.clone()).collect()
}

fn is_on(interface: &str, feature: &str) -> bool {
    Device::open(interface)
        .and_then(|device| device.feature(feature))
        .unwrap_or(false)
}

/// An attached program. Dropping it detaches it, and undoes only what attaching and detaching did.
pub struct AttachGuard {
    attachment: Option<Attachment>,
    link_index: u32,
    /// Each interface and feature that attaching turned off.
    turned_off: Vec<(String, &'static str)>,
    pub is_link_back: bool,
}

impl AttachGuard {
    pub fn attach(
        link: &Link,
        attach: impl FnOnce() -> io::Result<Attachment>,
    ) -> io::Result<Self> {
        let mut features = Vec::new();
        for interface in with_lower_links(link) {
            for feature in MERGING_OFFLOADS {
                if is_on(&interface, feature) {
                    features.push((interface.clone(), feature));
                }
            }
        }
        let (attachment, is_link_back) = across_restart(link.index, attach);
        features.retain(|(interface, feature)| !is_on(interface, feature));
        Ok(Self {
            attachment: Some(attachment?),
            link_index: link.index,
            turned_off: features,
            is_link_back,
        })
    }
}

impl Drop for AttachGuard {
    fn drop(&mut self) {
        across_restart(self.link_index, || {
            self.attachment = None;
            for (interface, feature) in &self.turned_off {
                // The interface may have gone.
                let _ =
                    Device::open(interface).and_then(|device| device.set_feature(feature, true));
            }
        });
    }
}
