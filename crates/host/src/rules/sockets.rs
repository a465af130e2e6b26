//! How the CPUs that receive meet the sockets that read.

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::doctor::Severity;

use super::{
    Checked, Report, Rule, SATURATED, need, need_readable, need_two, percent, plural, reaches,
    warning_if,
};
use crate::delta::{HostDelta, total};
use crate::services::Service;

/// With fewer, a socket's lock is hardly contended.
const MANY_CPUS: usize = 4;

/// A UDP service, and the many CPUs that receive packets for it.
struct FanIn<'a> {
    service: Service<'a>,
    cpus: CpuSet,
    /// Means over those CPUs.
    softirq: f64,
    busy: f64,
    drops: u64,
}

/// The busiest UDP service, if many CPUs receive. The kernel doesn't count packets by socket, so
/// that service is assumed to get them.
fn fan_in<'a>(delta: &HostDelta<'a>) -> Result<Option<FanIn<'a>>, String> {
    need_two(delta)?;
    need(delta.now.sockets.as_ref(), delta.now, "sockets")?;
    let any_packets = delta.loads.values().find_map(|load| load.packets);
    need(any_packets, delta.now, "softnet")?;
    let read = need(
        delta.counter("UdpInDatagrams"),
        delta.now,
        "protocol counters",
    )?;
    let udp = read.saturating_add(delta.counter("UdpInErrors").unwrap_or(0));
    let tcp = delta.counter("TcpInSegs").unwrap_or(0);
    let cpus = delta.receiving_cpus();
    if cpus.len() < MANY_CPUS || !delta.is_busy(Some(udp)) || udp < tcp {
        return Ok(None);
    }
    let Some(service) = delta.services().into_iter().find(Service::is_udp) else {
        need_readable(delta.now, "socket owners")?;
        return Ok(None);
    };
    let mean =
        |share: &dyn Fn(usize) -> f64| cpus.iter().map(share).sum::<f64>() / cpus.len() as f64;
    let softirq = mean(&|cpu| delta.softirq(cpu));
    let busy = mean(&|cpu| delta.loads[&cpu].busy.unwrap_or(0.0));
    let sockets = service.sockets.iter();
    let drops = total(sockets.filter_map(|socket| delta.socket_drops(socket)));
    Ok(Some(FanIn {
        service,
        cpus,
        softirq,
        busy,
        drops,
    }))
}

pub static SHARED: Rule = Rule {
    id: "shared-socket",
    when: "Four or more CPUs receive UDP, and the busiest UDP server has one socket. It is a \
           warning with drops, half the time in softirqs or 5% of the profile in the socket lock, \
           and critical once those CPUs are saturated.",
    remedy: "Give each worker a socket of its own, with SO_REUSEPORT.",
    why: "Every CPU takes that socket's lock for each packet. On 20 cores this has cut throughput \
          150-fold.",
    cost: "A flow sticks to one worker, so a slow worker holds up its own clients.",
    applies_outside: false,
    check: shared,
};

fn shared(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let Some(FanIn {
        service,
        cpus,
        softirq,
        drops,
        ..
    }) = fan_in(delta)?
    else {
        return Ok(());
    };
    if service.sockets.len() != 1 {
        return Ok(());
    }
    let lock = delta.profiled("socket_lock");
    let severity = if softirq >= SATURATED {
        Severity::Critical
    } else {
        warning_if(softirq >= 0.5 || drops > 0 || reaches(lock, 0.05))
    };
    let summary = format!(
        "{} receive packets, at {} in softirqs, and the busiest UDP server has only one \
             socket: {}.",
        plural(cpus.len(), "CPU"),
        percent(softirq),
        service.title()
    );
    let fix = format!(
        "Run {} workers with SO_REUSEPORT: `server-count` and `reuseport: yes` in NSD, \
             `num-threads` and `so-reuseport: yes` in Unbound, `--steer hash` in `shortwire \
             serve`.",
        cpus.len()
    );
    report
        .add_finding(severity, summary, fix)
        .about(service.title())
        .count("cpus", cpus.len())
        .count("drops", drops)
        .value("softirq", softirq)
        .value("socket_lock_share", lock);
    Ok(())
}

pub static UNSTEERED: Rule = Rule {
    id: "reuseport-unsteered",
    when: "Four or more CPUs receive for a SO_REUSEPORT group that shows no sign of steering by \
           CPU. The kernel can't be asked, so the sign is workers pinned one to each of those \
           CPUs, and less than 5% of any profile in the socket lock. It is a warning once the \
           CPUs are 80% busy.",
    remedy: "Choose the socket by CPU with SO_ATTACH_REUSEPORT_CBPF, then pin each worker to its \
             socket's CPU.",
    why: "By the hash, any CPU picks any socket, so locks and packets still move between cores. \
          Steering by CPU has been worth 1.7 times the throughput.",
    cost: "The workers are only as evenly loaded as the CPUs that receive.",
    applies_outside: false,
    check: unsteered,
};

fn unsteered(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let Some(FanIn {
        service,
        cpus,
        softirq,
        busy,
        ..
    }) = fan_in(delta)?
    else {
        return Ok(());
    };
    if service.sockets.len() < 2 {
        return Ok(());
    }
    let pinned: CpuSet = service
        .workers
        .iter()
        .filter_map(|worker| worker.pinned_cpu())
        .filter(|&cpu| cpus.contains(cpu))
        .collect();
    let lock = delta.profiled("socket_lock");
    let is_contended = reaches(lock, 0.05);
    let is_pinned = pinned.len() >= service.workers.len().min(cpus.len());
    if is_pinned && !is_contended {
        return Ok(());
    }
    let summary = format!(
        "{} feed the {} of {} with no sign of steering, and are {} busy.",
        plural(cpus.len(), "CPU"),
        plural(service.sockets.len(), "socket"),
        service.title(),
        percent(busy)
    );
    let fix = format!(
        "`shortwire steer --port {} --pin`, or have the server pick its socket by CPU \
                 itself, with SO_ATTACH_REUSEPORT_CBPF.",
        service.port().unwrap_or(0)
    );
    report
        .add_finding(warning_if(busy >= 0.8 || is_contended), summary, fix)
        .about(service.title())
        .count("cpus", cpus.len())
        .count("sockets", service.sockets.len())
        .value("busy", busy)
        .value("softirq", softirq)
        .value("socket_lock_share", lock);
    Ok(())
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Info, Warning};

    use super::super::fixture::Host;

    #[test]
    fn shared_socket() {
        let mut host = Host::healthy();
        assert_eq!(
            host.sockets(1).only("shared-socket", Info).evidence["cpus"],
            4.into()
        );
        host.profile("socket_lock", 0.3)
            .only("shared-socket", Warning);
    }

    #[test]
    fn reuseport_unsteered() {
        Host::healthy().unpin().finding("reuseport-unsteered", Info);
        Host::healthy()
            .profile("socket_lock", 0.2)
            .only("reuseport-unsteered", Warning);
    }
}
