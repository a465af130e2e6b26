//! Which socket the kernel would give a packet to (`__udp4_lib_lookup`), worked out for every
//! address and peer in advance. Where we can't be sure, the kernel gets the packet.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use shortwire_sys::divert::{Key, MAX_TARGET_LANES};

use crate::facts::Facts;
use crate::tables::Listed;

/// What we know of a socket of the program's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ours {
    pub slot: usize,
    /// Nothing about it or its traffic needs the kernel.
    pub is_fit: bool,
    pub was_read: bool,
    pub is_v6_only: bool,
    pub is_bound_to_link: bool,
    pub shares_port: bool,
    pub takes_all_groups: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub local: SocketAddr,
    pub peer: Option<SocketAddr>,
    pub ours: Option<Ours>,
}

impl Candidate {
    pub fn foreign(listed: &Listed) -> Self {
        Self {
            local: listed.local,
            peer: listed.peer,
            ours: None,
        }
    }

    pub fn own(slot: usize, facts: &Facts, is_fit: bool, was_read: bool) -> Self {
        let ours = Ours {
            slot,
            is_fit,
            was_read,
            is_v6_only: facts.is_v6_only(),
            is_bound_to_link: facts.link_index != 0,
            shares_port: facts.shares_port,
            takes_all_groups: facts.takes_all_groups,
        };
        Self {
            local: SocketAddr::new(facts.ip(), facts.local.port()),
            peer: facts.plain_peer(),
            ours: Some(ours),
        }
    }

    /// A foreign wildcard of IPv6 may take IPv4 too.
    pub fn takes(&self, address: IpAddr) -> bool {
        match self.local.ip() {
            own if !own.is_unspecified() => own == address,
            IpAddr::V4(_) => address.is_ipv4(),
            IpAddr::V6(_) => address.is_ipv6() || !self.ours.is_some_and(|ours| ours.is_v6_only),
        }
    }
}

/// For each key, the slots that share its packets. With none, the kernel gets them.
pub type Plan = BTreeMap<Key, Vec<usize>>;

/// Of the sockets that match a packet equally by address and peer.
fn winners(matching: &[&Candidate]) -> Option<Vec<Ours>> {
    let score = |candidate: &Candidate| {
        let ours = candidate.ours?;
        Some((
            u8::from(candidate.local.is_ipv4()) + 4 * u8::from(ours.is_bound_to_link),
            ours,
        ))
    };
    let mut scored: Vec<(u8, Ours)> = matching
        .iter()
        .map(|candidate| score(candidate))
        .collect::<Option<_>>()?;
    let best = scored.iter().map(|(score, _)| *score).max()?;
    scored.retain(|(score, _)| *score == best);
    let is_one_group =
        matching[0].peer.is_none() && scored.iter().all(|(_, ours)| ours.shares_port);
    (scored.len() == 1 || is_one_group).then(|| scored.into_iter().map(|(_, ours)| ours).collect())
}

/// A worker may sleep until its first packet, so one that has read speaks for its whole group.
fn slots_if_ready(sockets: Option<Vec<Ours>>) -> Vec<usize> {
    let is_ready = |sockets: &Vec<Ours>| {
        sockets.len() <= MAX_TARGET_LANES
            && sockets.iter().all(|ours| ours.is_fit)
            && sockets.iter().any(|ours| ours.was_read)
    };
    sockets
        .filter(is_ready)
        .unwrap_or_default()
        .iter()
        .map(|ours| ours.slot)
        .collect()
}

fn plan_unicast(plan: &mut Plan, key: Key, mut takers: Vec<&Candidate>) {
    // A connected socket always has an address of its own.
    let peers: BTreeSet<SocketAddr> = takers.iter().filter_map(|taker| taker.peer).collect();
    let mut keys = Plan::new();
    for peer in peers {
        let connected: Vec<&Candidate> = takers
            .iter()
            .copied()
            .filter(|taker| taker.peer == Some(peer))
            .collect();
        keys.insert(
            Key {
                peer: Some(peer),
                ..key
            },
            slots_if_ready(winners(&connected)),
        );
    }
    takers.retain(|taker| taker.peer.is_none());
    if takers.iter().any(|taker| taker.local.ip() == key.local) {
        takers.retain(|taker| taker.local.ip() == key.local);
    }
    keys.insert(key, slots_if_ready(winners(&takers)));
    if keys.values().any(|slots| !slots.is_empty()) {
        plan.extend(keys);
    }
}

/// Every socket that matches gets a copy, and a lane can make none.
fn plan_multicast(plan: &mut Plan, key: Key, takers: &[&Candidate]) {
    if let [
        Candidate {
            peer: None,
            ours: Some(ours),
            ..
        },
    ] = takers
        && ours.takes_all_groups
        && let slots @ [_] = &slots_if_ready(Some(vec![*ours]))[..]
    {
        plan.insert(key, slots.to_vec());
    }
}

/// `addresses` are our own, and the groups that we have joined.
pub fn plan(candidates: &[Candidate], addresses: &[IpAddr]) -> Plan {
    let mut by_port: BTreeMap<u16, Vec<&Candidate>> = BTreeMap::new();
    for candidate in candidates {
        by_port
            .entry(candidate.local.port())
            .or_default()
            .push(candidate);
    }
    let mut plan = Plan::new();
    for (port, on_port) in by_port {
        for &local in addresses {
            let key = Key {
                local,
                port,
                peer: None,
            };
            let takers: Vec<&Candidate> = on_port
                .iter()
                .copied()
                .filter(|candidate| candidate.takes(local))
                .collect();
            if local.is_multicast() {
                plan_multicast(&mut plan, key, &takers);
            } else {
                plan_unicast(&mut plan, key, takers);
            }
        }
    }
    plan
}

/// The slot and the queue of each lane of a group. Every socket gets a lane, and so does every
/// queue. Those past the `usual` queues may get no packets, so they only have the same sockets
/// again.
pub fn spread(slots: &[usize], usual: usize, all: usize) -> Vec<(usize, usize)> {
    let count = match slots.len() {
        0 => 0,
        few if few <= usual => all,
        many => many / usual * all + many % usual,
    };
    (0..count.min(MAX_TARGET_LANES))
        .map(|lane| {
            let (round, queue) = (lane / all, lane % all);
            (slots[(round * usual + queue % usual) % slots.len()], queue)
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const READY: Ours = Ours {
        slot: 0,
        is_fit: true,
        was_read: true,
        is_v6_only: false,
        is_bound_to_link: false,
        shares_port: true,
        takes_all_groups: true,
    };

    /// Each socket is `LOCAL` or `LOCAL PEER`, and its slot is its place.
    fn planned(sockets: &[(&str, Option<Ours>)]) -> Vec<String> {
        let candidate = |(slot, (addresses, ours)): (usize, &(&str, Option<Ours>))| {
            let mut addresses = addresses.split(' ').map(|address| address.parse().unwrap());
            Candidate {
                local: addresses.next().unwrap(),
                peer: addresses.next(),
                ours: ours.map(|ours| Ours { slot, ..ours }),
            }
        };
        let candidates: Vec<Candidate> = sockets.iter().enumerate().map(candidate).collect();
        let addresses =
            ["192.0.2.1", "239.1.1.1", "2001:db8::1"].map(|address| address.parse().unwrap());
        let show = |(key, slots): (Key, Vec<usize>)| {
            format!(
                "{}{} {slots:?}",
                key.local,
                key.peer.map_or(String::new(), |peer| format!(" {peer}"))
            )
        };
        plan(&candidates, &addresses)
            .into_iter()
            .map(show)
            .collect()
    }

    #[test]
    fn a_wildcard_gets_every_address_of_its_versions() {
        let all = ["192.0.2.1 [0]", "239.1.1.1 [0]", "2001:db8::1 [0]"];
        assert_eq!(planned(&[("[::]:53", Some(READY))]), all);
        assert_eq!(planned(&[("0.0.0.0:53", Some(READY))]), all[..2]);
        assert_eq!(
            planned(&[(
                "[::]:53",
                Some(Ours {
                    is_v6_only: true,
                    ..READY
                })
            )]),
            all[2..]
        );
    }

    #[test]
    fn the_more_exact_socket_wins_whoever_has_it() {
        let with = |exact| planned(&[("0.0.0.0:53", Some(READY)), ("192.0.2.1:53", exact)]);
        assert_eq!(with(Some(READY)), ["192.0.2.1 [1]", "239.1.1.1 [0]"]);
        assert_eq!(with(None), ["239.1.1.1 [0]"]);
        let both_versions = planned(&[("[::]:53", Some(READY)), ("0.0.0.0:53", Some(READY))]);
        assert_eq!(both_versions, ["192.0.2.1 [1]", "2001:db8::1 [0]"]);
    }

    #[test]
    fn a_connected_socket_keeps_its_peer() {
        let with = |connected| {
            planned(&[
                ("192.0.2.1:53", Some(READY)),
                ("192.0.2.1:53 192.0.2.7:9", connected),
            ])
        };
        assert_eq!(
            with(Some(READY)),
            ["192.0.2.1 [0]", "192.0.2.1 192.0.2.7:9 [1]"]
        );
        assert_eq!(with(None), ["192.0.2.1 [0]", "192.0.2.1 192.0.2.7:9 []"]);
        let alone = planned(&[("192.0.2.1:53 192.0.2.7:9", Some(READY))]);
        assert_eq!(alone, ["192.0.2.1 []", "192.0.2.1 192.0.2.7:9 [0]"]);
    }

    #[test]
    fn a_group_goes_as_one_or_not_at_all() {
        let with = |other| planned(&[("0.0.0.0:53", Some(READY)), ("0.0.0.0:53", other)]);
        assert_eq!(
            with(Some(Ours {
                was_read: false,
                ..READY
            })),
            ["192.0.2.1 [0, 1]"]
        );
        for other in [
            None,
            Some(Ours {
                is_fit: false,
                ..READY
            }),
            Some(Ours {
                shares_port: false,
                ..READY
            }),
        ] {
            assert!(with(other).is_empty());
        }
        assert!(
            planned(&[(
                "0.0.0.0:53",
                Some(Ours {
                    was_read: false,
                    ..READY
                })
            )])
            .is_empty()
        );
    }

    #[test]
    fn every_queue_and_every_socket_has_a_lane() {
        assert_eq!(spread(&[7], 2, 2), [(7, 0), (7, 1)]);
        assert_eq!(spread(&[7, 8], 2, 2), [(7, 0), (8, 1)]);
        assert_eq!(spread(&[7, 8, 9], 2, 2), [(7, 0), (8, 1), (9, 0)]);
        assert_eq!(
            spread(&[7, 8, 9], 2, 4),
            [(7, 0), (8, 1), (7, 2), (8, 3), (9, 0)]
        );
    }
}
