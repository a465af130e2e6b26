//! Small pieces that several wire formats share.

use std::sync::Arc;

/// Fills requests past their header. It changes from byte to byte, so that a reply with shifted or
/// zeroed bytes is noticed.
pub fn padding(len: usize) -> Arc<[u8]> {
    (0..len).map(|at| (at % 251) as u8 + 1).collect()
}

#[inline]
pub fn be_u32(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

#[inline]
pub fn be_u64(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// Why a message of `len` bytes whose header says `declared` is refused, if it is.
#[inline]
pub fn check_length(len: usize, declared: usize) -> Result<(), &'static str> {
    match len.cmp(&declared) {
        std::cmp::Ordering::Less => Err("truncated"),
        std::cmp::Ordering::Equal => Ok(()),
        std::cmp::Ordering::Greater => Err("oversize"),
    }
}
