//! A real chrony, FreeRADIUS and snmpd, each on the server's address with a configuration of its
//! own.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;

use crate::{CLIENT_IP, Host, Process, SERVER_IP};

pub const RADIUS_SECRET: &str = "s3cret with spaces";
/// Longer than one block of the hiding.
pub const RADIUS_PASSWORD: &str = "correct horse battery staple";
pub const SNMP_COMMUNITY: &str = "n0t-public";

pub struct Service {
    _process: Process,
    pub folder: TempDir,
}

impl Service {
    /// `FOLDER` stands for its folder, in `line` and in the `config` that is written to the file
    /// `name` there.
    fn start(host: &Host, name: &str, config: &str, line: &str, port: u16) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o700)).unwrap();
        let fill = |text: &str| text.replace("FOLDER", folder.path().to_str().unwrap());
        fs::write(folder.path().join(name), fill(config)).unwrap();
        let mut process = host.spawn(&fill(line));
        crate::wait_for(line, || {
            if !process.is_running() {
                process.wait_for_output("a port");
            }
            (!host.must(&format!("ss -Huln sport = {port}")).is_empty()).then_some(())
        });
        Self {
            _process: process,
            folder,
        }
    }

    /// It never sets the clock. `settings` are further lines of chrony.conf.
    pub fn chrony(host: &Host, settings: &str) -> Self {
        let config = format!(
            "allow {CLIENT_IP}\nbindaddress {SERVER_IP}\ncmdport 0\nbindcmdaddress \
             FOLDER/socket\npidfile FOLDER/pid\n{settings}\n"
        );
        Self::start(
            host,
            "chrony.conf",
            &config,
            "chronyd -x -d -4 -u root -f FOLDER/chrony.conf",
            123,
        )
    }

    /// A line of `chronyc serverstats`, such as `NTP packets received`.
    pub fn chrony_counter(&self, host: &Host, name: &str) -> u64 {
        let output = host.must(&format!(
            "chronyc -h {}/socket serverstats",
            self.folder.path().display()
        ));
        output
            .lines()
            .find_map(|line| {
                line.strip_prefix(name)?
                    .split(':')
                    .nth(1)?
                    .trim()
                    .parse()
                    .ok()
            })
            .expect(name)
    }

    /// It accepts the user `alice`, and gives its counters on port 18121.
    pub fn freeradius(host: &Host) -> Self {
        let config = format!(
            "libdir = /usr/lib/freeradius\nrun_dir = FOLDER\nlogdir = FOLDER\npidfile = \
             FOLDER/pid\ncleanup_delay = 0\nsecurity {{\n reject_delay = 0\n status_server = \
             yes\n}}\nclient ours {{\n ipaddr = {CLIENT_IP}\n secret = \"{RADIUS_SECRET}\"\n \
             require_message_authenticator = yes\n}}\nmodules {{\n pap {{\n }}\n always ok {{\n \
             rcode = ok\n }}\n}}\nserver default {{\n listen {{\n type = auth\n ipaddr = \
             {SERVER_IP}\n port = 1812\n }}\nlisten {{\n type = status\n ipaddr = {SERVER_IP}\n \
             port = 18121\n }}\nauthorize {{\n if (&User-Name == \"alice\") {{\n update control \
             {{\n &Cleartext-Password := \"{RADIUS_PASSWORD}\"\n }}\n }}\n pap\nAutz-Type \
             Status-Server {{\n ok\n }}\n }}\nauthenticate {{\n pap\n }}\n post-auth {{\n update \
             reply {{\n &Message-Authenticator := 0x00\n }}\n }}\n}}\n"
        );
        Self::start(
            host,
            "radiusd.conf",
            &config,
            "freeradius -f -l stdout -d FOLDER",
            18121,
        )
    }

    /// A counter such as `Access-Accepts`, asked for from the client's host.
    pub fn freeradius_counter(client: &Host, name: &str) -> u64 {
        let ask = format!(
            "echo Message-Authenticator=0x00,FreeRADIUS-Statistics-Type=1 | radclient -x \
             {SERVER_IP}:18121 status \"{RADIUS_SECRET}\""
        );
        let (output, name) = (
            client.must(&format!("sh -c '{ask}'")),
            format!("FreeRADIUS-Total-{name} = "),
        );
        output
            .lines()
            .find_map(|line| line.trim().strip_prefix(&name)?.parse().ok())
            .expect(&output)
    }

    pub fn snmpd(host: &Host) -> Self {
        let line = format!(
            "env MIBS= SNMP_PERSISTENT_DIR=FOLDER snmpd -f -Ln -C -c FOLDER/agent.conf -I -smux \
             udp:{SERVER_IP}:161"
        );
        Self::start(
            host,
            "agent.conf",
            &format!("rocommunity {SNMP_COMMUNITY} {CLIENT_IP}\n"),
            &line,
            161,
        )
    }

    /// A counter of the group `snmp` by its number. The question counts too.
    pub fn snmpd_counter(&self, client: &Host, number: u32) -> u64 {
        let folder = self.folder.path().display();
        let line = format!(
            "env MIBS= SNMP_PERSISTENT_DIR={folder} snmpget -v2c -c {SNMP_COMMUNITY} -Oqv \
             {SERVER_IP} 1.3.6.1.2.1.11.{number}.0"
        );
        client.must(&line).trim().parse().unwrap()
    }
}
