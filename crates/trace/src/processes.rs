//! What /proc says about the processes that the probes and the profiler meet.

use std::collections::HashMap;
use std::fs;

use shortwire_model::explain::Process;
use shortwire_sys::text;
use shortwire_sys::trace::{Event, Point, Task};

/// A host that forks without pause must not make us grow for ever.
const MAX_REMEMBERED: usize = 1 << 16;

fn read(path: String) -> Option<String> {
    fs::read(path).ok().map(|bytes| text::from_bytes(&bytes))
}

pub fn name(pid: u32) -> Option<String> {
    read(format!("/proc/{pid}/comm")).map(|name| name.trim_end_matches('\n').to_owned())
}

/// A field of /proc/PID/stat, counted from the one after the name.
fn stat_field(pid: u32, index: usize) -> Option<String> {
    let stat = read(format!("/proc/{pid}/stat"))?;
    // The name may hold anything, a bracket too.
    let (_, fields) = stat.rsplit_once(')')?;
    fields.split_whitespace().nth(index).map(String::from)
}

pub fn parent(pid: u32) -> Option<u32> {
    stat_field(pid, 1)?.parse().ok()
}

/// A thread as the probes would describe it.
pub fn task(thread: u32) -> Option<Task> {
    let status = read(format!("/proc/{thread}/status"))?;
    let process = status
        .lines()
        .find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok())?;
    let comm = fs::read(format!("/proc/{thread}/comm")).ok()?;
    let mut name = [0; 16];
    for (to, from) in name.iter_mut().zip(comm.strip_suffix(b"\n")?) {
        *to = *from;
    }
    Some(Task { process, name })
}

/// The letter for a thread's state, such as `R` or `T`.
pub fn state(thread: u32) -> Option<char> {
    stat_field(thread, 0)?.chars().next()
}

/// The numbers in a folder of /proc.
pub fn numbers_in(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

/// The cgroup that the task's CPU time is charged to. Inside a container the kernel's process id
/// may mean another process, so the name of `thread` must match too.
fn cgroup(task: Task, thread: u32) -> Option<String> {
    let folder = format!("/proc/{}/task/{thread}", task.process);
    let name = read(format!("{folder}/comm"))?;
    if name.trim_end_matches('\n') != task.name() {
        return None;
    }
    let memberships = read(format!("{folder}/cgroup"))?;
    let (_, path) = shortwire_sys::cgroup::of_cpu(&memberships)?;
    Some(path.into())
}

/// Looks each process up when it is first seen, since it may be gone by the end.
#[derive(Default)]
pub struct Processes(HashMap<Task, Option<String>>);

impl Processes {
    pub fn meet(&mut self, event: &Event) {
        let task = event.task;
        let thread = if event.point == Point::Run {
            event.wake.holder
        } else {
            event.thread
        };
        if task.process != 0 && self.0.len() < MAX_REMEMBERED {
            self.0.entry(task).or_insert_with(|| cgroup(task, thread));
        }
    }

    pub fn describe(&self, task: Task) -> Process {
        Process {
            name: task.name(),
            pid: task.process,
            cgroup: self.0.get(&task).cloned().flatten(),
        }
    }
}
