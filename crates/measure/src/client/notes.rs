//! What a reader should know before trusting a run's figures.

use shortwire_base::parameter::{FLOWS, IO, MAX_REPLY, SOURCE_PORT, TIMEOUT, WORKERS};
use shortwire_datapath::Report;
use shortwire_model::names::{Io, Pacing};
use shortwire_model::run::{Ending, Run, Staller};
use shortwire_model::units::{show_count, show_duration, show_rate, show_share};
use shortwire_model::workload::Capture;
use shortwire_protocols::{ProtocolSpec, native};

use super::machine::{Account, Obstacle};
use super::plan::Plan;
use crate::egress::Egress;
use crate::ledger::MAX_IN_FLIGHT;

/// An open loop must keep within this share of its rate.
const RATE_TOLERANCE: f64 = 0.01;
/// A closed loop whose worker is this busy is waiting for itself rather than for the server.
const SATURATED: f64 = 0.95;
/// A delay in sending that is worth a mention.
const NOTABLE_LAG_NS: u64 = 20_000_000;

/// Says how far an open loop fell short of its rate, if it did.
fn shortfall(run: &Run, accounts: &[Account]) -> Option<String> {
    let asked = run.setup.rate_per_s?;
    if run.ended > Ending::Interrupted || run.figures.counts.attempts() == 0 {
        return None;
    }
    let shares = accounts
        .iter()
        .map(|account| account.arrears.shortfall.max(0.0));
    let share = shares.sum::<f64>() / accounts.len() as f64;
    let attempted = show_rate(asked * (1.0 - share));
    let asked = show_rate(asked);
    (share > RATE_TOLERANCE).then(|| {
        format!("it attempted {attempted} of the {asked} requests a second that were asked for.")
    })
}

/// Whether it was the client alone that ended connections.
fn renews_connections(run: &Run) -> bool {
    run.setup.requests_per_connection.is_some() && run.connections_closed.is_empty()
}

/// What held the generator back, or how to make it faster.
fn advice_for_generator(run: &Run, obstacle: Option<Obstacle>) -> String {
    let own_stall = run
        .stalls
        .iter()
        .find(|stall| stall.stalled == Staller::Client);
    if let Some(stall) = own_stall.filter(|stall| 10 * stall.duration_ns >= run.figures.duration_ns)
    {
        return format!(
            "It was not running for {}.",
            show_duration(stall.duration_ns as f64)
        );
    }
    match obstacle {
        Some(Obstacle::Backpressure) if run.setup.connection_per_request => {
            format!("Every flow had a connection open: add {FLOWS}.")
        }
        Some(Obstacle::Reconnecting) if renews_connections(run) => format!(
            "Every flow was waiting for its next connection: add {FLOWS}. If that doesn't help, \
             the server's handshakes are the limit."
        ),
        Some(Obstacle::NoFreeId) => format!(
            "It ran out of request ids on {} source ports, since each id rests for 5 timeouts. \
             Lower {TIMEOUT}. If `ulimit -n` or {SOURCE_PORT} allows no more ports, raise that.",
            show_count(run.setup.source_ports as u64)
        ),
        Some(Obstacle::TooManyInFlight) => format!(
            "A worker follows {} requests at most: add {WORKERS}, or lower {TIMEOUT}.",
            show_count(MAX_IN_FLIGHT as u64)
        ),
        _ if run.io == Io::AfXdp => {
            format!("Add {WORKERS}, up to one for each of the NIC's queues.")
        }
        _ => format!("Add {WORKERS}, or use a faster {IO}."),
    }
}

/// Says why the client, and not the server or the network, limited the run, if it did.
pub fn generator_limit(run: &Run, accounts: &[Account]) -> Option<String> {
    let (setup, counts) = (&run.setup, run.figures.counts);
    let obstacle = accounts.iter().find_map(|account| account.seen.obstacle);
    let advice = advice_for_generator(run, obstacle);

    let lacks_sockets = match obstacle {
        Some(Obstacle::Backpressure) => setup.connection_per_request,
        Some(Obstacle::Reconnecting) => renews_connections(run),
        _ => false,
    };
    let was_held_back = obstacle.is_some_and(Obstacle::is_remote) && !lacks_sockets;
    if let Some(shortfall) = shortfall(run, accounts).filter(|_| !was_held_back) {
        return Some(format!(
            "The generator is the bottleneck: {shortfall} {advice}"
        ));
    }
    let own_drops =
        ["socket_buffer_full", "rx_ring_full"].map(|reason| run.generator.drops.get(reason));
    let dropped: u64 = own_drops.into_iter().flatten().sum();
    if dropped > 0 && counts.lost > 0 {
        return Some(format!(
            "The generator is the bottleneck: it read too slowly, and its own buffers dropped {} \
             replies, which count as lost. Lower the load, or on sockets add {WORKERS} or raise \
             net.core.rmem_max.",
            show_count(dropped)
        ));
    }
    if counts.received == 0 {
        return None;
    }
    if obstacle.is_some_and(|obstacle| !obstacle.is_remote()) && setup.window.is_some() {
        return Some(format!("The generator is the bottleneck. {advice}"));
    }
    let is_flat_out = setup.window.is_some_and(|window| window > 1)
        || (setup.one_way && setup.rate_per_s.is_none());
    let busy = run
        .generator
        .busy
        .filter(|&busy| is_flat_out && busy >= SATURATED)?;
    Some(format!(
        "The generator is the bottleneck, at {} busy, so the server may be able to do more. \
         {advice}",
        show_share(busy)
    ))
}

fn on_delays(run: &Run, accounts: &[Account], notes: &mut Vec<String>) {
    if let Some(shortfall) = shortfall(run, accounts) {
        let met = |obstacle| {
            accounts
                .iter()
                .any(|account| account.seen.obstacle == Some(obstacle))
        };
        if met(Obstacle::Backpressure) {
            let is_http = run
                .setup
                .tls
                .as_ref()
                .is_some_and(|tls| tls.http_path.is_some());
            let or_streams = if is_http {
                format!(", or by its limit on HTTP/2 streams, which more {FLOWS} would lift")
            } else {
                String::new()
            };
            notes.push(format!(
                "The server or the network held the client back by filling its \
                 buffers{or_streams}: {shortfall}"
            ));
        }
        if met(Obstacle::Reconnecting) && !renews_connections(run) {
            notes.push(format!(
                "The client had to wait for new connections, and {shortfall}"
            ));
        }
    }
    let own_stalls = run
        .stalls
        .iter()
        .filter(|stall| stall.stalled == Staller::Client && stall.lost > 0);
    if let Some(stall) = own_stalls.max_by_key(|stall| stall.lost) {
        notes.push(format!(
            "The client itself was stopped or had no CPU for {}. The {} requests that timed out \
             meanwhile count as lost, but say nothing of the server or the network.",
            show_duration(stall.duration_ns as f64),
            show_count(stall.lost)
        ));
    }
    if let Some(wait_ns @ 1..) = accounts.iter().map(|account| account.log_wait_ns).max() {
        notes.push(format!(
            "The raw log could not be written fast enough, and held the client up for as long as \
             {}. That is in the round trips, and may be in the loss.",
            show_duration(wait_ns as f64)
        ));
    }
    if let Some(lag_ns @ NOTABLE_LAG_NS..) = accounts
        .iter()
        .map(|account| account.seen.longest_lag_ns)
        .max()
    {
        notes.push(format!(
            "Requests left up to {} after they were due. The response times include that wait.",
            show_duration(lag_ns as f64)
        ));
    }
}

fn on_capture(run: &Run, capture: &Capture, notes: &mut Vec<String>) {
    if let (Some(Pacing::Captured), Some(mean), Some(offered)) = (
        run.setup.pacing,
        run.setup.rate_per_s,
        run.figures.offered_per_s,
    ) && !run
        .figures
        .counts
        .attempts()
        .is_multiple_of(capture.queries)
        && (offered / mean - 1.0).abs() > RATE_TOLERANCE
    {
        notes.push(format!(
            "The whole capture has {} requests a second at this speed, but the part that was \
             replayed had {}.",
            show_rate(mean),
            show_rate(offered)
        ));
    }
    if capture.is_cut_off {
        notes.push(format!(
            "The capture is cut off or damaged after {} packets. The queries up to there were \
             used.",
            show_count(capture.packets)
        ));
    }
    if let Some(&count) = capture.skipped.get("truncated") {
        notes.push(format!(
            "The capture has only the start of {} packets. `tcpdump -s 0` keeps them whole.",
            show_count(count)
        ));
    }
}

fn on_sessions(run: &Run, report: &Report, notes: &mut Vec<String>) {
    if run.figures.counts.received == 0 {
        return;
    }
    if let Some(fault) = &report.fault {
        notes.push(format!("A connection to the server broke: {fault}"));
    }
    if report.cut_replies > 0 {
        notes.push(format!(
            "{} of the connections ended in the middle of a reply.",
            show_count(report.cut_replies)
        ));
    }
}

fn on_answers(run: &Run, plan: &Plan, accounts: &[Account], notes: &mut Vec<String>) {
    let counts = run.figures.counts;
    notes.extend(
        accounts
            .iter()
            .find_map(|account| account.seen.first_refusal.clone()),
    );
    if let ProtocolSpec::Native(native::Spec(sizes)) = &plan.config.protocol
        && counts.refused > 0
    {
        notes.push(format!(
            "The server refused to send replies longer than the requests. Start it with \
             {MAX_REPLY} {}. With af-packet, af-xdp or xdp, a reply must also fit in one frame.",
            sizes.reply
        ));
    }
    if let Some(answers) = &run.figures.answers
        && answers.get("ACCESS_REJECT") == Some(&counts.received)
    {
        notes.push("Every answer was an Access-Reject: check the user and the password.".into());
    }
}

fn on_connections(run: &Run, plan: &Plan, notes: &mut Vec<String>) {
    let counts = run.figures.counts;
    let closed: u64 = run.connections_closed.values().sum();
    // One that ends with the run's last reply has no time to be replaced.
    let mattered = counts.failures() > 0 || closed < plan.flows as u64;
    let stayed_closed = closed > 0 && run.reconnects == 0 && mattered;
    if stayed_closed
        && run.ended != Ending::Disconnected
        && !plan.config.has_connection_per_request()
    {
        notes.push(format!(
            "{} of {} connections ended early. If the server ran out of descriptors, raise its \
             `ulimit -n`.",
            show_count(closed),
            show_count(plan.flows as u64)
        ));
    }
    if run.resent > 0 {
        notes.push(
            "The server closed connections that had queries in flight. Those were asked again, \
             and their round trips run from the first time."
                .into(),
        );
    } else if run.reconnects > 0 && counts.lost > 0 {
        notes.push(
            "Connections ended and were made again. Requests that were in flight on them count as \
             lost."
                .into(),
        );
    }
}

fn on_egress(run: &Run, report: &Report, egress: &Egress, notes: &mut Vec<String>) {
    let name = egress.name().escape_debug();
    if run.setup.datapath.gso && egress.keeps_trains_whole() {
        notes.push(format!(
            "GSO is on, and {name} passes a train of datagrams whole: these transactions are not \
             packets."
        ));
    }
    let reported = report.send_failures.total() + report.send_retries;
    let unreported = egress.qdisc_drops().saturating_sub(reported);
    if unreported > 0 && run.figures.counts.lost > 0 {
        notes.push(format!(
            "The qdisc of {name} dropped {} packets without telling their sender, so up to that \
             number of the lost requests never left this host.",
            show_count(unreported)
        ));
    }
}

pub fn on_run(
    run: &Run,
    plan: &Plan,
    accounts: &[Account],
    report: &Report,
    egress: Option<&Egress>,
) -> Vec<String> {
    let mut notes = plan
        .config
        .common
        .notes(report, run.figures.counts.received > 0);
    on_delays(run, accounts, &mut notes);
    on_answers(run, plan, accounts, &mut notes);
    on_sessions(run, report, &mut notes);
    if let Some(capture) = &run.capture {
        on_capture(run, capture, &mut notes);
    }
    on_connections(run, plan, &mut notes);
    if run.generator.drops.contains_key("reached_kernel") {
        notes.push(
            "Some replies were fragmented, or came by another interface, so af-xdp never saw them."
                .into(),
        );
    }
    if report.handed_over > 0 {
        notes.push(format!(
            "{} replies came to the queue of another worker than their own, and were passed on. \
             That is slower, and is in their round trips. Check that the NIC hashes UDP ports \
             (`ethtool -n IF rx-flow-hash udp4`) onto all its queues (`ethtool -x IF`). On veth, \
             both ends need native XDP.",
            show_count(report.handed_over)
        ));
    }
    if run.abandoned > 0 {
        notes.push(format!(
            "{} requests were still in flight when the run was cut short, and are not counted.",
            show_count(run.abandoned)
        ));
    }
    if let Some(egress) = egress.filter(|_| !plan.is_tcp()) {
        on_egress(run, report, egress, &mut notes);
    }
    notes
}
