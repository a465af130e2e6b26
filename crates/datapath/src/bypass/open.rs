//! Opening a server on `af-packet` or `af-xdp`.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use shortwire_base::{Error, Result};
use shortwire_sys::packet::Fanout;
use shortwire_sys::stop::Stop;
use shortwire_sys::xdp::{Program, Selection};

use super::af_xdp::{QueueId, Redirected, Shared};
use super::nic::Nic;
use super::port::Ports;
use super::program::Attached;
use super::{FrameServer, PacketWire, XdpWire};
use crate::open::{AnyResponder, Opener};
use crate::{Io, Listen, Options, Steer};

/// Attaches the redirecting program. Until a queue has its socket, our packets on it go to the
/// kernel.
pub fn redirect(
    nic: Nic,
    addresses: Vec<IpAddr>,
    ports: Ports,
    options: &Options,
    is_client: bool,
) -> Result<Arc<Shared>> {
    let selection = Selection {
        mac: nic.mac,
        addresses,
        ports: ports.range(),
    };
    let mut devices = Vec::new();
    for nic in nic.devices()? {
        let program = Program::redirect(&selection, nic.link.max_queues);
        let transmit_queues = nic.queues();
        let mode = nic.mode_for_sockets(options.xdp_mode)?;
        let attached = Attached::new(program, &nic, mode, is_client && options.batch > 1)?;
        devices.push(Redirected {
            nic,
            attached,
            transmit_queues,
        });
    }
    // A member that restarted for its program has made the bond fail over.
    for device in &mut devices {
        device.nic.refresh()?;
    }
    devices.sort_by_key(|device| !device.nic.can_send());
    Ok(Arc::new(Shared { devices, ports }))
}

/// The number of queues that an `af-xdp` server would serve.
pub fn receive_queues(address: SocketAddr, options: &Options) -> Result<usize> {
    let (nic, _) = Nic::for_server(address, options)?;
    Ok(nic
        .devices()?
        .iter()
        .map(|device| device.queues() as usize)
        .sum())
}

pub fn listen(
    listen: &Listen,
    options: &Options,
    stop: &Stop,
) -> Result<(SocketAddr, Vec<Opener>)> {
    let io = options.io;
    if listen.steer == Steer::Shared || (listen.steer == Steer::Cpu && io == Io::AfXdp) {
        let choices = if io == Io::AfXdp {
            "the NIC picks the queue, and so the worker: use hash"
        } else {
            "each worker has its own ring: use hash or cpu"
        };
        return Err(Error::invalid(format!(
            "that way of steering can't be had with {}, where {choices}.",
            io.name()
        )));
    }
    let (nic, addresses) = Nic::for_server(listen.address, options)?;
    let ports = Ports::listen(listen.address)?;
    let address = ports.first;
    let openers = if io == Io::AfPacket {
        packet_openers(listen, &nic, addresses, ports, options, stop)?
    } else {
        xdp_openers(listen.cpus.len(), nic, addresses, ports, options, stop)?
    };
    Ok((address, openers))
}

/// Each worker gets a packet socket, and all of them form one fanout group.
fn packet_openers(
    listen: &Listen,
    nic: &Nic,
    addresses: Vec<IpAddr>,
    ports: Ports,
    options: &Options,
    stop: &Stop,
) -> Result<Vec<Opener>> {
    let ours: Arc<[IpAddr]> = addresses.into();
    let ports = Arc::new(ports);
    let mut wires = Vec::new();
    for _ in &listen.cpus {
        wires.push(PacketWire::open(nic, Arc::clone(&ports), options, stop)?);
    }
    if wires.len() > 1 {
        let fanout = match listen.steer {
            Steer::Cpu => Fanout::Cpus(listen.pinned_cpus()),
            _ => Fanout::Hash,
        };
        PacketWire::share(&mut wires, &fanout)?;
    }
    let mut openers = Vec::<Opener>::new();
    for wire in wires {
        let ours = Arc::clone(&ours);
        let options = options.clone();
        openers.push(Box::new(move || {
            let server = FrameServer::new(wire, ours, &options);
            Ok(AnyResponder::AfPacket(server))
        }));
    }
    Ok(openers)
}

/// The queues are dealt out to the workers in turn.
fn xdp_openers(
    workers: usize,
    nic: Nic,
    addresses: Vec<IpAddr>,
    ports: Ports,
    options: &Options,
    stop: &Stop,
) -> Result<Vec<Opener>> {
    let ours: Arc<[IpAddr]> = addresses.as_slice().into();
    let name = nic.to_string();
    let shared = redirect(nic, addresses, ports, options, false)?;
    let queues = shared.queues();
    if workers > queues.len() {
        return Err(Error::invalid(format!(
            "af-xdp has at most one worker for each queue, and {name} has {}. Use fewer workers, \
             or add queues with `ethtool -L`.",
            queues.len()
        )));
    }
    let mut openers = Vec::<Opener>::new();
    for worker in 0..workers {
        let own: Vec<QueueId> = queues
            .iter()
            .skip(worker)
            .step_by(workers)
            .copied()
            .collect();
        let shared = Arc::clone(&shared);
        let ours = Arc::clone(&ours);
        let options = options.clone();
        let stop = stop.clone();
        openers.push(Box::new(move || {
            let wire = XdpWire::open(&shared, &own, None, None, &options, &stop)?;
            Ok(AnyResponder::AfXdp(FrameServer::new(wire, ours, &options)))
        }));
    }
    Ok(openers)
}
