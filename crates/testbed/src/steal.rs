//! Keeps the hypervisor out of checks on timing, and tells a check that failed from one that it
//! spoiled.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::Process;

/// A neighbour can be busy for more than a minute.
const LONGEST: Duration = Duration::from_secs(120);

/// The time for which this machine's CPUs were ready and the hypervisor ran something else.
fn stolen() -> Duration {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    let hundredths: u64 = stat.split_whitespace().nth(8).unwrap().parse().unwrap();
    Duration::from_millis(10 * hundredths)
}

/// A virtual CPU that halts has to queue for a real one at each wake-up. These loops run when
/// nothing else wants to.
fn keep_awake() -> Vec<Process> {
    let allowed = sched_getaffinity(None).unwrap();
    let seconds = 2 * LONGEST.as_secs();
    let spin = |cpu| {
        Process::spawn(&format!(
            "taskset -c {cpu} chrt --idle 0 bash -c 'until ((SECONDS > {seconds})); do :; done'"
        ))
    };
    (0..CpuSet::MAX_CPU)
        .filter(|&cpu| allowed.is_set(cpu))
        .map(spin)
        .collect()
}

/// Runs a check on a planted delay or rate. Stolen time is a real second delay, so a failure during
/// which more than 1% was stolen is void, and the check runs again. Any other failure stands, as
/// does the last.
pub fn despite_steal<T>(mut check: impl FnMut() -> T) -> T {
    let (first, _loops) = (Instant::now(), keep_awake());
    loop {
        let (began, before) = (Instant::now(), stolen());
        let failure = match catch_unwind(AssertUnwindSafe(&mut check)) {
            Ok(checked) => return checked,
            Err(failure) => failure,
        };
        let (lost, whole) = (stolen() - before, began.elapsed());
        if lost <= whole / 100 || first.elapsed() > LONGEST {
            resume_unwind(failure);
        }
        // Written past the test harness, which hides what a passing test prints.
        let _ = writeln!(
            std::io::stderr(),
            "REPEATED: the hypervisor took {lost:?} in {whole:.1?}"
        );
    }
}
