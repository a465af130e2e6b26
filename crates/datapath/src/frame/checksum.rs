//! The Internet checksum (RFC 1071). Words are summed in the host's byte order, which gives the same result.

/// A sum that has not been folded yet. It has room for far more than a datagram.
#[inline(always)]
pub fn sum(bytes: &[u8]) -> u64 {
    // Both halves of each 64-bit word are added up separately, so nothing carries and the loop is vectorised.
    let (words, rest) = bytes.as_chunks::<8>();
    let (mut low, mut high) = (0u64, 0u64);
    for word in words.iter().map(|word| u64::from_ne_bytes(*word)) {
        low += word & 0xffff_ffff;
        high += word >> 32;
    }
    let (quads, rest) = rest.as_chunks::<4>();
    let (pairs, rest) = rest.as_chunks::<2>();
    low + high
        + quads.first().map_or(0, |quad| u64::from(u32::from_ne_bytes(*quad)))
        + pairs.first().map_or(0, |pair| u64::from(u16::from_ne_bytes(*pair)))
        + rest.first().map_or(0, |&byte| u64::from(u16::from_ne_bytes([byte, 0])))
}

/// What a 16-bit header field with this value adds to a sum.
#[inline(always)]
pub fn field(value: u16) -> u64 {
    value.to_be().into()
}

#[inline(always)]
pub fn fold(sum: u64) -> u16 {
    // Adding a number to itself rotated by half leaves the end-around sum of its halves in the upper one.
    let half = (sum.wrapping_add(sum.rotate_left(32)) >> 32) as u32;
    (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
}
