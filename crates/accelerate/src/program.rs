//! The program's file, and what it tells of whether the library can get in.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use object::{Object, ReadCache};
use shortwire_base::{Error, Result};

const SET_ID_BITS: u32 = 0o6000;

fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
}

/// As a shell would, so that a wrong name is reported before the interface is touched.
pub fn find(name: &OsStr) -> Result<PathBuf> {
    if name.as_encoded_bytes().contains(&b'/') {
        let found = Some(PathBuf::from(name)).filter(|path| is_executable(path));
        return found.ok_or_else(|| {
            Error::invalid(format!(
                "cannot run {name:?}: there is no executable file there."
            ))
        });
    }
    let folders =
        env::var_os("PATH").unwrap_or("/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin".into());
    let found = env::split_paths(&folders)
        .map(|folder| Path::new(".").join(folder).join(name))
        .find(|path| is_executable(path));
    found.ok_or_else(|| {
        Error::invalid(format!(
            "cannot run {name:?}: it is not on the PATH. Give its whole path."
        ))
    })
}

/// Why its sockets can't be accelerated. A program that it starts may still be.
pub fn obstacle(path: &Path) -> Option<&'static str> {
    let file = File::open(path).ok()?;
    let changes_user = file.metadata().ok()?.mode() & SET_ID_BITS != 0;
    let contents = ReadCache::new(file);
    let elf = object::File::parse(&contents).ok()?;
    if elf.section_by_name(".go.buildinfo").is_some() {
        Some("it is written in Go, which calls the kernel without the C library")
    } else if elf.sections().next().is_some() && elf.section_by_name(".interp").is_none() {
        Some("it is linked statically, so no library can be loaded into it")
    } else if changes_user {
        Some("it is set-user-ID or set-group-ID, so the loader may ignore LD_PRELOAD")
    } else {
        None
    }
}
