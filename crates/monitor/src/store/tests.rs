//! Stores that are written on virtual time.

use std::path::Path;
use std::time::Duration;

use shortwire_model::history::{History, Incident, Service};
use shortwire_model::moment::{Moment, SECOND_NS};
use shortwire_model::names::GapCause;
use shortwire_model::tally::Tally;

use super::*;

/// A midnight in 2027.
const START_S: u64 = 1_798_761_600;
const HOUR_S: u64 = 3600;
const DNS: Service = Service {
    port: 53,
    transport: shortwire_model::names::Transport::Udp,
};
const ROOMY: Limits = Limits {
    keep: Duration::from_secs(14 * 24 * HOUR_S),
    max_size: 1 << 30,
};

fn ns(second: u64) -> u64 {
    (START_S + second) * SECOND_NS
}

fn open(folder: &Path, limits: Limits, boot_id: &str) -> Store {
    let origin = Origin {
        boot_id: boot_id.into(),
        services: vec![DNS],
        ..Origin::default()
    };
    Store::open(folder, limits, origin).unwrap()
}

/// Each entry covers `length_s`, and has 10 requests a second. That of second 100 has the maximum.
fn record(store: &mut Store, seconds: std::ops::Range<u64>, length_s: u64) {
    let entry = |second: u64| {
        let mut tally = Tally {
            recorded_ns: length_s * SECOND_NS,
            probed_ns: length_s * SECOND_NS,
            requests: 10 * length_s,
            ..Tally::default()
        };
        tally
            .time
            .record(if second == 100 { 412_345_678 } else { 20_000 }, 1);
        Entry::Second {
            start_ns: ns(second),
            end_ns: ns(second + length_s),
            tallies: vec![(DNS, tally)],
        }
    };
    let entries: Vec<Entry> = seconds.step_by(length_s as usize).map(entry).collect();
    for batch in entries.chunks(1000) {
        store.write(batch).unwrap();
    }
}

fn incident(store: &mut Store, second: u64, padding: usize) {
    let incident = Box::new(Incident {
        started_at: Moment::utc(ns(second)),
        service: DNS,
        summary: "x".repeat(padding),
        ..Incident::default()
    });
    let id = second as i64;
    store.write(&[Entry::Incident { id, incident }]).unwrap();
}

fn look(folder: &Path, seconds: std::ops::Range<u64>) -> History {
    let query = Query {
        store: folder.into(),
        since_ns: Some(ns(seconds.start)),
        until_ns: ns(seconds.end),
        port: None,
    };
    history(&query).unwrap()
}

fn gaps(history: &History) -> Vec<(u64, u64, GapCause)> {
    let all = history.gaps.iter();
    all.map(|gap| {
        (
            gap.started_at.ns / SECOND_NS - START_S,
            gap.duration_ns / SECOND_NS,
            gap.cause,
        )
    })
    .collect()
}

#[test]
fn old_seconds_become_minutes_with_their_counts_maxima_and_incidents() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = open(folder.path(), ROOMY, "a");
    record(&mut store, 0..180, 1);
    incident(&mut store, 100, 0);
    let fresh = look(folder.path(), 0..180);
    record(&mut store, 180..25 * HOUR_S, 60);
    let old = look(folder.path(), 0..180);
    assert_eq!((fresh.series.len(), old.series.len()), (180, 3));
    assert_eq!(
        (&fresh.ports, &fresh.incidents),
        (&old.ports, &old.incidents)
    );
    assert_eq!(old.series[1].time_ns.unwrap().max, 412_345_678);
    assert_eq!(
        (old.ports[0].requests, old.incidents.len()),
        (Some(1800), 1)
    );
}

#[test]
fn every_gap_has_its_cause_and_no_step() {
    use GapCause::*;
    let folder = tempfile::tempdir().unwrap();
    let mut store = open(folder.path(), ROOMY, "a");
    record(&mut store, 10..20, 1);
    store.close().unwrap();
    record(&mut open(folder.path(), ROOMY, "a"), 30..40, 1);
    record(&mut open(folder.path(), ROOMY, "a"), 50..60, 1);
    let mut store = open(folder.path(), ROOMY, "b");
    record(&mut store, 70..80, 1);
    for seconds in [90..100, 95..110] {
        store.write(&[Entry::Gap(ClockStep)]).unwrap();
        record(&mut store, seconds, 1);
    }
    let history = look(folder.path(), 0..200);
    let expected = [
        (0, 10, NotRunning),
        (20, 10, NotRunning),
        (40, 10, Killed),
        (60, 10, Reboot),
        (80, 10, ClockStep),
        (95, 0, ClockStep),
        (110, 90, Unknown),
    ];
    assert_eq!(gaps(&history), expected);
    assert_eq!(
        (history.series.len(), history.ports[0].requests),
        (60, Some(650))
    );
    assert!(
        history
            .series
            .iter()
            .all(|step| step.requests_per_s() == Some(10.0))
    );
}

#[test]
fn age_is_counted_in_recorded_time_so_a_wrong_clock_removes_nothing() {
    const YEAR_S: u64 = 365 * 24 * HOUR_S;
    let folder = tempfile::tempdir().unwrap();
    let limits = Limits {
        keep: Duration::from_secs(HOUR_S),
        ..ROOMY
    };
    let mut store = open(folder.path(), limits, "a");
    record(&mut store, 0..1800, 60);
    incident(&mut store, 100, 0);
    store.write(&[Entry::Gap(GapCause::ClockStep)]).unwrap();
    record(&mut store, YEAR_S..YEAR_S + 600, 60);
    assert_eq!(look(folder.path(), 0..1800).incidents.len(), 1);

    record(&mut store, YEAR_S + 600..YEAR_S + 2400, 60);
    let history = look(folder.path(), 0..1800);
    assert_eq!(gaps(&history), [(0, 600, GapCause::Removed)]);
    assert_eq!(
        (history.ports[0].requests, history.incidents.len()),
        (Some(12_000), 0)
    );
}

#[test]
fn the_files_stay_within_their_size_and_keep_the_newest() {
    let folder = tempfile::tempdir().unwrap();
    let size = || {
        files(folder.path())
            .map(|path| path.metadata().map_or(0, |found| found.len()))
            .iter()
            .sum::<u64>()
    };
    let mut store = open(folder.path(), ROOMY, "a");
    for minute in 0..40 {
        record(&mut store, 60 * minute..60 * (minute + 1), 20);
        incident(&mut store, 60 * minute, 200_000);
    }
    store.close().unwrap();
    assert!(size() > 2 * SMALLEST_SIZE);

    let limits = Limits {
        max_size: SMALLEST_SIZE,
        ..ROOMY
    };
    let mut store = open(folder.path(), limits, "a");
    for minute in 40..70 {
        record(&mut store, 60 * minute..60 * (minute + 1), 20);
        incident(&mut store, 60 * minute, 200_000);
        assert!(size() <= SMALLEST_SIZE, "{} after {minute}", size());
    }
    let history = look(folder.path(), 0..4200);
    assert_eq!(history.gaps[0].cause, GapCause::Removed);
    assert!(
        history.incidents.len() >= 8 && history.incidents.last().unwrap().started_at.ns == ns(4140)
    );
}

#[test]
fn what_is_not_our_store_is_refused_and_left_alone() {
    let ours = format!("PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = 99");
    for (sql, expected) in [
        (Some("CREATE TABLE t (x)"), "another program's"),
        (Some(ours.as_str()), "newer shortwire"),
        (None, "damaged"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let [path, ..] = files(folder.path());
        match sql {
            Some(sql) => Connection::open(&path).unwrap().execute_batch(sql).unwrap(),
            None => std::fs::write(&path, "notes of my own\n".repeat(100)).unwrap(),
        }
        let before = std::fs::read(&path).unwrap();
        let error = Store::open(folder.path(), ROOMY, Origin::default())
            .err()
            .unwrap();
        assert!(error.to_string().contains(expected), "{error}");
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}
