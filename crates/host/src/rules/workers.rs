//! The threads that read the sockets: whether they get a CPU, and which.

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::doctor::Severity;
use shortwire_model::names::Goal;
use shortwire_model::snapshot::{Cgroup, Process};
use shortwire_model::units::show_duration;

use super::{
    Checked, Report, Rule, busy_hardware, first_few, need, need_readable, need_two, percent,
    plural, quoted,
};
use crate::delta::{HostDelta, gain, process_name};
use crate::services::{Service, Worker};

/// The services at work, where the traffic is enough for their placement to matter.
fn busy_services<'a>(
    delta: &HostDelta<'a>,
    report: &mut Report,
) -> Result<Vec<Service<'a>>, String> {
    need_two(delta)?;
    need(delta.now.sockets.as_ref(), delta.now, "sockets")?;
    if delta.now.processes.is_empty()
        && let Err(reason) = need_readable(delta.now, "socket owners")
    {
        report.skip(reason);
    }
    if !delta.is_busy(delta.received()) {
        return Ok(Vec::new());
    }
    Ok(delta.services())
}

fn is_in(process: &Process, cgroup: &Cgroup) -> bool {
    process
        .cgroup
        .as_ref()
        .is_some_and(|path| std::path::Path::new(path).starts_with(&cgroup.path))
}

/// How a cgroup's quota stopped it between the samples.
struct Throttling {
    throttled_periods: u64,
    periods: u64,
    throttled_ns: u64,
}

/// `None` if the cgroup was not throttled.
fn throttling(delta: &HostDelta<'_>, now: &Cgroup) -> Option<Throttling> {
    let earlier = &delta.before?.cgroups;
    let before = earlier.iter().find(|before| before.path == now.path)?;
    let throttling = Throttling {
        throttled_periods: gain(Some(before.throttled_periods), Some(now.throttled_periods))?,
        periods: gain(Some(before.periods), Some(now.periods))?,
        throttled_ns: gain(Some(before.throttled_ns), Some(now.throttled_ns))?,
    };
    (throttling.throttled_periods > 0).then_some(throttling)
}

pub static THROTTLED: Rule = Rule {
    id: "cgroup-throttled",
    when: "The CPU quota of a socket's owner, or of the process given with `--pid`, stops it. It \
           is critical in half of the periods.",
    remedy: "Raise the quota, or replace it with a cpuset.",
    why: "A throttled process is frozen for the rest of the period, often tens of milliseconds, \
          while its requests queue up.",
    cost: "The container can take CPU time from its neighbours.",
    applies_outside: false,
    check: throttled,
};

fn throttled(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_two(delta)?;
    need(delta.now.sockets.as_ref(), delta.now, "sockets")?;
    for cgroup in &delta.now.cgroups {
        let Some(Throttling {
            throttled_periods: throttled,
            periods,
            throttled_ns,
        }) = throttling(delta, cgroup)
        else {
            continue;
        };
        let members: Vec<String> = delta
            .now
            .processes
            .iter()
            .filter(|process| is_in(process, cgroup))
            .map(process_name)
            .collect();
        let summary = format!(
            "The quota of {} CPUs on cgroup {} stopped {} in {throttled} of {}, for {} in all.",
            cgroup.quota_cpus,
            cgroup.path,
            first_few(&members, ", "),
            plural(periods, "period"),
            show_duration(throttled_ns as f64)
        );
        let fix = format!(
            "Raise the container's CPU limit, or lift it: `echo max > /sys/fs/cgroup{}/cpu.max` \
             (-1 in cpu.cfs_quota_us on cgroup v1).",
            quoted(&cgroup.path)
        );
        let severity = if throttled.saturating_mul(2) >= periods {
            Severity::Critical
        } else {
            Severity::Warning
        };
        report
            .add_finding(severity, summary, fix)
            .about(&cgroup.path)
            .count("throttled_periods", throttled)
            .count("periods", periods)
            .count("throttled_ns", throttled_ns)
            .value("quota_cpus", cgroup.quota_cpus);
    }
    need_readable(delta.now, "CPU quotas")?;
    if delta.now.processes.is_empty() {
        need_readable(delta.now, "socket owners")?;
    }
    Ok(())
}

pub static WAITING: Rule = Rule {
    id: "worker-waiting",
    when: "A server's thread spends a quarter of the time on a run queue, 200 µs or more at a \
           time, and no quota explains it.",
    remedy: "Move the other work off its CPU, or raise its priority.",
    why: "Every request that comes meanwhile waits too. It is the usual cause of a long tail.",
    cost: "The other work gets less CPU.",
    applies_outside: false,
    check: waiting,
};

fn waiting(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let stopped: Vec<&Cgroup> = delta
        .now
        .cgroups
        .iter()
        .filter(|cgroup| throttling(delta, cgroup).is_some())
        .collect();
    for service in busy_services(delta, report)? {
        let workers = service
            .workers
            .iter()
            .filter(|worker| !stopped.iter().any(|cgroup| is_in(worker.process, cgroup)));
        let Some(worker) =
            workers.max_by_key(|worker| worker.waiting.map(|share| (share * 1e6) as u64))
        else {
            continue;
        };
        let (share, turns) = need(
            worker.waiting.zip(worker.turns),
            delta.now,
            "run-queue times",
        )?;
        let each_ns = share * delta.duration_ns.unwrap_or(0) as f64 / turns.max(1) as f64;
        if share >= 0.25 && each_ns >= 200e3 {
            let thread = worker.thread.id;
            let cpu = match worker.thread.last_cpu {
                Some(cpu) => format!("CPU {cpu}"),
                None => "its CPU".into(),
            };
            let summary = format!(
                "Thread {thread} of {} waited for {cpu} {} of the time, {} at a time.",
                process_name(worker.process),
                percent(share),
                show_duration(each_ns)
            );
            let port = service.port().unwrap_or(0);
            let fix = format!(
                "`shortwire explain --port {port}` names what holds the CPU. Move that away with \
                 taskset, or run `renice -n -10 -p {thread}`."
            );
            report
                .add_finding(Severity::Warning, summary, fix)
                .about(service.title())
                .value("waiting", share)
                .value("wait_ns", each_ns.round())
                .count("thread", thread);
        }
    }
    Ok(())
}

pub static UNPINNED: Rule = Rule {
    id: "unpinned-workers",
    when: "A server's threads that use a fifth of a CPU or more may run on any of several.",
    remedy: "Pin each worker to one CPU.",
    why: "A thread that moves leaves its cache behind. Pinning has been worth 2 µs of a round \
          trip and a fifth more throughput.",
    cost: "A pinned thread can't move away from a busy CPU.",
    applies_outside: false,
    check: unpinned,
};

/// Whether a worker is busy, and may run on several CPUs.
fn roams(worker: &Worker<'_>) -> bool {
    let allowed = worker.thread.allowed_cpus.as_ref();
    worker.busy >= 0.2 && allowed.is_some_and(|cpus| cpus.len() > 1)
}

fn unpinned(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let services = busy_services(delta, report)?;
    let workers = services.iter().flat_map(|service| &service.workers);
    let mut taken: Vec<usize> = workers.filter_map(|worker| worker.pinned_cpu()).collect();
    for service in &services {
        let roaming = service.workers.iter().filter(|worker| roams(worker));
        let threads: Vec<_> = roaming.map(|worker| worker.thread).collect();
        let Some(first) = threads.first() else {
            continue;
        };
        let Some(allowed) = &first.allowed_cpus else {
            continue;
        };
        let receiving = delta.receiving_cpus();
        let mut cpus: Vec<usize> = allowed.iter().filter(|cpu| !taken.contains(cpu)).collect();
        // Two busy threads on one CPU are worse than two that move.
        if cpus.len() < threads.len() {
            continue;
        }
        // The receiving CPUs come last for latency, and first for throughput.
        cpus.sort_by_key(|&cpu| receiving.contains(cpu) == (delta.goal == Goal::Latency));
        taken.extend(&cpus[..threads.len()]);
        let pairs: Vec<String> = threads
            .iter()
            .zip(&cpus)
            .map(|(thread, cpu)| format!("{}:{cpu}", thread.id))
            .collect();
        let fix = format!(
            "`for p in {}; do taskset -pc ${{p#*:}} ${{p%:*}}; done`, or the server's own \
                 affinity setting.",
            pairs.join(" ")
        );
        let summary = format!(
            "{} of {} may run on any of CPU {allowed}.",
            plural(threads.len(), "busy thread"),
            service.title()
        );
        report
            .add_finding(Severity::Info, summary, fix)
            .about(service.title())
            .count("threads", threads.len())
            .value("busy_cpus", service.busy());
    }
    Ok(())
}

pub static PLACEMENT: Rule = Rule {
    id: "worker-placement",
    when: "With `--goal throughput`, pinned workers are all away from the CPUs that take the busy \
           NIC's interrupts. With `--goal latency`, one shares such a CPU although others are \
           free.",
    remedy: "Pin the workers to the interrupts' CPUs for throughput, and to others on the same \
             node for latency.",
    why: "On the interrupt's CPU a packet stays in one cache, which is cheapest. But the worker \
          is interrupted there, which has added 2 µs to a round trip.",
    cost: "What helps one goal harms the other, and hosts differ: measure it.",
    applies_outside: false,
    check: placement,
};

fn placement(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let services = busy_services(delta, report)?;
    let irqs: CpuSet = busy_hardware(delta)?
        .filter_map(|nic| delta.receive_irqs(nic))
        .flat_map(|irqs| irqs.into_values())
        .collect();
    let node = |cpu: usize| delta.now.cpu(cpu).and_then(|cpu| cpu.node);
    let Some(home) = irqs.iter().next().map(node) else {
        return Ok(());
    };
    for service in services {
        let pinned: CpuSet = service
            .workers
            .iter()
            .filter_map(|worker| worker.pinned_cpu())
            .collect();
        let shared: CpuSet = pinned.iter().filter(|&cpu| irqs.contains(cpu)).collect();
        let free: CpuSet = delta
            .now
            .cpus
            .iter()
            .map(|cpu| cpu.id)
            .filter(|&cpu| !irqs.contains(cpu) && !pinned.contains(cpu) && node(cpu) == home)
            .collect();
        let (summary, better) = match delta.goal {
            Goal::Throughput if !pinned.is_empty() && shared.is_empty() => (
                format!("run on CPU {pinned}, away from the interrupts on CPU {irqs}"),
                irqs.clone(),
            ),
            Goal::Latency if !shared.is_empty() && !free.is_empty() => (
                format!("share CPU {shared} with the NIC's interrupts"),
                free,
            ),
            _ => continue,
        };
        let summary = format!("The workers of {} {summary}.", service.title());
        let fix = format!("Pin them to CPU {better}, with `taskset -pc CPU THREAD`.");
        report
            .add_finding(Severity::Info, summary, fix)
            .about(service.title())
            .count("workers_on_irq_cpus", shared.len())
            .count("pinned_workers", pinned.len());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Info, Warning};

    use super::super::fixture::Host;
    use super::*;

    fn make_wait(host: &mut Host) {
        let thread = &mut host.now.processes[0].threads[2];
        thread.wait_ns = Some(400_000_000);
        thread.turns = Some(200);
    }

    #[test]
    fn cgroup_throttled_explains_the_waiting() {
        let mut host = Host::healthy();
        host.both(|snapshot| {
            snapshot.cgroups = vec![Cgroup {
                path: "/pod".into(),
                quota_cpus: 0.5,
                periods: 90,
                throttled_periods: 70,
                throttled_ns: 5,
            }]
        })
        .assert_calm();
        host.now.cgroups[0].periods = 100;
        host.now.cgroups[0].throttled_periods = 73;
        make_wait(&mut host);
        assert_eq!(
            host.only("cgroup-throttled", Warning).evidence["throttled_periods"],
            3.into()
        );
    }

    #[test]
    fn worker_waiting() {
        let mut host = Host::healthy();
        make_wait(&mut host);
        assert_eq!(
            host.only("worker-waiting", Warning).summary,
            "Thread 12 of server (pid 7) waited for CPU 2 40% of the time, 2.00 ms at a time."
        );
    }

    #[test]
    fn unpinned_workers() {
        assert!(
            Host::healthy()
                .unpin()
                .finding("unpinned-workers", Info)
                .fix
                .contains("10:0 11:1 12:2 13:3;")
        );
    }

    #[test]
    fn worker_placement_follows_the_goal() {
        let mut host = Host::healthy();
        host.now.cpus.iter_mut().for_each(|cpu| cpu.node = Some(0));
        host.goal = Goal::Latency;
        assert!(host.only("worker-placement", Info).fix.contains("CPU 4-7"));
        host.now.processes[0]
            .threads
            .iter_mut()
            .zip(4..)
            .for_each(|(thread, cpu)| thread.allowed_cpus = Some(CpuSet::from_iter([cpu])));
        assert!(
            host.doctor()
                .checks_passed
                .contains(&"worker-placement".into())
        );
        host.goal = Goal::Throughput;
        assert!(
            host.finding("worker-placement", Info)
                .fix
                .contains("CPU 0-3")
        );
    }
}
