//! A host's counters, and the findings of `doctor`.

use shortwire_model::doctor::{Doctor, Finding};
use shortwire_model::snapshot::Snapshot;

use super::Exposition;

impl Exposition {
    pub(super) fn check(&mut self, doctor: &Doctor, host: &Snapshot) {
        self.findings(doctor);
        self.cpus(host);
        self.interfaces(host);
        self.protocols(host);
        self.cgroups(host);
    }

    fn findings(&mut self, doctor: &Doctor) {
        let finding = |finding: &Finding| {
            let labels = vec![
                ("id", finding.id.clone()),
                ("severity", finding.severity.to_string()),
                ("subject", finding.subject.clone().unwrap_or_default()),
            ];
            (labels, 1.0)
        };
        self.family(
            "finding",
            "A finding of the last check.",
            doctor.findings.iter().map(finding),
        );
        let counts = [
            ("critical", doctor.counts.critical),
            ("warning", doctor.counts.warning),
            ("info", doctor.counts.info),
        ];
        self.family(
            "findings",
            "Findings by severity.",
            counts.map(|(severity, count)| (vec![("severity", severity.into())], count as f64)),
        );
        self.family(
            "check_skipped",
            "A check that could not run.",
            doctor
                .checks_skipped
                .iter()
                .map(|skipped| (vec![("id", skipped.id.clone())], 1.0)),
        );
        let places = doctor
            .lost
            .places()
            .into_iter()
            .filter_map(|(place, count)| Some((vec![("place", place.into())], count? as f64)));
        self.family(
            "sample_lost_packets",
            "Packets lost during the last sample.",
            places,
        );
        self.family(
            "sample_duration_seconds",
            "The length of the last sample.",
            doctor.duration_ns.map(|ns| (Vec::new(), ns as f64 / 1e9)),
        );
    }

    fn cpus(&mut self, host: &Snapshot) {
        let cpu = |id: usize| vec![("cpu", id.to_string())];
        let softnet = || {
            host.cpus
                .iter()
                .filter_map(|online| Some((cpu(online.id), online.softnet.as_ref()?)))
        };
        self.family(
            "softnet_packets_total",
            "Packets that a CPU took in.",
            softnet().map(|(labels, net)| (labels, net.processed as f64)),
        );
        self.family(
            "softnet_drops_total",
            "Packets that a CPU's backlog dropped.",
            softnet().map(|(labels, net)| (labels, net.dropped as f64)),
        );
        let times = host.cpus.iter().filter_map(|online| {
            Some((
                cpu(online.id),
                online.time.as_ref()?.softirq_ns as f64 / 1e9,
            ))
        });
        self.family("softirq_seconds_total", "A CPU's time in softirqs.", times);
    }

    fn interfaces(&mut self, host: &Snapshot) {
        let mut events = Vec::new();
        let mut packets = Vec::new();
        let mut qdiscs = Vec::new();
        for nic in &host.nics {
            let interface = || ("interface", nic.name.clone());
            for (name, &count) in &nic.counters {
                events.push((vec![interface(), ("counter", name.clone())], count as f64));
            }
            for queue in &nic.queues {
                for (direction, count) in [("rx", queue.rx_packets), ("tx", queue.tx_packets)] {
                    let Some(count) = count else { continue };
                    let labels = vec![
                        interface(),
                        ("queue", queue.index.to_string()),
                        ("direction", direction.into()),
                    ];
                    packets.push((labels, count as f64));
                }
            }
            for qdisc in nic.qdiscs.iter().flatten().filter(|qdisc| qdisc.is_root) {
                qdiscs.push((vec![interface()], qdisc.drops as f64));
            }
        }
        self.family(
            "interface_events_total",
            "An interface's packets, bytes, errors and drops.",
            events,
        );
        self.family("queue_packets_total", "A queue's packets.", packets);
        self.family(
            "qdisc_drops_total",
            "Packets that an interface's qdisc dropped.",
            qdiscs,
        );
        let irqs = host.irqs.iter().map(|irq| {
            (
                vec![("irq", irq.number.to_string()), ("name", irq.name.clone())],
                irq.total as f64,
            )
        });
        self.family("interrupts_total", "A queue's interrupts.", irqs);
    }

    fn protocols(&mut self, host: &Snapshot) {
        let protocols = host
            .counters
            .iter()
            .map(|(name, &count)| (vec![("counter", name.clone())], count as f64));
        self.family(
            "protocol_events_total",
            "The kernel's IP, UDP and TCP counters.",
            protocols,
        );
        let listeners = host
            .sockets
            .iter()
            .flatten()
            .filter(|socket| !socket.is_connected);
        let drops = listeners.filter_map(|socket| {
            Some((
                vec![("address", socket.address?.to_string())],
                socket.drops? as f64,
            ))
        });
        self.family(
            "socket_drops_total",
            "Packets that the UDP sockets on an address dropped.",
            drops,
        );
        let conntrack = host.conntrack.as_ref();
        self.family(
            "conntrack_entries",
            "Flows in the conntrack table.",
            conntrack.and_then(|table| Some((Vec::new(), table.entries? as f64))),
        );
        self.family(
            "conntrack_drops_total",
            "Packets that conntrack dropped.",
            conntrack.and_then(|table| Some((Vec::new(), table.drops? as f64))),
        );
    }

    fn cgroups(&mut self, host: &Snapshot) {
        let throttled = host.cgroups.iter().map(|cgroup| {
            (
                vec![("cgroup", cgroup.path.clone())],
                cgroup.throttled_ns as f64 / 1e9,
            )
        });
        self.family(
            "throttled_seconds_total",
            "The time for which a quota stopped a cgroup.",
            throttled,
        );
    }
}
