//! The store: one SQLite file, which one `watch` writes and any number of `history` read.

mod read;
mod rows;
#[cfg(test)]
mod tests;
mod trim;
mod write;

use std::path::{Path, PathBuf};

use rusqlite::{Connection, ErrorCode};
use shortwire_base::parameter::STORE;
use shortwire_base::{Error, Result};

pub use read::{Query, history};
pub use trim::{Limits, SMALLEST_SIZE};
pub use write::{Entry, Origin, Store};

/// Each takes the format from one version to the next, and the file records how many it has had.
/// `history` doesn't write, so it must go on reading every earlier version as it is.
const MIGRATIONS: [&str; 1] = [include_str!("schema-1.sql")];
/// Marks the file as ours: "shwr".
const APPLICATION_ID: i32 = 0x7368_7772;
const MINUTE_S: u64 = 60;

/// The database, and the two files that SQLite keeps beside it.
pub fn files(folder: &Path) -> [PathBuf; 3] {
    ["", "-wal", "-shm"].map(|suffix| folder.join(format!("history.sqlite{suffix}")))
}

fn failure(action: &str, folder: &Path, cause: &rusqlite::Error) -> Error {
    let fix = match cause.sqlite_error_code() {
        Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => {
            "Free some space on its disk.".into()
        }
        Some(ErrorCode::CannotOpen | ErrorCode::ReadOnly | ErrorCode::PermissionDenied) => {
            format!("Use sudo, or another {STORE}.")
        }
        Some(ErrorCode::DatabaseBusy) => "End the program that holds it open.".into(),
        _ => format!("It may be damaged: move it away, or use another {STORE}."),
    };
    Error::failed(format!(
        "cannot {action} the store in {folder:?}: {cause}. {fix}"
    ))
}

/// The version of the file's format. It is 0 if nothing has been written yet.
fn version(connection: &Connection, folder: &Path) -> Result<usize> {
    let sql = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema) FROM \
               pragma_application_id, pragma_user_version";
    let (id, version, tables): (i32, u32, u32) = connection
        .query_row(sql, [], |row| row.try_into())
        .map_err(|cause| failure("read", folder, &cause))?;
    let [path, ..] = files(folder);
    if id != APPLICATION_ID && (id, version, tables) != (0, 0, 0) {
        return Err(Error::invalid(format!(
            "{path:?} is another program's database. Use another {STORE}."
        )));
    }
    if version as usize > MIGRATIONS.len() {
        return Err(Error::invalid(format!(
            "{path:?} has version {version}, and this release reads up to {}. Use a newer \
             shortwire.",
            MIGRATIONS.len()
        )));
    }
    Ok(version as usize)
}
