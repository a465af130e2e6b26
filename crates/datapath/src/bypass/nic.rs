//! The interface that a bypass datapath runs on, and what the kernel's tables say about the way out
//! of it.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::time::Duration;
use std::{fmt, thread};

use shortwire_base::parameter::{INTERFACE, IO, LAB, XDP_MODE};
use shortwire_base::{Context, Error, ErrorKind, Result};
use shortwire_sys::capability::Capability;
use shortwire_sys::ethtool::{Device, RINGS};
use shortwire_sys::netlink::{Link, Netlink};

use crate::{Io, Options, XdpMode};

/// The kernel asks for a neighbour three times, a second apart.
const NEIGHBOUR_TRIES: u32 = 3500;
const NEIGHBOUR_PAUSE: Duration = Duration::from_millis(1);
const DISCARD_PORT: u16 = 9;

pub struct Nic {
    pub link: Link,
    pub mac: [u8; 6],
}

impl fmt::Display for Nic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.link.name)
    }
}

fn lacking(needed: &[Capability]) -> Vec<&'static str> {
    let missing = needed.iter().filter(|capability| !capability.is_held());
    missing.map(|capability| capability.name()).collect()
}

/// Names exactly the privileges that `io` needs and this process lacks.
fn check_privileges(io: Io) -> Result<()> {
    use Capability::{Bpf, NetAdmin, NetRaw};
    let needed: &[Capability] = match io {
        Io::AfXdp => &[NetRaw, NetAdmin, Bpf],
        Io::Xdp => &[NetAdmin, Bpf],
        _ => &[NetRaw],
    };
    let missing = lacking(needed);
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" and ");
    let list = missing.join(",").to_lowercase();
    Err(Error::forbidden(format!(
        "the {} datapath needs {names}. Run the end that uses it as root or, on a host of your \
         own, use `setcap {list}+ep PROGRAM`.",
        io.name()
    )))
}

fn netlink() -> Result<Netlink> {
    Netlink::open().doing("open a netlink socket")
}

fn named(netlink: &Netlink, name: &str) -> Result<Link> {
    netlink
        .link_named(name)
        .map_err(|cause| crate::sockets::interface_error(name, &cause))
}

fn unreachable(message: String) -> Error {
    Error::new(ErrorKind::Unreachable, message)
}

/// How a client's packets leave.
pub struct Path {
    pub source: IpAddr,
    pub next_hop: [u8; 6],
}

impl Nic {
    fn new(link: Link, io: Io) -> Result<Self> {
        let name = &link.name;
        let io = io.name();
        match link.mac {
            None => Err(Error::failed(format!(
                "the {io} datapath needs an Ethernet interface, and {name} is not one. Use {LAB} \
                 to try it on one machine, or {IO} auto."
            ))),
            Some(_) if !link.is_running => Err(Error::failed(format!(
                "cannot use {name}: its link is down."
            ))),
            Some(mac) => Ok(Self { link, mac }),
        }
    }

    pub fn for_accelerate(name: &str) -> Result<Self> {
        let missing = lacking(&[Capability::NetRaw, Capability::NetAdmin, Capability::Bpf]);
        if !missing.is_empty() {
            return Err(Error::forbidden(format!(
                "accelerate needs {}: run it as root.",
                missing.join(" and ")
            )));
        }
        let link = named(&netlink()?, name)?;
        match link.mac {
            Some(mac) => Ok(Self { link, mac }),
            None => Err(Error::failed(format!(
                "accelerate needs an Ethernet interface, and {name} is not one."
            ))),
        }
    }

    /// The interface that was named, or else the one that has the server's address. Also returns
    /// the addresses to answer on, sorted: as in the kernel, a wildcard stands for those of
    /// every interface.
    pub fn for_server(address: SocketAddr, options: &Options) -> Result<(Self, Vec<IpAddr>)> {
        check_privileges(options.io)?;
        let netlink = netlink()?;
        let ip = address.ip().to_canonical();
        let all = netlink.addresses().doing("list this host's addresses")?;
        let link = match (&options.interface, all.iter().find(|(_, own)| *own == ip)) {
            (Some(name), _) => named(&netlink, name)?,
            (None, Some((index, _))) => netlink.link(*index).doing("find the interface")?,
            (None, None) if ip.is_unspecified() => {
                return Err(Error::invalid(format!(
                    "the {} datapath runs on one interface: give {INTERFACE}, or an address of it \
                     to listen on.",
                    options.io.name()
                )));
            }
            (None, None) => {
                return Err(Error::failed(format!(
                    "no interface of this host has the address {ip}: `ip address` lists them."
                )));
            }
        };
        let is_wanted = |own: &IpAddr| {
            *own == ip || ip == Ipv6Addr::UNSPECIFIED || (ip.is_unspecified() && own.is_ipv4())
        };
        let mut addresses: Vec<IpAddr> = all
            .into_iter()
            .map(|(_, own)| own)
            .filter(|own| is_wanted(own) && !own.is_loopback())
            .collect();
        addresses.sort_unstable();
        addresses.dedup();
        Ok((Self::new(link, options.io)?, addresses))
    }

    /// The interface that leads to `target`, and the way out of it.
    pub fn for_client(target: SocketAddr, options: &Options) -> Result<(Self, Path)> {
        check_privileges(options.io)?;
        let netlink = netlink()?;
        let through = match &options.interface {
            Some(name) => Some(named(&netlink, name)?.index),
            None => None,
        };
        let ip = target.ip().to_canonical();
        let route = netlink.route_to(target, through).map_err(|cause| {
            let fix = "Check the address, and this host's routes.";
            let error = Error::cannot(format_args!("find a route to {ip}"), &cause, fix);
            unreachable(error.to_string())
        })?;
        let link = netlink.link(route.link_index).doing("find the interface")?;
        let nic = Self::new(link, options.io)?;

        let mut own = Vec::new();
        for (index, address) in netlink.addresses().doing("list this host's addresses")? {
            if index == nic.link.index && address.is_ipv4() == ip.is_ipv4() {
                own.push(address);
            }
        }
        // The kernel's choice, unless it belongs to another interface.
        let preferred = route.source.filter(|source| own.contains(source));
        let Some(source) = preferred.or(own.first().copied()) else {
            let version = if ip.is_ipv4() { 4 } else { 6 };
            return Err(Error::failed(format!(
                "{nic} has no IPv{version} address of its own to send from."
            )));
        };
        let next_hop = nic.resolve(&netlink, route.gateway.unwrap_or(ip))?;
        Ok((nic, Path { source, next_hop }))
    }

    /// Our own frames never make the kernel look a neighbour up, so we ask it to.
    fn resolve(&self, netlink: &Netlink, neighbour: IpAddr) -> Result<[u8; 6]> {
        let index = self.link.index;
        if netlink.neighbour(index, neighbour).is_none()
            && netlink.resolve_neighbour(index, neighbour).is_err()
        {
            // Without CAP_NET_ADMIN, only a packet for the neighbour has that effect.
            let (any, discard): (_, SocketAddr) = match neighbour {
                IpAddr::V4(ip) => ("0.0.0.0:0", (ip, DISCARD_PORT).into()),
                IpAddr::V6(ip) => (
                    "[::]:0",
                    SocketAddrV6::new(ip, DISCARD_PORT, 0, index).into(),
                ),
            };
            UdpSocket::bind(any)
                .and_then(|socket| socket.send_to(&[], discard))
                .doing(format_args!("look up {neighbour}"))?;
        }
        for _ in 0..NEIGHBOUR_TRIES {
            if let Some(mac) = netlink.neighbour(index, neighbour) {
                return Ok(mac);
            }
            thread::sleep(NEIGHBOUR_PAUSE);
        }
        Err(unreachable(format!(
            "{neighbour} does not answer ARP or neighbour discovery on {self}. Check the address, \
             and that the host is up."
        )))
    }

    pub fn is_veth(&self) -> bool {
        self.link.kind.as_deref() == Some("veth")
    }

    /// A frame that never crossed a wire may still have the checksum that its sender left for a NIC
    /// to finish. Such frames come from a namespace or, through virtio, from the hypervisor or
    /// another of its guests.
    pub fn may_get_unfinished_checksums(&self) -> bool {
        let driver = Device::open(&self.link.name).and_then(|device| device.driver());
        self.link.kind.is_some() || driver.is_ok_and(|(name, _)| name == "virtio_net")
    }

    /// In copy mode, an AF_XDP socket on a queue that can't transmit reports success and sends
    /// nothing (`__xsk_generic_xmit`).
    pub fn require_transmit_queues(&self) -> Result<()> {
        match Device::open(&self.link.name).and_then(|device| device.queues()) {
            Ok([rx, tx]) if tx < rx => Err(Error::failed(format!(
                "{self} has {rx} queues to receive but {tx} to transmit, and AF_XDP needs them in \
                 pairs. Use `shortwire tune apply --set channels=N`, or {IO} af-packet."
            ))),
            _ => Ok(()),
        }
    }

    /// The number of receive queues in use. sfc tells it only along with its RSS table.
    pub fn queues(&self) -> u32 {
        let Ok(device) = Device::open(&self.link.name) else {
            return self.link.max_queues;
        };
        let answers = [device.queues().map(|[rx, _]| rx), device.rss_queues()];
        answers
            .into_iter()
            .flatten()
            .find(|&queues| queues > 0)
            .unwrap_or(self.link.max_queues)
    }

    /// The entries of each receive ring.
    pub fn ring_size(&self) -> u32 {
        let rings = Device::open(&self.link.name).and_then(|device| device.get(RINGS));
        rings.map_or(0, |rings| rings[RINGS.position("rx")])
    }

    pub fn can_send(&self) -> bool {
        self.link.is_running && !self.link.is_backup
    }

    pub fn refresh(&mut self) -> Result<()> {
        self.link = netlink()?
            .link(self.link.index)
            .doing("find the interface")?;
        Ok(())
    }

    fn members(&self) -> Result<Vec<Link>> {
        let mut links = netlink()?.links().doing("list the interfaces")?;
        links.retain(|link| link.master == Some(self.link.index));
        Ok(links)
    }

    /// The devices on whose queues its packets arrive, with those that can send first. A socket
    /// that is bound to a bond matches none of its members' queues, and its packets would be
    /// dropped in silence (`xsk_rcv_check`).
    pub fn devices(self) -> Result<Vec<Self>> {
        if self.link.kind.as_deref() != Some("bond") {
            return Ok(vec![self]);
        }
        if self.link.has_mac_per_member {
            return Err(Error::failed(format!(
                "cannot use XDP on {self}: in modes balance-tlb and balance-alb, the bond picks a \
                 MAC address for each peer. Use {IO} auto."
            )));
        }
        let mut devices: Vec<Self> = self
            .members()?
            .into_iter()
            .map(|link| Self {
                link,
                mac: self.mac,
            })
            .collect();
        devices.sort_by_key(|device| !device.can_send());
        if !devices.first().is_some_and(Self::can_send) {
            return Err(Error::failed(format!(
                "cannot use {self}: none of its members is active."
            )));
        }
        Ok(devices)
    }

    /// Hyper-V's NIC hands a native program down to the faster one under it (`netvsc_vf_setxdp`),
    /// whose queues are not its own. Generic mode sees the packets of both.
    pub fn mode_for_sockets(&self, wanted: XdpMode) -> Result<XdpMode> {
        let members = if self.link.kind.is_none() {
            self.members()?
        } else {
            Vec::new()
        };
        match (members.first(), wanted) {
            (None, _) => Ok(wanted),
            (Some(member), XdpMode::Native) => Err(Error::failed(format!(
                "the packets of {self} arrive on {}, where a native socket of {self} would miss \
                 them. Drop {XDP_MODE}.",
                member.name
            ))),
            (Some(_), _) => Ok(XdpMode::Generic),
        }
    }
}
