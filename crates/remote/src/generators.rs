//! One load from several hosts.

use std::net::SocketAddr;
use std::thread;

use shortwire_base::Result;
use shortwire_measure::client::{Client, Config, Outcome};
use shortwire_sys::stop::Stop;

use crate::agent::{Agent, Request};

/// Runs a part of `config` on each agent, and has `merger` make one outcome of them.
pub fn run(
    agents: &mut [Agent],
    config: &Config,
    merger: &Client,
    target: SocketAddr,
    stop: &Stop,
) -> Result<Outcome> {
    for (index, agent) in agents.iter().enumerate() {
        agent.send(&Request::Load {
            config: Box::new(config.part(index, agents.len())?),
            target,
        });
    }
    // All have their flows open before any sends, so they start within their difference in delay
    // from us.
    let readiness: Vec<Result<()>> = agents.iter_mut().map(|agent| agent.receive(None)).collect();
    agents
        .iter()
        .zip(&readiness)
        .filter(|(_, ready)| ready.is_ok())
        .for_each(|(agent, _)| agent.go());
    let parts = thread::scope(|scope| {
        let waiting: Vec<_> = agents
            .iter_mut()
            .zip(readiness)
            .map(|(agent, ready)| {
                scope.spawn(move || {
                    (
                        agent.host().unwrap_or_default().into(),
                        ready.and_then(|()| agent.receive(Some(stop))),
                    )
                })
            })
            .collect();
        waiting
            .into_iter()
            .map(|thread| {
                thread
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
            .collect()
    });
    Ok(merger.merge(target, parts, stop.is_raised()))
}
