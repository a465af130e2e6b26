//! A request to stop that reaches both spinning and sleeping threads.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// A flag, and a descriptor that becomes readable and stays so once the flag is raised. Clones
/// share both.
#[derive(Clone, Debug)]
pub struct Stop {
    raised: Arc<AtomicBool>,
    interrupted: Arc<AtomicBool>,
    ends: Arc<(UnixStream, UnixStream)>,
}

fn is_ignored(signal: libc::c_int) -> io::Result<bool> {
    // SAFETY: all zeros is a valid sigaction.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    // SAFETY: with no new action, the call only writes the current one.
    crate::check(unsafe { libc::sigaction(signal, std::ptr::null(), &mut action) })?;
    Ok(action.sa_sigaction == libc::SIG_IGN)
}

impl Stop {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        writer.set_nonblocking(true)?;
        Ok(Self {
            raised: Arc::default(),
            interrupted: Arc::default(),
            ends: Arc::new((reader, writer)),
        })
    }

    /// Makes SIGINT, SIGTERM and SIGHUP raise this flag instead of ending the process. Under
    /// `nohup`, SIGHUP stays ignored.
    pub fn raise_on_signals(&self) -> io::Result<()> {
        self.raise_on(&[libc::SIGINT, libc::SIGTERM])?;
        if is_ignored(libc::SIGHUP)? {
            Ok(())
        } else {
            self.raise_on(&[libc::SIGHUP])
        }
    }

    /// The same for SIGQUIT, where a process must clean up however its terminal ends it.
    pub fn raise_on_quit(&self) -> io::Result<()> {
        self.raise_on(&[libc::SIGQUIT])
    }

    fn raise_on(&self, signals: &[libc::c_int]) -> io::Result<()> {
        for &signal in signals {
            // Actions run in this order, so a woken thread always finds the flag set.
            signal_hook::flag::register(signal, Arc::clone(&self.interrupted))?;
            signal_hook::flag::register(signal, Arc::clone(&self.raised))?;
            signal_hook::low_level::pipe::register(signal, self.ends.1.try_clone()?)?;
        }
        Ok(())
    }

    /// Raises it as a signal would.
    pub fn interrupt(&self) {
        self.interrupted.store(true, Ordering::SeqCst);
        self.raise();
    }

    /// Whether the user asked for it. If it is raised and they didn't, something has failed.
    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::SeqCst)
    }

    /// Raises it because the work can't go on.
    pub fn raise(&self) {
        self.raised.store(true, Ordering::SeqCst);
        // A full buffer means that the descriptor is readable already.
        let _ = (&self.ends.1).write(&[0]);
    }

    #[inline]
    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::Relaxed)
    }
}

impl AsFd for Stop {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ends.0.as_fd()
    }
}

/// Starts a session without a terminal, so that the end of a login doesn't end this process.
pub fn leave_session() -> io::Result<()> {
    Ok(rustix::process::setsid().map(drop)?)
}
