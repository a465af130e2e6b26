//! Packets lost in a NIC or its driver.

use shortwire_model::doctor::Place;
use shortwire_model::drops::Cause;
use shortwire_model::snapshot::Nic;
use shortwire_model::units::show_count;

use super::Loss;
use super::others::report_by_reason;
use crate::accounting::remainder;
use crate::delta::{HostDelta, total};
use crate::drivers;
use crate::drivers::counters::{Counted, Stage, has_ring_counter};
use crate::rules::{
    Checked, Report, Rule, SATURATED, interfaces, need_of, need_two, plural, quoted,
};

pub static NIC: Rule = Rule {
    id: "nic-drop",
    when: "A [driver's own counter](drivers.md#counters) of lost packets rises, or an interface's \
           counter of missed or damaged ones, or the kernel gives a device as its reason for a \
           drop. The general `dropped` counters count only from 100 packets and 1%, since they \
           include unknown protocols.",
    remedy: "For a full ring: a larger ring against bursts, and more queues or CPUs against a \
             steady load. For damaged frames, check the cable and the optics.",
    why: "These packets never reached the kernel's stack or the wire, so no socket and no log \
          knows of them.",
    cost: "A larger ring holds a longer queue, and changing it or the queues resets the link.",
    applies_outside: true,
    check: nic,
};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Missed(Stage),
    Damaged,
    WrongLength,
    /// The kernel's general counters, which don't say why.
    Unreceived,
    Unsent,
}

/// Packets that one counter has lost.
struct Part {
    kind: Kind,
    counter: String,
    count: u64,
}

impl Part {
    fn new(kind: Kind, counter: &str, count: u64) -> Self {
        Self {
            kind,
            counter: counter.into(),
            count,
        }
    }

    fn describe(&self) -> String {
        let what = match self.kind {
            Kind::Missed(Stage::Ring) => "found no free buffer in a receive ring",
            Kind::Missed(Stage::Port) => "found the port's own buffer full",
            Kind::Missed(Stage::Memory) => "found the driver without memory",
            Kind::Missed(Stage::Unknown) => "are in a counter of the driver's that speaks of drops",
            Kind::Damaged => "were damaged",
            Kind::WrongLength => "were too long or too short",
            Kind::Unreceived => "were dropped on arrival",
            Kind::Unsent => "were dropped on their way out",
        };
        format!("{} {what} ({})", show_count(self.count), self.counter)
    }
}

/// What the interface lost, largest first, with each packet in one part.
fn parts(delta: &HostDelta<'_>, nic: &Nic) -> Vec<Part> {
    let gained = |name: &str| delta.nic_counter(nic, name).unwrap_or(0);
    let part = |kind, counter: &str| Part::new(kind, counter, gained(counter));
    let own = |loss: Counted| Part::new(Kind::Missed(loss.stage), &loss.name, loss.count);
    let mut parts: Vec<Part> = delta.driver_losses(nic).into_iter().map(own).collect();

    // The kernel's counters repeat the driver's, often a second or two later.
    let names = ["rx_over_errors", "rx_fifo_errors", "rx_missed_errors"];
    let general = names.map(|name| part(Kind::Missed(Stage::Ring), name));
    if parts.is_empty() {
        parts.extend(general.into_iter().max_by_key(|part| part.count));
    }
    let missed = total(parts.iter().map(|part| part.count));
    parts.push(part(Kind::Damaged, "rx_crc_errors"));
    parts.push(part(Kind::Damaged, "rx_frame_errors"));
    parts.push(part(Kind::WrongLength, "rx_length_errors"));
    parts.extend(general_parts(delta, nic, missed));

    parts.retain(|part| part.count > 0);
    parts.sort_by_key(|part| std::cmp::Reverse(part.count));
    parts
}

/// What `rx_dropped` and `tx_dropped` have beyond the drops that are counted elsewhere.
///
/// They repeat a full backlog, at both ends of a veth, and frames that no protocol takes.
/// /proc/net/dev, and some drivers, count the `missed` packets there too.
fn general_parts(delta: &HostDelta<'_>, nic: &Nic, missed: u64) -> Vec<Part> {
    let gained = |name: &str| delta.nic_counter(nic, name).unwrap_or(0);
    let backlog = total(delta.loads.values().filter_map(|load| load.dropped));
    let unhandled = [Cause::Routine, Cause::Other]
        .map(|cause| delta.traced_where(cause, |drop| drop.reason == "UNHANDLED_PROTO"));
    let xdp_counters = delta.driver_counters(nic, |name| name.contains("xdp_drop"));
    let by_xdp = total(xdp_counters.into_iter().flatten().map(|(_, count)| count));
    let counted_elsewhere = total([backlog, missed, total(unhandled), by_xdp]);
    let if_many = |dropped: u64, of: &str| {
        if dropped >= 100.max(gained(of) / 100) {
            dropped
        } else {
            0
        }
    };
    let received = if_many(
        remainder(gained("rx_dropped"), counted_elsewhere),
        "rx_packets",
    );
    let sent = if_many(remainder(gained("tx_dropped"), backlog), "tx_packets");

    let mut parts = Vec::new();
    let includes_ring = drivers::of(nic).counts_ring_as_dropped;
    if includes_ring && !has_ring_counter(nic) {
        parts.push(Part::new(Kind::Missed(Stage::Ring), "rx_dropped", received));
    } else if !includes_ring || missed == 0 {
        parts.push(Part::new(Kind::Unreceived, "rx_dropped", received));
    }
    parts.push(Part::new(Kind::Unsent, "tx_dropped", sent));
    parts
}

fn larger_ring(nic: &Nic) -> Option<String> {
    let rings = nic.rings.as_ref()?;
    let (now, most) = (*rings.get("rx")?, *rings.get("max_rx")?);
    if now >= most {
        return None;
    }
    let size = now.saturating_mul(4).min(most);
    Some(format!("`ethtool -G {} rx {size}`", quoted(&nic.name)))
}

fn more_queues(delta: &HostDelta<'_>, nic: &Nic) -> Option<String> {
    let channels = nic.channels.as_ref()?;
    let has_combined = channels.get("combined").is_some_and(|&count| count > 0);
    let kind = if has_combined { "combined" } else { "rx" };
    let wanted = (delta.now.cpus.len() as u64).min(*channels.get(&format!("max_{kind}"))?);
    (wanted > *channels.get(kind)?)
        .then(|| format!("`ethtool -L {} {kind} {wanted}`", quoted(&nic.name)))
}

fn ring_fix(delta: &HostDelta<'_>, nic: &Nic) -> String {
    let cpus = delta.receive_irqs(nic).unwrap_or_default().into_values();
    let saturated = cpus
        .into_iter()
        .find(|&cpu| delta.softirq(cpu) >= SATURATED);
    let faster = "Whatever empties the rings must be faster: spread the IRQs and add RPS with \
                  `shortwire tune plan`, or see with `shortwire profile` what each packet costs.";
    match (saturated, larger_ring(nic), more_queues(delta, nic)) {
        (Some(cpu), _, Some(queues)) => {
            format!(
                "{queues} spreads the work. CPU {cpu} is full, so a larger ring would only fill \
                 later."
            )
        }
        (Some(cpu), _, None) => {
            format!("CPU {cpu} is full, so a larger ring would only fill later. {faster}")
        }
        (None, Some(ring), _) => {
            format!("{ring} makes room for bursts. If the loss goes on, use more queues.")
        }
        (None, None, Some(queues)) => format!("{queues} adds rings, and CPUs to empty them."),
        (None, None, None) if nic.rings.is_none() => format!(
            "Use a larger ring against bursts, and more queues against a steady load. `ethtool -g \
             {0}` and `ethtool -l {0}` show the limits.",
            quoted(&nic.name)
        ),
        (None, None, None) => format!("The ring is as large as it can be. {faster}"),
    }
}

fn may_hide_full_ring(nic: &Nic) -> bool {
    let is_on = |way: &str| {
        nic.pause
            .as_ref()
            .is_none_or(|pause| pause.get(way) != Some(&0))
    };
    drivers::of(nic).ring_backs_up_into_port
        && (is_on("rx") || is_on("tx") || nic.queues.len() == 1)
}

fn fix(delta: &HostDelta<'_>, nic: &Nic, part: &Part) -> String {
    let name = quoted(&nic.name);
    match part.kind {
        Kind::Missed(Stage::Ring) => ring_fix(delta, nic),
        Kind::Missed(Stage::Port) if may_hide_full_ring(nic) => format!(
            "With pause frames on, or with one queue, this is how the driver counts a full ring. \
             {}",
            ring_fix(delta, nic)
        ),
        Kind::Missed(Stage::Port) => "The card could not pass packets on as fast as they came. \
                                      Use more queues, and check its PCIe link, its NUMA node, \
                                      the IOMMU and deep C-states."
            .into(),
        Kind::Missed(Stage::Memory) => "Free some memory, or raise `vm.min_free_kbytes`.".into(),
        Kind::Missed(Stage::Unknown) => format!(
            "Look up what {} counts in the driver's manual. If it is for want of buffers, use a \
             larger ring or more queues.",
            part.counter
        ),
        Kind::Damaged => "Check the cable, the optics and the switch's port.".into(),
        Kind::WrongLength => "Check that both ends of the link have the same MTU.".into(),
        Kind::Unreceived | Kind::Unsent if nic.kind.is_some() => {
            "Check that both ends of the link are up, and have the same MTU and VLANs.".into()
        }
        Kind::Unreceived => format!(
            "That counter has frames for protocols and VLANs that this host doesn't use, and with \
             some drivers a full ring. Compare two runs of `ethtool -S {name}`."
        ),
        Kind::Unsent => format!(
            "Check that the link stays up, and `dmesg` for the driver's errors. `ethtool -S \
             {name}` has its own reasons."
        ),
    }
}

fn report_parts(delta: &HostDelta<'_>, report: &mut Report, nic: &Nic, parts: &[Part]) {
    let sum = |wanted: fn(Kind) -> bool| {
        let parts = parts.iter().filter(|part| wanted(part.kind));
        total(parts.map(|part| part.count))
    };
    let lost = sum(|_| true);
    report.add_lost(Place::Nic, lost);
    let Some(largest) = parts.first() else { return };
    let severity = match largest.kind {
        Kind::Missed(Stage::Unknown) => Loss::incoming(delta, lost).severity_beyond_strays(),
        Kind::Unsent => Loss::outgoing(delta, lost).severity(),
        _ => Loss::incoming(delta, lost).severity(),
    };
    let descriptions: Vec<String> = parts.iter().map(Part::describe).collect();
    let summary = format!(
        "{} lost {}: {}.",
        nic.name,
        plural(lost, "packet"),
        descriptions.join(", and ")
    );
    let mut draft = report
        .add_finding(severity, summary, fix(delta, nic, largest))
        .about(&nic.name)
        .packets(lost)
        .count("missed", sum(|kind| matches!(kind, Kind::Missed(_))))
        .count(
            "damaged",
            sum(|kind| matches!(kind, Kind::Damaged | Kind::WrongLength)),
        );
    for part in parts {
        draft = draft.count(&part.counter, part.count);
    }
}

fn nic(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_two(delta)?;
    let mut in_general_counters = Vec::new();
    // Hyper-V's NIC has a faster one under it, and still loses packets of its own.
    let is_lowest = |nic: &Nic| nic.lower.is_empty();
    let examined = interfaces(delta)?
        .filter(|nic| (is_lowest(nic) || nic.kind.is_none()) && delta.earlier(nic).is_some());
    report.for_each_nic(examined, |nic, report| {
        let has_driver_counters = delta.driver_counters(nic, |_| false).is_some();
        if !has_driver_counters {
            need_of(
                delta.nic_counter(nic, "rx_packets"),
                delta,
                "packet counts",
                nic,
            )?;
        }
        let mut parts = parts(delta, nic);
        parts.retain(|part| is_lowest(nic) || part.kind == Kind::Missed(Stage::Memory));
        let is_general = |part: &&Part| matches!(part.kind, Kind::Unreceived | Kind::Unsent);
        in_general_counters.extend(parts.iter().filter(is_general).map(|part| part.count));
        report_parts(delta, report, nic, &parts);
        Ok(())
    })?;
    let fix = "`ip -s link` shows which interface drops them. Check that it is up, and that both \
               ends have the same MTU.";
    report_by_reason(
        delta,
        report,
        Cause::Device,
        total(in_general_counters),
        Place::Nic,
        fix,
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Critical, Warning};

    use crate::rules::fixture::Host;

    fn host_with(driver: &str) -> Host {
        let mut host = Host::healthy();
        host.both(|snapshot| {
            snapshot.nics[0].driver = Some(driver.into());
            snapshot.nics[0].rings = Some([("rx".into(), 512), ("max_rx".into(), 4096)].into());
            snapshot.nics[0].channels =
                Some([("combined".into(), 4), ("max_combined".into(), 63)].into());
        });
        host
    }

    #[test]
    fn nic_drop() {
        let mut host = Host::healthy();
        host.raise_nic("rx_dropped", 30).assert_calm();
        host.raise_nic("rx_missed_errors", 70)
            .raise_nic("rx_fifo_errors", 70);
        assert_eq!(
            host.only("nic-drop", Warning).evidence["packets"],
            70.into()
        );
    }

    #[test]
    fn a_full_ring_counts_once_under_its_own_name_although_the_kernels_counter_lags() {
        for (driver, counter) in [("ice", "rx_dropped"), ("sfc", "port_rx_nodesc_drops")] {
            let mut host = host_with(driver);
            host.raise_driver(counter, 5000)
                .raise_nic("rx_dropped", 9000);
            let finding = host.only("nic-drop", Critical);
            assert_eq!(
                (host.doctor().lost.nic, &finding.evidence[counter]),
                (Some(5000), &5000.into())
            );
            assert!(
                finding.fix.starts_with("`ethtool -G eth0 rx 2048`"),
                "{}",
                finding.fix
            );
        }
    }

    #[test]
    fn without_the_drivers_counters_the_table_says_what_dropped_means() {
        let fix = |driver| {
            host_with(driver)
                .raise_nic("rx_dropped", 5000)
                .only("nic-drop", Critical)
                .fix
        };
        assert!(
            ["ena", "ice"]
                .map(fix)
                .iter()
                .all(|fix| fix.contains("ethtool -G"))
        );
        assert!(!fix("new").contains("MTU") && !fix("new").contains("ethtool -G"));
    }

    #[test]
    fn with_pause_frames_on_an_ixgbe_counts_a_full_ring_as_missed() {
        let fix = |pauses: u64| {
            let mut host = host_with("ixgbe");
            host.both(|snapshot| {
                snapshot.nics[0].pause = Some([("rx".into(), pauses), ("tx".into(), pauses)].into())
            });
            host.raise_driver("rx_missed_errors", 5000)
                .finding("nic-drop", Critical)
                .fix
        };
        assert!(fix(1).contains("ethtool -G eth0 rx 2048") && fix(0).contains("PCIe"));
    }

    #[test]
    fn a_full_cpu_needs_more_queues_or_less_work_and_no_larger_ring() {
        let mut host = host_with("mlx5_core");
        host.raise_driver("rx_out_of_buffer", 5000)
            .load(0..4, 0.95, 0.0);
        assert!(
            host.finding("nic-drop", Critical)
                .fix
                .starts_with("`ethtool -L eth0 combined 8`")
        );
        host.now.nics[0].channels = None;
        assert!(
            host.finding("nic-drop", Critical)
                .fix
                .contains("must be faster")
        );
    }
}
