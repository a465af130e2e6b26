//! Turns the workers' counts into the server's document.

use shortwire_base::parameter::{BATCH, BUSY_POLL, CPUS, PRIORITY, SPIN, STEER, WORKERS};
use shortwire_datapath::{Options, Report};
use shortwire_engine::internal::Details;
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::names::{Io, Steer, Transport};
use shortwire_model::serve::{Serve, Served, Setup, Worker};
use shortwire_model::units::{Cpus, show_count};
use shortwire_protocols::Protocol;
use shortwire_sys::limits;

use super::Config;
use crate::common::{self, breakdown};
use crate::nanos;

/// `report` covers the same workers.
fn served(workers: &[Details], report: &Report, config: &Config) -> Served {
    let sum = |count: fn(&Details) -> u64| workers.iter().map(count).sum::<u64>();
    let mut drops = report.receive_drops.clone();
    drops.merge(&report.send_failures);
    for worker in workers {
        drops.merge(&worker.declined);
    }
    let is_tcp = config.common.transport == Transport::Tcp;
    let has_messages = !(is_tcp && config.protocol == Protocol::Echo);
    Served {
        requests: has_messages.then(|| sum(|worker| worker.requests)),
        replies: has_messages.then(|| sum(|worker| worker.answered) - report.send_failures.total()),
        request_bytes: sum(|worker| worker.request_bytes),
        dropped: drops.total(),
        drops: breakdown(&drops),
        connections: is_tcp.then_some(report.connections),
        connections_closed: is_tcp.then(|| breakdown(&report.closed)),
        icmp_errors: breakdown(&report.icmp),
        rings: common::rings(report),
        cpu_ns: workers
            .iter()
            .filter_map(|worker| worker.cpu_ns)
            .reduce(|a, b| a + b),
    }
}

/// The flags about workers that were given to a server which has none.
fn idle_flags(config: &Config) -> Vec<String> {
    let common = &config.common;
    let flags = [
        (common.spin, SPIN),
        (common.cpus != Cpus::Auto, CPUS),
        (common.workers.is_some(), WORKERS),
        (common.busy_poll.is_some(), BUSY_POLL),
        (common.batch.is_some(), BATCH),
        (config.steer != Steer::Hash, STEER),
    ];
    flags
        .into_iter()
        .filter(|(given, _)| *given && common.io == Io::Xdp)
        .map(|(_, parameter)| parameter.to_string())
        .collect()
}

fn notes(config: &Config, report: &Report, total: &Served) -> Vec<String> {
    let mut notes = config.common.notes(
        report,
        total.request_bytes > 0 && config.common.io != Io::Xdp,
    );
    let idle = idle_flags(config);
    if !idle.is_empty() {
        notes.push(format!(
            "{} had no effect: xdp has no workers, and answers on the CPU that takes each packet.",
            idle.join(", ")
        ));
    }
    if config.common.io == Io::IoUring && config.common.priority.is_some() {
        notes.push(format!(
            "Replies left by sendmmsg, since {PRIORITY} needs the socket's options set between \
             them."
        ));
    }
    if let refused @ 1.. = report.closed.get("descriptor_limit") {
        notes.push(format!(
            "{} connections were closed at once, because this process may have only {} \
             descriptors open. Raise the limit with `ulimit -n`.",
            show_count(refused),
            limits::descriptor_limit()
        ));
    }
    if let missed @ 1.. = report.receive_drops.get("reached_kernel") {
        notes.push(format!(
            "Requests that were fragmented, had IP options or came by another interface went \
             unanswered: {}.",
            show_count(missed)
        ));
    }
    notes
}

/// Everything but where and when the server ran.
pub fn describe(config: &Config, options: &Options, report: &Report, workers: &[Details]) -> Serve {
    let common = &config.common;
    let total = served(workers, report, config);
    let describe_worker = |worker: &Details| Worker {
        cpu: worker.cpu,
        served: served(std::slice::from_ref(worker), &worker.report, config),
    };
    Serve {
        version: DOCUMENT_VERSION,
        transport: common.transport,
        protocol: config.protocol.to_string(),
        io: common::io_name(report.io),
        workers: workers.iter().map(describe_worker).collect(),
        setup: Setup {
            steer: config.steer,
            work_ns: nanos(config.work),
            ip_id_shortcut: report.ip_id_shortcut,
            peer_socket: report.peer_socket,
            keep_dscp: options.tos,
            max_reply_bytes: config.max_reply,
            datapath: common.setup(options, report),
        },
        host: crate::this_host(),
        notes: notes(config, report, &total),
        total,
        ..Serve::default()
    }
}
