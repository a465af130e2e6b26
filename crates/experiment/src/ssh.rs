//! Starts an agent on another host, through the user's own `ssh`.
//!
//! The remote shell gets one of two fixed scripts. All that comes from the user follows on stdin, as data.

use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::mpsc::channel;
use std::time::Duration;

use shortwire_measure::{Context, Error, Result};
use shortwire_sys::child;

use crate::agent::Agent;

/// They have no quote, `!`, backslash or line break, so every login shell passes them to `sh` as they are.
const RUN_INSTALLED: &str = "read -r sudo; IFS= read -r program; PATH=$PATH:$HOME/.cargo/bin:$HOME/.local/bin:/usr/local/bin; \
    program=$(command -v -- \"$program\") || exit 127; exec $sudo \"$program\" agent";
const RUN_COPY: &str = "read -r sudo; read -r size; folder=$(mktemp -d) || exit 125; trap : HUP PIPE TERM; \
    head -c \"$size\" >\"$folder/shortwire\" && chmod +x \"$folder/shortwire\" && $sudo \"$folder/shortwire\" agent; \
    status=$?; rm -r \"$folder\"; exit $status";
const SSH_FAILED: i32 = 255;
const NOT_FOUND: i32 = 127;
const COMPLAINT_BYTES: usize = 600;

#[derive(Clone, Debug, Default)]
pub struct Ssh {
    /// The program and its own options. Empty for plain `ssh`.
    pub command: Vec<String>,
    /// The far side's shortwire, where it is not on the PATH.
    pub program: Option<String>,
    pub copies: bool,
    pub uses_sudo: bool,
}

impl Ssh {
    fn command(&self, options: &[&str], destination: &str) -> Result<Command> {
        if destination.is_empty()
            || destination.starts_with('-')
            || destination.contains(|c: char| c.is_whitespace() || c.is_control())
        {
            return Err(Error::invalid(format!(
                "{destination:?} is no SSH destination. Write host, user@host or a name from ~/.ssh/config. Options go in --ssh-command."
            )));
        }
        let mut command = Command::new(self.command.first().map_or("ssh", String::as_str));
        command.args(self.command.iter().skip(1)).args(options).args(["--", destination]);
        Ok(command)
    }

    /// The host that a destination stands for, by the user's configuration.
    pub fn host_name(&self, destination: &str) -> Result<String> {
        let settings =
            self.command(&["-G"], destination)?.stdin(Stdio::null()).output().doing("run ssh")?.stdout;
        let name = String::from_utf8_lossy(&settings)
            .lines()
            .find_map(|line| line.strip_prefix("hostname ").map(str::to_owned));
        name.ok_or_else(|| {
            Error::invalid(format!("ssh doesn't say which host {destination} is. Give the TARGET too."))
        })
    }

    fn preamble(&self) -> Result<Vec<u8>> {
        let sudo = if self.uses_sudo { "sudo -n" } else { "" };
        if self.copies {
            let program = std::fs::read("/proc/self/exe").doing("read this program")?;
            return Ok([format!("{sudo}\n{}\n", program.len()).into_bytes(), program].concat());
        }
        match self.program.as_deref().unwrap_or("shortwire") {
            program if program.contains('\n') => Err(Error::invalid("--ssh-path can't hold a line break.")),
            program => Ok(format!("{sudo}\n{program}\n").into_bytes()),
        }
    }

    /// Call it on the main thread, with which the connection ends.
    pub fn connect(&self, destination: &str) -> Result<Agent> {
        self.connect_with(&["-T"], destination)
    }

    /// Never through a connection that is open already, and with little patience.
    pub fn connect_anew(&self, destination: &str) -> Result<Agent> {
        let options =
            ["-T", "-S", "none", "-oConnectTimeout=5", "-oServerAliveInterval=2", "-oServerAliveCountMax=2"];
        self.connect_with(&options, destination)
    }

    fn connect_with(&self, options: &[&str], destination: &str) -> Result<Agent> {
        let (mut command, preamble) = (self.command(options, destination)?, self.preamble()?);
        command.arg(format!("exec sh -c '{}'", if self.copies { RUN_COPY } else { RUN_INSTALLED }));
        child::tie_to_us(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()));
        let mut ssh = command.spawn().map_err(|cause| {
            Error::cannot(
                format_args!("run {:?}", command.get_program()),
                &cause,
                "Install OpenSSH's client, or check --ssh-command.",
            )
        })?;
        // The far side writes here too, so it never goes to the terminal as it is.
        let (mut stderr, (sender, complaints)) = (ssh.stderr.take().expect("it is piped"), channel());
        let gather = move || {
            let (mut last, mut buffer) = (Vec::new(), [0; COMPLAINT_BYTES]);
            while let Ok(len @ 1..) = stderr.read(&mut buffer) {
                last.extend(&buffer[..len]);
                last.drain(..last.len().saturating_sub(COMPLAINT_BYTES));
            }
            sender.send(last)
        };
        std::thread::Builder::new().name("sw-ssh".into()).spawn(gather).doing("start a thread")?;
        Agent::over(ssh, destination, &preamble, |status| {
            let complaint = complaints.recv_timeout(Duration::from_millis(500)).unwrap_or_default();
            let complaint =
                String::from_utf8_lossy(&complaint).split_whitespace().collect::<Vec<_>>().join(" ");
            let (complaint, program) =
                (complaint.trim_end_matches('.'), self.program.as_deref().unwrap_or("shortwire"));
            let is_under_sudo = std::env::var_os("SUDO_USER").is_some();
            Error::failed(match status {
                Some(SSH_FAILED) if is_under_sudo && !destination.contains('@') => {
                    format!(
                        "ssh could not reach {destination}: {complaint}. Under sudo it logs in as root: use `sudo -E` and --ssh USER@{destination}."
                    )
                }
                Some(SSH_FAILED) if is_under_sudo => format!(
                    "ssh could not reach {destination}: {complaint}. Under sudo it has root's known hosts and configuration: try `sudo -E ssh {destination} true`."
                ),
                Some(SSH_FAILED) => {
                    format!("ssh could not reach {destination}: {complaint}. Try `ssh {destination} true`.")
                }
                Some(NOT_FOUND) if !self.copies && complaint.is_empty() | !self.uses_sudo => {
                    format!(
                        "{destination} has no {program:?}. Add --ssh-copy to send this program along, or give its place with --ssh-path."
                    )
                }
                _ if self.uses_sudo && complaint.contains("sudo") => format!(
                    "sudo failed on {destination}: {complaint}. It can't ask for a password here, so allow it with NOPASSWD, \
                     or log in as root without --ssh-sudo."
                ),
                _ if self.copies => format!(
                    "the copy of this program did not run on {destination}: {complaint}. It needs the same architecture, a C library \
                     as new as this host's, and a TMPDIR that allows programs."
                ),
                _ => format!("{program:?} did not start on {destination}: {complaint}."),
            })
        })
    }
}
