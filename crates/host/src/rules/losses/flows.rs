//! Faults that only the addresses of packets reveal. The loss is often on another host.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;

use shortwire_model::drops::{Cause, Flows, Sighting, Translation};
use shortwire_model::names::Transport;

use super::routing::awaited_neighbours;
use super::{Loss, owned_name, udp_socket_on};
use crate::case::{Case, total};
use crate::rules::{Checked, Report, Rule, need_two, some};

/// With fewer packets, a reply may simply have missed the sample.
const FEWEST_PACKETS: u64 = 3;
/// A flow that was once answered has sent this many in vain before its silence alone is a fault.
const LONG_SILENCE: u64 = 20;

/// The sampled packets, by where they were seen, their source and their destination.
struct Sample<'a> {
    flows: &'a Flows,
    packets: HashMap<(Sighting, SocketAddr, SocketAddr), u64>,
}

impl<'a> Sample<'a> {
    fn of(case: &Case<'a>) -> Result<Self, String> {
        need_two(case)?;
        let flows = case
            .extras
            .flows
            .as_ref()
            .ok_or("only `doctor` on a live host samples the flows")?;
        let flows = flows.as_ref().map_err(String::clone)?;
        let packets = flows
            .seen
            .iter()
            .map(|flow| ((flow.sighting, flow.source, flow.destination), flow.packets));
        Ok(Self {
            flows,
            packets: packets.collect(),
        })
    }

    fn count(&self, sighting: Sighting, source: SocketAddr, destination: SocketAddr) -> u64 {
        self.packets
            .get(&(sighting, source, destination))
            .copied()
            .unwrap_or(0)
    }

    /// In whichever direction they crossed the interfaces.
    fn between(&self, source: SocketAddr, destination: SocketAddr) -> u64 {
        self.count(Sighting::Received, source, destination)
            .max(self.count(Sighting::Sent, source, destination))
    }

    /// The sample may be a part of the traffic, so a loss in it is measured against it.
    fn loss(&self, packets: u64) -> Loss {
        let received = self
            .flows
            .seen
            .iter()
            .filter(|flow| flow.sighting == Sighting::Received);
        Loss {
            packets,
            traffic: Some(total(received.map(|flow| flow.packets))),
        }
    }
}

pub static STALE_NAT: Rule = Rule {
    id: "stale-nat",
    when: "Conntrack sends a busy UDP flow to a backend that gives no reply, and that is dead, \
           refuses it, has answered it before, or has a sibling that answers. It needs root.",
    remedy: "Delete the entry with `conntrack -D`.",
    why: "NAT rules are consulted only for a flow's first packet. Each later packet renews the \
          entry, so a client that keeps its port never reaches the new backend.",
    cost: "The flow's next packet picks its backend anew.",
    applies_outside: false,
    check: stale_nat,
};

/// Why its backend is taken to be gone, after `requests` without a reply.
fn sign_of_absence(
    case: &Case<'_>,
    sample: &Sample<'_>,
    entry: &Translation,
    requests: u64,
) -> Option<&'static str> {
    let Translation {
        client,
        asked,
        backend,
        sender,
        ..
    } = *entry;
    let was_seen = |sighting| {
        sample
            .count(sighting, sender, backend)
            .max(sample.count(sighting, client, asked))
            > 0
    };
    let mut closed_ports = case.probes().into_iter().flat_map(|traced| &traced.ports);
    let mut replies = sample
        .flows
        .seen
        .iter()
        .filter(|flow| flow.source == asked && flow.sighting != Sighting::Unreachable);
    if was_seen(Sighting::NoNeighbour) || awaited_neighbours(case).contains(&backend.ip()) {
        Some("does not answer ARP or neighbour discovery")
    } else if was_seen(Sighting::Unreachable)
        || closed_ports.any(|port| {
            !port.by_firewall && port.transport == Transport::Udp && port.port == backend.port()
        })
    {
        Some("is unreachable, or has nothing listening there")
    } else if requests < LONG_SILENCE {
        None
    } else if entry.was_answered {
        Some("has stopped answering")
    } else {
        replies
            .next()
            .map(|_| "gives no reply, while other clients of that address get theirs")
    }
}

fn stale_nat(case: &Case<'_>, report: &mut Report) -> Checked {
    let sample = Sample::of(case)?;
    let mut backends: BTreeMap<_, (&Translation, &str, u64, usize)> = BTreeMap::new();
    for entry in sample
        .flows
        .translations
        .iter()
        .filter(|entry| !entry.is_outer || case.now.outer.is_some())
    {
        let Translation {
            client,
            asked,
            backend,
            sender,
            ..
        } = *entry;
        let undelivered = sample.count(Sighting::NoNeighbour, sender, backend);
        let requests = sample
            .between(client, asked)
            .max(sample.between(sender, backend))
            .max(undelivered);
        let is_answered = sample
            .between(backend, sender)
            .max(sample.between(asked, client))
            > 0;
        let sign = sign_of_absence(case, &sample, entry, requests);
        if let Some(sign) = sign.filter(|_| !is_answered && requests >= FEWEST_PACKETS) {
            let (.., packets, flows) = backends
                .entry((asked, backend))
                .or_insert((entry, sign, 0, 0));
            (*packets, *flows) = (packets.saturating_add(requests), *flows + 1);
        }
    }
    for ((asked, backend), (entry, sign, packets, flows)) in backends {
        let others = if flows > 1 {
            format!(", and {}", some(flows - 1, "other flow"))
        } else {
            String::new()
        };
        let summary = format!(
            "A NAT entry keeps sending the flow from {} to {asked}{others} on to {backend}, which \
             {sign}. {} got no reply.",
            entry.client,
            some(packets, "packet")
        );
        let fix = format!(
            "If the NAT rules name another backend by now, the entry is stale. Delete it{}: \
             `conntrack -D -p udp --orig-dst {} --reply-src {} --reply-port-src {}`. If not, \
             correct the rules first.",
            if entry.is_outer { " on the host" } else { "" },
            asked.ip(),
            backend.ip(),
            backend.port()
        );
        // The same packets show as drops on their way to the backend.
        let symptoms =
            [Cause::Neighbour, Cause::NoListener, Cause::NoRoute].map(|cause| case.lost(cause));
        let explained = symptoms
            .into_iter()
            .filter(|&lost| lost / 2 <= packets)
            .fold(packets, u64::max);
        report
            .find(sample.loss(packets).severity(), summary, fix)
            .about(backend.to_string())
            .count("packets", packets)
            .explains(explained)
            .count("flows", flows);
    }
    Ok(())
}

pub static WRONG_ADDRESS: Rule = Rule {
    id: "wrong-reply-address",
    when: "UDP replies leave this host, or come to it, from another address than the one that was \
           asked. It needs root.",
    remedy: "Bind the server to each address by itself, or turn on its use of `IP_PKTINFO`.",
    why: "A socket on 0.0.0.0 replies from the address of the route back. Clients, NAT and \
          stateful firewalls discard such replies, while the server counts them as sent.",
    cost: "A server that is bound to its addresses must be told of new ones.",
    applies_outside: false,
    check: wrong_address,
};

/// The replies to `requests` that came from another address, by the address asked and the one that
/// answered.
fn misaddressed(
    sample: &Sample<'_>,
    requests: Sighting,
    replies: Sighting,
) -> BTreeMap<(SocketAddr, SocketAddr), u64> {
    let one_way = |sighting, opposite| {
        let flows = sample
            .flows
            .seen
            .iter()
            .filter(move |flow| flow.sighting == sighting);
        flows.filter(move |flow| sample.count(opposite, flow.destination, flow.source) == 0)
    };
    let unanswered: HashMap<(SocketAddr, u16), SocketAddr> = one_way(requests, replies)
        .map(|flow| ((flow.source, flow.destination.port()), flow.destination))
        .collect();
    let mut found: BTreeMap<_, u64> = BTreeMap::new();
    for reply in one_way(replies, requests) {
        if let Some(&asked) = unanswered.get(&(reply.destination, reply.source.port())) {
            *found.entry((asked, reply.source)).or_default() += reply.packets;
        }
    }
    // A broadcast is rightly answered from another address. One from this host itself is not marked
    // as a broadcast.
    let may_be_broadcast = |asked: &SocketAddr| matches!(asked, SocketAddr::V4(asked) if asked.ip().octets()[3] == 255);
    found.retain(|(asked, _), packets| *packets >= FEWEST_PACKETS && !may_be_broadcast(asked));
    found
}

fn wrong_address(case: &Case<'_>, report: &mut Report) -> Checked {
    let sample = Sample::of(case)?;
    let sent = misaddressed(&sample, Sighting::Received, Sighting::Sent);
    let mut received = misaddressed(&sample, Sighting::Sent, Sighting::Received);
    // Over loopback both ends see the same packets.
    received.retain(|addresses, _| !sent.contains_key(addresses));
    let fix = "Bind the server to each of its addresses instead of to 0.0.0.0, or turn on its \
               option for IP_PKTINFO, such as Unbound's `interface-automatic`.";
    for (&(asked, source), &packets) in &sent {
        let socket = udp_socket_on(case, asked.port()).map(|socket| owned_name(case, socket));
        let summary = format!(
            "{} answered requests for {asked} from another address, {}. Most clients discard such \
             a reply, and {} went out.",
            socket.as_deref().unwrap_or("This host"),
            source.ip(),
            some(packets, "packet")
        );
        report
            .find(sample.loss(packets).severity(), summary, fix)
            .about(socket.unwrap_or(asked.to_string()))
            .packets(packets);
    }
    for (&(asked, source), &packets) in &received {
        let summary = format!(
            "The server {asked} replies from another address, {}. {} came that way, and most \
             clients discard such a reply.",
            source.ip(),
            some(packets, "packet")
        );
        // A connected socket doesn't get them, so they also show as packets for a closed port.
        let refused = Some(case.lost(Cause::NoListener)).filter(|&lost| lost / 2 <= packets);
        report
            .find(
                sample.loss(packets).severity(),
                summary,
                format!("Ask {} instead. Or, on the server: {fix}", source.ip()),
            )
            .about(asked.to_string())
            .count("packets", packets)
            .explains(packets.max(refused.unwrap_or(0)));
    }
    Ok(())
}
