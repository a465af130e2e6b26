//! Child processes that must not outlive us, or must outlive a Ctrl-C.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process_group, set_parent_process_death_signal};

/// Has the child ignore Ctrl-C while it keeps the terminal for its prompts, and end with the thread that starts it.
pub fn tie_to_us(command: &mut Command) {
    let prepare = || {
        // SAFETY: ignoring a signal installs no handler.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_IGN) };
        Ok(set_parent_process_death_signal(Some(Signal::TERM))?)
    };
    // SAFETY: it makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// Ends a child that leads its own process group, with all of that group. It must not have been waited for.
pub fn kill_group(child: &std::process::Child) -> io::Result<()> {
    Ok(kill_process_group(Pid::from_child(child), Signal::KILL)?)
}
