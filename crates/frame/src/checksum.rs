//! The Internet checksum (RFC 1071). Words are summed in the host's byte order, which gives the
//! same result.

/// As [`sum`], for a received payload. Bytes that were just written are better left to [`sum`]: a
/// wide load would have to wait until the stores under it have landed.
#[cfg(feature = "vector")]
#[inline(always)]
pub fn sum_payload(bytes: &[u8]) -> u64 {
    #[inline(never)]
    fn portable(bytes: &[u8]) -> u64 {
        sum(bytes)
    }
    shortwire_sys::vector::sum_words(bytes).unwrap_or_else(|| portable(bytes))
}

#[cfg(not(feature = "vector"))]
pub use sum as sum_payload;

/// A sum that has not been folded yet. It is far below 2^64, so many can be added together.
#[inline(always)]
pub fn sum(bytes: &[u8]) -> u64 {
    let word = |bytes: &[u8; 8]| u128::from(u64::from_ne_bytes(*bytes));
    let words = |chunk: &[u8]| chunk.as_chunks().0.iter().map(word).sum::<u128>();
    // The last few bytes come from one load that overlaps the words before them, which spares a
    // branch for each.
    let mut total = match bytes.last_chunk() {
        Some(last) => {
            // It takes two shifts, since one of all 64 bits would overflow.
            let tail = u64::from_le_bytes(*last) >> 8 >> (56 - bytes.len() % 8 * 8);
            word(&tail.to_le_bytes())
        }
        None => {
            let mut padded = [0; 8];
            padded[..bytes.len()].copy_from_slice(bytes);
            return u64::from(u32::from_ne_bytes(padded.as_chunks().0[0]))
                + u64::from(u32::from_ne_bytes(padded.as_chunks().0[1]));
        }
    };
    let (blocks, rest) = bytes.as_chunks::<32>();
    for block in blocks {
        total += words(block);
    }
    if let Some(half) = rest.first_chunk::<16>() {
        total += words(half);
    }
    if rest.len() & 8 != 0 {
        total += words(&rest[rest.len() & 16..][..8]);
    }
    u64::from(total as u32) + u64::from((total >> 32) as u32) + (total >> 64) as u64
}

/// What a 16-bit header field with this value adds to a sum.
#[inline(always)]
pub fn field(value: u16) -> u64 {
    value.to_be().into()
}

#[inline(always)]
pub fn fold(sum: u64) -> u16 {
    // Adding a number to itself rotated by half leaves the end-around sum of its halves in the
    // upper one.
    let half = (sum.wrapping_add(sum.rotate_left(32)) >> 32) as u32;
    (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_sums_agree_with_the_definition_at_every_length_and_alignment() {
        let mut rng = fastrand::Rng::with_seed(1);
        for bytes in [(0..400).map(|_| rng.u8(..)).collect(), vec![0xff; 400]] {
            let ranges = (0..4).flat_map(|start| (start..400).map(move |end| start..end));
            for range in ranges {
                let part = &bytes[range];
                let words = part
                    .chunks(2)
                    .map(|pair| u16::from_ne_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
                let expected = words.fold(0u16, |total, word| {
                    total.wrapping_add(word) + u16::from(total.checked_add(word).is_none())
                });
                assert_eq!([fold(sum(part)), fold(sum_payload(part))], [expected; 2]);
            }
        }
    }
}
