//! The old values, on disk before anything is changed. One file for each boot and network
//! namespace.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shortwire_base::parameter::STATE_DIR;
use shortwire_base::{Error, Result};
use shortwire_model::names::Transport;
use shortwire_model::setting::Key;
use shortwire_sys::{clock, namespace};

use super::kernel::{Kernel, Live};
use super::machine::Machine;
use crate::cause;

const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub key: Key,
    pub old: String,
    /// What it read once the apply was through.
    pub applied: Option<String>,
    /// False if it is only here because a request to the driver may disturb it.
    pub is_ours: bool,
    /// Its queue came with our change of channels, so it is restored before that queue goes.
    pub is_new: bool,
    /// Set when a revert begins, so that one which is cut short can be finished.
    pub target: Option<String>,
}

impl Entry {
    pub fn new(key: Key, old: String) -> Self {
        Self {
            key,
            old,
            applied: None,
            is_ours: false,
            is_new: false,
            target: None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transaction {
    /// When it began, in nanoseconds since boot.
    pub id: u64,
    /// The index tells the interface from a later one of its name, and finds it under a new name.
    pub interface: Option<(String, u32)>,
    pub entries: Vec<Entry>,
    /// When, since boot, it is undone unless it is confirmed.
    pub deadline_ns: Option<u64>,
    /// Whether the command that applied it confirms it, once it knows that the host can still be
    /// reached.
    #[serde(default)]
    pub confirms_itself: bool,
    /// Set on the pinning that `steer` did.
    pub steered: Option<(Transport, u16)>,
}

impl Transaction {
    pub fn on(machine: &Machine) -> Self {
        Self {
            id: clock::uptime_ns(),
            interface: machine
                .nic()
                .and_then(|nic| Some((nic.name.clone(), nic.index?))),
            entries: Vec::new(),
            deadline_ns: None,
            confirms_itself: false,
            steered: None,
        }
    }

    /// False if its apply or its revert was cut short.
    pub fn is_whole(&self) -> bool {
        self.entries
            .iter()
            .all(|entry| entry.applied.is_some() && entry.target.is_none())
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct Contents {
    version: u32,
    boot: String,
    namespace: u64,
    transactions: Vec<Transaction>,
}

pub struct Journal {
    /// The host that it is about.
    pub(super) kernel: Rc<dyn Kernel>,
    folder: PathBuf,
    boot: String,
    namespace: u64,
    /// Oldest first.
    pub transactions: Vec<Transaction>,
    _lock: Option<File>,
}

/// The ids of this boot and this network namespace.
fn identity() -> io::Result<(String, u64)> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok((boot.trim().to_owned(), namespace::network_cookie()?))
}

/// Locks a file that only its owner can open. Any user could hold a lock on the folder itself.
fn take_lock(folder: &Path) -> io::Result<File> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o755)
        .create(folder)?;
    let file = File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(folder.join("lock"))?;
    file.lock()?;
    Ok(file)
}

impl Journal {
    fn path(&self) -> PathBuf {
        self.folder
            .join(format!("journal-{}-{}.json", self.boot, self.namespace))
    }

    fn failed(&self, action: &str, error: &io::Error) -> Error {
        let fix = match error.kind() {
            io::ErrorKind::PermissionDenied => format!(" That needs root, or another {STATE_DIR}."),
            io::ErrorKind::StorageFull | io::ErrorKind::ReadOnlyFilesystem => {
                format!(" Make room, or use another {STATE_DIR}.")
            }
            _ => String::new(),
        };
        Error::caused_by(
            error,
            format!(
                "cannot {action} the journal in {:?}: {}.{fix}",
                self.folder,
                cause(error)
            ),
        )
    }

    /// For looking only. A folder that doesn't exist is an empty journal.
    pub fn read(folder: &Path) -> Result<Self> {
        let (boot, namespace) = identity().map_err(|error| {
            Error::failed(format!(
                "cannot tell this boot and network namespace from others: {}.",
                cause(&error)
            ))
        })?;
        let mut journal = Self {
            kernel: Rc::new(Live),
            folder: folder.into(),
            boot,
            namespace,
            transactions: Vec::new(),
            _lock: None,
        };
        let bytes = match fs::read(journal.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(journal),
            other => other.map_err(|error| journal.failed("read", &error))?,
        };
        let unusable = |why: String| {
            Error::failed(format!(
                "cannot use the journal {:?}: {why}.",
                journal.path()
            ))
        };
        let contents: Contents = serde_json::from_slice(&bytes).map_err(|error| {
            unusable(format!("it is damaged, or from a newer release ({error})"))
        })?;
        if contents.version > VERSION {
            return Err(unusable(format!(
                "it has version {}, so use a newer shortwire",
                contents.version
            )));
        }
        if contents.boot != journal.boot || contents.namespace != namespace {
            return Err(unusable(
                "it belongs to another boot or network namespace".into(),
            ));
        }
        journal.transactions = contents.transactions;
        Ok(journal)
    }

    /// Waits until no other command is using the folder, and keeps them out while it lives.
    pub fn lock(folder: &Path) -> Result<Self> {
        let lock = take_lock(folder);
        let journal = Self::read(folder)?;
        Ok(Self {
            _lock: Some(lock.map_err(|error| journal.failed("open", &error))?),
            ..journal
        })
    }

    /// As [`Self::lock`], once every apply that confirms itself has done so or has been undone.
    pub fn lock_when_settled(folder: &Path) -> Result<Self> {
        const TIME_TO_UNDO_NS: u64 = 60_000_000_000;
        let is_unsettled = |transaction: &Transaction| {
            let is_in_time =
                |deadline: u64| clock::uptime_ns() < deadline.saturating_add(TIME_TO_UNDO_NS);
            transaction.confirms_itself && transaction.deadline_ns.is_some_and(is_in_time)
        };
        loop {
            let journal = Self::lock(folder)?;
            if !journal.transactions.iter().any(is_unsettled) {
                return Ok(journal);
            }
            drop(journal);
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    pub(super) fn position(&self, id: u64) -> Option<usize> {
        self.transactions
            .iter()
            .position(|transaction| transaction.id == id)
    }

    /// The newest transaction with a deadline, unless it was cut short.
    pub(super) fn awaiting_confirmation(&mut self) -> Option<&mut Transaction> {
        let mut transactions = self.transactions.iter_mut();
        let newest = transactions.rfind(|transaction| transaction.deadline_ns.is_some())?;
        newest.is_whole().then_some(newest)
    }

    pub(super) fn check_is_whole(&self) -> Result<()> {
        if self.transactions.iter().all(Transaction::is_whole) {
            return Ok(());
        }
        Err(Error::failed(
            "an earlier apply or revert was cut short. Run `shortwire tune revert` first.",
        ))
    }

    /// Refuses unless another transaction may begin.
    pub(super) fn check_is_settled(&self) -> Result<()> {
        self.check_is_whole()?;
        if self
            .transactions
            .iter()
            .all(|earlier| earlier.deadline_ns.is_none())
        {
            return Ok(());
        }
        Err(Error::failed(
            "an earlier apply waits for `shortwire tune confirm` or `shortwire tune revert`.",
        ))
    }

    /// Begins a transaction that changes nothing itself, and whose undoing brings back these
    /// values.
    pub(super) fn guard(&mut self, machine: &Machine, values: &[(Key, String)]) -> Result<()> {
        let entries = values
            .iter()
            .map(|(key, old)| Entry::new(key.clone(), old.clone()))
            .collect();
        self.transactions.push(Transaction {
            entries,
            ..Transaction::on(machine)
        });
        self.save()
    }

    /// Replaces the file in one step, and returns once that is on the disk.
    pub fn save(&self) -> Result<()> {
        self.write().map_err(|error| self.failed("write", &error))
    }

    fn write(&self) -> io::Result<()> {
        let path = self.path();
        if self.transactions.is_empty() {
            if path.exists() {
                fs::remove_file(&path)?;
            }
            return Ok(());
        }
        let contents = Contents {
            version: VERSION,
            boot: self.boot.clone(),
            namespace: self.namespace,
            transactions: self.transactions.clone(),
        };
        let draft = self.folder.join("draft");
        let _ = fs::remove_file(&draft);
        let mut file = File::create_new(&draft)?;
        file.write_all(&serde_json::to_vec_pretty(&contents)?)?;
        file.sync_all()?;
        fs::rename(&draft, &path)?;
        File::open(&self.folder)?.sync_all()
    }

    /// Says that the folder has journals which are not ours to restore, if it does.
    pub fn note_on_others(&self) -> Option<String> {
        let is_other = |entry: &fs::DirEntry| {
            let name = entry.file_name();
            name.as_encoded_bytes().starts_with(b"journal-") && entry.path() != self.path()
        };
        let entries = fs::read_dir(&self.folder).ok()?.flatten();
        let others = entries.filter(is_other).count();
        (others > 0).then(|| {
            format!("Journals of other boots or network namespaces were left alone: {others}.")
        })
    }
}
