//! The probes of `explain`, whose source is bpf/trace.c.
//!
//! Each is attached by a link, so the kernel removes it when the process ends, however it ends.

pub mod drops;
mod event;
pub mod inspect;
mod rings;
mod settings;
mod stalls;
pub mod watch;

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;

pub use event::{Activity, Event, Point, Task, Wake};
pub use settings::Filter;
pub use stalls::{StallMaps, ThreadState, Unread};

use crate::bpf::btf::Btf;
use crate::bpf::syscall::{self, Kind};
use crate::bpf::{Aligned, Object};
use rings::Rings;

static TRACE: &Aligned<[u8]> = &Aligned(*include_bytes!("../../bpf/trace.o"));

/// The two probes that are netfilter hooks. All others have the name of their tracepoint.
pub const LOCAL_OUT: &str = "local_out";
pub const LOCAL_IN: &str = "local_in";

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(bytes[at..].as_chunks().0[0])
}

fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_ne_bytes(bytes[at..].as_chunks().0[0])
}

fn kernel_types() -> io::Result<Btf> {
    Btf::of_kernel()
        .map_err(|cause| io::Error::other(format!("this kernel has no BTF ({})", cause.kind())))
}

fn require_atomics(btf: &Btf) -> io::Result<()> {
    // This helper came with the atomic instructions that the rings need. We test for it because
    // the kernel's own refusal names no cause.
    let helpers = btf.enumeration("bpf_func_id");
    if !helpers.values().any(|name| name == "BPF_FUNC_check_mtu") {
        return Err(io::Error::other("its probes need Linux 5.12"));
    }
    Ok(())
}

/// The kernel's names for its reasons to drop a packet, such as `NO_SOCKET`.
fn drop_reasons(btf: &Btf) -> HashMap<u32, String> {
    // Newer kernels give the qdiscs a range of codes of their own.
    let names = btf
        .enumeration("qdisc_drop_reason")
        .into_iter()
        .chain(btf.enumeration("skb_drop_reason"));
    names
        .map(|(code, name)| (code, name.trim_start_matches("SKB_DROP_REASON_").to_owned()))
        .collect()
}

pub struct Tracer {
    object: Object,
    rings: Rings,
    btf: Btf,
    client_port: u16,
    is_ipv6: bool,
}

/// A program that the kernel has accepted.
pub struct Probe {
    pub name: &'static str,
    program: OwnedFd,
    is_ipv6: bool,
}

impl Probe {
    /// The probe fires for as long as the result is open. A netfilter hook is in the calling
    /// thread's namespace.
    pub fn attach(&self) -> io::Result<OwnedFd> {
        // Before the firewall on the way out and after it on the way in, so that its time counts as
        // IP's.
        match self.name {
            LOCAL_OUT => self.attach_hook(libc::NF_INET_LOCAL_OUT, |rank| -100_000 - rank),
            LOCAL_IN => self.attach_hook(libc::NF_INET_LOCAL_IN, |rank| 100_000 + rank),
            _ => syscall::link_tracepoint(&self.program),
        }
    }

    /// No two programs may share a priority, and another `explain` may be running. So this takes
    /// the first priority that is free.
    fn attach_hook(&self, hook: i32, priority: fn(i32) -> i32) -> io::Result<OwnedFd> {
        let family = if self.is_ipv6 {
            libc::NFPROTO_IPV6
        } else {
            libc::NFPROTO_IPV4
        };
        for rank in 0..64 {
            match syscall::link_netfilter(&self.program, family, hook, priority(rank)) {
                Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
                result => return result,
            }
        }
        Err(io::Error::from_raw_os_error(libc::EBUSY))
    }
}

/// What one CPU did for one socket. Arrivals belong to no socket yet, and nor does anything over
/// TCP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub socket: u64,
    pub cpu: u32,
    pub arrived: u64,
    pub read: u64,
    pub sent: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DropCount {
    /// As [`Event::cause`].
    pub cause: (u32, u64),
    pub is_request: bool,
    pub count: u64,
}

impl Tracer {
    pub fn new(filter: &Filter) -> io::Result<Self> {
        let btf = kernel_types()?;
        require_atomics(&btf)?;
        let sizes: &[_] = if filter.target.is_some() {
            &[("counts", 1), ("drops", 1), ("queues", 1)]
        } else {
            &[]
        };
        let object = Object::open(TRACE, &settings::encode(filter, &btf)?, sizes)?;
        let is_ipv6 = filter.target.is_some_and(|ip| ip.to_canonical().is_ipv6());
        Ok(Self {
            rings: Rings::new(&object.maps["rings"], &object.maps["events"])?,
            object,
            btf,
            client_port: 0,
            is_ipv6,
        })
    }

    pub fn has_tracepoint(&self, name: &str) -> bool {
        self.btf.tracepoint(name).is_some()
    }

    /// Fails with `NotFound` if the kernel has no such tracepoint.
    pub fn load(&self, name: &'static str) -> io::Result<Probe> {
        let kind = match name {
            LOCAL_OUT | LOCAL_IN => Kind::Netfilter,
            _ => Kind::Tracepoint(self.btf.tracepoint(name).ok_or(io::ErrorKind::NotFound)?),
        };
        Ok(Probe {
            name,
            program: self.object.load(name, kind)?,
            is_ipv6: self.is_ipv6,
        })
    }

    /// Narrows the filter to the client that has this source port.
    pub fn set_client_port(&mut self, port: u16) -> io::Result<()> {
        self.client_port = port;
        self.resume()
    }

    /// Lets events flow again after a ring was full.
    pub fn resume(&self) -> io::Result<()> {
        self.object.maps[".bss"].set(
            &[0; 4],
            &[u32::from(self.client_port).to_ne_bytes(), [0; 4]].concat(),
        )
    }

    /// Whether a ring has filled up, so that events are missing from then on.
    pub fn is_paused(&self) -> io::Result<bool> {
        Ok(self.object.maps[".bss"].get(&[0; 4])?[4..] != [0; 4])
    }

    /// Adds the waiting events to `events`, and sorts all of those by time.
    pub fn drain(&mut self, events: &mut Vec<Event>) {
        self.rings.drain(|words| events.extend(Event::parse(words)));
        events.sort_by_key(|event| event.ns);
    }

    /// Totals since the probes were attached. They cover every packet, also while events are
    /// paused.
    pub fn counts(&self) -> io::Result<Vec<Count>> {
        let mut counts = Vec::new();
        let first = self.object.maps["first_counts"].first_for_each_cpu::<16>()?;
        for (cpu, words) in (0..).zip(first) {
            for &[socket, arrived, read, sent] in words.as_chunks().0 {
                if arrived + read + sent > 0 {
                    counts.push(Count {
                        socket,
                        cpu,
                        arrived,
                        read,
                        sent,
                    });
                }
            }
        }
        for (key, value) in self.object.maps["counts"].entries()? {
            counts.push(Count {
                socket: u64_at(&key, 0),
                cpu: u32_at(&key, 8),
                arrived: u64_at(&value, 0),
                read: u64_at(&value, 8),
                sent: u64_at(&value, 16),
            });
        }
        Ok(counts)
    }

    /// Whether `counts` ran out of room, and so leaves sockets out.
    pub fn is_full(&self, counts: &[Count]) -> bool {
        counts.len() >= self.object.maps["counts"].max_entries as usize
    }

    pub fn drops(&self) -> io::Result<Vec<DropCount>> {
        let mut drops = Vec::new();
        for (key, value) in self.object.maps["drops"].entries()? {
            let place = u64_at(&key, 0);
            let reason = u32_at(&key, 8);
            drops.push(DropCount {
                cause: (reason, place),
                is_request: u32_at(&key, 12) != 0,
                count: u64_at(&value, 0),
            });
        }
        Ok(drops)
    }

    pub fn stall_maps(&self) -> StallMaps<'_> {
        StallMaps(&self.object)
    }

    pub fn drop_reasons(&self) -> HashMap<u32, String> {
        drop_reasons(&self.btf)
    }
}
