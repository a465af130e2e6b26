//! Parsers for the tables of /proc. A row that is short or odd is left out, never guessed at.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use shortwire_model::names::Transport;
use shortwire_model::snapshot::{CpuTime, FirewallQueue, Socket, Softnet, Values};
use shortwire_model::units::CPU_LIMIT;

pub type Lines<'a> = &'a mut dyn Iterator<Item = String>;

/// /proc counts time in hundredths of a second on every architecture that we run on.
pub const TICK_NS: u64 = 10_000_000;

fn numbers<'a>(words: impl Iterator<Item = &'a str>, radix: u32) -> Option<Vec<u64>> {
    words
        .map(|word| u64::from_str_radix(word, radix).ok())
        .collect()
}

pub fn unless_empty<K, V>(map: BTreeMap<K, V>) -> Option<BTreeMap<K, V>> {
    (!map.is_empty()).then_some(map)
}

/// The ids in a heading such as `CPU0 CPU2`.
pub fn cpu_columns(heading: &str) -> Option<Vec<usize>> {
    let ids = heading.split_whitespace().map(|word| {
        word.strip_prefix("CPU")?
            .parse()
            .ok()
            .filter(|&id| id < CPU_LIMIT)
    });
    ids.collect::<Option<Vec<usize>>>()
        .filter(|ids| !ids.is_empty() && ids.is_sorted_by(|a, b| a < b))
}

/// /proc/stat.
pub fn cpu_times(lines: Lines<'_>) -> Option<BTreeMap<usize, CpuTime>> {
    let row = |line: String| {
        let mut words = line.split_whitespace();
        let id = words
            .next()?
            .strip_prefix("cpu")?
            .parse()
            .ok()
            .filter(|&id| id < CPU_LIMIT)?;
        let ticks = numbers(words, 10)?;
        let [user, nice, system, idle, iowait, irq, softirq, steal] = ticks
            .first_chunk()?
            .map(|ticks| ticks.saturating_mul(TICK_NS));
        let time = CpuTime {
            user_ns: user.saturating_add(nice),
            system_ns: system,
            irq_ns: irq,
            softirq_ns: softirq,
            steal_ns: steal,
            idle_ns: idle.saturating_add(iowait),
        };
        Some((id, time))
    };
    let rows = lines.take_while(|line| line.starts_with("cpu"));
    unless_empty(rows.filter_map(row).collect())
}

/// The NET_RX row of /proc/softirqs, whose columns are the possible CPUs.
pub fn net_rx(lines: Lines<'_>) -> Option<BTreeMap<usize, u64>> {
    let ids = cpu_columns(&lines.next()?)?;
    let row = lines
        .filter_map(|line| Some(line.trim_start().strip_prefix("NET_RX:")?.to_owned()))
        .next()?;
    let counts = numbers(row.split_whitespace(), 10).filter(|counts| counts.len() == ids.len())?;
    Some(ids.into_iter().zip(counts).collect())
}

/// Before Linux 5.10 a row doesn't say whose it is, so the rows must match the `online` CPUs, if
/// those are known.
pub fn softnet(lines: Lines<'_>, online: &[usize]) -> Option<BTreeMap<usize, Softnet>> {
    let rows: Vec<Vec<u64>> = lines
        .take(CPU_LIMIT)
        .map(|line| numbers(line.split_whitespace(), 16).filter(|row| row.len() >= 9))
        .collect::<Option<_>>()?;
    let id = |index: usize, row: &[u64]| match row.get(12) {
        Some(&id) => Some(id as usize).filter(|&id| id < CPU_LIMIT),
        None if online.is_empty() => Some(index),
        None => online
            .get(index)
            .copied()
            .filter(|_| online.len() == rows.len()),
    };
    let mut by_cpu = BTreeMap::new();
    for (index, row) in rows.iter().enumerate() {
        let softnet = Softnet {
            processed: row[0],
            dropped: row[1],
            squeezed: row[2],
        };
        by_cpu.insert(id(index, row)?, softnet);
    }
    unless_empty(by_cpu)
}

/// /proc/net/snmp and netstat, where a line of names comes before each line of values.
pub fn named_rows(lines: Lines<'_>) -> Option<Values> {
    let mut values = Values::new();
    while let Some((names, row)) = lines.next().zip(lines.next()) {
        let names: Vec<&str> = names.split_whitespace().collect();
        let row: Vec<&str> = row.split_whitespace().collect();
        if names.len() != row.len() || names.first() != row.first() {
            continue;
        }
        let Some(prefix) = names.first().and_then(|label| label.strip_suffix(':')) else {
            continue;
        };
        for (name, value) in names.iter().zip(row).skip(1) {
            if let Ok(value) = value.parse() {
                values.insert(format!("{prefix}{name}"), value);
            }
        }
    }
    unless_empty(values)
}

/// A name and a value on each line, as in /proc/net/snmp6 and a cgroup's cpu.stat.
pub fn pairs(lines: Lines<'_>) -> Option<Values> {
    let pair = |line: String| {
        let (name, value) = line.split_once(char::is_whitespace)?;
        Some((name.to_owned(), value.trim().parse().ok()?))
    };
    unless_empty(lines.filter_map(pair).collect())
}

/// /proc/net/stat/nf_conntrack, added up over its CPUs.
pub fn conntrack(lines: Lines<'_>) -> Option<Values> {
    let heading = lines.next()?;
    let names: Vec<&str> = heading.split_whitespace().collect();
    let mut sums = Values::new();
    for line in lines {
        let row = numbers(line.split_whitespace(), 16).filter(|row| row.len() == names.len())?;
        for (name, value) in names.iter().zip(row) {
            let sum = sums.entry((*name).into()).or_default();
            // Every row repeats the number of entries. The others wrap at 32 bits, and so does
            // their sum.
            *sum = if *name == "entries" {
                value
            } else {
                sum.wrapping_add(value) & 0xffff_ffff
            };
        }
    }
    unless_empty(sums)
}

/// The datagrams under reassembly, from /proc/net/sockstat or sockstat6.
pub fn fragment_queues(lines: Lines<'_>) -> Option<u64> {
    let row = lines.filter(|line| line.starts_with("FRAG")).last()?;
    row.split_whitespace().nth(2)?.parse().ok()
}

/// /proc/net/netfilter/nfnetlink_queue, which lists only the queues that have a reader.
pub fn firewall_queues(lines: Lines<'_>) -> Vec<FirewallQueue> {
    let row = |line: String| {
        let [
            number,
            _reader,
            waiting,
            _mode,
            _range,
            queue_full,
            socket_full,
        ] = *numbers(line.split_whitespace(), 10)?.first_chunk()?;
        let drops = queue_full.saturating_add(socket_full);
        Some(FirewallQueue {
            number: number.try_into().ok()?,
            has_reader: true,
            waiting,
            drops,
        })
    };
    lines.filter_map(row).collect()
}

/// The inodes of the sockets in /proc/net/packet.
pub fn packet_sockets(lines: Lines<'_>) -> Vec<u64> {
    lines
        .filter_map(|line| line.split_whitespace().nth(8)?.parse().ok())
        .collect()
}

/// /proc/net/dev, by the names that sysfs gives its counters. Its `drop` column includes the missed
/// packets.
pub fn devices(lines: Lines<'_>) -> Option<BTreeMap<String, Values>> {
    let columns = [
        (0, "rx_bytes"),
        (1, "rx_packets"),
        (2, "rx_errors"),
        (3, "rx_dropped"),
        (4, "rx_fifo_errors"),
        (8, "tx_bytes"),
        (9, "tx_packets"),
        (10, "tx_errors"),
        (11, "tx_dropped"),
    ];
    let row = |line: String| {
        let (name, row) = line.rsplit_once(':')?;
        let row = numbers(row.split_whitespace(), 10).filter(|row| row.len() == 16)?;
        let counters = columns
            .iter()
            .map(|&(column, name)| (name.into(), row[column]));
        Some((name.trim().to_owned(), counters.collect()))
    };
    unless_empty(lines.filter_map(row).collect())
}

/// An address as the kernel prints it: 32-bit words in the host's byte order, which we take to be
/// little-endian.
fn address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    let ip: IpAddr = match ip.len() {
        8 => u32::from_str_radix(ip, 16).ok()?.to_le_bytes().into(),
        32 => {
            let mut bytes = u128::from_str_radix(ip, 16).ok()?.to_be_bytes();
            bytes.chunks_mut(4).for_each(<[u8]>::reverse);
            bytes.into()
        }
        _ => return None,
    };
    Some((ip, u16::from_str_radix(port, 16).ok()?).into())
}

/// /proc/net/udp or tcp, and their IPv6 twins. TCP's listeners come first, so its connections are
/// never read.
pub fn sockets(lines: Lines<'_>, transport: Transport) -> Option<Vec<Socket>> {
    const LISTEN: &str = "0A";
    if !lines.next()?.contains("local_address") {
        return None;
    }
    let is_udp = transport == Transport::Udp;
    let row = |line: String| {
        let words: Vec<&str> = line.split_whitespace().collect();
        let inode = words.get(9)?.parse().ok()?;
        let (unsent, queued) = words[4].split_once(':')?;
        Some(Socket {
            inode,
            transport,
            address: Some(address(words[1])?),
            is_connected: address(words[2])?.port() != 0,
            queued: u64::from_str_radix(queued, 16).ok()?,
            unsent: if is_udp {
                u64::from_str_radix(unsent, 16).ok()?
            } else {
                0
            },
            drops: words
                .get(12)
                .filter(|_| is_udp)
                .and_then(|drops| drops.parse().ok()),
            ..Socket::default()
        })
    };
    let rows = lines.take_while(|line| is_udp || line.split_whitespace().nth(3) == Some(LISTEN));
    Some(rows.filter_map(row).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn lines(text: &str) -> impl Iterator<Item = String> {
        text.lines().map(String::from)
    }

    #[test]
    fn softnet_rows_go_to_their_own_cpu_or_to_none() {
        let old = "ff 2 3 0 0 0 0 0 0 0\n1 0 0 0 0 0 0 0 0 0";
        assert_eq!(
            softnet(&mut lines(old), &[0, 5])
                .unwrap()
                .into_iter()
                .map(|(id, row)| (id, row.processed))
                .collect::<Vec<_>>(),
            [(0, 255), (5, 1)]
        );
        assert_eq!(softnet(&mut lines(old), &[0, 1, 2]), None);
        assert!(
            softnet(&mut lines("1 0 0 0 0 0 0 0 0 0 0 0 1f 0 0"), &[0])
                .unwrap()
                .contains_key(&31)
        );
    }

    #[test]
    fn a_cut_row_gives_no_counter() {
        let values = named_rows(&mut lines(
            "Tcp: MaxConn InSegs\nTcp: -1 7\nUdp: NoPorts InErrors\nUdp: 3",
        ))
        .unwrap();
        assert_eq!(values, Values::from([("TcpInSegs".into(), 7)]));
    }

    #[test]
    fn sockets_have_their_address_queue_and_drops() {
        let text = "sl local_address\n 1: B80D0120000000000000000001000000:0035 \
                    00000000000000000000000000000000:0000 07 0:00000300 0:0 0 0 0 77 2 0 9\n 2: \
                    0100007F:0036 0100007F:0001 01 0:0 0:0 0 0 0 78 2 0 0";
        let found = sockets(&mut lines(text), Transport::Udp).unwrap();
        assert_eq!(
            (
                found[0].address,
                found[0].queued,
                found[0].drops,
                found[0].inode
            ),
            ("[2001:db8::1]:53".parse().ok(), 768, Some(9), 77)
        );
        assert_eq!(
            (found[1].address, found[1].is_connected),
            ("127.0.0.1:54".parse().ok(), true)
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_table_gives_only_real_cpus(
            text in "((local_address|CPU|cpu|NET_RX:|Udp:|é|:)?\
                     [0-9a-f]{0,17}[ :]{1,2}\n?){0,60}"
        ) {
            let ids = cpu_times(&mut lines(&text)).into_iter().flat_map(BTreeMap::into_keys)
                .chain(net_rx(&mut lines(&text)).into_iter().flat_map(BTreeMap::into_keys))
                .chain(softnet(&mut lines(&text), &[]).into_iter().flat_map(BTreeMap::into_keys));
            prop_assert!(ids.max() < Some(CPU_LIMIT));
            let _ = named_rows(&mut lines(&text));
            let _ = pairs(&mut lines(&text));
            let _ = conntrack(&mut lines(&text));
            let _ = devices(&mut lines(&text));
            let _ = sockets(&mut lines(&text), Transport::Udp);
            let _ = fragment_queues(&mut lines(&text));
            let _ = firewall_queues(&mut lines(&text));
            let _ = packet_sockets(&mut lines(&text));
        }
    }
}
