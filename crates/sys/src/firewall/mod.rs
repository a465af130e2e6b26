//! All that may filter a packet on its way through the kernel: nftables and the older iptables in
//! one form, and the filters of which we only learn that they are there.

pub(crate) mod extensions;
mod legacy;

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;

use aya_obj::generated::bpf_attach_type::{self, *};

use crate::bpf::syscall::count_attached;
pub use crate::netlink::nftables_chains;
use crate::netlink::{self, Netlink};
pub use legacy::legacy_chains;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Receiving,
    Sending,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chain {
    /// A jump stays within it.
    pub table: String,
    pub name: String,
    /// Whether it sees IPv4, and IPv6.
    pub versions: [bool; 2],
    /// `None` for a chain that is only jumped to, or that sees only forwarded packets.
    pub hook: Option<Hook>,
    /// If there are any, it sees only their packets.
    pub devices: Vec<String>,
    /// What to call its policy, if that drops.
    pub dropping_policy: Option<String>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// By which a user can find it.
    pub name: String,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Test(Test),
    /// A test that we don't follow.
    Unknown,
    Accept,
    Return,
    Jump(String),
    Goto(String),
    /// It changes an address or a port.
    Translate,
    /// Anything else that is done with a packet: a drop, a mark, a line in the log.
    Act,
}

/// It holds if the field's first bytes, under the mask, are from `low` to `high`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Test {
    pub field: Field,
    pub mask: Option<Vec<u8>>,
    pub low: Vec<u8>,
    pub high: Vec<u8>,
    pub is_inverted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// `NFPROTO_IPV4` or `NFPROTO_IPV6`.
    Family,
    EthernetType,
    Protocol,
    InName,
    OutName,
    InIndex,
    OutIndex,
    /// From this offset in the IP header on.
    Network(usize),
    Transport(usize),
}

/// A kernel that doesn't know a type of program has none of it.
fn has_program(target: u32, types: &[bpf_attach_type], flags: u32) -> io::Result<bool> {
    for &attach_type in types {
        match count_attached(target, attach_type, flags) {
            Ok(0) => {}
            Ok(_) => return Ok(true),
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(false)
}

/// Our own cgroup, if the hierarchy that can have BPF programs is mounted.
fn own_cgroup() -> Option<File> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path = groups.lines().find_map(|line| line.strip_prefix("0::"))?;
    let mounts = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];
    let mount = mounts
        .into_iter()
        .find(|mount| fs::exists(format!("{mount}/cgroup.controllers")).unwrap_or(false))?;
    File::open(format!("{mount}{path}")).ok()
}

fn has_cgroup_program() -> io::Result<bool> {
    const WITH_INHERITED: u32 = 1;
    let types = [
        BPF_CGROUP_INET_INGRESS,
        BPF_CGROUP_INET_EGRESS,
        BPF_CGROUP_UDP4_SENDMSG,
        BPF_CGROUP_UDP6_SENDMSG,
        BPF_CGROUP_UDP4_RECVMSG,
        BPF_CGROUP_UDP6_RECVMSG,
    ];
    own_cgroup().map_or(Ok(false), |group| {
        has_program(group.as_raw_fd() as u32, &types, WITH_INHERITED)
    })
}

/// Names a filter that could apply to any UDP packet of this process on that link.
pub fn opaque_filter(netlink: &Netlink, link_index: u32) -> io::Result<Option<&'static str>> {
    let namespace = File::open("/proc/thread-self/ns/net")?;
    let virtual_services = fs::read_to_string("/proc/thread-self/net/ip_vs").unwrap_or_default();
    let filters = [
        (
            "a tc filter on the interface",
            netlink.has_tc_filter(link_index)?,
        ),
        (
            "a tcx program on the interface",
            has_program(link_index, &[BPF_TCX_INGRESS, BPF_TCX_EGRESS], 0)?,
        ),
        (
            "a BPF program of the cgroup, such as systemd's for IPAddressDeny=",
            has_cgroup_program()?,
        ),
        (
            "a BPF program that looks up sockets",
            has_program(namespace.as_raw_fd() as u32, &[BPF_SK_LOOKUP], 0)?,
        ),
        ("an IPsec policy", netlink::has_ipsec_policy()?),
        (
            "an IPVS service",
            virtual_services
                .lines()
                .any(|line| line.starts_with("UDP") || line.starts_with("FWM")),
        ),
    ];
    Ok(filters
        .into_iter()
        .find(|(_, is_there)| *is_there)
        .map(|(name, _)| name))
}
