//! Setting up a server.

use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use shortwire_datapath as datapath;

use crate::settings::{OnExit, Pinning, Settings};
use crate::{Error, Handler, Server};

/// How datagrams move between the network and the workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Io {
    /// The fastest that needs no privilege and bypasses no firewall.
    Auto,
    /// One system call for each datagram.
    Socket,
    /// `recvmmsg` and `sendmmsg`, with UDP GSO and GRO.
    Mmsg,
    /// io_uring, with multishot receives. It needs Linux 6.1.
    IoUring,
    /// A packet socket with mapped rings. It needs `CAP_NET_RAW`, and bypasses the firewall.
    AfPacket,
    /// An AF_XDP socket on each queue, with at most one worker for each. It needs `CAP_NET_RAW`,
    /// `CAP_NET_ADMIN` and `CAP_BPF`, and bypasses the firewall.
    AfXdp,
}

impl Io {
    fn datapath(self) -> datapath::Io {
        match self {
            Self::Auto => datapath::Io::Auto,
            Self::Socket => datapath::Io::Socket,
            Self::Mmsg => datapath::Io::Mmsg,
            Self::IoUring => datapath::Io::IoUring,
            Self::AfPacket => datapath::Io::AfPacket,
            Self::AfXdp => datapath::Io::AfXdp,
        }
    }
}

/// Reads the names of `shortwire --io`, such as `af-xdp`.
impl FromStr for Io {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let all = [
            Self::Auto,
            Self::Socket,
            Self::Mmsg,
            Self::IoUring,
            Self::AfPacket,
            Self::AfXdp,
        ];
        let name = |io: Self| io.datapath().name();
        let wanted = text.trim().replace('_', "-");
        for io in all {
            if name(io).eq_ignore_ascii_case(&wanted) {
                return Ok(io);
            }
        }
        let names = all.map(name).join(", ");
        let problem = format!("{text:?} is no datapath: choose one of {names}.");
        Err(Error(shortwire_base::Error::invalid(problem)))
    }
}

/// Where the XDP program of [`Io::AfXdp`] runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum XdpMode {
    /// Native where the driver has it, except on veth, and otherwise generic.
    Auto,
    /// In the driver.
    Native,
    /// In the kernel's own receive path, with any driver.
    Generic,
}

/// How requests are divided among the workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Steer {
    /// All workers read one socket.
    Shared,
    /// A socket each, chosen by a hash of the addresses and ports.
    Hash,
    /// A socket each, chosen by the CPU on which the packet arrived.
    Cpu,
}

/// When a worker takes a run of datagrams from one peer as one buffer (UDP GRO).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gro {
    /// Once requests queue up. Until then it would only make each read dearer.
    WhenBusy,
    /// From the start.
    Always,
    /// Never.
    Off,
}

/// A server's settings, from [`Server::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder(pub(crate) Settings);

impl Builder {
    pub(crate) fn new(address: SocketAddr) -> Self {
        Self(Settings::new(address))
    }

    /// The number of workers. The default is one for each CPU.
    pub fn workers(mut self, workers: usize) -> Self {
        self.0.workers = Some(workers);
        self
    }

    /// The CPUs to pin the workers to, in order. The default is every CPU that the process may use.
    /// An empty list leaves the workers unpinned.
    pub fn cpus(mut self, cpus: impl IntoIterator<Item = usize>) -> Self {
        let cpus: Vec<usize> = cpus.into_iter().collect();
        self.0.pinning = if cpus.is_empty() {
            Pinning::None
        } else {
            Pinning::To(cpus)
        };
        self
    }

    /// The datapath. The default is [`Io::Auto`]. Any other choice either runs or is an error.
    pub fn io(mut self, io: Io) -> Self {
        self.0.options.io = io.datapath();
        self
    }

    /// The default is [`XdpMode::Auto`].
    pub fn xdp_mode(mut self, mode: XdpMode) -> Self {
        self.0.options.xdp_mode = match mode {
            XdpMode::Auto => datapath::XdpMode::Auto,
            XdpMode::Native => datapath::XdpMode::Native,
            XdpMode::Generic => datapath::XdpMode::Generic,
        };
        self
    }

    /// The default is [`Steer::Hash`].
    pub fn steer(mut self, steer: Steer) -> Self {
        self.0.steer = match steer {
            Steer::Shared => datapath::Steer::Shared,
            Steer::Hash => datapath::Steer::Hash,
            Steer::Cpu => datapath::Steer::Cpu,
        };
        self
    }

    /// Takes requests from this network interface only. [`Io::AfPacket`] and [`Io::AfXdp`] need it
    /// unless the address belongs to one interface.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.0.options.interface = Some(name.into());
        self
    }

    /// Polls without ever sleeping. It lowers latency, and keeps each worker's CPU fully busy.
    pub fn spin(mut self, spin: bool) -> Self {
        self.0.spin = spin;
        self
    }

    /// Has the kernel poll the device for this long before a worker sleeps.
    pub fn busy_poll(mut self, duration: Duration) -> Self {
        self.0.options.busy_poll = Some(duration);
        self
    }

    /// The most requests that a worker handles before it sends their replies. The default of 64
    /// suits a handler that takes a microsecond or less; a slow one should use fewer.
    pub fn batch(mut self, requests: usize) -> Self {
        self.0.options.batch = requests;
        self
    }

    /// Allows replies of up to this many bytes even to shorter requests.
    ///
    /// By default a reply longer than its request is dropped as `reply_too_large`, because a server
    /// that sends more than it receives can be used to flood a forged sender.
    pub fn max_reply(mut self, bytes: usize) -> Self {
        self.0.max_reply = bytes;
        self
    }

    /// Whether a run of replies to one peer is sent as one buffer (UDP GSO). The default is to do
    /// so where the kernel can.
    pub fn gso(mut self, is_on: bool) -> Self {
        self.0.options.gso = is_on;
        self
    }

    /// The default is [`Gro::WhenBusy`].
    pub fn gro(mut self, gro: Gro) -> Self {
        self.0.options.gro = gro != Gro::Off;
        self.0.options.defers_gro = gro != Gro::Always;
        self
    }

    /// Whether [`Io::AfXdp`] lets the device use its frames directly. The default is to do so where
    /// the driver can.
    pub fn zero_copy(mut self, is_on: bool) -> Self {
        self.0.options.zero_copy = is_on;
        self
    }

    /// Whether [`Io::AfPacket`] hands frames straight to the driver, which is the default.
    pub fn qdisc_bypass(mut self, is_on: bool) -> Self {
        self.0.options.qdisc_bypass = is_on;
        self
    }

    /// Whether IPv4 replies are sent with don't-fragment, which skips a counter that all CPUs
    /// share. That is the default.
    pub fn ip_id_shortcut(mut self, is_on: bool) -> Self {
        self.0.options.ip_id_shortcut = is_on;
        self
    }

    /// Lets a sole worker that spins connect a second socket to a client that sends alone, which
    /// saves a route look-up for each reply. It is off by default.
    pub fn peer_socket(mut self, is_on: bool) -> Self {
        self.0.options.peer_socket = is_on;
        self
    }

    /// The replies' `SO_PRIORITY`, which picks the band or class of this host's qdisc.
    pub fn priority(mut self, priority: u32) -> Self {
        self.0.options.priority = Some(priority);
        self
    }

    /// Gives each reply the DSCP of its request. It is off by default.
    pub fn keep_dscp(mut self, is_on: bool) -> Self {
        self.0.options.tos = is_on;
        self
    }

    /// Marks each reply, and drops what arrives with that mark. One forged datagram then can't keep
    /// two such servers answering each other. It is off by default.
    pub fn break_echo_loops(mut self, is_on: bool) -> Self {
        self.0.options.breaks_echo_loops = is_on;
        self
    }

    /// Calls `notify` as each worker ends, whether it was stopped or has failed.
    pub fn on_exit(mut self, notify: impl Fn() + Send + Sync + 'static) -> Self {
        self.0.on_exit = Some(OnExit(Arc::new(notify)));
        self
    }

    /// One entry for each worker that [`Self::start`] would start: the CPU that it is pinned to.
    pub fn planned_cpus(&self) -> Result<Vec<Option<usize>>, Error> {
        self.0.cpus().map_err(Error)
    }

    /// Starts the workers, each with the handler that `make_handler` returns for its number.
    /// When this returns, the server is answering.
    pub fn start<H: Handler>(self, make_handler: impl FnMut(usize) -> H) -> Result<Server, Error> {
        Server::start(&self.0, make_handler).map_err(Error)
    }
}
