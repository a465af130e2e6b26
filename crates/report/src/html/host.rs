//! Findings, and the map from queues to CPUs.

use maud::{Markup, html};
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::doctor::{Doctor, Finding};
use shortwire_model::snapshot::{Nic, Queue, Snapshot};
use shortwire_model::units::{show_count, show_duration, show_rate};

use super::chart::figure;
use super::{profile, prose, table, tiles};
use crate::words::loss_place;

/// With more CPUs than this a grid is too wide to read, and a list takes its place.
const WIDEST_GRID: usize = 48;

pub fn findings(findings: &[Finding]) -> Markup {
    html! {
        @if !findings.is_empty() {
            h3 { "Findings" }
        }
        @for finding in findings {
            div.verdict.bad[finding.severity > Default::default()] {
                b {
                    span class=(finding.severity) { (finding.severity) }
                    " · " (finding.id)
                    @if finding.is_outer { " (on the host)" }
                }
                p { (finding.summary) }
                dl {
                    dt { "Why" } dd { (prose(&finding.why)) }
                    dt { "Fix" } dd { (prose(&finding.fix)) }
                    dt { "Cost" } dd { (prose(&finding.cost)) }
                }
            }
        }
    }
}

pub fn doctor(doctor: &Doctor) -> Markup {
    let places = doctor.lost.places().map(|(name, count)| {
        vec![
            loss_place(name),
            count.map_or("not counted".into(), show_count),
        ]
    });
    let hostname = doctor.hostname.as_deref().unwrap_or("unnamed");
    let taken_at = doctor.taken_at.as_deref().unwrap_or("an unknown time");
    html! {
        (tiles(&[
            ("Sampled for", doctor.duration_ns.map(|ns| show_duration(ns as f64))),
            ("Received", doctor.received_per_s.map(|rate| format!("{}/s", show_rate(rate)))),
            ("Packets lost", doctor.lost.total.map(show_count)),
            ("Checks passed", Some(doctor.checks_passed.len().to_string())),
            ("Not checked", Some(doctor.checks_skipped.len().to_string())),
        ]))
        (findings(&doctor.findings))
        @if doctor.lost.total.is_some_and(|total| total > 0) {
            h3 { "Where packets were lost" }
            (table(&["Place, in path order", "Packets"], places))
        }
        @if let Some(found) = &doctor.profile {
            (profile::profile(found))
        }
        @if !doctor.checks_skipped.is_empty() {
            h3 { "Not checked" }
            ul.soft {
                @for skipped in &doctor.checks_skipped {
                    li { (skipped.id) ": " (prose(&skipped.reason)) }
                }
            }
        }
        dl {
            dt { "Host" } dd { (hostname) ", at " (taken_at) }
            dt { "Interfaces" } dd { (doctor.interfaces.join(", ")) }
            dt { "Goal" } dd { (doctor.goal) }
        }
    }
}

/// The CPUs of a queue's interrupt, of its RPS and of its XPS.
fn roles<'a>(snapshot: &'a Snapshot, queue: &'a Queue) -> [Option<&'a CpuSet>; 3] {
    let irq = queue.rx_irq.and_then(|irq| snapshot.irq(irq)?.cpus());
    [irq, queue.rps_cpus.as_ref(), queue.xps_cpus.as_ref()]
        .map(|cpus| cpus.filter(|cpus| !cpus.is_empty()))
}

fn received(queue: &Queue) -> String {
    queue.rx_packets.map_or("-".into(), show_count)
}

fn queue_list(snapshot: &Snapshot, nic: &Nic) -> Markup {
    let row = |queue: &Queue| {
        let [irq, rps, xps] =
            roles(snapshot, queue).map(|cpus| cpus.map_or("-".into(), ToString::to_string));
        vec![queue.index.to_string(), received(queue), irq, rps, xps]
    };
    table(
        &["Queue", "Received", "Interrupt", "RPS", "XPS"],
        nic.queues.iter().map(row),
    )
}

fn grid_cell(roles: [Option<&CpuSet>; 3], cpu: usize) -> Markup {
    let [has_irq, has_rps, has_xps] = roles.map(|cpus| cpus.is_some_and(|cpus| cpus.contains(cpu)));
    html! {
        td.irq[has_irq].soft[!has_irq && (has_rps || has_xps)] {
            @if has_irq { "I" }
            @if has_rps { "R" }
            @if has_xps { "X" }
        }
    }
}

fn queue_grid(snapshot: &Snapshot, nic: &Nic) -> Markup {
    let is_numa = snapshot
        .cpus
        .iter()
        .any(|cpu| cpu.node.is_some_and(|node| node > 0));
    html! {
        div.scroll {
            table.map {
                tr {
                    th { "CPU" }
                    @for cpu in &snapshot.cpus { th { (cpu.id) } }
                    th { "Received" }
                }
                @if is_numa {
                    tr {
                        th { "Node" }
                        @for cpu in &snapshot.cpus {
                            td {
                                @if let Some(node) = cpu.node { (node) }
                            }
                        }
                        td {}
                    }
                }
                @for queue in &nic.queues {
                    @let roles = roles(snapshot, queue);
                    tr {
                        th { "Queue " (queue.index) }
                        @for cpu in &snapshot.cpus { (grid_cell(roles, cpu.id)) }
                        td { (received(queue)) }
                    }
                }
            }
        }
    }
}

fn queue_map(snapshot: &Snapshot, nic: &Nic) -> Markup {
    let mut title = format!("Queues and CPUs of {}", nic.name);
    if let Some(node) = nic.node {
        title += &format!(", on node {node}");
    }
    if snapshot.cpus.len() > WIDEST_GRID {
        let caption = "The CPUs that take each queue's interrupt, receive for it and send on it.";
        figure(&title, caption, queue_list(snapshot, nic))
    } else {
        let caption = "I: the CPU takes the queue's interrupt. R: it receives for it (RPS). X: it \
                       sends on it (XPS).";
        figure(&title, caption, queue_grid(snapshot, nic))
    }
}

pub fn queue_maps(snapshot: &Snapshot) -> Markup {
    let is_mapped = |nic: &&Nic| {
        nic.queues
            .iter()
            .any(|queue| roles(snapshot, queue).iter().any(Option::is_some))
    };
    html! {
        @for nic in snapshot.nics.iter().filter(is_mapped) {
            (queue_map(snapshot, nic))
        }
    }
}
