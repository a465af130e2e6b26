//! The kernel's and the NIC's stamps on one request and its reply, from `SO_TIMESTAMPING`.

use std::io;
use std::os::fd::BorrowedFd;

use shortwire_sys::message::{Queued, Stamp};
use shortwire_sys::sockopt;

const DEEPEST_STACK: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamps {
    /// When the request first came to a device's queue.
    pub scheduled_ns: Option<u64>,
    /// How often it came to one: once for each device of a stack such as a VLAN on a bond, and all
    /// that again each time that TCP sends it.
    pub times_scheduled: usize,
    /// The latest of those moments, the last first.
    pub rescheduled_ns: [u64; DEEPEST_STACK],
    pub sent: Stamp,
    pub received: Stamp,
}

impl Stamps {
    pub(crate) fn note(&mut self, queued: Queued) {
        match queued {
            Queued::Scheduled(Stamp {
                software_ns: Some(ns),
                ..
            }) => {
                self.scheduled_ns.get_or_insert(ns);
                self.times_scheduled += 1;
                self.rescheduled_ns.rotate_right(1);
                self.rescheduled_ns[0] = ns;
            }
            // The driver's stamp and the NIC's come one after the other.
            Queued::Sent(stamp) => {
                self.sent.software_ns = stamp.software_ns.or(self.sent.software_ns);
                self.sent.hardware_ns = stamp.hardware_ns.or(self.sent.hardware_ns);
            }
            _ => {}
        }
    }
}

/// Hardware stamps come only if someone has turned them on for the NIC: we never do.
pub(crate) fn switch(fd: BorrowedFd<'_>, on: bool) -> io::Result<()> {
    let reported = libc::SOF_TIMESTAMPING_TX_SCHED
        | libc::SOF_TIMESTAMPING_TX_SOFTWARE
        | libc::SOF_TIMESTAMPING_TX_HARDWARE
        | libc::SOF_TIMESTAMPING_RX_HARDWARE
        | libc::SOF_TIMESTAMPING_SOFTWARE
        | libc::SOF_TIMESTAMPING_RAW_HARDWARE
        | libc::SOF_TIMESTAMPING_OPT_TSONLY
        | libc::SOF_TIMESTAMPING_OPT_TX_SWHW;
    // The kernel takes a while to start stamping arrivals (net_enable_timestamp), so that part
    // stays on.
    let mut flags = libc::SOF_TIMESTAMPING_RX_SOFTWARE;
    if on {
        flags |= reported;
    }
    sockopt::TIMESTAMPING.set(fd, flags as i32)
}
