//! Keeps the store within its age and its size.
//!
//! Age is counted in recorded time, backwards from the newest recording. So a clock that jumps
//! ahead by years removes nothing.

use std::time::Duration;

use rusqlite::{Connection, Result, params};
use shortwire_measure::nanos;
use shortwire_model::moment::SECOND_NS;
use shortwire_model::names::GapCause;

use super::MINUTE_S;
use super::rows::{Json, Recording, recordings};

/// Older seconds remain only as part of their minute.
const SECONDS_KEPT_NS: u64 = 24 * 3600 * SECOND_NS;
/// To meet its size, the store gives up seconds down to these before it gives up any minute.
const FEWEST_SECONDS_NS: u64 = 600 * SECOND_NS;
/// The part of the size that is left for SQLite's log and its index.
const LOG_BYTES: u64 = 2_000_000;
pub const SMALLEST_SIZE: u64 = 2 * LOG_BYTES;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub keep: Duration,
    pub max_size: u64,
}

#[derive(Clone, Copy)]
enum Part {
    Seconds,
    Everything,
}

impl Part {
    fn length_ns(self, recording: &Recording) -> u64 {
        recording.ended_ns.saturating_sub(match self {
            Self::Seconds => recording.seconds_from_ns,
            Self::Everything => recording.started_ns,
        })
    }

    /// The recording and the moment in it from which `kept_ns` remain, if there is more than that.
    fn start_of_last(self, kept_ns: u64, all: &[Recording]) -> Option<(i64, u64)> {
        let mut left_ns = kept_ns;
        for recording in all.iter().rev() {
            match left_ns.checked_sub(self.length_ns(recording)) {
                Some(rest_ns) => left_ns = rest_ns,
                None => return Some((recording.id, recording.ended_ns - left_ns)),
            }
        }
        None
    }

    fn keep_last(self, kept_ns: u64, connection: &Connection) -> Result<()> {
        let Some((id, ns)) = self.start_of_last(kept_ns, &recordings(connection)?) else {
            return Ok(());
        };
        let at_s = ns / SECOND_NS;
        let remove_tallies = "DELETE FROM tallies WHERE step_s = ? AND (recording, at_s) < (?, ?)";
        connection.execute(remove_tallies, params![1, id, at_s])?;
        connection.execute(
            "UPDATE recordings SET seconds_from_ns = max(seconds_from_ns, iif(id = ?1, ?2, \
             ended_ns)) WHERE id <= ?1 AND seconds_from_ns < ended_ns",
            params![id, ns],
        )?;
        if let Self::Everything = self {
            connection.execute(
                remove_tallies,
                params![MINUTE_S, id, at_s - at_s % MINUTE_S],
            )?;
            for table in ["incidents", "findings"] {
                let sql = format!("DELETE FROM {table} WHERE (recording, ended_ns) < (?, ?)");
                connection.execute(&sql, params![id, ns])?;
            }
            connection.execute("DELETE FROM recordings WHERE id < ?", [id])?;
            connection.execute(
                "UPDATE recordings SET started_ns = ?, follows = ? WHERE id = ?",
                params![ns, Json(GapCause::Removed), id],
            )?;
        }
        Ok(())
    }
}

/// The bytes in use, and those of the file.
fn sizes(connection: &Connection) -> Result<(u64, u64)> {
    let number = |name: &str| connection.pragma_query_value(None, name, |row| row.get::<_, u64>(0));
    let (page_size, pages) = (number("page_size")?, number("page_count")?);
    Ok((
        page_size * (pages - number("freelist_count")?),
        page_size * pages,
    ))
}

pub struct Trimmer {
    pub limits: Limits,
    /// The time to be recorded until the age is looked at again.
    countdown_ns: u64,
}

impl Trimmer {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            countdown_ns: 0,
        }
    }

    fn trim_to_size(&self, connection: &Connection) -> Result<()> {
        let most_bytes = self.limits.max_size - LOG_BYTES;
        while sizes(connection)?.0 > most_bytes {
            let all = recordings(connection)?;
            let length_ns = |part: Part| {
                all.iter()
                    .map(|recording| part.length_ns(recording))
                    .sum::<u64>()
            };
            let part = if length_ns(Part::Seconds) > FEWEST_SECONDS_NS {
                Part::Seconds
            } else {
                Part::Everything
            };
            if length_ns(part) < SECOND_NS {
                break;
            }
            part.keep_last(length_ns(part) / 20 * 19, connection)?;
        }
        if sizes(connection)?.1 > most_bytes {
            // It frees one page for each row that it returns.
            connection.pragma_query(None, "incremental_vacuum", |_| Ok(()))?;
        }
        Ok(())
    }

    /// Call it with the time that has just been added.
    pub fn trim(&mut self, connection: &Connection, added_ns: u64) -> Result<()> {
        self.countdown_ns = self.countdown_ns.saturating_sub(added_ns);
        if self.countdown_ns == 0 {
            self.countdown_ns = (MINUTE_S * SECOND_NS).min(nanos(self.limits.keep) / 10);
            Part::Everything.keep_last(nanos(self.limits.keep), connection)?;
            Part::Seconds.keep_last(SECONDS_KEPT_NS, connection)?;
        }
        self.trim_to_size(connection)
    }
}
