//! The tables of the older iptables backend (`struct ipt_ip` and `struct ip6t_ip6`).

use std::collections::BTreeMap;
use std::{fs, io};

use super::{Chain, Field, Hook, Rule, Step, Test, extensions};
use crate::iptables::{ACCEPT, Entry, TARGET_HEADER, Table};
use crate::text::from_buffer;

const RETURN: i32 = -5;
const NAME_BYTES: usize = 16;
/// In the kernel's order.
const HOOKS: [(&str, Option<Hook>); 5] = [
    ("PREROUTING", Some(Hook::Receiving)),
    ("INPUT", Some(Hook::Receiving)),
    ("FORWARD", None),
    ("OUTPUT", Some(Hook::Sending)),
    ("POSTROUTING", Some(Hook::Sending)),
];

/// Where an entry has what.
struct Layout {
    address_bytes: usize,
    /// Of the source in the packet's header.
    source_offset: usize,
    flags_at: usize,
    /// The flag for a test that we don't follow, of fragments or of the TOS.
    unknown_flag: u8,
    goto_flag: u8,
    matches_at: usize,
}

const V4: Layout = Layout {
    address_bytes: 4,
    source_offset: 12,
    flags_at: 82,
    unknown_flag: 1,
    goto_flag: 2,
    matches_at: 112,
};
const V6: Layout = Layout {
    address_bytes: 16,
    source_offset: 8,
    flags_at: 131,
    unknown_flag: 2,
    goto_flag: 4,
    matches_at: 168,
};

/// The name and the structure of a match or a target.
fn extension(bytes: &[u8]) -> (String, Vec<u8>) {
    (
        from_buffer(&bytes[2..TARGET_HEADER - 1]),
        bytes[TARGET_HEADER..].to_vec(),
    )
}

impl Layout {
    /// An entry starts with two addresses and their masks, then two interfaces and theirs, then the
    /// protocol.
    fn tests(&self, entry: &[u8]) -> Vec<Step> {
        let inverted = entry[self.flags_at + 1];
        let masked = |field, at: usize, len: usize, inverting_bit: u8| {
            let mask = &entry[at + 2 * len..][..len];
            let value: Vec<u8> = entry[at..]
                .iter()
                .zip(mask)
                .map(|(byte, mask)| byte & mask)
                .collect();
            let is_inverted = inverted & inverting_bit != 0;
            Step::Test(Test {
                field,
                mask: Some(mask.to_vec()),
                low: value.clone(),
                high: value,
                is_inverted,
            })
        };
        let len = self.address_bytes;
        let mut steps = vec![
            masked(Field::Network(self.source_offset), 0, len, 0x08),
            masked(Field::Network(self.source_offset + len), len, len, 0x10),
            masked(Field::InName, 4 * len, NAME_BYTES, 0x01),
            masked(Field::OutName, 4 * len + NAME_BYTES, NAME_BYTES, 0x02),
        ];
        let at = 4 * len + 4 * NAME_BYTES;
        if let protocol @ 1.. = u16::from_ne_bytes([entry[at], entry[at + 1]]) as u8 {
            let is_inverted = inverted & 0x40 != 0;
            steps.push(Step::Test(Test {
                field: Field::Protocol,
                mask: None,
                low: vec![protocol],
                high: vec![protocol],
                is_inverted,
            }));
        }
        if entry[self.flags_at] & self.unknown_flag != 0 {
            steps.push(Step::Unknown);
        }
        steps
    }

    /// A chain goes by the offset of its first rule, which is what a jump names.
    fn steps(&self, entry: &Entry<'_>) -> Vec<Step> {
        let mut steps = self.tests(entry.before_target);
        let mut matches = &entry.before_target[self.matches_at..];
        while let Some(&size) = matches.first_chunk() {
            let (found, rest) = matches.split_at(u16::from_ne_bytes(size).into());
            steps.extend(extensions::of_match(&extension(found)));
            matches = rest;
        }
        let (target, data) = extension(entry.target);
        let is_goto = entry.before_target[self.flags_at] & self.goto_flag != 0;
        match data
            .first_chunk()
            .copied()
            .map(i32::from_ne_bytes)
            .filter(|_| target.is_empty())
        {
            None => steps.extend(extensions::of_target(&target)),
            Some(ACCEPT) => steps.push(Step::Accept),
            Some(RETURN) => steps.push(Step::Return),
            Some(..0) => steps.push(Step::Act),
            // It only counts.
            Some(offset) if offset as usize == entry.next => {}
            Some(offset) if is_goto => steps.push(Step::Goto(offset.to_string())),
            Some(offset) => steps.push(Step::Jump(offset.to_string())),
        }
        steps
    }
}

fn chains_of(name: &str, is_ipv6: bool) -> io::Result<Vec<Chain>> {
    let table = Table::read(name, is_ipv6)?;
    let (layout, command) = if is_ipv6 {
        (V6, "ip6tables-legacy")
    } else {
        (V4, "iptables-legacy")
    };
    let mut starts: BTreeMap<usize, (String, Option<Hook>)> = BTreeMap::new();
    for (hook, offset) in table.hook_offsets() {
        starts.insert(offset, (HOOKS[hook].0.into(), HOOKS[hook].1));
    }
    let mut chains: Vec<Chain> = Vec::new();
    let mut label = String::new();
    let mut at = 0;
    while let Some(entry) = table.entry(at) {
        if let Some((chain_name, hook)) = starts.remove(&at) {
            label = format!("the chain {chain_name} of `{command} -t {name}`");
            chains.push(Chain {
                table: format!("{command} {name}"),
                name: at.to_string(),
                versions: [!is_ipv6, is_ipv6],
                hook,
                ..Chain::default()
            });
        }
        let (target, data) = extension(entry.target);
        // Such an entry holds the name of the chain that follows it.
        if target == "ERROR" {
            starts.insert(entry.next, (from_buffer(&data), None));
        } else if let Some(chain) = chains.last_mut() {
            let steps = layout.steps(&entry);
            if !table.is_policy(at) {
                chain.rules.push(Rule {
                    name: format!("rule {} in {label}", chain.rules.len() + 1),
                    steps,
                });
            } else if steps.contains(&Step::Act) {
                chain.dropping_policy = Some(format!("the policy of {label}"));
            }
        }
        at = entry.next;
    }
    Ok(chains)
}

/// Asking for a table that isn't listed would create it.
pub fn legacy_chains() -> io::Result<Vec<Chain>> {
    let mut chains = Vec::new();
    for (list, is_ipv6) in [("ip_tables_names", false), ("ip6_tables_names", true)] {
        let names = match fs::read_to_string(format!("/proc/thread-self/net/{list}")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            other => other?,
        };
        for name in names.lines() {
            chains.extend(chains_of(name, is_ipv6)?);
        }
    }
    Ok(chains)
}
