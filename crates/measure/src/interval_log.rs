//! Round-trip times as an HdrHistogram interval log, which HdrHistogram's own tools read.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::IntervalLogWriterBuilder;
use shortwire_model::run::Interval;

use crate::client::Samples;

/// The log's column of maxima is in milliseconds by convention. The histograms stay in nanoseconds.
const NS_PER_MS: f64 = 1e6;

/// Appends one interval. The first one is preceded by the log's header.
pub fn append(mut out: impl Write, interval: &Interval, samples: &Samples<'_>) -> io::Result<()> {
    let start = Duration::from_nanos(interval.start_ns);
    let duration = Duration::from_nanos(interval.figures.duration_ns);
    let mut builder = IntervalLogWriterBuilder::new();
    builder.with_max_value_divisor(NS_PER_MS);
    let mut serializer = V2DeflateSerializer::new();
    if start.is_zero() {
        let began = SystemTime::now() - duration;
        builder
            .add_comment("shortwire: full round trips of answered requests, in nanoseconds")
            .with_start_time(began)
            .with_base_time(began);
    }
    // A writer can't outlive one call, and each new one starts with a header. Only the first header
    // is kept.
    let mut text = Vec::new();
    let mut writer = builder.begin_log_with(&mut text, &mut serializer)?;
    let written = samples
        .0
        .rtt
        .with_all(|times| writer.write_histogram(times.histogram(), start, duration, None));
    written.map_err(|error| io::Error::other(error.to_string()))?;
    let mut lines = text
        .split_inclusive(|&byte| byte == b'\n')
        .filter(|line| start.is_zero() || !line.starts_with(b"#"));
    lines.try_for_each(|line| out.write_all(line))
}
