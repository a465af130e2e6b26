//! `poll` and `select`. Beside each socket, the kernel is given the descriptor that stands for its
//! lanes.

use core::ffi::c_int;

use crate::descriptors::{MAX_FDS, Socket, set_bits};
use crate::ffi::abi::*;
use crate::ffi::memory::with_poll_list;
use crate::ffi::os;
use crate::lifecycle::socket_to_read;
use crate::receive::has_datagram;
use crate::wait::{self, Deadline};

const READABLE: i16 = POLLIN | POLLRDNORM;
const SET_WORDS: usize = MAX_FDS / 64;

/// Calls `look` until it finds something or the deadline has passed. It gets the time for which it
/// may sleep.
fn wait_for<Sockets: Iterator<Item = Socket>>(
    deadline: Deadline,
    mask: Option<&SignalSet>,
    sockets: impl Fn() -> Sockets,
    mut look: impl FnMut(Option<u64>, Option<&SignalSet>) -> Result<usize>,
) -> Result<usize> {
    let spins =
        sockets().any(|socket| socket.shared.header.spins.get() && !socket.slot.lanes().is_empty());
    if spins && !deadline.has_passed() {
        let has_frames = || sockets().any(|socket| socket.has_frames());
        return match look(Some(0), mask)? {
            0 => wait::spin(deadline, mask, 0, has_frames, || look(Some(0), None)),
            found => Ok(found),
        };
    }
    loop {
        // It finds nothing if the frames were bad, or another reader was quicker.
        let found = look(deadline.left_ns(), mask)?;
        if found > 0 || deadline.has_passed() {
            return Ok(found);
        }
    }
}

fn polled_socket(entry: &PollFd) -> Option<Socket> {
    if entry.events & READABLE == 0 {
        None
    } else {
        Socket::in_use(entry.fd)
    }
}

/// `None` if none of `asked` is an attached socket, so that the call is libc's alone.
pub fn poll(
    asked: &mut [PollFd],
    deadline: Deadline,
    mask: Option<&SignalSet>,
) -> Option<Result<usize>> {
    let is_ours =
        |entry: &&PollFd| entry.events & READABLE != 0 && socket_to_read(entry.fd).is_some();
    let extra = asked.iter().filter(is_ours).count();
    if extra == 0 {
        return None;
    }
    let len = asked.len();
    Some(with_poll_list(len + extra, |list| {
        let (own, ready_fds) = list.split_at_mut(len);
        own.copy_from_slice(asked);
        let mut sockets = asked.iter().filter_map(polled_socket);
        for entry in ready_fds {
            let fd = sockets.next().map_or(-1, |socket| socket.ready_fd());
            *entry = PollFd {
                fd,
                events: POLLIN,
                ready: 0,
            };
        }
        let look = |timeout_ns, mask: Option<&SignalSet>| {
            os::poll(list, timeout_ns, mask)?;
            let own = &mut list[..len];
            for entry in own.iter_mut() {
                if polled_socket(entry).is_some_and(|socket| has_datagram(&socket)) {
                    entry.ready |= entry.events & READABLE;
                }
            }
            Ok(own.iter().filter(|entry| entry.ready != 0).count())
        };
        let found = wait_for(
            deadline,
            mask,
            || asked.iter().filter_map(polled_socket),
            look,
        );
        asked.copy_from_slice(&list[..len]);
        found
    }))
}

/// The same for `select`. `sets` are those to read, to write and for exceptions. Each is empty, or
/// has `count` bits.
pub fn select(
    count: usize,
    sets: [&mut [u64]; 3],
    deadline: Deadline,
    mask: Option<&SignalSet>,
) -> Option<Result<usize>> {
    let to_read = || set_bits(sets[0].iter().copied()).filter(|&fd| (fd as usize) < count);
    if count > MAX_FDS || to_read().filter_map(socket_to_read).count() == 0 {
        return None;
    }
    let place = |fd: c_int| (fd as usize / 64 % SET_WORDS, 1u64 << (fd % 64));
    let sockets = || to_read().filter_map(Socket::in_use);
    let mut found = [[0; SET_WORDS]; 3];
    let look = |timeout_ns, mask: Option<&SignalSet>| {
        for (found, asked) in found.iter_mut().zip(&sets) {
            found.fill(0);
            for fd in set_bits(asked.iter().copied()).filter(|&fd| (fd as usize) < count) {
                let (word, bit) = place(fd);
                found[word] |= bit;
            }
        }
        let mut limit = count;
        for socket in sockets() {
            let (word, bit) = place(socket.ready_fd());
            found[0][word] |= bit;
            limit = limit.max(socket.ready_fd() as usize + 1);
        }
        os::select(limit, &mut found, timeout_ns, mask)?;
        for socket in sockets() {
            let (word, bit) = place(socket.ready_fd());
            found[0][word] &= !bit;
            if has_datagram(&socket) {
                let (word, bit) = place(socket.fd);
                found[0][word] |= bit;
            }
        }
        let words = count.div_ceil(64);
        Ok(found
            .iter()
            .flat_map(|set| set.iter().take(words))
            .map(|word| word.count_ones() as usize)
            .sum())
    };
    let outcome = wait_for(deadline, mask, sockets, look);
    if outcome.is_ok() {
        for (asked, found) in sets.into_iter().zip(&found) {
            for (asked, found) in asked.iter_mut().zip(found) {
                *asked = *found;
            }
        }
    }
    Some(outcome)
}
