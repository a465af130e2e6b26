//! Refuses a configuration whose parts don't go together.

use shortwire_base::parameter::{
    CONNECTION_PER_REQUEST, FLOWS, HTTPS, ONE_WAY, PACING, PROTOCOL, QUERIES,
    REQUESTS_PER_CONNECTION, SOURCE_PORT, TCP, WINDOW,
};
use shortwire_base::{Result, require};
use shortwire_model::names::{Pacing, Transport};
use shortwire_protocols::Protocol;

use super::config::{Config, Exchange, Mode};

/// Refuses an exchange that the rest of the configuration can't carry.
fn check_exchange(config: &Config) -> Result<()> {
    let is_tcp = config.common.transport == Transport::Tcp;
    match config.exchange {
        Exchange::RoundTrip => {}
        Exchange::ConnectionPerRequest => {
            require!(is_tcp, "{CONNECTION_PER_REQUEST} needs {TCP}.");
            require!(
                config.source_ports.is_none(),
                "{CONNECTION_PER_REQUEST} takes a new source port each time: drop {SOURCE_PORT}."
            );
            if let (Mode::Window(Some(window)), Some(flows)) = (config.mode, config.flows) {
                require!(
                    window == flows,
                    "with {CONNECTION_PER_REQUEST} a flow has one request in flight: give \
                     {WINDOW} or {FLOWS}."
                );
            }
        }
        Exchange::RequestsPerConnection(requests) => {
            require!(is_tcp, "{REQUESTS_PER_CONNECTION} needs {TCP}.");
            require!(
                requests > 0,
                "{REQUESTS_PER_CONNECTION} must be more than 0."
            );
        }
        Exchange::OneWay => require!(
            !is_tcp && config.protocol.protocol() == Protocol::Native,
            "{ONE_WAY} needs the native protocol over UDP, since `shortwire serve` does the \
             counting."
        ),
    }
    Ok(())
}

/// Refuses a pacing that the requests can't give.
pub fn check_pacing(config: &Config, pacing: Pacing) -> Result<()> {
    if pacing != Pacing::Captured {
        return Ok(());
    }
    let timing = config.timing();
    require!(
        timing.is_some(),
        "{PACING} captured needs a pcap or pcapng file in {QUERIES}."
    );
    require!(
        timing.is_some_and(|timing| timing.duration_ns() > 0),
        "all queries of the capture have the same time, so there is no timing to keep."
    );
    Ok(())
}

pub fn check(config: &Config) -> Result<()> {
    check_exchange(config)?;
    if let Mode::Rate { pacing, .. } = config.mode {
        check_pacing(config, pacing)?;
    }
    if let Some(tls) = &config.tls {
        require!(
            tls.https.is_none() || config.protocol.protocol() == Protocol::Dns,
            "{HTTPS} needs {PROTOCOL} dns."
        );
        tls.check()?;
    }
    Ok(())
}
