//! Ways to start an agent somewhere else. Each only has to run a shell there, with its input and
//! output joined to ours.
//!
//! That shell gets one of two fixed scripts. All that comes from the user follows on stdin, as
//! data.

mod exec;
mod ssh;

use std::io::Read;
use std::process::{ChildStderr, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use shortwire_base::parameter::{EXEC, SSH_COMMAND, SSH_COPY, SSH_PATH, SSH_SUDO};
use shortwire_base::{Context, Error, Result};
use shortwire_sys::child;

use crate::agent::{Agent, FarEnd, Greeted};
pub use exec::Exec;
pub use ssh::Ssh;

/// They have no single quote, `!`, backslash or line break, so every login shell passes them to
/// `sh` as they are.
const RUN_INSTALLED: &str = "read -r sudo || exit 124; IFS= read -r program; IFS= read -r second; \
                             PATH=$PATH:$HOME/.cargo/bin:$HOME/.local/bin:/usr/local/bin; \
                             program=$(command -v -- \"$program\" || command -v -- \"$second\") \
                             || exit 127; exec $sudo \"$program\" agent";
const RUN_COPY: &str = "read -r sudo || exit 124; read -r size; folder=$(mktemp -d) || exit 125; \
                        trap : HUP PIPE TERM; head -c \"$size\" >\"$folder/shortwire\" && chmod \
                        +x \"$folder/shortwire\" && $sudo \"$folder/shortwire\" agent; status=$?; \
                        rm -r \"$folder\"; exit $status";
/// The scripts' exit statuses.
const NO_INPUT: i32 = 124;
const NOT_FOUND: i32 = 127;
const COMPLAINT_BYTES: usize = 600;

pub trait Launcher {
    /// What results and messages call the far side.
    fn name(&self) -> &str;

    /// What they call the way there.
    fn connection(&self) -> &'static str {
        "connection"
    }

    /// The command that runs `script` in a shell there. If it `is_a_test`, it must share no
    /// connection that is open.
    fn command(&self, script: &str, is_a_test: bool) -> Result<Command>;

    /// Why no agent started, if that is this launcher's own doing.
    fn explain(&self, _status: Option<i32>, _complaint: &str) -> Option<String> {
        None
    }

    /// The host to measure, if the launcher knows one.
    fn default_target(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Whether this program's own file may be there too.
    fn may_share_files(&self) -> bool {
        false
    }
}

/// Where the far side's shortwire comes from.
#[derive(Clone, Debug, Default)]
pub enum Program {
    #[default]
    Installed,
    At(String),
    /// This very program is sent along, and removed afterwards.
    Copied,
}

/// A host that an agent can be started on.
pub struct FarHost {
    pub launcher: Box<dyn Launcher>,
    pub program: Program,
    pub uses_sudo: bool,
}

/// Keeps the launcher's stderr from the terminal, since the far side can write anything there. The
/// receiver gets its last bytes once it closes.
fn gather_complaint(mut stderr: ChildStderr) -> Result<Receiver<Vec<u8>>> {
    let (sender, complaints) = channel();
    let gather = move || {
        let (mut last, mut buffer) = (Vec::new(), [0; COMPLAINT_BYTES]);
        while let Ok(len @ 1..) = stderr.read(&mut buffer) {
            last.extend(&buffer[..len]);
            last.drain(..last.len().saturating_sub(COMPLAINT_BYTES));
        }
        sender.send(last)
    };
    std::thread::Builder::new()
        .name("sw-launch".into())
        .spawn(gather)
        .doing("start a thread")?;
    Ok(complaints)
}

impl FarHost {
    pub fn name(&self) -> &str {
        self.launcher.name()
    }

    fn program_name(&self) -> &str {
        if let Program::At(path) = &self.program {
            path
        } else {
            "shortwire"
        }
    }

    /// What the script reads before the agent starts.
    fn preamble(&self) -> Result<Vec<u8>> {
        let sudo = if self.uses_sudo { "sudo -n" } else { "" };
        let name = self.program_name();
        let first = match self.program {
            Program::Copied => {
                let program = std::fs::read("/proc/self/exe").doing("read this program")?;
                return Ok([format!("{sudo}\n{}\n", program.len()).into_bytes(), program].concat());
            }
            Program::At(_) if name.contains('\n') => {
                return Err(Error::invalid(format!(
                    "{SSH_PATH} can't hold a line break."
                )));
            }
            Program::Installed if self.launcher.may_share_files() => std::env::current_exe().ok(),
            _ => None,
        };
        let first = first
            .as_deref()
            .and_then(|path| path.to_str())
            .filter(|path| !path.contains('\n'));
        Ok(format!("{sudo}\n{}\n{name}\n", first.unwrap_or(name)).into_bytes())
    }

    fn explain(&self, status: Option<i32>, complaint: &str) -> String {
        let (host, program) = (self.name(), self.program_name());
        let is_copied = matches!(self.program, Program::Copied);
        let is_missing = status == Some(NOT_FOUND) && (complaint.is_empty() || !self.uses_sudo);
        if is_missing && !is_copied {
            format!(
                "{host} has no {program:?}. Add {SSH_COPY} to send this program along, or give \
                 its place with {SSH_PATH}."
            )
        } else if self.uses_sudo && complaint.contains("sudo") {
            format!(
                "sudo failed on {host}: {complaint}. It can't ask for a password here, so allow \
                 it with NOPASSWD, or log in as root without {SSH_SUDO}."
            )
        } else if is_copied {
            format!(
                "the copy of this program did not run on {host}: {complaint}. It needs the same \
                 architecture, a C library as new as this host's, and a TMPDIR that allows \
                 programs."
            )
        } else {
            format!("{program:?} did not start on {host}: {complaint}.")
        }
    }

    fn start(&self, is_a_test: bool) -> Result<Agent> {
        let script = if matches!(self.program, Program::Copied) {
            RUN_COPY
        } else {
            RUN_INSTALLED
        };
        let mut command = self.launcher.command(script, is_a_test)?;
        let preamble = self.preamble()?;
        child::tie_to_us(
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped()),
        );
        let mut child = command.spawn().map_err(|cause| {
            let fix = format!("Install it, or check {SSH_COMMAND} or {EXEC}.");
            Error::cannot(
                format_args!("run {:?}", command.get_program()),
                &cause,
                &fix,
            )
        })?;
        let complaints = gather_complaint(child.stderr.take().expect("it is piped"))?;
        let explain = |status| {
            let bytes = complaints
                .recv_timeout(Duration::from_millis(500))
                .unwrap_or_default();
            let words = String::from_utf8_lossy(&bytes)
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ");
            let complaint = words.trim_end_matches('.');
            Error::failed(
                self.launcher
                    .explain(status, complaint)
                    .unwrap_or_else(|| self.explain(status, complaint)),
            )
        };
        let far = FarEnd {
            name: self.name().into(),
            connection: self.launcher.connection(),
            uses_sudo: self.uses_sudo,
        };
        Greeted::meet(child, Some(far), &preamble, explain)?.into_agent()
    }

    /// Call it on the main thread: the connection ends when the thread that made it does.
    pub fn connect(&self) -> Result<Agent> {
        self.start(false)
    }

    /// Shows that the host can be reached now: never through a connection that is open already.
    pub fn connect_anew(&self) -> Result<Agent> {
        self.start(true)
    }
}
