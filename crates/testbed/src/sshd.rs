//! A real sshd in a namespace, and a client configuration that reaches it.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::{Guest, Host, Process};

pub struct Sshd {
    processes: Vec<Process>,
    folder: TempDir,
}

impl Sshd {
    /// Writes the key and the client's configuration, for pairs of an alias and an address.
    fn prepare<'a>(aliases: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().display();
        for name in ["bin", "tmp"] {
            fs::create_dir(folder.path().join(name)).unwrap();
        }
        Process::spawn(&format!("ssh-keygen -q -t ed25519 -N '' -f {path}/key"))
            .finish()
            .expect_status(0);
        let hosts: String = aliases
            .map(|(alias, ip)| format!("Host {alias}\n HostName {ip}\n"))
            .collect();
        let common = format!(
            "Host *
 IdentityFile {path}/key
 UserKnownHostsFile {path}/known
 StrictHostKeyChecking no
 BatchMode yes
 LogLevel ERROR
 KexAlgorithms curve25519-sha256
"
        );
        fs::write(format!("{path}/ssh_config"), hosts + &common).unwrap();
        Self {
            processes: Vec::new(),
            folder,
        }
    }

    fn settings(path: &str) -> String {
        format!(
            "HostKey {path}/key\n\
             AuthorizedKeysFile {path}/key.pub\n\
             PidFile none\n\
             StrictModes no\n\
             UsePAM no\n\
             PasswordAuthentication no\n\
             SetEnv PATH={path}/bin:/opt:/usr/bin:/bin:/usr/sbin HOME={path} TMPDIR={path}/tmp\n"
        )
    }

    /// Starts one for each alias, in its host and on its address. A login's PATH begins with
    /// [`Self::bin`].
    pub fn start(hosts: &[(&str, &Host, &str)]) -> Self {
        let mut sshd = Self::prepare(hosts.iter().map(|(alias, _, ip)| (*alias, *ip)));
        let path = sshd.folder.path().display().to_string();
        fs::write(format!("{path}/sshd_config"), Self::settings(&path)).unwrap();
        for (_, host, ip) in hosts {
            // sshd needs /run/sshd. The tmpfs keeps that inside the host's own mount namespace.
            let mut process = host.spawn(&format!(
                "sh -ec 'mount -t tmpfs run /run; mkdir /run/sshd; exec /usr/sbin/sshd -D -e -f \
                 {path}/sshd_config -o ListenAddress={ip}'"
            ));
            process.wait_for_output("Server listening");
            sshd.processes.push(process);
        }
        sshd
    }

    /// The guest must have `sshd` among its programs.
    pub fn start_in_guest(guest: &mut Guest, aliases: &[(&str, &str)]) -> Self {
        let sshd = Self::prepare(aliases.iter().copied());
        let [key, public] = ["key", "key.pub"]
            .map(|name| fs::read_to_string(sshd.folder.path().join(name)).unwrap());
        guest.must(&format!(
            "mkdir -p /run/sshd /root/tmp; cd /root; umask 077
             echo '{key}' >key; echo '{public}' >key.pub; echo '{}' >config
             printf 'root:*:0:0::/root:/bin/sh\\nsshd:*:9:9::/:/bin/false\\n' >/etc/passwd
             /opt/sshd -f /root/config",
            Self::settings("/root")
        ));
        sshd
    }

    pub fn bin(&self) -> PathBuf {
        self.folder.path().join("bin")
    }

    /// A login's TMPDIR.
    pub fn tmp(&self) -> PathBuf {
        self.folder.path().join("tmp")
    }

    /// The client's command.
    pub fn command(&self) -> String {
        format!("ssh -F {}/ssh_config", self.folder.path().display())
    }
}
