//! What the text of a run says of source addresses, TLS, caches and captures.

use shortwire_model::latency::Latency;
use shortwire_model::run::Run;
use shortwire_model::units::{show_count, show_share};
use shortwire_model::workload::{Cache, Capture, Handshakes, Sources, Tls};

use super::{breakdown, duration, fact, quantity};

fn sources(sources: &Sources) -> String {
    format!(
        "{} in {}",
        show_count(sources.addresses as u64),
        sources.prefix
    )
}

fn tls(tls: &Tls) -> String {
    let mut parts = Vec::new();
    if let (Some(version), Some(cipher)) = (&tls.version, &tls.cipher) {
        parts.push(format!("{version} with {cipher}"));
        parts.push(match tls.is_verified {
            true => format!("verified as {}", tls.server_name),
            false => "certificate not verified".into(),
        });
    } else {
        parts.push("no handshake".into());
    }
    if let (Some(method), Some(path)) = (&tls.http_method, &tls.http_path) {
        parts.push(format!("HTTP/2 {method} {path}"));
    }
    parts.join("; ")
}

fn cache(cache: &Cache) -> String {
    let keys = format!(
        "{} under {:?}",
        quantity(cache.keys as usize, "key"),
        cache.key_prefix
    );
    if cache.writes == 0.0 {
        return format!("only reads, of {keys}");
    }
    let size = match cache.value_size_bytes {
        [least, most] if least == most => quantity(most, "byte"),
        [least, most] => format!("{} to {}", show_count(least as u64), quantity(most, "byte")),
    };
    let seconds = show_count(cache.expiry_ns / 1_000_000_000);
    format!(
        "{keys}; {} writes of {size}, which expire in {seconds} s",
        show_share(cache.writes)
    )
}

fn capture(capture: &Capture) -> Vec<String> {
    let found = format!(
        "{} {} over {}, in {}",
        show_count(capture.queries),
        if capture.queries == 1 {
            "query"
        } else {
            "queries"
        },
        duration(capture.duration_ns),
        quantity(capture.packets as usize, "packet")
    );
    let mut lines = vec![fact("Capture", found)];
    if !capture.skipped.is_empty() {
        lines.push(fact("Skipped", breakdown(&capture.skipped)));
    }
    lines
}

pub fn setup(run: &Run) -> Vec<String> {
    let setup = &run.setup;
    let mut lines = Vec::new();
    lines.extend(
        setup
            .sources
            .iter()
            .map(|own| fact("Sources", sources(own))),
    );
    if setup.probes > 0 {
        lines.push(fact(
            "Probes",
            format!("{} before the run, not counted", show_count(setup.probes)),
        ));
    }
    lines.extend(setup.tls.iter().map(|own| fact("TLS", tls(own))));
    lines.extend(setup.cache.iter().map(|own| fact("Mix", cache(own))));
    lines.extend(run.capture.iter().flat_map(capture));
    lines
}

pub fn handshakes(handshakes: &Handshakes) -> String {
    let [full, resumed] =
        [&handshakes.full, &handshakes.resumed].map(|kind| show_count(kind.count));
    let failed = match handshakes.failed {
        0 => String::new(),
        count => format!(
            ", {} failed ({})",
            show_count(count),
            breakdown(&handshakes.failed_by_reason)
        ),
    };
    fact(
        "Handshakes",
        format!("{full} full, {resumed} resumed{failed}, warm-up included"),
    )
}

/// The round trips of each kind of answer, commonest first, if there is more than one.
pub fn times_by_answer(run: &Run) -> Vec<(&str, u64, &Latency)> {
    let mut rows = Vec::new();
    for (kind, answers) in run.by_answer.iter().flatten() {
        rows.push((kind.as_str(), answers.count, &answers.rtt_ns));
    }
    rows.sort_by_key(|&(_, count, _)| std::cmp::Reverse(count));
    if rows.len() < 2 {
        rows.clear();
    }
    rows
}

pub fn times_of_handshakes(run: &Run) -> Vec<(&str, u64, &Latency)> {
    let mut rows = Vec::new();
    if let Some(handshakes) = &run.handshakes {
        for (name, kind) in [
            ("Full handshake", &handshakes.full),
            ("Resumed", &handshakes.resumed),
        ] {
            rows.extend(kind.time_ns.iter().map(|times| (name, kind.count, times)));
        }
    }
    rows
}
