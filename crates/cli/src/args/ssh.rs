//! The flags that reach another host.

use clap::Args;
use shortwire_experiment::agent::Agent;
use shortwire_experiment::ssh::Ssh;
use shortwire_measure::{Error, Result};

use crate::files::registry;

#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Another host")]
pub struct SshArgs {
    /// Work on this host, through your own ssh and its configuration: host, user@host or an alias
    #[arg(long, value_name = "DEST", global = true)]
    pub ssh: Option<String>,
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

impl SshArgs {
    pub fn settings(&self) -> Result<Ssh> {
        let command =
            self.ssh_command.clone().or_else(|| std::env::var("SHORTWIRE_SSH").ok()).unwrap_or_default();
        registry::reads_words("--ssh-command", &command)?;
        Ok(Ssh {
            command: shlex::split(&command)
                .ok_or_else(|| Error::invalid("--ssh-command has an unfinished quote."))?,
            program: self.ssh_path.clone(),
            copies: self.ssh_copy,
            uses_sudo: self.ssh_sudo,
        })
    }

    pub fn refuse_if_unused(&self) -> Result<()> {
        match self.ssh.is_none()
            && (self.ssh_copy || self.ssh_sudo || self.ssh_path.is_some() || self.ssh_command.is_some())
        {
            true => {
                Err(Error::invalid("--ssh-copy, --ssh-sudo, --ssh-path and --ssh-command need --ssh DEST."))
            }
            false => Ok(()),
        }
    }

    /// The agent on the host of `--ssh`, if there is one.
    pub fn connect(&self) -> Result<Option<Agent>> {
        self.refuse_if_unused()?;
        self.ssh.as_deref().map(|destination| self.settings()?.connect(destination.trim())).transpose()
    }
}
