//! The user's own `ssh`, with their configuration and keys.

use std::process::{Command, Stdio};

use shortwire_base::parameter::{SSH, SSH_COMMAND};
use shortwire_base::{Context, Error, Result};

use super::Launcher;

const SSH_FAILED: i32 = 255;
/// No multiplexing, and little patience.
const TEST_OPTIONS: [&str; 5] = [
    "-S",
    "none",
    "-oConnectTimeout=5",
    "-oServerAliveInterval=2",
    "-oServerAliveCountMax=2",
];

pub struct Ssh {
    /// The program and its own options. Empty for plain `ssh`.
    command: Vec<String>,
    destination: String,
}

impl Ssh {
    pub fn new(command: Vec<String>, destination: &str) -> Result<Self> {
        let destination = destination.trim();
        let has_odd_character = destination.contains(|c: char| c.is_whitespace() || c.is_control());
        if destination.is_empty() || destination.starts_with('-') || has_odd_character {
            return Err(Error::invalid(format!(
                "{destination:?} is no SSH destination. Write host, user@host or a name from \
                 ~/.ssh/config. Options go in {SSH_COMMAND}."
            )));
        }
        Ok(Self {
            command,
            destination: destination.into(),
        })
    }

    fn with_options(&self, options: &[&str]) -> Command {
        let mut command = Command::new(self.command.first().map_or("ssh", String::as_str));
        command
            .args(self.command.iter().skip(1))
            .args(options)
            .args(["--", &self.destination]);
        command
    }
}

impl Launcher for Ssh {
    fn name(&self) -> &str {
        &self.destination
    }

    fn connection(&self) -> &'static str {
        "SSH connection"
    }

    fn command(&self, script: &str, is_a_test: bool) -> Result<Command> {
        let mut options = vec!["-T"];
        if is_a_test {
            options.extend(TEST_OPTIONS);
        }
        let mut command = self.with_options(&options);
        command.arg(format!("exec sh -c '{script}'"));
        Ok(command)
    }

    fn explain(&self, status: Option<i32>, complaint: &str) -> Option<String> {
        let destination = &self.destination;
        let is_under_sudo = std::env::var_os("SUDO_USER").is_some();
        let fix = if !is_under_sudo {
            format!("Try `ssh {destination} true`.")
        } else if destination.contains('@') {
            format!(
                "Under sudo it has root's known hosts and configuration: try `sudo -E ssh \
                 {destination} true`."
            )
        } else {
            format!("Under sudo it logs in as root: use `sudo -E` and {SSH} USER@{destination}.")
        };
        (status == Some(SSH_FAILED))
            .then(|| format!("ssh could not reach {destination}: {complaint}. {fix}"))
    }

    /// The host that the destination stands for, by the user's configuration.
    fn default_target(&self) -> Result<Option<String>> {
        let output = self
            .with_options(&["-G"])
            .stdin(Stdio::null())
            .output()
            .doing("run ssh")?;
        let settings = String::from_utf8_lossy(&output.stdout);
        match settings
            .lines()
            .find_map(|line| line.strip_prefix("hostname "))
        {
            Some(name) => Ok(Some(name.into())),
            None => Err(Error::invalid(format!(
                "ssh doesn't say which host {} is. Give the TARGET too.",
                self.destination
            ))),
        }
    }
}
