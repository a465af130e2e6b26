//! The packets of a pcap or pcapng file.

use std::io::{Cursor, Read};

use pcap_parser::traits::{PcapNGPacketBlock, PcapReaderIterator};
use pcap_parser::{Block, LegacyPcapReader, Linktype, PcapBlockOwned, PcapError, PcapNGReader};

/// Several times tcpdump's longest packet.
const BUFFER_BYTES: usize = 1 << 21;
const PCAPNG_MAGIC: [u8; 4] = [0x0a, 0x0d, 0x0d, 0x0a];
/// With microseconds and with nanoseconds. Either may be in either byte order.
const PCAP_MAGICS: [u32; 2] = [0xa1b2_c3d4, 0xa1b2_3c4d];
const NS_PER_S: u64 = 1_000_000_000;

/// Whether a file that starts like this is a capture.
pub fn is_capture(start: &[u8]) -> bool {
    start.first_chunk().is_some_and(|&magic| {
        let readings = [u32::from_be_bytes(magic), u32::from_le_bytes(magic)];
        magic == PCAPNG_MAGIC || readings.iter().any(|magic| PCAP_MAGICS.contains(magic))
    })
}

pub struct Packet<'a> {
    pub link: Linktype,
    /// Its place among the file's interfaces.
    pub interface: u32,
    /// It is 0 where the file has none.
    pub time_ns: u64,
    pub bytes: &'a [u8],
    /// Whether the capture kept only its start.
    pub is_truncated: bool,
}

/// How the reading of a file ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Whole,
    CutOff,
    Damaged,
}

struct Interface {
    link: Linktype,
    ticks_per_s: u64,
}

#[derive(Default)]
struct Interfaces(Vec<Interface>);

impl Interfaces {
    fn packet<'a>(
        &self,
        interface: u32,
        ticks: u64,
        bytes: &'a [u8],
        whole_len: u32,
    ) -> Option<Packet<'a>> {
        let Interface { link, ticks_per_s } = *self.0.get(interface as usize)?;
        let time_ns = u128::from(ticks) * u128::from(NS_PER_S) / u128::from(ticks_per_s.max(1));
        Some(Packet {
            link,
            interface,
            time_ns: time_ns as u64,
            bytes,
            is_truncated: bytes.len() < whole_len as usize,
        })
    }

    /// Learns from a block, and returns its packet if it has one.
    fn read<'a>(&mut self, block: &'a PcapBlockOwned<'_>) -> Result<Option<Packet<'a>>, End> {
        let packet = match block {
            PcapBlockOwned::LegacyHeader(header) => {
                let ticks_per_s = if header.is_nanosecond_precision() {
                    NS_PER_S
                } else {
                    1_000_000
                };
                // The upper bits say whether frames end with their checksum.
                let link = Linktype(header.network.0 & 0xffff);
                self.0.push(Interface { link, ticks_per_s });
                return Ok(None);
            }
            PcapBlockOwned::Legacy(packet) => {
                let ticks =
                    u64::from(packet.ts_sec) * self.0[0].ticks_per_s + u64::from(packet.ts_usec);
                self.packet(0, ticks, packet.data, packet.origlen)
            }
            PcapBlockOwned::NG(Block::SectionHeader(_)) => {
                self.0.clear();
                return Ok(None);
            }
            PcapBlockOwned::NG(Block::InterfaceDescription(interface)) => {
                let ticks_per_s = interface.ts_resolution().ok_or(End::Damaged)?;
                self.0.push(Interface {
                    link: interface.linktype,
                    ticks_per_s,
                });
                return Ok(None);
            }
            PcapBlockOwned::NG(Block::EnhancedPacket(packet)) => {
                let ticks = u64::from(packet.ts_high) << 32 | u64::from(packet.ts_low);
                self.packet(packet.if_id, ticks, packet.packet_data(), packet.origlen)
            }
            PcapBlockOwned::NG(Block::SimplePacket(packet)) => {
                self.packet(0, 0, packet.packet_data(), packet.origlen)
            }
            PcapBlockOwned::NG(_) => return Ok(None),
        };
        packet.map(Some).ok_or(End::Damaged)
    }
}

fn open<'a>(mut file: impl Read + 'a) -> Result<Box<dyn PcapReaderIterator + 'a>, End> {
    // The parser needs the whole header from its first read. What came before an error still
    // counts.
    let mut start = Vec::new();
    let _ = file
        .by_ref()
        .take(BUFFER_BYTES as u64)
        .read_to_end(&mut start);
    let is_pcapng = start.starts_with(&PCAPNG_MAGIC);
    let file = Cursor::new(start).chain(file);
    let end = |error| match error {
        PcapError::Incomplete(_) => End::CutOff,
        _ => End::Damaged,
    };
    Ok(if is_pcapng {
        Box::new(PcapNGReader::new(BUFFER_BYTES, file).map_err(end)?)
    } else {
        Box::new(LegacyPcapReader::new(BUFFER_BYTES, file).map_err(end)?)
    })
}

/// Visits each packet, as far as the file can be read.
pub fn read<E>(
    file: impl Read,
    mut visit: impl FnMut(Packet<'_>) -> Result<(), E>,
) -> Result<End, E> {
    let mut reader = match open(file) {
        Ok(reader) => reader,
        Err(end) => return Ok(end),
    };
    let mut interfaces = Interfaces::default();
    loop {
        match reader.next() {
            Ok((len, block)) => {
                match interfaces.read(&block) {
                    Ok(Some(packet)) => visit(packet)?,
                    Ok(None) => {}
                    Err(end) => return Ok(end),
                }
                reader.consume_noshift(len);
            }
            Err(PcapError::Eof) => return Ok(End::Whole),
            Err(PcapError::UnexpectedEof) => return Ok(End::CutOff),
            // A compressed file that is cut off fails here.
            Err(PcapError::Incomplete(_)) => {
                if reader.refill().is_err() {
                    return Ok(End::CutOff);
                }
            }
            Err(_) => return Ok(End::Damaged),
        }
    }
}
