//! Reading and writing the frames of HTTP/2.

use shortwire_datapath::stream::session::Fault;

pub const MAX_31_BITS: u32 = u32::MAX >> 1;
const FRAME_HEADER: usize = 9;
/// The default, which we never raise. Any request fits it too.
const MAX_FRAME: usize = 16_384;
pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PUSH_PROMISE: u8 = 5;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;

pub const END_STREAM: u8 = 0x01;
pub const ACK: u8 = 0x01;
pub const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const HAS_PRIORITY: u8 = 0x20;

#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: &'a [u8],
}

pub fn broken(what: &str) -> Fault {
    Fault::Broken {
        reason: "http2_error",
        message: format!("its HTTP/2 can't be followed: {what}."),
    }
}

pub fn u31(bytes: &[u8]) -> Result<u32, Fault> {
    let bytes = bytes
        .first_chunk()
        .ok_or_else(|| broken("a frame is too short"))?;
    Ok(u32::from_be_bytes(*bytes) & MAX_31_BITS)
}

impl<'a> Frame<'a> {
    /// Takes the first frame off `bytes`, if all of it is there.
    #[inline]
    pub fn take(bytes: &mut &'a [u8]) -> Result<Option<Self>, Fault> {
        let Some((&[high, middle, low, kind, flags, ref stream @ ..], rest)) =
            bytes.split_first_chunk::<FRAME_HEADER>()
        else {
            return Ok(None);
        };
        let len = u32::from_be_bytes([0, high, middle, low]) as usize;
        if len > MAX_FRAME {
            return Err(broken("a frame is too long"));
        }
        let Some((payload, rest)) = rest.split_at_checked(len) else {
            return Ok(None);
        };
        *bytes = rest;
        Ok(Some(Self {
            kind,
            flags,
            stream: u31(stream)?,
            payload,
        }))
    }

    /// The payload of DATA or HEADERS, without the padding and the priority.
    #[inline]
    pub fn content(&self) -> Result<&'a [u8], Fault> {
        let mut content = Some(self.payload);
        if self.flags & PADDED != 0 {
            content = self
                .payload
                .split_first()
                .and_then(|(&padding, rest)| rest.get(..rest.len().checked_sub(padding.into())?));
        }
        if self.kind == HEADERS && self.flags & HAS_PRIORITY != 0 {
            content = content.and_then(|content| content.get(5..));
        }
        content.ok_or_else(|| broken("a frame is too short"))
    }
}

#[inline]
pub fn write_frame(
    out: &mut Vec<u8>,
    kind: u8,
    flags: u8,
    stream: u32,
    fill: impl FnOnce(&mut Vec<u8>),
) {
    let start = out.len();
    out.extend_from_slice(&[0, 0, 0, kind, flags]);
    out.extend_from_slice(&stream.to_be_bytes());
    fill(out);
    let len = (out.len() - start - FRAME_HEADER) as u32;
    out[start..][..3].copy_from_slice(&len.to_be_bytes()[1..]);
}
