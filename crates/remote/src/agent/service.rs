//! The agent's own side.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use shortwire_base::parameter::SSH_COPY;
use shortwire_base::{Context, Error, Result};
use shortwire_measure::client::{self, Client, Hooks, Outcome};
use shortwire_measure::serve::{self, Serving};
use shortwire_sys::stop::Stop;

use super::wire::{self, Input, encode};
use super::{GO, Greeting, Hello, INTERRUPT, PROTOCOL_VERSION, Request, Response};
use crate::claims::Claims;
use crate::trial_setup::Entered;
use crate::veth::{self, SERVER};

type Answer = Result<Box<RawValue>>;

fn answer(result: Result<impl Serialize>) -> Answer {
    to_raw_value(&result?)
        .map_err(io::Error::from)
        .doing("encode the answer")
}

fn response(answer: Answer) -> String {
    encode(&answer.map_or_else(Response::Error, Response::Done))
}

/// A setting that this release doesn't know must not be dropped in silence.
fn parse_request(line: &str) -> Result<Request> {
    let mut unknown = None;
    let parsed =
        serde_ignored::deserialize(&mut serde_json::Deserializer::from_str(line), |path| {
            unknown.get_or_insert(path.to_string());
        });
    let problem = match (parsed, unknown) {
        (Ok(request), None) => return Ok(request),
        (_, Some(path)) => format!(
            "it doesn't know {:?}",
            path.rsplit('.').next().unwrap_or_default()
        ),
        (Err(cause), None) => cause.to_string(),
    };
    Err(Error::failed(format!(
        "the agent of shortwire {} can't do what was asked: {problem}. Install one release on \
         both hosts, or add {SSH_COPY}.",
        env!("CARGO_PKG_VERSION")
    )))
}

fn start(config: &serve::Config, place: &mut Option<Serving>) -> Answer {
    *place = None;
    let serving = serve::start(config, &Stop::new().doing("create the stop signal")?)?;
    answer(Ok(place.insert(serving).address()))
}

struct Service {
    /// The lab's network is touched only in namespaces that this agent made.
    is_isolated: bool,
    serving: Option<Serving>,
    sink: Option<Serving>,
    /// Dropping it restores the host. It comes after the servers, so that those stop first.
    entered: Option<Entered>,
    /// Declared after `entered`, so that they are released only once the host is restored.
    claims: Claims,
    /// Each line, with the stop that interrupts the work on it.
    lines: Receiver<(String, Stop)>,
    responses: Sender<String>,
}

impl Service {
    fn say_ready(&self) {
        let _ = self.responses.send(response(answer(Ok(()))));
    }

    /// Opens the flows, says so, and waits for [`GO`] before it sends.
    fn load(&self, config: &client::Config, target: SocketAddr, stop: &Stop) -> Result<Outcome> {
        let mut is_ready = false;
        let mut await_go = || {
            self.say_ready();
            is_ready = true;
            match self.lines.recv() {
                Ok((line, _)) if line == GO => Ok(()),
                _ => Err(Error::failed("the run was called off.")),
            }
        };
        let hooks = Hooks {
            start: Some(&mut await_go),
            ..Hooks::default()
        };
        let mut outcome = Client::new(config)?.run_with(target, stop, hooks, |_, _| {})?;
        // Our client still waits for the first of the two answers, which can't be a result.
        if !is_ready && let Some(error) = outcome.run.error.take() {
            return Err(Error::failed(error));
        }
        Ok(outcome)
    }

    fn handle(&mut self, request: Request, stop: &Stop) -> Answer {
        match request {
            Request::Connect { .. }
            | Request::AwaitLink
            | Request::Prepare(_)
            | Request::RouteSources(_)
            | Request::ThreadNapi { .. }
            | Request::UnthreadNapi
                if !self.is_isolated =>
            {
                Err(Error::invalid("there is no lab."))
            }
            Request::Connect { client_pid, ipv6 } => answer(veth::connect_server(client_pid, ipv6)),
            Request::AwaitLink => answer(SERVER.await_link()),
            Request::Prepare(preparation) => answer(SERVER.prepare(preparation)),
            Request::RouteSources(sources) => answer(veth::route_sources(sources)),
            Request::ThreadNapi { cpu } => answer(SERVER.thread_napi(cpu)),
            Request::UnthreadNapi => answer(SERVER.unthread_napi()),
            Request::Serve(config) => start(&config, &mut self.serving),
            Request::Sink(config) => start(&config, &mut self.sink),
            Request::StopServing => {
                self.sink = None;
                answer(self.serving.take().map(Serving::finish).transpose())
            }
            Request::Snapshot(scope) => answer(scope.snapshot()),
            Request::History(query) => answer(shortwire_monitor::store::history(&query)),
            Request::Sample(sampling) => answer(sampling.run(stop, || self.say_ready())),
            Request::FindInterface(ip) => answer(crate::jobs::find_interface(ip)),
            Request::Enter(setup) => {
                self.entered = None;
                answer(setup.enter(self.entered.insert(Entered::default()), stop))
            }
            Request::ListeningHost(target) => answer(crate::jobs::listening_host(target)),
            Request::Claim(claim) => answer(self.claims.take(&claim)),
            Request::Leave => {
                self.serving = None;
                self.sink = None;
                answer(Ok(self.entered.take().unwrap_or_default().leave()))
            }
            Request::Shell(script) => answer(script.output(stop)),
            Request::Tune(tune) => answer(tune.run()),
            Request::Watch(watching) => answer(watching.run(stop, || self.say_ready())),
            Request::Load { config, target } => answer(self.load(&config, target, stop)),
        }
    }
}

/// Passes the requests on until the input ends, and then interrupts the last.
fn listen(mut input: BufReader<Input>, requests: &Sender<(String, Stop)>) -> io::Result<()> {
    let mut current = Stop::new()?;
    while let Ok(line) = wire::read_line(&mut input) {
        match line.as_str() {
            INTERRUPT => current.interrupt(),
            GO => _ = requests.send((line, current.clone())),
            _ => {
                current = Stop::new()?;
                let _ = requests.send((line, current.clone()));
            }
        }
    }
    current.raise();
    Ok(())
}

/// Answers the requests on stdin until they end.
pub fn run() -> io::Result<()> {
    let quit = Stop::new()?;
    quit.raise_on_signals()
        .and_then(|()| quit.raise_on_quit())?;
    let file = io::stdin().as_fd().try_clone_to_owned()?.into();
    let mut input = BufReader::new(Input {
        file,
        patience: None,
        quit: Some(quit),
    });
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let greeting = Greeting {
        agent_protocol: PROTOCOL_VERSION,
        shortwire: env!("CARGO_PKG_VERSION").into(),
    };
    output.write_all((encode(&greeting) + "\n").as_bytes())?;
    input.get_mut().patience = Some(super::link::PATIENCE);
    let Hello { isolates, patience } = serde_json::from_str(&wire::read_line(&mut input)?)?;
    let isolated = if isolates {
        veth::isolate_server()
    } else {
        Ok(false)
    };
    let is_isolated = isolates && isolated.is_ok();
    output.write_all((response(answer(isolated)) + "\n").as_bytes())?;
    input.get_mut().patience = patience;

    let (requests, lines) = channel();
    thread::Builder::new()
        .name("sw-read".into())
        .spawn(move || listen(input, &requests))?;
    let mut service = Service {
        is_isolated,
        serving: None,
        sink: None,
        entered: None,
        claims: Claims::default(),
        lines,
        responses: wire::start_writer(output, patience)?,
    };
    while let Ok((line, stop)) = service.lines.recv() {
        let answer = parse_request(&line).and_then(|request| service.handle(request, &stop));
        let _ = service.responses.send(response(answer));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_from_a_newer_client_is_refused_by_name() {
        let line = encode(&Request::Serve(Box::default()));
        assert!(parse_request(&line).is_ok());
        let newer = line.replace("\"spin\":", "\"turbo\":true,\"spin\":");
        assert!(
            parse_request(&newer)
                .unwrap_err()
                .to_string()
                .contains("doesn't know \"turbo\"")
        );
    }
}
