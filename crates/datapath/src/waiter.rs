//! Decides which socket to read next, and how to sleep until there is one.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use shortwire_sys::poll::{self, Epoll, PollList};
use shortwire_sys::stop::Stop;

use crate::Options;
use crate::seam::Wait;

/// The receive timeout of every socket. Sleeping in the receive call itself saves a system call and
/// is where `SO_BUSY_POLL` acts, but nothing else can end that sleep, so it is kept short.
///
/// The kernel rounds it up to one scheduler tick. With a timer that near, an idle CPU often leaves
/// its tick running, and so need not start it again before the worker can wake.
pub const NAP: Duration = Duration::from_millis(1);
/// A tick takes up to 10 ms, and a nap may overrun by one or two.
const LONGEST_NAP_NS: u64 = 30_000_000;

const STOP_KEY: u64 = u64::MAX;

/// Sleeps on one descriptor, and wakes once for the request to stop.
pub struct Sleeper {
    /// Taken once it has woken us: it stays readable, and a client still has replies to wait for.
    stop: Option<Stop>,
}

impl Sleeper {
    pub fn new(stop: &Stop) -> Self {
        Self {
            stop: Some(stop.clone()),
        }
    }

    /// Returns whether `fd` is readable or has an error.
    pub fn sleep(&mut self, fd: BorrowedFd<'_>, wait: Wait) -> io::Result<bool> {
        let [ready, stopped] = poll::wait_readable(
            [Some(fd), self.stop.as_ref().map(Stop::as_fd)],
            wait.timeout_ns(),
        )?;
        if stopped {
            self.stop = None;
        }
        Ok(ready)
    }
}

/// An epoll set that also wakes once for the request to stop.
pub struct Watch {
    pub epoll: Epoll,
    /// Closing its descriptor would take it out of the set.
    _stop: Stop,
}

impl Watch {
    pub fn new(options: &Options, stop: &Stop) -> io::Result<Self> {
        let epoll = Epoll::new(256)?;
        epoll.add(stop.as_fd(), STOP_KEY, poll::READABLE | poll::ONCE)?;
        if let Some(duration) = options.busy_poll {
            epoll
                .set_busy_poll(duration.as_micros() as u32)
                .map_err(|cause| {
                    io::Error::other(format!(
                        "busy polling on several sockets needs Linux 6.9: {cause}"
                    ))
                })?;
        }
        Ok(Self {
            epoll,
            _stop: stop.clone(),
        })
    }

    /// The key of a descriptor that is ready.
    #[inline]
    pub fn next(&mut self, wait: Wait) -> io::Result<Option<usize>> {
        let mut key = self.epoll.next_key();
        if key.is_none() {
            self.epoll.wait(wait.timeout_ns())?;
            key = self.epoll.next_key();
        }
        match key {
            None | Some(STOP_KEY) => Ok(None),
            Some(key) => Ok(Some(key as usize)),
        }
    }
}

/// How to read a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Read {
    /// Nothing is known about it.
    Try,
    /// It is likely to have something.
    Guess,
    /// It was reported ready.
    Ready,
    /// Sleep in the call, for a nap at most.
    Block,
}

impl Read {
    /// A spinning worker tries several times before it goes back round its loop, so that it spends
    /// more of its time looking at the socket.
    #[inline]
    pub fn tries(self) -> usize {
        if self == Self::Try { 4 } else { 1 }
    }
}

/// Waits on a single socket.
pub struct SingleSocket {
    sleeper: Sleeper,
    /// After an empty nap we sleep without a timeout, so that an idle worker uses no CPU.
    idle: bool,
}

impl SingleSocket {
    pub fn new(stop: &Stop) -> Self {
        Self {
            sleeper: Sleeper::new(stop),
            idle: false,
        }
    }

    /// `None` means that there is nothing to read.
    #[inline]
    pub fn next(&mut self, fd: BorrowedFd<'_>, wait: Wait) -> io::Result<Option<Read>> {
        match wait {
            Wait::No => Ok(Some(Read::Try)),
            Wait::Forever | Wait::For(LONGEST_NAP_NS..) if !self.idle => {
                self.idle = true;
                Ok(Some(Read::Block))
            }
            _ => Ok(self.sleeper.sleep(fd, wait)?.then_some(Read::Ready)),
        }
    }

    /// Call this when a message has come or gone, so that another is likely soon.
    #[inline]
    pub fn note_traffic(&mut self) {
        self.idle = false;
    }
}

/// Waits on many sockets that are all busy, and mostly answered in turn.
///
/// It reads the next socket on a guess for as long as that works, and only then asks the kernel
/// which are ready. At full rate that spares both ends epoll's work for each packet. With little
/// traffic epoll notices a reply sooner.
pub struct RoundRobin {
    /// The sockets, then the request to stop.
    list: PollList,
    _stop: Stop,
    flows: usize,
    last: usize,
    /// How many more entries to go through before the last poll's findings are used up.
    unchecked: usize,
    last_read_worked: bool,
}

impl RoundRobin {
    pub fn new<'a>(fds: impl ExactSizeIterator<Item = BorrowedFd<'a>>, stop: &'a Stop) -> Self {
        let flows = fds.len();
        let list = PollList::new(fds.chain([stop.as_fd()]));
        Self {
            list,
            _stop: stop.clone(),
            flows,
            last: flows - 1,
            unchecked: 0,
            last_read_worked: false,
        }
    }

    #[inline]
    fn after(&self, flow: usize) -> usize {
        if flow + 1 == self.flows { 0 } else { flow + 1 }
    }

    #[inline]
    fn next_ready(&mut self) -> Option<(usize, Read)> {
        let mut flow = self.last;
        while self.unchecked > 0 {
            flow = self.after(flow);
            self.unchecked -= 1;
            if self.list.take_ready(flow) {
                self.last = flow;
                return Some((flow, Read::Ready));
            }
        }
        None
    }

    #[inline]
    fn next(&mut self, wait: Wait) -> io::Result<Option<(usize, Read)>> {
        let guess = std::mem::take(&mut self.last_read_worked);
        if let Some(ready) = self.next_ready() {
            return Ok(Some(ready));
        }
        if guess {
            self.last = self.after(self.last);
            return Ok(Some((self.last, Read::Guess)));
        }
        self.list.wait(wait.timeout_ns())?;
        if self.list.take_ready(self.flows) {
            self.list.remove(self.flows);
        }
        // Start at the socket where the guess failed, since its reply is the oldest.
        self.last = self.last.checked_sub(1).unwrap_or(self.flows - 1);
        self.unchecked = self.flows;
        Ok(self.next_ready())
    }
}

/// Waits on a client's flows, in the way that suits their number.
pub enum Picker {
    One(SingleSocket),
    Many(Watch),
    Busy(RoundRobin),
}

impl Picker {
    pub fn new<'a>(
        fds: impl ExactSizeIterator<Item = BorrowedFd<'a>>,
        options: &Options,
        stop: &Stop,
    ) -> io::Result<Self> {
        if fds.len() == 1 {
            return Ok(Self::One(SingleSocket::new(stop)));
        }
        let watch = Watch::new(options, stop)?;
        for (index, fd) in fds.enumerate() {
            watch.epoll.add(fd, index as u64, poll::READABLE)?;
        }
        Ok(Self::Many(watch))
    }

    /// The flow to read next and how, given the descriptor of the `first` flow.
    #[inline]
    pub fn next(&mut self, first: BorrowedFd<'_>, wait: Wait) -> io::Result<Option<(usize, Read)>> {
        Ok(match self {
            Self::One(single) => single.next(first, wait)?.map(|read| (0, read)),
            Self::Many(watch) => watch.next(wait)?.map(|index| (index, Read::Ready)),
            Self::Busy(round_robin) => round_robin.next(wait)?,
        })
    }

    /// Call this when the read that [`Self::next`] asked for brought something.
    #[inline]
    pub fn note_arrival(&mut self) {
        match self {
            Self::Busy(round_robin) => round_robin.last_read_worked = true,
            _ => self.note_traffic(),
        }
    }

    #[inline]
    pub fn note_traffic(&mut self) {
        if let Self::One(single) = self {
            single.note_traffic();
        }
    }
}

/// Whether a failed call only means "not now".
#[inline]
pub fn is_transient(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR))
}
