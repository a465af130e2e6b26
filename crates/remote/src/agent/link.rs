//! Our side of the conversation with an agent.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use shortwire_base::parameter::{SSH_COPY, SSH_SUDO};
use shortwire_base::{Context, Error, ErrorKind, Result};
use shortwire_sys::stop::Stop;

use super::wire::{self, Input, encode};
use super::{GO, Greeting, Hello, INTERRUPT, PROTOCOL_VERSION, Request, Response};

/// How long either end of an SSH connection waits without a heartbeat.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// A login script may print lines of its own before the greeting.
const MAX_NOISE_LINES: usize = 1000;
/// How soon a raised stop is noticed, while a response is awaited.
const STOP_POLL: Duration = Duration::from_millis(20);

/// What messages say of an agent that a launcher has started.
pub(crate) struct FarEnd {
    pub name: String,
    /// Such as `SSH connection`.
    pub connection: &'static str,
    pub uses_sudo: bool,
}

pub struct Agent {
    child: Child,
    /// `None` for one that we started ourselves.
    host: Option<FarEnd>,
    requests: Option<Sender<String>>,
    responses: Receiver<io::Result<String>>,
    on_loss: Arc<Mutex<Option<Stop>>>,
    /// Why the connection ended, once it has.
    lost: Option<String>,
}

/// An agent that has greeted us. Until [`Self::start`], neither end has a thread.
pub(crate) struct Greeted {
    child: Child,
    host: Option<FarEnd>,
    to: File,
    from: BufReader<Input>,
}

fn decode<T: DeserializeOwned>(line: &str) -> Result<T> {
    let garbled = |cause| Error::failed(format!("cannot understand the agent: {cause}."));
    match serde_json::from_str(line).map_err(garbled)? {
        Response::Done(value) => serde_json::from_str(value.get()).map_err(garbled),
        Response::Error(error) => Err(error),
    }
}

fn read_greeting(from: &mut BufReader<Input>) -> Option<Greeting> {
    for _ in 0..MAX_NOISE_LINES {
        let line = wire::read_line(from).ok()?;
        if let Some(start) = line.find("{\"agent_protocol\"")
            && let Ok(greeting) = serde_json::from_str(&line[start..])
        {
            return Some(greeting);
        }
    }
    None
}

impl Greeted {
    /// Starts this same program as an agent on this host.
    pub fn local() -> Result<Self> {
        // The link in /proc still works once the file has been replaced, but would name the process
        // "exe".
        let program = std::env::current_exe()
            .ok()
            .filter(|path| path.exists())
            .unwrap_or_else(|| "/proc/self/exe".into());
        // In a process group of its own, it goes on answering while we handle Ctrl-C.
        let mut command = Command::new(program);
        command
            .arg("agent")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0);
        let child = command.spawn().doing("start the agent")?;
        Self::meet(child, None, &[], |_| {
            Error::failed("the agent ended as it started.")
        })
    }

    /// Sends `preamble`, then waits for the greeting. If none comes, `explain` gets the child's
    /// exit status.
    pub fn meet(
        mut child: Child,
        host: Option<FarEnd>,
        preamble: &[u8],
        explain: impl FnOnce(Option<i32>) -> Error,
    ) -> Result<Self> {
        let stdin = child.stdin.take().expect("it is piped");
        let stdout = child.stdout.take().expect("it is piped");
        let mut to = File::from(OwnedFd::from(stdin));
        let mut from = BufReader::new(Input {
            file: OwnedFd::from(stdout).into(),
            patience: None,
            quit: None,
        });
        // If this fails, so does the reading, and the exit status says why.
        let _ = to.write_all(preamble);
        let greeting = read_greeting(&mut from);
        if let Some(Greeting {
            agent_protocol: PROTOCOL_VERSION,
            ..
        }) = greeting
        {
            return Ok(Self {
                child,
                host,
                to,
                from,
            });
        }
        drop((to, from));
        let status = reap(&mut child, Duration::from_secs(2));
        let Some(Greeting {
            agent_protocol,
            shortwire,
        }) = greeting
        else {
            return Err(explain(status));
        };
        Err(Error::failed(format!(
            "{} has shortwire {shortwire}, whose agent speaks version {agent_protocol}. This is \
             shortwire {}, which speaks version {PROTOCOL_VERSION}. Install one release on both, \
             or add {SSH_COPY}.",
            host.as_ref().map_or("this host", |host| &host.name),
            env!("CARGO_PKG_VERSION"),
        )))
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends our first line. With `isolates`, the agent moves into the lab's namespaces, and the
    /// result says whether that needed a user namespace.
    pub fn hello(&mut self, isolates: bool) -> Result<bool> {
        let patience = self.host.as_ref().map(|_| PATIENCE);
        self.from.get_mut().patience = patience;
        let line = encode(&Hello { isolates, patience }) + "\n";
        self.to
            .write_all(line.as_bytes())
            .doing("greet the agent")?;
        decode(&wire::read_line(&mut self.from).doing("greet the agent")?)
    }

    /// Call [`Self::hello`] first.
    pub fn start(self) -> Result<Agent> {
        let Self {
            child,
            host,
            to,
            mut from,
        } = self;
        let requests = wire::start_writer(to, from.get_ref().patience).doing("start a thread")?;
        let (sender, responses) = channel();
        let on_loss = Arc::new(Mutex::new(None::<Stop>));
        let alarm = Arc::clone(&on_loss);
        let read = move || {
            loop {
                let line = wire::read_line(&mut from);
                let has_ended = line.is_err();
                if sender.send(line).is_err() || has_ended {
                    break;
                }
            }
            if let Some(stop) = &*alarm.lock().unwrap_or_else(PoisonError::into_inner) {
                stop.raise();
            }
        };
        thread::Builder::new()
            .name("sw-read".into())
            .spawn(read)
            .doing("start a thread")?;
        Ok(Agent {
            child,
            host,
            requests: Some(requests),
            responses,
            on_loss,
            lost: None,
        })
    }

    pub fn into_agent(mut self) -> Result<Agent> {
        self.hello(false)?;
        self.start()
    }

    /// Ends an agent that is of no use after all.
    pub fn dismiss(self) {
        let Self { mut child, to, .. } = self;
        drop(to);
        let _ = child.wait();
    }
}

/// Waits for a child, and kills it after `patience`.
fn reap(child: &mut Child, patience: Duration) -> Option<i32> {
    let began = Instant::now();
    while matches!(child.try_wait(), Ok(None)) && began.elapsed() < patience {
        thread::sleep(Duration::from_millis(1));
    }
    let _ = child.kill();
    child.wait().ok()?.code()
}

impl Agent {
    /// One on this host, in our own namespaces.
    pub fn here() -> Result<Self> {
        Greeted::local()?.into_agent()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn host(&self) -> Option<&str> {
        self.host.as_ref().map(|host| host.name.as_str())
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.lost.is_some()
    }

    /// Has `stop` raised if the agent is lost.
    pub fn raise_on_loss(&self, stop: Option<&Stop>) {
        *self.on_loss.lock().unwrap_or_else(PoisonError::into_inner) = stop.cloned();
    }

    fn send_line(&self, line: String) {
        // An agent that has gone shows in the next response.
        if let Some(requests) = &self.requests {
            let _ = requests.send(line);
        }
    }

    pub(crate) fn send(&self, request: &Request) {
        self.send_line(encode(request));
    }

    pub(crate) fn go(&self) {
        self.send_line(GO.into());
    }

    /// Ends the request that is being worked on, which still gives its result.
    pub(crate) fn interrupt(&self) {
        self.send_line(INTERRUPT.into());
    }

    /// The next response. Raising `stop` interrupts the work on it.
    pub(crate) fn receive<T: DeserializeOwned>(&mut self, mut stop: Option<&Stop>) -> Result<T> {
        let cause = loop {
            if stop.is_some_and(Stop::is_raised) {
                self.interrupt();
                stop = None;
            }
            let timeout = if stop.is_some() {
                STOP_POLL
            } else {
                Duration::MAX
            };
            match self.responses.recv_timeout(timeout) {
                Ok(Ok(line)) => return decode(&line).map_err(|error| self.locate(error)),
                Ok(Err(error)) => break error.kind(),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break io::ErrorKind::UnexpectedEof,
            }
        };
        let message = self.describe_loss(cause);
        Err(Error::failed(self.lost.get_or_insert(message).clone()))
    }

    fn describe_loss(&self, cause: io::ErrorKind) -> String {
        let Some(FarEnd {
            name, connection, ..
        }) = &self.host
        else {
            return "the server's process ended before it had reported.".into();
        };
        if cause == io::ErrorKind::TimedOut {
            let seconds = PATIENCE.as_secs();
            format!("the {connection} to {name} was silent for {seconds} s, and is given up.")
        } else {
            format!("the {connection} to {name} ended before it had reported.")
        }
    }

    /// Adds the host's name to an error that the agent sent.
    fn locate(&self, error: Error) -> Error {
        let Some(host) = &self.host else { return error };
        let sudo_may_help = error.kind == ErrorKind::Forbidden && !host.uses_sudo;
        let hint = if sudo_may_help {
            format!(" {SSH_SUDO} runs the far side through sudo.")
        } else {
            String::new()
        };
        error.reworded(|error| format!("on {}: {error}{hint}", host.name))
    }

    pub(crate) fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        self.send(request);
        self.receive(None)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.raise_on_loss(None);
        // The end of its input ends it. One on this host gets all the time that it needs to restore
        // things.
        self.requests = None;
        let patience = match (&self.host, &self.lost) {
            (None, _) => Duration::MAX,
            (Some(_), None) => PATIENCE,
            (Some(_), Some(_)) => Duration::ZERO,
        };
        reap(&mut self.child, patience);
    }
}
