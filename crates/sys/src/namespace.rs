//! Network, mount and user namespaces. The process must have one thread when it calls any of these.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{getegid, geteuid};

use crate::check;

fn unshare(flags: libc::c_int) -> io::Result<()> {
    // SAFETY: the call takes no pointers, and no caller passes CLONE_FILES, which would split the descriptors.
    check(unsafe { libc::unshare(flags) }).map(drop)
}

/// Moves this process into a new user namespace, in which it is root.
pub fn create_user() -> io::Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    unshare(libc::CLONE_NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {group} 1"))
}

/// Moves this process into the user namespace of the process `pid`.
pub fn join_user_of(pid: u32) -> io::Result<()> {
    let namespace = File::open(format!("/proc/{pid}/ns/user"))?;
    // SAFETY: the call takes no pointers, and the descriptor is open.
    check(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWUSER) }).map(drop)
}

/// Moves this process into new network and mount namespaces. Both vanish with their last process.
pub fn create_network() -> io::Result<()> {
    unshare(libc::CLONE_NEWNET | libc::CLONE_NEWNS)
}

/// Covers `/sys` with a sysfs that shows this network namespace's devices. Call it after [`create_network`].
pub fn mount_own_sysfs() -> io::Result<()> {
    // Without this the mount below would spread to the host.
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    // In a user namespace, a new sysfs may be no more writable than the one that is already visible.
    Ok(mount("sysfs", "/sys", "sysfs", flags, None)
        .or_else(|_| mount("sysfs", "/sys", "sysfs", flags | MountFlags::RDONLY, None))?)
}
