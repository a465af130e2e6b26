//! Whether system calls are audited (include/uapi/linux/audit.h).

use std::io;
use std::os::fd::AsFd;

use netlink_packet_core::{NLMSG_DONE, NLMSG_ERROR};
use netlink_sys::protocols::NETLINK_AUDIT;

use super::query::u32_at;
use super::{Netlink, raw_request};
use crate::poll;

const GET_STATUS: u16 = 1000;
const LIST_RULES: u16 = 1013;
const NLMSGHDR: usize = 16;
const TASK_FILTER: u32 = 1;
const NEVER: u32 = 0;

#[derive(Clone, Copy, Debug)]
pub struct Audit {
    pub is_enabled: bool,
    pub rules: usize,
    /// Whether `-a task,never` exempts every new process.
    pub skips_tasks: bool,
}

/// Audit's answers come from a kernel thread, one in each datagram, and a single one has no end
/// marker.
fn ask(netlink: &Netlink, kind: u16, is_list: bool) -> io::Result<Vec<Vec<u8>>> {
    netlink.0.send(&raw_request(kind, 0, &[], &[]), 0)?;
    let mut bodies = Vec::new();
    while is_list || bodies.is_empty() {
        if poll::wait_readable([Some(netlink.0.as_fd())], Some(2_000_000_000))? == [false] {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let mut datagram = Vec::with_capacity(16_384);
        netlink.0.recv(&mut datagram, 0)?;
        let body = datagram.get(NLMSGHDR..).ok_or(io::ErrorKind::InvalidData)?;
        match u16::from_ne_bytes([datagram[4], datagram[5]]) {
            NLMSG_DONE => break,
            NLMSG_ERROR => {
                return Err(io::Error::from_raw_os_error(
                    -(u32_at(body, 0).unwrap_or(0) as i32),
                ));
            }
            _ => bodies.push(body.to_vec()),
        }
    }
    Ok(bodies)
}

pub fn audit() -> io::Result<Audit> {
    let netlink = match Netlink::open_for(NETLINK_AUDIT) {
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => {
            return Ok(Audit {
                is_enabled: false,
                rules: 0,
                skips_tasks: false,
            });
        }
        opened => opened?,
    };
    let status = ask(&netlink, GET_STATUS, false)?;
    let is_enabled = u32_at(&status[0], 4).is_some_and(|enabled| enabled != 0);
    let rules = ask(&netlink, LIST_RULES, true)?;
    // A rule starts with its filter, its action and its number of conditions.
    let skips_tasks = rules.iter().any(|rule| {
        u32_at(rule, 0) == Some(TASK_FILTER)
            && u32_at(rule, 4) == Some(NEVER)
            && u32_at(rule, 8) == Some(0)
    });
    Ok(Audit {
        is_enabled,
        rules: rules.len(),
        skips_tasks,
    })
}
