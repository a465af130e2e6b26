//! The older iptables backend (include/uapi/linux/netfilter_ipv4/ip_tables.h): its queues, and what
//! unloading it needs.

use std::ffi::CString;
use std::io;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};

const GET_INFO: libc::c_int = 64;
const GET_ENTRIES: libc::c_int = 65;
pub(crate) const ACCEPT: i32 = -2;
/// A target starts with its size, its name and its revision.
pub(crate) const TARGET_HEADER: usize = 32;

/// The queues that an NFQUEUE rule sends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueTarget {
    pub first: u16,
    pub count: u16,
    /// Whether packets pass while a queue has no reader.
    pub bypasses: bool,
}

impl QueueTarget {
    pub(crate) fn new(first: u16, count: u16, flags: u16) -> Self {
        Self {
            first,
            count: count.max(1),
            bypasses: flags & 1 != 0,
        }
    }

    /// From `struct xt_NFQ_info`, of any revision.
    pub(crate) fn parse(data: &[u8]) -> Option<Self> {
        Some(Self::new(
            u16_at(data, 0)?,
            u16_at(data, 2).unwrap_or(1),
            u16_at(data, 4).unwrap_or(0),
        ))
    }
}

fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// Each request starts with the table's name, in this many bytes.
const NAME_BYTES: usize = 32;
/// The size of `struct ipt_getinfo`, and that of `struct ipt_get_entries` before its entries.
const INFO_BYTES: usize = 84;
const ENTRIES_HEADER: usize = 40;
// The words of `struct ipt_getinfo` after the name. Five give the offset of each hook's first
// rule, and five that of its policy.
const VALID_HOOKS: usize = 0;
const FIRST_RULES: usize = 1;
const POLICIES: usize = 6;
const ENTRY_COUNT: usize = 11;
const ENTRIES_SIZE: usize = 12;

/// A table of the calling thread's namespace.
pub struct Table {
    info: Vec<u32>,
    entries: Vec<u8>,
    is_ipv6: bool,
}

/// A rule, or the policy of a chain.
pub(crate) struct Entry<'a> {
    pub before_target: &'a [u8],
    pub target: &'a [u8],
    packets: u64,
    /// Where the next entry starts.
    pub next: usize,
}

impl Table {
    pub fn read(name: &str, is_ipv6: bool) -> io::Result<Self> {
        let (domain, level) = if is_ipv6 {
            (Domain::IPV6, libc::SOL_IPV6)
        } else {
            (Domain::IPV4, libc::SOL_IP)
        };
        let socket = Socket::new(domain, Type::RAW, Some(libc::IPPROTO_RAW.into()))?;
        let ask = |command, len: usize, size: u32| {
            let mut bytes = vec![0; len];
            for (to, from) in bytes[..NAME_BYTES - 1].iter_mut().zip(name.bytes()) {
                *to = from;
            }
            bytes[NAME_BYTES..][..4].copy_from_slice(&size.to_ne_bytes());
            let fd = socket.as_raw_fd();
            let mut len = len as libc::socklen_t;
            // SAFETY: the kernel writes at most `len` bytes.
            crate::check(unsafe {
                libc::getsockopt(fd, level, command, bytes.as_mut_ptr().cast(), &mut len)
            })
            .map(|_| bytes)
        };
        let answer = ask(GET_INFO, INFO_BYTES, 0)?;
        let (words, _) = answer[NAME_BYTES..].as_chunks();
        let info: Vec<u32> = words.iter().copied().map(u32::from_ne_bytes).collect();
        let size = info[ENTRIES_SIZE];
        let mut answer = ask(GET_ENTRIES, ENTRIES_HEADER + size as usize, size)?;
        let entries = answer.split_off(ENTRIES_HEADER);
        Ok(Self {
            info,
            entries,
            is_ipv6,
        })
    }

    /// In an entry: where the offsets of its target and of the next entry are, and where its
    /// counters are.
    fn layout(&self) -> (usize, usize) {
        if self.is_ipv6 { (140, 152) } else { (88, 96) }
    }

    pub(crate) fn entry(&self, at: usize) -> Option<Entry<'_>> {
        let entry = self.entries.get(at..)?;
        let (offsets, counters) = self.layout();
        let target = usize::from(u16_at(entry, offsets)?);
        let next = usize::from(u16_at(entry, offsets + 2)?);
        let packets = u64::from_ne_bytes(*entry.get(counters..)?.first_chunk()?);
        let before_target = entry.get(..target)?;
        let target = entry
            .get(target..next)
            .filter(|target| target.len() >= TARGET_HEADER)?;
        Some(Entry {
            before_target,
            target,
            packets,
            next: at + next,
        })
    }

    fn hooks(&self) -> impl Iterator<Item = usize> {
        (0..5).filter(|hook| self.info[VALID_HOOKS] >> hook & 1 == 1)
    }

    /// Each hook that it has a chain on, and where that starts.
    pub(crate) fn hook_offsets(&self) -> impl Iterator<Item = (usize, usize)> {
        self.hooks()
            .map(|hook| (hook, self.info[FIRST_RULES + hook] as usize))
    }

    pub(crate) fn is_policy(&self, at: usize) -> bool {
        self.hooks()
            .any(|hook| self.info[POLICIES + hook] as usize == at)
    }

    /// Whether it has only its built-in chains, and those accept everything.
    pub fn accepts_everything(&self) -> bool {
        let accepts = |hook: usize| {
            let policy = self.entry(self.info[POLICIES + hook] as usize);
            policy.is_some_and(|entry| {
                entry.target[TARGET_HEADER..].starts_with(&ACCEPT.to_ne_bytes())
            })
        };
        self.info[ENTRY_COUNT] as usize == self.hooks().count() + 1 && self.hooks().all(accepts)
    }

    /// Its NFQUEUE rules, each with the packets that it has sent.
    pub fn queue_rules(&self) -> Vec<(QueueTarget, u64)> {
        let mut rules = Vec::new();
        let mut at = 0;
        while let Some(entry) = self.entry(at) {
            if entry.target[2..].starts_with(b"NFQUEUE\0")
                && let Some(queues) = QueueTarget::parse(&entry.target[TARGET_HEADER..])
            {
                rules.push((queues, entry.packets));
            }
            at = entry.next;
        }
        rules
    }
}

pub fn unload(module: &str) -> io::Result<()> {
    Ok(rustix::system::delete_module(
        &CString::new(module)?,
        libc::O_NONBLOCK,
    )?)
}
