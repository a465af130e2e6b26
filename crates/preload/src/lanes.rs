//! The lanes that this process has mapped, and the kick that each thread may still owe one of them.

use crate::descriptors::{self, Kind, Socket, kind};
use crate::ffi::memory::Once;
use crate::ffi::os;
use crate::lane::{Lane, Queue};
use crate::protocol::Request;
use crate::shared::{LocalFlag, MAX_LANES, MAX_QUEUES, Shared, U32, U64};
use crate::{lifecycle, process};

const THREAD_PLACES: usize = 256;
/// The pause after a lane could not be mapped.
const RETRY_NS: u64 = 1_000_000_000;

/// The number, plus one, of a lane with frames that wait for a kick. Threads that share a place
/// only kick each other's lanes.
#[repr(align(64))]
struct Owed(U32);

static LANES: [Once<Lane>; MAX_LANES] = [const { Once::new() }; _];
static QUEUES: [Once<Queue>; MAX_QUEUES] = [const { Once::new() }; _];
static OWED: [Owed; THREAD_PLACES] = [const { Owed(U32::new(0)) }; _];
static NEXT_TRY_NS: U64 = U64::new(0);
static IS_RELEASED: LocalFlag = LocalFlag::new(false);

fn map(id: usize, shared: &'static Shared) -> Option<&'static Lane> {
    let place = LANES.get(id)?;
    if let Some(lane) = place.get() {
        return Some(lane);
    }
    let state = shared.lanes.get(id)?;
    let queue_index = state.queue.get() as usize;
    let (queue_place, queue_state) = (QUEUES.get(queue_index)?, shared.queues.get(queue_index)?);
    let [socket, first_socket, frames] = process::ask(Request::Lane(id as u32), None)?.fds;
    let queue = queue_place
        .get()
        .or_else(|| queue_place.set(Queue::map(queue_state, first_socket, frames).ok()?));
    os::close(first_socket);
    os::close(frames);
    let socket = lifecycle::make_private(socket)?;
    let Some(lane) = queue.and_then(|queue| Lane::map(state, *queue, socket).ok()) else {
        lifecycle::close_private(socket);
        return None;
    };
    place.set(lane)
}

/// If it fails, the helper sees that nobody reads the lane, and gives its packets to the kernel.
#[cold]
fn map_now(id: usize, shared: &'static Shared) -> Option<&'static Lane> {
    // A helper that has let its lease run out would keep us waiting.
    if !(NEXT_TRY_NS.get()..shared.header.lease_ns.get()).contains(&os::coarse_now_ns()) {
        return None;
    }
    let lane = process::set_up(|| map(id, shared))?;
    if lane.is_none() {
        NEXT_TRY_NS.set(os::coarse_now_ns() + RETRY_NS);
    }
    lane
}

impl Socket {
    /// The lane at this place among its own, with its number.
    #[inline]
    pub fn lane(&self, place: usize) -> Option<(u32, &'static Lane)> {
        let id = self.slot.lanes().get(place)?.get();
        let lane = LANES
            .get(usize::from(id))?
            .get()
            .or_else(|| map_now(id.into(), self.shared))?;
        Some((id.into(), lane))
    }

    #[inline]
    pub fn lanes(&self) -> impl Iterator<Item = &'static Lane> {
        (0..self.slot.lanes().len()).filter_map(|place| Some(self.lane(place)?.1))
    }

    /// They may all turn out to be bad ones.
    #[inline]
    pub fn has_frames(&self) -> bool {
        self.lanes().any(|lane| lane.waiting() > 0)
    }

    /// Whether the helper still keeps the routes and watches the firewall.
    #[inline]
    pub fn check_lease(&self) -> bool {
        if os::coarse_now_ns() < self.shared.header.lease_ns.get() {
            return true;
        }
        release_if_abandoned();
        false
    }
}

/// Without a helper, our sockets would keep the NIC's queues from the next `accelerate`.
#[cold]
fn release_if_abandoned() {
    if IS_RELEASED.get()
        || descriptors::attached_fds()
            .filter_map(Socket::of)
            .any(|each| each.has_frames())
    {
        return;
    }
    process::set_up(|| {
        let Some(inherited) = process::inherited().filter(|_| process::has_helper_ended()) else {
            return;
        };
        IS_RELEASED.set(true);
        process::detach();
        for fd in descriptors::attached_fds() {
            descriptors::set_kind(fd, Kind::Declined);
        }
        release_all(inherited.library);
    });
}

fn release_all(placeholder: core::ffi::c_int) {
    for lane in LANES.iter().filter_map(Once::get) {
        lane.kick();
        lane.blank();
        if kind(lane.socket) == Kind::Private {
            os::replace(lane.socket, placeholder);
        }
    }
    for queue in QUEUES.iter().filter_map(Once::get) {
        queue.blank();
    }
}

#[inline]
fn owed() -> &'static U32 {
    let mixed = os::thread_tag().wrapping_mul(0x9e37_79b9);
    &OWED[(mixed >> 24) as usize % THREAD_PLACES].0
}

#[inline]
fn kick(owed: u32) {
    if let Some(lane) = LANES.get(owed.wrapping_sub(1) as usize).and_then(Once::get) {
        let earlier = os::errno();
        lane.state.unsent_since_ns.set(0);
        lane.kick();
        os::set_errno(earlier);
        // The device was busy, so the helper has to send the rest.
        if let Some(shared) = process::shared().filter(|_| lane.unsent() > 0) {
            shared.header.wants_watching.set(true);
        }
    }
}

/// Notes that this thread is about to queue a frame on a lane. What it left on another goes first.
#[inline]
pub fn owe_kick(id: u32) {
    let owed = owed();
    let earlier = owed.get();
    if earlier != id + 1 {
        owed.set(id + 1);
        kick(earlier);
    }
}

/// The lane that this thread owes a kick.
#[inline]
pub fn owed_lane() -> Option<&'static Lane> {
    LANES.get(owed().get().wrapping_sub(1) as usize)?.get()
}

/// Sends what this thread has queued. It comes before anything that may sleep.
#[inline]
pub fn flush() {
    if process::shared().is_some() {
        let owed = owed();
        let lane = owed.get();
        if lane != 0 {
            owed.set(0);
            kick(lane);
        }
    }
}
