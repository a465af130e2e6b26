//! Choosing and opening a datapath.

use std::net::SocketAddr;
use std::sync::Arc;

use shortwire_sys::stop::Stop;

use crate::seam::{Datapath, Message, Requester, Responder, Room, Wait};
use crate::stream::{StreamClient, StreamServer};
use crate::udp::{Sharing, UdpClient, UdpServer};
use crate::{Context, Error, Flows, Io, Listen, MAX_BATCH, Options, Report, Result, Steer, sockets};

/// Finishes opening a worker's datapath. Call it on that worker's thread, so that the buffers are local to it.
pub type Opener = Box<dyn FnOnce() -> Result<AnyResponder> + Send>;

/// Checks `options`, and replaces `Io::Auto` with a real datapath.
pub fn resolve(options: &Options) -> Result<Options> {
    if !(1..=MAX_BATCH).contains(&options.batch) {
        return Err(Error::invalid(format!(
            "a batch holds 1 to {MAX_BATCH} messages, not {}.",
            options.batch
        )));
    }
    if options.busy_poll.is_some_and(|duration| !(1..=1_000_000).contains(&duration.as_micros())) {
        return Err(Error::invalid("the busy-poll time must be between 1us and 1s."));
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
    Ok(Options { io, ..options.clone() })
}

/// Takes the port, and returns its address with an opener for each worker.
pub fn listen(listen: &Listen, options: &Options, stop: &Stop) -> Result<(SocketAddr, Vec<Opener>)> {
    let options = resolve(options)?;
    if listen.steer == Steer::Cpu {
        let mut cpus: Vec<usize> = listen.cpus.iter().flatten().copied().collect();
        cpus.sort_unstable();
        cpus.dedup();
        if cpus.len() < listen.cpus.len() {
            return Err(Error::invalid("steering by CPU needs each worker pinned to a CPU of its own."));
        }
    }
    let (address, sockets) = sockets::listen(listen, &options)?;
    let shared = listen.steer == Steer::Shared && sockets.len() > 1;
    let shared_turn = Arc::default();
    let mut openers = Vec::<Opener>::new();
    for (worker, socket) in sockets.into_iter().enumerate() {
        let (options, stop) = (options.clone(), stop.clone());
        if let Some(framing) = options.framing {
            openers.push(Box::new(move || {
                StreamServer::new(socket, framing, &options, &stop).map(AnyResponder::Tcp)
            }));
            continue;
        }
        let report =
            UdpServer::prepare(&socket, address, shared, &options).doing("set a socket's options")?;
        let turn = if shared { Arc::clone(&shared_turn) } else { Arc::default() };
        let sharing = match (shared, worker) {
            (false, _) => Sharing::None,
            (true, 0) => Sharing::First,
            (true, _) => Sharing::Other,
        };
        openers.push(Box::new(move || {
            UdpServer::new(socket, report, turn, sharing, &options, &stop).map(AnyResponder::Udp)
        }));
    }
    Ok((address, openers))
}

/// Opens one client worker's flows.
pub fn connect(flows: &Flows, options: &Options, stop: &Stop) -> Result<AnyRequester> {
    let options = resolve(options)?;
    match options.framing {
        Some(framing) => StreamClient::connect(flows, framing, &options, stop).map(AnyRequester::Tcp),
        None => UdpClient::connect(flows, &options, stop).map(AnyRequester::Udp),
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

any_datapath!(AnyResponder, each_responder, Udp(UdpServer), Tcp(StreamServer));
any_datapath!(AnyRequester, each_requester, Udp(UdpClient), Tcp(StreamClient));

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

    fn saw_icmp(&self) -> bool {
        each_requester!(self, datapath => datapath.saw_icmp())
    }
}
