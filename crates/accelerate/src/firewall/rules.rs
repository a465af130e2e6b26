//! Follows a socket's packets through the chains, with what is known of all of them.
//!
//! A test that depends on anything else could go either way, and both ways are followed.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use shortwire_sys::firewall::{Chain, Field, Hook, Step, Test};

const UDP: u8 = 17;
const NAME_BYTES: usize = 16;

/// The packets of one socket and one of its addresses, in one direction.
#[derive(Clone, Copy, Debug)]
pub struct Packets<'a> {
    pub direction: Hook,
    pub is_ipv6: bool,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub interface: &'a str,
    pub link_index: u32,
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// A header of which some parts are known, each given with its offset.
fn partly_known(parts: &[(usize, Option<Vec<u8>>)], offset: usize, len: usize) -> Option<Vec<u8>> {
    let byte = |at: usize| {
        parts
            .iter()
            .find_map(|(start, bytes)| bytes.as_ref()?.get(at.checked_sub(*start)?).copied())
    };
    (offset..offset + len).map(byte).collect()
}

impl Packets<'_> {
    fn field(&self, field: Field, len: usize) -> Option<Vec<u8>> {
        let is_receiving = self.direction == Hook::Receiving;
        let [source, destination] = if is_receiving {
            [self.peer, self.local]
        } else {
            [self.local, self.peer]
        };
        let ip = |end: Option<SocketAddr>| Some(octets(end?.ip()));
        let port = |end: Option<SocketAddr>| Some(end?.port().to_be_bytes().into());
        let mut bytes = match field {
            Field::Network(offset) => {
                let [protocol_at, source_at, destination_at] = if self.is_ipv6 {
                    [6, 8, 24]
                } else {
                    [9, 12, 16]
                };
                let parts = [
                    (protocol_at, Some(vec![UDP])),
                    (source_at, ip(source)),
                    (destination_at, ip(destination)),
                ];
                return partly_known(&parts, offset, len);
            }
            Field::Transport(offset) => {
                return partly_known(&[(0, port(source)), (2, port(destination))], offset, len);
            }
            Field::Protocol => vec![UDP],
            Field::Family => vec![if self.is_ipv6 {
                libc::NFPROTO_IPV6
            } else {
                libc::NFPROTO_IPV4
            } as u8],
            Field::EthernetType => if self.is_ipv6 {
                [0x86, 0xdd]
            } else {
                [0x08, 0x00]
            }
            .into(),
            Field::InName if is_receiving => self.interface.into(),
            Field::OutName if !is_receiving => self.interface.into(),
            Field::InIndex if is_receiving => self.link_index.to_ne_bytes().into(),
            Field::OutIndex if !is_receiving => self.link_index.to_ne_bytes().into(),
            Field::InName | Field::OutName | Field::InIndex | Field::OutIndex => return None,
        };
        bytes.resize(NAME_BYTES, 0);
        bytes.get(..len).map(Vec::from)
    }

    /// `None` if it holds for some of them only, or if we can't tell.
    fn pass(&self, test: &Test) -> Option<bool> {
        let len = test.low.len();
        let mask = test.mask.clone().unwrap_or(vec![0xff; len]);
        let takes_any_value = test.low.iter().all(|&byte| byte == 0)
            && test.high.iter().zip(&mask).all(|(high, mask)| high >= mask);
        if takes_any_value {
            return Some(!test.is_inverted);
        }
        let value: Vec<u8> = self
            .field(test.field, len)?
            .iter()
            .zip(mask)
            .map(|(byte, mask)| byte & mask)
            .collect();
        Some((test.low <= value && value <= test.high) != test.is_inverted)
    }
}

/// The first rule of each kind that could act on the packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hits<'a> {
    pub filter: Option<&'a str>,
    pub translation: Option<&'a str>,
}

struct Walk<'a, 'p> {
    packets: Packets<'p>,
    chains: HashMap<(&'a str, &'a str), &'a Chain>,
    /// Whether a packet can come back from a chain that was walked already.
    walked: HashMap<(&'a str, &'a str), bool>,
    hits: Hits<'a>,
}

impl<'a> Walk<'a, '_> {
    fn jump(&mut self, from: &'a Chain, name: &'a str) -> bool {
        let key = (from.table.as_str(), name);
        if let Some(&may_return) = self.walked.get(&key) {
            return may_return;
        }
        // Rules that changed while they were read could form a loop.
        self.walked.insert(key, true);
        let may_return = self
            .chains
            .get(&key)
            .copied()
            .is_none_or(|chain| self.walk(chain));
        self.walked.insert(key, may_return);
        may_return
    }

    /// Says whether a packet can leave the chain without a verdict.
    fn walk(&mut self, chain: &'a Chain) -> bool {
        let mut may_return = false;
        for rule in &chain.rules {
            let mut is_certain = true;
            for step in &rule.steps {
                let mut leaves_chain = false;
                match step {
                    Step::Test(test) => match self.packets.pass(test) {
                        Some(true) => {}
                        Some(false) => break,
                        None => is_certain = false,
                    },
                    Step::Unknown => is_certain = false,
                    Step::Act => self.hits.filter = self.hits.filter.or(Some(&rule.name)),
                    Step::Translate => {
                        self.hits.translation = self.hits.translation.or(Some(&rule.name))
                    }
                    Step::Accept => leaves_chain = true,
                    Step::Jump(name) => leaves_chain = !self.jump(chain, name),
                    Step::Return => (may_return, leaves_chain) = (true, true),
                    Step::Goto(name) => {
                        (may_return, leaves_chain) = (self.jump(chain, name) || may_return, true)
                    }
                }
                if leaves_chain && is_certain {
                    return may_return;
                }
            }
        }
        true
    }
}

pub fn hits<'a>(chains: &[&'a Chain], packets: Packets<'_>) -> Hits<'a> {
    let by_name = chains
        .iter()
        .map(|&chain| ((chain.table.as_str(), chain.name.as_str()), chain));
    let mut walk = Walk {
        packets,
        chains: by_name.collect(),
        walked: HashMap::new(),
        hits: Hits::default(),
    };
    for chain in chains {
        // A name that ends in `*` stands for all that start with the rest.
        let is_ours = |device: &String| packets.interface.starts_with(device.trim_end_matches('*'));
        let sees_them = chain.hook == Some(packets.direction)
            && chain.versions[usize::from(packets.is_ipv6)]
            && (chain.devices.is_empty() || chain.devices.iter().any(is_ours));
        if sees_them && walk.walk(chain) {
            walk.hits.filter = walk.hits.filter.or(chain.dropping_policy.as_deref());
        }
    }
    walk.hits
}

#[cfg(test)]
mod tests {
    use shortwire_sys::firewall::Rule;

    use super::*;

    fn port(offset: usize, port: u16) -> Step {
        let value = port.to_be_bytes().to_vec();
        Step::Test(Test {
            field: Field::Transport(offset),
            mask: None,
            low: value.clone(),
            high: value,
            is_inverted: false,
        })
    }

    /// The rule or policy that could stop a packet to port 53, in a chain that drops by default.
    fn hit(input: &[&[Step]], other: &[&[Step]]) -> Option<String> {
        let chain = |name: &str, rules: &[&[Step]]| {
            let rule = |(place, steps): (usize, &&[Step])| Rule {
                name: format!("{name} {place}"),
                steps: steps.to_vec(),
            };
            Chain {
                name: name.into(),
                versions: [true; 2],
                rules: rules.iter().enumerate().map(rule).collect(),
                ..Chain::default()
            }
        };
        let input = Chain {
            hook: Some(Hook::Receiving),
            dropping_policy: Some("policy".into()),
            ..chain("input", input)
        };
        let local = "192.0.2.1:53".parse().ok();
        let packets = Packets {
            direction: Hook::Receiving,
            is_ipv6: false,
            local,
            peer: None,
            interface: "eth0",
            link_index: 2,
        };
        hits(&[&input, &chain("other", other)], packets)
            .filter
            .map(String::from)
    }

    #[test]
    fn only_an_accept_that_is_certain_ends_the_walk() {
        assert_eq!(
            hit(&[&[port(2, 53), Step::Accept], &[Step::Act]], &[]),
            None
        );
        assert_eq!(hit(&[&[port(2, 54), Step::Accept]], &[]).unwrap(), "policy");
        assert_eq!(hit(&[&[port(0, 53), Step::Accept]], &[]).unwrap(), "policy");
        assert_eq!(
            hit(&[&[Step::Unknown, Step::Act], &[Step::Accept]], &[]).unwrap(),
            "input 0"
        );
        assert_eq!(
            hit(
                &[&[Step::Unknown, port(2, 54), Step::Act], &[Step::Accept]],
                &[]
            ),
            None
        );
    }

    #[test]
    fn a_jump_comes_back_and_a_goto_does_not() {
        let [jump, goto] = [Step::Jump, Step::Goto].map(|step| [step("other".into())]);
        assert_eq!(hit(&[&jump], &[&[Step::Accept]]), None);
        assert_eq!(
            hit(&[&jump, &[Step::Accept]], &[&[Step::Return], &[Step::Act]]),
            None
        );
        assert_eq!(hit(&[&goto, &[Step::Accept]], &[]).unwrap(), "policy");
        assert_eq!(
            hit(&[&jump], &[&[Step::Unknown, Step::Return], &[Step::Accept]]).unwrap(),
            "policy"
        );
        assert_eq!(hit(&[&jump], &[&jump, &[Step::Act]]).unwrap(), "other 1");
    }
}
