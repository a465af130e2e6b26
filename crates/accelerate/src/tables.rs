//! The tables of /proc/net that say who else could get a packet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::{fs, io};

/// A UDP socket of any process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub inode: u64,
    pub local: SocketAddr,
    pub peer: Option<SocketAddr>,
}

/// A kernel may lack IPv6, and then its tables.
fn table(name: &str) -> io::Result<String> {
    match fs::read(format!("/proc/thread-self/net/{name}")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        other => Ok(String::from_utf8_lossy(&other?).into_owned()),
    }
}

/// The kernel prints an address as one or four words of memory.
fn ip_in_words(text: &str) -> Option<IpAddr> {
    let mut bytes = Vec::new();
    for at in (0..text.len()).step_by(8) {
        bytes.extend(
            u32::from_str_radix(text.get(at..at + 8)?, 16)
                .ok()?
                .to_ne_bytes(),
        );
    }
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from))
        .ok()
}

fn address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    Some(SocketAddr::new(
        ip_in_words(ip)?.to_canonical(),
        u16::from_str_radix(port, 16).ok()?,
    ))
}

fn socket(line: &str) -> Option<Listed> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    Some(Listed {
        inode: fields.get(9)?.parse().ok()?,
        local: address(fields[1])?,
        peer: address(fields[2]).filter(|peer| peer.port() != 0),
    })
}

pub fn udp_sockets() -> io::Result<Vec<Listed>> {
    Ok((table("udp")? + &table("udp6")?)
        .lines()
        .filter_map(socket)
        .collect())
}

/// In /proc/net/igmp, a link's line is followed by an indented one for each group.
fn v4_groups(text: &str, link_index: u32) -> Vec<IpAddr> {
    let is_our_link = |line: &str| {
        line.split_whitespace()
            .next()
            .and_then(|index| index.parse().ok())
            == Some(link_index)
    };
    let ours = text
        .lines()
        .skip_while(|line| line.starts_with('\t') || !is_our_link(line))
        .skip(1);
    let groups = ours.take_while(|line| line.starts_with('\t'));
    groups
        .filter_map(|line| ip_in_words(line.split_whitespace().next()?))
        .collect()
}

/// In the other tables, a line has a link's index, its name and a group, in the order of the wire.
fn groups_in_lines(text: &str, link_index: u32) -> Vec<IpAddr> {
    let group = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let digits = fields
            .get(2)
            .filter(|_| fields[0].parse() == Ok(link_index))?;
        Some(match digits.strip_prefix("0x") {
            Some(digits) => Ipv4Addr::from_bits(u32::from_str_radix(digits, 16).ok()?).into(),
            None => Ipv6Addr::from_bits(u128::from_str_radix(digits, 16).ok()?).into(),
        })
    };
    text.lines().filter_map(group).collect()
}

/// The groups that the host has joined on a link, but for those with a scope or a filter of
/// sources.
pub fn plain_groups(link_index: u32) -> io::Result<Vec<IpAddr>> {
    const LINK_SCOPE: u8 = 2;
    let filtered = groups_in_lines(&(table("mcfilter")? + &table("mcfilter6")?), link_index);
    let mut groups = v4_groups(&table("igmp")?, link_index);
    groups.extend(groups_in_lines(&table("igmp6")?, link_index));
    groups.retain(|group| match group {
        _ if filtered.contains(group) => false,
        IpAddr::V4(group) => group.octets()[..3] != [224, 0, 0],
        IpAddr::V6(group) => group.octets()[1] & 0xf > LINK_SCOPE,
    });
    Ok(groups)
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;

    #[test]
    fn a_socket_is_listed_with_its_peer() {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.connect("127.0.0.2:9").unwrap();
        let listed = udp_sockets().unwrap();
        let found = listed
            .iter()
            .find(|listed| listed.local == socket.local_addr().unwrap());
        assert_eq!(found.unwrap().peer, socket.peer_addr().ok());
    }

    #[test]
    fn only_the_groups_of_one_link_are_read() {
        let word = |octets| format!("{:08X}", u32::from_ne_bytes(octets));
        let text = format!(
            "Idx\tDevice\n1\tlo : 1 V3\n\t\t\t\t{} 1\n2\teth0 : 1 V3\n\t\t\t\t{} 1\n3\teth1 : 0 \
             V3\n",
            word([239, 1, 1, 1]),
            word([239, 2, 2, 2])
        );
        assert_eq!(v4_groups(&text, 2), [IpAddr::from([239, 2, 2, 2])]);
        let filters = "Idx Device MCA SRC\n  2 eth0 0xe8010203 0xc0000201 1 0\n";
        assert_eq!(groups_in_lines(filters, 2), [IpAddr::from([232, 1, 2, 3])]);
        assert!(groups_in_lines(filters, 3).is_empty());
    }
}
