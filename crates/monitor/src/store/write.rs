//! The writing side of the store.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, params};
use shortwire_base::parameter::{MAX_SIZE, STORE};
use shortwire_base::{Error, Result};
use shortwire_model::Host;
use shortwire_model::history::{Found, Incident, Service};
use shortwire_model::moment::SECOND_NS;
use shortwire_model::names::GapCause;
use shortwire_model::tally::Tally;

use super::rows::{Json, Series, recordings};
use super::trim::{Limits, Trimmer};
use super::{APPLICATION_ID, MIGRATIONS, MINUTE_S, failure, files, version};

/// Each transaction reaches the disk before the next begins, so a power cut loses only the last.
/// The log is folded into the file at 200 pages, which keeps it within its share of the size.
const SETTINGS: &str = "
    PRAGMA auto_vacuum = INCREMENTAL;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA wal_autocheckpoint = 200;
    PRAGMA journal_size_limit = 1000000;
    PRAGMA cache_size = -1000;";

/// Who records what.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub host: Host,
    pub boot_id: String,
    pub services: Vec<Service>,
}

/// Its times are in nanoseconds since 1970.
#[derive(Clone, Debug)]
pub enum Entry {
    Second {
        start_ns: u64,
        end_ns: u64,
        tallies: Vec<(Service, Tally)>,
    },
    /// The next second doesn't follow on the last.
    Gap(GapCause),
    /// It replaces an earlier one with the same id.
    Incident { id: i64, incident: Box<Incident> },
    /// All that one check found.
    Findings(Vec<Found>),
    /// What the recorder can't see.
    Notes(Vec<String>),
}

/// What a transaction changes beside the file, and what must go back if it fails.
#[derive(Clone, Default)]
struct State {
    recording: i64,
    /// Set until the next second begins a new recording.
    gap: Option<GapCause>,
    notes: Vec<String>,
    /// The findings of the last check, each with its row.
    findings: Vec<(i64, Found)>,
}

impl State {
    fn write_second(
        &mut self,
        connection: &Connection,
        origin: &Origin,
        (start_ns, end_ns): (u64, u64),
        tallies: &[(Service, Tally)],
    ) -> rusqlite::Result<()> {
        if let Some(cause) = self.gap.take() {
            connection.execute(
                "INSERT INTO recordings VALUES (NULL, ?1, ?1, ?1, ?2, 0, ?3, ?4, ?5, ?6)",
                params![
                    start_ns,
                    Json(cause),
                    origin.boot_id,
                    Json(&origin.services),
                    Json(&origin.host),
                    Json(&self.notes)
                ],
            )?;
            self.recording = connection.last_insert_rowid();
            self.findings.clear();
        }
        let recording = self.recording;
        for step_s in [1, MINUTE_S] {
            Series { step_s, recording }.add(connection, start_ns / SECOND_NS, tallies)?;
        }
        let sql = "UPDATE recordings SET ended_ns = max(ended_ns, ?) WHERE id = ?";
        connection
            .prepare_cached(sql)?
            .execute(params![end_ns, recording])?;
        Ok(())
    }

    /// A finding that the last check gave too only makes its row longer.
    fn write_findings(
        &mut self,
        connection: &Connection,
        findings: &[Found],
    ) -> rusqlite::Result<()> {
        let earlier = std::mem::take(&mut self.findings);
        for found in findings {
            let ended_ns = found.started_at.ns + found.duration_ns;
            let is_same = |(_, known): &&(i64, Found)| {
                (&known.id, &known.subject, known.severity)
                    == (&found.id, &found.subject, found.severity)
            };
            let row = if let Some((row, _)) = earlier.iter().find(is_same) {
                let sql = "UPDATE findings SET recording = ?, ended_ns = ? WHERE id = ?";
                connection.execute(sql, params![self.recording, ended_ns, row])?;
                *row
            } else {
                connection.execute(
                    "INSERT INTO findings VALUES (NULL, ?, ?, ?, ?)",
                    params![self.recording, found.started_at.ns, ended_ns, Json(found)],
                )?;
                connection.last_insert_rowid()
            };
            self.findings.push((row, found.clone()));
        }
        Ok(())
    }

    fn write(
        &mut self,
        connection: &Connection,
        origin: &Origin,
        entry: &Entry,
    ) -> rusqlite::Result<()> {
        match entry {
            Entry::Second {
                start_ns,
                end_ns,
                tallies,
            } => {
                self.write_second(connection, origin, (*start_ns, *end_ns), tallies)?;
            }
            Entry::Gap(cause) => self.gap = self.gap.or(Some(*cause)),
            Entry::Incident { id, incident } => {
                let started_ns = incident.started_at.ns;
                let ended_ns = started_ns + incident.duration_ns;
                connection.execute(
                    "INSERT OR REPLACE INTO incidents VALUES (?, ?, ?, ?, ?, ?)",
                    params![
                        id,
                        self.recording,
                        started_ns,
                        ended_ns,
                        incident.service.port,
                        Json(incident)
                    ],
                )?;
            }
            Entry::Findings(findings) => self.write_findings(connection, findings)?,
            Entry::Notes(notes) => {
                self.notes.clone_from(notes);
                if self.gap.is_none() {
                    let sql = "UPDATE recordings SET notes = ? WHERE id = ?";
                    connection.execute(sql, params![Json(notes), self.recording])?;
                }
            }
        }
        Ok(())
    }
}

/// Only its owner can open the lock, so that no other user can keep `watch` from starting.
fn lock(folder: &Path) -> Result<File> {
    let cannot = |cause| {
        let fix = format!("Use sudo, or another {STORE}.");
        Error::cannot(format_args!("open a store in {folder:?}"), &cause, &fix)
    };
    fs::create_dir_all(folder).map_err(cannot)?;
    let path = folder.join("history.lock");
    let mut options = File::options();
    options
        .write(true)
        .create(true)
        .mode(0o600)
        .custom_flags(shortwire_sys::NO_FOLLOW);
    let mut file = options.open(&path).map_err(cannot)?;
    match file.try_lock() {
        Ok(()) => {
            // The number only makes the message below better, so a full disk may refuse it.
            let _ = write!(file, "{:<10}", std::process::id());
            Ok(file)
        }
        Err(TryLockError::Error(cause)) => Err(cannot(cause)),
        Err(TryLockError::WouldBlock) => {
            let pid = fs::read_to_string(&path)
                .ok()
                .and_then(|text| text.trim().parse::<u32>().ok());
            let who = pid
                .map(|pid| format!(" (process {pid})"))
                .unwrap_or_default();
            Err(Error::failed(format!(
                "another `shortwire watch`{who} is writing the store in {folder:?}. Give that one \
                 all the ports, or this one another {STORE}."
            )))
        }
    }
}

fn migrate(connection: &mut Connection, from: usize) -> rusqlite::Result<()> {
    connection.execute_batch(SETTINGS)?;
    for (version, migration) in (1..).zip(MIGRATIONS).skip(from) {
        let transaction = connection.transaction()?;
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", version)?;
        transaction.commit()?;
    }
    Ok(())
}

fn first_state(connection: &Connection, origin: &Origin) -> rusqlite::Result<State> {
    let last = recordings(connection)?.pop();
    let gap = match &last {
        Some(last) if last.boot_id != origin.boot_id => GapCause::Reboot,
        Some(last) if !last.is_closed => GapCause::Killed,
        _ => GapCause::NotRunning,
    };
    Ok(State {
        recording: last.map_or(0, |last| last.id),
        gap: Some(gap),
        ..State::default()
    })
}

pub struct Store {
    connection: Connection,
    folder: PathBuf,
    origin: Origin,
    state: State,
    trimmer: Trimmer,
    /// Declared after the connection, so that it is held until that has closed.
    _lock: File,
}

impl Store {
    /// Makes the store if there is none, and brings an older one up to date.
    pub fn open(folder: &Path, limits: Limits, origin: Origin) -> Result<Self> {
        let lock = lock(folder)?;
        let cannot = |cause| failure("open", folder, &cause);
        let [path, ..] = files(folder);
        let mut connection = Connection::open(path).map_err(cannot)?;
        let version = version(&connection, folder)?;
        migrate(&mut connection, version).map_err(cannot)?;
        Ok(Self {
            state: first_state(&connection, &origin).map_err(cannot)?,
            connection,
            folder: folder.into(),
            origin,
            trimmer: Trimmer::new(limits),
            _lock: lock,
        })
    }

    /// The id for the next new incident.
    pub fn free_incident_id(&self) -> Result<i64> {
        let sql = "SELECT coalesce(max(id), 0) + 1 FROM incidents";
        let found = self.connection.query_row(sql, [], |row| row.get(0));
        found.map_err(|cause| failure("read", &self.folder, &cause))
    }

    fn commit(&mut self, entries: &[Entry]) -> rusqlite::Result<()> {
        let mut state = self.state.clone();
        let transaction = self.connection.transaction()?;
        for entry in entries {
            state.write(&transaction, &self.origin, entry)?;
        }
        let length_ns = |entry: &Entry| match entry {
            Entry::Second {
                start_ns, end_ns, ..
            } => end_ns - start_ns,
            _ => 0,
        };
        self.trimmer
            .trim(&transaction, entries.iter().map(length_ns).sum())?;
        transaction.commit()?;
        self.state = state;
        Ok(())
    }

    fn is_within_size(&self) -> bool {
        let sizes =
            files(&self.folder).map(|path| fs::metadata(path).map_or(0, |found| found.len()));
        sizes.into_iter().sum::<u64>() <= self.trimmer.limits.max_size
    }

    /// This fails while a reader holds on to the past.
    fn empty_log(&self) {
        let _ = self
            .connection
            .execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
    }

    /// Writes all of them or none.
    pub fn write(&mut self, entries: &[Entry]) -> Result<()> {
        if !self.is_within_size() {
            self.commit(&[])
                .map_err(|cause| failure("shrink", &self.folder, &cause))?;
            self.empty_log();
            if !self.is_within_size() {
                return Err(Error::failed(format!(
                    "the store in {:?} is over its {MAX_SIZE}, and a reader keeps it from \
                     shrinking. End that program.",
                    self.folder
                )));
            }
        }
        self.commit(entries)
            .map_err(|cause| failure("write", &self.folder, &cause))
    }

    pub fn close(self) -> Result<()> {
        let sql = "UPDATE recordings SET is_closed = 1 WHERE id = ?";
        if self.state.gap.is_none() {
            let marked = self.connection.execute(sql, [self.state.recording]);
            marked.map_err(|cause| failure("close", &self.folder, &cause))?;
        }
        // With a log, a user who may not write here could read the file only while that log exists.
        // If a reader prevents this, the log stays.
        let _ = self
            .connection
            .execute_batch("PRAGMA journal_mode = DELETE");
        Ok(())
    }
}
