//! Child processes that must not outlive us, or must outlive a Ctrl-C.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process_group, set_parent_process_death_signal,
    test_kill_process_group, waitid,
};

/// Has the child ignore Ctrl-C and a hangup while it keeps the terminal for its prompts, and end
/// with the thread that starts it.
pub fn tie_to_us(command: &mut Command) {
    let prepare = || {
        for signal in [libc::SIGINT, libc::SIGHUP] {
            // SAFETY: ignoring a signal installs no handler.
            unsafe { libc::signal(signal, libc::SIG_IGN) };
        }
        Ok(set_parent_process_death_signal(Some(Signal::TERM))?)
    };
    // SAFETY: it makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// Ends a child that leads its own process group, with all of that group, and reaps it.
pub fn end_group(mut child: std::process::Child) {
    const GRACE: Duration = Duration::from_secs(2);
    let (group, began) = (Pid::from_child(&child), Instant::now());
    let _ = kill_process_group(group, Signal::TERM);
    // A group keeps its id for as long as it has a member, so the id can't pass to a stranger in
    // between.
    while (matches!(child.try_wait(), Ok(None)) || has_living_member(group))
        && began.elapsed() < GRACE
    {
        std::thread::sleep(Duration::from_millis(2));
    }
    if has_living_member(group) {
        let _ = kill_process_group(group, Signal::KILL);
    }
    let _ = child.wait();
}

/// A signal would also find the dead that no init has reaped, as in many containers.
fn has_living_member(group: Pid) -> bool {
    let is_living = |stat: String| {
        let fields: Vec<&str> = stat
            .rsplit(')')
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .take(3)
            .collect();
        matches!(fields[..], [state, _, member_of] if state != "Z" && member_of.parse() == Ok(group.as_raw_pid()))
    };
    let stats = || {
        fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| fs::read_to_string(entry.path().join("stat")).ok())
    };
    test_kill_process_group(group).is_ok() && stats().any(is_living)
}

/// Whether a child succeeded, once it has ended. It is not reaped, so its id still names its group.
pub fn peek(child: &std::process::Child) -> io::Result<Option<bool>> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    Ok(waitid(WaitId::Pid(Pid::from_child(child)), options)?
        .map(|status| status.exit_status() == Some(0)))
}
