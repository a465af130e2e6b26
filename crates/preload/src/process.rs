//! This process's tie to the helper, and the lock for all that it sets up.

use core::ffi::c_int;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::ffi::abi::{EAGAIN, EINTR, Errno, POLLIN, PollFd};
use crate::ffi::memory::{Once, map_shared};
use crate::ffi::os::{self, MOST_FDS};
use crate::protocol::{MESSAGE_BYTES, Request, VARIABLE};
use crate::shared::{LocalFlag, Shared, U32, U64};

/// The helper answers within a millisecond, unless it is making lanes or has been stopped.
const PATIENCE_NS: u64 = 2_000_000_000;
/// At the end it may have to wait for a link that restarts.
const PATIENCE_AT_EXIT_NS: u64 = 15_000_000_000;

/// What the launcher left open.
#[derive(Clone, Copy)]
pub struct Inherited {
    pub channel: c_int,
    channel_cookie: u64,
    pub library: c_int,
}

static INHERITED: Once<Inherited> = Once::new();
static SHARED: Once<&'static Shared> = Once::new();
static PROCESS_ID: U32 = U32::new(0);
static SETUP_LOCK: U64 = U64::new(0);
/// Set once the helper has gone, or may no longer be asked.
static IS_DETACHED: LocalFlag = LocalFlag::new(false);

fn read_variable() -> Option<Inherited> {
    let mut numbers = os::variable(VARIABLE)?.split(':').map(str::parse::<u64>);
    let mut next = || numbers.next()?.ok();
    let inherited = Inherited {
        channel: next()? as c_int,
        channel_cookie: next()?,
        library: next()? as c_int,
    };
    inherited.is_intact().then_some(inherited)
}

impl Inherited {
    /// A program without the library may have closed it, and opened something else there.
    fn is_intact(&self) -> bool {
        os::cookie(self.channel) == Some(self.channel_cookie)
    }
}

pub fn start() -> Option<&'static Inherited> {
    PROCESS_ID.set(os::process_id());
    let inherited = INHERITED.set(read_variable()?);
    tell(Request::Loaded(PROCESS_ID.get()));
    inherited
}

/// The other threads are gone, and with them whoever held the lock.
pub fn after_fork() {
    PROCESS_ID.set(os::process_id());
    SETUP_LOCK.set(0);
}

/// The child of `vfork` runs in its parent's memory, which must go on describing the parent.
pub fn owns_memory() -> bool {
    os::process_id() == PROCESS_ID.get()
}

/// This thread, among all processes.
#[inline]
pub fn holder() -> u64 {
    u64::from(PROCESS_ID.get()) << 32 | u64::from(os::thread_tag())
}

pub fn inherited() -> Option<&'static Inherited> {
    INHERITED.get()
}

#[inline]
pub fn has_helper() -> bool {
    INHERITED.get().is_some() && !IS_DETACHED.get()
}

pub fn detach() {
    IS_DETACHED.set(true);
}

/// It is there once a socket has been attached.
#[inline]
pub fn shared() -> Option<&'static Shared> {
    SHARED.get().copied()
}

pub fn fetch_shared() -> Option<&'static Shared> {
    if SHARED.get().is_none() {
        let [file, ..] = ask(Request::Memory, None)?.fds;
        let mapped = map_shared(file);
        os::close(file);
        SHARED.set(mapped.ok()?);
    }
    shared()
}

/// Runs `work` under the lock. `None` in a signal handler that interrupted such work, and after
/// `vfork`.
pub fn set_up<T>(work: impl FnOnce() -> T) -> Option<T> {
    os::unnoticed(|| {
        if !owns_memory() {
            return None;
        }
        let give_up_ns = os::now_ns() + 2 * PATIENCE_NS;
        while let Err(other) = SETUP_LOCK.0.compare_exchange(0, holder(), Acquire, Relaxed) {
            if other == holder() || os::now_ns() > give_up_ns {
                return None;
            }
            os::nap();
        }
        let outcome = work();
        SETUP_LOCK.set(0);
        Some(outcome)
    })
}

pub struct Answer {
    pub value: u64,
    /// The caller owns them. Those that are absent are -1.
    pub fds: [c_int; MOST_FDS],
}

fn send(request: Request, fds: &[c_int]) -> Option<()> {
    let inherited = INHERITED
        .get()
        .filter(|inherited| has_helper() && inherited.is_intact())?;
    let give_up_ns = os::now_ns() + PATIENCE_NS;
    loop {
        match os::send_with_fds(inherited.channel, &mut request.encode(), fds) {
            Ok(_) => return Some(()),
            Err(Errno(EAGAIN)) if !fds.is_empty() && os::now_ns() < give_up_ns => os::nap(),
            Err(_) => return None,
        }
    }
}

fn await_answer(socket: c_int, patience_ns: u64) -> Option<Answer> {
    let give_up_ns = os::now_ns() + patience_ns;
    let mut list = [PollFd {
        fd: socket,
        events: POLLIN,
        ready: 0,
    }];
    while os::poll(
        &mut list,
        Some(give_up_ns.saturating_sub(os::now_ns())),
        None,
    ) == Err(Errno(EINTR))
    {}
    let mut bytes = [0; MESSAGE_BYTES];
    let (len, fds) = os::receive_with_fds(socket, &mut bytes).ok()?;
    (len == MESSAGE_BYTES).then(|| Answer {
        value: u64::from_ne_bytes(bytes),
        fds,
    })
}

pub fn tell(request: Request) {
    send(request, &[]);
}

fn exchange(
    request: Request,
    about: Option<c_int>,
    patience_ns: u64,
    once_sent: impl FnOnce(c_int),
) -> Option<Answer> {
    let [ours, theirs] = os::socket_pair().ok()?;
    let sent = match about {
        Some(socket) => send(request, &[theirs, socket]),
        None => send(request, &[theirs]),
    };
    os::close(theirs);
    let answer = sent.and_then(|()| {
        once_sent(ours);
        await_answer(ours, patience_ns)
    });
    os::close(ours);
    answer
}

pub fn ask(request: Request, about: Option<c_int>) -> Option<Answer> {
    exchange(request, about, PATIENCE_NS, |_| {})
}

/// If this is the program's last process, its report is out by the time that it has ended.
pub fn before_exit() {
    if let Some(inherited) = INHERITED.get().filter(|_| has_helper() && owns_memory()) {
        exchange(
            Request::Exiting,
            None,
            PATIENCE_AT_EXIT_NS,
            |reply_socket| {
                detach();
                os::close(inherited.channel);
                // Only now can the helper tell whether another process is left.
                let _ = os::send_with_fds(reply_socket, &mut [0], &[]);
            },
        );
    }
}

/// Whether the helper has ended, and not only fallen behind.
pub fn has_helper_ended() -> bool {
    let Some(inherited) = INHERITED.get().filter(|inherited| inherited.is_intact()) else {
        return false;
    };
    // The helper never writes to it, so only its end makes it readable.
    let mut list = [PollFd {
        fd: inherited.channel,
        events: POLLIN,
        ready: 0,
    }];
    os::poll(&mut list, Some(0), None) == Ok(1)
}
