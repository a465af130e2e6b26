//! Our side of the conversation with an agent.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde::de::DeserializeOwned;
use shortwire_measure::{Context, Error, Result};

use super::service::write_line;
use super::{Greeting, PROTOCOL_VERSION, Request, Response};

pub(crate) struct Agent {
    child: Child,
    output: BufReader<ChildStdout>,
}

fn gone() -> Error {
    Error::failed("the server's process ended before it had reported.")
}

impl Agent {
    /// Starts this same program as an agent on this host.
    pub fn spawn() -> Result<Self> {
        // The link in /proc still works once the file has been replaced, but would name the process "exe".
        let program = std::env::current_exe()
            .ok()
            .filter(|path| path.exists())
            .unwrap_or_else(|| "/proc/self/exe".into());
        // In a process group of its own, it goes on answering while we handle Ctrl-C.
        let mut command = Command::new(program);
        command.arg("agent").stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut child = command.spawn().doing("start the agent")?;
        let output = BufReader::new(child.stdout.take().ok_or_else(gone)?);
        let mut agent = Self { child, output };
        match agent.read()? {
            Greeting { agent_protocol: PROTOCOL_VERSION, .. } => Ok(agent),
            Greeting { agent_protocol, shortwire } => Err(Error::failed(format!(
                "the agent (shortwire {shortwire}) speaks version {agent_protocol}, and this program version {PROTOCOL_VERSION}. Use one release for both."
            ))),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    fn read<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        if self.output.read_line(&mut line).doing("read from the agent")? == 0 {
            return Err(gone());
        }
        serde_json::from_str(&line)
            .map_err(|cause| Error::failed(format!("cannot understand the agent: {cause}.")))
    }

    /// Sends a request, and returns what `pick` takes from the response.
    pub fn ask<T>(&mut self, request: &Request, pick: impl FnOnce(Response) -> Option<T>) -> Result<T> {
        write_line(self.child.stdin.as_mut().ok_or_else(gone)?, request).map_err(|_| gone())?;
        match self.read()? {
            Response::Error { is_invalid: true, message } => Err(Error::invalid(message)),
            Response::Error { message, .. } => Err(Error::failed(message)),
            response => {
                pick(response).ok_or_else(|| Error::failed("the agent answered another request than ours."))
            }
        }
    }

    pub fn tell(&mut self, request: &Request) -> Result<()> {
        self.ask(request, |response| matches!(response, Response::Done).then_some(()))
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it. It fails only if the agent has been reaped already.
        let _ = self.child.wait();
    }
}
