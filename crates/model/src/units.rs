//! Reading and showing durations, rates, sizes, CPU lists and port ranges.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ParseError;

const LONGEST: Duration = Duration::from_secs(10 * 366 * 86_400);
/// One more than the highest CPU number that Linux allows.
pub const CPU_LIMIT: usize = 8192;

fn error<T>(message: impl Into<String>) -> Result<T, ParseError> {
    Err(ParseError(message.into()))
}

/// Lower case, with no spaces and no digit separators.
fn tidy(text: &str) -> String {
    text.chars()
        .filter(|c| !c.is_whitespace() && *c != '_')
        .flat_map(char::to_lowercase)
        .collect()
}

/// Reads `50us`, `50µs`, `1.5s` or `2h30m`. Only zero needs no unit.
pub fn parse_duration(text: &str) -> Result<Duration, ParseError> {
    let text = tidy(text).replace(['µ', 'μ'], "u");
    let text = if text.starts_with('.') {
        format!("0{text}")
    } else {
        text
    };
    match (text.parse::<f64>(), humantime::parse_duration(&text)) {
        (Ok(0.0), _) => Ok(Duration::ZERO),
        (Ok(number), _) if number.is_finite() && number > 0.0 => {
            error(format!("add a unit, as in {text}s, {text}ms or {text}us"))
        }
        (_, Ok(duration)) if duration <= LONGEST => Ok(duration),
        (_, Ok(_)) => error("a duration can be 10 years at most"),
        _ => error("write a duration such as 50us, 200ms, 2s or 5m"),
    }
}

/// Reads a number that is not negative, with an optional `k`, `M` or `G`.
pub fn parse_number(text: &str) -> Result<f64, ParseError> {
    let text = tidy(text);
    let scaled = [('k', "e3"), ('m', "e6"), ('g', "e9")]
        .into_iter()
        .find_map(|(suffix, exponent)| Some(format!("{}{exponent}", text.strip_suffix(suffix)?)));
    match scaled.unwrap_or(text).parse::<f64>() {
        Ok(number) if number.is_finite() && number.is_sign_positive() => Ok(number),
        _ => error("write a number such as 500, 10k or 1.5M"),
    }
}

/// Reads a rate per second, such as `10k` or `1.5M/s`.
pub fn parse_rate(text: &str) -> Result<f64, ParseError> {
    match parse_number(tidy(text).trim_end_matches("/s"))? {
        rate @ 0.001..=1e9 => Ok(rate),
        _ => error("a rate must be between 0.001 and 1G per second"),
    }
}

/// Reads bits per second, such as `10G`, `2.5Gbit/s`, `100 Mbps` or `10GbE`.
pub fn parse_link_speed(text: &str) -> Result<f64, ParseError> {
    if ["B/s", "Bps"]
        .iter()
        .any(|unit| text.trim().ends_with(unit))
    {
        return error(
            "that is bytes per second. Write bits, which are 8 times as many, as in 100M or 10G",
        );
    }
    let text = tidy(text);
    let number = ["bit/s", "bits/s", "bit", "bps", "b/s", "be", "b", "e"]
        .iter()
        .find_map(|unit| text.strip_suffix(unit));
    match parse_number(number.unwrap_or(&text)) {
        Ok(speed @ 1e3..=1e15) => Ok(speed),
        _ => error("write bits per second with k, M or G, such as 100M or 10G"),
    }
}

/// Reads a whole number from 1 upwards, such as `256` or `10k`.
pub fn parse_count(text: &str) -> Result<u64, ParseError> {
    match parse_number(text)? {
        count @ 1.0..=1e15 if count.fract() == 0.0 => Ok(count as u64),
        _ => error("write a whole number from 1 to 10^15"),
    }
}

/// Reads a size in bytes, such as `100`, `100B` or `64KiB`.
pub fn parse_bytes(text: &str) -> Result<usize, ParseError> {
    let text = tidy(text);
    let digits = text.trim_end_matches(char::is_alphabetic);
    let scale = match &text[digits.len()..] {
        "" | "b" => Some(1),
        "kib" => Some(1 << 10),
        "mib" => Some(1 << 20),
        _ => None,
    };
    if let Ok(number) = digits.parse::<usize>()
        && let Some(scale) = scale
        && let Some(bytes) = number.checked_mul(scale)
    {
        return Ok(bytes);
    }
    error("write a number of bytes, such as 100 or 64KiB")
}

/// Reads a size on disk, such as `200MB` or `1.5GiB`.
pub fn parse_disk_size(text: &str) -> Result<u64, ParseError> {
    let text = tidy(text);
    let digits = text.trim_end_matches(char::is_alphabetic);
    let scale = match &text[digits.len()..] {
        "m" | "mb" => Some(1e6),
        "g" | "gb" => Some(1e9),
        "mib" => Some(f64::from(1 << 20)),
        "gib" => Some(f64::from(1 << 30)),
        _ => None,
    };
    match (digits.parse::<f64>(), scale) {
        (Ok(number @ 0.0..), Some(scale)) => Ok((number * scale) as u64),
        _ => error("write a size such as 200MB or 2GB"),
    }
}

/// The most sizes in a sweep.
const MAX_SIZES: usize = 10_000;

/// Reads a list of sizes and ranges: `32,100`, `64-1024`, which doubles, or `100-1500:200`, which
/// steps.
pub fn parse_sizes(text: &str) -> Result<Vec<usize>, ParseError> {
    let mut sizes = Vec::new();
    for part in text.split(',').filter(|part| !part.trim().is_empty()) {
        let (range, step) = match part.split_once(':') {
            Some((range, step)) => (range, Some(step)),
            None => (part, None),
        };
        let (first, last) = range
            .split_once("..")
            .or(range.split_once('-'))
            .unwrap_or((range, range));
        let first = parse_bytes(first)?;
        let last = parse_bytes(last)?;
        let step = step.map(parse_bytes).transpose()?;
        if first == 0 || first > last || step == Some(0) {
            return error(
                "write sizes from 1 up and rising ranges, as in 32,100 or 64-1024 (doubling) or \
                 100-1500:200",
            );
        }
        let mut size = first;
        while size < last && sizes.len() <= MAX_SIZES {
            sizes.push(size);
            size = size.saturating_add(step.unwrap_or(size));
        }
        sizes.push(last);
        if sizes.len() > MAX_SIZES {
            break;
        }
    }
    match sizes.len() {
        1..=MAX_SIZES => Ok(sizes),
        _ => error(format!("a sweep has 1 to {MAX_SIZES} sizes")),
    }
}

/// Reads a DSCP by its number or its name: `46`, `0x2e`, `ef`, `af41` or `cs6`.
pub fn parse_dscp(text: &str) -> Result<u8, ParseError> {
    let text = tidy(text);
    let value = match text.as_bytes() {
        b"ef" => Some(46),
        [b'c', b's', class @ b'0'..=b'7'] => Some(8 * (class - b'0')),
        [b'a', b'f', class @ b'1'..=b'4', drop @ b'1'..=b'3'] => {
            Some(8 * (class - b'0') + 2 * (drop - b'0'))
        }
        _ => match text.strip_prefix("0x") {
            Some(digits) => u8::from_str_radix(digits, 16).ok(),
            None => text.parse().ok(),
        },
    };
    match value {
        Some(dscp @ 0..64) => Ok(dscp),
        _ => error(
            "write 0 to 63, or a name such as ef, af41 or cs6. A TOS byte is 4 times its DSCP",
        ),
    }
}

/// Reads `5%` or `0.05`.
pub fn parse_share(text: &str) -> Result<f64, ParseError> {
    let text = tidy(text);
    let share = match text.strip_suffix('%') {
        Some(percent) => format!("{percent}e-2").parse(),
        None => text.parse(),
    };
    match share {
        Ok(share @ 0.0..=1.0) => Ok(share),
        _ => error("write a percentage from 0 to 100%, such as 5%"),
    }
}

pub fn parse_margin(text: &str) -> Result<f64, ParseError> {
    match parse_share(text) {
        Ok(share @ ..1.0) => Ok(share),
        _ => error("write a percentage below 100, such as 5%"),
    }
}

/// Reads one size, or a range such as `100-4KiB`.
pub fn parse_byte_range(text: &str) -> Result<RangeInclusive<usize>, ParseError> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    match (parse_bytes(least), parse_bytes(most)) {
        (Ok(least), Ok(most)) if least <= most => Ok(least..=most),
        _ => error("write a number of bytes, or a rising range such as 100-4KiB"),
    }
}

/// Reads a factor such as `2`, `2x` or `0.5`.
pub fn parse_factor(text: &str) -> Result<f64, ParseError> {
    match tidy(text).trim_end_matches('x').parse() {
        Ok(factor @ 1e-6..=1e9) => Ok(factor),
        _ => error("write a factor above 0, such as 2 or 0.5"),
    }
}

/// Writes `94.1 Mbit/s`.
pub fn show_bits(per_s: f64) -> String {
    // The limits are where three digits would round up to 1000.
    let (scale, prefix) = if per_s >= 0.9995 * 1e9 {
        (1e9, "G")
    } else if per_s >= 0.9995 * 1e6 {
        (1e6, "M")
    } else {
        (1e3, "k")
    };
    format!("{} {prefix}bit/s", three_digits(per_s / scale))
}

fn parse_range<T: FromStr + PartialOrd>(text: &str) -> Option<RangeInclusive<T>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
    if range.is_empty() { None } else { Some(range) }
}

/// Reads `5000` or `5000-5255`.
pub fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, ParseError> {
    match parse_range::<u16>(text) {
        Some(ports) if *ports.start() > 0 => Ok(ports),
        _ => error("write a port or a rising range within 1-65535, such as 5000 or 5000-5255"),
    }
}

/// Where workers are pinned.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Cpus {
    #[default]
    Auto,
    None,
    /// In the order given.
    List(Vec<usize>),
}

impl Cpus {
    pub(crate) fn range(text: &str) -> Option<RangeInclusive<usize>> {
        parse_range(text).filter(|range| *range.end() < CPU_LIMIT)
    }
}

impl FromStr for Cpus {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match tidy(text).as_str() {
            "auto" => return Ok(Self::Auto),
            "none" => return Ok(Self::None),
            _ => {}
        }
        let mut list = Vec::new();
        let mut seen = HashSet::new();
        for part in text.split(',') {
            let Some(range) = Self::range(part) else {
                return error(format!(
                    "write CPUs below {CPU_LIMIT} as in 0-3,8, or `none` to leave threads unpinned"
                ));
            };
            list.extend(range.filter(|cpu| seen.insert(*cpu)));
        }
        Ok(Self::List(list))
    }
}

/// Writes CPUs as `0-3,8`.
pub fn show_cpus(cpus: &[usize]) -> String {
    let show = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    cpus.chunk_by(|a, b| a + 1 == *b)
        .map(show)
        .collect::<Vec<_>>()
        .join(",")
}

/// Three significant digits, for a value below 1000.
fn three_digits(value: f64) -> String {
    let decimals = match value {
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}")
}

/// Writes nanoseconds as `850 ns`, `5.72 µs` or `1.00 s`.
pub fn show_duration(ns: f64) -> String {
    match ns {
        ..999.5 => format!("{ns:.0} ns"),
        ..999.5e3 => format!("{} µs", three_digits(ns / 1e3)),
        ..999.5e6 => format!("{} ms", three_digits(ns / 1e6)),
        _ => format!("{} s", three_digits(ns / 1e9)),
    }
}

/// Writes `1,234,567`.
pub fn show_count(count: u64) -> String {
    let digits = count.to_string();
    let groups: Vec<_> = digits
        .as_bytes()
        .rchunks(3)
        .rev()
        .map(String::from_utf8_lossy)
        .collect();
    groups.join(",")
}

/// Writes a rate in whole numbers, or with decimals where it is small.
pub fn show_rate(per_s: f64) -> String {
    if per_s > 0.0 && per_s < 100.0 {
        three_digits(per_s)
    } else {
        show_count(per_s.round() as u64)
    }
}

/// Writes a share as a percentage. Only none reads `0%`, and only all reads `100%`.
pub fn show_share(share: f64) -> String {
    let percent = share * 100.0;
    let nearest_end = percent.min(100.0 - percent);
    if nearest_end <= 0.0 {
        return format!("{percent:.0}%");
    }
    let decimals = (1.0 - nearest_end.log10().floor()).max(1.0) as usize;
    format!("{percent:.decimals$}%")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_speed_in_bytes_is_not_read_as_bits() {
        assert!(parse_link_speed("100MB/s").is_err() && parse_link_speed("1 GBps").is_err());
        assert_eq!(parse_link_speed("100Mb/s").unwrap(), 1e8);
    }

    #[test]
    fn durations_read_as_people_type_them() {
        for (text, ns) in [
            ("50us", 50_000),
            ("50µs", 50_000),
            ("50μs", 50_000),
            (" 50 US ", 50_000),
            ("1.5ms", 1_500_000),
            (".5s", 500_000_000),
            ("0", 0),
            ("0s", 0),
            ("5M", 300_000_000_000),
            ("30d", 2_592_000_000_000_000),
        ] {
            assert_eq!(
                parse_duration(text).map(|duration| duration.as_nanos()),
                Ok(ns),
                "{text}"
            );
        }
        assert_eq!(
            parse_duration("10").unwrap_err().0,
            "add a unit, as in 10s, 10ms or 10us"
        );
        for bad in ["", "-1s", "fast", "inf", "99999999999999999999s", "1000y"] {
            assert!(parse_duration(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn numbers_take_suffixes() {
        assert_eq!(parse_rate("1.5M"), Ok(1.5e6));
        assert_eq!(parse_rate("10 K/s"), Ok(1e4));
        assert_eq!(parse_count("1.1k"), Ok(1100));
        assert_eq!(parse_bytes("64KiB"), Ok(65_536));
        for bad in ["0", "-5", "nan", "inf", "1e400", "k", "1,5"] {
            assert!(
                parse_rate(bad).is_err() && parse_count(bad).is_err(),
                "{bad}"
            );
        }
    }

    #[test]
    fn cpu_lists_keep_their_order() {
        assert_eq!("8, 0-2,1".parse(), Ok(Cpus::List(vec![8, 0, 1, 2])));
        assert_eq!("None".parse(), Ok(Cpus::None));
        for bad in ["", "3-1", "0-99999999999", "1,,2", "a", "1 2"] {
            assert!(bad.parse::<Cpus>().is_err(), "{bad}");
        }
    }

    #[test]
    fn rounding_never_hides_a_loss_or_a_unit() {
        assert_eq!(show_share(1e-7), "0.000010%");
        assert_eq!(show_share(0.999_98), "99.9980%");
        assert_eq!(
            (show_share(0.0), show_share(1.0), show_share(0.003)),
            ("0%".into(), "100%".into(), "0.30%".into())
        );
        assert_eq!(show_duration(999_600.0), "1.00 ms");
        assert_eq!(show_duration(9_996.0), "10.0 µs");
        assert_eq!(show_count(1_234_567), "1,234,567");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn whatever_parses_is_in_range(
            text in "[0-9a-zA-Zµ.,_ /+-]{0,12}|[0-9.]{1,25}[a-z]{0,2}|\\PC{0,8}",
        ) {
            prop_assert!(parse_duration(&text).map_or(true, |duration| duration <= LONGEST));
            prop_assert!(parse_rate(&text).map_or(true, |rate| rate > 0.0));
            prop_assert!(parse_count(&text) != Ok(0));
            prop_assert!(parse_ports(&text).map_or(true, |ports| !ports.is_empty()));
            let has_digit = text.contains(|c: char| c.is_ascii_digit());
            prop_assert!(parse_bytes(&text).is_err() || has_digit);
            prop_assert!(text.parse() != Ok(Cpus::List(Vec::new())));
        }

        #[test]
        fn shown_values_read_back(
            ns in 1u64..10_000_000_000_000,
            cpus in prop::collection::btree_set(0usize..1200, 1..40),
        ) {
            let read = parse_duration(&show_duration(ns as f64)).unwrap().as_nanos() as f64;
            prop_assert!((read / ns as f64 - 1.0).abs() <= 0.005);
            let cpus: Vec<usize> = cpus.into_iter().collect();
            prop_assert_eq!(show_cpus(&cpus).parse(), Ok(Cpus::List(cpus)));
        }
    }
}
