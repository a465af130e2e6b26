//! Packets that don't find their way: on the link, through IP, or to the next hop.

use std::collections::BTreeSet;
use std::net::IpAddr;

use shortwire_model::doctor::{Place, Severity};
use shortwire_model::drops::{Cause, Flow, Sighting};
use shortwire_model::snapshot::Socket;

use super::{Loss, blocked_senders, name_with_buffer, need_counter, owned_name, udp_socket_on};
use crate::delta::{HostDelta, total};
use crate::rules::{Checked, Report, Rule, first_few, need, plural};

pub static WRONG_MAC: Rule = Rule {
    id: "wrong-mac",
    when: "Packets for this host's addresses come in frames for another MAC address. Without \
           root, any frames for other hosts count, from 100 and 1%, unless the interface is \
           promiscuous.",
    remedy: "Clear or correct the sender's neighbour entry, or announce the address with `arping \
             -U`.",
    why: "The sender has a stale MAC address for this host, as after a failover or a container's \
          restart, or it tags a VLAN that this host lacks. A capture shows the packets, but IP \
          never gets them.",
    cost: "Nothing.",
    applies_outside: false,
    check: wrong_mac,
};

fn wrong_mac(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_counter(delta, "UdpInErrors")?;
    let lost = delta.lost(Cause::WrongMac);
    report.add_lost(Place::Other, lost);
    if lost > 0 {
        let packets = plural(lost, "packet");
        let summary = match delta.probes() {
            Some(_) => {
                format!(
                    "{packets} for this host's address came in frames for another host's MAC \
                     address."
                )
            }
            None => format!("{packets} came in frames for another host's MAC address."),
        };
        let fix = "On the sender or the router, compare `ip neighbour` with this host's `ip \
                   link`, and delete the stale entry. `arping -U -I INTERFACE ADDRESS` here \
                   announces the right one.";
        let severity = Loss::incoming(delta, lost).severity_beyond_strays();
        report.add_finding(severity, summary, fix).packets(lost);
    }
    Ok(())
}

pub static REASSEMBLY: Rule = Rule {
    id: "reassembly-failed",
    when: "Fragmented datagrams stay incomplete. They count when they begin to wait, and not when \
           they time out. It is only `info` below 5 packets or 0.1%.",
    remedy: "Let fragments through on the way here, or keep messages below the path's MTU.",
    why: "Only the first fragment has ports, so firewalls, NAT and load balancers often drop or \
          misroute the others. Small messages work and large ones time out.",
    cost: "With smaller datagrams, DNS falls back to TCP more often.",
    applies_outside: false,
    check: reassembly,
};

fn reassembly(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_counter(delta, "IpReasmReqds")?;
    let lost = delta.lost(Cause::Reassembly);
    report.add_lost(Place::Other, lost);
    if lost > 0 {
        let whole = total(
            ["IpReasmOKs", "Ip6ReasmOKs"]
                .into_iter()
                .filter_map(|name| delta.counter(name)),
        );
        let summary = format!(
            "Reassembly failed for {}, of which only some fragments came. It succeeded for {}.",
            plural(lost, "datagram"),
            shortwire_model::units::show_count(whole)
        );
        let fix = "Let fragments through the firewalls and load balancers on the way here, or \
                   keep messages below the path's MTU: for DNS, an EDNS size of 1232. If many are \
                   in flight at once, raise net.ipv4.ipfrag_high_thresh.";
        let severity = Loss::incoming(delta, lost).severity_beyond_strays();
        report
            .add_finding(severity, summary, fix)
            .packets(lost)
            .count("reassembled", whole);
    }
    Ok(())
}

pub static FORWARDING: Rule = Rule {
    id: "forwarding-off",
    when: "Packets come for an address that this host doesn't have, and it doesn't forward. It is \
           only `info` below 5 packets or 0.1%.",
    remedy: "Turn forwarding on if they are for a container or another host. If they are for this \
             one, add the address.",
    why: "Containers and virtual machines are reached only by forwarding, which a reload of the \
          sysctls can turn off under them.",
    cost: "The host then routes between all its interfaces, as far as the firewall lets it.",
    applies_outside: true,
    check: forwarding,
};

fn forwarding(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_counter(delta, "IpInAddrErrors")?;
    let lost = delta.lost(Cause::NotForwarded);
    report.add_lost(Place::Other, lost);
    if lost == 0 {
        return Ok(());
    }
    let ipv4_errors = delta.counter("IpInAddrErrors");
    let is_ipv6 = delta
        .counter("Ip6InAddrErrors")
        .is_some_and(|ipv6| ipv4_errors.is_none_or(|ipv4| ipv6 > ipv4));
    let sysctl = if is_ipv6 {
        "net.ipv6.conf.all.forwarding"
    } else {
        "net.ipv4.ip_forward"
    };
    let packets = plural(lost, "packet");
    let (summary, fix) = match delta.now.sysctls.get(sysctl) {
        Some(1..) => (
            format!(
                "{packets} came for an address that this host doesn't have, and forwarding \
                 refused them."
            ),
            "`sysctl -a -r forwarding` shows whether it is off on their interface. Link-local \
             addresses are never forwarded."
                .into(),
        ),
        known => {
            let state = if known.is_some() {
                "forwarding is off"
            } else {
                "were not forwarded"
            };
            let first = if is_ipv6 {
                " Before that, set accept_ra=2 on each interface that learns its route from the \
                 router, or it loses that route."
            } else {
                ""
            };
            (
                format!("{packets} came for an address that this host doesn't have, and {state}."),
                format!(
                    "If they are for a container or another host: `sysctl -w {sysctl}=1`.{first} \
                     If they are for this one, `ip address` lacks their address."
                ),
            )
        }
    };
    let severity = Loss::incoming(delta, lost).severity_beyond_strays();
    report.add_finding(severity, summary, fix).packets(lost);
    Ok(())
}

pub static NEIGHBOUR: Rule = Rule {
    id: "dead-neighbour",
    when: "Packets are dropped because their next hop doesn't answer ARP or neighbour discovery, \
           or they wait for it and fill half of a socket's send buffer. Counting the drops needs \
           root. It is only `info` below 5 packets or 0.1%, unless a socket is blocked.",
    remedy: "Stop sending to peers that are gone, or lower `unres_qlen_bytes`, so that they hold \
             less of the buffer.",
    why: "A packet waits 3 s for a dead neighbour, and holds its socket's send buffer meanwhile. \
          Once that is full, healthy peers go unanswered too.",
    cost: "With a shorter queue, the first burst to a new peer loses more.",
    applies_outside: true,
    check: neighbour,
};

/// The flows that lost packets to a dead next hop, busiest first.
fn undeliverable<'a>(delta: &HostDelta<'a>) -> impl Iterator<Item = &'a Flow> + use<'a> {
    let flows = delta
        .extras
        .flows
        .iter()
        .flatten()
        .flat_map(|flows| &flows.seen);
    flows.filter(|flow| flow.sighting == Sighting::NoNeighbour)
}

/// The neighbours that packets waited for in either sample.
pub fn awaited_neighbours(delta: &HostDelta<'_>) -> BTreeSet<IpAddr> {
    let samples = [delta.before, Some(delta.now)].into_iter().flatten();
    let unresolved = samples.flat_map(|sample| sample.unresolved_neighbours.iter().flatten());
    unresolved
        .filter(|neighbour| neighbour.is_awaited)
        .filter_map(|neighbour| neighbour.address)
        .collect()
}

/// Those that are known to have cost packets, or else all that are unresolved.
fn dead_neighbours(delta: &HostDelta<'_>) -> Vec<String> {
    let unresolved: BTreeSet<IpAddr> = delta
        .now
        .unresolved_neighbours
        .iter()
        .flatten()
        .filter_map(|neighbour| neighbour.address)
        .collect();
    let mut dead = awaited_neighbours(delta);
    dead.extend(
        undeliverable(delta)
            .map(|flow| flow.destination.ip())
            .filter(|ip| unresolved.contains(ip)),
    );
    if dead.is_empty() {
        dead = unresolved;
    }
    dead.iter().map(IpAddr::to_string).collect()
}

/// A socket whose unsent bytes are too many for the qdiscs to be holding them.
fn blocked_by_neighbours<'a>(delta: &HostDelta<'a>) -> Option<&'a Socket> {
    let has_shaped_queue = delta
        .now
        .nics
        .iter()
        .flat_map(|nic| nic.qdiscs.iter().flatten())
        .any(|qdisc| qdisc.backlog_bytes > 0);
    let is_its_own_drop = |socket: &Socket| {
        undeliverable(delta)
            .any(|flow| Some(flow.source.port()) == socket.address.map(|address| address.port()))
    };
    let has_evidence = |socket: &&Socket| {
        is_its_own_drop(socket) || (!has_shaped_queue && !awaited_neighbours(delta).is_empty())
    };
    blocked_senders(delta).into_iter().find(has_evidence)
}

const NEIGHBOUR_FIX: &str = "\
    `ip neighbour show nud incomplete nud failed` lists them. For one that should be \
    up, such as a gateway, check the link, the VLAN and its address. Stop sending to \
    the others. `sysctl -w net/ipv4/neigh/INTERFACE/unres_qlen_bytes=4096`, or its \
    twin under ipv6, limits what each holds.";

fn describe_dead(dead: &[String]) -> String {
    match dead {
        [] => "A neighbour did not answer ARP or neighbour discovery.".into(),
        [only] => format!(
            "The neighbour {only} seems dead: it has not answered ARP or neighbour discovery."
        ),
        _ => format!(
            "The neighbours {} seem dead: they have not answered ARP or neighbour discovery.",
            first_few(dead, ", ")
        ),
    }
}

fn neighbour(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_counter(delta, "UdpInErrors")?;
    if delta.probes().is_none() {
        need(
            delta.now.unresolved_neighbours.as_ref(),
            delta.now,
            "neighbours",
        )?;
    }
    let lost = delta.lost(Cause::Neighbour);
    let blocked = blocked_by_neighbours(delta);
    report.add_lost(Place::Other, lost);
    if delta.probes().is_none() && !awaited_neighbours(delta).is_empty() {
        report.skip(format!(
            "packets wait for a neighbour, and counting their drops needs the probes: {}",
            delta.why_no_probes()
        ));
    }
    if lost == 0 && blocked.is_none() {
        return Ok(());
    }

    let dead = dead_neighbours(delta);
    let mut summary = describe_dead(&dead);
    let sender = undeliverable(delta).find_map(|flow| udp_socket_on(delta, flow.source.port()));
    if lost > 0 {
        let from = match sender {
            Some(socket) if blocked.is_none() => {
                format!(", among them those of {}", owned_name(delta, socket))
            }
            _ => String::new(),
        };
        let packets = plural(lost, "packet");
        summary += &format!(" Waiting for a neighbour cost {packets}{from}.");
    }
    let mut severity = Loss::outgoing(delta, lost).severity_beyond_strays();
    let mut explained = lost;
    if let Some(socket) = blocked {
        summary += &format!(
            " The packets that wait fill the send buffer of {}, so its healthy peers go \
             unanswered too.",
            name_with_buffer(delta, socket, socket.send_buffer_bytes)
        );
        // A sender that is blocked doesn't read either.
        explained = total([
            lost,
            delta.full_send_buffers(),
            delta.socket_drops(socket).unwrap_or(0),
        ]);
        severity = Loss::outgoing(delta, explained)
            .severity()
            .max(Severity::Warning);
    }

    let draft = report
        .add_finding(severity, summary, NEIGHBOUR_FIX)
        .packets(lost)
        .explains(explained)
        .count("neighbours", dead.len());
    if let Some(socket) = blocked.or(sender) {
        draft
            .about(owned_name(delta, socket))
            .count("unsent_bytes", delta.unsent(socket));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Critical, Warning};
    use shortwire_model::drops::Traffic;
    use shortwire_model::snapshot::Neighbour;

    use crate::rules::fixture::Host;

    #[test]
    fn fragments_count_when_they_begin_to_wait_and_not_when_they_time_out() {
        let mut host = Host::healthy();
        host.raise("IpInReceives", 900)
            .raise("IpReasmReqds", 900)
            .now
            .incomplete_datagrams = Some(900);
        assert_eq!(
            host.only("reassembly-failed", Warning).evidence["packets"],
            900.into()
        );

        let mut host = Host::healthy();
        host.before.incomplete_datagrams = Some(900);
        host.raise("IpReasmFails", 900)
            .trace("FRAG_REASM_TIMEOUT", "ip_expire", Traffic::Udp, 900)
            .assert_calm();
    }

    #[test]
    fn frames_that_a_switch_floods_are_not_ours_to_lose() {
        let mut host = Host::healthy();
        host.raise_nic("rx_otherhost_dropped", 5000)
            .only("wrong-mac", Critical);
        host.now.nics[0].is_promiscuous = Some(true);
        host.assert_calm();
        host.trace("OTHERHOST", "ip_rcv_core", Traffic::Udp, 5000)
            .only("wrong-mac", Critical);
        host.traced.as_mut().unwrap().drops[0].is_ours = false;
        host.assert_calm();
    }

    #[test]
    fn a_dead_neighbour_matters_once_it_blocks_a_socket() {
        let mut host = Host::healthy();
        host.now.unresolved_neighbours = Some(vec![Neighbour {
            address: "10.0.0.9".parse().ok(),
            is_awaited: true,
        }]);
        host.assert_calm();
        let socket = &mut host.now.sockets.as_mut().unwrap()[0];
        socket.unsent = 212_000;
        socket.send_buffer_bytes = Some(212_992);
        let first = host
            .raise("UdpSndbufErrors", 9000)
            .doctor()
            .findings
            .remove(0);
        assert_eq!(
            (first.id.as_str(), first.severity),
            ("dead-neighbour", Critical)
        );
        assert!(
            first.summary.contains("10.0.0.9")
                && first.summary.contains("UDP 0.0.0.0:53 of server (pid 7)")
        );
    }
}
