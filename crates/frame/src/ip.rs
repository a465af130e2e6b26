//! What differs between IPv4 and IPv6. Everything else is compiled once for each, so a packet's
//! version is tested only once.

use core::net::IpAddr;

use super::be16;
use super::checksum::{field, fold, sum};

pub const UDP: u8 = 17;
pub const TTL: u8 = 64;
const DONT_FRAGMENT: u16 = 0x4000;
const FRAGMENT_BITS: u16 = 0x3fff;

/// The fields of a header that its sender chooses.
#[derive(Clone, Copy, Debug)]
pub struct Marks {
    pub tos: u8,
    pub ttl: u8,
    /// With an id, routers may fragment an IPv4 packet. It is not read from a packet.
    pub fragment_id: Option<u16>,
}

impl Default for Marks {
    fn default() -> Self {
        Self {
            tos: 0,
            ttl: TTL,
            fragment_id: None,
        }
    }
}

/// An IP packet that holds a whole UDP datagram.
pub struct Packet<'a, A> {
    pub source: &'a A,
    pub destination: &'a A,
    pub marks: Marks,
    pub payload: &'a [u8],
    pub header_is_intact: bool,
}

/// An address as it stands in a header, and with it the IP version.
pub trait Address: Copy + PartialEq + AsRef<[u8]> + Into<IpAddr> + 'static {
    const ETHERNET_TYPE: u16;
    const HEADER: usize;
    /// Whether a UDP checksum may be left out.
    const CHECKSUM_IS_OPTIONAL: bool;

    fn parse(packet: &[u8]) -> Option<Packet<'_, Self>>;

    /// Whether the kernel would refuse it as a source. A reply to it would reach many hosts, or
    /// none.
    fn is_bad_source(&self) -> bool;

    /// `addresses_sum` is the sum of both addresses.
    fn write_header(
        out: &mut [u8],
        source: &Self,
        destination: &Self,
        addresses_sum: u64,
        marks: Marks,
        udp_len: u16,
    );
}

impl Address for [u8; 4] {
    const ETHERNET_TYPE: u16 = 0x0800;
    const HEADER: usize = 20;
    const CHECKSUM_IS_OPTIONAL: bool = true;

    #[inline(always)]
    fn parse(packet: &[u8]) -> Option<Packet<'_, Self>> {
        let (header, rest) = packet.split_first_chunk::<20>()?;
        // 0x45 is version 4, with no options.
        if header[0] != 0x45 || header[9] != UDP || be16(header, 6) & FRAGMENT_BITS != 0 {
            return None;
        }
        Some(Packet {
            source: header[12..].first_chunk()?,
            destination: header.last_chunk()?,
            marks: Marks {
                tos: header[1],
                ttl: header[8],
                fragment_id: None,
            },
            payload: rest.get(..usize::from(be16(header, 2)).wrapping_sub(Self::HEADER))?,
            header_is_intact: fold(header.chunks(4).map(sum).sum()) == 0xffff,
        })
    }

    #[inline(always)]
    fn is_bad_source(&self) -> bool {
        matches!(self[0], 0 | 127 | 224..=239) || *self == [255; 4]
    }

    #[inline(always)]
    fn write_header(
        out: &mut [u8],
        source: &Self,
        destination: &Self,
        addresses_sum: u64,
        Marks {
            tos,
            ttl,
            fragment_id,
        }: Marks,
        udp_len: u16,
    ) {
        let words = [
            0x4500 | u16::from(tos),
            udp_len + Self::HEADER as u16,
            fragment_id.unwrap_or(0),
            if fragment_id.is_some() {
                0
            } else {
                DONT_FRAGMENT
            },
            u16::from_be_bytes([ttl, UDP]),
        ];
        let checksum = !fold(words.into_iter().map(field).sum::<u64>() + addresses_sum);
        out[..10].copy_from_slice(words.map(u16::to_be_bytes).as_flattened());
        out[10..12].copy_from_slice(&checksum.to_ne_bytes());
        out[12..16].copy_from_slice(source);
        out[16..20].copy_from_slice(destination);
    }
}

impl Address for [u8; 16] {
    const ETHERNET_TYPE: u16 = 0x86dd;
    const HEADER: usize = 40;
    const CHECKSUM_IS_OPTIONAL: bool = false;

    #[inline(always)]
    fn parse(packet: &[u8]) -> Option<Packet<'_, Self>> {
        let (header, rest) = packet.split_first_chunk::<40>()?;
        if header[0] >> 4 != 6 || header[6] != UDP {
            return None;
        }
        Some(Packet {
            source: header[8..].first_chunk()?,
            destination: header.last_chunk()?,
            marks: Marks {
                tos: (be16(header, 0) >> 4) as u8,
                ttl: header[7],
                fragment_id: None,
            },
            payload: rest.get(..be16(header, 4).into())?,
            header_is_intact: true,
        })
    }

    #[inline(always)]
    fn is_bad_source(&self) -> bool {
        match self[0] {
            0 => matches!(
                u128::from_be_bytes(*self),
                0 | 1 | 0xffff_0000_0000..=0xffff_ffff_ffff
            ),
            first => first == 0xff,
        }
    }

    #[inline(always)]
    fn write_header(
        out: &mut [u8],
        source: &Self,
        destination: &Self,
        _: u64,
        Marks { tos, ttl, .. }: Marks,
        udp_len: u16,
    ) {
        let words = [
            0x6000 | u16::from(tos) << 4,
            0,
            udp_len,
            u16::from_be_bytes([UDP, ttl]),
        ];
        out[..8].copy_from_slice(words.map(u16::to_be_bytes).as_flattened());
        out[8..24].copy_from_slice(source);
        out[24..40].copy_from_slice(destination);
    }
}
