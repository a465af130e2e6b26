//! How a NIC picks a packet's queue: the RSS table, the hashed fields and ntuple rules.

use std::io;
use std::net::IpAddr;

use super::Device;

const GET_HASH_FIELDS: u32 = 0x29;
const SET_HASH_FIELDS: u32 = 0x2a;
const GET_RSS_QUEUES: u32 = 0x2d;
const GET_RULE_COUNT: u32 = 0x2e;
const GET_RULE: u32 = 0x2f;
const GET_ALL_RULES: u32 = 0x30;
const DELETE_RULE: u32 = 0x31;
const INSERT_RULE: u32 = 0x32;
const GET_TABLE: u32 = 0x38;
const SET_TABLE: u32 = 0x39;

pub const FLOW_TYPES: [(&str, u32); 4] = [
    ("tcp4", 0x01),
    ("udp4", 0x02),
    ("tcp6", 0x05),
    ("udp6", 0x06),
];
/// The letters of `ethtool -N`, with their bits.
pub const HASH_FIELDS: [(char, u32); 7] = [
    ('m', 2),
    ('v', 4),
    ('t', 8),
    ('s', 16),
    ('d', 32),
    ('f', 64),
    ('n', 128),
];

// `struct ethtool_rxnfc` in words. A test checks these against the kernel's header.
const RXNFC_WORDS: usize = 48;
const DATA: usize = 2;
const FLOW_TYPE: usize = 4;
const HEADER: usize = 5;
const MASK: usize = 23;
const RING_COOKIE: usize = 42;
const LOCATION: usize = 44;
const RULE_COUNT: usize = 46;
const RULE_LOCATIONS: usize = 47;
/// Flags beside the flow type.
const EXTENSIONS: u32 = 0xe000_0000;
const FLOW_RSS: u32 = 0x2000_0000;
/// `RX_CLS_LOC_SPECIAL`, a flag beside the size of the driver's table of rules, and
/// `RX_CLS_LOC_ANY`.
const DRIVER_PICKS_LOCATION: u32 = 0x8000_0000;
const ANY_LOCATION: u32 = u32::MAX;

/// An ntuple rule. A field that it doesn't look at is `None`, as are all for a flow type that we
/// don't know.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FlowRule {
    pub flow_type: Option<&'static str>,
    pub source: Option<IpAddr>,
    pub destination: Option<IpAddr>,
    pub source_port: Option<u16>,
    pub destination_port: Option<u16>,
    /// `None` drops the packet.
    pub queue: Option<u32>,
}

/// A rule as the driver has it, without its location.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoredRule {
    Plain(FlowRule),
    /// The words of one that [`FlowRule`] can't hold whole.
    Raw(Vec<u32>),
}

/// The bytes of an address in a flow type such as `udp4`.
fn address_width(flow_type: &str) -> usize {
    if flow_type.ends_with('4') { 4 } else { 16 }
}

impl FlowRule {
    /// The words of `ethtool_rxnfc` to set, each with its index.
    fn encode(&self) -> Vec<(usize, u32)> {
        let (name, code) = FLOW_TYPES
            .into_iter()
            .find(|(name, _)| Some(*name) == self.flow_type)
            .unwrap_or_default();
        let width = address_width(name);
        let mut header = Vec::new();
        let mut mask = Vec::new();
        for ip in [self.source, self.destination] {
            let octets = ip.map_or([0; 16], crate::as_v6);
            header.extend(&octets[16 - width..]);
            mask.resize(header.len(), if ip.is_some() { 0xff } else { 0 });
        }
        for port in [self.source_port, self.destination_port] {
            header.extend(port.unwrap_or(0).to_be_bytes());
            mask.resize(header.len(), if port.is_some() { 0xff } else { 0 });
        }
        let [low, high] = self.queue.map_or([u32::MAX; 2], |queue| [queue, 0]);
        let mut words = vec![
            (FLOW_TYPE, code),
            (RING_COOKIE, low),
            (RING_COOKIE + 1, high),
        ];
        for (start, bytes) in [(HEADER, header), (MASK, mask)] {
            let (chunks, _) = bytes.as_chunks();
            for (index, &chunk) in (start..).zip(chunks) {
                words.push((index, u32::from_ne_bytes(chunk)));
            }
        }
        words
    }

    /// Whether it says all that `words` do, so that it could be put back. A partial mask, a VLAN, a
    /// VF or an RSS context would be lost.
    fn is_all_of(&self, words: &[u32]) -> bool {
        let ours = self.encode();
        let our = |index: usize| {
            ours.iter()
                .find(|(at, _)| *at == index)
                .map_or(0, |(_, word)| *word)
        };
        self.flow_type.is_some()
            && words[FLOW_TYPE] & FLOW_RSS == 0
            && (MASK..MASK + 18)
                .chain([RING_COOKIE + 1])
                .all(|index| words[index] == our(index))
    }

    fn decode(words: &[u32]) -> Self {
        let flow_type = FLOW_TYPES
            .iter()
            .find(|(_, code)| *code == words[FLOW_TYPE] & !EXTENSIONS)
            .map(|(name, _)| *name);
        let cookie = [words[RING_COOKIE], words[RING_COOKIE + 1]];
        let rule = Self {
            flow_type,
            queue: (cookie != [u32::MAX; 2]).then_some(cookie[0]),
            ..Self::default()
        };
        let Some(width) = flow_type.map(address_width) else {
            return rule;
        };
        let [header, mask]: [Vec<u8>; 2] = [HEADER, MASK].map(|at| {
            words[at..at + 13]
                .iter()
                .flat_map(|word| word.to_ne_bytes())
                .collect()
        });
        let field = |at: usize, len: usize| {
            let is_matched = mask[at..at + len].iter().any(|&byte| byte != 0);
            is_matched.then(|| &header[at..at + len])
        };
        let address = |at| crate::ip_from_bytes(field(at, width)?);
        let port = |at| field(at, 2).map(|bytes| u16::from_be_bytes([bytes[0], bytes[1]]));
        Self {
            source: address(0),
            destination: address(width),
            source_port: port(2 * width),
            destination_port: port(2 * width + 2),
            ..rule
        }
    }
}

impl Device {
    /// `fields` are words to set first, and `extra` is room for rule locations.
    fn classify(
        &self,
        command: u32,
        fields: &[(usize, u32)],
        extra: usize,
    ) -> io::Result<Vec<u32>> {
        let mut words = vec![0; RXNFC_WORDS + extra];
        words[0] = command;
        // Where no locations follow, this word is a rule's RSS context.
        words[RULE_COUNT] = extra as u32;
        for &(index, value) in fields {
            words[index] = value;
        }
        // SAFETY: ethtool_rxnfc, followed by as many locations as its count says.
        unsafe { self.request(&mut words) }?;
        Ok(words)
    }

    /// The bits of [`HASH_FIELDS`] for one of [`FLOW_TYPES`].
    pub fn hash_fields(&self, flow_type: u32) -> io::Result<u32> {
        Ok(self.classify(GET_HASH_FIELDS, &[(1, flow_type)], 0)?[DATA])
    }

    /// The queue for each hash value.
    pub fn rss_table(&self) -> io::Result<Vec<u32>> {
        let mut words = vec![GET_TABLE, 0];
        // SAFETY: ethtool_rxfh_indir. With a size of 0 the kernel only sets the size.
        unsafe { self.request(&mut words) }?;
        words.resize(2 + words[1] as usize, 0);
        // SAFETY: the same, with as many entries as its size says.
        unsafe { self.request(&mut words) }?;
        Ok(words.split_off(2))
    }

    pub fn set_hash_fields(&self, flow_type: u32, bits: u32) -> io::Result<()> {
        self.classify(SET_HASH_FIELDS, &[(1, flow_type), (DATA, bits)], 0)
            .map(drop)
    }

    /// An empty table resets it.
    pub fn set_rss_table(&self, table: &[u32]) -> io::Result<()> {
        // SAFETY: ethtool_rxfh_indir, with as many entries as its size says.
        unsafe { self.request(&mut [&[SET_TABLE, table.len() as u32], table].concat()) }
    }

    /// How many receive queues the table may name. It can be fewer than there are.
    pub fn rss_queues(&self) -> io::Result<u32> {
        Ok(self.classify(GET_RSS_QUEUES, &[], 0)?[DATA])
    }

    /// Whether a new rule goes wherever the driver likes.
    pub fn picks_rule_locations(&self) -> io::Result<bool> {
        Ok(self.classify(GET_RULE_COUNT, &[], 0)?[DATA] & DRIVER_PICKS_LOCATION != 0)
    }

    pub fn rule_locations(&self) -> io::Result<Vec<u32>> {
        let count = self.classify(GET_RULE_COUNT, &[], 0)?[RULE_COUNT] as usize;
        if count == 0 {
            return Ok(Vec::new());
        }
        let all = self.classify(GET_ALL_RULES, &[], count)?;
        let listed = count.min(all[RULE_COUNT] as usize);
        Ok(all[RULE_LOCATIONS..][..listed].to_vec())
    }

    pub fn rule(&self, location: u32) -> io::Result<StoredRule> {
        let mut words = self.classify(GET_RULE, &[(LOCATION, location)], 0)?;
        words[LOCATION] = 0;
        let rule = FlowRule::decode(&words);
        Ok(if rule.is_all_of(&words) {
            StoredRule::Plain(rule)
        } else {
            StoredRule::Raw(words[FLOW_TYPE..=RULE_COUNT].into())
        })
    }

    /// With no `location`, the driver picks one.
    pub fn insert_rule(&self, location: Option<u32>, rule: &StoredRule) -> io::Result<()> {
        let mut fields = match rule {
            StoredRule::Plain(rule) => rule.encode(),
            StoredRule::Raw(words) => (FLOW_TYPE..=RULE_COUNT)
                .zip(words.iter().copied())
                .collect(),
        };
        fields.push((LOCATION, location.unwrap_or(ANY_LOCATION)));
        self.classify(INSERT_RULE, &fields, 0).map(drop)
    }

    pub fn delete_rule(&self, location: u32) -> io::Result<()> {
        self.classify(DELETE_RULE, &[(LOCATION, location)], 0)
            .map(drop)
    }

    /// Each with its location, and as far as [`FlowRule`] can tell it.
    pub fn flow_rules(&self) -> io::Result<Vec<(u32, FlowRule)>> {
        let mut rules = Vec::new();
        for location in self.rule_locations()? {
            let words = self.classify(GET_RULE, &[(LOCATION, location)], 0)?;
            rules.push((location, FlowRule::decode(&words)));
        }
        Ok(rules)
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// No virtual NIC takes ntuple rules, so the C compiler lays one out from the kernel's own
    /// header.
    #[test]
    fn a_rule_laid_out_by_the_kernels_header_decodes() {
        let source = r#"
            #include <arpa/inet.h>
            #include <linux/ethtool.h>
            #include <stdio.h>
            int main(void) {
                static union { struct ethtool_rxnfc rule; unsigned words[48]; } u;
                _Static_assert(sizeof(u.rule) == sizeof(u.words), "size");
                _Static_assert(FLOW_RSS == 0x20000000 && ETHTOOL_GRXRINGS == 0x2d, "numbers");
                _Static_assert(RX_CLS_LOC_SPECIAL == 0x80000000, "special location");
                _Static_assert(RX_CLS_LOC_ANY == 0xffffffff, "any location");
                u.rule.fs.flow_type = UDP_V4_FLOW | FLOW_EXT;
                u.rule.fs.h_u.udp_ip4_spec.ip4dst = htonl(0xc0000207);
                u.rule.fs.m_u.udp_ip4_spec.ip4dst = ~0;
                u.rule.fs.h_u.udp_ip4_spec.pdst = htons(53);
                u.rule.fs.m_u.udp_ip4_spec.pdst = ~0;
                u.rule.fs.ring_cookie = 3, u.rule.fs.location = 9;
                u.rule.rule_cnt = 5, u.rule.data = 6;
                u.words[(unsigned *)u.rule.rule_locs - u.words] = 8;
                return !fwrite(u.words, sizeof(u.words), 1, stdout);
            }"#;
        let folder = tempfile::tempdir().unwrap();
        let (file, program) = (folder.path().join("rule.c"), folder.path().join("rule"));
        std::fs::write(&file, source).unwrap();
        assert!(
            Command::new("cc")
                .arg(file)
                .arg("-o")
                .arg(&program)
                .status()
                .unwrap()
                .success()
        );
        let bytes = Command::new(program).output().unwrap().stdout;
        let words: Vec<u32> = bytes
            .as_chunks()
            .0
            .iter()
            .map(|&word| u32::from_ne_bytes(word))
            .collect();
        assert_eq!(
            [DATA, LOCATION, RULE_COUNT, RULE_LOCATIONS].map(|index| words[index]),
            [6, 9, 5, 8]
        );
        let expected = FlowRule {
            flow_type: Some("udp4"),
            destination: "192.0.2.7".parse().ok(),
            destination_port: Some(53),
            queue: Some(3),
            ..FlowRule::default()
        };
        assert_eq!(FlowRule::decode(&words), expected);
        assert!(
            expected
                .encode()
                .into_iter()
                .all(|(index, word)| words[index] & !EXTENSIONS == word & !EXTENSIONS)
        );
        let subnet = [&words[..MASK + 1], &[0xff_ffff], &words[MASK + 2..]].concat();
        assert!(expected.is_all_of(&words) && !FlowRule::decode(&subnet).is_all_of(&subnet));
        let mut with_context = words;
        with_context[FLOW_TYPE] |= FLOW_RSS;
        assert!(!FlowRule::decode(&with_context).is_all_of(&with_context));
    }
}
