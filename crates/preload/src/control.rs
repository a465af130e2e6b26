//! Addresses and control messages, in the forms that the kernel reads and writes.

use core::ffi::c_int;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use shortwire_frame::Marks;

use crate::ffi::abi::*;
use crate::ffi::message::{ControlWriter, Message, control_messages};
use crate::ffi::os;
use crate::shared::{Shared, bits, option};

const V4_NAME: usize = 16;
const V6_NAME: usize = 28;

#[inline]
pub fn set_peer(message: &mut Message, peer: SocketAddr, is_ipv6_socket: bool) {
    let mut name = [0; V6_NAME];
    name[2..4].copy_from_slice(&peer.port().to_be_bytes());
    match peer.ip() {
        IpAddr::V4(ip) if !is_ipv6_socket => {
            name[..2].copy_from_slice(&(AF_INET as u16).to_ne_bytes());
            name[4..8].copy_from_slice(&ip.octets());
            message.set_name(&name[..V4_NAME]);
        }
        ip => {
            name[..2].copy_from_slice(&(AF_INET6 as u16).to_ne_bytes());
            name[8..24].copy_from_slice(&bits(ip).to_be_bytes());
            message.set_name(&name);
        }
    }
}

/// `None` for any but a plain address of the socket's own family.
#[inline]
pub fn parse_peer(name: &[u8], options: u32) -> Option<SocketAddr> {
    let [family, port] = *name.as_chunks().0.first_chunk()?;
    let family = c_int::from(u16::from_ne_bytes(family));
    let ip = if options & option::IS_IPV6 == 0 {
        let name = name
            .first_chunk::<V4_NAME>()
            .filter(|_| family == AF_INET)?;
        IpAddr::from(*name[4..].first_chunk::<4>()?)
    } else {
        let name = name
            .first_chunk::<V6_NAME>()
            .filter(|_| family == AF_INET6)?;
        let has_label_or_scope = name[4..8] != [0; 4] || name[24..] != [0; 4];
        let ip = Ipv6Addr::from(*name[8..].first_chunk::<16>()?).to_canonical();
        if has_label_or_scope || (ip.is_ipv4() && options & option::IS_V6_ONLY != 0) {
            return None;
        }
        ip
    };
    let port = u16::from_be_bytes(port);
    (port != 0 && name.len() <= 128).then(|| SocketAddr::new(ip, port))
}

/// What a received datagram's control messages are made of.
pub struct Arrival {
    pub local: IpAddr,
    pub marks: Marks,
    /// For a socket that wants stamps: the low bytes of the monotonic clock.
    pub stamp: [u8; 6],
}

impl Arrival {
    /// One that came before the socket wanted stamps has none, and counts as new, as in the kernel.
    fn age_ns(&self) -> u64 {
        const OLDEST_NS: u64 = 10_000_000_000;
        let [a, b, c, d, e, f] = self.stamp;
        let stamp_ns = u64::from_le_bytes([a, b, c, d, e, f, 0, 0]);
        let age_ns = os::now_ns().wrapping_sub(stamp_ns) % (1 << 48);
        if age_ns < OLDEST_NS { age_ns } else { 0 }
    }
}

/// In the kernel's order: `sock_recv_cmsgs`, `ip6_datagram_recv_common_ctl`, then those of the
/// packet's own IP version.
pub fn write(out: &mut ControlWriter<'_>, options: u32, arrival: &Arrival, shared: &Shared) {
    let wants = |option: u32| options & option != 0;
    let link_index = shared.header.link_index.get().to_ne_bytes();
    let Marks { tos, ttl, .. } = arrival.marks;
    if wants(option::STAMP_US | option::STAMP_NS) {
        let wall_ns = os::wall_ns().saturating_sub(arrival.age_ns());
        if wants(option::STAMP_NS) {
            out.put(
                SOL_SOCKET,
                SO_TIMESTAMPNS,
                &TimeSpec::from_ns(wall_ns).to_bytes(),
            );
        } else {
            out.put(
                SOL_SOCKET,
                SO_TIMESTAMP,
                &TimeVal::from_ns(wall_ns).to_bytes(),
            );
        }
    }
    if wants(option::V6_PACKET_INFO) {
        let mut info = [0; 20];
        info[..16].copy_from_slice(&bits(arrival.local).to_be_bytes());
        info[16..].copy_from_slice(&link_index);
        out.put(SOL_IPV6, IPV6_PKTINFO, &info);
    }
    let IpAddr::V4(local) = arrival.local else {
        if wants(option::V6_TTL) {
            out.put(SOL_IPV6, IPV6_HOPLIMIT, &c_int::from(ttl).to_ne_bytes());
        }
        if wants(option::V6_TOS) {
            out.put(SOL_IPV6, IPV6_TCLASS, &c_int::from(tos).to_ne_bytes());
        }
        return;
    };
    if wants(option::V4_PACKET_INFO) {
        let reply_from = match shared.routing.primary_v4() {
            Some(IpAddr::V4(primary)) if local.is_multicast() => primary,
            _ => local,
        };
        out.put(
            SOL_IP,
            IP_PKTINFO,
            [link_index, reply_from.octets(), local.octets()].as_flattened(),
        );
    }
    if wants(option::V4_TTL) {
        out.put(SOL_IP, IP_TTL, &c_int::from(ttl).to_ne_bytes());
    }
    if wants(option::V4_TOS) {
        out.put(SOL_IP, IP_TOS, &[tos]);
    }
}

/// What the control messages of a datagram to send can change.
pub struct Departure {
    pub source: Option<IpAddr>,
    pub marks: Marks,
}

fn byte_in_int(data: &[u8]) -> Option<u8> {
    c_int::from_ne_bytes(data.try_into().ok()?).try_into().ok()
}

impl Departure {
    fn set_source(&mut self, source: IpAddr, named_link: [u8; 4], link_index: u32) -> Option<()> {
        let named_link = u32::from_ne_bytes(named_link);
        // Without a source, IPv4 forgets even the bound address, which is left to the kernel.
        if (named_link != 0 && named_link != link_index)
            || (source.is_unspecified() && self.source.is_some())
        {
            return None;
        }
        self.source = Some(source).filter(|source| !source.is_unspecified());
        Some(())
    }

    /// `None` if there is one that only the kernel can follow, or refuse.
    #[inline]
    pub fn read(
        &mut self,
        control: &[u8],
        destination: IpAddr,
        options: u32,
        link_index: u32,
    ) -> Option<()> {
        let is_v4 = destination.is_ipv4();
        for message in control_messages(control) {
            let message = message?;
            let data = message.data;
            match (message.level, message.kind) {
                (SOL_IP, IP_PKTINFO) if is_v4 && data.len() == 12 => {
                    let [link, source] = *data.as_chunks().0.first_chunk()?;
                    self.set_source(Ipv4Addr::from(source).into(), link, link_index)?;
                }
                (SOL_IPV6, IPV6_PKTINFO) if options & option::IS_IPV6 != 0 => {
                    let (source, link) = data.split_first_chunk::<16>()?;
                    let source = Ipv6Addr::from(*source).to_canonical();
                    if source.is_ipv4() != is_v4 {
                        return None;
                    }
                    self.set_source(source, link.try_into().ok()?, link_index)?;
                }
                (SOL_IP, IP_TOS) if is_v4 && data.len() == 1 => self.marks.tos = *data.first()?,
                (SOL_IP, IP_TOS) if is_v4 => self.marks.tos = byte_in_int(data)?,
                (SOL_IP, IP_TTL) if is_v4 => {
                    self.marks.ttl = byte_in_int(data).filter(|&ttl| ttl > 0)?
                }
                (SOL_IPV6, IPV6_TCLASS) if !is_v4 => self.marks.tos = byte_in_int(data)?,
                (SOL_IPV6, IPV6_HOPLIMIT) if !is_v4 => self.marks.ttl = byte_in_int(data)?,
                _ => return None,
            }
        }
        Some(())
    }
}
