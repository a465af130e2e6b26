//! Packets lost at the sockets.

use std::cmp::Reverse;

use shortwire_model::doctor::Place;
use shortwire_model::drops::{Cause, TracedDrop};
use shortwire_model::names::Transport;
use shortwire_model::snapshot::Socket;
use shortwire_model::units::show_count;

use super::{Loss, blocked_senders, doubled, name_with_buffer, need_counter, owned_name};
use crate::accounting::remainder;
use crate::delta::{HostDelta, total};
use crate::rules::{Checked, Report, Rule, first_few, plural};

pub static NO_LISTENER: Rule = Rule {
    id: "no-listener",
    when: "Packets come to a port that no socket has. For TCP that needs root, and only new \
           connections count. It is only `info` below 5 packets or 0.1%.",
    remedy: "Start the server, or correct its address or the clients'.",
    why: "The server is down, restarting or bound to another address, or replies come after their \
          client has gone.",
    cost: "Nothing.",
    applies_outside: false,
    check: no_listener,
};

/// The port that most of `lost` packets asked for, if one stands out.
fn most_asked(delta: &HostDelta<'_>, transport: Transport, lost: u64) -> Option<(u16, u64)> {
    let ports = delta
        .probes()?
        .ports
        .iter()
        .filter(|port| !port.by_firewall && port.transport == transport);
    let most = ports
        .max_by_key(|port| port.count)
        .filter(|port| port.count > lost / 2)?;
    Some((most.port, most.count.min(lost)))
}

fn no_listener(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_counter(delta, "UdpNoPorts")?;
    let tcp = delta.traced_where(Cause::NoListener, |drop| !drop.traffic.is_udp());
    let counted = delta.counted(Cause::NoListener);
    let udp = counted.saturating_add(remainder(delta.traced(Cause::NoListener) - tcp, counted));
    for (transport, name, lost, flag) in [
        (Transport::Udp, "UDP", udp, ""),
        (Transport::Tcp, "TCP", tcp, " --tcp"),
    ] {
        report.add_lost(Place::NoListener, lost);
        if lost == 0 {
            continue;
        }
        let packets = plural(lost, "packet");
        let (summary, fix) = match most_asked(delta, transport, lost) {
            Some((port, count)) => (
                format!(
                    "{packets} came to a {name} port where nothing listens, {} of them to port \
                     {port}.",
                    show_count(count)
                ),
                format!(
                    "`ss -tulpn sport = {port}` shows whether a server has that port, and on \
                     which address."
                ),
            ),
            None => (
                format!("{packets} came to a {name} port where nothing listens."),
                format!(
                    "Compare `ss -tulpn` with where the clients send. `shortwire explain --port \
                     N{flag}` confirms a port."
                ),
            ),
        };
        let severity = Loss::incoming(delta, lost).severity_beyond_strays();
        report
            .add_finding(severity, summary, fix)
            .about(name)
            .packets(lost);
    }
    Ok(())
}

pub static RECEIVE_BUFFER: Rule = Rule {
    id: "socket-buffer-overflow",
    when: "A socket's receive buffer, or a TCP listener's accept queue, overflows.",
    remedy: "Read faster, with more workers. A larger buffer helps only against bursts.",
    why: "The packets had come all the way, and the application did not read them in time.",
    cost: "A larger buffer makes each request wait longer under overload.",
    applies_outside: false,
    check: receive_buffer,
};

/// The UDP sockets that dropped some of `lost` packets, worst first.
fn overflowing<'a>(delta: &HostDelta<'a>, lost: u64) -> Vec<(u64, &'a Socket)> {
    let mut sockets = Vec::new();
    for socket in delta.sockets() {
        if let Some(drops @ 1..) = delta.socket_drops(socket) {
            sockets.push((drops, socket));
        }
    }
    // A socket's own count also has what its filter rejects, as on one that only holds a port for
    // AF_PACKET.
    if total(sockets.iter().map(|(drops, _)| *drops)) > lost.saturating_add(lost / 10) {
        sockets.retain(|(_, socket)| delta.had_a_queue(socket));
    }
    sockets.sort_by_key(|(drops, _)| Reverse(*drops));
    sockets
}

fn full_udp_buffers(delta: &HostDelta<'_>, report: &mut Report, lost: u64) {
    let sockets = overflowing(delta, lost);
    let share = |&(drops, socket): &(u64, &Socket)| {
        format!(
            "{} at {}",
            show_count(drops.min(lost)),
            name_with_buffer(delta, socket, socket.receive_buffer_bytes)
        )
    };
    let shares: Vec<String> = sockets.iter().map(share).collect();
    let places = if shares.is_empty() {
        ", at a socket that is not in the samples".into()
    } else {
        format!(": {}", first_few(&shares, "; "))
    };
    let fix = format!(
        "Add workers or make them faster. For bursts, raise the server's own buffer setting \
         (SO_RCVBUF). {} lifts the cap on that, and {} is for a server that sets none. Then \
         restart it.",
        doubled(delta, "net.core.rmem_max", 4 << 20),
        doubled(delta, "net.core.rmem_default", 1 << 20)
    );
    let summary = format!(
        "Full receive buffers dropped {}{places}.",
        plural(lost, "packet")
    );
    let draft = report
        .add_finding(Loss::incoming(delta, lost).severity(), summary, fix)
        .packets(lost);
    if let Some((_, worst)) = sockets.first() {
        draft
            .about(owned_name(delta, worst))
            .count("queued_bytes", worst.queued)
            .evidence("buffer_bytes", worst.receive_buffer_bytes.map(Into::into))
            .count("inode", worst.inode)
            .evidence("pid", worst.owners.last().map(|&pid| pid.into()));
    }
}

fn full_accept_queues(delta: &HostDelta<'_>, report: &mut Report, lost: u64) {
    let is_waiting = |socket: &&Socket| socket.transport == Transport::Tcp && socket.queued > 0;
    let longest = delta
        .sockets()
        .filter(is_waiting)
        .max_by_key(|socket| socket.queued);
    let place = longest.map(|socket| {
        format!(
            " The longest is at {}, with {}.",
            owned_name(delta, socket),
            plural(socket.queued, "connection")
        )
    });
    let summary = format!(
        "Full accept queues dropped {}.{}",
        plural(lost, "packet"),
        place.unwrap_or_default()
    );
    let fix = format!(
        "Accept faster, or raise the server's backlog. {} lifts the cap on that.",
        doubled(delta, "net.core.somaxconn", 8192)
    );
    report
        .add_finding(Loss::incoming(delta, lost).severity(), summary, fix)
        .packets(lost);
}

fn receive_buffer(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_counter(delta, "UdpRcvbufErrors")?;
    let is_tcp = |drop: &TracedDrop| !drop.traffic.is_udp();
    let by_tcp_reasons = delta.traced_where(Cause::ReceiveBuffer, is_tcp);
    let udp = remainder(delta.lost(Cause::ReceiveBuffer), by_tcp_reasons)
        .max(delta.counted(Cause::ReceiveBuffer));
    let at_listeners = delta.lost(Cause::AcceptQueue);
    let at_connections = delta.lost(Cause::TcpBuffer).saturating_add(by_tcp_reasons);
    report.add_lost(
        Place::SocketBuffer,
        total([udp, at_listeners, at_connections]),
    );
    if udp > 0 {
        full_udp_buffers(delta, report, udp);
    }
    if at_listeners > 0 {
        full_accept_queues(delta, report, at_listeners);
    }
    if at_connections > 0 {
        let summary = format!(
            "TCP connections had no room for {}, which must be sent again.",
            plural(at_connections, "segment")
        );
        let fix = "Read faster. `ss -tmp` shows each connection's queue, and its drops as d.";
        let severity = Loss::incoming(delta, at_connections).severity_beyond_strays();
        report
            .add_finding(severity, summary, fix)
            .about("TCP")
            .packets(at_connections);
    }
    Ok(())
}

pub static SEND_BUFFER: Rule = Rule {
    id: "send-buffer-full",
    when: "Sends on a UDP socket fail because its send buffer is full.",
    remedy: "Find what holds its packets back: a shaper, a slow link or a dead neighbour. A \
             larger buffer helps only against bursts.",
    why: "The program got EAGAIN. Most servers then discard the reply, and only some try again.",
    cost: "A larger buffer makes each packet wait longer.",
    applies_outside: false,
    check: send_buffer,
};

fn send_buffer(delta: &HostDelta<'_>, report: &mut Report) -> Checked {
    need_counter(delta, "UdpInErrors")?;
    let lost = delta.full_send_buffers();
    report.add_lost(Place::SocketBuffer, lost);
    if lost == 0 {
        return Ok(());
    }
    let socket = blocked_senders(delta).first().copied();
    let place = socket.map(|socket| {
        format!(
            ", at {}",
            name_with_buffer(delta, socket, socket.send_buffer_bytes)
        )
    });
    let summary = format!(
        "A full send buffer refused {}{}.",
        plural(lost, "packet"),
        place.unwrap_or_default()
    );
    let fix = format!(
        "`tc -s qdisc` and `ip neighbour` show what holds its packets back. For bursts, raise the \
         program's own buffer setting (SO_SNDBUF). {} lifts the cap on that.",
        doubled(delta, "net.core.wmem_max", 4 << 20)
    );
    let draft = report
        .add_finding(Loss::outgoing(delta, lost).severity(), summary, fix)
        .packets(lost);
    if let Some(socket) = socket {
        draft
            .about(owned_name(delta, socket))
            .evidence("buffer_bytes", socket.send_buffer_bytes.map(Into::into));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Severity::{Critical, Info, Warning};
    use shortwire_model::drops::Traffic;

    use crate::rules::fixture::Host;

    #[test]
    fn no_listener() {
        Host::healthy()
            .raise("UdpNoPorts", 9)
            .only("no-listener", Info);
        let finding = Host::healthy()
            .raise("UdpNoPorts", 900)
            .raise("Udp6NoPorts", 100)
            .only("no-listener", Warning);
        assert_eq!(finding.evidence["packets"], 1000.into());
        Host::healthy()
            .raise("UdpNoPorts", 2000)
            .only("no-listener", Critical);
    }

    #[test]
    fn only_a_new_connection_misses_a_tcp_listener() {
        let mut host = Host::healthy();
        host.trace("NO_SOCKET", "tcp_v4_rcv", Traffic::TcpEmpty, 900)
            .assert_calm();
        host.trace("NO_SOCKET", "tcp_v4_rcv", Traffic::TcpOpening, 700)
            .only("no-listener", Warning);
        assert_eq!(host.doctor().lost.total, Some(700));
    }

    #[test]
    fn socket_buffer_overflow_names_the_full_socket_and_not_a_filtered_one() {
        let mut host = Host::healthy();
        let sockets = host.now.sockets.as_mut().unwrap();
        sockets[0].drops = Some(90_000);
        sockets[1].drops = Some(5000);
        sockets[1].queued = 212_992;
        sockets[1].receive_buffer_bytes = Some(212_992);
        let finding = host
            .raise("UdpRcvbufErrors", 5000)
            .only("socket-buffer-overflow", Critical);
        assert_eq!(
            finding.summary,
            "Full receive buffers dropped 5,000 packets: 5,000 at UDP 0.0.0.0:53 of server (pid \
             7), whose buffer holds 212,992 bytes."
        );
    }

    #[test]
    fn a_send_that_the_qdisc_refused_is_not_the_send_buffers() {
        let mut host = Host::healthy();
        host.now.nics[0].qdiscs.as_mut().unwrap()[0].drops += 5000;
        host.raise("UdpSndbufErrors", 5020)
            .raise("IpOutDiscards", 5020)
            .only("qdisc-drop", Critical);
        host.raise("UdpSndbufErrors", 3980)
            .raise("IpOutDiscards", 3980)
            .finding("send-buffer-full", Critical);
        assert_eq!(host.doctor().lost.total, Some(9000));
    }
}
