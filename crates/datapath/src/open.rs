//! Choosing and opening a datapath.

use std::env;
use std::net::SocketAddr;

use shortwire_base::parameter::{IO, PRIORITY, TCP};
use shortwire_base::{Context, Error, Result};
use shortwire_sys::{limits, stop::Stop};

use crate::bypass::{self, FrameClient, FrameServer, PacketWire, XdpWire};
use crate::seam::{Datapath, Message, Requester, Responder, Room, Wait};
use crate::stream::{DialClient, StreamClient, StreamServer};
use crate::udp::{Listener, Sharing, UdpClient, UdpServer, Uring};
use crate::{Flows, Io, Listen, MAX_BATCH, Options, Report, Reuse, Stamps, Steer, sockets};

/// Finishes opening a worker's datapath. Call it on that worker's thread, so that the buffers are
/// local to it.
pub type Opener = Box<dyn FnOnce() -> Result<AnyResponder> + Send>;

/// Checks `options`, and replaces `Io::Auto` with a real datapath.
pub fn resolve(options: &Options) -> Result<Options> {
    if !(1..=MAX_BATCH).contains(&options.batch) {
        return Err(Error::invalid(format!(
            "a batch holds 1 to {MAX_BATCH} messages, not {}.",
            options.batch
        )));
    }
    if let Some(duration) = options.busy_poll
        && !(1..=1_000_000).contains(&duration.as_micros())
    {
        return Err(Error::invalid(
            "the busy-poll time must be between 1us and 1s.",
        ));
    }
    let io = match (options.io, options.framing) {
        (Io::Auto | Io::Socket, Some(_)) => Io::Socket,
        (io, Some(_)) => {
            return Err(Error::invalid(format!(
                "the {} datapath carries only UDP. TCP uses `socket`.",
                io.name()
            )));
        }
        (Io::Auto, None) if options.batch == 1 => Io::Socket,
        (Io::Auto, None) => Io::Mmsg,
        (io, None) => io,
    };
    if options.timestamps && io == Io::AfXdp {
        return Err(Error::invalid(
            "af-xdp takes packets before the kernel stamps them, so it has no timestamps.",
        ));
    }
    if options.priority.is_some() && io.is_bypass() {
        return Err(Error::invalid(format!(
            "{PRIORITY} needs kernel sockets, and {} goes past them.",
            io.name()
        )));
    }
    if options.busy_poll.is_some() && io == Io::AfPacket {
        return Err(Error::invalid(
            "the kernel can't busy-poll for af-packet. Spin instead, or use af-xdp.",
        ));
    }
    Ok(Options {
        io,
        ..options.clone()
    })
}

/// As [`resolve`], for a datapath that workers drive.
pub fn resolve_for_workers(options: &Options) -> Result<Options> {
    match options.io {
        Io::Xdp => Err(Error::invalid(
            "xdp answers inside the kernel, so only `serve` can use it. Use af-xdp.",
        )),
        _ => resolve(options),
    }
}

/// The most workers that a server can keep busy, where the datapath sets a limit.
pub fn max_workers(address: SocketAddr, options: &Options) -> Result<Option<usize>> {
    if options.io != Io::AfXdp {
        return Ok(None);
    }
    bypass::receive_queues(address, options).map(Some)
}

/// Takes the port, and returns its address with an opener for each worker.
pub fn listen(
    listen: &Listen,
    options: &Options,
    stop: &Stop,
) -> Result<(SocketAddr, Vec<Opener>)> {
    let mut options = resolve_for_workers(options)?;
    // A further socket would change which worker of a group gets each flow.
    options.peer_socket &= listen.cpus.len() == 1 && !listen.address.ip().is_multicast();
    if listen.address.ip().is_multicast() && (options.io.is_bypass() || options.framing.is_some()) {
        return Err(Error::invalid(format!(
            "a multicast group needs UDP on kernel sockets. Drop {TCP} and {IO}."
        )));
    }
    if listen.steer == Steer::Cpu {
        let mut cpus = listen.pinned_cpus();
        cpus.sort_unstable();
        cpus.dedup();
        if cpus.len() < listen.cpus.len() {
            return Err(Error::invalid(
                "steering by CPU needs each worker pinned to a CPU of its own.",
            ));
        }
    }
    if options.io.is_bypass() {
        return bypass::listen(listen, &options, stop);
    }
    let (address, sockets) = sockets::listen(listen, &options)?;
    let shared =
        (listen.steer == Steer::Shared || address.ip().is_multicast()) && sockets.len() > 1;

    let mut openers = Vec::<Opener>::new();
    for (worker, socket) in sockets.into_iter().enumerate() {
        let (options, stop) = (options.clone(), stop.clone());
        if let Some(framing) = options.framing {
            openers.push(Box::new(move || {
                StreamServer::new(socket, framing, &options, &stop).map(AnyResponder::Tcp)
            }));
            continue;
        }

        let sharing = match (shared, worker) {
            (false, _) => Sharing::None,
            (true, 0) => Sharing::First,
            (true, _) => Sharing::Other,
        };
        let listener =
            Listener::new(socket, address, sharing, &options).doing("set a socket's options")?;
        openers.push(Box::new(move || match options.io {
            Io::IoUring => Uring::serve(listener, &options, &stop).map(AnyResponder::Uring),
            _ => UdpServer::new(listener, &options, &stop).map(AnyResponder::Udp),
        }));
    }
    Ok((address, openers))
}

/// Finishes opening a client worker's flows, on that worker's thread.
pub type ClientOpener = Box<dyn FnOnce() -> Result<AnyRequester> + Send>;

/// The flows of all of a client's workers.
pub struct Load<'a> {
    pub workers: &'a [Flows],
    /// Each worker's flows are that many sets of ports, which it uses in turn.
    pub ports_per_flow: usize,
    /// Makes the probe with this number: a request that leaves no trace in the server.
    pub probe: &'a dyn Fn(u64) -> Vec<u8>,
}

pub struct Clients {
    pub openers: Vec<ClientOpener>,
    /// How many were sent.
    pub probes: u64,
}

/// Takes what a client's workers share, and returns an opener for each.
pub fn connect(load: &Load<'_>, options: &Options, stop: &Stop) -> Result<Clients> {
    let options = resolve_for_workers(options)?;
    if options.io.is_bypass() {
        return bypass::connect(load, &options, stop);
    }
    let opener = |flows: &Flows| -> ClientOpener {
        let (flows, options, stop) = (flows.clone(), options.clone(), stop.clone());
        Box::new(move || connect_sockets(&flows, &options, &stop))
    };
    Ok(Clients {
        openers: load.workers.iter().map(opener).collect(),
        probes: 0,
    })
}

/// A preloaded network stack can't see what goes through a ring, and a seccomp filter may kill a
/// process for asking.
fn try_ring(flows: &Flows, options: &Options, stop: &Stop) -> Option<Uring> {
    let is_safe = || env::var_os("LD_PRELOAD").is_none() && !limits::has_seccomp_filter();
    if !options.prefers_ring || flows.target.ip().is_multicast() || !is_safe() {
        return None;
    }
    let options = Options {
        io: Io::IoUring,
        ..options.clone()
    };
    Uring::connect(flows, &options, stop).ok()
}

fn connect_sockets(flows: &Flows, options: &Options, stop: &Stop) -> Result<AnyRequester> {
    match options.framing {
        Some(framing) if flows.reuse == Reuse::Never => {
            DialClient::open(flows, framing, options, stop).map(AnyRequester::Dial)
        }
        Some(framing) => {
            StreamClient::connect(flows, framing, options, stop).map(AnyRequester::Tcp)
        }
        None if options.io == Io::IoUring => {
            Uring::connect(flows, options, stop).map(AnyRequester::Uring)
        }
        None => match try_ring(flows, options, stop) {
            Some(ring) => Ok(AnyRequester::Uring(ring)),
            None => UdpClient::connect(flows, options, stop).map(AnyRequester::Udp),
        },
    }
}

/// Defines an enum of datapaths, and `$each!`, which runs an expression on whichever one it holds.
/// Unlike a trait object, this lets a worker's closures be inlined into each datapath's loop.
macro_rules! any_datapath {
    ($name:ident, $each:ident, $($variant:ident($inner:ty)),+) => {
        #[allow(clippy::large_enum_variant, reason = "there is one for each worker")]
        pub enum $name {
            $($variant($inner)),+
        }

        macro_rules! $each {
            ($any:expr, $datapath:ident => $call:expr) => {
                match $any {
                    $($name::$variant($datapath) => $call),+
                }
            };
        }

        impl Datapath for $name {
            #[inline]
            fn receive(&mut self, wait: Wait) -> Result<bool> {
                $each!(self, datapath => datapath.receive(wait))
            }

            #[inline]
            fn flush(&mut self) {
                $each!(self, datapath => datapath.flush())
            }

            fn report(&mut self) -> Report {
                $each!(self, datapath => datapath.report())
            }
        }
    };
}

any_datapath!(
    AnyResponder,
    each_responder,
    Udp(UdpServer),
    Tcp(StreamServer),
    Uring(Uring),
    AfPacket(FrameServer<PacketWire>),
    AfXdp(FrameServer<XdpWire>)
);
any_datapath!(
    AnyRequester,
    each_requester,
    Udp(UdpClient),
    Tcp(StreamClient),
    Dial(DialClient),
    Uring(Uring),
    AfPacket(FrameClient<PacketWire>),
    AfXdp(FrameClient<XdpWire>)
);

impl Responder for AnyResponder {
    #[inline]
    fn answer(&mut self, respond: impl FnMut(&Message<'_>, &mut [u8]) -> Option<usize>) {
        each_responder!(self, datapath => datapath.answer(respond));
    }
}

impl Requester for AnyRequester {
    #[inline]
    fn read(&mut self, visit: impl FnMut(&Message<'_>)) {
        each_requester!(self, datapath => datapath.read(visit));
    }

    fn batch(&self) -> usize {
        each_requester!(self, datapath => datapath.batch())
    }

    fn batches_across_flows(&self) -> bool {
        each_requester!(self, datapath => datapath.batches_across_flows())
    }

    #[inline]
    fn room(&self, flow: usize) -> Room {
        each_requester!(self, datapath => datapath.room(flow))
    }

    #[inline]
    fn queue(&mut self, flow: usize, token: u64, len: usize, fill: impl FnOnce(&mut [u8])) {
        each_requester!(self, datapath => datapath.queue(flow, token, len, fill));
    }

    #[inline]
    fn take_failures(&mut self, failed: impl FnMut(u64, &'static str)) {
        each_requester!(self, datapath => datapath.take_failures(failed));
    }

    #[inline]
    fn take_closed(&mut self) -> Option<usize> {
        each_requester!(self, datapath => datapath.take_closed())
    }

    #[inline]
    fn emptiest_flow(&mut self) -> Option<(usize, usize)> {
        each_requester!(self, datapath => datapath.emptiest_flow())
    }

    fn take_handshake(&mut self) -> Option<(u64, bool)> {
        each_requester!(self, datapath => datapath.take_handshake())
    }

    fn set_demand(&mut self, has_more_requests: bool) {
        each_requester!(self, datapath => datapath.set_demand(has_more_requests));
    }

    fn source_port(&self, flow: usize) -> Option<u16> {
        each_requester!(self, datapath => datapath.source_port(flow))
    }

    fn set_stamping(&mut self, flow: usize, on: bool) -> Result<()> {
        each_requester!(self, datapath => datapath.set_stamping(flow, on))
    }

    fn take_stamps(&mut self, flow: usize) -> Stamps {
        each_requester!(self, datapath => datapath.take_stamps(flow))
    }

    fn saw_icmp(&self) -> bool {
        each_requester!(self, datapath => datapath.saw_icmp())
    }
}
