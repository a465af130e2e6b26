//! Unpacks the part of a support archive that describes its host.

use std::io;
use std::path::{Component, Path, PathBuf};

use shortwire_host::read::SAVED_PARTS;
use tar::{Archive, EntryType};

use super::input::Reader;

/// The first header of a tar file says `ustar` here.
const MAGIC_AT: usize = 257;
pub const HEADER_BYTES: u64 = 512;
/// Logs are passed over, and only cost time.
const MOST_BYTES: u64 = 16 << 30;
const MOST_UNPACKED_BYTES: u64 = 1 << 30;
const MOST_ENTRIES: usize = 1_000_000;

pub fn is_tar(start: &[u8]) -> bool {
    start
        .get(MAGIC_AT..)
        .is_some_and(|rest| rest.starts_with(b"ustar"))
}

/// The folder that has proc/ and sys/ in it, if this entry is one that we read. A sosreport has one
/// folder at its top.
fn root_of(entry: &Path) -> Option<PathBuf> {
    if entry.components().any(|part| part == Component::ParentDir) {
        return None;
    }
    let names: Vec<Component<'_>> = entry
        .components()
        .filter(|part| matches!(part, Component::Normal(_)))
        .take(2)
        .collect();
    let depth = names
        .iter()
        .position(|name| SAVED_PARTS.iter().any(|part| name.as_os_str() == *part))?;
    Some(names[..depth].iter().collect())
}

/// Returns the folder that has proc/ and sys/ in it.
pub fn unpack(reader: Reader, into: &Path) -> io::Result<PathBuf> {
    let mut archive = Archive::new(reader);
    let mut bytes = 0u64;
    let mut unpacked_bytes = 0u64;
    let mut root = None;
    for (number, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        bytes = bytes.saturating_add(entry.size());
        if bytes > MOST_BYTES || number >= MOST_ENTRIES {
            return Err(io::Error::other(
                "it holds more than 16 GiB, or a million files",
            ));
        }
        // Folders come with their files. Their own entries would make them read-only, as they are
        // in /proc.
        let is_file = matches!(
            entry.header().entry_type(),
            EntryType::Regular | EntryType::Symlink | EntryType::Link
        );
        let Some(found) = root_of(&entry.path()?).filter(|_| is_file) else {
            continue;
        };
        unpacked_bytes += entry.size();
        if unpacked_bytes > MOST_UNPACKED_BYTES {
            return Err(io::Error::other(
                "its proc, sys and sos_commands hold more than 1 GiB",
            ));
        }
        let is_hard_link = entry.header().entry_type() == EntryType::Link;
        // `unpack_in` refuses an entry that a link would take out of the folder.
        match entry.unpack_in(into) {
            // Its other name may be among the files that were passed over.
            Err(_) if is_hard_link => continue,
            result => result?,
        };
        // By then it is a real folder, unless an earlier entry made it a link.
        if root.is_none() && !into.join(&found).is_symlink() {
            root = Some(found);
        }
    }
    Ok(into.join(root.unwrap_or_default()))
}
