//! A real chrony, FreeRADIUS and snmpd, each on the server's address with a configuration of its
//! own.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;

use crate::{CLIENT_IP, Host, Process, SERVER_IP, named_number, wait_until};

pub const RADIUS_SECRET: &str = "s3cret with spaces";
/// Longer than one of the 16-byte blocks in which RADIUS hides a password.
pub const RADIUS_PASSWORD: &str = "correct horse battery staple";
pub const SNMP_COMMUNITY: &str = "n0t-public";

pub struct Service {
    _process: Process,
    pub folder: TempDir,
}

impl Service {
    /// Writes `config` to the file `name` in a new folder, runs `line`, and waits for the UDP port.
    /// In `config` and `line`, `FOLDER` stands for that folder.
    fn start(host: &Host, name: &str, config: &str, line: &str, port: u16) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o700)).unwrap();
        let fill = |text: &str| text.replace("FOLDER", folder.path().to_str().unwrap());
        fs::write(folder.path().join(name), fill(config)).unwrap();
        let mut process = host.spawn(&fill(line));
        wait_until(line, || {
            if !process.is_running() {
                // This panics, and shows what the process printed.
                process.wait_for_output("a port");
            }
            !host.must(&format!("ss -Huln sport = {port}")).is_empty()
        });
        Self {
            _process: process,
            folder,
        }
    }

    /// It never sets the clock. `settings` are further lines of chrony.conf.
    pub fn chrony(host: &Host, settings: &str) -> Self {
        let config = format!(
            "allow {CLIENT_IP}\n\
             bindaddress {SERVER_IP}\n\
             cmdport 0\n\
             bindcmdaddress FOLDER/socket\n\
             pidfile FOLDER/pid\n\
             {settings}\n"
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
        named_number(&output, name, ":").expect(name)
    }

    /// It accepts the user `alice`, and gives its counters on port 18121.
    pub fn freeradius(host: &Host) -> Self {
        let config = format!(
            r#"libdir = /usr/lib/freeradius
run_dir = FOLDER
logdir = FOLDER
pidfile = FOLDER/pid
cleanup_delay = 0
security {{
    reject_delay = 0
    status_server = yes
}}
client ours {{
    ipaddr = {CLIENT_IP}
    secret = "{RADIUS_SECRET}"
    require_message_authenticator = yes
}}
modules {{
    pap {{
    }}
    always ok {{
        rcode = ok
    }}
}}
server default {{
    listen {{
        type = auth
        ipaddr = {SERVER_IP}
        port = 1812
    }}
    listen {{
        type = status
        ipaddr = {SERVER_IP}
        port = 18121
    }}
    authorize {{
        if (&User-Name == "alice") {{
            update control {{
                &Cleartext-Password := "{RADIUS_PASSWORD}"
            }}
        }}
        pap
        Autz-Type Status-Server {{
            ok
        }}
    }}
    authenticate {{
        pap
    }}
    post-auth {{
        update reply {{
            &Message-Authenticator := 0x00
        }}
    }}
}}
"#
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
        let output = client.must(&format!("sh -c '{ask}'"));
        named_number(&output, &format!("FreeRADIUS-Total-{name}"), "=").expect(&output)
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

    /// A counter of the MIB's group `snmp`, by its number. The request for it is counted too.
    pub fn snmpd_counter(&self, client: &Host, number: u32) -> u64 {
        let folder = self.folder.path().display();
        let line = format!(
            "env MIBS= SNMP_PERSISTENT_DIR={folder} snmpget -v2c -c {SNMP_COMMUNITY} -Oqv \
             {SERVER_IP} 1.3.6.1.2.1.11.{number}.0"
        );
        client.must(&line).trim().parse().unwrap()
    }
}
