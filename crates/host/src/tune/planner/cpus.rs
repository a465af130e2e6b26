//! Chooses the CPUs that may get packet work.

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::names::Goal;
use shortwire_model::snapshot::{Cpu, Snapshot};

use super::Request;
use crate::placement::Home;

/// In both lists the NIC's node comes first.
pub struct Candidates {
    pub cpus: Vec<usize>,
    /// One thread of each of their cores.
    pub cores: Vec<usize>,
}

fn siblings(cpu: &Cpu) -> impl Iterator<Item = usize> {
    cpu.siblings.iter().flat_map(CpuSet::iter)
}

/// Whether any thread of the CPU's core is among `others`.
fn shares_core(cpu: &Cpu, others: &CpuSet) -> bool {
    others.contains(cpu.id) || siblings(cpu).any(|sibling| others.contains(sibling))
}

/// Keeps the CPUs that are preferred, unless that would leave fewer than `least_cores` cores.
fn prefer(cpus: &mut Vec<&Cpu>, least_cores: usize, is_preferred: impl Fn(&Cpu) -> bool) {
    let mut preferred = cpus.clone();
    preferred.retain(|cpu| is_preferred(cpu));
    let first_thread = |cpu: &&Cpu| siblings(cpu).next().unwrap_or(cpu.id);
    let cores: CpuSet = preferred.iter().map(first_thread).collect();
    if cores.len() >= least_cores {
        *cpus = preferred;
    }
}

impl Candidates {
    pub fn choose(host: &Snapshot, home: &Home, request: &Request) -> Self {
        let mut cpus: Vec<&Cpu> = host.cpus.iter().collect();
        prefer(&mut cpus, 1, |cpu| cpu.is_isolated != Some(true));
        if request.goal == Goal::Latency {
            prefer(&mut cpus, 1, |cpu| home.has(cpu));
            if let Some(application) = &request.cpus {
                prefer(&mut cpus, 1, |cpu| !shares_core(cpu, application));
            }
            // CPU 0 has the timers and most other interrupts.
            let cpu_0 = CpuSet::from_iter([0]);
            prefer(&mut cpus, 3, |cpu| !shares_core(cpu, &cpu_0));
        } else if let Some(application) = &request.cpus {
            prefer(&mut cpus, 1, |cpu| application.contains(cpu.id));
        }
        cpus.sort_by_key(|cpu| !home.has(cpu));

        let chosen: CpuSet = cpus.iter().map(|cpu| cpu.id).collect();
        let mut cores = Vec::new();
        for cpu in &cpus {
            let first_of_core = siblings(cpu).find(|&sibling| chosen.contains(sibling));
            if first_of_core.is_none_or(|first| first == cpu.id) {
                cores.push(cpu.id);
            }
        }
        Self {
            cpus: cpus.iter().map(|cpu| cpu.id).collect(),
            cores,
        }
    }
}
