//! Waiting for descriptors: `ppoll` and `epoll`. A signal counts as an early return, not as an
//! error.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{io, ptr};

use crate::check;

pub const READABLE: u32 = libc::EPOLLIN as u32;
pub const WRITABLE: u32 = libc::EPOLLOUT as u32;
/// Of several epoll sets that watch one descriptor, wake only one.
pub const EXCLUSIVE: u32 = libc::EPOLLEXCLUSIVE as u32;
pub const ONCE: u32 = libc::EPOLLONESHOT as u32;

fn count_or_interrupted(returned: libc::c_int) -> io::Result<usize> {
    match check(returned) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(0),
        other => other.map(|count| count as usize),
    }
}

pub(crate) fn timespec(ns: u64) -> libc::timespec {
    libc::timespec {
        tv_sec: (ns / 1_000_000_000) as _,
        tv_nsec: (ns % 1_000_000_000) as _,
    }
}

fn entry(fd: Option<BorrowedFd<'_>>) -> libc::pollfd {
    libc::pollfd {
        fd: fd.map_or(-1, |fd| fd.as_raw_fd()),
        events: libc::POLLIN,
        revents: 0,
    }
}

#[inline]
fn poll(entries: &mut [libc::pollfd], timeout_ns: Option<u64>) -> io::Result<()> {
    let (pointer, len) = (entries.as_mut_ptr(), entries.len() as libc::nfds_t);
    // SAFETY: the kernel writes within `entries`, and the timeout is null or a live timespec.
    count_or_interrupted(unsafe {
        match timeout_ns {
            Some(0) => libc::poll(pointer, len, 0),
            Some(ns) => libc::ppoll(pointer, len, &timespec(ns), ptr::null()),
            None => libc::ppoll(pointer, len, ptr::null(), ptr::null()),
        }
    })
    .map(drop)
}

/// Sleeps until one of `fds` is readable or has an error, or `timeout_ns` has passed. Says which
/// are ready.
pub fn wait_readable<const N: usize>(
    fds: [Option<BorrowedFd<'_>>; N],
    timeout_ns: Option<u64>,
) -> io::Result<[bool; N]> {
    let mut polled = fds.map(entry);
    poll(&mut polled, timeout_ns)?;
    Ok(polled.map(|entry| entry.revents != 0))
}

/// A list of descriptors to poll for reading. Unlike an epoll set, it costs an arriving packet
/// nothing. It doesn't keep them open: one that was closed is reported as ready.
pub struct PollList(Box<[libc::pollfd]>);

impl PollList {
    pub fn new<'a>(fds: impl Iterator<Item = BorrowedFd<'a>>) -> Self {
        Self(fds.map(|fd| entry(Some(fd))).collect())
    }

    /// Finds out which are ready, sleeping at most `timeout_ns` until one is.
    pub fn wait(&mut self, timeout_ns: Option<u64>) -> io::Result<()> {
        poll(&mut self.0, timeout_ns)
    }

    /// Whether the last wait found this one ready. It says so only once.
    #[inline]
    pub fn take_ready(&mut self, index: usize) -> bool {
        std::mem::take(&mut self.0[index].revents) != 0
    }

    pub fn remove(&mut self, index: usize) {
        self.0[index] = entry(None);
    }
}

/// An epoll set, with room for the events of one wait.
pub struct Epoll {
    fd: OwnedFd,
    events: Box<[libc::epoll_event]>,
    next: usize,
    ready: usize,
}

impl AsFd for Epoll {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Epoll {
    pub fn new(events_per_wait: usize) -> io::Result<Self> {
        // SAFETY: the call takes no pointers, and the descriptor that it returns is ours alone.
        let fd = unsafe { OwnedFd::from_raw_fd(check(libc::epoll_create1(libc::EPOLL_CLOEXEC))?) };
        let events = vec![libc::epoll_event { events: 0, u64: 0 }; events_per_wait].into();
        Ok(Self {
            fd,
            events,
            next: 0,
            ready: 0,
        })
    }

    fn control(
        &self,
        operation: libc::c_int,
        fd: BorrowedFd<'_>,
        key: u64,
        events: u32,
    ) -> io::Result<()> {
        let mut event = libc::epoll_event { events, u64: key };
        // SAFETY: `event` outlives the call.
        check(unsafe {
            libc::epoll_ctl(self.fd.as_raw_fd(), operation, fd.as_raw_fd(), &mut event)
        })
        .map(drop)
    }

    pub fn add(&self, fd: BorrowedFd<'_>, key: u64, events: u32) -> io::Result<()> {
        self.control(libc::EPOLL_CTL_ADD, fd, key, events)
    }

    pub fn change(&self, fd: BorrowedFd<'_>, key: u64, events: u32) -> io::Result<()> {
        self.control(libc::EPOLL_CTL_MOD, fd, key, events)
    }

    pub fn remove(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.control(libc::EPOLL_CTL_DEL, fd, 0, 0)
    }

    /// Makes waits poll the device for up to `micros` before they sleep. Needs Linux 6.9.
    pub fn set_busy_poll(&self, micros: u32) -> io::Result<()> {
        // struct epoll_params and EPIOCSPARAMS, from include/uapi/linux/eventpoll.h.
        #[repr(C)]
        struct Params {
            micros: u32,
            budget: u16,
            prefer: u8,
            pad: u8,
        }
        const EPIOCSPARAMS: u32 = 0x4008_8a01;
        let params = Params {
            micros,
            budget: 0,
            prefer: 0,
            pad: 0,
        };
        // SAFETY: this request reads one `Params`, which outlives the call.
        check(unsafe { libc::ioctl(self.fd.as_raw_fd(), EPIOCSPARAMS as _, &params) }).map(drop)
    }

    /// Fetches ready events for [`Self::next_key`], sleeping at most `timeout_ns`. It may return
    /// early.
    pub fn wait(&mut self, timeout_ns: Option<u64>) -> io::Result<()> {
        self.next = 0;
        self.ready = 0;
        let millis = match timeout_ns {
            None => -1,
            Some(0) => 0,
            // epoll_wait counts in milliseconds, and epoll_pwait2 needs Linux 5.11.
            Some(short @ ..1_000_000) => {
                let [is_ready] = wait_readable([Some(self.fd.as_fd())], Some(short))?;
                if !is_ready {
                    return Ok(());
                }
                0
            }
            Some(long) => (long / 1_000_000).min(i32::MAX as u64) as i32,
        };
        // SAFETY: the kernel writes at most `events.len()` entries.
        self.ready = count_or_interrupted(unsafe {
            libc::epoll_wait(
                self.fd.as_raw_fd(),
                self.events.as_mut_ptr(),
                self.events.len() as _,
                millis,
            )
        })?;
        Ok(())
    }

    /// The key of the next descriptor that the last wait found ready.
    #[inline]
    pub fn next_key(&mut self) -> Option<u64> {
        let key = self.events[..self.ready].get(self.next)?.u64;
        self.next += 1;
        Some(key)
    }
}
