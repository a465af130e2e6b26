//! Makes sure that a run's source addresses are this host's, and that replies to them come back.

use std::net::{IpAddr, SocketAddr};

use shortwire_base::{Error, ErrorKind, Result};
use shortwire_datapath::sources::{Prober, first_foreign};
use shortwire_datapath::{Flows, Options};
use shortwire_model::prefix::Prefix;
use shortwire_sys::netlink::Netlink;
use shortwire_sys::stop::Stop;

use super::plan::Plan;

fn ip_command(prefix: Prefix) -> &'static str {
    if prefix.network().is_ipv6() {
        "ip -6"
    } else {
        "ip"
    }
}

pub fn check_are_local(plan: &Plan) -> Result<()> {
    let Some(prefix) = plan.config.sources else {
        return Ok(());
    };
    match first_foreign(&plan.sources)? {
        None => Ok(()),
        Some(foreign) => Err(Error::failed(format!(
            "cannot send from {foreign}: it is not an address of this host. If {prefix} is yours \
             to use, run `{} route add local {prefix} dev lo`.",
            ip_command(prefix)
        ))),
    }
}

/// Sends a request of the warm-up's kind from each of `sources`, on the kernel's sockets.
fn probe_from(plan: &Plan, sources: &[IpAddr], target: SocketAddr, stop: &Stop) -> Result<u64> {
    let flows = Flows {
        count: sources.len().max(1),
        sources: sources.to_vec(),
        ..Flows::to(target, 0, plan.config.timeout)
    };
    let options = Options {
        interface: plan.options.interface.clone(),
        ..Options::default()
    };
    let mut prober = Prober {
        flows: &flows,
        options: &options,
        stop,
        request: &plan.probes(),
        sent: 0,
    };
    prober.run()?;
    Ok(prober.sent)
}

/// Returns the number of requests that it took. Over TCP there are none, since a connection is
/// made only if its replies come back.
pub fn probe(plan: &Plan, target: SocketAddr, stop: &Stop) -> Result<u64> {
    if plan.sources.is_empty() || plan.is_tcp() {
        return Ok(0);
    }
    probe_from(plan, &plan.sources, target, stop)
}

/// Adds the likely fix to an error of kind [`ErrorKind::NoWayBack`].
pub fn explain(error: Error, plan: &Plan, target: SocketAddr, stop: &Stop) -> Error {
    let Some(prefix) = plan
        .config
        .sources
        .filter(|_| error.kind == ErrorKind::NoWayBack)
    else {
        return error;
    };
    let route = Netlink::open()
        .and_then(|netlink| netlink.route_to(target, None))
        .ok();
    let gateway = match route {
        Some(route) if route.gateway.is_none() => route.source.map(|source| source.to_string()),
        _ => None,
    };
    let doubt = match plan.is_tcp() {
        true => "Or it answers nobody on that port.",
        false if probe_from(plan, &[], target, stop).is_ok() => {
            "It does answer this host's usual address."
        }
        false => {
            "But it did not answer this host's usual address either, so check first that it runs."
        }
    };
    let message = format!(
        "{error} No load was sent, since the replies might flood another host. The server needs a \
         route back, as in `{} route add {prefix} via {}`, and must allow those addresses. {doubt}",
        ip_command(prefix),
        gateway.unwrap_or("ROUTER-TOWARDS-THIS-HOST".into())
    );
    Error::new(ErrorKind::Unreachable, message)
}
