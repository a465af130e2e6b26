//! Opening, binding and connecting kernel sockets, for UDP and TCP alike.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use shortwire_base::parameter::INTERFACE;
use shortwire_base::{Context, Error, ErrorKind, Result};
use shortwire_sys::netlink::Netlink;
use shortwire_sys::{filter, sockopt};
use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use crate::waiter::NAP;
use crate::{Flows, Listen, Options, Report, Steer, echo_loop, release};

/// Several thousand small datagrams: enough to ride out a scheduling delay at full rate.
const UDP_BUFFER_BYTES: usize = 4 << 20;
/// A killed process's io_uring keeps its sockets bound for some milliseconds more
/// (io_ring_exit_work).
const PORT_PATIENCE: Duration = Duration::from_secs(1);

pub fn transport_name(options: &Options) -> &'static str {
    if options.framing.is_some() {
        "TCP"
    } else {
        "UDP"
    }
}

pub fn socket_type(options: &Options) -> Type {
    if options.framing.is_some() {
        Type::STREAM
    } else {
        Type::DGRAM
    }
}

/// Shows an IPv4 peer of a dual-stack socket as IPv4.
#[inline]
pub fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        IpAddr::V4(ip) => (ip, address.port()).into(),
        IpAddr::V6(_) => address,
    }
}

pub fn local_address(socket: &Socket) -> Result<SocketAddr> {
    let address = socket
        .local_addr()
        .and_then(|address| address.as_socket().ok_or(io::ErrorKind::Unsupported.into()));
    address.doing("read a socket's address")
}

fn has_ipv6() -> bool {
    let refusal = Socket::new(Domain::IPV6, Type::DGRAM, None).err();
    refusal.and_then(|error| error.raw_os_error()) != Some(libc::EAFNOSUPPORT)
}

pub fn open(address: SocketAddr, options: &Options) -> Result<Socket> {
    let kind = socket_type(options);
    let socket = Socket::new(Domain::for_address(address), kind, None).doing(format_args!(
        "open a {} socket for {address}",
        transport_name(options)
    ))?;
    bind_to_interface(&socket, options)?;
    if let Some(duration) = options.busy_poll {
        sockopt::BUSY_POLL
            .set(socket.as_fd(), duration.as_micros() as i32)
            .map_err(|cause| {
                Error::cannot(
                    "turn on busy polling",
                    &cause,
                    "On this kernel it needs CAP_NET_ADMIN. Spinning does not.",
                )
            })?;
    }
    if let Some(name) = &options.congestion {
        socket
            .set_tcp_congestion(name.as_bytes())
            .map_err(|cause| {
                let fix = "net.ipv4.tcp_allowed_congestion_control lists the names that need no \
                           privilege.";
                Error::cannot(
                    format_args!("use the congestion control {name:?}"),
                    &cause,
                    fix,
                )
            })?;
    }
    configure(&socket, address, options).doing("set a socket's options")?;
    if options.request_tos != 0 || options.priority.is_some() {
        mark(socket.as_fd(), options.request_tos, options.priority).map_err(|cause| {
            Error::cannot(
                "set the priority or the DSCP",
                &cause,
                "A priority above 6 needs CAP_NET_ADMIN.",
            )
        })?;
    }
    Ok(socket)
}

/// Sets the TOS and the priority of all that a socket sends.
pub fn mark(fd: BorrowedFd<'_>, tos: u8, priority: Option<u32>) -> io::Result<()> {
    // An IPv4 socket refuses the first, and a dual-stack one needs both.
    let _ = sockopt::V6_TOS.set(fd, tos.into());
    sockopt::V4_TOS.set(fd, tos.into())?;
    // It comes last, because the TOS brings a priority of its own (__ip_sock_set_tos).
    if let Some(priority) = priority {
        sockopt::PRIORITY.set(fd, priority as i32)?;
    }
    Ok(())
}

/// Joins the multicast group that a server is bound to.
fn join(socket: &Socket, group: SocketAddr, options: &Options) -> Result<()> {
    let mut index = None;
    if let Some(name) = &options.interface {
        let link = Netlink::open().and_then(|netlink| netlink.link_named(name));
        index = Some(link.doing("find the interface")?.index);
    }
    let joined = match group {
        SocketAddr::V4(group) => socket.join_multicast_v4_n(
            group.ip(),
            &InterfaceIndexOrAddress::Index(index.unwrap_or(0)),
        ),
        SocketAddr::V6(group) => {
            socket.join_multicast_v6(group.ip(), index.unwrap_or(group.scope_id()))
        }
    };
    joined.map_err(|cause| {
        Error::cannot(
            format_args!("join the group {}", group.ip()),
            &cause,
            &format!("Name an {INTERFACE}."),
        )
    })
}

fn configure(socket: &Socket, address: SocketAddr, options: &Options) -> io::Result<()> {
    let fd = socket.as_fd();
    socket.set_read_timeout(Some(NAP))?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    if options.timestamps {
        sockopt::TIMESTAMP.set(fd, 1)?;
    }
    if options.framing.is_some() {
        socket.set_reuse_address(true)?;
        return socket.set_tcp_nodelay(true);
    }
    // Without CAP_NET_ADMIN the kernel caps these silently. The report gives the size that we
    // really got.
    if sockopt::RECEIVE_BUFFER_FORCE
        .set(fd, UDP_BUFFER_BYTES as i32)
        .is_err()
    {
        socket.set_recv_buffer_size(UDP_BUFFER_BYTES)?;
    }
    enlarge_send_buffer(socket)?;
    // Without these, a datagram that our own qdisc drops looks like a successful send
    // (net/ipv4/udp.c).
    sockopt::V4_RECEIVE_ERRORS.set(fd, 1)?;
    if options.tos {
        sockopt::V4_RECEIVE_TOS.set(fd, 1)?;
    }
    if address.is_ipv6() {
        sockopt::V6_RECEIVE_ERRORS.set(fd, 1)?;
        if options.tos {
            sockopt::V6_RECEIVE_TOS.set(fd, 1)?;
        }
    }
    if options.breaks_echo_loops {
        sockopt::V4_TTL.set(fd, echo_loop::REPLY_TTL.into())?;
        sockopt::V4_RECEIVE_TTL.set(fd, 1)?;
        if address.is_ipv6() {
            sockopt::V6_TTL.set(fd, echo_loop::REPLY_TTL.into())?;
            sockopt::V6_RECEIVE_TTL.set(fd, 1)?;
        }
    }
    Ok(())
}

pub fn enlarge_send_buffer(socket: &Socket) -> io::Result<()> {
    sockopt::SEND_BUFFER_FORCE
        .set(socket.as_fd(), UDP_BUFFER_BYTES as i32)
        .or_else(|_| socket.set_send_buffer_size(UDP_BUFFER_BYTES))
}

/// Binds to a port that the user chose, and that an earlier run may only just have left.
pub fn bind_when_free(socket: &Socket, address: SocketAddr) -> io::Result<()> {
    release::wait_for(libc::EADDRINUSE, PORT_PATIENCE, || {
        socket.bind(&address.into())
    })
}

pub fn bind_error(action: impl std::fmt::Display, cause: &io::Error) -> Error {
    let fix = match cause.raw_os_error() {
        Some(libc::EADDRINUSE) => {
            "Stop the program that holds the port (`ss -tuanp` names it), or choose another port."
        }
        Some(libc::EACCES) => "A port below 1024 needs root or CAP_NET_BIND_SERVICE.",
        Some(libc::EADDRNOTAVAIL) => {
            "No interface of this host has that address: `ip address` lists them."
        }
        _ => "",
    };
    Error::cannot(action, cause, fix)
}

/// Binds a socket for each worker, in worker order, and returns them with the address that they
/// got.
pub fn listen(listen: &Listen, options: &Options) -> Result<(SocketAddr, Vec<Socket>)> {
    let mut address = listen.address;
    if address.ip() == Ipv6Addr::UNSPECIFIED && !has_ipv6() {
        address = (Ipv4Addr::UNSPECIFIED, address.port()).into();
    }
    // Each of several sockets would get its own copy of a multicast request.
    let grouped =
        listen.steer != Steer::Shared && listen.cpus.len() > 1 && !address.ip().is_multicast();
    let mut sockets: Vec<Socket> = Vec::new();
    for _ in &listen.cpus {
        if !grouped && let Some(first) = sockets.first() {
            let shared = first
                .try_clone()
                .doing("share the socket among the workers")?;
            sockets.push(shared);
            continue;
        }
        let socket = open(address, options)?;
        // The first socket gets SO_REUSEPORT only after it is bound. That way a port that another
        // server holds is refused even if that server set the option, and port 0 never picks such a
        // port.
        let bind = || {
            socket.set_reuse_port(!sockets.is_empty())?;
            bind_when_free(&socket, address)?;
            socket.set_reuse_port(grouped)?;
            if options.framing.is_some() {
                socket.listen(i32::MAX)?;
            }
            io::Result::Ok(())
        };
        bind().map_err(|cause| {
            bind_error(
                format_args!("listen on {} {address}", transport_name(options)),
                &cause,
            )
        })?;
        address = local_address(&socket)?;
        if address.ip().is_multicast() {
            join(&socket, address, options)?;
        }
        sockets.push(socket);
    }
    if grouped && listen.steer == Steer::Cpu {
        filter::steer_by_cpu(sockets[0].as_fd(), &listen.pinned_cpus())
            .doing("attach the program that steers by CPU")?;
    }
    Ok((address, sockets))
}

/// Binds a second socket to the port of `listener`, which allows that only for the moment.
pub fn bind_beside(listener: &Socket, address: SocketAddr, options: &Options) -> Option<Socket> {
    let socket = open(address, options).ok()?;
    let share = |allowed| {
        listener
            .set_reuse_port(allowed)
            .and(socket.set_reuse_port(allowed))
    };
    let bound = share(true).and_then(|()| socket.bind(&address.into()));
    // The same calls have just worked, and a socket that is bound must not be dropped with requests
    // in it.
    let _ = share(false);
    bound.ok().map(|()| socket)
}

/// Lets a socket bind to `source`. IPv6 doesn't count a local route's addresses as the host's own
/// there (`ipv6_chk_addr`), although it delivers to them.
pub fn allow_source(socket: &Socket, source: IpAddr) -> io::Result<()> {
    if source.is_ipv6() && !source.is_unspecified() {
        socket.set_freebind_v6(true)?;
    }
    Ok(())
}

/// Binds a client's socket, unless the kernel is to pick both its address and its port.
pub fn bind_source(socket: &Socket, source: SocketAddr) -> io::Result<()> {
    if source.ip().is_unspecified() && source.port() == 0 {
        return Ok(());
    }
    allow_source(socket, source.ip())?;
    socket.bind(&source.into())
}

pub fn source_error(source: SocketAddr, cause: &io::Error) -> Error {
    if source.ip().is_unspecified() {
        bind_error(format_args!("use source port {}", source.port()), cause)
    } else {
        bind_error(format_args!("send from {source}"), cause)
    }
}

/// Opens one flow's socket and connects it to the target.
pub fn connect(flows: &Flows, flow: usize, options: &Options) -> Result<Socket> {
    let target = flows.target;
    let source = flows.source(flow);
    let socket = open(target, options)?;
    let bound = if source.port() != 0 || target.ip().is_multicast() {
        allow_source(&socket, source.ip()).and_then(|()| bind_when_free(&socket, source))
    } else {
        bind_source(&socket, source)
    };
    bound.map_err(|cause| source_error(source, &cause))?;
    if source.port() != 0 {
        // A normal close would keep the port in TIME_WAIT, and the next run from using it.
        socket
            .set_linger(Some(Duration::ZERO))
            .doing("set a socket's options")?;
    }
    if target.ip().is_multicast() {
        let ttl = options.multicast_ttl.into();
        let set = if target.is_ipv4() {
            socket.set_multicast_ttl_v4(ttl)
        } else {
            socket.set_multicast_hops_v6(ttl)
        };
        set.doing("set the multicast TTL")?;
        // It stays unconnected, since each member answers from its own address.
        return Ok(socket);
    }
    let connected = match options.framing {
        Some(_) => socket.connect_timeout(&target.into(), flows.connect_timeout),
        None => socket.connect(&target.into()),
    };
    connected.map_err(|cause| connect_error(source.ip(), target, &cause, options))?;
    // With nothing on a local port, the kernel may pick that very port as the source, and we would
    // time ourselves.
    if local_address(&socket)? == target {
        let message =
            format!("nothing listens on {target}: the port was free to be our own source port.");
        return Err(Error::new(ErrorKind::Unreachable, message));
    }
    Ok(socket)
}

/// `source` is unspecified if the kernel picked it.
pub fn connect_error(
    source: IpAddr,
    target: SocketAddr,
    cause: &io::Error,
    options: &Options,
) -> Error {
    if !source.is_unspecified() && cause.kind() == io::ErrorKind::TimedOut {
        return Error::new(
            ErrorKind::NoWayBack,
            format!("{target} did not answer a connection from {source}."),
        );
    }
    let (kind, fix) = match cause.kind() {
        io::ErrorKind::ConnectionRefused => (
            ErrorKind::Unreachable,
            "Nothing listens on that TCP port: check the port, and that the server uses TCP.",
        ),
        io::ErrorKind::TimedOut => (
            ErrorKind::Unreachable,
            "Check the address, and any firewall on the way.",
        ),
        io::ErrorKind::AddrNotAvailable | io::ErrorKind::WouldBlock => (
            ErrorKind::Failed,
            "No source port is free: use fewer flows, or widen net.ipv4.ip_local_port_range.",
        ),
        _ => (
            ErrorKind::Unreachable,
            "Check the address, and this host's routes.",
        ),
    };
    Error::cannot(
        format_args!("connect to {target} over {}", transport_name(options)),
        cause,
        fix,
    )
    .with_kind(kind)
}

/// Whether its packets come from a device queue that can be busy-polled.
pub fn has_napi(socket: &Socket) -> bool {
    sockopt::INCOMING_NAPI_ID
        .get(socket.as_fd())
        .is_ok_and(|id| id != 0)
}

/// Fills in what the kernel knows about how packets reach `socket`.
pub fn describe(socket: &Socket, report: &mut Report) {
    report.can_busy_poll |= has_napi(socket);
    report.incoming_cpu = sockopt::INCOMING_CPU
        .get(socket.as_fd())
        .ok()
        .and_then(|cpu| cpu.try_into().ok());
    report.receive_buffer_bytes = socket.recv_buffer_size().ok();
    report.congestion = socket.tcp_congestion().ok().map(|name| {
        String::from_utf8_lossy(&name)
            .trim_end_matches('\0')
            .to_owned()
    });
}

pub fn interface_error(name: &str, cause: &io::Error) -> Error {
    Error::cannot(
        format_args!("use interface {name:?}"),
        cause,
        "`ip link` lists the interfaces.",
    )
}

pub fn bind_to_interface(socket: &Socket, options: &Options) -> Result<()> {
    if let Some(name) = &options.interface {
        // The kernel would cut a long name short, and take an empty one as "any interface".
        let bound = match name.len() {
            1..libc::IFNAMSIZ => socket.bind_device(Some(name.as_bytes())),
            _ => Err(io::Error::from_raw_os_error(libc::ENODEV)),
        };
        bound.map_err(|cause| interface_error(name, &cause))?;
    }
    Ok(())
}
