//! Faults that only the addresses of packets reveal. The loss is often on another host.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;

use shortwire_model::drops::{Cause, Flows, Sighting, Translation};
use shortwire_model::names::Transport;

use super::routing::awaited_neighbours;
use super::{Loss, owned_name, udp_socket_on};
use crate::delta::{HostDelta, total};
use crate::rules::{Checked, Report, Rule, need_two, plural};

/// With fewer packets, a reply may simply have missed the sample.
const FEWEST_PACKETS: u64 = 3;
/// After this many requests without a reply, silence alone counts as a fault.
const LONG_SILENCE: u64 = 20;

/// The sampled packets, by where they were seen, their source and their destination.
struct Sample<'a> {
    flows: &'a Flows,
    packets: HashMap<(Sighting, SocketAddr, SocketAddr), u64>,
}

impl<'a> Sample<'a> {
    fn of(delta: &HostDelta<'a>) -> Result<Self, String> {
        need_two(delta)?;
        let flows = delta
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
    delta: &HostDelta<'_>,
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
    let mut dropped_ports = delta.probes().into_iter().flat_map(|traced| &traced.ports);
    let is_port_closed = dropped_ports.any(|port| {
        !port.by_firewall && port.transport == Transport::Udp && port.port == backend.port()
    });
    let others_get_replies = sample
        .flows
        .seen
        .iter()
        .any(|flow| flow.source == asked && flow.sighting != Sighting::Unreachable);
    if was_seen(Sighting::NoNeighbour) || awaited_neighbours(delta).contains(&backend.ip()) {
        Some("does not answer ARP or neighbour discovery")
    } else if was_seen(Sighting::Unreachable) || is_port_closed {
        Some("is unreachable, or has nothing listening there")
    } else if requests < LONG_SILENCE {
        None
    } else if entry.was_answered {
        Some("has stopped answering")
    } else if others_get_replies {
        Some("gives no reply, while other clients of that address get theirs")
    } else {
        None
    }
}

/// The unanswered flows that NAT sends from one address to one backend.
struct SilentBackend<'a> {
    /// The first of those flows, and the sign that its backend is gone.
    entry: &'a Translation,
    sign: &'static str,
    packets: u64,
    flows: usize,
}

/// By the address that the clients asked, and the backend.
fn silent_backends<'a>(
    delta: &HostDelta<'_>,
    sample: &Sample<'a>,
) -> BTreeMap<(SocketAddr, SocketAddr), SilentBackend<'a>> {
    let mut backends = BTreeMap::new();
    for entry in &sample.flows.translations {
        if entry.is_outer && delta.now.outer.is_none() {
            continue;
        }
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
        let is_answered = sample.between(backend, sender) > 0 || sample.between(asked, client) > 0;
        if is_answered || requests < FEWEST_PACKETS {
            continue;
        }
        let Some(sign) = sign_of_absence(delta, sample, entry, requests) else {
            continue;
        };
        let silent = backends.entry((asked, backend)).or_insert(SilentBackend {
            entry,
            sign,
            packets: 0,
            flows: 0,
        });
        silent.packets = silent.packets.saturating_add(requests);
        silent.flows += 1;
    }
    backends
}

fn stale_nat(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let sample = Sample::of(delta)?;
    for ((asked, backend), silent) in silent_backends(delta, &sample) {
        let SilentBackend {
            entry,
            sign,
            packets,
            flows,
        } = silent;
        let others = if flows > 1 {
            format!(", and {}", plural(flows - 1, "other flow"))
        } else {
            String::new()
        };
        let summary = format!(
            "A NAT entry keeps sending the flow from {} to {asked}{others} on to {backend}, which \
             {sign}. {} got no reply.",
            entry.client,
            plural(packets, "packet")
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
            [Cause::Neighbour, Cause::NoListener, Cause::NoRoute].map(|cause| delta.lost(cause));
        let explained = symptoms
            .into_iter()
            .filter(|&lost| lost / 2 <= packets)
            .fold(packets, u64::max);
        report
            .add_finding(sample.loss(packets).severity(), summary, fix)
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
    let may_be_broadcast = |asked: &SocketAddr| match asked {
        SocketAddr::V4(asked) => asked.ip().octets()[3] == 255,
        SocketAddr::V6(_) => false,
    };
    found.retain(|(asked, _), packets| *packets >= FEWEST_PACKETS && !may_be_broadcast(asked));
    found
}

fn wrong_address(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    let sample = Sample::of(delta)?;
    let sent = misaddressed(&sample, Sighting::Received, Sighting::Sent);
    let mut received = misaddressed(&sample, Sighting::Sent, Sighting::Received);
    // Over loopback both ends see the same packets.
    received.retain(|addresses, _| !sent.contains_key(addresses));
    let fix = "Bind the server to each of its addresses instead of to 0.0.0.0, or turn on its \
               option for IP_PKTINFO, such as Unbound's `interface-automatic`.";
    for (&(asked, source), &packets) in &sent {
        let socket = udp_socket_on(delta, asked.port()).map(|socket| owned_name(delta, socket));
        let summary = format!(
            "{} answered requests for {asked} from another address, {}. Most clients discard such \
             a reply, and {} went out.",
            socket.as_deref().unwrap_or("This host"),
            source.ip(),
            plural(packets, "packet")
        );
        report
            .add_finding(sample.loss(packets).severity(), summary, fix)
            .about(socket.unwrap_or(asked.to_string()))
            .packets(packets);
    }
    for (&(asked, source), &packets) in &received {
        let summary = format!(
            "The server {asked} replies from another address, {}. {} came that way, and most \
             clients discard such a reply.",
            source.ip(),
            plural(packets, "packet")
        );
        // A connected socket doesn't get them, so they also show as packets for a closed port.
        let refused = delta.lost(Cause::NoListener);
        let explained = if refused / 2 <= packets {
            packets.max(refused)
        } else {
            packets
        };
        let fix = format!("Ask {} instead. Or, on the server: {fix}", source.ip());
        report
            .add_finding(sample.loss(packets).severity(), summary, fix)
            .about(asked.to_string())
            .count("packets", packets)
            .explains(explained);
    }
    Ok(())
}
