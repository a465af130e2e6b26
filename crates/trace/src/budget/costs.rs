//! Times the small things that a packet's budget is spent on. Each figure is the median of several
//! short rounds.

use std::hint::{black_box, spin_loop};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::channel;
use std::time::Duration;
use std::{fs, thread};

use shortwire_base::{Context, Result};
use shortwire_model::budget::Cost;
use shortwire_sys::{clock, cpu};

const ROUNDS: usize = 15;
const LINE_BYTES: usize = 64;
const MIB: usize = 1 << 20;

type Timed = std::result::Result<f64, &'static str>;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn time(repeats: usize, mut work: impl FnMut()) -> f64 {
    let round = |_| {
        let start = clock::now_ns();
        (0..repeats).for_each(|_| work());
        (clock::now_ns() - start) as f64 / repeats as f64
    };
    median((0..ROUNDS).map(round).collect())
}

/// The size of a CPU's data cache at one level.
fn cache_bytes(cpu: usize, level: u32) -> Option<usize> {
    (0..8).find_map(|index| {
        let folder = format!("/sys/devices/system/cpu/cpu{cpu}/cache/index{index}");
        let read = |name: &str| fs::read_to_string(format!("{folder}/{name}")).ok();
        if read("level")?.trim().parse() != Ok(level) || read("type")?.trim() == "Instruction" {
            return None;
        }
        let kib: usize = read("size")?.trim().strip_suffix('K')?.parse().ok()?;
        (kib > 0).then_some(kib << 10)
    })
}

/// The time of a load that depends on the one before it, in an order that no prefetcher can guess.
fn load_latency(bytes: usize) -> Timed {
    let lines = bytes / LINE_BYTES;
    let stride = LINE_BYTES / size_of::<usize>();
    let mut next: Vec<usize> = Vec::new();
    next.try_reserve_exact(lines * stride)
        .map_err(|_| "there is not enough memory")?;
    next.extend(0..lines * stride);
    // Sattolo's shuffle makes one cycle through every line.
    for line in (1..lines).rev() {
        next.swap(line * stride, fastrand::usize(..line) * stride);
    }
    let mut at = 0;
    for _ in 0..lines.min(MIB) {
        at = next[at];
    }
    let ns = time(50_000, || at = next[at]);
    black_box(at);
    Ok(ns)
}

/// From just before one thread wakes another that sleeps on the second CPU, until that one runs.
fn wakeup(other_cpu: usize) -> Timed {
    let (wake, woken) = channel::<u64>();
    let (report, reports) = channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            if cpu::pin(other_cpu).is_ok() {
                for sent_ns in woken {
                    _ = report.send((clock::now_ns() - sent_ns) as f64);
                }
            }
        });
        let once = |_| {
            thread::sleep(Duration::from_micros(200));
            wake.send(clock::now_ns()).ok()?;
            reports.recv().ok()
        };
        let times: Option<Vec<f64>> = (0..500).map(once).collect();
        drop(wake);
        times.map(median).ok_or("the second CPU can't be used")
    })
}

fn time_all(cpus: &[usize]) -> Vec<(&'static str, Timed)> {
    let counter = AtomicU64::new(0);
    let lock = AtomicBool::new(false);
    let lock_and_unlock = || {
        while black_box(&lock)
            .compare_exchange_weak(false, true, Ordering::Acquire, Ordering::Relaxed)
            .is_err()
        {
            spin_loop();
        }
        black_box(&lock).store(false, Ordering::Release);
    };
    let [l1, l2, l3] =
        [1, 2, 3].map(|level| cache_bytes(cpus[0], level).ok_or("the kernel names no such cache"));
    vec![
        ("syscall", Ok(time(20_000, cpu::null_call))),
        (
            "clock_read",
            Ok(time(50_000, || _ = black_box(clock::now_ns()))),
        ),
        (
            "locked_operation",
            Ok(time(200_000, || {
                _ = black_box(&counter).fetch_add(1, Ordering::SeqCst)
            })),
        ),
        ("spinlock_pair", Ok(time(200_000, lock_and_unlock))),
        ("l1_hit", l1.and_then(|bytes| load_latency(bytes / 2))),
        ("l2_hit", l2.and_then(|bytes| load_latency(bytes / 2))),
        // A virtual machine is told of a cache that it shares with others, so only a part of it is
        // used.
        (
            "l3_hit",
            l3.and_then(|bytes| load_latency((bytes / 2).min(6 * l2?))),
        ),
        (
            "memory",
            load_latency((4 * l3.unwrap_or(0)).clamp(128 * MIB, 512 * MIB)),
        ),
        (
            "cross_core_wakeup",
            cpus.get(1)
                .ok_or("it needs two CPUs")
                .and_then(|&other| wakeup(other)),
        ),
    ]
}

pub fn measure(ns_per_packet: f64) -> Result<Vec<Cost>> {
    let cpus = cpu::allowed().doing("read the CPU affinity")?;
    // On a thread of its own, so that the caller stays unpinned.
    let pinned = thread::scope(|scope| {
        scope
            .spawn(|| cpu::pin(cpus[0]).map(|()| time_all(&cpus)))
            .join()
    });
    let times = pinned
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        .doing("pin a thread")?;
    let cost = |(name, timed): (&str, Timed)| Cost {
        name: name.into(),
        time_ns: timed.ok(),
        share: timed.ok().map(|ns| ns / ns_per_packet),
        skipped: timed.err().map(Into::into),
    };
    Ok(times.into_iter().map(cost).collect())
}
