//! The threads that read the sockets: whether they get a CPU, and which.

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::doctor::Severity;
use shortwire_model::names::Goal;
use shortwire_model::snapshot::{Cgroup, Process};
use shortwire_model::units::show_duration;

use super::{Checked, Report, Rule, few, need, need_two, percent, quoted, some, warning_if};
use crate::case::{Case, Service, gain, process_name};

/// The services at work, where the traffic is enough for their placement to matter.
fn busy_services<'a>(case: &Case<'a>, report: &mut Report) -> Result<Vec<Service<'a>>, String> {
    need_two(case)?;
    need(case.now.sockets.as_ref(), case.now, "sockets")?;
    if case.now.processes.is_empty() && case.now.why_absent("socket owners").is_some() {
        report.skip(need::<()>(None, case.now, "socket owners").unwrap_err());
    }
    Ok(if case.is_busy(case.received()) {
        case.services()
    } else {
        Vec::new()
    })
}

fn is_in(process: &Process, cgroup: &Cgroup) -> bool {
    process
        .cgroup
        .as_ref()
        .is_some_and(|path| std::path::Path::new(path).starts_with(&cgroup.path))
}

/// Each cgroup that was throttled, with its throttled periods, all its periods, and the time.
fn throttled_cgroups<'a>(case: &Case<'a>) -> impl Iterator<Item = (&'a Cgroup, [u64; 3])> {
    case.now.cgroups.iter().filter_map(|now| {
        let before = case
            .before?
            .cgroups
            .iter()
            .find(|before| before.path == now.path)?;
        let gained = |part: fn(&Cgroup) -> u64| gain(Some(part(before)), Some(part(now)));
        let periods = gained(|cgroup| cgroup.throttled_periods).filter(|&periods| periods > 0)?;
        Some((
            now,
            [
                periods,
                gained(|cgroup| cgroup.periods)?,
                gained(|cgroup| cgroup.throttled_ns)?,
            ],
        ))
    })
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

fn throttled(case: &Case<'_>, report: &mut Report) -> Checked {
    need_two(case)?;
    need(case.now.sockets.as_ref(), case.now, "sockets")?;
    for (cgroup, [throttled, periods, ns]) in throttled_cgroups(case) {
        let members: Vec<String> = case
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
            few(&members, ", "),
            some(periods, "period"),
            show_duration(ns as f64)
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
            .find(severity, summary, fix)
            .about(&cgroup.path)
            .count("throttled_periods", throttled)
            .count("periods", periods)
            .count("throttled_ns", ns)
            .value("quota_cpus", cgroup.quota_cpus);
    }
    let is_unseen = |what: &&str| {
        case.now.why_absent(what).is_some()
            && (*what == "CPU quotas" || case.now.processes.is_empty())
    };
    ["CPU quotas", "socket owners"]
        .into_iter()
        .find(is_unseen)
        .map_or(Ok(()), |what| need(None, case.now, what))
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

fn waiting(case: &Case<'_>, report: &mut Report) -> Checked {
    let stopped: Vec<&Cgroup> = throttled_cgroups(case).map(|(cgroup, _)| cgroup).collect();
    for service in busy_services(case, report)? {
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
            case.now,
            "run-queue times",
        )?;
        let each_ns = share * case.duration_ns.unwrap_or(0) as f64 / turns.max(1) as f64;
        if share >= 0.25 && each_ns >= 200e3 {
            let (thread, cpu) = (
                worker.thread.id,
                worker
                    .thread
                    .last_cpu
                    .map_or("its CPU".into(), |cpu| format!("CPU {cpu}")),
            );
            let summary = format!(
                "Thread {thread} of {} waited for {cpu} {} of the time, {} at a time.",
                process_name(worker.process),
                percent(share),
                show_duration(each_ns)
            );
            let port = service.sockets[0]
                .address
                .map_or(0, |address| address.port());
            let fix = format!(
                "`shortwire explain --port {port}` names what holds the CPU. Move that away with \
                 taskset, or run `renice -n -10 -p {thread}`."
            );
            report
                .find(Severity::Warning, summary, fix)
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

fn unpinned(case: &Case<'_>, report: &mut Report) -> Checked {
    let services = busy_services(case, report)?;
    let workers = services.iter().flat_map(|service| &service.workers);
    let mut taken: Vec<usize> = workers.filter_map(|worker| worker.pinned_cpu()).collect();
    for service in &services {
        let roams = |worker: &&crate::case::Worker<'_>| {
            worker.busy >= 0.2
                && worker
                    .thread
                    .allowed_cpus
                    .as_ref()
                    .is_some_and(|cpus| cpus.len() > 1)
        };
        let threads: Vec<_> = service
            .workers
            .iter()
            .filter(roams)
            .map(|worker| worker.thread)
            .collect();
        if let Some(allowed) = threads
            .first()
            .and_then(|thread| thread.allowed_cpus.as_ref())
        {
            let receiving = case.receiving_cpus();
            let mut cpus: Vec<usize> = allowed.iter().filter(|cpu| !taken.contains(cpu)).collect();
            // Two busy threads on one CPU are worse than two that move.
            if cpus.len() < threads.len() {
                continue;
            }
            cpus.sort_by_key(|&cpu| receiving.contains(cpu) == (case.goal == Goal::Latency));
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
                some(threads.len(), "busy thread"),
                service.title()
            );
            report
                .find(warning_if(false), summary, fix)
                .about(service.title())
                .count("threads", threads.len())
                .value("busy_cpus", service.busy());
        }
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

fn placement(case: &Case<'_>, report: &mut Report) -> Checked {
    let services = busy_services(case, report)?;
    let irqs: CpuSet = super::busy_hardware(case)?
        .filter_map(|nic| case.receive_irqs(nic))
        .flat_map(|irqs| irqs.into_values())
        .collect();
    let node = |cpu: usize| case.now.cpu(cpu).and_then(|cpu| cpu.node);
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
        let free: CpuSet = case
            .now
            .cpus
            .iter()
            .map(|cpu| cpu.id)
            .filter(|&cpu| !irqs.contains(cpu) && !pinned.contains(cpu) && node(cpu) == home)
            .collect();
        let (summary, better) = match case.goal {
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
        let draft = report.find(
            warning_if(false),
            format!("The workers of {} {summary}.", service.title()),
            format!("Pin them to CPU {better}, with `taskset -pc CPU THREAD`."),
        );
        draft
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
        (thread.wait_ns, thread.turns) = (Some(400_000_000), Some(200));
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
        (
            host.now.cgroups[0].periods,
            host.now.cgroups[0].throttled_periods,
        ) = (100, 73);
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
