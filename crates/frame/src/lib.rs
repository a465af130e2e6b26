//! Internal to shortwire: Ethernet, IP and UDP headers, for whatever goes past the kernel's.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

mod checksum;
mod ip;
#[cfg(test)]
mod tests;

use core::net::{IpAddr, SocketAddr};

use checksum::{field, fold, sum, sum_payload};
pub use ip::{Address, Marks};

const MACS: usize = 12;
const TYPE: usize = 2;
const TYPE_VLAN: u16 = 0x8100;
const TYPE_OUTER_VLAN: u16 = 0x88a8;
const MAX_TAGS: usize = 2;
const UDP_HEADER: usize = 8;
/// The most that stands before the IP header.
pub const MAX_LINK_HEADER: usize = MACS + 4 * MAX_TAGS + TYPE;
const BAD_FRAME: &str = "bad_frame";

/// A UDP datagram, or one framed message of a TCP stream.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub payload: &'a [u8],
    /// An IPv4 peer of a dual-stack server appears as IPv4, not as a mapped address.
    pub peer: SocketAddr,
    pub local: SocketAddr,
    /// The client's flow that it came in on. Always 0 on a server.
    pub flow: usize,
    /// Known if `Options::tos` is set.
    pub tos: Option<u8>,
    /// The kernel's receive stamp on `CLOCK_REALTIME`, if `Options::timestamps` is set.
    pub stamp_ns: Option<u64>,
}

/// A frame as it came from the device.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub bytes: &'a [u8],
    /// An outer VLAN tag that was taken out of `bytes`.
    pub tag: Option<[u8; 4]>,
    /// Whether to accept a UDP checksum that its sender left for a device to finish. Only a frame
    /// that has never been on a wire may have one.
    pub may_be_unfinished: bool,
    pub stamp_ns: Option<u64>,
}

/// The IP and UDP headers of one datagram.
#[derive(Clone, Copy, Debug)]
struct Headers<'a, A> {
    source: &'a A,
    destination: &'a A,
    addresses_sum: u64,
    /// The source's, then the destination's, as they stand in the header.
    ports: [u8; 4],
    marks: Marks,
}

/// A frame that has passed every check.
#[derive(Clone, Copy, Debug)]
pub struct Datagram<'a, A> {
    frame: &'a Frame<'a>,
    /// Where the Ethernet type stands, after any tags.
    type_at: usize,
    headers: Headers<'a, A>,
    payload: &'a [u8],
}

/// Takes a datagram of either IP version.
pub trait Visitor {
    fn visit<A: Address>(self, datagram: Datagram<'_, A>) -> Result<(), &'static str>;
}

#[inline(always)]
fn be16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            tag: None,
            may_be_unfinished: false,
            stamp_ns: None,
        }
    }

    /// Checks every length and checksum, then shows the datagram to `visitor`.
    /// An error is the reason under which the frame is dropped.
    #[inline(always)]
    pub fn parse(&self, visitor: impl Visitor) -> Result<(), &'static str> {
        let mut type_at = MACS;
        loop {
            let type_field = self.bytes.get(type_at..type_at + TYPE).ok_or(BAD_FRAME)?;
            match be16(type_field, 0) {
                <[u8; 4]>::ETHERNET_TYPE => {
                    return visitor.visit(self.datagram::<[u8; 4]>(type_at)?);
                }
                <[u8; 16]>::ETHERNET_TYPE => {
                    return visitor.visit(self.datagram::<[u8; 16]>(type_at)?);
                }
                TYPE_VLAN | TYPE_OUTER_VLAN
                    if (type_at - MACS) / 4 + usize::from(self.tag.is_some()) < MAX_TAGS =>
                {
                    type_at += 4
                }
                _ => return Err(BAD_FRAME),
            }
        }
    }

    #[inline(always)]
    fn datagram<A: Address>(&self, type_at: usize) -> Result<Datagram<'_, A>, &'static str> {
        let ip::Packet {
            source,
            destination,
            marks,
            payload: udp,
            header_is_intact,
        } = A::parse(&self.bytes[type_at + TYPE..]).ok_or(BAD_FRAME)?;
        let header = udp.first_chunk::<UDP_HEADER>().ok_or(BAD_FRAME)?;
        let udp_len = be16(header, 4);
        let payload = udp.get(UDP_HEADER..udp_len.into()).ok_or(BAD_FRAME)?;

        let addresses_sum = sum(source.as_ref()) + sum(destination.as_ref());
        let pseudo = addresses_sum + field(ip::UDP.into()) + field(udp_len);
        let checksum_is_right = match u16::from_ne_bytes([header[6], header[7]]) {
            0 => A::CHECKSUM_IS_OPTIONAL,
            checksum => {
                fold(pseudo + sum_payload(&udp[..udp_len.into()])) == 0xffff
                    || (self.may_be_unfinished && checksum == fold(pseudo))
            }
        };
        if !(header_is_intact && checksum_is_right) {
            return Err("bad_checksum");
        }
        let source_mac_is_multicast = self.bytes[6] & 1 != 0;
        let source_port = be16(header, 0);
        if source_mac_is_multicast || source_port == 0 || source.is_bad_source() {
            return Err("bad_source");
        }
        let headers = Headers {
            source,
            destination,
            addresses_sum,
            ports: header.as_chunks().0[0],
            marks,
        };
        Ok(Datagram {
            frame: self,
            type_at,
            headers,
            payload,
        })
    }
}

impl<A: Address> Headers<'_, A> {
    /// Writes these headers from the Ethernet type on, around the payload that `fill` writes in the
    /// buffer that it gets. Returns the length of it all. The buffer is cut to `mtu`, or to
    /// `at_least` if that is more.
    #[inline(always)]
    fn write(
        self,
        out: &mut [u8],
        mtu: usize,
        at_least: usize,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Option<usize> {
        let (headers, body) = out.split_at_mut(TYPE + A::HEADER + UDP_HEADER);
        let room = mtu
            .saturating_sub(A::HEADER + UDP_HEADER)
            .max(at_least)
            .min(body.len());
        let len = fill(&mut body[..room])?;
        let udp_len = (UDP_HEADER + len) as u16;
        headers[..TYPE].copy_from_slice(&A::ETHERNET_TYPE.to_be_bytes());
        A::write_header(
            &mut headers[TYPE..],
            self.source,
            self.destination,
            self.addresses_sum,
            self.marks,
            udp_len,
        );
        // The length counts twice: in the pseudo-header, and in the real one.
        let fixed =
            self.addresses_sum + field(ip::UDP.into()) + 2 * field(udp_len) + sum(&self.ports);
        // Zero means "no checksum", so it is sent as its other form.
        let checksum = match !fold(fixed + sum(&body[..len])) {
            0 => 0xffff,
            other => other,
        };
        let udp = &mut headers[TYPE + A::HEADER..];
        udp[..4].copy_from_slice(&self.ports);
        udp[4..6].copy_from_slice(&udp_len.to_be_bytes());
        udp[6..].copy_from_slice(&checksum.to_ne_bytes());
        Some(headers.len() + len)
    }
}

impl<'a, A: Address> Datagram<'a, A> {
    #[inline(always)]
    pub fn destination(&self) -> &'a A {
        self.headers.destination
    }

    #[inline(always)]
    pub fn marks(&self) -> Marks {
        self.headers.marks
    }

    #[inline(always)]
    pub fn message(&self, with_tos: bool) -> Message<'a> {
        let Headers {
            source,
            destination,
            ports,
            marks,
            ..
        } = self.headers;
        Message {
            payload: self.payload,
            peer: SocketAddr::new((*source).into(), be16(&ports, 0)),
            local: SocketAddr::new((*destination).into(), be16(&ports, 2)),
            flow: 0,
            tos: with_tos.then_some(marks.tos),
            stamp_ns: self.frame.stamp_ns,
        }
    }

    #[inline]
    fn write_tags(&self, out: &mut [u8]) -> usize {
        let (inner_tags, _) = self.frame.bytes[MACS..self.type_at].as_chunks::<4>();
        let mut at = 0;
        for tag in self.frame.tag.iter().chain(inner_tags) {
            out[at..at + 4].copy_from_slice(tag);
            at += 4;
        }
        at
    }

    /// Builds the reply in `out`, with the payload that `fill` writes, and returns the frame's
    /// length. It goes back to the sender's MAC address, with the same VLAN tags. `out` must be
    /// longer than the request.
    #[inline(always)]
    pub fn reply(
        &self,
        out: &mut [u8],
        mtu: usize,
        marks: Marks,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Option<usize> {
        let request = self.frame.bytes;
        out[..6].copy_from_slice(&request[6..MACS]);
        out[6..MACS].copy_from_slice(&request[..6]);
        let mut at = MACS;
        if self.frame.tag.is_some() || self.type_at > MACS {
            at += self.write_tags(&mut out[MACS..]);
        }
        let Headers {
            source,
            destination,
            addresses_sum,
            ports,
            ..
        } = self.headers;
        // Rotating by half swaps the two ports.
        let ports = u32::from_ne_bytes(ports).rotate_left(16).to_ne_bytes();
        let headers = Headers {
            source: destination,
            destination: source,
            addresses_sum,
            ports,
            marks,
        };
        Some(at + headers.write(&mut out[at..], mtu, self.payload.len(), fill)?)
    }
}

/// The source and the destination.
#[derive(Clone, Copy, Debug)]
enum Ends {
    V4([[u8; 4]; 2]),
    V6([[u8; 16]; 2]),
}

/// What all the requests of a client have in common.
#[derive(Clone, Debug)]
pub struct Template {
    macs: [[u8; 6]; 2],
    ends: Ends,
    port: u16,
    marks: Marks,
}

impl Template {
    /// `source` must be of the same IP version as `target`.
    #[inline]
    pub fn new(own_mac: [u8; 6], next_hop: [u8; 6], source: IpAddr, target: SocketAddr) -> Self {
        let ends = match (source, target.ip()) {
            (IpAddr::V4(source), IpAddr::V4(target)) => {
                Ends::V4([source.octets(), target.octets()])
            }
            (IpAddr::V6(source), IpAddr::V6(target)) => {
                Ends::V6([source.octets(), target.octets()])
            }
            _ => panic!("the source and the target differ in their IP version"),
        };
        Self {
            macs: [next_hop, own_mac],
            ends,
            port: target.port(),
            marks: Marks::default(),
        }
    }

    #[inline]
    pub fn with_marks(self, marks: Marks) -> Self {
        Self { marks, ..self }
    }

    /// The largest payload in an IP packet of `mtu` bytes.
    #[inline]
    pub fn max_payload(&self, mtu: usize) -> usize {
        let ip_header = match self.ends {
            Ends::V4(_) => <[u8; 4]>::HEADER,
            Ends::V6(_) => <[u8; 16]>::HEADER,
        };
        mtu.saturating_sub(ip_header + UDP_HEADER)
    }

    /// Builds a request of `len` bytes, which `fill` writes, and returns the frame's length. It
    /// must fit `out`.
    #[inline(always)]
    pub fn request(
        &self,
        out: &mut [u8],
        source_port: u16,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> usize {
        #[inline(always)]
        fn headers<A: Address>(
            [source, destination]: &[A; 2],
            ports: [u8; 4],
            marks: Marks,
        ) -> Headers<'_, A> {
            Headers {
                source,
                destination,
                addresses_sum: sum(source.as_ref()) + sum(destination.as_ref()),
                ports,
                marks,
            }
        }
        let (macs, rest) = out.split_at_mut(MACS);
        macs.copy_from_slice(self.macs.as_flattened());
        let ports = (u32::from(source_port) << 16 | u32::from(self.port)).to_be_bytes();
        let fill = |payload: &mut [u8]| {
            fill(payload);
            Some(len)
        };
        let written = match &self.ends {
            Ends::V4(ends) => headers(ends, ports, self.marks).write(rest, 0, len, fill),
            Ends::V6(ends) => headers(ends, ports, self.marks).write(rest, 0, len, fill),
        };
        MACS + written.unwrap_or(0)
    }
}
