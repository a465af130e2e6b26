//! Five real DNS servers that give the same answers: `host0.example.test` and so on are 192.0.2.1.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::{Host, Nsd, Process, SERVER_IP, wait_until};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DnsProgram {
    Nsd,
    Knot,
    Unbound,
    Bind,
    Dnsmasq,
}

pub struct DnsServer {
    pub process: Process,
    folder: TempDir,
}

fn for_each_name(line: impl Fn(String) -> String) -> String {
    (0..DnsServer::NAMES)
        .map(|number| line(format!("host{number}.example.test")) + "\n")
        .collect()
}

impl DnsProgram {
    /// Its configuration, if it doesn't use NSD's, and its command. Each has one worker.
    fn set_up(self, folder: &str, port: u16) -> (String, String) {
        let config = match self {
            Self::Nsd => String::new(),
            Self::Knot => format!(
                "server:
  listen: {SERVER_IP}@{port}
  udp-workers: 1
  tcp-workers: 1
  rundir: {folder}
database:
  storage: {folder}
zone:
  - domain: example.test
    file: {folder}/zone
"
            ),
            Self::Unbound => format!(
                "server:
 interface: {SERVER_IP}@{port}
 access-control: 198.18.0.0/15 allow
 username: nobody
 chroot: {folder}
 pidfile: \"\"
 directory: {folder}
 use-syslog: no
 module-config: iterator
 local-zone: example.test. static
{}",
                for_each_name(|name| format!(" local-data: \"{name}. 60 A 192.0.2.1\""))
            ),
            Self::Bind => format!(
                "options {{
  directory \"{folder}\"; pid-file none; session-keyfile none; recursion no;
  dnssec-validation no; notify no; listen-on port {port} {{ {SERVER_IP}; }}; listen-on-v6 {{ none; \
                 }};
}};
controls {{ }};
zone \"example.test\" {{ type primary; file \"zone\"; }};
"
            ),
            Self::Dnsmasq => format!(
                "port={port}\nno-resolv\nno-hosts\npid-file=\nlocal=/example.test/\n{}",
                for_each_name(|name| format!("host-record={name},192.0.2.1"))
            ),
        };
        let line = match self {
            Self::Nsd => format!("nsd -d -c {folder}/nsd.conf"),
            Self::Knot => format!("knotd -c {folder}/config"),
            Self::Unbound => format!("unbound -d -c {folder}/config"),
            Self::Bind => format!("named -g -n 1 -c {folder}/config"),
            Self::Dnsmasq => format!("dnsmasq -k -C {folder}/config"),
        };
        (config, line)
    }
}

impl DnsServer {
    pub const NAMES: usize = 1000;

    /// `launcher` goes before the command.
    pub fn start(host: &Host, program: DnsProgram, launcher: &str, port: u16) -> Self {
        let folder = Nsd::write_files(
            port,
            &for_each_name(|name| format!("{name}. A 192.0.2.1")),
            "",
        );
        let (config, line) = program.set_up(folder.path().to_str().unwrap(), port);
        fs::write(folder.path().join("config"), config).unwrap();
        fs::write(
            folder.path().join("queries"),
            for_each_name(|name| name + " A"),
        )
        .unwrap();
        let mut process = host.spawn(&format!("{launcher} {line}"));
        let ask =
            format!("dig +short +tries=1 +timeout=1 -p {port} @{SERVER_IP} host0.example.test");
        wait_until(&line, || {
            if !process.is_running() {
                // This panics, and shows what the process printed.
                process.wait_for_output("an answer");
            }
            host.run(&ask).stdout.trim() == "192.0.2.1"
        });
        Self { process, folder }
    }

    /// A file with a query for each name.
    pub fn queries(&self) -> PathBuf {
        self.folder.path().join("queries")
    }
}
