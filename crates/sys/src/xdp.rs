//! The XDP programs of our datapaths. Their sources and objects are in `bpf/`.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use aya_obj::generated::{XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE};

use crate::as_v6;
use crate::bpf::syscall::{self, Kind, Map};
use crate::bpf::{Aligned, Object};

static REDIRECT: &Aligned<[u8]> = &Aligned(*include_bytes!("../bpf/redirect.o"));
static REFLECT: &Aligned<[u8]> = &Aligned(*include_bytes!("../bpf/reflect.o"));

/// `enum counter` of bpf/reflect.c. Those after the first three are reasons for drops.
pub const COUNTERS: [&str; 15] = [
    "requests",
    "request_bytes",
    "replies",
    "bad_frame",
    "bad_checksum",
    "bad_source",
    "malformed",
    "truncated",
    "oversize",
    "is_reply",
    "no_reply_wanted",
    "own_source_port",
    "well_known_source_port",
    "too_large",
    "from_echo_server",
];

/// Which packets are ours. All others go on to the kernel.
#[derive(Clone, Debug)]
pub struct Selection {
    pub mac: [u8; 6],
    pub addresses: Vec<IpAddr>,
    pub ports: RangeInclusive<u16>,
}

/// `enum protocol` of bpf/reflect.c.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Native,
    Echo,
    Sockperf,
}

/// How the reflector answers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Answers {
    pub protocol: Protocol,
    /// The longest reply to a shorter request.
    pub max_reply: u32,
    /// The longest IP packet that can be sent.
    pub mtu: u32,
    /// Whether to accept a checksum that its sender left for a device to finish.
    pub finishes_checksums: bool,
}

/// `struct settings` of bpf/ours.h.
fn settings(selection: &Selection, answers: Answers) -> Vec<u8> {
    let first = |is_v4: bool| {
        selection
            .addresses
            .iter()
            .find(|ip| ip.is_ipv4() == is_v4)
            .map_or([0xff; 16], |&ip| as_v6(ip))
    };
    [
        &first(false)[..],
        &first(true)[12..],
        &answers.max_reply.to_ne_bytes(),
        &answers.mtu.to_ne_bytes(),
        &selection.ports.start().to_ne_bytes(),
        &selection.ports.end().to_ne_bytes(),
        &selection.mac,
        &[answers.protocol as u8, answers.finishes_checksums.into()],
    ]
    .concat()
}

pub struct Program {
    pub(crate) fd: OwnedFd,
    pub(crate) maps: HashMap<String, Map>,
}

/// Keeps a program attached. The kernel detaches it when this is closed, also if the process is
/// killed.
#[derive(Debug)]
pub struct Attachment(#[expect(dead_code, reason = "it is only held open")] OwnedFd);

impl Program {
    /// Hands our packets to the AF_XDP socket of the queue that they arrive on.
    pub fn redirect(selection: &Selection, max_queues: u32) -> io::Result<Self> {
        Self::load(
            REDIRECT,
            "redirect",
            selection,
            Answers::default(),
            max_queues,
        )
    }

    /// Answers our packets where they arrive.
    pub fn reflect(selection: &Selection, answers: Answers) -> io::Result<Self> {
        Self::load(REFLECT, "reflect", selection, answers, 0)
    }

    fn load(
        elf: &Aligned<[u8]>,
        name: &str,
        selection: &Selection,
        answers: Answers,
        max_queues: u32,
    ) -> io::Result<Self> {
        let sizes = [
            ("addresses", selection.addresses.len().max(1) as u32),
            ("sockets", max_queues),
        ];
        let object = Object::open(elf, &settings(selection, answers), &sizes)?;
        for &ip in &selection.addresses {
            object.maps["addresses"].set(&as_v6(ip), &[0])?;
        }
        Ok(Self {
            fd: object.load(name, Kind::Xdp)?,
            maps: object.maps,
        })
    }

    /// Attaches it in the driver if `native`, and otherwise in the kernel's generic code.
    pub fn attach(&self, link_index: u32, native: bool) -> io::Result<Attachment> {
        let flags = if native {
            XDP_FLAGS_DRV_MODE
        } else {
            XDP_FLAGS_SKB_MODE
        };
        syscall::link_xdp(&self.fd, link_index, flags).map(Attachment)
    }

    /// For [`Self::redirect`]: names the socket of a queue.
    pub fn set_socket(&self, queue: u32, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.maps["sockets"].set(&queue.to_ne_bytes(), &socket.as_raw_fd().to_ne_bytes())
    }

    /// For [`Self::reflect`]: the [`COUNTERS`], by CPU number.
    pub fn counters(&self) -> io::Result<Vec<[u64; COUNTERS.len()]>> {
        self.maps["counters"].first_for_each_cpu()
    }
}
