//! The agent's own side.

use std::io::{self, BufRead, Write};

use serde::Serialize;
use shortwire_measure::serve::{self, Serving};
use shortwire_measure::{Context, Error, ErrorKind, Result};
use shortwire_sys::stop::Stop;

use super::{Greeting, PROTOCOL_VERSION, Request, Response};
use crate::lab::network::{self, SERVER};

pub(super) fn write_line(mut out: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    out.write_all(&line)?;
    out.flush()
}

#[derive(Default)]
struct Service {
    /// The lab's network is touched only in namespaces that this agent made.
    is_isolated: bool,
    serving: Option<Serving>,
}

impl Service {
    fn handle(&mut self, request: Request) -> Result<Response> {
        match request {
            Request::Isolate => {
                let in_user_namespace = network::isolate_server()?;
                self.is_isolated = true;
                Ok(Response::Isolated { in_user_namespace })
            }
            Request::Connect { .. }
            | Request::AwaitLink
            | Request::Prepare(_)
            | Request::ThreadNapi { .. }
                if !self.is_isolated =>
            {
                Err(Error::invalid("there is no lab yet."))
            }
            Request::Connect { client_pid, ipv6 } => {
                network::connect_server(client_pid, ipv6).map(|()| Response::Done)
            }
            Request::AwaitLink => SERVER.await_link().map(|()| Response::Done),
            Request::Prepare(preparation) => SERVER.prepare(preparation).map(|()| Response::Done),
            Request::ThreadNapi { cpu } => SERVER.thread_napi(cpu).map(|cpu| Response::Threaded { cpu }),
            Request::Serve(config) => {
                self.serving = None;
                let serving = serve::start(&config, &Stop::new().doing("create the stop signal")?)?;
                Ok(Response::Listening(self.serving.insert(serving).address()))
            }
            Request::StopServing => {
                let serving = self.serving.take().ok_or_else(|| Error::invalid("no server is running."))?;
                Ok(Response::Served(Box::new(serving.finish()?)))
            }
        }
    }
}

/// Answers requests until `input` ends.
pub fn run(input: impl BufRead, mut output: impl Write) -> io::Result<()> {
    write_line(
        &mut output,
        &Greeting { agent_protocol: PROTOCOL_VERSION, shortwire: env!("CARGO_PKG_VERSION").into() },
    )?;
    let mut service = Service::default();
    for line in input.lines() {
        let request = serde_json::from_str(&line?)
            .map_err(|cause| Error::invalid(format!("the agent got a bad request: {cause}.")));
        let response = request.and_then(|request| service.handle(request)).unwrap_or_else(|error| {
            Response::Error { is_invalid: error.kind == ErrorKind::Invalid, message: error.message }
        });
        write_line(&mut output, &response)?;
    }
    Ok(())
}
