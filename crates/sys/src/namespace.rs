//! Network, mount and user namespaces. The process must have one thread when it creates or joins
//! one.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, fsconfig_create,
    fsmount, fsopen, mount, mount_change,
};
use rustix::process::{getegid, geteuid};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::check;

fn unshare(flags: libc::c_int) -> io::Result<()> {
    // SAFETY: the call takes no pointers, and no caller passes CLONE_FILES, which would split the
    // descriptors.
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

/// Whether our process ids are the kernel's own. The number is `PROC_PID_INIT_INO`.
pub fn has_host_pids() -> bool {
    rustix::fs::stat("/proc/self/ns/pid").map_or(true, |found| found.st_ino == 0xefff_fffc)
}

/// Moves this process into new network and mount namespaces. Both vanish with their last process.
pub fn create_network() -> io::Result<()> {
    unshare(libc::CLONE_NEWNET | libc::CLONE_NEWNS)
}

/// Covers `/sys` with a sysfs that shows this network namespace's devices. Call it after
/// [`create_network`].
pub fn mount_own_sysfs() -> io::Result<()> {
    // Without this the mount below would spread to the host.
    mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    // In a user namespace, a new sysfs may be no more writable than the one that is already
    // visible.
    if mount("sysfs", "/sys", "sysfs", flags, None).is_err() {
        mount("sysfs", "/sys", "sysfs", flags | MountFlags::RDONLY, None)?;
    }
    Ok(())
}

/// A read-only sysfs of this thread's network namespace that is mounted nowhere, and goes with its
/// descriptor.
pub fn detached_sysfs() -> io::Result<OwnedFd> {
    let context = fsopen("sysfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    Ok(fsmount(
        &context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        MountAttrFlags::MOUNT_ATTR_RDONLY,
    )?)
}

/// A number for this thread's network namespace that no other has had since boot. Before Linux 5.14
/// it is the inode, which a later namespace may get again.
pub fn network_cookie() -> io::Result<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    // SAFETY: any bytes are a valid integer.
    match unsafe { crate::sockopt::get(socket.as_fd(), libc::SOL_SOCKET, SO_NETNS_COOKIE, 0u64) } {
        Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => {
            Ok(Network::own()?.inode.into())
        }
        other => other,
    }
}

/// A network namespace, held open.
#[derive(Debug)]
pub struct Network {
    file: File,
    pub inode: u32,
}

impl Network {
    fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self {
            inode: file.metadata()?.ino() as u32,
            file,
        })
    }

    /// That of the calling thread.
    pub fn own() -> io::Result<Self> {
        Self::open("/proc/thread-self/ns/net")
    }

    pub fn of_process(pid: u32) -> io::Result<Self> {
        Self::open(format!("/proc/{pid}/ns/net"))
    }

    /// One that `ip netns` lists.
    pub fn named(name: &str) -> io::Result<Self> {
        if name.contains('/') || matches!(name, "" | "." | "..") {
            return Err(io::ErrorKind::NotFound.into());
        }
        Self::open(Path::new("/run/netns").join(name))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self {
            file: self.file.try_clone()?,
            inode: self.inode,
        })
    }

    /// Runs `work` on a new thread in this namespace.
    pub fn visit<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        let inside = || {
            if Self::own()?.inode != self.inode {
                move_into_link_name_space(self.file.as_fd(), Some(LinkNameSpaceType::Network))?;
            }
            Ok(work())
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, inside)?;
            thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

impl AsFd for Network {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
