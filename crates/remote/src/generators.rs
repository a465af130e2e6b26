//! One load from several hosts.

use std::net::SocketAddr;
use std::panic::resume_unwind;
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
    // Wait until all have opened their flows. Their starts then differ only by their delay from us.
    let readiness: Vec<Result<()>> = agents.iter_mut().map(|agent| agent.receive(None)).collect();
    for (agent, ready) in agents.iter().zip(&readiness) {
        if ready.is_ok() {
            agent.go();
        }
    }
    // A thread for each, so that `stop` interrupts them all at once.
    let parts = thread::scope(|scope| {
        let mut threads = Vec::new();
        for (agent, ready) in agents.iter_mut().zip(readiness) {
            threads.push(scope.spawn(move || {
                let name = agent.host().unwrap_or_default().to_owned();
                let outcome = ready.and_then(|()| agent.receive(Some(stop)));
                (name, outcome)
            }));
        }
        let mut parts = Vec::new();
        for thread in threads {
            parts.push(thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        parts
    });
    Ok(merger.merge(target, parts, stop.is_raised()))
}
