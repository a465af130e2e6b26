//! Made-up seconds, and the incidents that they must give.

use std::collections::BTreeMap;

use shortwire_model::drops::Cause;
use shortwire_trace::ports::Blame;

use super::*;

fn second(index: u64, time_ns: u64) -> Second {
    let mut second = Second {
        start_ns: index * SECOND_NS,
        end_ns: (index + 1) * SECOND_NS,
        ..Second::default()
    };
    second.tally.requests = 10_000;
    second.tally.time.record(time_ns, 10_000);
    second
}

fn healthy(count: u64) -> Vec<Second> {
    (0..count).map(|index| second(index, 20_000)).collect()
}

/// The stall is in the second in which it ends, and in each before that as ongoing.
fn stall(seconds: &mut [Second], cause: StallCause, start_ms: u64, length_ms: u64) {
    let (start_ns, end_ns) = (start_ms * MS, (start_ms + length_ms) * MS);
    for second in seconds {
        let seen_until_ns = end_ns.min(second.end_ns);
        if end_ns > second.start_ns && seen_until_ns >= start_ns + 20 * MS {
            second.stalls.push(Stall {
                start_ns,
                end_ns: seen_until_ns,
                is_ongoing: end_ns > second.end_ns,
                blame: Blame {
                    cause,
                    summary: "Blame.".into(),
                    ..Blame::default()
                },
                ..Stall::default()
            });
        }
    }
}

fn lose(seconds: &mut [Second], cause: Cause, start_ms: u64, length_ms: u64, per_ms: u64) {
    let (since_ns, end_ns) = (start_ms * MS, (start_ms + length_ms) * MS);
    for second in seconds {
        let last_ns = end_ns.min(second.end_ns);
        let count = per_ms * last_ns.saturating_sub(since_ns.max(second.start_ns)) / MS;
        if count > 0 {
            second.tally.drops.insert(format!("{cause:?}"), count);
            second.drops.push(Dropped {
                reason: format!("{cause:?}"),
                cause,
                meaning: None,
                is_request: true,
                count,
                since_ns: since_ns.max(second.start_ns),
                last_ns,
            });
        }
    }
}

/// Each as `START_MS CAUSE: SUMMARY`.
fn incidents(seconds: Vec<Second>) -> Vec<String> {
    let mut detector = Detector::new(Service::default());
    let mut updates = Vec::new();
    for second in seconds {
        updates.extend(detector.take(second, 0));
    }
    updates.extend(detector.finish(0));
    let last: BTreeMap<u64, Incident> = updates
        .into_iter()
        .map(|update| (update.number, update.incident))
        .collect();
    let show = |incident: Incident| {
        let cause = incident.cause.unwrap_or_default();
        format!(
            "{} {cause}: {}",
            incident.started_at.ns / MS,
            incident.summary
        )
    };
    last.into_values().map(show).collect()
}

#[test]
fn a_brief_stall_a_slow_second_and_a_trickle_of_drops_are_no_incident() {
    let mut seconds = healthy(60);
    seconds[20] = second(20, 9 * MS);
    stall(&mut seconds, StallCause::Preempted, 30_100, 40);
    for index in 0..60 {
        lose(&mut seconds, Cause::Firewall, 1000 * index, 5, 1);
    }
    assert_eq!(incidents(seconds), [""; 0]);
}

#[test]
fn a_stall_has_the_drops_that_it_caused_even_if_they_show_a_second_earlier() {
    let mut seconds = healthy(20);
    stall(&mut seconds, StallCause::Stopped, 9_990, 2_412);
    lose(&mut seconds, Cause::ReceiveBuffer, 9_995, 2_407, 30);
    assert_eq!(
        incidents(seconds),
        ["9990 stopped: Stalled for 2.41 s. Blame. The full socket dropped 72,210 requests."]
    );
}

#[test]
fn a_quota_is_one_incident_and_hides_no_other() {
    let mut seconds = healthy(30);
    for period in 0..100 {
        stall(
            &mut seconds,
            StallCause::Throttled,
            10_010 + 100 * period,
            80,
        );
    }
    lose(&mut seconds, Cause::Firewall, 14_999, 1_002, 10);
    assert_eq!(
        incidents(seconds),
        [
            "10010 throttled: Stalled 100 times in 9.98 s, for 8.00 s in all and 80.0 ms at most. \
             Blame.",
            "14999 firewall: Lost packets for 1.00 s. The firewall dropped 10,020 requests."
        ]
    );
}

#[test]
fn a_server_on_a_tick_is_healthy_until_it_misses_many() {
    let mut seconds: Vec<Second> = (0..30).map(|index| second(index, 40 * MS)).collect();
    for tick in (0..600).filter(|tick| !(400..410).contains(tick)) {
        stall(&mut seconds, StallCause::Sleeping, 50 * tick, 48);
    }
    assert_eq!(incidents(seconds.clone()), [""; 0]);
    stall(&mut seconds, StallCause::Running, 20_000, 498);
    assert_eq!(
        incidents(seconds),
        ["20000 running: Stalled for 498 ms. Blame."]
    );
}

#[test]
fn a_restart_is_one_incident_with_the_new_servers_first_stall() {
    let mut seconds = healthy(20);
    lose(&mut seconds, Cause::NoListener, 9_700, 600, 10);
    (seconds[9].server, seconds[10].server) = (Server::Gone, Server::Restarted);
    stall(&mut seconds, StallCause::Sleeping, 10_300, 400);
    lose(&mut seconds, Cause::ReceiveBuffer, 10_400, 300, 10);
    assert_eq!(
        incidents(seconds),
        [
            "9700 restart: The server restarted. With nothing listening, the kernel dropped 6,000 \
             requests. The full socket dropped 3,000 requests."
        ]
    );
}

#[test]
fn a_few_retransmissions_are_an_incident_only_if_they_silence_a_busy_port() {
    let mut seconds = healthy(30);
    for second in &mut seconds[11..18] {
        second.tally = Default::default();
    }
    for start_ms in [10_900, 11_100, 11_500, 12_300, 13_900, 17_100] {
        lose(&mut seconds, Cause::Firewall, start_ms, 1, 1);
    }
    let found = incidents(seconds.clone());
    assert!(
        found.len() == 1 && found[0].starts_with("10900 firewall: Lost packets for 6.20 s."),
        "{found:?}"
    );
    for second in &mut seconds {
        second.tally.requests = 0;
    }
    assert_eq!(incidents(seconds), [""; 0]);
}

#[test]
fn a_slow_spell_names_a_cause_only_with_evidence() {
    let slow = |blame: Option<Blame>, stolen_ns: u64| {
        let mut seconds = healthy(30);
        for index in 20..24 {
            seconds[index as usize] = Second {
                blame: blame.clone(),
                stolen_ns,
                ..second(index, 3 * MS)
            };
        }
        incidents(seconds).concat()
    };
    assert_eq!(
        slow(None, 0),
        "20000 : Slow for 4.00 s: p99 reached 2.88 ms, where up to 18.4 µs is usual. The probes \
         show no cause."
    );
    assert!(slow(Some(Blame::default()), 0).starts_with("20000 running: Slow"));
    assert!(slow(Some(Blame::default()), 200 * MS).starts_with("20000 steal: Slow"));
}

#[test]
fn a_resolver_whose_p99_jumps_with_its_cache_is_healthy() {
    let mut random = fastrand::Rng::with_seed(1);
    let p99_ns = |index| {
        second(
            index,
            if index % 3 == 0 || random.bool() {
                40 * MS
            } else {
                50_000
            },
        )
    };
    assert_eq!(incidents((0..2000).map(p99_ns).collect()), [""; 0]);
}

#[test]
fn a_scan_is_no_incident_and_a_standing_loss_hides_no_outage() {
    let mut quiet = healthy(300);
    for index in 0..300 {
        quiet[index as usize].tally.requests = 50;
        lose(&mut quiet, Cause::Firewall, 1000 * index, 1, 1);
    }
    assert_eq!(incidents(quiet), [""; 0]);

    let mut limited = healthy(60);
    for (start_ms, length_ms, per_ms) in [(0, 30_000, 1), (30_000, 2000, 20), (32_000, 28_000, 1)] {
        lose(&mut limited, Cause::Firewall, start_ms, length_ms, per_ms);
    }
    let found = incidents(limited);
    let outage = "30000 firewall: Lost packets for 2.00 s. The firewall dropped 40,000 requests.";
    assert!(found.iter().any(|incident| incident == outage), "{found:?}");
}
