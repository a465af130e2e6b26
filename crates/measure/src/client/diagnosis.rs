//! Says in words why a run failed, and what a reader should know before trusting its figures.

use shortwire_datapath::Report;
use shortwire_model::Breakdown;
use shortwire_model::names::{Io, Protocol as Name};
use shortwire_model::run::{Ending, Run, Staller};
use shortwire_model::units::{show_count, show_duration, show_rate, show_share};

use super::content::{AnyProtocol, with_protocol};
use super::exchange::Obstacle;
use super::plan::Plan;
use super::worker::Account;
use crate::egress::Egress;
use crate::ledger::MAX_IN_FLIGHT;
use crate::protocol::Protocol;

/// An open loop must keep within this share of its rate.
const RATE_TOLERANCE: f64 = 0.01;
/// A closed loop whose worker is this busy is waiting for itself rather than for the server.
const SATURATED: f64 = 0.95;
/// A delay in sending that is worth a mention.
const NOTABLE_LAG_NS: u64 = 20_000_000;
const MORE_POWER: &str = "Add --workers, or use a faster --io.";

fn commonest(counts: &Breakdown) -> Option<&str> {
    counts.iter().max_by_key(|(_, count)| **count).map(|(name, _)| name.as_str())
}

/// Describes the outage that the run ended in, if it did.
fn last_outage(run: &Run, accounts: &[Account]) -> Option<String> {
    let outages: Vec<_> = accounts.iter().filter_map(|account| account.outages.last).collect();
    let duration_ns = outages.iter().map(|outage| outage.duration_ns).max()?;
    let requests: u64 = outages.iter().map(|outage| outage.requests).sum();
    let whose = match outages.len() {
        all if all == accounts.len() => String::new(),
        some => format!(" of {some} of the {} workers", accounts.len()),
    };
    let sign = match commonest(&run.icmp_errors) {
        Some(kind) => format!(" ICMP says \"{}\".", kind.replace('_', " ")),
        None => String::new(),
    };
    Some(format!(
        "the run ended in an outage: for the last {}, none of the {} requests{whose} got an answer from {} in time.{sign}",
        show_duration(duration_ns as f64),
        show_count(requests),
        run.target
    ))
}

/// Why the run counts as failed, if it does.
pub fn error(run: &Run, plan: &Plan, accounts: &[Account]) -> Option<String> {
    let (counts, target) = (run.figures.counts, &run.target);
    let closed = || commonest(&run.connections_closed).unwrap_or("closed").replace('_', " ");
    if let Some(error) = accounts.iter().find_map(|account| account.census_error.clone()) {
        return Some(error);
    }
    if counts.received > 0 {
        return match run.ended {
            Ending::Disconnected => {
                let again = match commonest(&run.send_errors_by_reason) {
                    Some(reason) => format!(", and could not be made again ({})", reason.replace('_', " ")),
                    None => String::new(),
                };
                Some(format!("the connection to {target} ended in mid-run ({}){again}.", closed()))
            }
            Ending::NoAnswer => {
                Some(format!("{target} stopped taking requests in mid-run, so --count can't be reached."))
            }
            _ => last_outage(run, accounts),
        };
    }
    let transport = run.transport.to_string().to_uppercase();
    let stranger = accounts.iter().find_map(|account| account.seen.stranger.as_deref());
    let seen = if counts.late > 0 {
        format!(
            "replies came, but only after the timeout of {}. Raise --timeout.{}",
            show_duration(plan.timeout_ns as f64),
            if run.protocol == Name::Radius {
                " Servers delay an Access-Reject, so check the user and the password too."
            } else {
                ""
            }
        )
    } else if let Some(message) = stranger {
        let start: Vec<u8> = message.iter().copied().take(24).collect();
        let explanation = with_protocol!(plan.protocol(), client => client.explain(message));
        let otherwise =
            || format!("It starts with \"{}\". Check --protocol and the port.", start.escape_ascii());
        format!(
            "what came back is another protocol than {}. {}",
            run.protocol,
            explanation.unwrap_or_else(otherwise)
        )
    } else if let Some(kind) = commonest(&run.icmp_errors) {
        let advice = match kind {
            "port_unreachable" => {
                "Nothing listens on that UDP port, or a firewall rejects it: start the server, and check the port and --tcp."
            }
            "packet_too_big" => "Try a smaller --size.",
            _ => "Check the address, the routes and any firewall on the way.",
        };
        format!("ICMP says \"{}\". {advice}", kind.replace('_', " "))
    } else if let Some(reason) = commonest(&run.send_errors_by_reason)
        .filter(|_| counts.sent == 0 && (!plan.is_tcp() || plan.config.connection_per_request))
    {
        format!("no request could leave this host ({}).", reason.replace('_', " "))
    } else if plan.config.connection_per_request && commonest(&run.connections_closed) == Some("timed_out") {
        format!(
            "no connection had its reply within {}. Raise --timeout.",
            show_duration(plan.timeout_ns as f64)
        )
    } else if !run.connections_closed.is_empty() && !accounts.iter().any(|account| account.seen.answered) {
        format!(
            "the connection ended ({}). The server may speak another protocol than {}: check --protocol.",
            closed(),
            run.protocol
        )
    } else if run.ended == Ending::Interrupted {
        "the run was interrupted before the first counted reply.".into()
    } else if accounts.iter().any(|account| account.seen.answered) {
        "it answered during the warm-up, and then fell silent.".into()
    } else {
        format!(
            "only silence.{} Check that the server runs and speaks {} over {transport}, that no firewall drops the packets, and that --timeout is long enough.",
            with_protocol!(plan.protocol(), client => client.silence_hint())
                .map(|hint| format!(" {hint}"))
                .unwrap_or_default(),
            run.protocol
        )
    };
    Some(format!("no reply from {target}: {seen}"))
}

/// Says why the client, and not the server or the network, limited the run, if it did.
pub fn generator_limit(run: &Run, accounts: &[Account]) -> Option<String> {
    let obstacle = accounts.iter().find_map(|account| account.seen.obstacle);
    let cause = match obstacle {
        Some(Obstacle::NoFreeId) => {
            format!(
                "It ran out of request ids on {} source ports, since each id rests for 5 timeouts. Lower --timeout. If `ulimit -n` or --source-port allows no more ports, raise that.",
                show_count(run.setup.source_ports as u64)
            )
        }
        Some(Obstacle::TooManyInFlight) => {
            format!(
                "A worker follows {} requests at most: add --workers, or lower --timeout.",
                show_count(MAX_IN_FLIGHT as u64)
            )
        }
        _ if run.io == Io::AfXdp => "Run several clients to go further.".into(),
        _ => MORE_POWER.to_owned(),
    };
    let dropped = ["socket_buffer_full", "rx_ring_full"]
        .iter()
        .filter_map(|reason| run.generator.drops.get(*reason))
        .sum::<u64>();
    let lacks_sockets = obstacle == Some(Obstacle::Backpressure) && run.setup.connection_per_request;
    let cause = if lacks_sockets { "Every flow had a connection open: add --flows.".into() } else { cause };
    let cause = match run.stalls.iter().find(|stall| stall.stalled == Staller::Client) {
        Some(stall) if 10 * stall.duration_ns >= run.figures.duration_ns => {
            format!("It was not running for {}.", show_duration(stall.duration_ns as f64))
        }
        _ => cause,
    };
    if let Some(shortfall) =
        shortfall(run, accounts).filter(|_| !obstacle.is_some_and(Obstacle::is_remote) || lacks_sockets)
    {
        Some(format!("The generator is the bottleneck: {shortfall} {cause}"))
    } else if dropped > 0 && run.figures.counts.lost > 0 {
        Some(format!(
            "The generator is the bottleneck: it read too slowly, and its own buffers dropped {} replies, which count as lost. \
             Lower the load, or on sockets add --workers or raise net.core.rmem_max.",
            show_count(dropped)
        ))
    } else if matches!(obstacle, Some(Obstacle::NoFreeId | Obstacle::TooManyInFlight))
        && run.setup.window.is_some()
        && run.figures.counts.received > 0
    {
        Some(format!("The generator is the bottleneck. {cause}"))
    } else if (run.setup.window > Some(1) || (run.setup.one_way && run.setup.rate_per_s.is_none()))
        && run.figures.counts.received > 0
    {
        let busy = run.generator.busy.filter(|&busy| busy >= SATURATED)?;
        Some(format!(
            "The generator is the bottleneck, at {} busy, so the server may be able to do more. {cause}",
            show_share(busy)
        ))
    } else {
        None
    }
}

fn shortfall(run: &Run, accounts: &[Account]) -> Option<String> {
    let asked = run
        .setup
        .rate_per_s
        .filter(|_| run.ended <= Ending::Interrupted && run.figures.counts.attempts() > 0)?;
    let share =
        accounts.iter().map(|account| account.shortfall.max(0.0)).sum::<f64>() / accounts.len() as f64;
    (share > RATE_TOLERANCE).then(|| {
        format!(
            "it attempted {} of the {} requests a second that were asked for.",
            show_rate(asked * (1.0 - share)),
            show_rate(asked)
        )
    })
}

pub fn notes(
    run: &Run,
    plan: &Plan,
    accounts: &[Account],
    report: &Report,
    egress: Option<&Egress>,
) -> Vec<String> {
    let counts = run.figures.counts;
    let mut notes = plan.config.common.notes(report, counts.received > 0);
    let pushed_back = accounts.iter().any(|account| account.seen.obstacle == Some(Obstacle::Backpressure));
    if let Some(shortfall) = shortfall(run, accounts).filter(|_| pushed_back) {
        notes.push(format!(
            "The server or the network held the client back by filling its buffers: {shortfall}"
        ));
    }
    let reconnected = accounts.iter().any(|account| account.seen.obstacle == Some(Obstacle::Reconnecting));
    if let Some(shortfall) = shortfall(run, accounts).filter(|_| reconnected) {
        notes.push(format!("The client had to wait for new connections, and {shortfall}"));
    }
    let own_stalls = run.stalls.iter().filter(|stall| stall.stalled == Staller::Client);
    if let Some(stall) = own_stalls.max_by_key(|stall| stall.lost).filter(|stall| stall.lost > 0) {
        notes.push(format!(
            "The client itself was stopped or had no CPU for {}. The {} requests that timed out meanwhile count as lost, but say nothing of the server or the network.",
            show_duration(stall.duration_ns as f64),
            show_count(stall.lost)
        ));
    }
    if let Some(wait_ns @ 1..) = accounts.iter().map(|account| account.log_wait_ns).max() {
        notes.push(format!("The raw log could not be written fast enough, and held the client up for as long as {}. That is in the round trips, and may be in the loss.", show_duration(wait_ns as f64)));
    }
    let lag_ns = accounts.iter().map(|account| account.seen.longest_lag_ns).max().unwrap_or(0);
    if lag_ns >= NOTABLE_LAG_NS {
        notes.push(format!(
            "Requests left up to {} after they were due. The response times include that wait.",
            show_duration(lag_ns as f64)
        ));
    }
    if let Some((_, reply_size)) = plan.sizes.filter(|_| counts.refused > 0 && run.protocol == Name::Native) {
        notes.push(format!("The server refused to send replies longer than the requests. Start it with --max-reply {reply_size}. With af-packet, af-xdp or xdp, a reply must also fit in one frame."));
    }
    let closed: u64 = run.connections_closed.values().sum();
    if run
        .figures
        .answers
        .as_ref()
        .is_some_and(|answers| answers.get("ACCESS_REJECT") == Some(&counts.received))
    {
        notes.push("Every answer was an Access-Reject: check the user and the password.".into());
    }
    let never_replaced = closed.saturating_sub(run.reconnects);
    // One that ends with the run's last reply has no time to be replaced.
    let mattered = counts.failures() > 0 || never_replaced < plan.flows as u64;
    let stayed_closed = never_replaced > 0 && run.reconnects == 0 && mattered;
    if stayed_closed && run.ended != Ending::Disconnected && !plan.config.connection_per_request {
        notes.push(format!(
            "{} of {} connections ended early. If the server ran out of descriptors, raise its `ulimit -n`.",
            show_count(never_replaced),
            show_count(plan.flows as u64)
        ));
    }
    if run.resent > 0 {
        notes.push(
            "The server closed connections that had queries in flight. Those were asked again, and their round trips run from the first time.".into(),
        );
    } else if run.reconnects > 0 && counts.lost > 0 {
        notes.push(
            "Connections ended and were made again. Requests that were in flight on them count as lost."
                .into(),
        );
    }
    if run.generator.drops.contains_key("reached_kernel") {
        notes.push(
            "Some replies were fragmented, or came by another interface, so af-xdp never saw them.".into(),
        );
    }
    if run.abandoned > 0 {
        notes.push(format!(
            "{} requests were still in flight when the run was cut short, and are not counted.",
            show_count(run.abandoned)
        ));
    }
    if let Some(egress) = egress.filter(|_| !plan.is_tcp()) {
        let name = egress.name().escape_debug();
        if run.setup.datapath.gso && egress.keeps_trains_whole() {
            notes.push(format!(
                "GSO is on, and {name} passes a train of datagrams whole: these transactions are not packets."
            ));
        }
        let unreported =
            egress.qdisc_drops().saturating_sub(report.send_failures.total() + report.send_retries);
        if unreported > 0 && counts.lost > 0 {
            notes.push(format!(
                "The qdisc of {name} dropped {} packets without telling their sender, so up to that number of the lost requests never left this host.",
                show_count(unreported)
            ));
        }
    }
    notes
}
