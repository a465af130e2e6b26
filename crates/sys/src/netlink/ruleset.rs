//! nftables as [`crate::firewall`] describes it, and the other filters that netlink tells of.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use netlink_packet_core::NlasIterator;
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_XFRM};

use super::nftables::{
    self, CHAIN_HOOK, GET_CHAIN, GET_RULE, NFGENMSG, RULE_CHAIN, RULE_EXPRESSIONS, RULE_HANDLE,
    big_endian, inside,
};
use super::query::{TCMSG, attribute, text};
use super::{Netlink, has_family};
use crate::firewall::{Chain, Field, Hook, Rule, Step, Test, extensions};

/// What an expression has put in a register, if it is anything that we follow.
type Registers = HashMap<u64, (Field, Option<Vec<u8>>)>;

/// The attributes of one expression.
struct Expression(Vec<u8>);

impl Expression {
    fn bytes(&self, path: &[u16]) -> Option<Vec<u8>> {
        inside(&self.0, path)
    }

    fn number(&self, kind: u16) -> Option<u64> {
        self.bytes(&[kind]).map(big_endian)
    }

    /// A constant, which is nested once more.
    fn value(&self, kind: u16) -> Option<Vec<u8>> {
        self.bytes(&[kind, 1])
    }

    fn meta_field(&self) -> Option<Field> {
        Some(match self.number(2)? as i32 {
            libc::NFT_META_PROTOCOL => Field::EthernetType,
            libc::NFT_META_IIF => Field::InIndex,
            libc::NFT_META_OIF => Field::OutIndex,
            libc::NFT_META_IIFNAME => Field::InName,
            libc::NFT_META_OIFNAME => Field::OutName,
            libc::NFT_META_NFPROTO => Field::Family,
            libc::NFT_META_L4PROTO => Field::Protocol,
            _ => return None,
        })
    }

    fn payload_field(&self) -> Option<Field> {
        let offset = self.number(3)? as usize;
        match self.number(2)? as i32 {
            libc::NFT_PAYLOAD_NETWORK_HEADER => Some(Field::Network(offset)),
            libc::NFT_PAYLOAD_TRANSPORT_HEADER => Some(Field::Transport(offset)),
            _ => None,
        }
    }

    /// Of `bitwise`: its source under a mask, if that is all that it does.
    fn masked(&self, registers: &Registers) -> Option<(Field, Option<Vec<u8>>)> {
        let (field, None) = registers.get(&self.number(1)?)? else {
            return None;
        };
        let is_only_a_mask = self.value(5)?.iter().all(|&byte| byte == 0);
        is_only_a_mask.then_some((*field, Some(self.value(4)?)))
    }

    fn test(
        &self,
        registers: &Registers,
        low: Vec<u8>,
        high: Vec<u8>,
        is_inverted: bool,
    ) -> Option<Step> {
        let (field, mask) = registers.get(&self.number(1)?)?.clone();
        Some(Step::Test(Test {
            field,
            mask,
            low,
            high,
            is_inverted,
        }))
    }

    fn comparison(&self, registers: &Registers) -> Option<Step> {
        let value = self.value(3)?;
        let [lowest, highest] = [0, 0xff].map(|byte| vec![byte; value.len()]);
        match self.number(2)? as i32 {
            libc::NFT_CMP_EQ => self.test(registers, value.clone(), value, false),
            libc::NFT_CMP_NEQ => self.test(registers, value.clone(), value, true),
            libc::NFT_CMP_LT => self.test(registers, value, highest, true),
            libc::NFT_CMP_LTE => self.test(registers, lowest, value, false),
            libc::NFT_CMP_GT => self.test(registers, lowest, value, true),
            libc::NFT_CMP_GTE => self.test(registers, value, highest, false),
            _ => None,
        }
    }

    fn range(&self, registers: &Registers) -> Option<Step> {
        self.test(
            registers,
            self.value(3)?,
            self.value(4)?,
            self.number(2)? != 0,
        )
    }

    /// Of `immediate`. `None` if it only loads a constant.
    fn verdict(&self) -> Option<Step> {
        let code = big_endian(self.bytes(&[2, 2, 1])?) as i32;
        let chain = self.bytes(&[2, 2, 2]).map(text);
        Some(match (code, chain) {
            (libc::NF_ACCEPT, _) => Step::Accept,
            (libc::NFT_RETURN, _) => Step::Return,
            (libc::NFT_JUMP, Some(chain)) => Step::Jump(chain),
            (libc::NFT_GOTO, Some(chain)) => Step::Goto(chain),
            _ => Step::Act,
        })
    }

    /// The name and the structure of an iptables match or target.
    fn extension(&self) -> (String, Vec<u8>) {
        (
            self.bytes(&[1]).map(text).unwrap_or_default(),
            self.bytes(&[3]).unwrap_or_default(),
        )
    }

    fn steps(&self, name: &str, registers: &mut Registers) -> Vec<Step> {
        // The attribute that names the register which it writes, and what it puts there.
        let (destination, loaded) = match name {
            "cmp" => return vec![self.comparison(registers).unwrap_or(Step::Unknown)],
            "range" => return vec![self.range(registers).unwrap_or(Step::Unknown)],
            "match" => return extensions::of_match(&self.extension()),
            "target" => return extensions::of_target(&self.extension().0),
            "nat" | "redir" | "tproxy" | "masq" => return vec![Step::Translate],
            "counter" | "last" | "notrack" => return Vec::new(),
            "limit" | "quota" | "connlimit" => return vec![Step::Unknown],
            // Without a destination it is a set. With register 0, the set holds verdicts.
            "lookup" if self.number(3).is_none() => return vec![Step::Unknown],
            "immediate" if self.number(1) == Some(0) => return Vec::from_iter(self.verdict()),
            "meta" => (1, self.meta_field().map(|field| (field, None))),
            "payload" => (1, self.payload_field().map(|field| (field, None))),
            "bitwise" => (2, self.masked(registers)),
            "immediate" | "ct" | "exthdr" | "fib" | "rt" | "numgen" => (1, None),
            "byteorder" | "hash" | "socket" => (2, None),
            "lookup" => (3, None),
            _ => return vec![Step::Act],
        };
        // One that writes no register changes the packet.
        let Some(register @ 1..) = self.number(destination) else {
            return vec![Step::Act];
        };
        // Registers overlap, so only the latest is trusted.
        registers.clear();
        match loaded {
            Some(loaded) => {
                registers.insert(register, loaded);
                Vec::new()
            }
            // Such a load can also end the rule.
            None => vec![Step::Unknown],
        }
    }
}

fn parse_rule(body: &[u8]) -> Option<([String; 3], Rule)> {
    let path = nftables::path(body, RULE_CHAIN)?;
    let handle = big_endian(attribute(body, NFGENMSG, RULE_HANDLE)?);
    let expressions = attribute(body, NFGENMSG, RULE_EXPRESSIONS).unwrap_or_default();
    let mut registers = Registers::new();
    let mut steps = Vec::new();
    for found in NlasIterator::new(&expressions[..]).map_while(Result::ok) {
        let name = inside(found.value(), &[1]).map(text).unwrap_or_default();
        let expression = Expression(inside(found.value(), &[2]).unwrap_or_default());
        steps.extend(expression.steps(&name, &mut registers));
    }
    let name = format!(
        "the rule with handle {handle} in the nftables chain `{}`",
        path.join(" ")
    );
    Some((path, Rule { name, steps }))
}

/// The interfaces that a chain on the ingress or egress hook is limited to.
fn devices(body: &[u8]) -> Vec<String> {
    const ONE: u16 = 3;
    const SEVERAL: u16 = 4;
    let hook = attribute(body, NFGENMSG, CHAIN_HOOK).unwrap_or_default();
    let several = inside(&hook, &[SEVERAL]).unwrap_or_default();
    let listed = NlasIterator::new(&several[..])
        .map_while(Result::ok)
        .map(|device| device.value().to_vec());
    listed.chain(inside(&hook, &[ONE])).map(text).collect()
}

fn parse_chain(body: &[u8]) -> Option<([String; 3], Chain)> {
    let found = nftables::chain(body)?;
    let [family, table, name] = &found.path;
    let versions = match family.as_str() {
        "ip" => [true, false],
        "ip6" => [false, true],
        "inet" | "netdev" => [true, true],
        _ => return None,
    };
    let hook = match found.hook {
        Some("ingress" | "prerouting" | "input") => Some(Hook::Receiving),
        Some("output" | "postrouting" | "egress") => Some(Hook::Sending),
        _ => None,
    };
    let policy = format!(
        "the policy of the nftables chain `{}`",
        found.path.join(" ")
    );
    let chain = Chain {
        table: format!("{family} {table}"),
        name: name.clone(),
        versions,
        hook,
        devices: devices(body),
        dropping_policy: found.drops_by_default.then_some(policy),
        rules: Vec::new(),
    };
    Some((found.path, chain))
}

/// A kernel that was built without a kind of filter has none of them.
fn none_if_absent(dumped: io::Result<Vec<Vec<u8>>>) -> io::Result<Vec<Vec<u8>>> {
    match dumped.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::EPROTONOSUPPORT | libc::EOPNOTSUPP | libc::EINVAL)) => Ok(Vec::new()),
        _ => dumped,
    }
}

pub fn nftables_chains() -> io::Result<Vec<Chain>> {
    let dump = |kind| {
        none_if_absent(
            Netlink::open_for(NETLINK_NETFILTER)
                .and_then(|netlink| netlink.dump_raw(kind, &[0; NFGENMSG])),
        )
    };
    let mut chains: HashMap<[String; 3], Chain> = dump(GET_CHAIN)?
        .iter()
        .filter_map(|body| parse_chain(body))
        .collect();
    for (path, rule) in dump(GET_RULE)?.iter().filter_map(|body| parse_rule(body)) {
        if let Some(chain) = chains.get_mut(&path) {
            chain.rules.push(rule);
        }
    }
    let mut chains: Vec<Chain> = chains.into_values().collect();
    chains.sort_by(|one, other| (&one.table, &one.name).cmp(&(&other.table, &other.name)));
    Ok(chains)
}

/// Policies of single sockets, such as those of an IKE daemon, count too.
pub(crate) fn has_ipsec_policy() -> io::Result<bool> {
    const XFRM_MSG_GETPOLICY: u16 = 0x15;
    static HAS_TRIED: AtomicBool = AtomicBool::new(false);
    if HAS_TRIED.swap(true, Ordering::Relaxed) && !has_family(NETLINK_XFRM) {
        return Ok(false);
    }
    let dumped = Netlink::open_for(NETLINK_XFRM)
        .and_then(|netlink| netlink.dump_raw(XFRM_MSG_GETPOLICY, &[]));
    Ok(!none_if_absent(dumped)?.is_empty())
}

impl Netlink {
    /// Whether any of its qdiscs has a filter, in either direction.
    pub(crate) fn has_tc_filter(&self, link_index: u32) -> io::Result<bool> {
        const INGRESS: u32 = 0xffff_fff2;
        const EGRESS: u32 = 0xffff_fff3;
        let handles = self
            .qdiscs(link_index)?
            .into_iter()
            .map(|qdisc| qdisc.handle);
        for parent in handles.chain([INGRESS, EGRESS]) {
            let header: [u32; TCMSG / 4] = [0, link_index, 0, parent, 0];
            let header = header.map(u32::to_ne_bytes);
            if !none_if_absent(self.dump_raw(libc::RTM_GETTFILTER, header.as_flattened()))?
                .is_empty()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
