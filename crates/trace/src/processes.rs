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

pub fn parent(pid: u32) -> Option<u32> {
    // The name before it may hold anything, a bracket too.
    read(format!("/proc/{pid}/stat"))?
        .rsplit_once(')')?
        .1
        .split_whitespace()
        .nth(1)?
        .parse()
        .ok()
}

/// A thread as the probes would describe it.
pub fn task(thread: u32) -> Option<Task> {
    let status = read(format!("/proc/{thread}/status"))?;
    let mut task = Task {
        process: status
            .lines()
            .find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok())?,
        name: [0; 16],
    };
    let name = fs::read(format!("/proc/{thread}/comm")).ok()?;
    task.name
        .iter_mut()
        .zip(name.strip_suffix(b"\n")?)
        .for_each(|(to, from)| *to = *from);
    Some(task)
}

/// The letter for a thread's state, such as `R` or `T`.
pub fn state(thread: u32) -> Option<char> {
    read(format!("/proc/{thread}/stat"))?
        .rsplit_once(')')?
        .1
        .trim_start()
        .chars()
        .next()
}

/// The numbers in a folder of /proc.
pub fn numbers_in(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

/// The cgroup that its CPU time is charged to. `thread` proves that the kernel's number means the
/// same here, as it may not inside a container.
fn cgroup(task: Task, thread: u32) -> Option<String> {
    let folder = format!("/proc/{}/task/{thread}", task.process);
    read(format!("{folder}/comm")).filter(|name| name.trim_end_matches('\n') == task.name())?;
    shortwire_sys::cgroup::of_cpu(&read(format!("{folder}/cgroup"))?).map(|(_, path)| path.into())
}

/// Looks each process up when it is first seen, since it may be gone by the end.
#[derive(Default)]
pub struct Processes(HashMap<Task, Option<String>>);

impl Processes {
    pub fn meet(&mut self, event: &Event) {
        let (task, thread) = (
            event.task,
            if event.point == Point::Run {
                event.wake.holder
            } else {
                event.thread
            },
        );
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
