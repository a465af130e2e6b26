//! The older iptables backend (include/uapi/linux/netfilter_ipv4/ip_tables.h): its queues, and what
//! unloading it needs.

use std::ffi::CString;
use std::io;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};

const GET_INFO: libc::c_int = 64;
const GET_ENTRIES: libc::c_int = 65;
const ACCEPT: i32 = -2;
/// A target starts with its size, its name and its revision.
const TARGET_HEADER: usize = 32;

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

/// A table of the calling thread's namespace.
pub struct Table {
    /// The hooks in use, where each starts, where each has its policy, the number of entries and
    /// their size.
    info: Vec<u32>,
    entries: Vec<u8>,
    is_ipv6: bool,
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
            bytes
                .iter_mut()
                .zip(name.bytes().take(31))
                .for_each(|(to, from)| *to = from);
            bytes[32..36].copy_from_slice(&size.to_ne_bytes());
            let (fd, mut len) = (socket.as_raw_fd(), len as libc::socklen_t);
            // SAFETY: the kernel writes at most `len` bytes.
            crate::check(unsafe {
                libc::getsockopt(fd, level, command, bytes.as_mut_ptr().cast(), &mut len)
            })
            .map(|_| bytes)
        };
        let info: Vec<u32> = ask(GET_INFO, 84, 0)?[32..]
            .as_chunks()
            .0
            .iter()
            .map(|&word| u32::from_ne_bytes(word))
            .collect();
        let entries = ask(GET_ENTRIES, 40 + info[12] as usize, info[12])?.split_off(40);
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

    /// The target and the packets of the entry that starts `at`, and where the next one starts.
    fn entry(&self, at: usize) -> Option<(&[u8], u64, usize)> {
        let (entry, (offsets, counters)) = (self.entries.get(at..)?, self.layout());
        let (target, next) = (
            usize::from(u16_at(entry, offsets)?),
            usize::from(u16_at(entry, offsets + 2)?),
        );
        let packets = u64::from_ne_bytes(*entry.get(counters..)?.first_chunk()?);
        let target = entry
            .get(target..next)
            .filter(|target| target.len() >= TARGET_HEADER)?;
        Some((target, packets, at + next))
    }

    /// Whether it has only its built-in chains, and those accept everything.
    pub fn accepts_everything(&self) -> bool {
        let accepts = |hook: usize| {
            let policy = self.entry(self.info[6 + hook] as usize);
            policy.is_some_and(|(target, ..)| {
                target[TARGET_HEADER..].starts_with(&ACCEPT.to_ne_bytes())
            })
        };
        let hooks = self.info[0];
        self.info[11] == hooks.count_ones() + 1
            && (0..5).filter(|hook| hooks >> hook & 1 == 1).all(accepts)
    }

    /// Its NFQUEUE rules, each with the packets that it has sent.
    pub fn queue_rules(&self) -> Vec<(QueueTarget, u64)> {
        let entries = std::iter::successors(self.entry(0), |&(.., next)| self.entry(next));
        entries
            .filter(|(target, ..)| target[2..].starts_with(b"NFQUEUE\0"))
            .filter_map(|(target, packets, _)| {
                Some((QueueTarget::parse(&target[TARGET_HEADER..])?, packets))
            })
            .collect()
    }
}

pub fn unload(module: &str) -> io::Result<()> {
    Ok(rustix::system::delete_module(
        &CString::new(module)?,
        libc::O_NONBLOCK,
    )?)
}
