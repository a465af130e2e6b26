//! A real Unbound on port 5353, which sends every query that it can't answer to port 53 of its own
//! host.

use std::fs;

use tempfile::TempDir;

use crate::{Host, Process, SERVER_IP};

pub struct Unbound {
    _process: Process,
    folder: TempDir,
}

impl Unbound {
    pub const PORT: u16 = 5353;

    pub fn start(host: &Host) -> Self {
        Self::start_with(host, "")
    }

    /// `settings` go into its `server` section.
    pub fn start_with(host: &Host, settings: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().display();
        let config = format!(
            "server:\n {settings}\n interface: {SERVER_IP}@{port}\n access-control: 198.18.0.0/15 \
             allow\n username: \"\"\n chroot: \"\"\n pidfile: \"\"\n directory: {path}\n \
             use-syslog: no\n do-ip6: no\n module-config: iterator\n local-zone: test. \
             nodefault\n msg-cache-size: 64m\n rrset-cache-size: 64m\nremote-control:\n \
             control-enable: yes\n control-interface: {path}/control\nforward-zone:\n name: .\n \
             forward-addr: {SERVER_IP}\n",
            port = Self::PORT
        );
        fs::write(folder.path().join("unbound.conf"), config).unwrap();
        let mut process = host.spawn(&format!("unbound -d -c {path}/unbound.conf"));
        process.wait_for_output("start of service");
        Self {
            _process: process,
            folder,
        }
    }

    /// Its own statistics, such as `total.num.cachehits`.
    pub fn counter(&self, host: &Host, name: &str) -> u64 {
        let config = self.folder.path().join("unbound.conf");
        let output = host.must(&format!(
            "unbound-control -c {} stats_noreset",
            config.display()
        ));
        output
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
            .expect(name)
    }
}
