//! A real Unbound on port 5353, which sends every query that it can't answer to port 53 of its own
//! host.

use std::fs;

use tempfile::TempDir;

use crate::{Certificates, Host, Process, SERVER_IP, named_number};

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
        Self::launch(host, "", settings)
    }

    /// It also has TLS on port 853 and HTTPS on 443, with the certificate of this `name`. It
    /// answers for `www.example.test` itself, and says that the zone has no other name.
    pub fn start_encrypted(
        host: &Host,
        launcher: &str,
        certificates: &Certificates,
        name: &str,
        settings: &str,
    ) -> Self {
        let [pem, key] =
            ["pem", "key"].map(|ending| certificates.path(&format!("{name}.{ending}")));
        let settings = format!(
            "interface: {SERVER_IP}@853
 interface: {SERVER_IP}@443
 tls-service-pem: {pem}
 tls-service-key: {key}
 extended-statistics: yes
 local-zone: example.test. static
 local-data: 'www.example.test. A 192.0.2.1'
 {settings}"
        );
        Self::launch(host, launcher, &settings)
    }

    fn launch(host: &Host, launcher: &str, settings: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().display();
        let config = format!(
            "server:
 {settings}
 interface: {SERVER_IP}@{port}
 access-control: 198.18.0.0/15 allow
 username: \"\"
 chroot: \"\"
 pidfile: \"\"
 directory: {path}
 use-syslog: no
 do-ip6: no
 module-config: iterator
 local-zone: test. nodefault
 msg-cache-size: 64m
 rrset-cache-size: 64m
remote-control:
 control-enable: yes
 control-interface: {path}/control
forward-zone:
 name: .
 forward-addr: {SERVER_IP}
",
            port = Self::PORT
        );
        fs::write(folder.path().join("unbound.conf"), config).unwrap();
        let mut process = host.spawn(&format!("{launcher} unbound -d -c {path}/unbound.conf"));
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
        named_number(&output, name, "=").expect(name)
    }
}
