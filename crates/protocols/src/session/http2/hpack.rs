//! As much of HTTP/2's header compression (RFC 7541) as a request and a status need.
//!
//! Both sides' dynamic tables are turned off, so no header block depends on an earlier one.

pub const METHOD_GET: u8 = 0x82;
pub const METHOD_POST: u8 = 0x83;
pub const SCHEME_HTTPS: u8 = 0x87;
/// Sets the size of our own table to 0.
pub const NO_TABLE: u8 = 0x20;

/// Names, by their place in the static table.
pub const AUTHORITY: usize = 1;
pub const PATH: usize = 4;
pub const ACCEPT: usize = 19;
pub const CONTENT_LENGTH: usize = 28;
pub const CONTENT_TYPE: usize = 31;

const FIRST_STATUS: usize = 8;
const STATIC_STATUSES: [u16; 7] = [200, 204, 206, 304, 400, 404, 500];
const IS_HUFFMAN: u8 = 0x80;
const STATUS_NAME: &[u8] = b":status";
const STATUS_NAME_IN_HUFFMAN: &[u8] = &[0xb8, 0x84, 0x8d, 0x36, 0xa3];

#[inline]
fn write_integer(out: &mut Vec<u8>, prefix_bits: u32, value: usize) {
    let most = (1 << prefix_bits) - 1;
    out.push(value.min(most) as u8);
    if let Some(mut rest) = value.checked_sub(most) {
        while rest >= 0x80 {
            out.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.push(rest as u8);
    }
}

/// Starts a field whose value of `len` bytes the caller appends.
#[inline]
pub fn start_field(out: &mut Vec<u8>, name: usize, len: usize) {
    write_integer(out, 4, name);
    write_integer(out, 7, len);
}

#[inline]
pub fn write_field(out: &mut Vec<u8>, name: usize, value: &[u8]) {
    start_field(out, name, value.len());
    out.extend_from_slice(value);
}

/// Takes a short string off `block`, and says whether it is in Huffman code.
fn take_string<'a>(block: &mut &'a [u8]) -> Option<(&'a [u8], bool)> {
    let &first = block.split_off_first()?;
    let text = block.split_off(..usize::from(first & !IS_HUFFMAN))?;
    Some((text, first & IS_HUFFMAN != 0))
}

/// The digits 0 to 2 have the 5-bit codes 0 to 2, and 3 to 9 the 6-bit codes from 25 on.
fn decode_digits(code: &[u8]) -> Option<[u8; 3]> {
    let mut bytes = [0xff; 4];
    bytes.get_mut(..code.len())?.copy_from_slice(code);
    let mut bits = u32::from_be_bytes(bytes);
    let mut digits = [0; 3];
    for digit in &mut digits {
        let (value, len) = match (bits >> 27, bits >> 26) {
            (short @ 0..=2, _) => (short, 5),
            (_, long @ 25..=31) => (long - 22, 6),
            _ => return None,
        };
        *digit = b'0' + value as u8;
        bits <<= len;
    }
    Some(digits)
}

/// The status of a response, which is the first field of its header block.
#[inline]
pub fn status(mut block: &[u8]) -> Option<u16> {
    while let [NO_TABLE, rest @ ..] = block {
        block = rest;
    }
    let static_status =
        |index: u8| STATIC_STATUSES.get(usize::from(index).checked_sub(FIRST_STATUS)?);
    let name = match *block.split_off_first()? {
        indexed @ 0x80.. => return static_status(indexed & 0x7f).copied(),
        literal @ 0x40.. => literal & 0x3f,
        0x20.. => return None,
        literal => literal & 0x0f,
    };
    let is_status = match name {
        0 => matches!(
            take_string(&mut block)?,
            (STATUS_NAME, false) | (STATUS_NAME_IN_HUFFMAN, true)
        ),
        _ => static_status(name).is_some(),
    };
    let digits = match take_string(&mut block).filter(|_| is_status)? {
        (code, true) => decode_digits(code)?,
        (text, false) => text.try_into().ok()?,
    };
    let status = str::from_utf8(&digits).ok()?.parse().ok()?;
    (status >= 100).then_some(status)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statuses_and_integers_are_those_of_the_rfcs_examples() {
        assert_eq!(status(b"\x48\x03302\x58"), Some(302));
        assert_eq!(status(b"\x48\x82\x64\x02\x58"), Some(302));
        assert_eq!(status(b"\x48\x83\x64\x0e\xff"), Some(307));
        assert_eq!(status(b"\x20\x88"), Some(200));
        assert_eq!(status(b"\x00\x07:status\x03429"), Some(429));
        for other in [&b"\xbe"[..], b"\x82", b"\x44\x03200", b"\x48\x0220", b""] {
            assert_eq!(status(other), None);
        }
        let mut out = Vec::new();
        write_integer(&mut out, 5, 1337);
        assert_eq!(out, [31, 154, 10]);
    }
}
