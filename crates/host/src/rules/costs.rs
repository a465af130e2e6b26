//! Work that every packet or system call pays for, and settings that no longer do anything.

use shortwire_model::doctor::Severity;
use shortwire_model::snapshot::{Chain, Nic};
use shortwire_model::units::show_count;

use super::{
    Checked, Report, Rule, busy_hardware, chain_path, first_few, missing, need, need_of,
    need_readable, plural, quoted, reaches, warning_if,
};
use crate::delta::HostDelta;

/// A share of the profile from which a cost is a problem.
const COSTLY: f64 = 0.1;

pub static CONNTRACK: Rule = Rule {
    id: "conntrack-tracking",
    when: "Conntrack follows 1,000 flows or more on a host that is busy with UDP. It is a warning \
           with 10% of the profile in netfilter.",
    remedy: "Exempt the service's port with `notrack`, in both directions.",
    why: "A request from a new client creates an entry, which costs more than answering it, and \
          the table can fill.",
    cost: "That traffic can't use NAT or `ct state` rules, so the firewall must accept it by port.",
    applies_outside: true,
    check: conntrack,
};

fn conntrack(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let table = delta.now.conntrack.as_ref();
    let Some(entries) = table.and_then(|table| table.entries) else {
        return need_readable(delta.now, "conntrack");
    };
    if entries < 1000 || !delta.is_busy(delta.counter("UdpInDatagrams")) {
        return Ok(());
    }
    let service = delta
        .services()
        .into_iter()
        .find(|service| service.is_udp());
    let port = match service.and_then(|service| service.port()) {
        Some(port) => port.to_string(),
        None => "PORT".into(),
    };
    let fix = format!(
        "If `conntrack -L -p udp` shows that most are for port {port}, and that port has no \
             NAT and is accepted without `ct state`: `nft '{}'`.",
        shortwire_sys::netlink::notrack_text("raw", &port)
    );
    let summary = format!("Conntrack follows {} flows.", show_count(entries));
    let share = delta.profiled("netfilter");
    report
        .add_finding(warning_if(reaches(share, COSTLY)), summary, fix)
        .count("entries", entries)
        .value("netfilter_share", share);
    Ok(())
}

pub static IDLE_HOOKS: Rule = Rule {
    id: "idle-netfilter-hooks",
    when: "A busy host has chains on the packet path that accept everything and have no rule, or \
           tables of the older iptables backend.",
    remedy: "Delete the empty chains, and unload the iptables modules if they hold no rules.",
    why: "Each is called for every packet. Removing them has been worth 4% of the throughput.",
    cost: "Software that expects its chain, such as Docker, may have to be restarted.",
    applies_outside: true,
    check: idle_hooks,
};

fn idle_hooks(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let firewall = need(delta.now.firewall.as_ref(), delta.now, "firewall")?;
    let is_idle = |chain: &&Chain| {
        chain.rules == 0
            && !chain.drops_by_default
            && chain.hook.as_deref().is_some_and(|hook| hook != "forward")
    };
    let chains: Vec<String> = firewall
        .chains
        .iter()
        .filter(is_idle)
        .map(chain_path)
        .collect();
    if !delta.is_busy(delta.received()) {
        return Ok(());
    }
    if !chains.is_empty() {
        let commands: Vec<String> = chains
            .iter()
            .map(|chain| format!("`nft delete chain {chain}`"))
            .collect();
        let summary = format!(
            "Packets pass {} with no rules: {}.",
            plural(chains.len(), "chain"),
            first_few(&chains, ", ")
        );
        report
            .add_finding(Severity::Info, summary, first_few(&commands, ", ") + ".")
            .count("chains", chains.len())
            .value("netfilter_share", delta.profiled("netfilter"));
    }
    if !firewall.legacy_tables.is_empty() {
        let modules: Vec<String> = firewall
            .legacy_tables
            .iter()
            .map(|table| quoted(table))
            .collect();
        let fix = format!(
            "If `iptables-legacy-save` and `ip6tables-legacy-save` show no rules and only ACCEPT \
             policies, here and in every container: `modprobe -r {}`.",
            modules.join(" ")
        );
        let summary = format!(
            "Packets pass {} of the older iptables backend.",
            plural(modules.len(), "table")
        );
        report
            .add_finding(Severity::Info, summary, fix)
            .count("tables", modules.len());
    }
    Ok(())
}

pub static SOURCE_VALIDATION: Rule = Rule {
    id: "source-validation",
    when: "`rp_filter` is on for a NIC that receives 50,000 packets a second. It is a warning \
           with 10% of the profile in route look-ups.",
    remedy: "Set `rp_filter` to 0 for the interface and for `all`.",
    why: "It adds a second route look-up to each packet, which has cost 2% of the throughput.",
    cost: "The host no longer rejects forged source addresses. Do it only behind a router that \
           does.",
    applies_outside: true,
    check: source_validation,
};

fn source_validation(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    report.for_each_nic(busy_hardware(delta)?, |nic, report| {
        let mode = need_of(nic.rp_filter, delta, "rp_filter", nic)?;
        let share = delta.profiled("route_lookup");
        let per_s = delta
            .nic_counter(nic, "rx_packets")
            .and_then(|count| delta.per_s(count));
        if mode > 0 && (per_s.is_none_or(|per_s| per_s >= 50e3) || reaches(share, COSTLY)) {
            let fix = format!(
                "`sysctl -w net.ipv4.conf.all.rp_filter=0 {}`.",
                quoted(&format!("net/ipv4/conf/{}/rp_filter=0", nic.name))
            );
            let summary = format!(
                "{} checks the route back for each packet (rp_filter is {mode}).",
                nic.name
            );
            report
                .add_finding(warning_if(reaches(share, COSTLY)), summary, fix)
                .about(&nic.name)
                .count("rp_filter", mode)
                .value("packets_per_s", per_s)
                .value("route_lookup_share", share);
        }
        Ok(())
    })
}

pub static AUDIT: Rule = Rule {
    id: "syscall-audit",
    when: "Auditing is on for system calls on a busy host. It is a warning with 10% of the \
           profile in audit.",
    remedy: "`auditctl -a task,never`, then restart the server.",
    why: "It adds about 45 ns to every system call even with no rules, which has cost 6% of the \
          throughput.",
    cost: "New processes' system calls are not audited. That is security policy, so ask whoever \
           owns it.",
    applies_outside: false,
    check: audit,
};

fn audit(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let audit = need(delta.now.audit.as_ref(), delta.now, "audit")?;
    let share = delta.profiled("audit");
    if audit.is_enabled && !audit.skips_tasks && delta.is_busy(delta.received()) {
        let summary = format!(
            "Auditing is on, with {}, so every system call passes through it.",
            plural(audit.rules, "rule")
        );
        let fix = match audit.rules {
            0 => "`auditctl -a task,never`, then restart the server.",
            _ => {
                "Ask whoever owns the rules. `auditctl -a task,never` ends the cost, but also \
                 every rule and file watch for new processes."
            }
        };
        report
            .add_finding(warning_if(reaches(share, COSTLY)), summary, fix)
            .count("rules", audit.rules)
            .value("audit_share", share);
    }
    Ok(())
}

pub static OBSOLETE: Rule = Rule {
    id: "obsolete-tweak",
    when: "`tcp_low_latency`, `tcp_fack` or `tcp_tw_recycle` is set, or `accept_local` together \
           with `rp_filter` at 0.",
    remedy: "Remove it from the host's configuration.",
    why: "It comes from an old guide, and does nothing on today's kernels, or does harm.",
    cost: "Nothing, unless this host really must accept packets from its own addresses.",
    applies_outside: false,
    check: obsolete,
};

/// Each with the end of the sentence "It is set, which ...".
const OBSOLETE_SYSCTLS: &[(&str, &str)] = &[
    (
        "net.ipv4.tcp_low_latency",
        "has been ignored since Linux 4.14, and never lowered the latency",
    ),
    ("net.ipv4.tcp_fack", "has been ignored since Linux 4.15"),
    (
        "net.ipv4.tcp_tw_recycle",
        "breaks clients behind a NAT, and was removed in Linux 4.12",
    ),
];

fn obsolete(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    if delta.now.sysctls.is_empty() {
        return Err(missing(delta.now, "sysctls"));
    }
    for &(name, effect) in OBSOLETE_SYSCTLS {
        if let Some(&value @ 1..) = delta.now.sysctls.get(name) {
            let summary = format!("{name} is set, which {effect}.");
            let fix = format!("`sysctl -w {name}=0`, and remove it from /etc/sysctl.d.");
            report
                .add_finding(Severity::Info, summary, fix)
                .about(name)
                .count("value", value);
        }
    }
    let has_tweak =
        |nic: &&Nic| nic.kind.is_none() && nic.accept_local == Some(1) && nic.rp_filter == Some(0);
    for nic in delta.now.nics.iter().filter(has_tweak) {
        let fix = format!(
            "Unless a load balancer or policy routing needs it: `sysctl -w \
             net.ipv4.conf.all.accept_local=0 {}`.",
            quoted(&format!("net/ipv4/conf/{}/accept_local=0", nic.name))
        );
        let summary = format!(
            "{} has accept_local=1, so it takes packets from this host's own addresses. Without \
             policy routing, that no longer saves any time.",
            nic.name
        );
        report
            .add_finding(Severity::Info, summary, fix)
            .about(&nic.name)
            .count("value", 1u64);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Info, Warning};
    use shortwire_model::snapshot::{Chain, Conntrack};

    use super::super::fixture::Host;

    #[test]
    fn conntrack_tracking() {
        let mut host = Host::healthy();
        host.both(|snapshot| {
            snapshot.conntrack = Some(Conntrack {
                entries: Some(50_000),
                max_entries: Some(262_144),
                drops: Some(0),
                ..Conntrack::default()
            })
        });
        assert!(
            host.only("conntrack-tracking", Info)
                .fix
                .contains("udp dport 53 notrack")
        );
        host.profile("netfilter", 0.2)
            .only("conntrack-tracking", Warning);
    }

    #[test]
    fn idle_netfilter_hooks() {
        let mut host = Host::healthy();
        let chain = Chain {
            family: "ip".into(),
            table: "$(x)".into(),
            name: "INPUT".into(),
            hook: Some("input".into()),
            ..Chain::default()
        };
        host.now.firewall.as_mut().unwrap().chains = vec![chain];
        assert_eq!(
            host.only("idle-netfilter-hooks", Info).fix,
            "`nft delete chain ip '$(x)' INPUT`."
        );
    }

    #[test]
    fn source_validation() {
        let mut host = Host::healthy();
        host.now.nics[0].rp_filter = Some(2);
        assert_eq!(
            host.only("source-validation", Info).evidence["rp_filter"],
            2.into()
        );
    }

    #[test]
    fn syscall_audit() {
        let mut host = Host::healthy();
        host.now.audit.as_mut().unwrap().is_enabled = true;
        host.only("syscall-audit", Info);
        host.now.audit.as_mut().unwrap().skips_tasks = true;
        host.assert_calm();
    }

    #[test]
    fn obsolete_tweak() {
        let mut host = Host::healthy();
        host.now
            .sysctls
            .insert("net.ipv4.tcp_low_latency".into(), 1);
        assert!(host.only("obsolete-tweak", Info).summary.contains("4.14"));
    }
}
