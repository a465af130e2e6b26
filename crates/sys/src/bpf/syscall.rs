//! The `bpf` system call. Each structure is the start of `union bpf_attr` for one command
//! (include/uapi/linux/bpf.h).

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use aya_obj::generated::{bpf_attach_type, bpf_cmd, bpf_insn, bpf_map_type, bpf_prog_type};

use crate::check;

/// The kernel's largest `NR_CPUS`.
const MAX_CPUS: usize = 8192;
const LOAD_RETRIES: usize = 20;

/// # Safety
/// `attributes` must have the layout of `command`, without padding, and its pointers must be valid
/// for it.
unsafe fn bpf<T>(command: bpf_cmd, attributes: &T) -> io::Result<libc::c_int> {
    // SAFETY: the caller's conditions. The kernel writes only to cells, and to fields past those
    // that we pass.
    check(unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as libc::c_int,
            std::ptr::from_ref(attributes),
            size_of::<T>(),
        )
    })
    .map(|value| value as _)
}

/// # Safety
/// As [`bpf`], for a command that returns a new descriptor.
unsafe fn create<T>(command: bpf_cmd, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller's conditions, and the descriptor is ours alone.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub struct Map {
    pub fd: OwnedFd,
    pub max_entries: u32,
    key_size: usize,
    value_size: usize,
    is_per_cpu: bool,
}

#[repr(C)]
struct Element {
    map: u32,
    pad: u32,
    key: u64,
    value: u64,
    flags: u64,
}

/// A look-up in such a map writes one value for each possible CPU.
fn is_per_cpu(kind: u32) -> bool {
    use bpf_map_type::*;
    let kinds = [
        BPF_MAP_TYPE_PERCPU_ARRAY,
        BPF_MAP_TYPE_PERCPU_HASH,
        BPF_MAP_TYPE_LRU_PERCPU_HASH,
        BPF_MAP_TYPE_PERCPU_CGROUP_STORAGE_DEPRECATED,
    ];
    kinds.into_iter().any(|known| known as u32 == kind)
}

impl Map {
    pub fn create(definition: &aya_obj::Map, max_entries: u32, flags: u32) -> io::Result<Self> {
        let kind = definition.map_type();
        let key_size = definition.key_size();
        let value_size = definition.value_size();
        let attributes = [kind, key_size, value_size, max_entries, flags];
        // SAFETY: these are the first five fields for this command, and none is a pointer.
        let fd = unsafe { create(bpf_cmd::BPF_MAP_CREATE, &attributes) }?;
        let is_per_cpu = is_per_cpu(kind);
        Ok(Self {
            fd,
            max_entries,
            key_size: key_size as usize,
            value_size: value_size as usize,
            is_per_cpu,
        })
    }

    fn element(&self, key: &[u8], value: u64) -> Element {
        assert_eq!(key.len(), self.key_size);
        Element {
            map: self.fd.as_raw_fd() as u32,
            pad: 0,
            key: key.as_ptr() as u64,
            value,
            flags: 0,
        }
    }

    pub fn set(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        assert!(value.len() == self.value_size && !self.is_per_cpu);
        let element = self.element(key, value.as_ptr() as u64);
        // SAFETY: the key and the value have the map's sizes.
        unsafe { bpf(bpf_cmd::BPF_MAP_UPDATE_ELEM, &element) }.map(drop)
    }

    pub fn remove(&self, key: &[u8]) -> io::Result<()> {
        // SAFETY: the key has the map's size, and there is no value.
        unsafe { bpf(bpf_cmd::BPF_MAP_DELETE_ELEM, &self.element(key, 0)) }.map(drop)
    }

    pub fn get(&self, key: &[u8]) -> io::Result<Vec<u8>> {
        assert!(!self.is_per_cpu);
        let mut value = vec![0; self.value_size];
        let element = self.element(key, value.as_mut_ptr() as u64);
        // SAFETY: the key and the value have the map's sizes.
        unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_ELEM, &element) }?;
        Ok(value)
    }

    /// Every key and value of a hash map. The kernel begins again when the last key has just been
    /// deleted, so the walk is bounded, and may miss some of a map that changes.
    pub fn entries(&self) -> io::Result<BTreeMap<Vec<u8>, Vec<u8>>> {
        let mut entries = BTreeMap::new();
        let mut last: Option<Vec<u8>> = None;
        for _ in 0..2 * self.max_entries {
            let mut key = vec![0; self.key_size];
            let after = last.as_ref().map_or(0, |key| key.as_ptr() as u64);
            let attributes = [self.fd.as_raw_fd() as u64, after, key.as_mut_ptr() as u64];
            // SAFETY: these are the map, the last key or null, and room for the next. Both have the
            // map's size.
            match unsafe { bpf(bpf_cmd::BPF_MAP_GET_NEXT_KEY, &attributes) } {
                Err(error) if error.kind() == io::ErrorKind::NotFound => break,
                result => result?,
            };
            match self.get(&key) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                value => drop(entries.insert(key.clone(), value?)),
            }
            last = Some(key);
        }
        Ok(entries)
    }

    /// A per-CPU array's first value, for each CPU number that Linux allows. Absent CPUs read as
    /// zero.
    pub fn first_for_each_cpu<const N: usize>(&self) -> io::Result<Vec<[u64; N]>> {
        assert!(self.value_size == N * 8 && self.key_size == 4 && self.is_per_cpu);
        let mut values = vec![[0; N]; MAX_CPUS];
        // SAFETY: the key has the map's size, and there is room for a value for every possible CPU.
        unsafe {
            bpf(
                bpf_cmd::BPF_MAP_LOOKUP_ELEM,
                &self.element(&[0; 4], values.as_mut_ptr() as u64),
            )
        }?;
        Ok(values)
    }

    /// Forbids further changes, which lets the verifier treat the contents as constants.
    pub fn freeze(&self) -> io::Result<()> {
        // SAFETY: the descriptor is this command's only field.
        unsafe { bpf(bpf_cmd::BPF_MAP_FREEZE, &self.fd.as_raw_fd()) }.map(drop)
    }
}

#[derive(Clone, Copy)]
pub enum Kind {
    Xdp,
    /// With the tracepoint's id in the kernel's BTF.
    Tracepoint(u32),
    Netfilter,
    Reuseport,
    /// A tracing program that is attached to nothing, for [`run`].
    ByHand,
}

impl Kind {
    fn types(self) -> (bpf_prog_type, bpf_attach_type) {
        use bpf_attach_type::*;
        use bpf_prog_type::*;
        match self {
            Self::Xdp => (BPF_PROG_TYPE_XDP, BPF_XDP),
            Self::Tracepoint(_) => (BPF_PROG_TYPE_TRACING, BPF_TRACE_RAW_TP),
            Self::Netfilter => (BPF_PROG_TYPE_NETFILTER, BPF_NETFILTER),
            Self::Reuseport => (BPF_PROG_TYPE_SK_REUSEPORT, BPF_SK_REUSEPORT_SELECT),
            // Its attach type must be 0, which has this name.
            Self::ByHand => (BPF_PROG_TYPE_RAW_TRACEPOINT, BPF_CGROUP_INET_INGRESS),
        }
    }
}

#[repr(C)]
struct Load {
    kind: u32,
    count: u32,
    instructions: u64,
    license: u64,
    log_level: u32,
    log_size: u32,
    log: u64,
    kernel_version: u32,
    flags: u32,
    name: [u8; 16],
    link_index: u32,
    attach_type: u32,
    /// Our program's own type information, of which it has none.
    debug_info: [u32; 9],
    attach_id: u32,
}

/// Quotes the three lines before the log's last one.
fn verifier_error(log: &[u8]) -> io::Error {
    let text = log.split(|&byte| byte == 0).next().unwrap_or_default();
    let text = String::from_utf8_lossy(text);
    let mut last: Vec<&str> = text.lines().rev().skip(1).take(3).collect();
    last.reverse();
    io::Error::other(format!("the verifier says: {}", last.join(" / ")))
}

/// Loads a program. If the verifier rejects it, the error holds the end of its log.
pub fn load(kind: Kind, instructions: &[bpf_insn], license: &CStr) -> io::Result<OwnedFd> {
    let (program_type, attach_type) = kind.types();
    let attach_id = match kind {
        Kind::Tracepoint(id) => id,
        _ => 0,
    };
    let load = |log: &mut [u8]| {
        let attributes = Load {
            kind: program_type as u32,
            count: instructions.len() as u32,
            instructions: instructions.as_ptr() as u64,
            license: license.as_ptr() as u64,
            log_level: u32::from(!log.is_empty()),
            log_size: log.len() as u32,
            log: if log.is_empty() {
                0
            } else {
                log.as_mut_ptr() as u64
            },
            kernel_version: 0,
            flags: 0,
            name: *b"shortwire\0\0\0\0\0\0\0",
            link_index: 0,
            attach_type: attach_type as u32,
            debug_info: [0; 9],
            attach_id,
        };
        // SAFETY: each pointer is valid for the length beside it, and the license ends with a NUL.
        unsafe { create(bpf_cmd::BPF_PROG_LOAD, &attributes) }
    };
    // The verifier gives up when a signal is pending, also one that only stops the process.
    let mut loaded = load(&mut []);
    for _ in 0..LOAD_RETRIES {
        if loaded
            .as_ref()
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        {
            loaded = load(&mut []);
        }
    }
    loaded.or_else(|error| match error.raw_os_error() {
        Some(libc::EACCES | libc::EINVAL | libc::E2BIG) => {
            let mut log = vec![0; 1 << 20];
            load(&mut log).map_err(|_| verifier_error(&log))
        }
        _ => Err(error),
    })
}

/// Runs a program once in this thread, and gives what it returned. It needs Linux 5.10.
pub fn run(program: &OwnedFd, argument: u64) -> io::Result<u32> {
    #[repr(C)]
    #[derive(Default)]
    struct Run {
        program: u32,
        returned: Cell<u32>,
        /// A packet and a number of repeats, which such a program can't have.
        unused: [u32; 8],
        context_size: u32,
        context_size_out: u32,
        context: u64,
    }
    let attributes = Run {
        program: program.as_raw_fd() as u32,
        context_size: size_of::<u64>() as u32,
        context: (&raw const argument) as u64,
        ..Run::default()
    };
    // SAFETY: the one pointer is valid for the size beside it.
    unsafe { bpf(bpf_cmd::BPF_PROG_TEST_RUN, &attributes) }?;
    Ok(attributes.returned.get())
}

/// Attaches a program for as long as the returned descriptor is open. It never replaces another
/// program.
pub fn link_xdp(program: &OwnedFd, link_index: u32, flags: u32) -> io::Result<OwnedFd> {
    let attach_type = bpf_attach_type::BPF_XDP as u32;
    let attributes = [program.as_raw_fd() as u32, link_index, attach_type, flags];
    // SAFETY: these are the first four fields for this command, and none is a pointer.
    unsafe { create(bpf_cmd::BPF_LINK_CREATE, &attributes) }
}

/// How many programs of a type are attached to `target`: a descriptor, or for tcx a link's index.
pub fn count_attached(target: u32, attach_type: bpf_attach_type, flags: u32) -> io::Result<u32> {
    const COUNT: usize = 6;
    // The kernel also writes a revision, which is the last of this command's 64 bytes.
    let attributes: [Cell<u32>; 16] = Default::default();
    for (field, value) in attributes.iter().zip([target, attach_type as u32, flags]) {
        field.set(value);
    }
    // SAFETY: these are all the fields for this command, and its pointers are null.
    unsafe { bpf(bpf_cmd::BPF_PROG_QUERY, &attributes) }?;
    Ok(attributes[COUNT].get())
}

pub fn link_tracepoint(program: &OwnedFd) -> io::Result<OwnedFd> {
    // SAFETY: these are the name, which is null since the program knows its tracepoint, and the
    // program.
    unsafe {
        create(
            bpf_cmd::BPF_RAW_TRACEPOINT_OPEN,
            &[0, 0, program.as_raw_fd()],
        )
    }
}

pub fn link_netfilter(
    program: &OwnedFd,
    family: i32,
    hook: i32,
    priority: i32,
) -> io::Result<OwnedFd> {
    let attributes = [
        program.as_raw_fd(),
        0,
        bpf_attach_type::BPF_NETFILTER as i32,
        0,
        family,
        hook,
        priority,
        0,
    ];
    // SAFETY: these are the first eight fields for this command, and none is a pointer.
    unsafe { create(bpf_cmd::BPF_LINK_CREATE, &attributes) }
}

#[cfg(test)]
mod tests {
    /// The numbers of `enum bpf_map_type`: a hash, an array, each of those for each CPU, and an LRU
    /// hash of both kinds.
    #[test]
    fn every_kind_of_map_with_a_value_for_each_cpu_is_known() {
        assert_eq!(
            [1, 2, 5, 6, 9, 10].map(super::is_per_cpu),
            [false, false, true, true, false, true]
        );
    }
}
