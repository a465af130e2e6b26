//! For `doctor` and `top`: every packet that the kernel drops in one namespace, and a sample of its
//! UDP flows.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::Hash;
use std::io;

use shortwire_model::drops::{
    Flow, Flows, PortDrops, Sighting, Traced, TracedDrop, Traffic, Translation,
};
use shortwire_model::names::Transport;
use shortwire_sys::namespace::Network;
use shortwire_sys::netlink::{Conntrack, Netlink};
use shortwire_sys::trace::drops::{DropKey, DropTracer, PortKey};

use crate::drops::Names;
use crate::probes::refusal;

/// How many flows without a reply are looked up in conntrack.
const MOST_LOOKUPS: usize = 256;

/// Each error says why the probes can't run.
pub struct DropWatch {
    tracer: DropTracer,
    names: Names,
    earlier_drops: HashMap<DropKey, u64>,
    earlier_ports: HashMap<PortKey, u64>,
}

/// What each count has gained since `earlier`, which is brought up to date.
fn gains<K: Copy + Eq + Hash>(
    earlier: &mut HashMap<K, u64>,
    now: HashMap<K, u64>,
) -> Vec<(K, u64)> {
    let mut gains = Vec::new();
    for (key, count) in &now {
        let gain = count - earlier.get(key).unwrap_or(&0);
        if gain > 0 {
            gains.push((*key, gain));
        }
    }
    *earlier = now;
    gains
}

pub(crate) fn traffic(code: u8) -> Traffic {
    use Traffic::*;
    let kinds = [
        Control,
        Udp,
        UdpReply,
        UdpMulticast,
        TcpOpening,
        TcpData,
        TcpEmpty,
    ];
    kinds.get(usize::from(code)).copied().unwrap_or(OtherIp)
}

fn sighting(code: u8) -> Sighting {
    use Sighting::*;
    [Received, Sent, NoNeighbour]
        .get(usize::from(code))
        .copied()
        .unwrap_or(Unreachable)
}

/// How the calling thread's namespace translates `flows`.
fn translations(flows: &[&Flow], is_outer: bool) -> BTreeSet<Translation> {
    // Without entries there is nothing to find, and asking would load a module.
    let entries =
        std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").unwrap_or_default();
    let (Ok(1..), Ok(table)) = (entries.trim().parse::<u64>(), Conntrack::open()) else {
        return BTreeSet::new();
    };
    let look_up = |flow: &&Flow| {
        // A flow that has been translated already is in the table as its own reply.
        let entry = table
            .find_udp(flow.source, flow.destination)
            .or_else(|| table.find_udp(flow.destination, flow.source))?;
        let [client, asked] = entry.original;
        let [backend, sender] = entry.reply;
        (backend != asked).then_some(Translation {
            client,
            asked,
            backend,
            sender,
            was_answered: entry.was_answered,
            is_outer,
        })
    };
    flows.iter().filter_map(look_up).collect()
}

/// Our own namespace, if that is another than `network`.
fn outer(network: &Network) -> Option<u32> {
    Network::own()
        .ok()
        .map(|own| own.inode)
        .filter(|&inode| inode != network.inode)
}

impl DropWatch {
    pub fn start(network: &Network) -> Result<Self, String> {
        let start = || -> io::Result<Self> {
            let addresses = network.visit(|| Netlink::open()?.addresses())??;
            let addresses: Vec<_> = addresses.into_iter().map(|(_, address)| address).collect();
            let tracer = DropTracer::start(network.inode, outer(network), &addresses)?;
            let names = Names::new(tracer.reasons());
            Ok(Self {
                tracer,
                names,
                earlier_drops: HashMap::new(),
                earlier_ports: HashMap::new(),
            })
        };
        start().map_err(|error| refusal(&error))
    }

    /// The drops since the last call.
    pub fn take(&mut self) -> Result<Traced, String> {
        // The caller's snapshot follows at once and must cover the same drops, so they are read
        // again after a slow look-up. The kernel has only so many places.
        let totals = loop {
            let totals = self.tracer.drops().map_err(|error| refusal(&error))?;
            if !self
                .names
                .learn(totals.keys().map(|key| (key.reason, key.place)))
            {
                break totals;
            }
        };
        let mut ports = Vec::new();
        for (key, count) in gains(&mut self.earlier_ports, self.tracer.ports()) {
            let transport = if key.is_tcp {
                Transport::Tcp
            } else {
                Transport::Udp
            };
            ports.push(PortDrops {
                by_firewall: key.by_firewall,
                transport,
                port: key.port,
                count,
            });
        }
        let mut drops = Vec::new();
        for (key, count) in gains(&mut self.earlier_drops, totals) {
            let (reason, place) = self.names.of((key.reason, key.place));
            drops.push(TracedDrop {
                reason,
                place,
                traffic: traffic(key.traffic),
                is_incoming: key.is_incoming,
                is_ours: key.is_ours,
                is_outer: key.is_outer,
                count,
            });
        }
        Ok(Traced { drops, ports })
    }

    pub fn sample_flows(&mut self) -> Result<(), String> {
        self.tracer.sample_flows().map_err(|error| refusal(&error))
    }

    pub fn flows(&self, network: &Network) -> Result<Flows, String> {
        let counts = self.tracer.flows().map_err(|error| refusal(&error))?;
        let mut seen: Vec<Flow> = counts
            .into_iter()
            .map(|count| Flow {
                source: count.source,
                destination: count.destination,
                sighting: sighting(count.sighting),
                packets: count.packets,
            })
            .collect();
        seen.sort_by_key(|flow| {
            (
                std::cmp::Reverse(flow.packets),
                flow.source,
                flow.destination,
            )
        });

        let directions: HashSet<_> = seen
            .iter()
            .map(|flow| (flow.source, flow.destination))
            .collect();
        let has_no_reply = |flow: &&Flow| !directions.contains(&(flow.destination, flow.source));
        let unanswered: Vec<&Flow> = seen
            .iter()
            .filter(has_no_reply)
            .take(MOST_LOOKUPS)
            .collect();
        let mut found = BTreeSet::new();
        if !unanswered.is_empty() {
            found = network
                .visit(|| translations(&unanswered, false))
                .map_err(|error| refusal(&error))?;
            if outer(network).is_some() {
                found.extend(translations(&unanswered, true));
            }
        }
        Ok(Flows {
            seen,
            translations: found.into_iter().collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use shortwire_model::drops::explain;

    use super::*;

    #[test]
    fn every_reason_of_this_kernel_has_a_meaning() {
        let Ok(watch) = DropWatch::start(&Network::own().unwrap()) else {
            return shortwire_testbed::skip("the probes need root");
        };
        let is_a_marker = |name: &str| {
            [
                "SKB_NOT_DROPPED_YET",
                "SKB_CONSUMED",
                "MAX",
                "SUBSYS_MASK",
                "__QDISC_DROP_REASON",
            ]
            .contains(&name)
        };
        let mut unknown = watch.tracer.reasons();
        assert!(unknown.len() > 50);
        unknown.retain(|_, name| explain(name, None).1.is_none() && !is_a_marker(name));
        assert_eq!(unknown, HashMap::new());
    }
}
