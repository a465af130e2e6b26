//! Steering another process's SO_REUSEPORT group by CPU, with the program of bpf/steer.c.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::bpf::syscall::Kind;
use crate::bpf::{Aligned, Object};
use crate::sockopt;

static STEER: &Aligned<[u8]> = &Aligned(*include_bytes!("../bpf/steer.o"));

/// A copy of a process's descriptor, if that is still the socket with this inode.
pub fn borrow(pid: u32, descriptor: i32, inode: u64) -> io::Result<OwnedFd> {
    let process = pidfd_open(
        Pid::from_raw(pid as i32).ok_or(io::ErrorKind::InvalidInput)?,
        PidfdFlags::empty(),
    )?;
    let socket = pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty())?;
    if rustix::fs::fstat(&socket)?.st_ino == inode {
        Ok(socket)
    } else {
        Err(io::ErrorKind::NotFound.into())
    }
}

/// Removes the group's program, and says whether it had one.
pub fn detach(member: &OwnedFd) -> io::Result<bool> {
    match sockopt::set(
        member.as_fd(),
        libc::SOL_SOCKET,
        libc::SO_DETACH_REUSEPORT_BPF,
        &0i32,
    ) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        other => other.map(|()| true),
    }
}

/// `places` pairs each CPU with an index into `sockets`. The program stays for as long as the group
/// does. Returns whether it replaced another.
pub fn attach(sockets: &[OwnedFd], places: &[(usize, usize)]) -> io::Result<bool> {
    let object = Object::open(
        STEER,
        &[],
        &[
            ("sockets", sockets.len() as u32),
            ("socket_of_cpu", places.len() as u32),
        ],
    )?;
    let program = object.load("steer", Kind::Reuseport)?;
    let key = |number: usize| (number as u32).to_ne_bytes();
    for &(cpu, index) in places {
        object.maps["socket_of_cpu"].set(&key(cpu), &key(index))?;
    }
    let add = |index: usize| {
        object.maps["sockets"].set(
            &key(index),
            &(sockets[index].as_raw_fd() as u64).to_ne_bytes(),
        )
    };
    // Everything that can fail is done before the earlier program is detached. The exception is
    // adding the sockets that are still in that program's map.
    let mut held = Vec::new();
    for index in 0..sockets.len() {
        match add(index) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => held.push(index),
            other => other?,
        }
    }
    let replaced = detach(&sockets[0])?;
    let attach = || {
        for &index in &held {
            once_free(|| add(index))?;
        }
        sockopt::set(
            sockets[0].as_fd(),
            libc::SOL_SOCKET,
            libc::SO_ATTACH_REUSEPORT_EBPF,
            &program.as_raw_fd(),
        )
    };
    match attach() {
        Ok(()) => Ok(replaced),
        Err(error) if replaced => Err(io::Error::other(format!(
            "the sockets' earlier program was removed and can't be brought back, and then: {error}"
        ))),
        Err(error) => Err(error),
    }
}

/// A socket can be in one map only, and the kernel frees the last program's a moment after it was
/// detached.
fn once_free(add: impl Fn() -> io::Result<()>) -> io::Result<()> {
    for _ in 0..200 {
        match add() {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
                std::thread::sleep(Duration::from_millis(10))
            }
            other => return other,
        }
    }
    add()
}
