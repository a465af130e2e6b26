//! The flags that reach another host.

use clap::Args;
use shortwire_base::{Error, Result};
use shortwire_remote::launch::{Exec, FarHost, Launcher, Program, Ssh};
use shortwire_remote::{Here, Host};

use crate::files::registry;

#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Another host")]
pub struct FarArgs {
    /// Work on this host, through your own ssh and its configuration: host, user@host or an alias
    #[arg(long, value_name = "DEST", global = true)]
    ssh: Option<String>,
    /// Work through this command instead, as in 'ip netns exec NAME' or 'podman exec -i NAME'
    #[arg(long, value_name = "COMMAND", global = true, conflicts_with_all = ["ssh", "ssh_command"])]
    pub exec: Option<String>,
    /// Send this program along, for a host that lacks it. The copy is removed afterwards
    #[arg(long, global = true, conflicts_with = "ssh_path")]
    ssh_copy: bool,
    /// Run the far side through `sudo -n`
    #[arg(long, global = true)]
    ssh_sudo: bool,
    /// Where shortwire is on that host [default: on its PATH, or in ~/.cargo/bin or ~/.local/bin]
    #[arg(long, value_name = "PATH", global = true)]
    ssh_path: Option<String>,
    /// Use this instead of `ssh`, as in 'ssh -p 2222' [default: $SHORTWIRE_SSH]
    #[arg(long, value_name = "COMMAND", global = true)]
    ssh_command: Option<String>,
}

impl FarArgs {
    pub fn is_given(&self) -> bool {
        self.ssh.is_some() || self.exec.is_some()
    }

    pub fn refuse_if_unused(&self) -> Result<()> {
        let has_options =
            self.ssh_copy || self.ssh_sudo || self.ssh_path.is_some() || self.ssh_command.is_some();
        if has_options && !self.is_given() {
            return Err(Error::invalid(
                "--ssh-copy, --ssh-sudo, --ssh-path and --ssh-command need --ssh DEST.",
            ));
        }
        Ok(())
    }

    fn through(&self, launcher: impl Launcher + 'static) -> FarHost {
        let program = match &self.ssh_path {
            Some(path) => Program::At(path.clone()),
            None if self.ssh_copy => Program::Copied,
            None => Program::Installed,
        };
        FarHost {
            launcher: Box::new(launcher),
            program,
            uses_sudo: self.ssh_sudo,
        }
    }

    pub fn over_ssh(&self, destination: &str) -> Result<FarHost> {
        let command = self
            .ssh_command
            .clone()
            .or_else(|| std::env::var("SHORTWIRE_SSH").ok())
            .unwrap_or_default();
        registry::protect_files_named_in("--ssh-command", &command)?;
        let words = shlex::split(&command)
            .ok_or_else(|| Error::invalid("--ssh-command has an unfinished quote."))?;
        Ok(self.through(Ssh::new(words, destination)?))
    }

    /// The host of `--ssh` or `--exec`, if there is one.
    pub fn host(&self) -> Result<Option<FarHost>> {
        self.refuse_if_unused()?;
        if let Some(line) = &self.exec {
            registry::protect_files_named_in("--exec", line)?;
            return Ok(Some(self.through(Exec::new(line)?)));
        }
        self.ssh
            .as_deref()
            .map(|destination| self.over_ssh(destination))
            .transpose()
    }

    /// The host that the command works on.
    pub fn connect(&self) -> Result<Box<dyn Host>> {
        Ok(match self.host()? {
            Some(far) => Box::new(far.connect()?),
            None => Box::new(Here),
        })
    }
}
