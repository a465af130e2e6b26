//! Keeping up with the kernel and the program: by word of a change where there is any, and else by
//! the clock.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use shortwire_measure::nanos;
use shortwire_preload::coarse_now_ns;
use shortwire_sys::netlink::Monitor;

use super::Helper;
use super::socket::Reason;
use crate::routes::Routes;
use crate::tables;

/// If the helper is held up for this long, nobody watches the firewall, and the kernel gets all
/// packets.
const LEASE: Duration = Duration::from_secs(1);
/// For a first read, and for a stall.
const TICK: Duration = Duration::from_millis(50);
/// While the library holds replies back for a batch.
const SEND_TICK: Duration = Duration::from_millis(2);
/// For the older iptables, other sockets and the like.
const POLL: Duration = Duration::from_millis(500);
/// A socket is gone once it was missed twice, since a table that changes can skip a line.
const SECOND_LOOK: Duration = Duration::from_millis(5);
/// Rules that take longer to read are not waited for.
const SLOW_RULES: Duration = Duration::from_millis(30);
/// The routes are read for a twentieth of the time at most.
const REST_PER_READING: u32 = 20;

pub struct Watch {
    routing: Monitor,
    /// `None` until the kernel has the module that nftables needs.
    nftables: Option<Monitor>,
    traffic_control: Monitor,
    next_tick: Instant,
    next_poll: Instant,
    next_socket_look: Instant,
    routes_rest_until: Instant,
    have_routes_changed: bool,
    last_nftables_reading: Duration,
}

impl Watch {
    pub fn start() -> io::Result<Self> {
        let now = Instant::now();
        Ok(Self {
            routing: Monitor::of_routing()?,
            nftables: match Monitor::of_nftables() {
                Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => None,
                other => Some(other?),
            },
            traffic_control: Monitor::of_traffic_control()?,
            next_tick: now,
            next_poll: now + POLL,
            next_socket_look: now,
            routes_rest_until: now,
            have_routes_changed: false,
            last_nftables_reading: Duration::ZERO,
        })
    }

    /// The first is left out while we know already that the routes have changed.
    pub fn monitors(&self) -> [Option<BorrowedFd<'_>>; 3] {
        let routing = Some(self.routing.as_fd()).filter(|_| !self.have_routes_changed);
        [
            routing,
            self.nftables.as_ref().map(AsFd::as_fd),
            Some(self.traffic_control.as_fd()),
        ]
    }
}

impl Helper {
    pub(super) fn time_to_next_look(&self) -> Duration {
        let watch = &self.watch;
        let routes = watch.have_routes_changed.then_some(watch.routes_rest_until);
        let next = routes
            .unwrap_or(watch.next_tick)
            .min(watch.next_tick)
            .min(watch.next_socket_look);
        let left = next.saturating_duration_since(Instant::now());
        if self.shared.header.is_watching_sends.get() {
            left.min(SEND_TICK)
        } else {
            left
        }
    }

    pub(super) fn look_at_sockets_soon(&mut self) {
        self.watch.next_socket_look = self
            .watch
            .next_socket_look
            .min(Instant::now() + SECOND_LOOK);
    }

    /// Reads the sockets and the groups, and says whether they have changed.
    pub(super) fn read_tables(&mut self) -> bool {
        let Ok(mut listed) = tables::udp_sockets() else {
            return false;
        };
        let present: HashSet<u64> = listed.iter().map(|listed| listed.inode).collect();
        for socket in self.sockets.values_mut() {
            socket.times_missed = if present.contains(&socket.facts.inode) {
                0
            } else {
                socket.times_missed + 1
            };
        }
        if self.sockets.values().any(|socket| socket.times_missed > 0) {
            self.look_at_sockets_soon();
        }
        let inodes: HashSet<u64> = self
            .sockets
            .values()
            .map(|socket| socket.facts.inode)
            .collect();
        let ports: HashSet<u16> = self
            .sockets
            .values()
            .map(|socket| socket.facts.local.port())
            .collect();
        listed.retain(|listed| {
            ports.contains(&listed.local.port()) && !inodes.contains(&listed.inode)
        });
        let groups = tables::plain_groups(self.device.nic.link.index).unwrap_or_default();
        let has_changed = listed != self.foreign || groups != self.groups;
        (self.foreign, self.groups) = (listed, groups);
        has_changed
    }

    fn look_at_sockets(&mut self) -> bool {
        self.watch.next_socket_look = Instant::now() + POLL;
        let has_changed = !self.sockets.is_empty() && self.read_tables();
        let gone: Vec<usize> = self
            .sockets
            .iter()
            .filter(|(_, socket)| socket.times_missed >= 2)
            .map(|(&slot, _)| slot)
            .collect();
        if !gone.is_empty() {
            self.close(&gone);
        }
        has_changed
    }

    pub(super) fn look_at_sockets_now(&mut self) {
        let is_one_missing = |helper: &Self| {
            helper
                .sockets
                .values()
                .any(|socket| socket.times_missed > 0)
        };
        let mut has_changed = self.look_at_sockets();
        if is_one_missing(self) {
            has_changed |= self.look_at_sockets();
        }
        if has_changed {
            self.reconcile();
        }
    }

    fn read_routes(&mut self) -> bool {
        let began = Instant::now();
        self.watch.routing.take_news();
        let was_usable = self.is_link_usable;
        let nic = &mut self.device.nic;
        self.is_link_usable =
            nic.refresh().is_ok() && nic.link.mac == Some(nic.mac) && nic.link.master.is_none();
        // Without routes, the kernel gets everything.
        let routes = Routes::read(&self.netlink, &nic.link).unwrap_or_default();
        let has_changed = routes != self.routes;
        self.routes
            .have_neighbours_checked(&self.netlink, &self.shared.routing, nic.link.index);
        if has_changed {
            routes.publish(&self.shared.routing);
            routes.publish(self.lanes.own_routing());
            self.routes = routes;
        }
        self.watch.have_routes_changed = false;
        self.watch.routes_rest_until = Instant::now() + began.elapsed() * REST_PER_READING;
        has_changed || was_usable != self.is_link_usable
    }

    fn read_nftables(&mut self) {
        if self.watch.last_nftables_reading > SLOW_RULES {
            self.firewall.forget_nftables();
            self.reconcile();
        }
        let began = Instant::now();
        self.firewall.read_nftables();
        self.reconcile();
        self.watch.last_nftables_reading = began.elapsed();
    }

    fn renew_lease(&self) {
        let until_ns = coarse_now_ns() + nanos(LEASE);
        self.shared.header.lease_ns.set(until_ns);
        // If it fails, the kernel gets the packets.
        let _ = self.device.attached.program.set_lease(until_ns);
    }

    /// Says whether a socket has begun to read, has stalled, or has sat out its pause.
    fn tick(&mut self) -> bool {
        self.watch.next_tick = Instant::now() + TICK;
        self.renew_lease();
        let header = &self.shared.header;
        header.is_watching_sends.set(header.wants_watching.get());
        header.wants_watching.set(false);
        self.lanes.tidy(&self.addresses());
        let mut has_changed = false;
        for socket in self.sockets.values_mut() {
            let stalled_lanes = socket
                .lanes
                .values()
                .filter(|&&id| self.lanes.has_stalled(id))
                .count();
            if stalled_lanes > 0 {
                socket.pause();
                has_changed = true;
            } else if !socket.was_read && socket.slot.was_read.get() {
                socket.was_read = true;
                has_changed = true;
            }
            has_changed |= socket.reason == Some(Reason::Stalled) && !socket.is_paused();
        }
        if has_changed {
            self.read_tables();
        }
        has_changed
    }

    /// Does whatever is due. `news` says which of [`Watch::monitors`] have any.
    pub(super) fn look(&mut self, [routing, nftables, traffic_control]: [bool; 3]) {
        self.lanes.kick_overdue();
        if nftables && self.watch.nftables.as_ref().is_some_and(Monitor::take_news) {
            self.read_nftables();
        }
        let now = Instant::now();
        let is_poll_due = now >= self.watch.next_poll;
        if is_poll_due
            && self.watch.nftables.is_none()
            && Monitor::has_nftables()
            && let Ok(monitor) = Monitor::of_nftables()
        {
            self.watch.nftables = Some(monitor);
            self.read_nftables();
        }
        let mut has_changed = false;
        if (traffic_control && self.watch.traffic_control.take_news()) || is_poll_due {
            self.watch.next_poll = now + POLL;
            has_changed |= self.firewall.poll(&self.netlink, &self.device.nic.link);
        }
        // What ICMP teaches the kernel of a path comes without word.
        self.watch.have_routes_changed |= routing || is_poll_due;
        if self.watch.have_routes_changed && now >= self.watch.routes_rest_until {
            has_changed |= self.read_routes();
        }
        if now >= self.watch.next_socket_look {
            has_changed |= self.look_at_sockets();
        }
        if now >= self.watch.next_tick {
            has_changed |= self.tick();
        }
        if has_changed {
            self.reconcile();
        }
    }
}
