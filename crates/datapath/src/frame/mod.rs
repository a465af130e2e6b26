//! Ethernet, IP and UDP headers, for the datapaths that go past the kernel's.

mod checksum;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};

use checksum::{field, fold, sum};

use crate::seam::Message;

const MACS: usize = 12;
const MAX_TAGS: usize = 2;
const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;
const UDP_HEADER: usize = 8;
/// The most that stands before the IP header.
pub const MAX_LINK_HEADER: usize = MACS + 4 * MAX_TAGS + 2;

const TYPE_IPV4: [u8; 2] = [0x08, 0x00];
const TYPE_IPV6: [u8; 2] = [0x86, 0xdd];
const UDP: u8 = 17;
const TTL: u8 = 64;
const DONT_FRAGMENT: u16 = 0x4000;
const FRAGMENT_BITS: u16 = 0x3fff;

/// A frame as it came from the device.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub bytes: &'a [u8],
    /// An outer VLAN tag that was taken out of `bytes`.
    pub tag: Option<[u8; 4]>,
    /// Whether to accept a UDP checksum that its sender left for a device to finish. Only a frame that has never
    /// been on a wire may have one.
    pub may_be_unfinished: bool,
    pub stamp_ns: Option<u64>,
}

/// The source and destination, as they stand in a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Addresses<'a> {
    V4(&'a [u8; 4], &'a [u8; 4]),
    V6(&'a [u8; 16], &'a [u8; 16]),
}

/// The IP and UDP headers of one datagram.
#[derive(Clone, Copy, Debug)]
struct Headers<'a> {
    addresses: Addresses<'a>,
    ports: (u16, u16),
    tos: u8,
}

/// A frame that has passed every check.
#[derive(Clone, Copy, Debug)]
pub struct Datagram<'a> {
    macs: &'a [u8; MACS],
    outer_tag: Option<[u8; 4]>,
    tags: &'a [u8],
    headers: Headers<'a>,
    payload: &'a [u8],
    stamp_ns: Option<u64>,
}

#[inline(always)]
fn be16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

/// Splits an IP packet into its addresses, its TOS and its payload, and says whether its header is intact.
#[inline(always)]
fn split_ip(kind: [u8; 2], packet: &[u8]) -> Option<(Addresses<'_>, u8, &[u8], bool)> {
    if kind == TYPE_IPV4 {
        let (header, rest) = packet.split_first_chunk::<IPV4_HEADER>()?;
        (header[0] == 0x45 && header[9] == UDP && be16(header, 6) & FRAGMENT_BITS == 0).then_some(())?;
        let addresses = Addresses::V4(header[12..].first_chunk()?, header.last_chunk()?);
        let payload = rest.get(..usize::from(be16(header, 2)).checked_sub(IPV4_HEADER)?)?;
        Some((addresses, header[1], payload, fold(sum(header)) == 0xffff))
    } else {
        let (header, rest) = packet.split_first_chunk::<IPV6_HEADER>()?;
        (kind == TYPE_IPV6 && header[0] >> 4 == 6 && header[6] == UDP).then_some(())?;
        let addresses = Addresses::V6(header[8..].first_chunk()?, header.last_chunk()?);
        Some((addresses, (be16(header, 0) >> 4) as u8, rest.get(..be16(header, 4).into())?, true))
    }
}

impl Addresses<'_> {
    /// The sum of the pseudo-header.
    #[inline(always)]
    fn sum(self, udp_len: usize) -> u64 {
        let addresses = match self {
            Self::V4(source, destination) => sum(source) + sum(destination),
            Self::V6(source, destination) => sum(source) + sum(destination),
        };
        addresses + field(UDP.into()) + field(udp_len as u16)
    }

    #[inline(always)]
    fn ips(self) -> (IpAddr, IpAddr) {
        match self {
            Self::V4(source, destination) => ((*source).into(), (*destination).into()),
            Self::V6(source, destination) => ((*source).into(), (*destination).into()),
        }
    }

    /// Whether the source is one that the kernel would refuse. A reply to it would reach many hosts, or none.
    #[inline(always)]
    fn has_bad_source(self) -> bool {
        match self {
            Self::V4(source, _) => matches!(source, [0 | 127 | 224..=239, ..] | [255, 255, 255, 255]),
            Self::V6(source, _) => {
                let bits = u128::from_be_bytes(*source);
                source[0] == 0xff || bits <= 1 || bits >> 32 == 0xffff
            }
        }
    }
}

impl<'a> Frame<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, tag: None, may_be_unfinished: false, stamp_ns: None }
    }

    /// Checks every length and checksum, or gives the reason under which the frame is dropped.
    #[inline(always)]
    pub fn parse(&self) -> Result<Datagram<'a>, &'static str> {
        const BAD_FRAME: &str = "bad_frame";
        let (macs, rest) = self.bytes.split_first_chunk::<MACS>().ok_or(BAD_FRAME)?;
        let (mut tags_len, most) = (0, 4 * (MAX_TAGS - usize::from(self.tag.is_some())));
        while tags_len < most && matches!(rest[tags_len..], [0x81, 0x00, _, _, ..] | [0x88, 0xa8, _, _, ..]) {
            tags_len += 4;
        }
        let (tags, rest) = rest.split_at(tags_len);
        let (kind, packet) = rest.split_first_chunk().ok_or(BAD_FRAME)?;
        let (addresses, tos, udp, is_intact) = split_ip(*kind, packet).ok_or(BAD_FRAME)?;
        let header = udp.first_chunk::<UDP_HEADER>().ok_or(BAD_FRAME)?;
        let payload = udp.get(UDP_HEADER..be16(header, 4).into()).ok_or(BAD_FRAME)?;

        let (checksum, pseudo) =
            (u16::from_ne_bytes([header[6], header[7]]), addresses.sum(UDP_HEADER + payload.len()));
        let is_right = match checksum {
            0 => matches!(addresses, Addresses::V4(..)),
            _ => {
                fold(pseudo + sum(header) + sum(payload)) == 0xffff
                    || (self.may_be_unfinished && checksum == fold(pseudo))
            }
        };
        if !(is_intact && is_right) {
            return Err("bad_checksum");
        }
        let ports = (be16(header, 0), be16(header, 2));
        if macs[6] & 1 != 0 || ports.0 == 0 || addresses.has_bad_source() {
            return Err("bad_source");
        }
        Ok(Datagram {
            macs,
            outer_tag: self.tag,
            tags,
            headers: Headers { addresses, ports, tos },
            payload,
            stamp_ns: self.stamp_ns,
        })
    }
}

impl Headers<'_> {
    /// Writes these headers from the Ethernet type on, around the payload that `fill` writes in the buffer that it
    /// gets. Returns the length of it all. The buffer is cut to `mtu`, or to `at_least` if that is more.
    #[inline(always)]
    fn write(
        self,
        out: &mut [u8],
        mtu: usize,
        at_least: usize,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Option<usize> {
        let ip_len = if matches!(self.addresses, Addresses::V4(..)) { IPV4_HEADER } else { IPV6_HEADER };
        let (headers, body) = out.split_at_mut(2 + ip_len + UDP_HEADER);
        let room = mtu.saturating_sub(ip_len + UDP_HEADER).max(at_least).min(body.len());
        let len = fill(&mut body[..room])?;
        let udp_len = UDP_HEADER + len;
        match self.addresses {
            Addresses::V4(source, destination) => {
                let words = [
                    0x4500 | u16::from(self.tos),
                    (IPV4_HEADER + udp_len) as u16,
                    0,
                    DONT_FRAGMENT,
                    u16::from_be_bytes([TTL, UDP]),
                ];
                let checksum =
                    !fold(words.into_iter().map(field).sum::<u64>() + sum(source) + sum(destination));
                headers[..2].copy_from_slice(&TYPE_IPV4);
                headers[2..12].copy_from_slice(words.map(u16::to_be_bytes).as_flattened());
                headers[12..14].copy_from_slice(&checksum.to_ne_bytes());
                headers[14..18].copy_from_slice(source);
                headers[18..22].copy_from_slice(destination);
            }
            Addresses::V6(source, destination) => {
                let words =
                    [0x6000 | u16::from(self.tos) << 4, 0, udp_len as u16, u16::from_be_bytes([UDP, TTL])];
                headers[..2].copy_from_slice(&TYPE_IPV6);
                headers[2..10].copy_from_slice(words.map(u16::to_be_bytes).as_flattened());
                headers[10..26].copy_from_slice(source);
                headers[26..42].copy_from_slice(destination);
            }
        }
        let words = [self.ports.0, self.ports.1, udp_len as u16];
        let checksum = !fold(
            self.addresses.sum(udp_len) + words.into_iter().map(field).sum::<u64>() + sum(&body[..len]),
        );
        let udp = &mut headers[2 + ip_len..];
        udp[..6].copy_from_slice(words.map(u16::to_be_bytes).as_flattened());
        // Zero means "no checksum", so it is sent as its other form.
        udp[6..].copy_from_slice(&if checksum == 0 { 0xffff } else { checksum }.to_ne_bytes());
        Some(headers.len() + len)
    }
}

impl<'a> Datagram<'a> {
    #[inline(always)]
    pub fn message(&self, with_tos: bool) -> Message<'a> {
        let (Headers { addresses, ports, tos }, payload) = (self.headers, self.payload);
        let (peer, local) = addresses.ips();
        let (peer, local) = (SocketAddr::new(peer, ports.0), SocketAddr::new(local, ports.1));
        Message { payload, peer, local, flow: 0, tos: with_tos.then_some(tos), stamp_ns: self.stamp_ns }
    }

    /// Builds the reply in `out`, with the payload that `fill` writes, and returns the frame's length.
    /// It goes back to the sender's MAC address, with the same VLAN tags. `out` must be longer than the request.
    #[inline(always)]
    pub fn reply(
        &self,
        out: &mut [u8],
        mtu: usize,
        keep_tos: bool,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Option<usize> {
        out[..6].copy_from_slice(&self.macs[6..]);
        out[6..MACS].copy_from_slice(&self.macs[..6]);
        let mut at = MACS;
        for tag in self.outer_tag.iter().chain(self.tags.as_chunks::<4>().0) {
            out[at..at + 4].copy_from_slice(tag);
            at += 4;
        }
        let Headers { addresses, ports, tos } = self.headers;
        let addresses = match addresses {
            Addresses::V4(source, destination) => Addresses::V4(destination, source),
            Addresses::V6(source, destination) => Addresses::V6(destination, source),
        };
        let headers = Headers { addresses, ports: (ports.1, ports.0), tos: if keep_tos { tos } else { 0 } };
        Some(at + headers.write(&mut out[at..], mtu, self.payload.len(), fill)?)
    }
}

/// What all the requests of a client have in common.
#[derive(Clone, Debug)]
pub struct Template {
    macs: [u8; MACS],
    /// IPv4 addresses are mapped into IPv6.
    source: [u8; 16],
    destination: [u8; 16],
    is_ipv4: bool,
    port: u16,
}

impl Template {
    /// `source` must be of the same IP version as `target`.
    pub fn new(own_mac: [u8; 6], next_hop: [u8; 6], source: IpAddr, target: SocketAddr) -> Self {
        let octets = |ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let mut macs = [0; MACS];
        macs.copy_from_slice([next_hop, own_mac].as_flattened());
        Self {
            macs,
            source: octets(source),
            destination: octets(target.ip()),
            is_ipv4: target.is_ipv4(),
            port: target.port(),
        }
    }

    /// The largest payload in an IP packet of `mtu` bytes.
    pub fn max_payload(&self, mtu: usize) -> usize {
        mtu.saturating_sub(UDP_HEADER + if self.is_ipv4 { IPV4_HEADER } else { IPV6_HEADER })
    }

    /// Builds a request of `len` bytes, which `fill` writes, and returns the frame's length. It must fit `out`.
    #[inline(always)]
    pub fn request(
        &self,
        out: &mut [u8],
        source_port: u16,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> usize {
        let addresses = match self.is_ipv4 {
            true => Addresses::V4(&self.source.as_chunks().0[3], &self.destination.as_chunks().0[3]),
            false => Addresses::V6(&self.source, &self.destination),
        };
        out[..MACS].copy_from_slice(&self.macs);
        let written = Headers { addresses, ports: (source_port, self.port), tos: 0 }.write(
            &mut out[MACS..],
            0,
            len,
            |payload| {
                fill(payload);
                Some(len)
            },
        );
        MACS + written.unwrap_or(0)
    }
}
