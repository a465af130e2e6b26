//! A real sshd in a namespace, and a client configuration that reaches it.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::{Host, Process};

pub struct Sshd {
    processes: Vec<Process>,
    folder: TempDir,
}

impl Sshd {
    /// Starts one for each alias, in its host and on its address. A login's PATH begins with [`Self::bin`].
    pub fn start(hosts: &[(&str, &Host, &str)]) -> Self {
        let mut sshd = Self { processes: Vec::new(), folder: tempfile::tempdir().unwrap() };
        let path = sshd.folder.path().display().to_string();
        ["bin", "tmp"].iter().for_each(|name| fs::create_dir(sshd.folder.path().join(name)).unwrap());
        Process::spawn(&format!("ssh-keygen -q -t ed25519 -N '' -f {path}/key")).finish().expect_status(0);
        let settings = format!(
            "HostKey {path}/key\nAuthorizedKeysFile {path}/key.pub\nPidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\n\
             SetEnv PATH={path}/bin:/usr/bin:/bin:/usr/sbin HOME={path} TMPDIR={path}/tmp\n"
        );
        fs::write(format!("{path}/sshd_config"), settings).unwrap();
        let mut config = String::new();
        for (alias, host, ip) in hosts {
            // It wants /run/sshd, which this way exists only in the host's own mount namespace.
            let mut process = host.spawn(&format!(
                "sh -ec 'mount -t tmpfs run /run; mkdir /run/sshd; exec /usr/sbin/sshd -D -e -f {path}/sshd_config -o ListenAddress={ip}'"
            ));
            process.wait_for_output("Server listening");
            sshd.processes.push(process);
            config += &format!("Host {alias}\n HostName {ip}\n");
        }
        config += &format!(
            "Host *\n IdentityFile {path}/key\n UserKnownHostsFile {path}/known\n StrictHostKeyChecking no\n BatchMode yes\n LogLevel ERROR\n KexAlgorithms curve25519-sha256\n"
        );
        fs::write(format!("{path}/ssh_config"), config).unwrap();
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
