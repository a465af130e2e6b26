//! The NIC's own limits and settings.

use shortwire_model::doctor::Severity;
use shortwire_model::names::Goal;
use shortwire_model::snapshot::{Nic, Pcie};
use shortwire_model::units::show_count;

use super::{
    Checked, Report, Rule, busy_hardware, hardware, interfaces, missing_of, need, need_of,
    need_two, plural, quoted, reaches, warning_if,
};
use crate::delta::{HostDelta, total};
use crate::drivers;
use crate::drivers::counters::{self, Pauses};

pub static PAUSE: Rule = Rule {
    id: "pause-frames",
    when: "A NIC sends or obeys pause frames. With `--goal latency`, having them on is `info`.",
    remedy: "`ethtool -A IF autoneg off rx off tx off`.",
    why: "A pause stops the whole link, so one full queue delays every flow.",
    cost: "A burst is dropped instead of held back, and changing it may reset the link. RDMA \
           needs pause frames.",
    applies_outside: true,
    check: pause,
};

fn pause_fix(nic: &Nic, pauses: Pauses) -> String {
    let name = quoted(&nic.name);
    if pauses.by_priority > pauses.whole_link {
        return format!(
            "`dcb pfc show dev {name}` shows the priorities that pause. Keep the service out of \
             those."
        );
    }
    let is_negotiated = nic
        .pause
        .as_ref()
        .is_none_or(|pause| pause.get("autoneg") != Some(&0));
    let autoneg = if is_negotiated && !drivers::of(nic).has_fixed_pause_autoneg {
        " autoneg off"
    } else {
        ""
    };
    let advice = if pauses.whole_link > 0 {
        " Bursts are then dropped, so give the rings room first."
    } else {
        ""
    };
    format!("`ethtool -A {name}{autoneg} rx off tx off`.{advice}")
}

fn pause(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    report.for_each_nic(hardware(delta)?, |nic, report| {
        let pauses = counters::pauses(delta.driver_counters(nic, |_| true).into_iter().flatten());
        let frames = total([pauses.whole_link, pauses.by_priority]);
        let is_set = |way: &str| nic.pause.as_ref().and_then(|pause| pause.get(way)) == Some(&1);
        let is_on = frames > 0 || is_set("rx") || is_set("tx");
        if frames > 0 || (is_on && delta.goal == Goal::Latency) {
            let summary = if frames > 0 {
                format!("{} counted {}.", nic.name, plural(frames, "pause frame"))
            } else {
                format!("{} has pause frames on.", nic.name)
            };
            let fix = pause_fix(nic, pauses);
            report
                .add_finding(warning_if(frames > 0), summary, fix)
                .about(&nic.name)
                .count("frames", frames);
        } else if is_on {
            need_two(delta)?;
            need_of(nic.driver_counters.as_ref(), delta, "counters", nic)?;
        } else if nic.pause.is_none() {
            return Err(missing_of(delta, "pause settings", nic));
        }
        Ok(())
    })
}

pub static PCIE: Rule = Rule {
    id: "pcie-narrow",
    when: "A NIC's PCIe link has fewer lanes or a lower speed than the card can use. It is a \
           warning if it carries less than the port, and the NIC misses packets.",
    remedy: "Move the card to a wider or faster slot.",
    why: "Small packets need several PCIe transfers each, so the bus fills long before its rated \
          bandwidth.",
    cost: "Downtime.",
    applies_outside: true,
    check: pcie,
};

fn link_bits_per_s(link: &Pcie) -> f64 {
    // The encoding is 8b/10b up to 5 GT/s, and 128b/130b above.
    let efficiency = if link.transfers_per_s <= 5e9 {
        0.8
    } else {
        128.0 / 130.0
    };
    link.lanes as f64 * link.transfers_per_s * efficiency
}

fn misses_packets(delta: &HostDelta<'_>, nic: &Nic) -> bool {
    let rose = |counter: &str| delta.nic_counter(nic, counter).unwrap_or(0) > 0;
    let losses = delta.driver_losses(nic);
    let at_port = losses
        .iter()
        .any(|loss| loss.stage == counters::Stage::Port);
    rose("rx_missed_errors") || rose("rx_fifo_errors") || at_port
}

fn pcie(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    report.for_each_nic(hardware(delta)?, |nic, report| {
        let link = need_of(nic.pcie.as_ref(), delta, "PCIe link", nic)?;
        let is_degraded =
            link.lanes < link.max_lanes || link.transfers_per_s < link.max_transfers_per_s;
        if !is_degraded {
            return Ok(());
        }
        let bits_per_s = link_bits_per_s(link);
        let is_limit = nic
            .speed_bits_per_s
            .is_some_and(|speed| bits_per_s < speed as f64);
        let is_harmful = is_limit && misses_packets(delta, nic);
        let summary = format!(
            "{} has x{} at {} GT/s, about {:.0} Gbit/s, where the card can do x{} at {} GT/s.",
            nic.name,
            link.lanes,
            link.transfers_per_s / 1e9,
            bits_per_s / 1e9,
            link.max_lanes,
            link.max_transfers_per_s / 1e9
        );
        let fix = format!(
            "Move it to a slot with {} lanes at {} GT/s, or check the slot's settings in the \
                 firmware.",
            link.max_lanes,
            link.max_transfers_per_s / 1e9
        );
        report
            .add_finding(warning_if(is_harmful), summary, fix)
            .about(&nic.name)
            .count("lanes", link.lanes)
            .count("max_lanes", link.max_lanes)
            .value("link_bits_per_s", bits_per_s);
        Ok(())
    })
}

pub static COALESCING: Rule = Rule {
    id: "interrupt-coalescing",
    when: "With `--goal latency`, a NIC holds interrupts back. With `--goal throughput`, it \
           doesn't, and a queue takes over 100,000 a second.",
    remedy: "`ethtool -C IF adaptive-rx off rx-usecs 0` for latency, and `rx-usecs 50` for \
             throughput.",
    why: "A packet waits for the NIC's timer, which can be longer than all the rest of its round \
          trip. With no timer, each packet pays for an interrupt.",
    cost: "Lower latency costs throughput, and makes a flood more harmful.",
    applies_outside: true,
    check: coalescing,
};

fn coalescing(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    report.for_each_nic(hardware(delta)?, |nic, report| {
        let settings = need_of(nic.coalescing.as_ref(), delta, "coalescing", nic)?;
        let usecs = settings.get("rx_usecs").copied().unwrap_or(0);
        let is_adaptive = settings.get("adaptive_rx") == Some(&1);
        let most_interrupts = nic
            .queues
            .iter()
            .filter_map(|queue| delta.interrupts(queue.rx_irq?))
            .max();
        let per_s = most_interrupts.and_then(|count| delta.per_s(count));
        let name = quoted(&nic.name);
        let (summary, fix) = match (delta.goal, per_s) {
            (Goal::Latency, _) if is_adaptive || usecs > 0 => {
                let usecs_mean_adaptive = drivers::of(nic).adaptive_usecs.contains(&usecs);
                let summary = if is_adaptive || usecs_mean_adaptive {
                    "holds interrupts back for as long as its driver sees fit".into()
                } else {
                    format!("holds each interrupt back for up to {usecs} µs")
                };
                let adaptive = if is_adaptive { " adaptive-rx off" } else { "" };
                (
                    summary,
                    format!("`ethtool -C {name}{adaptive} rx-usecs 0`."),
                )
            }
            (Goal::Throughput, Some(per_s)) if !is_adaptive && usecs == 0 && per_s > 100e3 => {
                let rate = show_count(per_s as u64);
                let summary = format!("takes {rate} interrupts a second on one queue");
                (summary, format!("`ethtool -C {name} rx-usecs 50`."))
            }
            _ => return Ok(()),
        };
        report
            .add_finding(Severity::Info, format!("{} {summary}.", nic.name), fix)
            .about(&nic.name)
            .count("rx_usecs", usecs)
            .value("interrupts_per_s", per_s);
        Ok(())
    })
}

pub static GRO: Rule = Rule {
    id: "gro-on-small-packets",
    when: "GRO or LRO is on, and a busy NIC receives mostly small UDP packets. It is a warning \
           with 10% of the profile in GRO.",
    remedy: "`ethtool -K IF gro off lro off`, if a measurement agrees.",
    why: "Requests from many clients can't be joined, so the attempt is wasted: about 3% of the \
          throughput.",
    cost: "Bulk TCP, virtual machines and servers that use UDP_GRO get much slower.",
    applies_outside: true,
    check: gro,
};

fn gro(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_two(delta)?;
    let udp = need(
        delta.counter("UdpInDatagrams"),
        delta.now,
        "protocol counters",
    )?;
    let nics = busy_hardware(delta)?;
    if udp / 4 <= delta.counter("TcpInSegs").unwrap_or(0) {
        return Ok(());
    }
    report.for_each_nic(nics, |nic, report| gro_on(delta, nic, report))
}

fn gro_on(delta: &HostDelta<'_>, nic: &Nic, report: &mut Report) -> Checked {
    need_of(nic.offloads.as_ref(), delta, "offloads", nic)?;
    let on: Vec<&str> = [("gro", "rx-gro"), ("lro", "rx-lro")]
        .into_iter()
        .filter(|(_, name)| nic.offload(name) == Some(true))
        .map(|(short, _)| short)
        .collect();
    let count = |name| need_of(delta.nic_counter(nic, name), delta, "packet counts", nic);
    let (bytes, packets) = (count("rx_bytes")?, count("rx_packets")?);
    let Some(size) = bytes.checked_div(packets) else {
        return Ok(());
    };
    if size >= 300 || on.is_empty() {
        return Ok(());
    }

    let names: Vec<String> = on.iter().map(|name| name.to_uppercase()).collect();
    let summary = format!(
        "{} has {} on, for UDP packets of {size} bytes on average.",
        nic.name,
        names.join(" and ")
    );
    let fix = format!(
        "`ethtool -K {} {} off`.",
        quoted(&nic.name),
        on.join(" off ")
    );
    let share = delta.profiled("gro");
    report
        .add_finding(warning_if(reaches(share, 0.1)), summary, fix)
        .about(&nic.name)
        .count("packet_bytes", size)
        .value("gro_share", share);
    Ok(())
}

pub static STANDING_QUEUE: Rule = Rule {
    id: "standing-queue",
    when: "An interface's queueing discipline holds 10 full frames or more in both samples, and \
           serves them in order of arrival or by priority.",
    remedy: "Give the small packets a priority (`SO_PRIORITY` 6), or use fq_codel, which gives \
             each flow its own queue.",
    why: "A small reply waits for all the bulk traffic ahead of it, so the delay grows even if no \
          packet is lost.",
    cost: "Traffic with a priority can starve the rest.",
    applies_outside: true,
    check: standing_queue,
};

fn standing_queue(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    const LEAST_BYTES: u64 = 15_000;
    // These keep flows apart, or hold packets back on purpose.
    const HARMLESS: [&str; 6] = ["fq", "fq_codel", "fq_pie", "cake", "sfq", "netem"];
    let backlog = |nic: &Nic| {
        let qdiscs = nic.qdiscs.as_ref()?;
        let is_harmless = qdiscs
            .iter()
            .any(|qdisc| HARMLESS.contains(&qdisc.kind.as_str()));
        if is_harmless {
            return Some(0);
        }
        let root = qdiscs.iter().find(|qdisc| qdisc.is_root);
        Some(root.map_or(0, |root| root.backlog_bytes))
    };
    need_two(delta)?;
    for nic in interfaces(delta)? {
        let Some(earlier) = delta.earlier(nic) else {
            continue;
        };
        let (before, now) = need(backlog(earlier).zip(backlog(nic)), delta.now, "qdiscs")?;
        if before.min(now) >= LEAST_BYTES {
            let summary = format!(
                "Packets that leave by {} wait behind a standing queue of {}.",
                nic.name,
                plural(now, "byte")
            );
            let has_bands = nic
                .qdiscs
                .iter()
                .flatten()
                .any(|qdisc| matches!(&*qdisc.kind, "pfifo_fast" | "prio"));
            let advice = if has_bands {
                "Give the small packets SO_PRIORITY 6 (for shortwire, `--priority 6`), or queue \
                 each flow apart with fq_codel."
            } else {
                "Queue each flow apart with fq_codel."
            };
            let fix = format!(
                "{advice} Under a shaper, add fq_codel as its child, or the shaping goes. `tc -s \
                 qdisc show dev {}` shows the queue.",
                quoted(&nic.name)
            );
            report
                .add_finding(Severity::Warning, summary, fix)
                .about(&nic.name)
                .count("backlog_bytes", now);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Info, Warning};

    use super::super::fixture::Host;
    use super::*;

    #[test]
    fn pause_frames() {
        let mut host = Host::healthy();
        host.raise_driver("rx_flow_control_xoff", 3);
        assert_eq!(
            host.only("pause-frames", Warning).evidence["frames"],
            3.into()
        );
    }

    #[test]
    fn pcie_narrow() {
        let mut host = Host::healthy();
        host.now.nics[0].pcie.as_mut().unwrap().lanes = 1;
        host.only("pcie-narrow", Info);
        host.raise_nic("rx_missed_errors", 5)
            .finding("pcie-narrow", Warning);
    }

    #[test]
    fn interrupt_coalescing() {
        let mut host = Host::healthy();
        host.now.nics[0]
            .coalescing
            .as_mut()
            .unwrap()
            .insert("rx_usecs".into(), 125);
        host.assert_calm();
        host.goal = Goal::Latency;
        assert!(
            host.finding("interrupt-coalescing", Info)
                .summary
                .contains("125 µs")
        );
    }

    #[test]
    fn gro_on_small_packets() {
        let mut host = Host::healthy();
        host.now.nics[0]
            .offloads
            .as_mut()
            .unwrap()
            .get_mut("rx-gro")
            .unwrap()
            .is_on = true;
        assert_eq!(
            host.only("gro-on-small-packets", Info).fix,
            "`ethtool -K eth0 gro off`."
        );
        host.raise_nic("rx_bytes", 1 << 30).assert_calm();
    }
}
