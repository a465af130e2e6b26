//! Looks at another process's sockets without touching them, with the programs of bpf/inspect.c.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{Mode, OFlags};

use super::{kernel_types, settings, u32_at};
use crate::bpf::btf::Btf;
use crate::bpf::syscall::{self, Kind};
use crate::bpf::{Aligned, Object};
use crate::namespace;

static INSPECT: &Aligned<[u8]> = &Aligned(*include_bytes!("../../bpf/inspect.o"));

/// In the order of `struct offsets`.
const FIELDS: [&str; 12] = [
    "task_struct.files",
    "files_struct.fdt",
    "fdtable.fd",
    "file.f_inode",
    "socket_alloc.vfs_inode",
    "inode.i_ino",
    "socket.sk",
    "sock.sk_socket",
    "sock.sk_reuseport_cb",
    "sock_reuseport.prog",
    "bpf_prog.aux",
    "bpf_prog_aux.name",
];

fn open(btf: &Btf, sockets: usize) -> io::Result<Object> {
    let mut constants = settings::offsets(&FIELDS, btf)?;
    let mut pid_namespace = [0; 2];
    if !namespace::has_host_pids() {
        let found = rustix::fs::stat("/proc/self/ns/pid")?;
        pid_namespace = [found.st_dev as u32, found.st_ino as u32];
    }
    constants.extend(pid_namespace.into_iter().flat_map(u32::to_ne_bytes));
    Object::open(INSPECT, &constants, &[("watched", sockets.max(1) as u32)])
}

/// Who attached the program that picks among the sockets of a SO_REUSEPORT group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Shortwire,
    Other,
}

pub struct ProgramInspector {
    program: OwnedFd,
}

impl ProgramInspector {
    pub fn load() -> io::Result<Self> {
        Ok(Self {
            program: open(&kernel_types()?, 0)?.load("program_owner", Kind::ByHand)?,
        })
    }

    /// `None` if the socket's group has no program.
    pub fn owner(&self, pid: u32, descriptor: i32, inode: u64) -> io::Result<Option<Owner>> {
        // A real copy of the descriptor would move the socket into our network cgroups.
        let path = format!("/proc/{pid}/fd/{descriptor}");
        let socket = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        if rustix::fs::fstat(&socket)?.st_ino != inode {
            return Err(io::ErrorKind::NotFound.into());
        }
        // `enum owner`.
        match syscall::run(&self.program, socket.as_raw_fd() as u64)? {
            1 => Ok(None),
            2 => Ok(Some(Owner::Shortwire)),
            3 => Ok(Some(Owner::Other)),
            _ => Err(io::Error::other("the kernel's memory could not be read")),
        }
    }
}

/// Notes the threads that read from some sockets. It needs Linux 6.3.
pub struct ReaderTracer {
    object: Object,
    _link: OwnedFd,
}

impl ReaderTracer {
    pub fn start(inodes: &[u64]) -> io::Result<Self> {
        let btf = kernel_types()?;
        let id = btf
            .tracepoint("sock_recv_length")
            .ok_or(io::ErrorKind::Unsupported)?;
        let object = open(&btf, inodes.len())?;
        for &inode in inodes {
            object.maps["watched"].set(&(inode as u32).to_ne_bytes(), &[1])?;
        }
        let link =
            syscall::link_tracepoint(&object.load("sock_recv_length", Kind::Tracepoint(id))?)?;
        Ok(Self {
            object,
            _link: link,
        })
    }

    /// Pairs of a socket's inode and a thread that has read it.
    pub fn readers(&self) -> io::Result<Vec<(u64, u32)>> {
        let mut readers = Vec::new();
        for (key, _) in self.object.maps["readers"].entries()? {
            let inode = u32_at(&key, 0);
            let thread = u32_at(&key, 4);
            readers.push((inode.into(), thread));
        }
        Ok(readers)
    }
}
