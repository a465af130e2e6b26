//! The DNS queries in a capture. Each other packet is counted under the reason why it was skipped.

mod file;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::io::Read;
use std::net::IpAddr;

use etherparse::{EtherType, NetSlice, SlicedPacket, TransportSlice};
use pcap_parser::Linktype;
use shortwire_datapath::Reasons;
use shortwire_model::units::show_count;
use shortwire_model::workload::Capture;

pub use file::is_capture;

use super::queries::{MAX_LABEL, MAX_NAME};
use super::{HEADER, IS_RESPONSE, MAX_QUERY, OPCODE, OPT, Queries, Timing};
use file::{End, Packet};

/// Why a packet gives no query.
type Skip = &'static str;

const NOT_DNS: Skip = "not_dns";
const DNS_PORT: u16 = 53;
/// NetBIOS and LLMNR have the format of DNS.
const LOOKALIKE_PORTS: [u16; 2] = [137, 5355];
const IXFR: [u8; 2] = [0, 251];
const AXFR: [u8; 2] = [0, 252];
/// The name, type, class, TTL and length of an OPT record.
const OPT_HEADER: usize = 11;
/// The copies of a packet on a bridge, a bond or a VLAN and on its device are this close.
const RECENT_PACKETS: usize = 64;
const COPY_GAP_NS: u64 = 100_000;

/// The parts of a query that are replayed.
struct Parts<'a> {
    flags: [u8; 2],
    question: &'a [u8],
    edns: &'a [u8],
}

fn question_len(body: &[u8]) -> Option<usize> {
    let mut name_len = 1;
    while let label @ 1.. = usize::from(*body.get(name_len - 1)?) {
        name_len += 1 + label;
        if label > MAX_LABEL || name_len > MAX_NAME {
            return None;
        }
    }
    Some(name_len + 4).filter(|&len| len <= body.len())
}

/// Servers listen on any port, so a query is known by its strict form.
fn dissect(message: &[u8]) -> Result<Parts<'_>, Skip> {
    let (header, body) = message.split_first_chunk::<HEADER>().ok_or(NOT_DNS)?;
    let question_len = question_len(body)
        .filter(|_| header[4..6] == [0, 1])
        .ok_or(NOT_DNS)?;
    let (question, records) = body.split_at(question_len);
    if header[2] & IS_RESPONSE != 0 {
        return Err("response");
    }
    // An UPDATE or a NOTIFY would change the server.
    if header[2] & OPCODE != 0 {
        return Err("not_a_query");
    }
    if [IXFR, AXFR].contains(&[question[question_len - 4], question[question_len - 3]]) {
        return Err("zone_transfer");
    }
    let edns_len = match records.first_chunk::<OPT_HEADER>() {
        Some(opt @ &[.., high, low]) if opt.starts_with(&OPT) => {
            OPT_HEADER + usize::from(u16::from_be_bytes([high, low]))
        }
        _ => 0,
    };
    let additional = u8::from(edns_len > 0);
    match header[6..] {
        [0, 0, 0, 0, 0, count] if count == additional && records.len() == edns_len => {}
        // Its signature holds only for its own id and time.
        [0, 0, 0, 0, 0, count] if count == additional + 1 && records.len() > edns_len => {
            return Err("signed");
        }
        _ => return Err(NOT_DNS),
    }
    if message.len() > MAX_QUERY {
        return Err("too_large");
    }
    Ok(Parts {
        flags: [header[2], header[3]],
        question,
        edns: records,
    })
}

/// The packet above its link layer, and the interface that it was seen on.
fn unwrap_link<'a>(packet: &Packet<'a>) -> Result<(SlicedPacket<'a>, Option<u32>), Skip> {
    let bytes = packet.bytes;
    let after_header = |type_at: usize, len: usize| {
        let (header, rest) = bytes.split_at_checked(len).ok_or("truncated")?;
        let ether_type = EtherType(u16::from_be_bytes([header[type_at], header[type_at + 1]]));
        Ok::<_, Skip>(SlicedPacket::from_ether_type(ether_type, rest))
    };
    let mut interface = Some(packet.interface);
    let sliced = match packet.link {
        Linktype::ETHERNET => SlicedPacket::from_ethernet(bytes),
        Linktype::LINUX_SLL => {
            interface = None;
            after_header(14, 16)?
        }
        Linktype::LINUX_SLL2 => {
            interface = crate::bytes::be_u32(bytes, 4);
            after_header(0, 20)?
        }
        Linktype::RAW | Linktype::IPV4 | Linktype::IPV6 => SlicedPacket::from_ip(bytes),
        Linktype::NULL | Linktype::LOOP => {
            SlicedPacket::from_ip(bytes.get(4..).unwrap_or_default())
        }
        _ => return Err("unknown_link_type"),
    };
    let skip = if packet.is_truncated {
        "truncated"
    } else {
        NOT_DNS
    };
    Ok((sliced.map_err(|_| skip)?, interface))
}

/// The messages of a TCP segment, if it holds only whole ones.
fn segment_messages(mut payload: &[u8]) -> Option<Vec<&[u8]>> {
    let mut messages = Vec::new();
    while !payload.is_empty() {
        let (len, rest) = payload.split_first_chunk()?;
        let message;
        (message, payload) = rest.split_at_checked(u16::from_be_bytes(*len).into())?;
        messages.push(message);
    }
    Some(messages)
}

#[derive(Clone, Copy)]
struct Sighting {
    /// The older format of `-i any` doesn't say.
    interface: Option<u32>,
    time_ns: u64,
}

impl Sighting {
    fn is_elsewhere_than(self, earlier: Self) -> bool {
        match self.interface {
            Some(_) => self.interface != earlier.interface,
            None => self.time_ns.abs_diff(earlier.time_ns) < COPY_GAP_NS,
        }
    }
}

/// Knows a packet that the capture has more than once.
#[derive(Default)]
struct Recent {
    hasher: RandomState,
    /// Each one's hash, and where it was seen.
    packets: VecDeque<(u64, Sighting)>,
}

impl Recent {
    /// A datagram that comes again on the same interface is a client's retry, and so part of the
    /// load. A TCP segment that does is not.
    fn is_copy(&mut self, transport: &TransportSlice<'_>, sighting: Sighting) -> bool {
        let (hash, is_tcp) = match transport {
            TransportSlice::Udp(udp) => (
                self.hasher.hash_one((udp.source_port(), udp.payload())),
                false,
            ),
            TransportSlice::Tcp(tcp) => (
                self.hasher
                    .hash_one((tcp.source_port(), tcp.sequence_number(), tcp.payload())),
                true,
            ),
            _ => return false,
        };
        let is_copy = self.packets.iter().any(|&(known, earlier)| {
            known == hash && (is_tcp || sighting.is_elsewhere_than(earlier))
        });
        if !is_copy {
            self.packets.truncate(RECENT_PACKETS - 1);
            self.packets.push_front((hash, sighting));
        }
        is_copy
    }
}

fn queries_in<'a>(packet: &Packet<'a>, recent: &mut Recent) -> Result<Vec<Parts<'a>>, Skip> {
    let (sliced, interface) = unwrap_link(packet)?;
    if sliced.is_ip_payload_fragmented() {
        return Err("fragment");
    }
    let destination: IpAddr = match &sliced.net {
        Some(NetSlice::Ipv4(ip)) => ip.header().destination_addr().into(),
        Some(NetSlice::Ipv6(ip)) => ip.header().destination_addr().into(),
        _ => return Err(NOT_DNS),
    };
    let transport = sliced
        .transport
        .filter(|_| !destination.is_multicast())
        .ok_or(NOT_DNS)?;
    let queries = match &transport {
        // A refusal may have no question.
        TransportSlice::Udp(udp)
            if udp.source_port() == DNS_PORT && udp.destination_port() != DNS_PORT =>
        {
            return Err("response");
        }
        TransportSlice::Udp(udp) if !LOOKALIKE_PORTS.contains(&udp.destination_port()) => {
            vec![dissect(udp.payload())?]
        }
        TransportSlice::Tcp(tcp) if !tcp.payload().is_empty() => {
            let skip = match (tcp.source_port(), tcp.destination_port()) {
                (_, DNS_PORT) => "part_of_a_query",
                (DNS_PORT, _) => "response",
                _ => NOT_DNS,
            };
            let messages = segment_messages(tcp.payload()).ok_or(skip)?;
            messages
                .into_iter()
                .map(dissect)
                .collect::<Result<_, _>>()?
        }
        _ => return Err(NOT_DNS),
    };
    if recent.is_copy(
        &transport,
        Sighting {
            interface,
            time_ns: packet.time_ns,
        },
    ) {
        return Err("duplicate");
    }
    Ok(queries)
}

fn no_queries(capture: &Capture, end: End) -> String {
    let reasons = capture
        .skipped
        .iter()
        .map(|(reason, &count)| format!("{} {}", show_count(count), reason.replace('_', " ")));
    let found = match capture.packets {
        0 => "It has no packets".into(),
        _ => format!(
            "Its packets were skipped: {}",
            reasons.collect::<Vec<_>>().join(", ")
        ),
    };
    let advice = match end {
        End::CutOff => "The file is cut off",
        End::Damaged => "The file is damaged",
        End::Whole if capture.packets == 0 => {
            "Capture where and while queries arrive, as with `tcpdump -i any -w FILE dst port 53`"
        }
        End::Whole => {
            "Capture whole, unencrypted queries, as with `tcpdump -s 0 -w FILE dst port 53`"
        }
    };
    format!("the capture holds no DNS queries. {found}. {advice}")
}

impl Queries {
    /// Reads a pcap or pcapng file. One that ends badly is used up to there.
    pub fn from_capture(file: impl Read) -> Result<Self, String> {
        let mut queries = Self::empty();
        let mut timing = Timing::default();
        let mut skipped = Reasons::default();
        let mut recent = Recent::default();
        let mut packets = 0;
        let end = file::read(file, |packet| {
            packets += 1;
            let found =
                queries_in(&packet, &mut recent).inspect_err(|reason| skipped.add(reason, 1));
            for parts in found.unwrap_or_default() {
                queries.add_captured(parts.question, parts.flags, parts.edns)?;
                timing.push(packet.time_ns);
            }
            Ok::<(), String>(())
        })?;
        let capture = Capture {
            packets,
            queries: queries.count(),
            duration_ns: timing.duration_ns(),
            skipped: skipped
                .iter()
                .map(|(reason, count)| (reason.to_owned(), count))
                .collect(),
            is_cut_off: end != End::Whole,
        };
        if capture.queries == 0 {
            return Err(no_queries(&capture, end));
        }
        queries.capture = Some(capture);
        queries.timing = Some(timing.into());
        Ok(queries)
    }
}
