//! `history`: a stretch of the store as a document.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use rusqlite::{Connection, OpenFlags, params};
use serde::{Deserialize, Serialize};
use shortwire_base::parameter::STORE;
use shortwire_base::{Error, Result};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::history::{Found, Gap, History, Incident, Service, Step};
use shortwire_model::moment::{Moment, SECOND_NS};
use shortwire_model::names::{GapCause, Transport};
use shortwire_model::tally::Tally;
use shortwire_model::units::show_duration;

use super::rows::{Json, Recording, Series, recordings};
use super::{MINUTE_S, failure, files, version};

/// The step is the shortest of these that gives no more than `MOST_STEPS`, or else whole days.
const STEPS_S: [u64; 15] = [
    1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21_600, 43_200,
];
const DAY_S: u64 = 86_400;
const MOST_STEPS: u64 = 360;
const MOST_INCIDENTS: usize = 200;
const MOST_FINDINGS: usize = 50;
/// A running `watch` may be this far behind.
const LAG_NS: u64 = 5 * SECOND_NS;

/// Its times are in nanoseconds since 1970.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Query {
    pub store: PathBuf,
    /// By default a day before the end, or the start of the store if that is later.
    pub since_ns: Option<u64>,
    pub until_ns: u64,
    pub port: Option<u16>,
}

impl Query {
    fn wants(&self, service: &Service) -> bool {
        self.port.is_none_or(|port| port == service.port)
    }

    /// The time that was asked for, less what can't have been written yet.
    fn time(&self, all: &[Recording]) -> Range<u64> {
        let mut until_ns = self.until_ns;
        if let Some(last) = all.last()
            && (last.ended_ns..last.ended_ns + LAG_NS).contains(&until_ns)
            && self
                .since_ns
                .is_none_or(|since_ns| since_ns < last.ended_ns)
        {
            until_ns = last.ended_ns;
        }
        let starts = all.iter().map(|recording| recording.started_ns);
        let first_ns = starts.filter(|&ns| ns < until_ns).min().unwrap_or(0);
        let day_before_ns = until_ns.saturating_sub(DAY_S * SECOND_NS);
        self.since_ns.unwrap_or(first_ns.max(day_before_ns))..until_ns
    }
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start <= b.end && b.start <= a.end
}

fn time_of(recording: &Recording) -> Range<u64> {
    recording.started_ns..recording.ended_ns
}

fn choose_step_s(time: &Range<u64>, recordings: &[&Recording]) -> u64 {
    let has_seconds = recordings
        .iter()
        .all(|recording| recording.seconds_from_ns <= recording.started_ns.max(time.start));
    let length_s = (time.end - time.start).div_ceil(SECOND_NS);
    let least_s = length_s
        .div_ceil(MOST_STEPS)
        .max(if has_seconds { 1 } else { MINUTE_S });
    let listed = STEPS_S.into_iter().find(|&step_s| step_s >= least_s);
    listed.unwrap_or(least_s.next_multiple_of(DAY_S))
}

fn gap(time: Range<u64>, cause: GapCause) -> Gap {
    let summary = match cause {
        GapCause::NotRunning => "No `watch` was recording.",
        GapCause::Killed => "`watch` had been killed, or had crashed.",
        GapCause::Reboot => "The host was rebooted.",
        GapCause::Unwritable => "`watch` could not write the store, as on a full disk.",
        GapCause::ClockStep => "The clock was set forward.",
        GapCause::Paused => "`watch` got no CPU or was stopped, or the host was suspended.",
        GapCause::Removed => "It is older than the store keeps.",
        GapCause::Unknown => {
            "`watch` stopped writing: it was killed or stopped, or its disk is full."
        }
    };
    Gap {
        started_at: Moment::utc(time.start),
        duration_ns: time.end - time.start,
        cause,
        summary: summary.into(),
    }
}

/// `all` are in the order in which they were made.
fn gaps(time: &Range<u64>, all: &[Recording]) -> Vec<Gap> {
    let mut gaps = Vec::new();
    let mut by_start: Vec<&Recording> = all.iter().collect();
    by_start.sort_by_key(|recording| recording.started_ns);
    let mut covered_ns = time.start;
    for recording in by_start {
        let end_ns = recording.started_ns.min(time.end);
        if end_ns > covered_ns {
            gaps.push(gap(covered_ns..end_ns, recording.follows));
        }
        covered_ns = covered_ns.max(recording.ended_ns);
    }
    if covered_ns < time.end {
        let cause = match all.last() {
            Some(last) if !last.is_closed => GapCause::Unknown,
            _ => GapCause::NotRunning,
        };
        gaps.push(gap(covered_ns..time.end, cause));
    }
    for [before, after] in all.array_windows() {
        if after.started_ns < before.ended_ns && overlap(time, &(after.started_ns..before.ended_ns))
        {
            let back = show_duration((before.ended_ns - after.started_ns) as f64);
            let at_ns = after.started_ns.max(time.start);
            gaps.push(Gap {
                summary: format!(
                    "The clock was set back by {back}, so that time was recorded twice."
                ),
                ..gap(at_ns..at_ns, GapCause::ClockStep)
            });
        }
    }
    gaps.sort_by_key(|gap| gap.started_at.ns);
    gaps
}

/// The rows of `incidents` or `findings` that meet `time`, each with its id and its own time.
fn rows_within(
    connection: &Connection,
    table: &str,
    port: Option<u16>,
    time: &Range<u64>,
) -> rusqlite::Result<Vec<(i64, Range<u64>)>> {
    let of_port = port
        .map(|port| format!("AND port = {port}"))
        .unwrap_or_default();
    let sql = format!(
        "SELECT id, started_ns, ended_ns FROM {table} INDEXED BY {table}_by_time WHERE recording \
         >= 0 AND ended_ns >= ? AND started_ns <= ? {of_port}"
    );
    let parse = |row: &rusqlite::Row<'_>| Ok((row.get(0)?, row.get(1)?..row.get(2)?));
    connection
        .prepare(&sql)?
        .query_map(params![time.start, time.end], parse)?
        .collect()
}

/// The `most` longest, in order of time.
fn longest(mut rows: Vec<(i64, Range<u64>)>, most: usize) -> Vec<(i64, Range<u64>)> {
    rows.sort_by_key(|(_, time)| Reverse(time.end.saturating_sub(time.start)));
    rows.truncate(most);
    rows.sort_by_key(|(_, time)| time.start);
    rows
}

fn read_findings(
    connection: &Connection,
    rows: Vec<(i64, Range<u64>)>,
) -> rusqlite::Result<Vec<Found>> {
    let mut statement = connection.prepare_cached("SELECT json FROM findings WHERE id = ?")?;
    let mut findings = Vec::new();
    for (id, time) in longest(rows, MOST_FINDINGS) {
        let Json(found) = statement.query_row([id], |row| row.get(0))?;
        findings.push(Found {
            duration_ns: time.end.saturating_sub(time.start),
            ..found
        });
    }
    Ok(findings)
}

fn add_incidents(
    connection: &Connection,
    query: &Query,
    history: &mut History,
) -> rusqlite::Result<()> {
    let time = history.since.ns..history.until.ns;
    let findings = rows_within(connection, "findings", None, &time)?;
    let incidents = rows_within(connection, "incidents", query.port, &time)?;
    history.incidents_left_out = incidents.len().saturating_sub(MOST_INCIDENTS) as u64;
    let mut statement = connection.prepare("SELECT json FROM incidents WHERE id = ?")?;
    for (id, time) in longest(incidents, MOST_INCIDENTS) {
        let Json(incident) = statement.query_row([id], |row| row.get(0))?;
        let then = findings.iter().filter(|(_, found)| overlap(found, &time));
        history.incidents.push(Incident {
            findings: read_findings(connection, then.cloned().collect())?,
            ..incident
        });
    }
    history.findings = read_findings(connection, findings)?;
    Ok(())
}

fn add_series(
    connection: &Connection,
    query: &Query,
    recordings: &[&Recording],
    history: &mut History,
) -> rusqlite::Result<()> {
    let step_s = history.step_ns / SECOND_NS;
    let row_s = if step_s < MINUTE_S { 1 } else { MINUTE_S };
    let first_s = history.since.ns / SECOND_NS / row_s * row_s;
    let seconds = first_s..history.until.ns.div_ceil(SECOND_NS);
    // By whether it is TCP, the port, and then the step's first second.
    let mut ports: BTreeMap<(bool, u16), (Service, BTreeMap<u64, Tally>)> = BTreeMap::new();
    for recording in recordings {
        let series = Series {
            step_s: row_s,
            recording: recording.id,
        };
        series.scan(connection, seconds.clone(), |at_s, service, tally| {
            if query.wants(&service) {
                let key = (service.transport == Transport::Tcp, service.port);
                let (_, steps) = ports.entry(key).or_insert((service, BTreeMap::new()));
                steps.entry(at_s - at_s % step_s).or_default().add(&tally);
            }
        })?;
    }
    for (service, steps) in ports.into_values() {
        let mut total = Tally::default();
        for (at_s, tally) in steps {
            total.add(&tally);
            history
                .series
                .push(Step::new(at_s.saturating_mul(SECOND_NS), service, &tally));
        }
        history
            .ports
            .push(Step::new(history.since.ns, service, &total));
    }
    Ok(())
}

fn add_origin(
    connection: &Connection,
    recordings: &[&Recording],
    history: &mut History,
) -> rusqlite::Result<()> {
    let mut statement = connection.prepare("SELECT host, notes FROM recordings WHERE id = ?")?;
    for recording in recordings {
        let (Json(host), Json::<Vec<String>>(notes)) =
            statement.query_row([recording.id], |row| row.try_into())?;
        history.host = Some(host);
        for note in notes {
            if !history.notes.contains(&note) {
                history.notes.push(note);
            }
        }
    }
    Ok(())
}

fn read(connection: &Connection, query: &Query, all: &[Recording]) -> rusqlite::Result<History> {
    let mut time = query.time(all);
    let within = |time: &Range<u64>| -> Vec<&Recording> {
        all.iter()
            .filter(|recording| overlap(&time_of(recording), time))
            .collect()
    };
    let step_s = choose_step_s(&time, &within(&time));
    if step_s >= MINUTE_S && query.since_ns.is_some() {
        // The rows are whole minutes, and the document says what it really covers.
        time.start -= time.start % (MINUTE_S * SECOND_NS);
    }
    let mut history = History {
        version: DOCUMENT_VERSION,
        since: Moment::utc(time.start),
        until: Moment::utc(time.end),
        step_ns: step_s * SECOND_NS,
        gaps: gaps(&time, all),
        ..History::default()
    };
    if !all.is_empty() {
        add_series(connection, query, &within(&time), &mut history)?;
        add_incidents(connection, query, &mut history)?;
        add_origin(connection, &within(&time), &mut history)?;
    }
    Ok(history)
}

fn refuse_unknown_port(query: &Query, all: &[Recording]) -> Result<()> {
    let services = || all.iter().flat_map(|recording| &recording.services);
    let Some(port) = query
        .port
        .filter(|_| !all.is_empty() && !services().any(|service| query.wants(service)))
    else {
        return Ok(());
    };
    let mut known: Vec<String> = services().map(ToString::to_string).collect();
    known.sort();
    known.dedup();
    Err(Error::invalid(format!(
        "the store has nothing of port {port}. It has {}.",
        known.join(", ")
    )))
}

/// Its times are in UTC.
pub fn history(query: &Query) -> Result<History> {
    let folder = &query.store;
    let [path, ..] = files(folder);
    if path.try_exists().is_ok_and(|_| !path.is_file()) {
        return Err(Error::failed(format!(
            "there is no store in {folder:?}. `shortwire watch` makes one, and {STORE} names \
             another."
        )));
    }
    let cannot = |cause| failure("read", folder, &cause);
    let mut connection =
        Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY).map_err(cannot)?;
    // One transaction, so that all is of one moment while `watch` goes on.
    let connection = connection.transaction().map_err(cannot)?;
    let mut all = match version(&connection, folder)? {
        0 => Vec::new(),
        _ => recordings(&connection).map_err(cannot)?,
    };
    refuse_unknown_port(query, &all)?;
    all.retain(|recording| {
        recording
            .services
            .iter()
            .any(|service| query.wants(service))
    });
    read(&connection, query, &all).map_err(cannot)
}
