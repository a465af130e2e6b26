//! Whether anything in the kernel could filter, change or shape a socket's packets.

mod rules;

use std::io;
use std::net::{IpAddr, SocketAddr};

use shortwire_base::describe;
use shortwire_sys::ethtool::Device;
use shortwire_sys::firewall::{self, Chain, Hook};
use shortwire_sys::netlink::{Link, Netlink};

use crate::facts::Facts;
use rules::Packets;

/// They change nothing about a packet while the link keeps up.
const PLAIN_QDISCS: [&str; 9] = [
    "noqueue",
    "noop",
    "mq",
    "pfifo_fast",
    "pfifo",
    "fq",
    "fq_codel",
    "ingress",
    "clsact",
];

/// What a reading found, or why it failed.
type Reading<T> = Result<T, String>;

fn reading<T>(read: io::Result<T>) -> Reading<T> {
    read.map_err(|cause| format!("a firewall that can't be read ({})", describe(&cause)))
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Polled {
    legacy: Vec<Chain>,
    opaque: Option<&'static str>,
    is_shaped: bool,
}

pub struct Firewall {
    nftables: Reading<Vec<Chain>>,
    polled: Reading<Polled>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// What lanes would go past.
    pub bypassed: Option<String>,
    /// Even so, what it sends must be translated or shaped.
    pub sends_through_kernel: bool,
}

/// XDP then sees a VLAN's packets as if they were the interface's own.
fn has_hidden_tags(netlink: &Netlink, link: &Link) -> io::Result<bool> {
    let is_our_vlan = |other: &Link| {
        other.kind.as_deref() == Some("vlan") && other.parent == Some((link.index, None))
    };
    let strips_tags =
        Device::open(&link.name).and_then(|device| device.feature("rx-vlan-hw-parse"));
    Ok(strips_tags.unwrap_or(false) && netlink.links()?.iter().any(is_our_vlan))
}

fn read_polled(netlink: &Netlink, link: &Link) -> io::Result<Polled> {
    let hidden_tags = "the separation of the interface's VLANs, whose tags its NIC strips \
                       (`ethtool -K` has rxvlan)";
    let opaque = firewall::opaque_filter(netlink, link.index)?;
    Ok(Polled {
        legacy: firewall::legacy_chains()?,
        opaque: opaque.or(has_hidden_tags(netlink, link)?.then_some(hidden_tags)),
        is_shaped: netlink
            .qdiscs(link.index)?
            .iter()
            .any(|qdisc| !PLAIN_QDISCS.contains(&qdisc.kind.as_str())),
    })
}

impl Firewall {
    pub fn read(netlink: &Netlink, link: &Link) -> Self {
        Self {
            nftables: reading(firewall::nftables_chains()),
            polled: reading(read_polled(netlink, link)),
        }
    }

    /// Until the next [`Self::read_nftables`], they could apply to anything.
    pub fn forget_nftables(&mut self) {
        self.nftables = Err("a change of the nftables rules".into());
    }

    pub fn read_nftables(&mut self) {
        self.nftables = reading(firewall::nftables_chains());
    }

    /// Reads what the kernel sends no word of, and says whether it has changed.
    pub fn poll(&mut self, netlink: &Netlink, link: &Link) -> bool {
        let polled = reading(read_polled(netlink, link));
        let has_changed = polled != self.polled;
        self.polled = polled;
        has_changed
    }

    /// `addresses` are those that the socket would be accelerated on.
    pub fn judge(&self, facts: &Facts, addresses: &[IpAddr], link: &Link) -> Verdict {
        let (nftables, polled) = match (&self.nftables, &self.polled) {
            (Ok(nftables), Ok(polled)) => (nftables, polled),
            (Err(why), _) | (_, Err(why)) => {
                return Verdict {
                    bypassed: Some(why.clone()),
                    sends_through_kernel: true,
                };
            }
        };
        let chains: Vec<&Chain> = nftables.iter().chain(&polled.legacy).collect();
        let mut filter = None;
        let mut translation = None;
        for &address in addresses {
            let receiving = Packets {
                direction: Hook::Receiving,
                is_ipv6: address.is_ipv6(),
                local: Some(SocketAddr::new(address, facts.local.port())),
                peer: facts.plain_peer(),
                interface: &link.name,
                link_index: link.index,
            };
            for packets in [
                receiving,
                Packets {
                    direction: Hook::Sending,
                    ..receiving
                },
            ] {
                let hits = rules::hits(&chains, packets);
                filter = filter.or(hits.filter);
                translation = translation.or(hits.translation);
            }
            // A packet for any address and port may be translated into one for ours, and its reply
            // has to be translated back.
            translation = translation.or(rules::hits(
                &chains,
                Packets {
                    local: None,
                    ..receiving
                },
            )
            .translation);
        }
        Verdict {
            bypassed: filter.or(translation).or(polled.opaque).map(String::from),
            sends_through_kernel: translation.is_some() || polled.is_shaped,
        }
    }
}
