//! Repeats a measurement of time that the hypervisor spoiled. Nothing else is ever repeated.

use std::io::Write;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::Process;

/// How long a check is repeated at most. Another guest can keep the host busy for over a minute.
const RETRY_LIMIT: Duration = Duration::from_secs(120);
/// One pause of 10 ms is far under 1% of a check's time, and can still spoil it.
const FEW_ATTEMPTS: u32 = 3;

/// Like `assert!`, for a condition that a delay of the whole machine could make false: a latency, a
/// rate, a stall, or whatever follows from one. Only such a failure lets [`despite_steal`] repeat.
#[macro_export]
macro_rules! assert_timing {
    ($condition:expr $(,)?) => {
        $crate::assert_timing!($condition, "assertion failed: {}", stringify!($condition))
    };
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            $crate::fail_timing(&format!($($message)+));
        }
    }};
}

/// Like `assert_eq!`, and fails as [`assert_timing!`] does.
#[macro_export]
macro_rules! assert_timing_eq {
    ($left:expr, $right:expr $(,)?) => {
        $crate::assert_timing_eq!($left, $right, "")
    };
    ($left:expr, $right:expr, $($message:tt)+) => {
        // A match keeps the temporaries in both expressions alive.
        match (&$left, &$right) {
            (left, right) => $crate::assert_timing!(
                *left == *right,
                "assertion `left == right` failed: {}\n  left: {left:?}\n right: {right:?}",
                format_args!($($message)+)
            ),
        }
    };
}

/// The payload that a failed [`assert_timing!`] unwinds with.
struct TimingFailure;

#[doc(hidden)]
#[track_caller]
pub fn fail_timing(message: &str) -> ! {
    // The panic hook can show only a payload that is a string. So the message is printed here, in
    // the hook's form, and `resume_unwind` unwinds without calling the hook.
    let thread = std::thread::current();
    let name = thread.name().unwrap_or("<unnamed>");
    let location = Location::caller();
    eprintln!("\nthread '{name}' panicked at {location}:\n{message}");
    resume_unwind(Box::new(TimingFailure))
}

/// Runs a check of a planted delay or rate.
///
/// Stolen time is a real delay on top of the planted one. So if an [`assert_timing!`] fails while
/// the CPUs lost over 1% of their time on average, the check runs again, for up to two minutes. If
/// they lost less, it has [`FEW_ATTEMPTS`]. Any other panic passes through at once.
pub fn despite_steal<T>(check: impl FnMut() -> T) -> T {
    let _idle_loops = keep_cpus_awake();
    let read_stat = || std::fs::read_to_string("/proc/stat").unwrap();
    repeat_while_stolen(read_stat, RETRY_LIMIT, check)
}

fn repeat_while_stolen<T>(
    mut read_stat: impl FnMut() -> String,
    limit: Duration,
    mut check: impl FnMut() -> T,
) -> T {
    let first_began = Instant::now();
    let mut attempts = 0;
    loop {
        attempts += 1;
        let began = Instant::now();
        let stolen_before = stolen_per_cpu(&read_stat());
        let failure = match catch_unwind(AssertUnwindSafe(&mut check)) {
            Ok(checked) => return checked,
            Err(failure) if failure.is::<TimingFailure>() => failure,
            Err(other) => resume_unwind(other),
        };
        let stolen = stolen_per_cpu(&read_stat()).saturating_sub(stolen_before);
        let elapsed = began.elapsed();
        let was_spoiled = stolen > elapsed / 100 || (!stolen.is_zero() && attempts < FEW_ATTEMPTS);
        if !was_spoiled || first_began.elapsed() > limit {
            resume_unwind(failure);
        }
        // Written past the test harness, which hides what a passing test prints.
        let _ = writeln!(
            std::io::stderr(),
            "REPEATED: the hypervisor took {stolen:.1?} of each CPU in {elapsed:.1?}"
        );
    }
}

/// The mean time for which a CPU was ready while the hypervisor ran something else, from the text
/// of `/proc/stat`. Its first line has the sum over all CPUs, and a line for each CPU follows.
fn stolen_per_cpu(stat: &str) -> Duration {
    let hundredths: u64 = stat.split_whitespace().nth(8).unwrap().parse().unwrap();
    let cpu_lines = stat.lines().skip(1).filter(|line| line.starts_with("cpu"));
    Duration::from_millis(10 * hundredths) / cpu_lines.count() as u32
}

/// Starts a loop of the lowest priority on each CPU, because a virtual CPU that halts has to queue
/// for a real one at each wake-up.
fn keep_cpus_awake() -> Vec<Process> {
    let allowed = sched_getaffinity(None).unwrap();
    let seconds = 2 * RETRY_LIMIT.as_secs();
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

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::thread::{self, sleep};

    use super::*;

    const AN_HOUR_IN_TICKS: u64 = 360_000;

    fn stat(cpus: usize, stolen_ticks: u64) -> String {
        let mut text = format!("cpu  1 2 3 4 5 6 7 {stolen_ticks} 9 10\n");
        for cpu in 0..cpus {
            text += &format!("cpu{cpu} 0 0 0 0 0 0 0 0 0 0\n");
        }
        text + "intr 5\nctxt 6\n"
    }

    /// Guards `check` on a machine whose CPUs together lose `ticks` in each attempt. Returns the
    /// outcome and the number of attempts. `check` gets the attempt's number, from 1.
    fn guard(
        cpus: usize,
        ticks: u64,
        limit: Duration,
        check: impl Fn(u32),
    ) -> (thread::Result<()>, u32) {
        let mut stolen = 0;
        let read_stat = || {
            stolen += ticks;
            stat(cpus, stolen)
        };
        let mut attempts = 0;
        let attempt = || {
            attempts += 1;
            check(attempts);
        };
        let guarded = || repeat_while_stolen(read_stat, limit, attempt);
        let outcome = catch_unwind(AssertUnwindSafe(guarded));
        (outcome, attempts)
    }

    #[test]
    fn a_timing_failure_is_repeated_while_time_is_stolen() {
        let (outcome, attempts) = guard(2, AN_HOUR_IN_TICKS, RETRY_LIMIT, |attempt| {
            assert_timing!(attempt > 1);
            assert_timing_eq!(attempt, 3);
        });
        assert!(outcome.is_ok());
        assert_eq!(attempts, 3);
    }

    #[test]
    fn a_timing_failure_stands_without_steal_and_after_the_limit() {
        for (ticks, limit) in [(0, RETRY_LIMIT), (AN_HOUR_IN_TICKS, Duration::ZERO)] {
            let (outcome, attempts) = guard(2, ticks, limit, |attempt| assert_timing!(attempt > 1));
            assert!(outcome.unwrap_err().is::<TimingFailure>());
            assert_eq!(attempts, 1);
        }
    }

    #[test]
    fn any_other_panic_passes_through_at_once() {
        let plain: fn(u32) = |attempt| assert!(attempt > 1);
        let inside_the_condition: fn(u32) =
            |attempt| assert_timing!(attempt.checked_sub(2).unwrap() < 9);
        for check in [plain, inside_the_condition] {
            let (outcome, attempts) = guard(2, AN_HOUR_IN_TICKS, RETRY_LIMIT, check);
            assert!(!outcome.unwrap_err().is::<TimingFailure>());
            assert_eq!(attempts, 1);
        }
    }

    #[test]
    fn stolen_time_is_the_mean_over_the_cpus() {
        assert_eq!(stolen_per_cpu(&stat(4, 100)), Duration::from_millis(250));
        // The sum of 10 ms is half of the attempt's time, but each CPU lost only 0.8%.
        let (outcome, attempts) = guard(64, 1, RETRY_LIMIT, |attempt| {
            sleep(Duration::from_millis(20));
            assert_timing!(attempt > FEW_ATTEMPTS);
        });
        assert!(outcome.is_err());
        assert_eq!(attempts, FEW_ATTEMPTS);
    }

    /// It runs itself again as a test that fails, and reads the harness's report.
    #[test]
    fn the_message_and_its_place_are_printed_inside_the_guard_and_outside() {
        const VARIABLE: &str = "SHORTWIRE_FAIL_TIMING";
        let (fail, line) = (|| assert_timing_eq!(7, 5, "took {} ms", 7), line!());
        match std::env::var(VARIABLE).as_deref() {
            Ok("inside") => return repeat_while_stolen(|| stat(2, 0), RETRY_LIMIT, fail),
            Ok(_) => return fail(),
            Err(_) => {}
        }
        for place in ["inside", "outside"] {
            let output = Command::new(std::env::current_exe().unwrap())
                .arg("the_message_and_its_place_are_printed")
                .env(VARIABLE, place)
                .output()
                .unwrap();
            let report = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert!(!output.status.success(), "{report}");
            let location = format!("panicked at {}:{line}:", file!());
            assert!(report.contains(&location), "{report}");
            let message = "failed: took 7 ms\n  left: 7\n right: 5";
            assert_eq!(report.matches(message).count(), 1, "{report}");
        }
    }
}
