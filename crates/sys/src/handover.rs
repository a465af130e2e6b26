//! Handing descriptors and memory to other processes, and leaving one behind.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::{Pid, WaitOptions};

use crate::check;

const MOST_FDS: usize = 3;
const FIXED_SIZE: SealFlags = SealFlags::SHRINK
    .union(SealFlags::GROW)
    .union(SealFlags::SEAL);

fn memory_file(name: &CStr) -> io::Result<File> {
    Ok(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into())
}

/// A file of zeros that nobody can shrink, which would kill all who have mapped it.
pub fn memory(name: &CStr, len: usize) -> io::Result<OwnedFd> {
    let file = memory_file(name)?;
    file.set_len(len as u64)?;
    rustix::fs::fcntl_add_seals(&file, FIXED_SIZE)?;
    Ok(file.into())
}

/// A file that nobody can change.
pub fn constant_file(name: &CStr, contents: &[u8]) -> io::Result<OwnedFd> {
    let mut file = memory_file(name)?;
    file.write_all(contents)?;
    rustix::fs::fcntl_add_seals(&file, FIXED_SIZE | SealFlags::WRITE)?;
    Ok(file.into())
}

/// A copy that stays open across `exec`, with the first free number from `lowest` on.
pub fn inheritable(fd: BorrowedFd<'_>, lowest: i32) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointers, and the descriptor that it returns is ours alone.
    unsafe {
        check(libc::fcntl(fd.as_raw_fd(), libc::F_DUPFD, lowest))
            .map(|copy| OwnedFd::from_raw_fd(copy))
    }
}

/// It never waits.
pub fn send(socket: BorrowedFd<'_>, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags)?;
    Ok(())
}

/// The length of the next message, and the descriptors that it brings. It never waits.
pub fn receive(socket: BorrowedFd<'_>, bytes: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FDS))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let message = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let mut fds = Vec::new();
    for brought in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = brought {
            fds.extend(rights);
        }
    }
    Ok((message.bytes, fds))
}

/// Its inode, by which /proc/net lists it, and its `SO_COOKIE`.
pub fn socket_ids(socket: BorrowedFd<'_>) -> io::Result<(u64, u64)> {
    Ok((
        rustix::fs::fstat(socket)?.st_ino,
        rustix::net::sockopt::socket_cookie(socket)?,
    ))
}

/// Whether it raises SIGIO (`O_ASYNC`).
pub fn raises_signals(fd: BorrowedFd<'_>) -> io::Result<bool> {
    Ok(rustix::fs::fcntl_getfl(fd)?.contains(rustix::fs::OFlags::ASYNC))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forked {
    Original,
    Orphan,
}

/// Forks a process that is no child of this one, so that a program that waits for all its children
/// doesn't wait for it. It has a session of its own, and of what we inherited only stderr.
pub fn fork_orphan() -> io::Result<Forked> {
    if fs::read_dir("/proc/self/task")?.count() > 1 {
        return Err(io::Error::other("this process has several threads"));
    }
    // SAFETY: with one thread, the child finds no lock taken.
    if let Some(child) = Pid::from_raw(check(unsafe { libc::fork() })?) {
        // Where SIGCHLD is ignored, there is no status to be had.
        let ended = rustix::process::waitpid(Some(child), WaitOptions::empty())
            .ok()
            .flatten();
        return match ended.and_then(|(_, status)| status.exit_status()) {
            Some(error @ 1..) => Err(io::Error::from_raw_os_error(error)),
            _ => Ok(Forked::Original),
        };
    }
    // SAFETY: the same.
    match check(unsafe { libc::fork() }) {
        Ok(0) => {
            rustix::process::setsid()?;
            shed_inherited()?;
            Ok(Forked::Orphan)
        }
        // SAFETY: it has no conditions.
        forked => unsafe {
            libc::_exit(
                forked
                    .err()
                    .and_then(|error| error.raw_os_error())
                    .unwrap_or(0),
            )
        },
    }
}

/// A socket from systemd would stay bound for as long as we held it, and a pipe would not end.
fn shed_inherited() -> io::Result<()> {
    let nothing = File::options().read(true).write(true).open("/dev/null")?;
    let names = fs::read_dir("/proc/self/fd")?.flatten();
    let open: Vec<i32> = names
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    for fd in open.into_iter().filter(|&fd| fd != libc::STDERR_FILENO) {
        // SAFETY: neither call takes a pointer, and the number stays open. All that we opened
        // ourselves is marked to close on exec.
        unsafe {
            if libc::fcntl(fd, libc::F_GETFD) == 0 {
                check(libc::dup2(nothing.as_fd().as_raw_fd(), fd))?;
            }
        }
    }
    Ok(())
}
