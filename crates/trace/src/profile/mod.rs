//! `profile`: samples stacks on a timer, and sorts the time into groups.

mod counters;
mod groups;
mod stacks;

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};

use shortwire_base::parameter::{CPUS, FREQUENCY, PID};
use shortwire_base::{Context, Error, Result};
use shortwire_measure::{nanos, this_host, timestamp};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::profile::Profile;
use shortwire_model::units::Cpus;
use shortwire_sys::perf::{Countable, Sampler, Scope};
use shortwire_sys::{clock, cpu, limits, poll, stop::Stop};

pub use stacks::Stacks;

use crate::processes;
use crate::symbols::Symbols;
use crate::user_symbols::UserSymbols;
use counters::Total;

pub const MAX_FREQUENCY: f64 = 20_000.0;
/// Fewer than this are background chatter, and dividing the host's time by them would mean nothing.
const FEWEST_TRANSACTIONS_PER_S: f64 = 100.0;
/// Past this many different stacks, a new one is kept only by its innermost functions.
const MOST_STACKS: usize = 1 << 18;

pub struct Config {
    /// Only this process and its descendants, with their own functions too.
    pub pid: Option<u32>,
    pub cpus: Option<Vec<usize>>,
    pub duration: Duration,
    pub frequency: f64,
}

fn online_cpus() -> Result<Vec<usize>> {
    match std::fs::read_to_string("/sys/devices/system/cpu/online").map(|text| text.parse()) {
        Ok(Ok(Cpus::List(cpus))) => Ok(cpus),
        _ => cpu::allowed().doing("list the CPUs"),
    }
}

fn is_descendant(mut pid: u32, ancestor: u32) -> bool {
    const MOST_GENERATIONS: usize = 256;
    for _ in 0..MOST_GENERATIONS {
        if pid == ancestor {
            return true;
        }
        match processes::parent(pid) {
            None | Some(0) => return false,
            Some(parent) => pid = parent,
        }
    }
    false
}

fn process_name(pid: u32) -> String {
    match processes::name(pid) {
        Some(name) => name,
        None if pid == 0 => "kernel".into(),
        None => format!("pid-{pid}"),
    }
}

fn open_samplers(cpus: &[usize], period_ns: u64, takes_user_stacks: bool) -> Result<Vec<Sampler>> {
    let open = |&cpu: &usize| {
        Sampler::open(cpu, period_ns, takes_user_stacks).map_err(|cause| {
            let fix = match cause.kind() {
                io::ErrorKind::PermissionDenied => {
                    "Sampling the kernel needs root, CAP_PERFMON, or kernel.perf_event_paranoid at \
                     0."
                }
                _ => "Check that the CPU is online, and that the kernel has perf events.",
            };
            Error::cannot(format_args!("sample CPU {cpu}"), &cause, fix)
        })
    };
    cpus.iter().map(open).collect()
}

fn counter_scopes(pid: Option<u32>, cpus: &[usize]) -> Vec<Scope> {
    let Some(ancestor) = pid else {
        return cpus.iter().map(|&cpu| Scope::Cpu(cpu)).collect();
    };
    let family = processes::numbers_in("/proc")
        .into_iter()
        .filter(|&pid| is_descendant(pid, ancestor));
    family
        .flat_map(|pid| processes::numbers_in(&format!("/proc/{pid}/task")))
        .map(Scope::Thread)
        .collect()
}

/// Raw stacks by process. Processes are looked up as they appear, since they may be gone by the
/// end.
struct Collected {
    /// `None` for a process that is not wanted.
    names: HashMap<u32, Option<String>>,
    /// By process, its own functions and the kernel's addresses.
    counts: HashMap<(u32, Vec<String>, Vec<u64>), u64>,
    user_symbols: UserSymbols,
}

impl Collected {
    fn new() -> Self {
        Self {
            names: HashMap::new(),
            counts: HashMap::new(),
            user_symbols: UserSymbols::new(),
        }
    }

    fn drain(&mut self, sampler: &mut Sampler, wanted: Option<u32>) {
        sampler.drain(|sample| {
            let pid = sample.process;
            let name = self.names.entry(pid).or_insert_with(|| {
                let is_wanted = wanted.is_none_or(|ancestor| is_descendant(pid, ancestor));
                is_wanted.then(|| process_name(pid))
            });
            if name.is_none() {
                return;
            }
            let depth = if self.counts.len() < MOST_STACKS {
                usize::MAX
            } else {
                4
            };
            let stack = sample.stack.iter().take(depth).copied().collect();
            let user_stack = &sample.user_stack[..depth.min(sample.user_stack.len())];
            let own = match user_stack {
                [] => Vec::new(),
                addresses => self.user_symbols.names(pid, addresses),
            };
            *self.counts.entry((pid, own, stack)).or_default() += 1;
        });
    }

    fn into_stacks(self, symbols: &Symbols) -> Stacks {
        let mut stacks = Stacks::default();
        for ((pid, own, addresses), count) in self.counts {
            let mut functions = Vec::new();
            for (depth, &address) in addresses.iter().enumerate() {
                // A return address may lie just past the end of its function.
                let inside = if depth > 0 {
                    address.saturating_sub(1)
                } else {
                    address
                };
                functions.push(symbols.name(inside).unwrap_or("[unknown]"));
            }
            let process = self.names[&pid].as_deref().unwrap_or_default();
            stacks.add(process, &own, &functions, count);
        }
        stacks
    }
}

fn kernel_symbols() -> Result<Symbols> {
    let symbols = Symbols::of_kernel();
    if symbols.is_empty() {
        return Err(Error::failed(
            "the kernel hides its symbols. Use root or CAP_SYSLOG, with kernel.kptr_restrict at 1 \
             or less.",
        ));
    }
    Ok(symbols)
}

/// Drains the samplers, often enough that their rings don't fill, until the deadline or `stop`.
fn collect(
    samplers: &mut [Sampler],
    wanted: Option<u32>,
    period_ns: u64,
    deadline_ns: u64,
    stop: &Stop,
) -> Result<Collected> {
    let mut collected = Collected::new();
    while !stop.is_raised() && clock::now_ns() < deadline_ns {
        let left_ns = deadline_ns.saturating_sub(clock::now_ns());
        let pause_ns = (100 * period_ns).min(100_000_000).min(left_ns);
        poll::wait_readable([Some(stop.as_fd())], Some(pause_ns)).doing("wait")?;
        for sampler in samplers.iter_mut() {
            collected.drain(sampler, wanted);
        }
    }
    Ok(collected)
}

/// `is_partial` says that some CPUs were left out, and `has_traffic` that there were enough
/// transactions to divide by.
fn notes(profile: &Profile, is_partial: bool, has_traffic: bool) -> Vec<String> {
    let mut notes = Vec::new();
    if is_partial {
        notes.push(format!(
            "There are no figures per transaction, since {CPUS} leaves out some of the work."
        ));
    } else if !has_traffic {
        notes.push(format!(
            "This network namespace had next to no traffic, so there are no figures per \
             transaction. For a container, use {PID}."
        ));
    } else {
        if profile.cycles_per_transaction.is_none() {
            let note = "There are no cycles, instructions or cache misses: the CPU's counters are \
                        not available, as in most virtual machines.";
            notes.push(note.into());
        }
        if profile.pid.is_some() {
            let note = "The figures per transaction are this process's own only if nothing else \
                        receives in its network namespace, not even a client on loopback.";
            notes.push(note.into());
        }
    }
    if profile.samples < 200 {
        let note =
            "There are few samples, so the shares are rough. Profile under load, or for longer.";
        notes.push(note.into());
    }
    if profile.lost_samples > 0 {
        notes.push(format!("Some samples were lost: lower {FREQUENCY}."));
    }
    notes
}

/// Samples until the time is up or `stop` is raised. `begun` is called once it does.
pub fn run(config: &Config, stop: &Stop, begun: impl FnOnce()) -> Result<(Profile, Stacks)> {
    if let Some(pid) = config.pid
        && processes::name(pid).is_none()
    {
        return Err(Error::invalid(format!(
            "there is no process {pid}. `ss -tuanp` names the one that holds a port."
        )));
    }
    limits::raise_descriptor_limit();
    let cpus = match &config.cpus {
        Some(cpus) => cpus.clone(),
        None => online_cpus()?,
    };
    let period_ns = (1e9 / config.frequency) as u64;
    // Without the privilege to sample, the symbols are hidden too. This names the real cause first.
    drop(open_samplers(&cpus[..1], period_ns, false)?);
    let symbols = kernel_symbols()?;
    // Transactions are counted on all CPUs, so the time of only some can't be divided by them.
    let is_partial = config.cpus.is_some() && online_cpus()?.iter().any(|cpu| !cpus.contains(cpu));
    let scopes = if is_partial {
        Vec::new()
    } else {
        counter_scopes(config.pid, &cpus)
    };
    let counters = [
        Countable::Cycles,
        Countable::Instructions,
        Countable::CacheMisses,
    ]
    .map(|what| Total::open(what, &scopes));
    let mut samplers = open_samplers(&cpus, period_ns, config.pid.is_some())?;
    let started = SystemTime::now();
    let began_ns = clock::now_ns();
    let transactions_before = counters::transactions(config.pid);
    begun();

    let deadline_ns = began_ns.saturating_add(nanos(config.duration));
    let collected = collect(&mut samplers, config.pid, period_ns, deadline_ns, stop)?;
    let duration_ns = (clock::now_ns() - began_ns).max(1);
    let [cycles, instructions, cache_misses] = counters.each_ref().map(Total::read);
    let transactions = counters::transactions(config.pid)
        .zip(transactions_before)
        .and_then(|(now, then)| now.checked_sub(then));
    let lost_samples = samplers.into_iter().map(|sampler| sampler.lost).sum();

    let stacks = collected.into_stacks(&symbols);
    let busy_ns = stacks.samples() * period_ns;
    let divisor = transactions.filter(|&count| {
        !is_partial && count as f64 * 1e9 / duration_ns as f64 >= FEWEST_TRANSACTIONS_PER_S
    });
    let each = |total: Option<u64>| Some(total? as f64 / divisor? as f64);
    let mut profile = Profile {
        version: DOCUMENT_VERSION,
        started_at: timestamp(started),
        duration_ns,
        pid: config.pid,
        cpus,
        frequency_per_s: config.frequency,
        samples: stacks.samples(),
        lost_samples,
        busy_cpus: busy_ns as f64 / duration_ns as f64,
        groups: stacks.groups(),
        stacks: stacks.commonest(),
        transactions,
        cpu_ns_per_transaction: each((busy_ns > 0).then_some(busy_ns)),
        cycles_per_transaction: each(cycles),
        instructions_per_transaction: each(instructions),
        cache_misses_per_transaction: each(cache_misses),
        host: this_host(),
        notes: Vec::new(),
    };
    profile.notes = notes(&profile, is_partial, divisor.is_some());
    Ok((profile, stacks))
}
