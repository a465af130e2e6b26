//! The lanes: AF_XDP sockets that are lent to one socket at a time, and never
//! closed, since the program's processes keep them mapped.

use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{fs, io, process};

use shortwire_preload::Errno;
use shortwire_preload::lane::Lane;
use shortwire_preload::routing::Routing;
use shortwire_preload::shared::{RX_RING, Shared};
use shortwire_sys::{clock, divert};

use crate::demux::Candidate;
use crate::device::Device;
use crate::facts::Facts;
use crate::hand_back::{Allowed, HandBack, Handed};

/// A packet that was on its way to a lane has arrived by then, and can't reach the next borrower.
const QUARANTINE: Duration = Duration::from_secs(1);
/// A frame that has waited for this long has no reader in the library.
const STALL: Duration = Duration::from_millis(100);
/// The library itself sends a frame much sooner, unless the program has turned to other things.
const LONGEST_HOLD_NS: u64 = 500_000;

pub fn os_error(Errno(number): Errno) -> io::Error {
    io::Error::from_raw_os_error(number)
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub received: u64,
    pub sent: u64,
    pub drops: u64,
    pub bad_frames: u64,
}

impl Counts {
    pub fn add(&mut self, other: Self) {
        self.received = self.received.saturating_add(other.received);
        self.sent = self.sent.saturating_add(other.sent);
        self.drops = self.drops.saturating_add(other.drops);
        self.bad_frames = self.bad_frames.saturating_add(other.bad_frames);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Lent,
    /// It was taken back at that time.
    Draining(Instant),
    Free,
}

#[derive(Clone, Copy)]
struct Borrower {
    cookie: u64,
    socket: Candidate,
}

pub struct PooledLane {
    pub socket: OwnedFd,
    pub queue: usize,
    rings: Lane,
    usage: Use,
    /// The socket that has it, or had it last.
    borrower: Option<Borrower>,
    drops_counted: u64,
    drops_in_handing_back: u64,
    /// Where its reader stood when frames were first seen waiting, and when that was.
    waiting_at: Option<(u32, Instant)>,
}

pub struct Lanes {
    shared: &'static Shared,
    lanes: Vec<PooledLane>,
    hand_back: HandBack,
    /// For each queue, the holder and the turns of its lock at the last look.
    locks: Vec<(u64, u32)>,
}

/// The helper, as the holder of a queue's lock.
fn own_holder() -> u64 {
    u64::from(process::id()) << 32
}

fn has_ended(pid: u64) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ")
        .is_none_or(|(_, rest)| rest.starts_with(['Z', 'X']))
}

impl PooledLane {
    /// Its frames that are for none of `addresses` are lost.
    fn hand_back(&mut self, kernel: &HandBack, addresses: &[IpAddr]) {
        let Some(borrower) = self.borrower else {
            return;
        };
        let allowed = Allowed {
            addresses,
            socket: borrower.socket,
        };
        if self.rings.waiting() > 0
            && let Some(mut locked) = self.rings.lock(own_holder())
        {
            for _ in 0..RX_RING {
                let Some(frame) = locked.front() else { break };
                match kernel.send(frame, allowed) {
                    Handed::Back => {}
                    Handed::Bad => self.rings.state.bad_frames.add(1),
                    Handed::Lost => self.drops_in_handing_back += 1,
                }
                locked.pop();
            }
        }
    }
}

impl Lanes {
    pub fn new(device: &Device, shared: &'static Shared) -> io::Result<Self> {
        let hand_back = HandBack::open(
            device.nic.link.index,
            device.nic.may_get_unfinished_checksums(),
        )?;
        let mut lanes = Self {
            shared,
            lanes: Vec::new(),
            hand_back,
            locks: vec![(0, 0); device.queues.len()],
        };
        // Opening one takes a while, and the first socket needs one on every queue.
        for queue in 0..device.queues.len() {
            lanes.open(device, queue)?;
        }
        Ok(lanes)
    }

    /// A copy of the routes that the program can't write to.
    pub fn own_routing(&self) -> &'static Routing {
        self.hand_back.routing
    }

    /// A process that has called `exec` has lost its other threads, with whatever they held.
    pub fn free_locks_of(&self, pid: u32) {
        for state in &self.shared.queues[..self.locks.len()] {
            if state.lock.get() >> 32 == u64::from(pid) {
                state.lock.set(0);
            }
        }
    }

    pub fn get(&self, id: u32) -> Option<&PooledLane> {
        self.lanes.get(id as usize)
    }

    fn open(&mut self, device: &Device, queue: usize) -> io::Result<usize> {
        let id = self.lanes.len();
        let state = self
            .shared
            .lanes
            .get(id)
            .ok_or_else(|| io::Error::other("all of them are in use"))?;
        let of_queue = &device.queues[queue];
        let socket = of_queue.frames.open_lane(RX_RING)?;
        let rings = Lane::map(state, of_queue.rings, socket.as_raw_fd()).map_err(os_error)?;
        device
            .attached
            .program
            .set_lane(id as u16, socket.as_fd())?;
        state.queue.set(queue as u32);
        state.can_send.set(of_queue.can_send);
        state
            .random
            .set(getrandom::u64().map_err(|error| io::Error::other(error.to_string()))? | 1);
        self.lanes.push(PooledLane {
            socket,
            queue,
            rings,
            usage: Use::Free,
            borrower: None,
            drops_counted: 0,
            drops_in_handing_back: 0,
            waiting_at: None,
        });
        Ok(id)
    }

    pub fn lend(&mut self, device: &Device, queue: usize, facts: &Facts) -> io::Result<u16> {
        let is_available = |lane: &PooledLane| match lane.usage {
            _ if lane.queue != queue => false,
            Use::Free => true,
            Use::Draining(_) => lane
                .borrower
                .is_some_and(|last| last.cookie == facts.cookie),
            Use::Lent => false,
        };
        let id = match self.lanes.iter().position(is_available) {
            Some(id) => id,
            None => self.open(device, queue)?,
        };
        let lane = &mut self.lanes[id];
        lane.usage = Use::Lent;
        lane.borrower = Some(Borrower {
            cookie: facts.cookie,
            socket: Candidate::own(0, facts, true, true),
        });
        lane.waiting_at = None;
        lane.rings.state.owner.set(facts.cookie);
        Ok(id as u16)
    }

    /// `addresses` are all that its frames may be for.
    pub fn hand_back(&mut self, id: u16, addresses: &[IpAddr]) {
        self.lanes[usize::from(id)].hand_back(&self.hand_back, addresses);
    }

    /// Call it once the XDP program no longer uses the lane. It returns what the lane has carried.
    pub fn take_back(&mut self, id: u16, addresses: &[IpAddr]) -> Counts {
        self.lanes[usize::from(id)].rings.state.owner.set(0);
        self.hand_back(id, addresses);
        let lane = &mut self.lanes[usize::from(id)];
        lane.usage = Use::Draining(Instant::now());
        lane.rings.kick();
        // The library counts under the lock.
        let _locked = lane.rings.lock(own_holder());
        let drops =
            divert::lane_drops(lane.socket.as_fd()).unwrap_or(0) + lane.drops_in_handing_back;
        let state = lane.rings.state;
        Counts {
            received: state.received.take(),
            sent: state.sent.take(),
            drops: drops.saturating_sub(std::mem::replace(&mut lane.drops_counted, drops)),
            bad_frames: state.bad_frames.take(),
        }
    }

    /// Whether frames wait in it, and nobody has read one for a while.
    pub fn has_stalled(&mut self, id: u16) -> bool {
        let lane = &mut self.lanes[usize::from(id)];
        let position = lane.rings.read_position();
        match lane.waiting_at {
            _ if lane.rings.waiting() == 0 => lane.waiting_at = None,
            Some((earlier, since)) if earlier == position => return since.elapsed() >= STALL,
            _ => lane.waiting_at = Some((position, Instant::now())),
        }
        false
    }

    /// Sends what the program has queued and then left.
    pub fn kick_overdue(&self) {
        for lane in self.lanes.iter().filter(|lane| lane.rings.unsent() > 0) {
            if clock::now_ns().saturating_sub(lane.rings.state.unsent_since_ns.get())
                > LONGEST_HOLD_NS
            {
                lane.rings.kick();
            }
        }
    }

    /// Frees the locks of killed processes, and the lanes whose quarantine is over.
    pub fn tidy(&mut self, addresses: &[IpAddr]) {
        for (state, earlier) in self.shared.queues.iter().zip(&mut self.locks) {
            let now @ (holder, _) = (state.lock.get(), state.turns.get());
            if holder != 0 && now == *earlier && has_ended(holder >> 32) {
                state.lock.set(0);
            }
            *earlier = now;
        }
        for lane in &mut self.lanes {
            if let Use::Draining(since) = lane.usage {
                // No real packet comes so late, but the program could forge one.
                let is_over = since.elapsed() > QUARANTINE;
                lane.hand_back(&self.hand_back, if is_over { &[] } else { addresses });
                if is_over && lane.rings.waiting() == 0 {
                    lane.usage = Use::Free;
                }
            }
        }
    }
}
