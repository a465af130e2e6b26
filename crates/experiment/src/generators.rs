//! One load from several hosts.

use std::net::SocketAddr;
use std::thread;

use shortwire_measure::client::{Client, Config, Outcome};
use shortwire_measure::{Error, Result};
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
        agent.send(&Request::Load { config: Box::new(config.part(index, agents.len())?), target });
    }
    // All have their flows open before any sends, so they start within their difference in delay from us.
    agents.iter_mut().try_for_each(|agent| agent.receive::<()>(None))?;
    agents.iter().for_each(Agent::go);
    let parts = thread::scope(|scope| {
        let wait = |agent| scope.spawn(move || part(agent, stop));
        let waiting: Vec<_> = agents.iter_mut().map(wait).collect();
        waiting
            .into_iter()
            .map(|thread| thread.join().map_err(|_| Error::failed("a generator's thread failed.")))
            .collect::<Result<_>>()
    });
    merger.merge(parts?)
}

fn part(agent: &mut Agent, stop: &Stop) -> (String, Result<Outcome>) {
    (agent.host().unwrap_or_default().into(), agent.receive(Some(stop)))
}
