//! Writes the store on a thread of its own. A slow disk may be the very trouble that is to be
//! recorded, and must not hold up the collector.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use shortwire_base::{Context, Error, Result};
use shortwire_model::names::GapCause;

use crate::store::{Entry, Store};

/// The batches that may wait for a slow disk: ten minutes.
const MOST_WAITING: usize = 300;
/// The incidents that are held while the store can't be written.
const MOST_HELD: usize = 200;

/// Seconds are given up, and their gap says why. Incidents are few, and wait for room.
fn hold_incidents(entries: &mut Vec<Entry>) {
    let mut held: Vec<Entry> = Vec::new();
    let mut ids = Vec::new();
    // From the newest, since a later entry replaces an earlier one.
    for entry in entries.drain(..).rev() {
        match entry {
            Entry::Incident { id, .. } if !ids.contains(&id) && ids.len() < MOST_HELD => {
                ids.push(id)
            }
            Entry::Notes(_) if !held.iter().any(|later| matches!(later, Entry::Notes(_))) => {}
            _ => continue,
        }
        held.push(entry);
    }
    entries.push(Entry::Gap(GapCause::Unwritable));
    entries.extend(held);
}

/// They belong to the recording that the next second begins.
fn put_incidents_last(entries: &mut [Entry]) {
    entries.sort_by_key(|entry| matches!(entry, Entry::Incident { .. }));
}

fn write_all(
    mut store: Store,
    batches: &Receiver<Vec<Entry>>,
    is_storing: &AtomicBool,
    say: fn(&str),
) -> Result<()> {
    let mut entries = Vec::new();
    let mut written = Ok(());
    for batch in batches {
        entries.extend(batch);
        put_incidents_last(&mut entries);
        written = store.write(&entries);
        let was_storing = is_storing.swap(written.is_ok(), Ordering::Relaxed);
        match &written {
            Ok(()) => entries.clear(),
            Err(_) => hold_incidents(&mut entries),
        }
        match &written {
            Ok(()) if !was_storing => say("note: The store can be written again."),
            Err(error) if was_storing => say(&format!(
                "warning: {error} Until then, only incidents are kept."
            )),
            _ => {}
        }
    }
    written.and_then(|()| store.close())
}

pub struct Writer {
    batches: SyncSender<Vec<Entry>>,
    thread: JoinHandle<Result<()>>,
    is_storing: Arc<AtomicBool>,
    unsent: Vec<Entry>,
    is_backed_up: bool,
}

impl Writer {
    /// `say` gets a line when writing begins to fail, and when it works again.
    pub fn start(store: Store, say: fn(&str)) -> Result<Self> {
        let (batches, received) = sync_channel(MOST_WAITING);
        let is_storing = Arc::new(AtomicBool::new(true));
        let shared = Arc::clone(&is_storing);
        let thread = thread::Builder::new()
            .name("sw-store".into())
            .spawn(move || write_all(store, &received, &shared, say))
            .doing("start a thread")?;
        Ok(Self {
            batches,
            thread,
            is_storing,
            unsent: Vec::new(),
            is_backed_up: false,
        })
    }

    pub fn is_storing(&self) -> bool {
        self.is_storing.load(Ordering::Relaxed) && !self.is_backed_up
    }

    pub fn add(&mut self, entry: Entry) {
        self.unsent.push(entry);
    }

    /// Has what was added written as one transaction, without waiting for that.
    pub fn flush(&mut self) {
        self.is_backed_up = self.batches.try_send(self.unsent.clone()).is_err();
        if self.is_backed_up {
            hold_incidents(&mut self.unsent);
        } else {
            self.unsent.clear();
        }
    }

    /// It fails if the last entries could not be written.
    pub fn finish(self) -> Result<()> {
        let _ = self.batches.send(self.unsent);
        drop(self.batches);
        let ended = self.thread.join();
        ended.unwrap_or_else(|_| Err(Error::failed("the store's thread has crashed.")))
    }
}
