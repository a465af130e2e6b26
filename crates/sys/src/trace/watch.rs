//! The probes of `watch`, whose source is bpf/watch.c.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fs, io};

use super::rings::{Rings, word};
use super::{
    Activity, Event, StallMaps, drop_reasons, kernel_types, require_atomics, settings, u32_at,
    u64_at,
};
use crate::bpf::btf::Btf;
use crate::bpf::syscall::{self, Kind};
use crate::bpf::{Aligned, Object};
use crate::mapping::Mapping;

static WATCH: &Aligned<[u8]> = &Aligned(*include_bytes!("../../bpf/watch.o"));

pub const MOST_PORTS: usize = 16;
const BUCKETS: usize = 128;
/// The size of `struct tags`.
const TAGS_BYTES: usize = 8 + (1 << 13);

// The words of `struct tally`.
const COUNTERS: usize = 5;
const READER: usize = 5;
const HALVINGS: usize = 6;
const SAMPLES: usize = 7;
const HISTOGRAMS: usize = 8;
const HISTOGRAM_WORDS: usize = 2 + BUCKETS;
const TALLY_WORDS: usize = HISTOGRAMS + 3 * HISTOGRAM_WORDS + 2;

/// In the order of attaching: a read must not be missed once arrivals are seen.
const SOCKET_PROBES: [&str; 5] = [
    "sock_recv_length",
    "sk_data_ready",
    "sched_switch",
    "sched_waking",
    "hrtimer_expire_entry",
];
const UDP_PROBES: [&str; 1] = ["net_dev_queue"];
const TCP_PROBES: [&str; 2] = ["tcp_destroy_sock", "sock_send_length"];

#[derive(Clone, Copy, Debug)]
pub struct WatchedPort {
    pub number: u16,
    pub is_tcp: bool,
}

/// `struct histogram`.
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    pub sum_ns: u64,
    pub max_ns: u64,
    pub counts: Vec<u64>,
}

/// What all CPUs have seen of one port since the last look.
#[derive(Clone, Debug, Default)]
pub struct Counted {
    pub requests: u64,
    pub reads: u64,
    pub replies: u64,
    /// The pairs of a request and a reply for which there was evidence, and the others.
    pub evident: u64,
    pub guessed: u64,
    /// The last thread that read on each CPU, with its process.
    pub readers: Vec<(u32, u32)>,
    /// From arrival to read, from read to reply, and both.
    pub times: [Histogram; 3],
}

/// `struct drop`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DropKey {
    /// The kernel's code for the reason, and the address of the code that dropped it.
    pub cause: (u32, u64),
    pub port: usize,
    /// `enum traffic` of bpf/drops.c.
    pub traffic: u8,
    pub is_incoming: bool,
}

/// `struct drops`.
#[derive(Clone, Copy, Debug)]
pub struct Drops {
    pub count: u64,
    pub first_ns: u64,
    pub last_ns: u64,
}

/// User addresses, innermost first, and what the thread was doing there.
pub type Stack = (Activity, Vec<u64>);

/// Counts from the moment that it is made.
pub struct PortTracer {
    object: Object,
    rings: Rings,
    tallies: Mapping,
    /// The words of each tally at the last look. It is empty for one that has never counted.
    earlier: Vec<Vec<u64>>,
    port_count: usize,
    namespace: u32,
    looked_ns: u64,
    has_overflowed: bool,
    _links: Vec<OwnedFd>,
    /// Before Linux 6.3 only drops are seen.
    pub sees_sockets: bool,
    pub drop_reasons: HashMap<u32, String>,
}

/// One more than the highest number that a CPU can have, also one that is added later.
fn possible_cpus() -> io::Result<usize> {
    let list = fs::read_to_string("/sys/devices/system/cpu/possible")?;
    let highest = list.trim().rsplit(['-', ',']).next().unwrap_or_default();
    Ok(highest.parse::<usize>().map_err(io::Error::other)? + 1)
}

/// `settings` of bpf/watch.h.
fn encode_settings(ports: &[WatchedPort], salt: u32, btf: &Btf) -> io::Result<Vec<u8>> {
    let mut numbers = [0; MOST_PORTS];
    let mut id_places = [0; MOST_PORTS];
    for (index, port) in ports.iter().enumerate() {
        numbers[index] = u32::from(settings::protocol(port.is_tcp)) << 16 | u32::from(port.number);
        id_places[index] = settings::id_place(port.number);
    }
    let has_receiver = btf.offset("trace_event_raw_kfree_skb.rx_sk").is_some();

    let mut bytes = settings::shared_offsets(btf)?;
    let words = [salt, ports.len() as u32].into_iter().chain(numbers);
    bytes.extend(words.flat_map(u32::to_ne_bytes));
    bytes.extend(id_places);
    bytes.extend([settings::KEEPS_STORE_ORDER, has_receiver, false, false].map(u8::from));
    Ok(bytes)
}

fn probe_names(ports: &[WatchedPort], sees_sockets: bool) -> Vec<&'static str> {
    let mut names = vec!["kfree_skb"];
    if sees_sockets {
        if ports.iter().any(|port| !port.is_tcp) {
            names.extend(UDP_PROBES);
        }
        if ports.iter().any(|port| port.is_tcp) {
            names.extend(TCP_PROBES);
        }
        names.extend(SOCKET_PROBES);
    }
    names
}

/// `control` of bpf/watch.h, with `is_paused` clear.
fn set_control(object: &Object, namespace: u32, looked_ns: u64) -> io::Result<()> {
    let control = [u64::from(namespace), looked_ns].map(u64::to_le_bytes);
    object.maps[".bss"].set(&[0; 4], control.as_flattened())
}

fn parse_stack(bytes: &[u8]) -> Stack {
    let (words, _) = bytes.as_chunks();
    let frames = words[1..].iter().copied().map(u64::from_ne_bytes);
    (
        Activity::from_code(u64_at(bytes, 0) as u32),
        frames.take_while(|&address| address != 0).collect(),
    )
}

impl PortTracer {
    /// `namespace` is a network namespace's inode, and `salt` goes into each hash of an address.
    pub fn start(namespace: u32, ports: &[WatchedPort], salt: u32) -> io::Result<Self> {
        assert!((1..=MOST_PORTS).contains(&ports.len()));
        let btf = kernel_types()?;
        require_atomics(&btf)?;
        if btf.offset("trace_event_raw_kfree_skb.reason").is_none() {
            return Err(io::Error::other("its probes need Linux 5.17"));
        }
        let tally_count = possible_cpus()? * ports.len();
        let sizes = [("tallies", tally_count as u32)];
        let object = Object::open(WATCH, &encode_settings(ports, salt, &btf)?, &sizes)?;
        set_control(&object, namespace, 0)?;

        let sees_sockets = btf.tracepoint("sk_data_ready").is_some();
        let mut links = Vec::new();
        for name in probe_names(ports, sees_sockets) {
            let id = btf
                .tracepoint(name)
                .ok_or_else(|| io::Error::other(format!("this kernel has no tracepoint {name}")))?;
            let program = object.load(name, Kind::Tracepoint(id))?;
            links.push(syscall::link_tracepoint(&program)?);
        }
        let tally_bytes = tally_count * TALLY_WORDS * 8;
        Ok(Self {
            rings: Rings::new(&object.maps["rings"], &object.maps["events"])?,
            tallies: Mapping::of(object.maps["tallies"].fd.as_fd(), 0, tally_bytes)?,
            earlier: vec![Vec::new(); tally_count],
            port_count: ports.len(),
            namespace,
            looked_ns: 0,
            has_overflowed: false,
            object,
            _links: links,
            sees_sockets,
            drop_reasons: drop_reasons(&btf),
        })
    }

    pub fn move_to(&mut self, namespace: u32) -> io::Result<()> {
        self.namespace = namespace;
        set_control(&self.object, namespace, self.looked_ns)
    }

    pub fn stall_maps(&self) -> StallMaps<'_> {
        StallMaps(&self.object)
    }

    /// The waiting events in order of time, and whether others found no room before the last
    /// [`Self::drops`].
    pub fn drain(&mut self) -> (Vec<Event>, bool) {
        let mut events = Vec::new();
        self.rings.drain(|words| events.extend(Event::parse(words)));
        events.sort_unstable_by_key(|event| event.ns);
        (events, self.has_overflowed)
    }

    /// What is new for the port at this place in the list. It also sets the share of its arrivals
    /// that are timed from now on, so that about `samples` are until the next look.
    pub fn take(&mut self, port: usize, samples: u64) -> Counted {
        let mut counted = Counted::default();
        let tallies = (port..self.earlier.len()).step_by(self.port_count);
        let field =
            |tally: usize, index: usize| word(&self.tallies, (tally * TALLY_WORDS + index) * 8);
        for tally in tallies.clone() {
            add_gains(
                |index| field(tally, index),
                &mut self.earlier[tally],
                &mut counted,
            );
        }
        let halvings = (counted.requests / samples).max(1).ilog2();
        for tally in tallies {
            field(tally, HALVINGS).store(halvings.into(), Relaxed);
            field(tally, SAMPLES).store(0, Relaxed);
        }
        counted
    }

    /// Forgets which replies are awaited. Those that never came would otherwise pile up, and make
    /// ever more replies take the slow way.
    pub fn forget_awaited(&self) -> io::Result<()> {
        self.object.maps["tags"].set(&[0; 4], &[0; TAGS_BYTES])
    }

    /// Totals since the start. Each look begins with this.
    pub fn drops(&mut self) -> io::Result<Vec<(DropKey, Drops)>> {
        let mut all = Vec::new();
        for (key, value) in self.object.maps["drops"].entries()? {
            let key = DropKey {
                cause: (u32_at(&key, 8), u64_at(&key, 0)),
                port: key[12].into(),
                traffic: key[13],
                is_incoming: key[14] != 0,
            };
            let drops = Drops {
                count: u64_at(&value, 0),
                first_ns: u64_at(&value, 8),
                last_ns: u64_at(&value, 16),
            };
            all.push((key, drops));
        }
        self.has_overflowed = u32_at(&self.object.maps[".bss"].get(&[0; 4])?, 4) != 0;
        self.looked_ns = crate::clock::now_ns();
        set_control(&self.object, self.namespace, self.looked_ns)?;
        Ok(all)
    }

    /// Where the thread was in the stall that ended at this moment.
    pub fn stack_of_stall(&self, end_ns: u64) -> Option<Stack> {
        let found = self.object.maps["stall_stacks"].get(&end_ns.to_ne_bytes());
        Some(parse_stack(&found.ok()?))
    }

    /// Where a thread is that is still in a stall.
    pub fn stack_of_thread(&self, id: u32, is_running: bool) -> Option<Stack> {
        let key = u64::from(is_running) << 32 | u64::from(id);
        let found = self.object.maps["stacks"].get(&key.to_ne_bytes());
        Some(parse_stack(&found.ok()?))
    }
}

/// Adds what one CPU's tally has gained since `earlier`, and brings that up to date.
fn add_gains<'a>(
    field: impl Fn(usize) -> &'a AtomicU64,
    earlier: &mut Vec<u64>,
    counted: &mut Counted,
) {
    let is_same = |index: usize| field(index).load(Relaxed) == *earlier.get(index).unwrap_or(&0);
    if (0..COUNTERS).all(is_same) {
        return;
    }
    earlier.resize(TALLY_WORDS, 0);
    let mut gain = |index: usize| {
        let now = field(index).load(Relaxed);
        now.wrapping_sub(std::mem::replace(&mut earlier[index], now))
    };
    let [requests, reads, replies, evident, guessed] = std::array::from_fn(&mut gain);
    counted.requests += requests;
    counted.reads += reads;
    counted.replies += replies;
    counted.evident += evident;
    counted.guessed += guessed;
    if reads > 0 {
        let reader = field(READER).load(Relaxed);
        counted.readers.push((reader as u32, (reader >> 32) as u32));
    }
    for (which, histogram) in counted.times.iter_mut().enumerate() {
        let start = HISTOGRAMS + which * HISTOGRAM_WORDS;
        histogram.sum_ns = histogram.sum_ns.saturating_add(gain(start));
        histogram.max_ns = histogram.max_ns.max(field(start + 1).swap(0, Relaxed));
        histogram.counts.resize(BUCKETS, 0);
        for (bucket, count) in histogram.counts.iter_mut().enumerate() {
            *count += gain(start + 2 + bucket);
        }
    }
}
