//! Holds our ports in the kernel, so that no other program takes them and the kernel neither
//! answers on them nor calls them unreachable.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::AsFd;

use shortwire_base::{Context, Error, Result};
use shortwire_sys::{filter, sockopt};
use socket2::{Domain, Socket, Type};

use crate::{Listen, Options, Steer, sockets};

/// Where a run of free ports is looked for: the kernel's default ephemeral range, or wider for many
/// flows.
const EPHEMERAL: RangeInclusive<u16> = 32_768..=60_999;
const UNPRIVILEGED: RangeInclusive<u16> = 1024..=65_535;

/// Consecutive ports on one address.
pub struct Ports {
    pub first: SocketAddr,
    holders: Vec<Socket>,
}

fn mute(socket: &Socket) -> Result<()> {
    filter::drop_all(socket.as_fd()).doing("set a socket's filter")
}

/// The ports to try, in order. Without a `first`, the search starts at a random one and wraps.
fn candidates(first: Option<u16>, count: usize) -> Vec<u16> {
    if let Some(first) = first {
        return (first..=u16::MAX).take(count).collect();
    }
    let range = if 2 * count <= EPHEMERAL.len() {
        EPHEMERAL
    } else {
        UNPRIVILEGED
    };
    let start = fastrand::u16(range.clone());
    (start..=*range.end()).chain(range).collect()
}

impl Ports {
    pub fn listen(address: SocketAddr) -> Result<Self> {
        // Bound to no device, it also catches what comes by a VLAN on ours.
        let options = Options::default();
        let listen = Listen {
            address,
            cpus: vec![None],
            steer: Steer::Shared,
        };
        let (first, holders) = sockets::listen(&listen, &options)?;
        holders.iter().try_for_each(mute)?;
        Ok(Self { first, holders })
    }

    /// Takes `count` ports from `first` on, or anywhere that they are free.
    pub fn reserve(
        source: IpAddr,
        link_index: u32,
        first: Option<u16>,
        count: usize,
    ) -> Result<Self> {
        // These hold a run of consecutive ports that ends at `last`.
        let mut holders = Vec::new();
        let mut last = 0u16;
        for port in candidates(first, count) {
            // A gap or a wrap ends the run, and frees its ports.
            if last.checked_add(1) != Some(port) {
                holders.clear();
            }
            let mut address = SocketAddr::new(source, port);
            if let SocketAddr::V6(address) = &mut address {
                address.set_scope_id(link_index);
            }
            let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)
                .doing("open a socket to hold a source port")?;
            mute(&socket)?;
            sockets::allow_source(&socket, address.ip()).doing("set a socket's options")?;
            let bound = match first {
                Some(_) => sockets::bind_when_free(&socket, address),
                None => socket.bind(&address.into()),
            };
            match bound {
                Ok(()) => last = port,
                Err(cause) if first.is_none() && cause.raw_os_error() == Some(libc::EADDRINUSE) => {
                    continue;
                }
                Err(cause) => {
                    return Err(sockets::bind_error(
                        format_args!("use source port {port}"),
                        &cause,
                    ));
                }
            }
            holders.push(socket);
            if holders.len() == count {
                let first = SocketAddr::new(source, port - (count - 1) as u16);
                return Ok(Self { first, holders });
            }
        }
        Err(Error::failed(format!(
            "{source} has no {count} consecutive ports free. Use fewer flows."
        )))
    }

    pub fn range(&self) -> RangeInclusive<u16> {
        self.first.port()..=self.first.port() + (self.holders.len() - 1) as u16
    }

    /// Datagrams for these ports that went through the kernel, such as fragmented ones, and were
    /// dropped there.
    pub fn reached_kernel(&self) -> u64 {
        self.holders
            .iter()
            .filter_map(|holder| sockopt::drops(holder.as_fd()).ok())
            .map(u64::from)
            .sum()
    }
}
