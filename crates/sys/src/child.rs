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
    let group = Pid::from_child(&child);
    let began = Instant::now();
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

/// A test signal alone would also find zombies that no init has reaped, as in many containers.
fn has_living_member(group: Pid) -> bool {
    if test_kill_process_group(group).is_err() {
        return false;
    }
    let Ok(processes) = fs::read_dir("/proc") else {
        return false;
    };
    processes.flatten().any(|process| {
        let stat = fs::read_to_string(process.path().join("stat"));
        stat.is_ok_and(|stat| is_living_member(&stat, group))
    })
}

/// `stat` is the text of `/proc/PID/stat`.
fn is_living_member(stat: &str, group: Pid) -> bool {
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let fields: Vec<&str> = after_name.split_whitespace().take(3).collect();
    let [state, _parent, member_of] = fields[..] else {
        return false;
    };
    state != "Z" && member_of.parse() == Ok(group.as_raw_pid())
}

/// Whether a child succeeded, once it has ended. It is not reaped, so its id still names its group.
pub fn peek(child: &std::process::Child) -> io::Result<Option<bool>> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let ended = waitid(WaitId::Pid(Pid::from_child(child)), options)?;
    Ok(ended.map(|status| status.exit_status() == Some(0)))
}
