//! A request to stop that reaches both spinning and sleeping threads.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// A flag, and a descriptor that becomes readable and stays so once the flag is raised. Clones share both.
#[derive(Clone, Debug)]
pub struct Stop {
    raised: Arc<AtomicBool>,
    ends: Arc<(UnixStream, UnixStream)>,
}

impl Stop {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        writer.set_nonblocking(true)?;
        Ok(Self { raised: Arc::default(), ends: Arc::new((reader, writer)) })
    }

    /// Makes SIGINT and SIGTERM raise this flag instead of ending the process.
    pub fn raise_on_signals(&self) -> io::Result<()> {
        self.raise_on([libc::SIGINT, libc::SIGTERM])
    }

    /// The same for the other two signals that a terminal ends a program with.
    pub fn raise_on_terminal_signals(&self) -> io::Result<()> {
        self.raise_on([libc::SIGHUP, libc::SIGQUIT])
    }

    fn raise_on(&self, signals: [libc::c_int; 2]) -> io::Result<()> {
        for signal in signals {
            // Actions run in this order, so a woken thread always finds the flag set.
            signal_hook::flag::register(signal, Arc::clone(&self.raised))?;
            signal_hook::low_level::pipe::register(signal, self.ends.1.try_clone()?)?;
        }
        Ok(())
    }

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
