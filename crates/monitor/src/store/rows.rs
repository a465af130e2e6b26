//! The store's rows as types.

use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, Error, Result, Row, ToSql, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use shortwire_model::history::Service;
use shortwire_model::names::{GapCause, Transport};
use shortwire_model::tally::Tally;

/// A column that holds JSON.
pub struct Json<T>(pub T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, column: Assign) -> Result<()> {
        let text = serde_json::to_string(&self.0);
        text.map_err(|error| Error::ToSqlConversionFailure(error.into()))?
            .to_sql(column)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?)
            .map(Self)
            .map_err(FromSqlError::other)
    }
}

pub struct Recording {
    pub id: i64,
    pub started_ns: u64,
    pub ended_ns: u64,
    pub seconds_from_ns: u64,
    pub follows: GapCause,
    pub is_closed: bool,
    pub boot_id: String,
    pub services: Vec<Service>,
}

/// In the order in which they were made.
pub fn recordings(connection: &Connection) -> Result<Vec<Recording>> {
    let sql = "SELECT id, started_ns, ended_ns, seconds_from_ns, follows, is_closed, boot_id, \
               services FROM recordings ORDER BY id";
    let parse = |row: &Row<'_>| {
        Ok(Recording {
            id: row.get(0)?,
            started_ns: row.get(1)?,
            ended_ns: row.get(2)?,
            seconds_from_ns: row.get(3)?,
            follows: row.get::<_, Json<_>>(4)?.0,
            is_closed: row.get(5)?,
            boot_id: row.get(6)?,
            services: row.get::<_, Json<_>>(7)?.0,
        })
    };
    connection
        .prepare_cached(sql)?
        .query_map([], parse)?
        .collect()
}

/// The rows of one recording that have one step.
#[derive(Clone, Copy)]
pub struct Series {
    pub step_s: u64,
    pub recording: i64,
}

fn parse_tally(row: &Row<'_>) -> Result<(u64, Service, Tally)> {
    let service = Service {
        port: row.get(1)?,
        transport: if row.get(2)? {
            Transport::Tcp
        } else {
            Transport::Udp
        },
    };
    let [wait, reply, time] =
        postcard::from_bytes(row.get_ref(10)?.as_blob()?).map_err(FromSqlError::other)?;
    let tally = Tally {
        recorded_ns: row.get(3)?,
        probed_ns: row.get(4)?,
        requests: row.get(5)?,
        replies: row.get(6)?,
        stalls: row.get(7)?,
        stalled_ns: row.get(8)?,
        drops: row.get::<_, Json<_>>(9)?.0,
        wait,
        reply,
        time,
    };
    Ok((row.get(0)?, service, tally))
}

impl Series {
    /// Visits each tally that begins in `seconds`, with that second.
    pub fn scan(
        self,
        connection: &Connection,
        seconds: std::ops::Range<u64>,
        mut visit: impl FnMut(u64, Service, Tally),
    ) -> Result<()> {
        let sql = "SELECT at_s, port, is_tcp, recorded_ns, probed_ns, requests, replies, stalls, \
                   stalled_ns, drops, times FROM tallies WHERE step_s = ? AND recording = ? AND \
                   at_s >= ? AND at_s < ?";
        let mut statement = connection.prepare_cached(sql)?;
        let key = params![self.step_s, self.recording, seconds.start, seconds.end];
        for row in statement.query_map(key, parse_tally)? {
            let (at_s, service, tally) = row?;
            visit(at_s, service, tally);
        }
        Ok(())
    }

    /// Adds to the rows of the step that holds `second`.
    pub fn add(
        self,
        connection: &Connection,
        second: u64,
        tallies: &[(Service, Tally)],
    ) -> Result<()> {
        let at_s = second - second % self.step_s;
        let mut sums = tallies.to_vec();
        self.scan(connection, at_s..at_s + 1, |_, service, earlier| {
            if let Some((_, sum)) = sums.iter_mut().find(|(known, _)| *known == service) {
                sum.add(&earlier);
            }
        })?;
        let sql = "INSERT OR REPLACE INTO tallies VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        for (service, sum) in sums {
            let times = postcard::to_stdvec(&[&sum.wait, &sum.reply, &sum.time])
                .map_err(|error| Error::ToSqlConversionFailure(error.into()))?;
            connection.prepare_cached(sql)?.execute(params![
                self.step_s,
                self.recording,
                at_s,
                service.port,
                service.transport == Transport::Tcp,
                sum.recorded_ns,
                sum.probed_ns,
                sum.requests,
                sum.replies,
                sum.stalls,
                sum.stalled_ns,
                Json(&sum.drops),
                times,
            ])?;
        }
        Ok(())
    }
}
