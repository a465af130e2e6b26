//! Queues and NAPI instances, from the `netdev` family (Documentation/netlink/specs/netdev.yaml).
//! It needs Linux 6.8.

use std::io;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use netlink_sys::protocols::NETLINK_GENERIC;

use super::query::{attribute, u32_at, u64_at};
use super::{Netlink, raw_request};

const GENLMSGHDR: usize = 4;
const QUEUE_GET: u8 = 10;
const QUEUE_ID: u16 = 1;
const QUEUE_IFINDEX: u16 = 2;
const QUEUE_TYPE: u16 = 3;
const QUEUE_NAPI_ID: u16 = 4;
const NAPI_GET: u8 = 11;
const NAPI_IFINDEX: u16 = 1;
const NAPI_ID: u16 = 2;
const NAPI_IRQ: u16 = 3;
const NAPI_PID: u16 = 4;
const STATS_GET: u8 = 12;
const STATS_IFINDEX: u16 = 1;
const STATS_QUEUE_TYPE: u16 = 2;
const STATS_QUEUE_ID: u16 = 3;
const STATS_SCOPE: u16 = 4;
const STATS_RX_PACKETS: u16 = 8;
const STATS_TX_PACKETS: u16 = 10;
const STATS_RX_HW_DROPS: u16 = 13;
const STATS_RX_HW_DROP_OVERRUNS: u16 = 14;

struct Family {
    netlink: Netlink,
    id: u16,
}

/// Its counters have 32 or 64 bits, as their value needs.
fn number(body: &[u8], kind: u16) -> Option<u64> {
    let value = attribute(body, GENLMSGHDR, kind)?;
    u64_at(&value, 0).or_else(|| u32_at(&value, 0).map(u64::from))
}

impl Family {
    fn open() -> io::Result<Self> {
        let netlink = Netlink::open_for(NETLINK_GENERIC)?;
        let name = [(libc::CTRL_ATTR_FAMILY_NAME as u16, &b"netdev\0"[..])];
        let request = raw_request(
            libc::GENL_ID_CTRL as u16,
            NLM_F_ACK,
            &[libc::CTRL_CMD_GETFAMILY as u8, 1, 0, 0],
            &name,
        );
        let found = netlink.exchange(&request)?;
        let id = found.first().and_then(|body| {
            attribute(body, GENLMSGHDR, libc::CTRL_ATTR_FAMILY_ID as u16)?
                .try_into()
                .ok()
        });
        let id = u16::from_ne_bytes(id.ok_or(io::ErrorKind::Unsupported)?);
        Ok(Self { netlink, id })
    }

    fn dump(&self, command: u8, attributes: &[(u16, &[u8])]) -> io::Result<Vec<Vec<u8>>> {
        let header = [command, 1, 0, 0];
        let request = raw_request(self.id, NLM_F_ACK | NLM_F_DUMP, &header, attributes);
        self.netlink.exchange(&request)
    }
}

/// The ids of a link's NAPI threads.
pub fn napi_threads(link_index: u32) -> io::Result<Vec<u32>> {
    let instances = Family::open()?.dump(NAPI_GET, &[(NAPI_IFINDEX, &link_index.to_ne_bytes())])?;
    Ok(instances
        .iter()
        .filter_map(|body| number(body, NAPI_PID))
        .map(|id| id as u32)
        .collect())
}

/// What its driver has told the kernel about one queue.
#[derive(Clone, Copy, Debug)]
pub struct DeviceQueue {
    pub index: usize,
    pub is_rx: bool,
    pub irq: Option<u32>,
    pub packets: Option<u64>,
}

pub fn device_queues(link_index: u32) -> io::Result<Vec<DeviceQueue>> {
    let family = Family::open()?;
    let link = link_index.to_ne_bytes();
    let instances = family.dump(NAPI_GET, &[(NAPI_IFINDEX, &link)])?;
    let counters = family
        .dump(
            STATS_GET,
            &[(STATS_IFINDEX, &link), (STATS_SCOPE, &1u32.to_ne_bytes())],
        )
        .unwrap_or_default();
    let queue = |body: &Vec<u8>| {
        let index = number(body, QUEUE_ID)?;
        let kind = number(body, QUEUE_TYPE)?;
        let is_rx = kind == 0;
        let packets_field = if is_rx {
            STATS_RX_PACKETS
        } else {
            STATS_TX_PACKETS
        };
        let napi = number(body, QUEUE_NAPI_ID);
        let instance = instances
            .iter()
            .find(|instance| number(instance, NAPI_ID) == napi);
        let counted = counters.iter().find(|body| {
            number(body, STATS_QUEUE_ID) == Some(index)
                && number(body, STATS_QUEUE_TYPE) == Some(kind)
        });
        Some(DeviceQueue {
            index: index as usize,
            is_rx,
            irq: instance
                .and_then(|instance| number(instance, NAPI_IRQ))
                .map(|irq| irq as u32),
            packets: counted.and_then(|body| number(body, packets_field)),
        })
    };
    Ok(family
        .dump(QUEUE_GET, &[(QUEUE_IFINDEX, &link)])?
        .iter()
        .filter_map(queue)
        .collect())
}

/// The device's own drops, by the kernel's standard names. Few drivers report them.
pub fn device_drops(link_index: u32) -> io::Result<Vec<(&'static str, u64)>> {
    let totals = Family::open()?.dump(STATS_GET, &[(STATS_IFINDEX, &link_index.to_ne_bytes())])?;
    let counters = [
        ("rx-hw-drops", STATS_RX_HW_DROPS),
        ("rx-hw-drop-overruns", STATS_RX_HW_DROP_OVERRUNS),
    ];
    Ok(counters
        .into_iter()
        .filter_map(|(name, kind)| Some((name, number(totals.first()?, kind)?)))
        .collect())
}
