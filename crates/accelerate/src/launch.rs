//! Becoming the program, with the helper beside it.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, io, mem};

use shortwire_base::{Context, Error, Result};
use shortwire_preload::protocol::{VARIABLE, first_private_fd};
use shortwire_sys::handover::{self, Forked};
use shortwire_sys::limits;
use socket2::{Domain, Socket, Type};

use crate::helper::{Finished, Helper};
use crate::{Options, program};

/// What the program inherits.
struct Inheritance {
    channel: OwnedFd,
    library: OwnedFd,
}

impl Inheritance {
    fn new(channel: Socket) -> io::Result<Self> {
        let lowest = first_private_fd(limits::descriptor_limit());
        let library = handover::constant_file(c"shortwire-preload", shortwire_preload::LIBRARY)?;
        Ok(Self {
            channel: handover::inheritable(channel.as_fd(), lowest)?,
            library: handover::inheritable(library.as_fd(), lowest)?,
        })
    }

    /// Ours comes last, since a sanitizer's library insists on being the first.
    fn preload_list(&self) -> OsString {
        let mut list = env::var_os("LD_PRELOAD").unwrap_or_default();
        if !list.is_empty() {
            list.push(":");
        }
        list.push(format!("/proc/self/fd/{}", self.library.as_raw_fd()));
        list
    }

    /// It returns only if it fails.
    fn become_program(&self, path: &Path, options: &Options) -> io::Result<Infallible> {
        let (_, cookie) = handover::socket_ids(self.channel.as_fd())?;
        let numbers = format!(
            "{}:{cookie}:{}",
            self.channel.as_raw_fd(),
            self.library.as_raw_fd()
        );
        Err(Command::new(path)
            .arg0(&options.program)
            .args(&options.arguments)
            .env(OsStr::from_bytes(VARIABLE.to_bytes()), numbers)
            .env("LD_PRELOAD", self.preload_list())
            .exec())
    }
}

/// This process becomes the program. It is the helper's process that returns, once the program has
/// ended. Meanwhile `say` gets each change that a user should know of.
pub fn run(options: &Options, say: fn(&str)) -> Result<Finished> {
    let path = program::find(&options.program)?;
    if env::var_os(OsStr::from_bytes(VARIABLE.to_bytes())).is_some() {
        return Err(Error::invalid(
            "this already runs under accelerate, which takes one interface.",
        ));
    }
    let (ours, theirs) = Socket::pair(Domain::UNIX, Type::from(libc::SOCK_SEQPACKET), None)
        .doing("open a socket pair")?;
    let helper = Helper::new(options, ours.into(), program::obstacle(&path))?;
    if handover::fork_orphan().doing("start the helper")? == Forked::Orphan {
        drop(theirs);
        return helper.run(say);
    }
    // The interface is the helper's to restore. Our copies of its descriptors close on exec.
    mem::forget(helper);
    let Err(cause) =
        Inheritance::new(theirs).and_then(|inheritance| inheritance.become_program(&path, options));
    Err(Error::cannot(
        format_args!("run {:?}", options.program),
        &cause,
        "",
    ))
}
