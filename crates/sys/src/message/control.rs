//! Control messages (cmsg), read and written as bytes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libc::c_int;

/// `cmsghdr` is a length of this size, then the level and the type. Entries are aligned to it too.
const WORD: usize = size_of::<usize>();
const HEADER: usize = WORD + 8;

/// Room for everything that we ask for at once: packet info, TOS, TTL, a timestamp, a segment size
/// and an error.
#[repr(C, align(8))]
#[derive(Clone, Copy)]
pub(super) struct Control(pub [u8; Self::LEN]);

impl Control {
    pub const LEN: usize = 256;
    pub const BLANK: Self = Self([0; Self::LEN]);

    /// Writes an entry at `at`, and returns where the next one goes.
    #[inline]
    pub fn put(&mut self, at: usize, level: c_int, kind: c_int, data: &[u8]) -> usize {
        let entry = &mut self.0[at..at + HEADER + data.len()];
        entry[..WORD].copy_from_slice(&(HEADER + data.len()).to_ne_bytes());
        entry[WORD..WORD + 4].copy_from_slice(&level.to_ne_bytes());
        entry[WORD + 4..HEADER].copy_from_slice(&kind.to_ne_bytes());
        entry[HEADER..].copy_from_slice(data);
        at + entry.len().next_multiple_of(WORD)
    }

    /// Writes the entry that makes a datagram leave from `source`.
    #[inline]
    pub fn put_source(&mut self, at: usize, source: IpAddr) -> usize {
        match source {
            IpAddr::V4(source) => {
                let mut info = [0; size_of::<libc::in_pktinfo>()];
                info[4..8].copy_from_slice(&source.octets());
                self.put(at, libc::SOL_IP, libc::IP_PKTINFO, &info)
            }
            IpAddr::V6(source) => {
                let mut info = [0; size_of::<libc::in6_pktinfo>()];
                info[..16].copy_from_slice(&source.octets());
                self.put(at, libc::SOL_IPV6, libc::IPV6_PKTINFO, &info)
            }
        }
    }

    /// The part that the kernel filled.
    #[inline]
    pub fn filled(&self, len: usize) -> &[u8] {
        &self.0[..len.min(Self::LEN)]
    }
}

/// The level, type and data of each entry.
#[inline]
pub(super) fn entries(mut rest: &[u8]) -> impl Iterator<Item = (c_int, c_int, &[u8])> {
    std::iter::from_fn(move || {
        let len = usize::from_ne_bytes(field(rest, 0)?);
        let level = c_int::from_ne_bytes(field(rest, WORD)?);
        let kind = c_int::from_ne_bytes(field(rest, WORD + 4)?);
        let data = rest.get(HEADER..len)?;
        rest = rest.get(len.next_multiple_of(WORD)..).unwrap_or_default();
        Some((level, kind, data))
    })
}

#[inline]
pub(super) fn field<const N: usize>(data: &[u8], at: usize) -> Option<[u8; N]> {
    data.get(at..)?.first_chunk().copied()
}

/// What the kernel said about a message, as far as the socket's options asked for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ancillary {
    /// The local address that the message was sent to.
    pub local: Option<IpAddr>,
    pub tos: Option<u8>,
    pub ttl: Option<u8>,
    /// The software receive stamp, on `CLOCK_REALTIME`.
    pub stamp_ns: Option<u64>,
    /// Set where GRO joined datagrams of this size.
    pub segment: Option<usize>,
}

impl Ancillary {
    #[inline]
    pub(super) fn parse(control: &[u8]) -> Self {
        let mut found = Self::default();
        for (level, kind, data) in entries(control) {
            let int = || field(data, 0).map(c_int::from_ne_bytes);
            match (level, kind) {
                // ipi_spec_dst: for a broadcast it is an address of ours, where ipi_addr is not.
                (libc::SOL_IP, libc::IP_PKTINFO) => {
                    found.local = field::<4>(data, 4).map(|ip| Ipv4Addr::from(ip).into())
                }
                (libc::SOL_IPV6, libc::IPV6_PKTINFO) => {
                    found.local = field::<16>(data, 0).map(|ip| Ipv6Addr::from(ip).into());
                }
                (libc::SOL_IP, libc::IP_TOS) => found.tos = data.first().copied(),
                (libc::SOL_IPV6, libc::IPV6_TCLASS) => found.tos = int().map(|class| class as u8),
                (libc::SOL_IP, libc::IP_TTL) | (libc::SOL_IPV6, libc::IPV6_HOPLIMIT) => {
                    found.ttl = int().map(|ttl| ttl as u8)
                }
                (libc::SOL_UDP, libc::UDP_GRO) => found.segment = int().map(|size| size as usize),
                (libc::SOL_SOCKET, libc::SCM_TIMESTAMPNS) => found.stamp_ns = nanoseconds(data),
                _ => {}
            }
        }
        found
    }
}

/// What `SO_TIMESTAMPING` says about a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// On `CLOCK_REALTIME`.
    pub software_ns: Option<u64>,
    /// On the NIC's own clock.
    pub hardware_ns: Option<u64>,
}

impl Stamp {
    pub(super) fn parse(control: &[u8]) -> Self {
        let stamps = entries(control)
            .find(|&(level, kind, _)| (level, kind) == (libc::SOL_SOCKET, libc::SCM_TIMESTAMPING));
        // The entry has three timespecs. One that was not taken is zero.
        let time = |index: usize| {
            let (_, _, timespecs) = stamps?;
            let ns = nanoseconds(timespecs.get(2 * WORD * index..)?)?;
            (ns != 0).then_some(ns)
        };
        Self {
            software_ns: time(0).or(Ancillary::parse(control).stamp_ns),
            hardware_ns: time(2),
        }
    }
}

#[inline]
fn nanoseconds(timespec: &[u8]) -> Option<u64> {
    let part = |at| field(timespec, at).map(|bytes| usize::from_ne_bytes(bytes) as u64);
    Some(part(0)? * 1_000_000_000 + part(WORD)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hardware_stamp_is_the_third_time() {
        let times: Vec<u8> = [1, 2, 0, 0, 3, 4]
            .into_iter()
            .flat_map(usize::to_ne_bytes)
            .collect();
        let mut control = Control::BLANK;
        let len = control.put(0, libc::SOL_SOCKET, libc::SCM_TIMESTAMPING, &times);
        let stamp = Stamp::parse(control.filled(len));
        assert_eq!(
            (stamp.software_ns, stamp.hardware_ns),
            (Some(1_000_000_002), Some(3_000_000_004))
        );
    }
}
