//! What Redis and memcached have in common: which keys are read and written, and lines of text.

#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shortwire_base::parameter::{EXPIRY, KEY_PREFIX, KEYS, VALUE_SIZE, WRITES};
use shortwire_base::{Result, require};
use shortwire_datapath::stream::Frame;
use shortwire_model::workload::Cache;

use crate::{Answer, Reply, Request};

pub(crate) const ANSWER_KINDS: [&str; 4] = ["HIT", "MISS", "STORED", "ERROR"];
pub(crate) const HIT: usize = 0;
pub(crate) const MISS: usize = 1;
pub(crate) const STORED: usize = 2;
pub(crate) const ERROR: usize = 3;
/// Enough for every thread of a memcached, and far below the limit of either server.
pub(crate) const CONNECTIONS: usize = 32;

const OWN_PREFIX: &str = "shortwire:";
const DEFAULT_WRITES: f64 = 0.1;
/// With the default value, these take about 1 MB, which evicts nothing that matters.
const DEFAULT_KEYS: u64 = 10_000;
const DEFAULT_VALUE_BYTES: usize = 32;
const DEFAULT_EXPIRY: Duration = Duration::from_secs(60);
const MAX_VALUE_BYTES: usize = 1_000_000;
/// memcached's keys have 250 bytes at most, and the number takes up to 20.
const MAX_PREFIX_BYTES: usize = 230;
/// memcached takes a larger number as a date.
const MAX_EXPIRY_S: u64 = 30 * 86_400;
/// No status, error or header is this long.
const MAX_LINE: usize = 4096;
/// 2^64 divided by the golden ratio. Its multiples spread evenly, and in no repeating pattern.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// What the user said of the mix.
#[derive(Clone, Debug, Default)]
pub struct Wishes {
    pub writes: Option<f64>,
    pub keys: Option<u64>,
    pub key_prefix: Option<String>,
    pub value_sizes: Option<RangeInclusive<usize>>,
    pub expiry: Option<Duration>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mix {
    writes: f64,
    keys: u64,
    pub(crate) key_prefix: String,
    pub(crate) value_sizes: RangeInclusive<usize>,
    pub(crate) expiry_s: u64,
}

impl Wishes {
    /// Turns writes off, unless something about them was asked for.
    pub fn only_read_by_default(&mut self) {
        if self.value_sizes.is_none() && self.expiry.is_none() {
            self.writes.get_or_insert(0.0);
        }
    }
}

/// One request's key, and the length of its value if it is a write.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operation {
    pub key: u64,
    pub value_len: Option<usize>,
}

impl Mix {
    pub(crate) fn new(wishes: Wishes) -> Result<Self> {
        let key_prefix = wishes.key_prefix.unwrap_or(OWN_PREFIX.into());
        require!(
            key_prefix.starts_with(OWN_PREFIX) || wishes.writes.is_some(),
            "writes would replace the server's own keys under this {KEY_PREFIX}, and make them \
             expire. Give {WRITES} 0 to only read, or a share if that is what you want."
        );
        let is_plain = |byte: u8| !byte.is_ascii_control() && byte != b' ';
        require!(
            key_prefix.len() <= MAX_PREFIX_BYTES && key_prefix.bytes().all(is_plain),
            "{KEY_PREFIX} has {MAX_PREFIX_BYTES} bytes at most, and no spaces or control \
             characters."
        );
        let value_sizes = wishes
            .value_sizes
            .unwrap_or(DEFAULT_VALUE_BYTES..=DEFAULT_VALUE_BYTES);
        require!(
            *value_sizes.end() <= MAX_VALUE_BYTES,
            "{VALUE_SIZE} can be {MAX_VALUE_BYTES} bytes at most."
        );
        let expiry = wishes.expiry.unwrap_or(DEFAULT_EXPIRY);
        require!(
            (1..=MAX_EXPIRY_S).contains(&expiry.as_secs()) && expiry.subsec_nanos() == 0,
            "{EXPIRY} is a whole number of seconds, from 1s to 30d."
        );
        let keys = wishes.keys.unwrap_or(DEFAULT_KEYS);
        require!(keys > 0, "{KEYS} must be more than 0.");
        Ok(Self {
            writes: wishes.writes.unwrap_or(DEFAULT_WRITES),
            keys,
            key_prefix,
            value_sizes,
            expiry_s: expiry.as_secs(),
        })
    }

    pub fn describe(&self) -> Cache {
        Cache {
            writes: self.writes,
            keys: self.keys,
            key_prefix: self.key_prefix.clone(),
            value_size_bytes: [*self.value_sizes.start(), *self.value_sizes.end()],
            expiry_ns: self.expiry_s * 1_000_000_000,
        }
    }

    /// A warm-up and a probe only read.
    #[inline]
    pub(crate) fn is_write(&self, request: Request) -> bool {
        let place = (request.ordinal.wrapping_mul(GOLDEN) >> 32) as u32;
        request.counted && f64::from(place) < self.writes * 2f64.powi(32)
    }

    /// It follows from the request's place in the run, so every run asks the same.
    #[inline]
    pub(crate) fn operation(&self, request: Request) -> Operation {
        let mut random = fastrand::Rng::with_seed(request.ordinal.wrapping_mul(GOLDEN));
        Operation {
            key: random.u64(..self.keys),
            value_len: self
                .is_write(request)
                .then(|| random.usize(self.value_sizes.clone())),
        }
    }

    /// Says if a read got the answer to a write, or the other way round.
    #[inline]
    pub(crate) fn mismatch(&self, answers_a_write: bool, request: Request) -> Option<&'static str> {
        (answers_a_write != self.is_write(request)).then_some("payload_differs")
    }
}

#[inline]
pub(crate) fn answer(kind: usize) -> Reply {
    Reply::Answer(Answer {
        kind,
        refused: kind == ERROR,
        ..Answer::default()
    })
}

/// Takes the pieces of a request. So one function gives both its length and its bytes.
pub(crate) trait Sink {
    fn bytes(&mut self, bytes: &[u8]);
    fn number(&mut self, number: u64);
}

#[inline]
pub(crate) fn digits(number: u64) -> usize {
    number.checked_ilog10().unwrap_or(0) as usize + 1
}

impl Sink for usize {
    #[inline]
    fn bytes(&mut self, bytes: &[u8]) {
        *self += bytes.len();
    }

    #[inline]
    fn number(&mut self, number: u64) {
        *self += digits(number);
    }
}

impl Sink for &mut [u8] {
    #[inline]
    fn bytes(&mut self, bytes: &[u8]) {
        let (filled, rest) = std::mem::take(self).split_at_mut(bytes.len());
        filled.copy_from_slice(bytes);
        *self = rest;
    }

    #[inline]
    fn number(&mut self, mut number: u64) {
        let (filled, rest) = std::mem::take(self).split_at_mut(digits(number));
        for digit in filled.iter_mut().rev() {
            *digit = b'0' + (number % 10) as u8;
            number /= 10;
        }
        *self = rest;
    }
}

/// A value of letters, so that it is harmless wherever it is shown.
pub(crate) fn value(mix: &Mix) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(0);
    (0..*mix.value_sizes.end())
        .map(|_| random.alphabetic() as u8)
        .collect()
}

/// The first line, without its CRLF. An error is what to say of the frame instead.
#[inline]
pub(crate) fn first_line(bytes: &[u8]) -> std::result::Result<&[u8], Frame> {
    let start = &bytes[..bytes.len().min(MAX_LINE)];
    match start.iter().position(|&byte| byte == b'\n') {
        Some(end) => start[..end]
            .strip_suffix(b"\r")
            .ok_or(Frame::Bad("malformed")),
        None if start.len() == MAX_LINE => Err(Frame::Bad("malformed")),
        None => Err(Frame::Unknown),
    }
}

/// A length in decimal digits.
#[inline]
pub(crate) fn length(text: &[u8]) -> Option<usize> {
    let is_number = (1..=9).contains(&text.len()) && text.iter().all(u8::is_ascii_digit);
    is_number.then(|| {
        text.iter()
            .fold(0, |len, digit| 10 * len + usize::from(digit - b'0'))
    })
}

/// The server's words, made safe to print.
pub(crate) fn quoted(message: &[u8]) -> String {
    let line = message
        .split(|byte| b"\r\n".contains(byte))
        .next()
        .unwrap_or_default();
    format!("{:?}", String::from_utf8_lossy(line))
}
