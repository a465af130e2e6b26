//! A range of source addresses, and which of them the flows get.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::ParseError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prefix(IpNet);

impl FromStr for Prefix {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim();
        let net = text
            .parse::<IpNet>()
            .or(text.parse::<IpAddr>().map(IpNet::from));
        match net {
            Ok(net) if net.prefix_len() > 0 => Ok(Self(net.trunc())),
            _ => Err(ParseError(
                "write one address, or a prefix such as 198.19.0.0/16 or 2001:2:0:1::/64".into(),
            )),
        }
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A fixed, well mixed number for each `seed`, so that runs can be repeated.
fn scramble(seed: u128) -> u128 {
    const ODD: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835;
    let mixed = (seed + 1).wrapping_mul(ODD);
    (mixed ^ mixed >> 64).wrapping_mul(ODD).rotate_left(64)
}

impl Prefix {
    pub fn network(self) -> IpAddr {
        self.0.network()
    }

    pub fn length(self) -> u8 {
        self.0.prefix_len()
    }

    pub fn contains(self, ip: IpAddr) -> bool {
        self.0.contains(&ip)
    }

    fn size(self) -> u128 {
        1 << (self.0.max_prefix_len() - self.0.prefix_len())
    }

    /// How many addresses can be used. The first and the last of a network mean something else.
    pub fn usable(self) -> usize {
        let size = self.size();
        let usable = if size > 2 { size - 2 } else { size };
        usable.try_into().unwrap_or(usize::MAX)
    }

    fn at(self, offset: u128) -> IpAddr {
        match self.network() {
            IpAddr::V4(first) => Ipv4Addr::from_bits(first.to_bits() + offset as u32).into(),
            IpAddr::V6(first) => Ipv6Addr::from_bits(first.to_bits() + offset).into(),
        }
    }

    /// Up to `wanted` different addresses, in as many different networks as the prefix allows.
    pub fn spread(self, wanted: usize) -> Vec<IpAddr> {
        let count = wanted.min(self.usable()).max(1) as u128;
        let blocks = count.next_power_of_two();
        let block_size = self.size() / blocks;
        let offset = |index: u128| {
            if block_size < 4 {
                return u128::from(self.size() > 2) + index * self.usable() as u128 / count;
            }
            index * blocks / count * block_size + 1 + scramble(index) % (block_size - 2)
        };
        (0..count).map(|index| self.at(offset(index))).collect()
    }

    /// The part of generator `index`, if there is one for each of `generators`.
    pub fn part(self, index: usize, generators: usize) -> Option<Self> {
        let more_bits = generators.next_power_of_two().ilog2() as u8;
        self.0
            .subnets(self.length() + more_bits)
            .ok()?
            .nth(index)
            .map(Self)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;

    fn prefix(text: &str) -> Prefix {
        text.parse().unwrap()
    }

    #[test]
    fn each_of_250_flows_gets_a_network_of_its_own() {
        let network = |ip: &IpAddr| {
            IpNet::new(*ip, if ip.is_ipv4() { 24 } else { 56 })
                .unwrap()
                .trunc()
        };
        for text in ["198.19.7.7/16", "2001:2::/48"] {
            let networks: HashSet<IpNet> = prefix(text).spread(250).iter().map(network).collect();
            assert_eq!(networks.len(), 250);
        }
    }

    #[test]
    fn generators_get_parts_that_do_not_overlap() {
        assert_eq!(
            prefix("10.0.0.0/8").part(2, 3),
            Some(prefix("10.128.0.0/10"))
        );
        assert_eq!(prefix("10.0.0.1").part(0, 1), Some(prefix("10.0.0.1/32")));
        assert_eq!(prefix("10.0.0.1").part(0, 2), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn addresses_differ_and_stay_inside(host_bits in 0u8..128, wanted in 1usize..600, is_v4: bool) {
            let prefix = match is_v4 {
                true => prefix(&format!("255.255.255.255/{}", 32 - host_bits % 32)),
                false => prefix(&format!("ffff::ffff/{}", 128 - host_bits)),
            };
            let addresses: HashSet<IpAddr> = prefix.spread(wanted).into_iter().collect();
            prop_assert_eq!(addresses.len(), wanted.min(prefix.usable()));
            prop_assert!(addresses.iter().all(|&ip| prefix.contains(ip)));
            let ends = [prefix.0.network(), prefix.0.broadcast()];
            prop_assert!(prefix.size() <= 2 || !ends.iter().any(|end| addresses.contains(end)));
        }
    }
}
