//! The probes of `doctor`, whose source is bpf/drops.c.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering;

use super::rings::word;
use super::{drop_reasons, kernel_types, settings, u32_at, u64_at};
use crate::bpf::syscall::{self, Kind};
use crate::bpf::{Aligned, Object};
use crate::mapping::Mapping;

static DROPS: &Aligned<[u8]> = &Aligned(*include_bytes!("../../bpf/drops.o"));

/// In the order of `struct offsets`.
const FIELDS: [&str; 14] = [
    "sk_buff.head",
    "sk_buff.data",
    "sk_buff.tail",
    "sk_buff.end",
    "sk_buff.network_header",
    "sk_buff.protocol",
    "sk_buff.dev",
    "sk_buff.sk",
    "sk_buff.skb_iif",
    "sk_buff.__pkt_type_offset",
    "skb_shared_info.gso_segs",
    "net_device.nd_net.net",
    "net.ns.inum",
    "sock.__sk_common.skc_net.net",
];

/// The reasons that the probes treat specially, in the order of `settings`.
const SPECIAL_REASONS: [&str; 4] = [
    "NETFILTER_DROP",
    "NO_SOCKET",
    "NEIGH_FAILED",
    "NEIGH_QUEUEFULL",
];
const PORT_COUNTERS: usize = 4 << 16;

/// `struct drop`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DropKey {
    /// The address of the code that dropped it.
    pub place: u64,
    pub reason: u32,
    /// `enum traffic`.
    pub traffic: u8,
    pub is_incoming: bool,
    pub is_ours: bool,
    pub is_outer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortKey {
    /// If not, no socket had the port.
    pub by_firewall: bool,
    pub is_tcp: bool,
    pub port: u16,
}

/// `struct flow`, with its count.
#[derive(Clone, Copy, Debug)]
pub struct FlowCount {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// `enum sighting`.
    pub sighting: u8,
    pub packets: u64,
}

/// Counts from the moment that it is made.
pub struct DropTracer {
    object: Object,
    reasons: HashMap<u32, String>,
    /// The ids of those that it may attach to. All of the kernel's types would take megabytes.
    tracepoints: HashMap<&'static str, Option<u32>>,
    ports: Mapping,
    links: Vec<OwnedFd>,
}

impl DropTracer {
    /// In `outer`, only packets to or from the namespace's `addresses` count. Namespaces are given
    /// by inode.
    pub fn start(namespace: u32, outer: Option<u32>, addresses: &[IpAddr]) -> io::Result<Self> {
        let btf = kernel_types()?;
        let reasons = drop_reasons(&btf);
        let code = |name: &str| {
            reasons
                .iter()
                .find(|(_, known)| *known == name)
                .map_or(u32::MAX, |(&code, _)| code)
        };
        let has_receiver = btf.offset("trace_event_raw_kfree_skb.rx_sk").is_some();

        let mut constants = settings::offsets(&FIELDS, &btf)?;
        let mut words = vec![namespace, outer.unwrap_or(0)];
        words.extend(SPECIAL_REASONS.map(code));
        words.push(has_receiver.into());
        constants.extend(words.into_iter().flat_map(u32::to_ne_bytes));
        let sizes = [("addresses", addresses.len().max(1) as u32)];
        let object = Object::open(DROPS, &constants, &sizes)?;

        for &address in addresses {
            // Every namespace has loopback addresses, so outside they say nothing.
            let flags: u32 = if address.is_loopback() { 1 } else { 3 };
            object.maps["addresses"].set(&crate::as_v6(address), &flags.to_ne_bytes())?;
        }
        let ports = Mapping::of(object.maps["ports"].fd.as_fd(), 0, 8 * PORT_COUNTERS)?;
        let tracepoints = ["kfree_skb", "netif_receive_skb", "net_dev_queue"];
        let mut tracer = Self {
            object,
            reasons,
            tracepoints: tracepoints.map(|name| (name, btf.tracepoint(name))).into(),
            ports,
            links: Vec::new(),
        };
        tracer.attach("kfree_skb")?;
        Ok(tracer)
    }

    fn attach(&mut self, tracepoint: &str) -> io::Result<()> {
        let id = self.tracepoints[tracepoint].ok_or(io::ErrorKind::NotFound)?;
        let program = self.object.load(tracepoint, Kind::Tracepoint(id))?;
        self.links.push(syscall::link_tracepoint(&program)?);
        Ok(())
    }

    /// Notes the UDP flows of the next packets.
    pub fn sample_flows(&mut self) -> io::Result<()> {
        // Both directions must start together, or a flow would seem to go one way.
        let budget = |object: &Object, spent: u8| object.maps[".bss"].set(&[0; 4], &[spent; 16]);
        budget(&self.object, 1)?;
        self.attach("netif_receive_skb")?;
        self.attach("net_dev_queue")?;
        budget(&self.object, 0)
    }

    pub fn reasons(&self) -> HashMap<u32, String> {
        self.reasons.clone()
    }

    pub fn drops(&self) -> io::Result<HashMap<DropKey, u64>> {
        let mut drops = HashMap::new();
        for (key, count) in self.object.maps["drops"].entries()? {
            let drop = DropKey {
                place: u64_at(&key, 0),
                reason: u32_at(&key, 8),
                traffic: key[12],
                is_incoming: key[13] != 0,
                is_ours: key[14] != 0,
                is_outer: key[15] != 0,
            };
            drops.insert(drop, u64_at(&count, 0));
        }
        Ok(drops)
    }

    /// Requests for this namespace that were turned away, by the port that they asked for.
    pub fn ports(&self) -> HashMap<PortKey, u64> {
        let entry = |index: usize| {
            let key = PortKey {
                by_firewall: index >> 17 & 1 != 0,
                is_tcp: index >> 16 & 1 != 0,
                port: index as u16,
            };
            (key, word(&self.ports, 8 * index).load(Ordering::Relaxed))
        };
        (0..PORT_COUNTERS)
            .map(entry)
            .filter(|(_, count)| *count > 0)
            .collect()
    }

    pub fn flows(&self) -> io::Result<Vec<FlowCount>> {
        let mut flows = Vec::new();
        for (key, count) in self.object.maps["flows"].entries()? {
            // The key starts with both addresses, and then both ports.
            let (addresses, _) = key.as_chunks::<16>();
            let (ports, _) = key[32..].as_chunks::<2>();
            let end = |side: usize| {
                let ip = Ipv6Addr::from(addresses[side]).to_canonical();
                SocketAddr::new(ip, u16::from_ne_bytes(ports[side]))
            };
            flows.push(FlowCount {
                source: end(0),
                destination: end(1),
                sighting: key[36],
                packets: u64_at(&count, 0),
            });
        }
        Ok(flows)
    }
}
