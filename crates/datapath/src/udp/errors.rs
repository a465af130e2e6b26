//! What each errno of a UDP socket means. It is decided here and nowhere else.

use std::io;
use std::os::fd::BorrowedFd;

use shortwire_sys::message::{Queued, take_queued_error};

use crate::Report;

/// Whether an ICMP message can leave this error on a socket, to fail its next and unrelated call.
/// The lists are `icmp_err_convert` in net/ipv4/icmp.c and `icmpv6_err_convert` in net/ipv6/icmp.c.
pub fn may_be_icmp(error: &io::Error) -> bool {
    use libc::{
        EACCES, ECONNREFUSED, EHOSTDOWN, EHOSTUNREACH, EMSGSIZE, ENETUNREACH, ENONET, ENOPROTOOPT,
        EOPNOTSUPP, EPROTO,
    };
    matches!(
        error.raw_os_error(),
        Some(
            ECONNREFUSED
                | EHOSTUNREACH
                | ENETUNREACH
                | EHOSTDOWN
                | ENONET
                | ENOPROTOOPT
                | EOPNOTSUPP
                | EMSGSIZE
                | EACCES
                | EPROTO
        )
    )
}

/// Whether this may be the kernel or the device refusing GSO, rather than the datagrams.
pub fn may_be_gso(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE)
    )
}

/// The reason under which a failed send is counted.
pub fn send_failure(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::ENOBUFS) => "queue_drop",
        Some(libc::EAGAIN) => "send_buffer_full",
        Some(libc::EPERM) => "firewall",
        Some(libc::EMSGSIZE) => "too_large",
        Some(
            libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENETDOWN | libc::ENODEV | libc::ENXIO,
        ) => "no_route",
        _ => "send_failed",
    }
}

/// Empties the error queue, keeps its stamps, counts its ICMP errors, and says whether it had any.
#[cold]
pub fn drain_queue(fd: BorrowedFd<'_>, report: &mut Report) -> bool {
    let before = report.icmp.total();
    // Bounded, since a flood could refill the queue as fast as we read it.
    for queued in std::iter::from_fn(|| take_queued_error(fd)).take(4096) {
        let Queued::Icmp(errno) = queued else {
            report.stamps.note(queued);
            continue;
        };
        let kind = match errno {
            libc::ECONNREFUSED => "port_unreachable",
            libc::EHOSTUNREACH | libc::EHOSTDOWN => "host_unreachable",
            libc::ENETUNREACH => "network_unreachable",
            libc::EACCES => "prohibited",
            libc::EMSGSIZE => "packet_too_big",
            _ => "other",
        };
        report.icmp.add(kind, 1);
    }
    report.icmp.total() > before
}
