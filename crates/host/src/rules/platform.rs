//! The CPUs themselves: too busy, taken away, or asleep.

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::doctor::Severity;
use shortwire_model::names::Goal;
use shortwire_model::units::show_duration;

use super::{Checked, Report, Rule, SATURATED, need, need_two, percent, reaches, warning_if};
use crate::delta::{HostDelta, Load, total};

/// The CPUs whose `share` reaches `limit`, and the highest.
fn above(
    delta: &HostDelta<'_>,
    limit: f64,
    share: fn(&Load) -> Option<f64>,
) -> Result<(CpuSet, f64), String> {
    need_two(delta)?;
    let highest = delta.loads.values().filter_map(share).reduce(f64::max);
    let highest = need(highest, delta.now, "CPU times")?;
    let cpus = delta
        .loads
        .iter()
        .filter(|(_, load)| reaches(share(load), limit))
        .map(|(&id, _)| id)
        .collect();
    Ok((cpus, highest))
}

pub static SOFTIRQ: Rule = Rule {
    id: "softirq-saturated",
    when: "A CPU spends 85% of its time in softirqs.",
    remedy: "Spread the packets over more CPUs, or make each cheaper. The findings before this \
             one say how.",
    why: "That CPU can't take more packets, so its queue grows until the NIC drops them. A thread \
          there hardly runs.",
    cost: "More CPUs for packets are fewer for the application.",
    applies_outside: false,
    check: softirq,
};

fn softirq(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let (cpus, highest) = above(delta, SATURATED, |load| load.softirq)?;
    if !cpus.is_empty() {
        let squeezed = total(cpus.iter().filter_map(|cpu| delta.loads[&cpu].squeezed));
        let fix = format!(
            "Spread the packets over more CPUs, or find what they cost with `shortwire profile \
             --cpus {cpus}`."
        );
        let summary = format!("CPU {cpus} spent up to {} in softirqs.", percent(highest));
        report
            .add_finding(Severity::Warning, summary, fix)
            .count("cpus", cpus.len())
            .value("softirq", highest)
            .count("budget_squeezes", squeezed);
    }
    Ok(())
}

pub static HYPERVISOR: Rule = Rule {
    id: "busy-hypervisor",
    when: "A CPU loses 10% of its time to the hypervisor. It is a warning from 25%, where there \
           is traffic.",
    remedy: "Dedicated vCPUs, or a less crowded host.",
    why: "The CPU stops for milliseconds at a time, and nothing inside the guest can prevent it.",
    cost: "Money.",
    applies_outside: false,
    check: hypervisor,
};

fn hypervisor(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let (cpus, highest) = above(delta, 0.1, |load| load.steal)?;
    if !cpus.is_empty() {
        let severity = warning_if(highest >= 0.25 && delta.is_busy(delta.received()));
        let fix = "Move to an instance with dedicated vCPUs, or pin this guest's vCPUs on the \
                   hypervisor.";
        let summary = format!(
            "The hypervisor took up to {} of the time of CPU {cpus}.",
            percent(highest)
        );
        report
            .add_finding(severity, summary, fix)
            .count("cpus", cpus.len())
            .value("steal", highest);
    }
    Ok(())
}

pub static C_STATES: Rule = Rule {
    id: "deep-c-states",
    when: "With `--goal latency`, CPUs enter idle states that take 20 µs or more to leave.",
    remedy: "Limit the exit latency, in each CPU's `pm_qos_resume_latency_us`.",
    why: "The first packet after a pause waits for its CPU to wake up.",
    cost: "More power, and less room for the busy cores' turbo.",
    applies_outside: false,
    check: c_states,
};

/// How often a CPU had entered an idle state by the first sample.
fn earlier_entries(delta: &HostDelta<'_>, cpu: usize, state: usize) -> Option<u64> {
    let states = delta.before?.cpu(cpu)?.idle_states.as_ref()?;
    states.get(state)?.entries
}

fn c_states(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    const DEEP_NS: u64 = 20_000;
    if delta.goal != Goal::Latency {
        return Ok(());
    }
    need(
        delta.now.cpus.iter().find(|cpu| cpu.idle_states.is_some()),
        delta.now,
        "idle states",
    )?;
    let mut entered = Vec::new();
    for cpu in &delta.now.cpus {
        for (number, state) in cpu.idle_states.iter().flatten().enumerate() {
            if state.is_disabled || state.exit_latency_ns < DEEP_NS {
                continue;
            }
            let may_be_entered = match earlier_entries(delta, cpu.id, number) {
                Some(before) => state.entries.is_some_and(|now| now > before),
                None => true,
            };
            if may_be_entered {
                entered.push((cpu.id, state));
            }
        }
    }
    if let Some((_, deepest)) = entered
        .iter()
        .max_by_key(|(_, state)| state.exit_latency_ns)
    {
        let cpus: CpuSet = entered.iter().map(|(id, _)| *id).collect();
        let summary = format!(
            "CPU {cpus} may sleep as deep as {}, which takes {} to leave.",
            deepest.name,
            show_duration(deepest.exit_latency_ns as f64)
        );
        let fix = "`echo 10 | tee /sys/devices/system/cpu/cpu*/power/pm_qos_resume_latency_us`, \
                   or only for the server's CPUs and its IRQs'.";
        report
            .add_finding(Severity::Info, summary, fix)
            .count("cpus", cpus.len())
            .count("exit_latency_ns", deepest.exit_latency_ns);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Info, Warning};
    use shortwire_model::snapshot::IdleState;

    use super::super::fixture::Host;
    use super::*;

    #[test]
    fn softirq_saturated() {
        Host::healthy().load(1..2, 0.8, 0.0).assert_calm();
        assert_eq!(
            Host::healthy()
                .load(1..2, 0.97, 0.0)
                .finding("softirq-saturated", Warning)
                .summary,
            "CPU 1 spent up to 97% in softirqs."
        );
    }

    #[test]
    fn busy_hypervisor() {
        let mut host = Host::healthy();
        host.now.cpus[5].time.as_mut().unwrap().steal_ns += 1_000_000_000;
        assert!(
            host.only("busy-hypervisor", Warning)
                .summary
                .contains("50% of the time of CPU 5")
        );
    }

    #[test]
    fn deep_c_states_count_only_if_they_are_entered() {
        let mut host = Host::healthy();
        host.goal = Goal::Latency;
        let state = IdleState {
            name: "C6".into(),
            exit_latency_ns: 133_000,
            is_disabled: false,
            entries: Some(9),
        };
        host.both(|snapshot| snapshot.cpus[1].idle_states = Some(vec![state.clone()]))
            .assert_calm();
        host.now.cpus[1].idle_states.as_mut().unwrap()[0].entries = Some(10);
        assert_eq!(
            host.only("deep-c-states", Info).summary,
            "CPU 1 may sleep as deep as C6, which takes 133 µs to leave."
        );
    }
}
