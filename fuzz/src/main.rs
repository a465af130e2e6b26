//! One fuzzer for all that reads bytes from outside. `FUZZ_TARGET` picks the part.

#![no_main]

mod packets;
mod streams;
mod texts;

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("FUZZ_TARGET").as_deref() {
        Ok("frames") => packets::frames,
        Ok("protocols") => packets::protocols,
        Ok("http2") => streams::http2,
        Ok("captures") => streams::captures,
        Ok("arguments") => texts::arguments,
        Ok("queries") => texts::queries,
        Ok("experiments") => texts::experiments,
        Ok("host") => texts::host,
        Ok("documents") => texts::documents,
        other => panic!("{other:?} is no target"),
    });

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
