//! One frame of `top`, from two snapshots.

use shortwire_base::Result;
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::names::Goal;
use shortwire_model::snapshot::{Nic, Snapshot};
use shortwire_model::top::{Cpu, DriverDrop, Queue, Socket, Top};

use crate::case::{Case, Extras, process_name, socket_name, total};
use crate::doctor::diagnose;

fn queues(case: &Case<'_>, nic: &Nic, label: &str) -> Vec<Queue> {
    let rate = |count: Option<u64>| case.per_s(count?);
    let row = |index, [received, sent]: [Option<u64>; 2], irq: Option<u32>| Queue {
        interface: format!("{}{label}", nic.name),
        index,
        received_per_s: rate(received),
        sent_per_s: rate(sent),
        irq,
        interrupts_per_s: rate(
            irq.and_then(|irq| case.interrupts(irq))
                .map(|counts| total(counts.into_iter().map(|(_, count)| count))),
        ),
        cpu: irq.and_then(|irq| case.irq_cpu(irq)),
    };
    let whole = ["rx_packets", "tx_packets"].map(|name| case.nic_counter(nic, name));
    if let [only] = &nic.queues[..] {
        return vec![row(Some(only.index), whole, only.rx_irq)];
    }
    let mut rows: Vec<Queue> = nic
        .queues
        .iter()
        .map(|queue| {
            row(
                Some(queue.index),
                case.queue_packets(nic, queue),
                queue.rx_irq,
            )
        })
        .collect();
    rows.retain(|row| row.received_per_s.is_some() || row.irq.is_some());
    if rows.iter().all(|row| row.received_per_s.is_none()) {
        rows.push(row(None, whole, None));
    }
    rows
}

fn driver_drops(case: &Case<'_>) -> Vec<DriverDrop> {
    let mut rows = Vec::new();
    for nic in &case.now.nics {
        for loss in case.driver_losses(nic) {
            let drops_per_s = case.per_s(loss.count);
            rows.push(DriverDrop {
                interface: nic.name.clone(),
                counter: loss.name,
                drops_per_s,
            });
        }
    }
    rows
}

fn sockets(case: &Case<'_>) -> Vec<Socket> {
    let services = case.services();
    let row = |socket| {
        let owners: Vec<_> = case.owners(socket).collect();
        let service = services
            .iter()
            .find(|service| service.name == socket_name(socket));
        Socket {
            name: socket_name(socket),
            inode: socket.inode,
            process: owners.last().map(|process| process_name(process)),
            queued: socket.queued,
            drops_per_s: case
                .socket_drops(socket)
                .and_then(|count| case.per_s(count)),
            busy_cpus: service.map(|service| service.busy()),
        }
    };
    let is_shown = |socket: &&shortwire_model::snapshot::Socket| {
        !socket.is_connected || socket.queued > 0 || case.socket_drops(socket) > Some(0)
    };
    let mut rows: Vec<Socket> = case
        .now
        .sockets
        .iter()
        .flatten()
        .filter(is_shown)
        .map(row)
        .collect();
    rows.sort_by_key(|row| {
        std::cmp::Reverse((
            row.drops_per_s.unwrap_or(0.0) as u64,
            row.busy_cpus.map(|cpus| (100.0 * cpus) as u64),
            row.queued,
        ))
    });
    rows
}

pub fn frame(before: &Snapshot, now: &Snapshot, goal: Goal, extras: Extras) -> Result<Top> {
    let (doctor, none) = (
        diagnose(Some(before), now, goal, extras)?,
        Extras::default(),
    );
    let case = Case::new(Some(before), now, goal, &none);
    let outer = case.outer();
    let mut rows: Vec<Queue> = Vec::new();
    for (case, label) in [(Some(&case), ""), (outer.as_ref(), " (host)")] {
        let is_up = |nic: &&Nic| nic.is_up != Some(false);
        rows.extend(case.iter().flat_map(|case| {
            case.now
                .nics
                .iter()
                .filter(is_up)
                .flat_map(|nic| queues(case, nic, label))
        }));
    }
    let activity = |row: &Queue| {
        [row.received_per_s, row.sent_per_s, row.interrupts_per_s]
            .map(|rate| rate.unwrap_or(0.0))
            .into_iter()
            .fold(0.0, f64::max) as u64
    };
    rows.sort_by_key(|row| std::cmp::Reverse(activity(row)));
    let rate = |count: Option<u64>| case.per_s(count?);
    let cpu = |id: usize| {
        let load = case.loads.get(&id).copied().unwrap_or_default();
        Cpu {
            id,
            packets_per_s: rate(load.packets),
            drops_per_s: rate(load.dropped),
            softirq: load.softirq,
            busy: load.busy,
            steal: load.steal,
        }
    };
    Ok(Top {
        version: DOCUMENT_VERSION,
        hostname: doctor.hostname,
        taken_at: doctor.taken_at,
        duration_ns: doctor.duration_ns,
        received_per_s: doctor.received_per_s,
        sent_per_s: rate(case.sent()),
        lost: doctor.lost,
        driver_drops: [Some(&case), outer.as_ref()]
            .into_iter()
            .flatten()
            .flat_map(driver_drops)
            .collect(),
        queues: rows,
        cpus: now.cpus.iter().map(|online| cpu(online.id)).collect(),
        sockets: sockets(&case),
        findings: doctor.findings,
    })
}
