//! `budget`: the time that a link leaves for each packet, and what this host spends it on.

mod costs;

use shortwire_base::{Error, Result};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::budget::Budget;

pub use costs::measure;

/// The Ethernet header and checksum.
const ETHERNET_BYTES: usize = 14 + 4;
/// The preamble, the start byte and the gap between frames.
const FRAMING_BYTES: usize = 7 + 1 + 12;
const SMALLEST_FRAME: usize = 64;
const LARGEST_FRAME: usize = 65_535 + 40 + ETHERNET_BYTES + 8;
const USUAL_MTU: usize = 1500;
/// What an IPv4 UDP datagram adds to its payload, as a frame.
pub const UDP_FRAME_OVERHEAD: usize = ETHERNET_BYTES + 20 + 8;

#[derive(Clone, Copy, Debug)]
pub enum Size {
    Frame(usize),
    Payload {
        bytes: usize,
        is_ipv6: bool,
        is_tcp: bool,
        has_vlan: bool,
    },
}

pub fn calculate(link_bits_per_s: f64, size: Size) -> Result<Budget> {
    let mut notes = Vec::new();
    let (unpadded, payload_bytes) = match size {
        Size::Frame(bytes) => (bytes, None),
        Size::Payload {
            bytes,
            is_ipv6,
            is_tcp,
            has_vlan,
        } => {
            let ip_header = if is_ipv6 { 40 } else { 20 };
            // Linux puts the 12-byte timestamp option in every TCP segment.
            let transport_header = if is_tcp { 32 } else { 8 };
            let packet = bytes.saturating_add(ip_header + transport_header);
            if packet > USUAL_MTU {
                notes.push(format!(
                    "This is one frame only with an MTU of {packet} or more."
                ));
            }
            (
                packet.saturating_add(ETHERNET_BYTES + 4 * usize::from(has_vlan)),
                Some(bytes),
            )
        }
    };
    if !(1..=LARGEST_FRAME).contains(&unpadded) {
        return Err(Error::invalid(format!(
            "a frame has 1 to {LARGEST_FRAME} bytes, and this one would have {unpadded}."
        )));
    }
    if unpadded < SMALLEST_FRAME {
        notes.push(format!(
            "Ethernet pads a frame of {unpadded} bytes to {SMALLEST_FRAME}."
        ));
    }
    let frame_bytes = unpadded.max(SMALLEST_FRAME);
    let wire_bytes = frame_bytes + FRAMING_BYTES;
    let bits = 8.0 * wire_bytes as f64;
    let per_s = link_bits_per_s / bits;
    Ok(Budget {
        version: DOCUMENT_VERSION,
        link_bits_per_s,
        payload_bytes,
        frame_bytes,
        wire_bytes,
        packets_per_s: if per_s < 100.0 { per_s } else { per_s.round() },
        ns_per_packet: bits * 1e9 / link_bits_per_s,
        notes,
        ..Budget::default()
    })
}
