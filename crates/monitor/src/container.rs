//! Finds a container again when it restarts, which gives it a new network namespace.

use std::fs;

use shortwire_sys::namespace::Network;

/// What stays the same over a restart.
pub enum Container {
    /// The namespace is our own, or nothing tells it from others.
    Fixed,
    Named(String),
    /// The text of its processes' /proc/PID/cgroup.
    InCgroup(Vec<u8>),
}

fn cgroup(process: &str) -> Option<Vec<u8>> {
    fs::read(format!("/proc/{process}/cgroup")).ok()
}

fn is_our_own(network: &Network) -> bool {
    Network::own().is_ok_and(|own| own.inode == network.inode)
}

impl Container {
    pub fn of(network: &Network, pid: Option<u32>, name: Option<&str>) -> Self {
        if let Some(name) = name {
            return Self::Named(name.into());
        }
        let found = pid.and_then(|pid| cgroup(&pid.to_string()));
        let is_its_own = |found: &Vec<u8>| {
            ["self", "1"]
                .iter()
                .all(|other| cgroup(other).as_ref() != Some(found))
        };
        match found {
            Some(found) if is_its_own(&found) && !is_our_own(network) => Self::InCgroup(found),
            _ => Self::Fixed,
        }
    }

    /// Its namespace, if that is no longer `current`.
    pub fn moved(&self, current: &Network) -> Option<Network> {
        let mut found = match self {
            Self::Fixed => Vec::new(),
            Self::Named(name) => Network::named(name).into_iter().collect(),
            Self::InCgroup(wanted) => fs::read_dir("/proc")
                .ok()?
                .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok())
                .filter(|pid| cgroup(&pid.to_string()).as_ref() == Some(wanted))
                .filter_map(|pid| Network::of_process(pid).ok())
                .collect(),
        };
        if found.iter().any(|network| network.inode == current.inode) {
            return None;
        }
        // A runtime joins the cgroup before it makes the namespace.
        found.retain(|network| !is_our_own(network));
        found.pop()
    }
}
