//! The probes' constants: `settings` of bpf/trace.h.

use std::io;
use std::net::{IpAddr, Ipv6Addr};

use crate::bpf::btf::Btf;

/// In the order of `struct offsets` in bpf/offsets.h.
const FIELDS: [&str; 40] = [
    "sk_buff.head",
    "sk_buff.data",
    "sk_buff.tail",
    "sk_buff.end",
    "sk_buff.len",
    "sk_buff.data_len",
    "sk_buff.network_header",
    "sk_buff.protocol",
    "sk_buff.dev",
    "sk_buff.sk",
    "sk_buff.skb_iif",
    "sk_buff._skb_refdst",
    "dst_entry.dev",
    "skb_shared_info.gso_segs",
    "net_device.ifindex",
    "net_device.lower_level",
    "net_device.nd_net.net",
    "net.ns.inum",
    "sock.__sk_common.skc_num",
    "sock.__sk_common.skc_dport",
    "sock.__sk_common.skc_daddr",
    "sock.__sk_common.skc_family",
    "sock.__sk_common.skc_state",
    "sock.__sk_common.skc_net.net",
    "sock.sk_protocol",
    "sock.sk_receive_queue",
    "sock.sk_socket",
    "udp_sock.reader_queue",
    "socket.file",
    "file.f_inode",
    "inode.i_ino",
    "task_struct.pid",
    "task_struct.tgid",
    "task_struct.comm",
    "task_struct.nvcsw",
    "task_struct.__state",
    "task_struct.jobctl",
    "tcp_sock.copied_seq",
    "tcp_sock.data_segs_in",
    "tcp_sock.data_segs_out",
];

/// Those that depend on the kernel's version and configuration.
const OPTIONAL_FIELDS: [&str; 4] = [
    "sock.__sk_common.skc_v6_daddr",
    "task_struct.throttled",
    "task_struct.se.cfs_rq",
    "cfs_rq.throttle_count",
];

/// On x86 other CPUs see stores in the order in which they were made.
pub(super) const KEEPS_STORE_ORDER: bool = cfg!(target_arch = "x86_64");

const SENDING_CALLS: [libc::c_long; 8] = [
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_sendfile,
    libc::SYS_splice,
    libc::SYS_io_uring_enter,
];

/// Which traffic the probes report.
#[derive(Clone, Copy, Debug)]
pub struct Filter {
    pub is_tcp: bool,
    pub port: u16,
    /// With our own client, the server's address. Without, every client of the port is watched.
    pub target: Option<IpAddr>,
    pub watches_server: bool,
    /// The inodes of the network namespaces to look in.
    pub namespaces: [u32; 2],
    /// Goes into every hash of an address or a payload.
    pub salt: u32,
}

/// Where this kernel keeps each of `fields`.
pub(super) fn offsets(fields: &[&str], btf: &Btf) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for field in fields {
        // Before Linux 5.14, a task's `__state` had no underscores.
        let offset = btf
            .offset(field)
            .or_else(|| btf.offset(&field.replace("__state", "state")));
        let offset =
            offset.ok_or_else(|| io::Error::other(format!("this kernel has no field {field}")))?;
        bytes.extend(offset.to_ne_bytes());
    }
    Ok(bytes)
}

/// `struct offsets` of bpf/offsets.h.
pub(super) fn shared_offsets(btf: &Btf) -> io::Result<Vec<u8>> {
    let mut bytes = offsets(&FIELDS, btf)?;
    for field in OPTIONAL_FIELDS {
        bytes.extend(btf.offset(field).unwrap_or(0).to_ne_bytes());
    }
    Ok(bytes)
}

/// `enum id_place` of bpf/packet.h.
pub(super) fn id_place(port: u16) -> u8 {
    match port {
        // RADIUS.
        1645 | 1646 | 1812 | 1813 | 3799 => 1,
        // NTP.
        123 => 2,
        _ => 0,
    }
}

pub(super) fn protocol(is_tcp: bool) -> u8 {
    if is_tcp {
        libc::IPPROTO_TCP as u8
    } else {
        libc::IPPROTO_UDP as u8
    }
}

pub(super) fn encode(filter: &Filter, btf: &Btf) -> io::Result<Vec<u8>> {
    let mut bytes = shared_offsets(btf)?;
    let target = filter.target.unwrap_or(Ipv6Addr::UNSPECIFIED.into());
    bytes.extend(crate::as_v6(target));
    for namespace in filter.namespaces {
        bytes.extend(namespace.to_ne_bytes());
    }
    bytes.extend(filter.salt.to_ne_bytes());
    bytes.extend(filter.port.to_ne_bytes());
    bytes.extend([
        protocol(filter.is_tcp),
        id_place(filter.port),
        filter.target.is_some().into(),
        filter.watches_server.into(),
    ]);
    bytes.extend([KEEPS_STORE_ORDER.into(), 0]);
    bytes.extend((0..512).map(|call| u8::from(SENDING_CALLS.contains(&call))));
    Ok(bytes)
}
