//! One frame of `top`, from two snapshots.

use std::cmp::Reverse;

use shortwire_base::Result;
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::names::Goal;
use shortwire_model::snapshot::{Nic, Snapshot};
use shortwire_model::top::{Cpu, DriverDrop, Queue, Socket, Top};

use crate::delta::{Extras, HostDelta, process_name, socket_name};
use crate::doctor::diagnose;

fn queues(delta: &HostDelta<'_>, nic: &Nic, label: &str) -> Vec<Queue> {
    let rate = |count: Option<u64>| delta.per_s(count?);
    let row = |index, received, sent, irq: Option<u32>| Queue {
        interface: format!("{}{label}", nic.name),
        index,
        received_per_s: rate(received),
        sent_per_s: rate(sent),
        irq,
        interrupts_per_s: rate(irq.and_then(|irq| delta.interrupts(irq))),
        cpu: irq.and_then(|irq| delta.irq_cpu(irq)),
    };
    let nic_received = delta.nic_counter(nic, "rx_packets");
    let nic_sent = delta.nic_counter(nic, "tx_packets");
    if let [only] = &nic.queues[..] {
        return vec![row(Some(only.index), nic_received, nic_sent, only.rx_irq)];
    }
    let mut rows = Vec::new();
    for queue in &nic.queues {
        let received = delta.queue_received(nic, queue);
        let sent = delta.queue_sent(nic, queue);
        rows.push(row(Some(queue.index), received, sent, queue.rx_irq));
    }
    rows.retain(|row| row.received_per_s.is_some() || row.irq.is_some());
    if rows.iter().all(|row| row.received_per_s.is_none()) {
        rows.push(row(None, nic_received, nic_sent, None));
    }
    rows
}

/// The queues of the interfaces that are up, or may be. `label` follows each interface's name.
fn all_queues(delta: &HostDelta<'_>, label: &str) -> Vec<Queue> {
    let up = delta.now.nics.iter().filter(|nic| nic.is_up != Some(false));
    up.flat_map(|nic| queues(delta, nic, label)).collect()
}

fn highest_rate(row: &Queue) -> u64 {
    let rates = [row.received_per_s, row.sent_per_s, row.interrupts_per_s];
    rates.into_iter().flatten().fold(0.0, f64::max) as u64
}

fn driver_drops(delta: &HostDelta<'_>) -> Vec<DriverDrop> {
    let mut rows = Vec::new();
    for nic in &delta.now.nics {
        for loss in delta.driver_losses(nic) {
            let drops_per_s = delta.per_s(loss.count);
            rows.push(DriverDrop {
                interface: nic.name.clone(),
                counter: loss.name,
                drops_per_s,
            });
        }
    }
    rows
}

fn sockets(delta: &HostDelta<'_>) -> Vec<Socket> {
    let services = delta.services();
    let row = |socket| {
        let owners: Vec<_> = delta.owners(socket).collect();
        let service = services
            .iter()
            .find(|service| service.name == socket_name(socket));
        Socket {
            name: socket_name(socket),
            inode: socket.inode,
            process: owners.last().map(|process| process_name(process)),
            queued: socket.queued,
            drops_per_s: delta
                .socket_drops(socket)
                .and_then(|count| delta.per_s(count)),
            busy_cpus: service.map(|service| service.busy()),
            is_accelerated: socket.is_accelerated,
        }
    };
    let is_shown = |socket: &&shortwire_model::snapshot::Socket| {
        !socket.is_connected
            || socket.is_accelerated
            || socket.queued > 0
            || delta.has_dropped(socket)
    };
    let mut rows: Vec<Socket> = delta.sockets().filter(is_shown).map(row).collect();
    rows.sort_by_key(|row| {
        Reverse((
            row.drops_per_s.unwrap_or(0.0) as u64,
            row.busy_cpus.map(|cpus| (100.0 * cpus) as u64),
            row.queued,
        ))
    });
    rows
}

pub fn frame(before: &Snapshot, now: &Snapshot, goal: Goal, extras: Extras) -> Result<Top> {
    let doctor = diagnose(Some(before), now, goal, extras)?;
    let no_extras = Extras::default();
    let delta = HostDelta::new(Some(before), now, goal, &no_extras);
    let mut rows = all_queues(&delta, "");
    let mut drops = driver_drops(&delta);
    if let Some(outer) = delta.outer() {
        rows.extend(all_queues(&outer, " (host)"));
        drops.extend(driver_drops(&outer));
    }
    rows.sort_by_key(|row| Reverse(highest_rate(row)));
    let rate = |count: Option<u64>| delta.per_s(count?);
    let cpu = |id: usize| {
        let load = delta.loads.get(&id).copied().unwrap_or_default();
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
        sent_per_s: rate(delta.sent()),
        lost: doctor.lost,
        driver_drops: drops,
        queues: rows,
        cpus: now.cpus.iter().map(|online| cpu(online.id)).collect(),
        sockets: sockets(&delta),
        findings: doctor.findings,
    })
}
