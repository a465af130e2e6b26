//! Says what `serve` was asked for in the words of the library.

use std::net::SocketAddr;

use shortwire_datapath::{self as datapath, Options};
use shortwire_engine::{self as engine, Builder, Gro, Server, internal};
use shortwire_model::names::{Steer, Switch, XdpMode};
use shortwire_model::units::Cpus;

use super::Config;
use crate::egress;

fn io(options: &Options) -> engine::Io {
    match options.io {
        datapath::Io::Auto => engine::Io::Auto,
        datapath::Io::Socket => engine::Io::Socket,
        datapath::Io::Mmsg => engine::Io::Mmsg,
        datapath::Io::IoUring => engine::Io::IoUring,
        datapath::Io::AfPacket => engine::Io::AfPacket,
        datapath::Io::AfXdp => engine::Io::AfXdp,
        datapath::Io::Xdp => unreachable!("a server inside the kernel has no workers"),
    }
}

/// `options` are those of `config`, with each automatic choice made.
pub fn of(config: &Config, options: &Options, address: SocketAddr) -> Builder {
    let common = &config.common;
    let gso = match common.gso {
        Switch::Auto => !egress::replies_may_stay_joined(address.ip(), common.interface.as_deref()),
        Switch::On | Switch::Off => options.gso,
    };
    let gro = match common.gro {
        _ if !options.gro => Gro::Off,
        Switch::On => Gro::Always,
        Switch::Auto | Switch::Off => Gro::WhenBusy,
    };
    let steer = match config.steer {
        Steer::Shared => engine::Steer::Shared,
        Steer::Hash => engine::Steer::Hash,
        Steer::Cpu => engine::Steer::Cpu,
    };
    let xdp_mode = match common.xdp_mode {
        XdpMode::Auto => engine::XdpMode::Auto,
        XdpMode::Native => engine::XdpMode::Native,
        XdpMode::Generic => engine::XdpMode::Generic,
    };
    let mut builder = Server::builder(address)
        .io(io(options))
        .xdp_mode(xdp_mode)
        .steer(steer)
        .spin(common.spin)
        .batch(options.batch)
        .max_reply(config.max_reply.unwrap_or(0))
        .gso(gso)
        .gro(gro)
        .zero_copy(options.zero_copy)
        .qdisc_bypass(options.qdisc_bypass)
        .ip_id_shortcut(options.ip_id_shortcut)
        .peer_socket(options.peer_socket)
        .keep_dscp(options.tos)
        .break_echo_loops(options.breaks_echo_loops);

    builder = match &common.cpus {
        Cpus::Auto => builder,
        Cpus::None => builder.cpus([]),
        Cpus::List(cpus) => builder.cpus(cpus.iter().copied()),
    };
    if let Some(workers) = common.workers {
        builder = builder.workers(workers);
    }
    if let Some(name) = &options.interface {
        builder = builder.interface(name);
    }
    if let Some(duration) = options.busy_poll {
        builder = builder.busy_poll(duration);
    }
    if let Some(priority) = options.priority {
        builder = builder.priority(priority);
    }
    if let Some(framing) = options.framing {
        builder = internal::over_tcp(
            builder,
            framing,
            options.congestion.clone(),
            options.stall_timeout,
        );
    }
    builder
}
