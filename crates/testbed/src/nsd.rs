//! A real NSD serving the zone `example.test`.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::{Host, Process, SERVER_IP, Signal, named_number};

pub struct Nsd {
    process: Process,
    folder: TempDir,
}

impl Nsd {
    /// Serves `records`, which are lines of a zone file, on the server's address.
    pub fn start(host: &Host, records: &str) -> Self {
        Self::start_on(host, "", 53, records)
    }

    /// `launcher` goes before the command, to pin it.
    pub fn start_on(host: &Host, launcher: &str, port: u16, records: &str) -> Self {
        Self::start_with(host, launcher, port, records, "")
    }

    /// `settings` are lines of its `server` section. Without them it has one worker and no rate
    /// limit.
    pub fn start_with(
        host: &Host,
        launcher: &str,
        port: u16,
        records: &str,
        settings: &str,
    ) -> Self {
        let folder = Self::write_files(port, records, settings);
        let mut process = host.spawn(&format!(
            "{launcher} nsd -d -c {}/nsd.conf",
            folder.path().display()
        ));
        process.wait_for_output("nsd started");
        Self { process, folder }
    }

    /// A folder with the zone and `nsd.conf`.
    pub fn write_files(port: u16, records: &str, settings: &str) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().display();
        let zone = format!(
            "$ORIGIN example.test.\n\
             $TTL 60\n\
             @ SOA ns admin 1 60 60 60 60\n\
             @ NS ns\n\
             ns A {SERVER_IP}\n\
             {records}\n"
        );
        let config = format!(
            "server:
 ip-address: {SERVER_IP}@{port}
 server-count: 1
 username: \"\"
 database: \"\"
 pidfile: \"\"
 zonesdir: {path}
 zonelistfile: {path}/zones
 xfrdfile: \"\"
 xfrdir: {path}
 rrl-ratelimit: 0
 minimal-responses: yes
 {settings}
remote-control:
 control-enable: yes
 control-interface: {path}/control
zone:
 name: example.test
 zonefile: zone
"
        );
        fs::write(folder.path().join("zone"), zone).unwrap();
        fs::write(folder.path().join("nsd.conf"), config).unwrap();
        folder
    }

    /// Adds records and reloads the zone, which replaces the workers.
    pub fn reload(&self, records: &str) {
        let path = self.folder.path().join("zone");
        let zone = fs::read_to_string(&path).unwrap();
        let with_next_serial = zone.replace("admin 1 ", "admin 2 ");
        fs::write(&path, format!("{with_next_serial}{records}\n")).unwrap();
        self.process.signal(Signal::HUP);
    }

    /// Its own statistics, such as `num.queries`.
    pub fn counters<const N: usize>(&self, host: &Host, names: [&str; N]) -> [u64; N] {
        let output = host.must(&format!(
            "nsd-control -c {}/nsd.conf stats_noreset",
            self.folder.path().display()
        ));
        names.map(|name| named_number(&output, name, "=").expect(name))
    }

    /// Writes a file that lasts as long as the server.
    pub fn file(&self, name: &str, contents: &str) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::write(&path, contents).unwrap();
        path
    }
}
