//! The online CPUs: their place, their power settings and their counters.

use std::collections::BTreeMap;

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::snapshot::{Cpu, IdleState};

use super::tree::Tree;
use super::{isolation, tables};

pub const FOLDER: &str = "sys/devices/system/cpu";

fn nodes(tree: &Tree) -> BTreeMap<usize, usize> {
    let folder = "sys/devices/system/node";
    let mut lists: Vec<(usize, CpuSet)> = Vec::new();
    for node in tree.numbered::<usize>(folder, "node") {
        if let Some(cpus) = tree.value(&format!("{folder}/node{node}/cpulist")) {
            lists.push((node, cpus));
        }
    }
    if lists.is_empty() && !tree.is_live {
        let line = |line: &str| {
            let (node, cpus) = line
                .trim()
                .strip_prefix("NUMA node")?
                .split_once(" CPU(s):")?;
            Some((node.parse().ok()?, cpus.trim().parse().ok()?))
        };
        lists = tree
            .text("sos_commands/processor/lscpu")
            .unwrap_or_default()
            .lines()
            .filter_map(line)
            .collect();
    }
    lists
        .iter()
        .flat_map(|(node, cpus)| cpus.iter().map(|cpu| (cpu, *node)))
        .collect()
}

/// With cpuidle off, a live host has no states. A saved tree may only lack them.
fn idle_states(tree: &Tree, folder: &str) -> Option<Vec<IdleState>> {
    let state = |number: usize| {
        let path = |name: &str| format!("{folder}/cpuidle/state{number}/{name}");
        Some(IdleState {
            name: tree.value(&path("name"))?,
            exit_latency_ns: tree.value::<u64>(&path("latency"))?.saturating_mul(1000),
            is_disabled: tree.value(&path("disable")) == Some(1),
            entries: tree.value(&path("usage")),
        })
    };
    let states: Vec<IdleState> = tree
        .numbered(&format!("{folder}/cpuidle"), "state")
        .into_iter()
        .filter_map(state)
        .collect();
    (tree.is_live || !states.is_empty()).then_some(states)
}

/// `columns` are the CPUs that /proc/interrupts has.
pub fn read(tree: &Tree, columns: &[usize]) -> Vec<Cpu> {
    let mut times = tree
        .parse("CPU times", "proc/stat", tables::cpu_times)
        .unwrap_or_default();
    let softirqs = tree
        .parse("softirqs", "proc/softirqs", tables::net_rx)
        .unwrap_or_default();
    let listed = tree
        .value::<CpuSet>(&format!("{FOLDER}/online"))
        .unwrap_or_default();
    // The heading of /proc/interrupts goes first, since a list that was cut short would look whole.
    let sources = [
        columns.to_vec(),
        listed.iter().collect(),
        times.keys().copied().collect(),
    ];
    let mut ids: Vec<usize> = sources
        .into_iter()
        .find(|ids: &Vec<usize>| !ids.is_empty())
        .unwrap_or_default();
    let softnet_path = format!("{}/softnet_stat", tree.net);
    let mut softnet = tree
        .parse("softnet", &softnet_path, |lines| {
            tables::softnet(lines, &ids)
        })
        .unwrap_or_default();
    if ids.is_empty() {
        ids = if softnet.is_empty() {
            softirqs.keys().copied().collect()
        } else {
            softnet.keys().copied().collect()
        };
    }
    let nodes = nodes(tree);
    let last_cpu = ids.iter().copied().max().unwrap_or(0);
    let isolated = isolation::read(tree, last_cpu);
    let cpu = |id: usize| {
        let folder = format!("{FOLDER}/cpu{id}");
        Cpu {
            id,
            node: nodes.get(&id).copied(),
            siblings: tree.value(&format!("{folder}/topology/thread_siblings_list")),
            is_isolated: isolated.as_ref().map(|isolated| isolated.contains(id)),
            governor: tree.value(&format!("{folder}/cpufreq/scaling_governor")),
            idle_states: idle_states(tree, &folder),
            time: times.remove(&id),
            softnet: softnet.remove(&id),
            net_rx_softirqs: softirqs.get(&id).copied(),
        }
    };
    let cpus: Vec<Cpu> = ids.into_iter().map(cpu).collect();
    mark_absent_details(tree, &cpus);
    cpus
}

/// Records each detail that none of the CPUs has.
fn mark_absent_details(tree: &Tree, cpus: &[Cpu]) {
    let reason = if tree.is_live {
        "the kernel shows none"
    } else {
        "the folder has none"
    };
    let check = |what: &str, is_known: fn(&Cpu) -> bool| {
        if !cpus.iter().any(is_known) {
            tree.mark_absent(what, reason);
        }
    };
    check("NUMA nodes", |cpu| cpu.node.is_some());
    check("SMT siblings", |cpu| cpu.siblings.is_some());
    check("idle states", |cpu| cpu.idle_states.is_some());
    check("governors", |cpu| cpu.governor.is_some());
}
