//! The lab's two namespaces and the veth pair between them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;
use std::{fs, io, thread};

use serde::{Deserialize, Serialize};
use shortwire_base::{Context, Error, Result};
use shortwire_model::prefix::Prefix;
use shortwire_sys::ethtool::Device;
use shortwire_sys::netlink::{Link, Netlink, napi_threads};
use shortwire_sys::{cpu, namespace};

/// With these on, veth would pass a train of segments whole, and we would count transactions that
/// are not packets.
const SEGMENTATION_OFFLOADS: [&str; 3] = [
    "tx-udp-segmentation",
    "tx-tcp-segmentation",
    "tx-tcp6-segmentation",
];

/// One end of the pair. Its addresses come from the ranges for benchmarks (RFC 2544 and RFC 5180).
pub struct VethEnd {
    pub name: &'static str,
    number: u8,
}

pub const CLIENT: VethEnd = VethEnd {
    name: "sw-client",
    number: 1,
};
pub const SERVER: VethEnd = VethEnd {
    name: "sw-server",
    number: 2,
};

/// What an end needs for the datapaths that will run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Preparation {
    /// veth leaves checksums unfinished, which a real wire never shows to a bypass datapath.
    pub finish_checksums: bool,
    /// GRO gives veth a NAPI instance. It needs one to be threaded, and to take frames from its
    /// peer's XDP program. `None` leaves it as an experiment may have set it.
    pub gro: Option<bool>,
}

fn netlink() -> Result<Netlink> {
    Netlink::open().doing("open a netlink socket")
}

impl VethEnd {
    pub fn ip(&self, ipv6: bool) -> IpAddr {
        if ipv6 {
            Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, self.number.into()).into()
        } else {
            Ipv4Addr::new(198, 18, 0, self.number).into()
        }
    }

    fn mac(&self) -> [u8; 6] {
        [2, 0, 0, 0, 0, self.number]
    }

    pub fn link(&self) -> Result<Link> {
        netlink()?
            .link_named(self.name)
            .doing(format_args!("find {}", self.name))
    }

    pub fn configure(&self, peer: &Self, ipv6: bool) -> Result<()> {
        let netlink = netlink()?;
        let index = self.link()?.index;
        let configure = || -> io::Result<()> {
            let device = Device::open(self.name)?;
            for feature in SEGMENTATION_OFFLOADS {
                device.set_feature(feature, false)?;
            }
            netlink.set_up(netlink.link_named("lo")?.index)?;
            netlink.set_up(index)?;
            netlink.add_address(index, self.ip(ipv6), if ipv6 { 64 } else { 24 })?;
            // So that the first request waits for no address resolution.
            netlink.add_permanent_neighbour(index, peer.ip(ipv6), peer.mac())
        };
        configure().doing(format_args!("set up {} with {}", self.name, self.ip(ipv6)))
    }

    pub fn prepare(&self, preparation: Preparation) -> Result<()> {
        let prepare = || {
            let device = Device::open(self.name)?;
            device.set_feature("tx-checksum-ip-generic", !preparation.finish_checksums)?;
            match preparation.gro {
                Some(gro) => device.set_feature("rx-gro", gro),
                None => Ok(()),
            }
        };
        prepare().doing(format_args!("set the offloads of {}", self.name))
    }

    pub fn shape(&self, bits_per_s: Option<f64>) -> Result<()> {
        let netlink = netlink()?;
        let index = self.link()?.index;
        let shaped = match bits_per_s {
            Some(rate) => netlink.shape(index, (rate / 8.0) as u32),
            None => netlink.unshape(index),
        };
        shaped.map_err(|cause| {
            Error::cannot(
                format_args!("shape {}", self.name),
                &cause,
                "It needs the kernel's sch_tbf module.",
            )
        })
    }

    pub fn unthread_napi(&self) -> Result<()> {
        fs::write(format!("/sys/class/net/{}/threaded", self.name), "0")
            .doing(format_args!("turn off threaded NAPI for {}", self.name))
    }

    /// Moves this end's receive work to a thread. Returns the CPU that it could be pinned to, if
    /// that was wanted.
    pub fn thread_napi(&self, cpu: Option<usize>) -> Result<Option<usize>> {
        fs::write(format!("/sys/class/net/{}/threaded", self.name), "1")
            .doing(format_args!("turn on threaded NAPI for {}", self.name))?;
        let threads = napi_threads(self.link()?.index).unwrap_or_default();
        let Some(cpu) = cpu else {
            return Ok(None);
        };
        let pin = |&thread: &_| cpu::pin_thread(thread, cpu).is_ok();
        let is_pinned = !threads.is_empty() && threads.iter().all(pin);
        Ok(is_pinned.then_some(cpu))
    }

    /// The kernel starts a link's queues a moment after both ends are up, and drops packets until
    /// then.
    pub fn await_link(&self) -> Result<()> {
        for _ in 0..5000 {
            if self.link()?.is_running {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(1));
        }
        Err(Error::failed(format!(
            "{} did not come up within 5 s.",
            self.name
        )))
    }
}

/// Moves the agent into new namespaces, and creates the veth pair there. These are all the steps
/// that a host may forbid. Returns whether it needed a user namespace.
pub fn isolate_server() -> Result<bool> {
    let in_user_namespace = namespace::create_network().is_err();
    if in_user_namespace {
        namespace::create_user().doing("create a user namespace")?;
        namespace::create_network().doing("create a network namespace")?;
    }
    namespace::mount_own_sysfs().doing("mount a sysfs for the lab")?;
    netlink()?
        .add_veth([&SERVER, &CLIENT].map(|end| (end.name, end.mac())), 1)
        .doing("create a veth pair")?;
    Ok(in_user_namespace)
}

pub fn connect_server(client_pid: u32, ipv6: bool) -> Result<()> {
    netlink()?
        .move_link(CLIENT.link()?.index, client_pid)
        .doing("hand the client its end of the veth pair")?;
    SERVER.configure(&CLIENT, ipv6)
}

/// In the client's namespace.
pub fn own_sources(sources: Prefix) -> Result<()> {
    let netlink = netlink()?;
    let add = || {
        netlink.add_route(
            netlink.link_named("lo")?.index,
            sources.network(),
            sources.length(),
            None,
        )
    };
    add().doing(format_args!(
        "give the lab's client the addresses {sources}"
    ))
}

/// In the server's namespace.
pub fn route_sources(sources: Prefix) -> Result<()> {
    let client = CLIENT.ip(sources.network().is_ipv6());
    netlink()?
        .add_route(
            SERVER.link()?.index,
            sources.network(),
            sources.length(),
            Some(client),
        )
        .doing(format_args!("route {sources} to the lab's client"))
}
