//! Every reason that Linux gives for a drop (include/net/dropreason-core.h): its cause, and its
//! meaning in plain words.

use super::Cause::{self, *};

#[rustfmt::skip]
const REASONS: &[(&str, Cause, &str)] = &[
    // Sockets.
    ("NOT_SPECIFIED", Other, "the kernel gave no reason"),
    ("NO_SOCKET", NoListener, "nothing listens on the port"),
    ("SOCKET_CLOSE", Routine, "its socket was closed"),
    ("SOCKET_FILTER", SocketFilter, "a filter on the socket or its cgroup"),
    ("SOCKET_RCVBUFF", ReceiveBuffer, "the socket's receive buffer was full"),
    ("SOCKET_BACKLOG", TcpBuffer, "the socket's backlog was full"),
    ("PROTO_MEM", Memory, "the protocol's memory limit was reached"),
    ("PFMEMALLOC", Memory, "the host was out of memory"),
    ("NOMEM", Memory, "the host was out of memory"),
    ("QUEUE_PURGE", Routine, "its queue was emptied, as when a socket is closed"),
    ("UNIX_DISCONNECT", Routine, "its Unix socket was disconnected"),
    ("UNIX_SKIP_OOB", Routine, "urgent data on a Unix socket was skipped"),
    ("PACKET_SOCK_ERROR", Routine, "a packet capture lost its copy"),
    ("SKB_UCOPY_FAULT", Other, "the sender's memory could not be read"),
    ("SECURITY_HOOK", SocketFilter, "a security module such as SELinux refused it"),
    ("BPF_CGROUP_EGRESS", Other, "a BPF program on the sender's cgroup refused it"),
    // The device.
    ("FULL_RING", Device, "the device's ring was full"),
    ("DEV_READY", Device, "the device was not ready"),
    ("DEV_HDR", Device, "the device's header was not valid"),
    ("HDR_TRUNC", Device, "its header was cut short"),
    ("TAP_FILTER", Device, "a tun or tap device's BPF filter"),
    ("TAP_TXFILTER", Routine, "a tap device did not want that MAC address"),
    ("SKB_CSUM", Device, "its checksum could not be computed"),
    ("SKB_GSO_SEG", Device, "it could not be split into segments"),
    ("SKB_BAD_GSO", Device, "its segmentation data was not valid"),
    ("SKB_RX_HEADROOM", Device, "the driver left too little room before it"),
    ("CPU_BACKLOG", Backlog, "the CPU's backlog was full"),
    ("MACVLAN_BROADCAST_BACKLOG", Other, "a macvlan's queue for broadcasts was full"),
    ("IPVLAN_MULTICAST_BACKLOG", Other, "an ipvlan's queue for multicast was full"),
    ("RECURSION_LIMIT", Other, "virtual devices or redirects form a loop"),
    ("XDP", Xdp, "an XDP program"),
    ("TC_INGRESS", TcIngress, "a tc filter on the way in"),
    ("TC_EGRESS", TcEgress, "a tc filter on the way out"),
    ("TC_COOKIE_ERROR", TcIngress, "a tc action that hardware left unfinished"),
    ("TC_CHAIN_NOTFOUND", TcIngress, "a tc filter jumps to a chain that is missing"),
    ("TC_RECLASSIFY_LOOP", TcIngress, "tc filters form a loop"),
    ("CAKE_FLOOD", Qdisc, "the qdisc took the flow for a flood"),
    ("FQ_BAND_LIMIT", Qdisc, "the qdisc's band was full"),
    ("FQ_HORIZON_LIMIT", Qdisc, "its time to be sent was too far ahead"),
    ("FQ_FLOW_LIMIT", Qdisc, "the flow's share of the qdisc was full"),
    ("DUALPI2_STEP_DROP", Qdisc, "it waited too long in the qdisc"),
    // Links, bridges and tunnels.
    ("OTHERHOST", WrongMac, "it was sent to another MAC address"),
    ("UNHANDLED_PROTO", Stray, "no protocol takes frames of its type"),
    ("UNICAST_IN_L2_MULTICAST", Stray, "a unicast packet came in a broadcast frame"),
    ("MAC_INVALID_SOURCE", Stray, "its source MAC address is not valid"),
    ("MAC_IEEE_MAC_CONTROL", Routine, "a bridge does not forward pause frames"),
    ("LOCAL_MAC", Stray, "it came from this host's own MAC address"),
    ("BRIDGE_INGRESS_STP_STATE", Stray, "the bridge's port is not forwarding"),
    ("NO_TX_TARGET", Stray, "a bridge or tunnel had nowhere to send it"),
    ("VXLAN_NO_REMOTE", Stray, "the VXLAN has no remote end for it"),
    ("VXLAN_INVALID_HDR", Other, "its VXLAN header is not valid"),
    ("VXLAN_VNI_NOT_FOUND", Other, "no VXLAN device has its network id"),
    ("VXLAN_ENTRY_EXISTS", Other, "its MAC address is fixed to another VXLAN peer"),
    ("IP_TUNNEL_ECN", Other, "its tunnel's ECN bits contradict its own"),
    ("TUNNEL_TXINFO", Other, "the tunnel was not told where to send it"),
    ("ARP_PVLAN_DISABLE", Routine, "proxy ARP is off for that request"),
    ("CAN_RX_INVALID_FRAME", Routine, "a CAN frame, which is not IP"),
    ("CANFD_RX_INVALID_FRAME", Routine, "a CAN frame, which is not IP"),
    ("CANXL_RX_INVALID_FRAME", Routine, "a CAN frame, which is not IP"),
    ("NEIGH_FAILED", Neighbour, "the next hop did not answer"),
    ("NEIGH_QUEUEFULL", Neighbour, "too many packets waited for a next hop that did not answer"),
    ("NEIGH_DEAD", Neighbour, "the next hop's entry was deleted"),
    ("NEIGH_CREATEFAIL", NeighbourTable, "the neighbour table was full"),
    ("NEIGH_HH_FILLFAIL", Other, "its link header could not be built"),
    // IP.
    ("NETFILTER_DROP", Firewall, "a firewall rule, or conntrack"),
    ("PKT_TOO_SMALL", Malformed, "it was shorter than its headers say"),
    ("IP_INHDR", Malformed, "its IP header is not valid, or its TTL ran out"),
    ("IP_CSUM", Malformed, "a bad IP header checksum"),
    ("IPV6_BAD_EXTHDR", Malformed, "a bad IPv6 extension header"),
    ("IPV6_TOO_MANY_EXTHDRS", Malformed, "too many IPv6 extension headers"),
    ("INVALID_PROTO", Malformed, "it breaks its protocol's rules"),
    ("UDP_CSUM", Checksum, "a bad checksum"),
    ("TCP_CSUM", Checksum, "a bad checksum"),
    ("ICMP_CSUM", Routine, "an ICMP message with a bad checksum"),
    ("IP_RPFILTER", SourceValidation, "source validation (rp_filter)"),
    ("IP_LOCAL_SOURCE", Other,
        "it came from outside with one of this host's addresses as its source"),
    ("IP_INVALID_SOURCE", Other, "its source address is one that no host can have"),
    ("IP_INVALID_DEST", Other, "its destination address is one that no host can have"),
    ("IP_LOCALNET", Other, "it came from outside with a loopback address"),
    ("IP_INADDRERRORS", NotForwarded, "it was for another host, and forwarding is off"),
    ("IP_INNOROUTES", NoRoute, "no route"),
    ("IP_OUTNOROUTES", NoRoute, "no route"),
    ("IP_NOPROTO", UnknownProtocol, "this host does not speak its IP protocol"),
    ("IPV6DISABLED", Stray, "IPv6 is off on the interface"),
    ("PKT_TOO_BIG", TooBig, "it was larger than the MTU"),
    ("DUP_FRAG", Routine, "a fragment came twice"),
    ("FRAG_REASM_TIMEOUT", Reassembly, "the other fragments did not come in time"),
    ("FRAG_TOO_FAR", Reassembly, "the other fragments came too far apart"),
    ("XFRM_POLICY", Ipsec, "an IPsec policy refused it"),
    ("PSP_INPUT", Other, "it failed a check of PSP encryption"),
    ("PSP_OUTPUT", Other, "it could not be sent with PSP encryption"),
    ("IPV6_NDISC_FRAG", Routine, "a fragmented neighbour discovery message"),
    ("IPV6_NDISC_HOP_LIMIT", Routine, "a neighbour discovery message from another link"),
    ("IPV6_NDISC_BAD_CODE", Routine, "a neighbour discovery message with a bad code"),
    ("IPV6_NDISC_BAD_OPTIONS", Routine, "a neighbour discovery message with bad options"),
    ("IPV6_NDISC_NS_OTHERHOST", Routine, "a neighbour solicitation for another host"),
    // TCP. A segment that it has no use for is routine, and one that must be sent again is not.
    ("TCP_LISTEN_OVERFLOW", AcceptQueue, "the accept queue was full"),
    ("TCP_ZEROWINDOW", TcpBuffer, "the receive window was closed"),
    ("TCP_OFO_DROP", TcpBuffer, "the socket had no room for data that came out of order"),
    ("TCP_OFO_QUEUE_PRUNE", TcpBuffer,
        "the socket gave up data that came out of order, to make room"),
    ("TCP_AUTH_HDR", TcpAuthentication, "its authentication options are not valid"),
    ("TCP_MD5NOTFOUND", TcpAuthentication, "it lacks the MD5 signature"),
    ("TCP_MD5UNEXPECTED", TcpAuthentication, "it has an MD5 signature that nobody expects"),
    ("TCP_MD5FAILURE", TcpAuthentication, "its MD5 signature is wrong"),
    ("TCP_AONOTFOUND", TcpAuthentication, "it lacks the TCP-AO signature"),
    ("TCP_AOUNEXPECTED", TcpAuthentication, "it has a TCP-AO signature that nobody expects"),
    ("TCP_AOKEYNOTFOUND", TcpAuthentication, "its TCP-AO key is unknown"),
    ("TCP_AOFAILURE", TcpAuthentication, "its TCP-AO signature is wrong"),
    ("TCP_MINTTL", TcpAuthentication, "its TTL is below the socket's minimum"),
    ("TCP_RFC7323_TSECR", Other, "it echoes a timestamp that was never sent"),
    ("TCP_FLAGS", Routine, "its flags don't fit the connection's state"),
    ("TCP_ABORT_ON_DATA", Routine, "data came after the socket was closed"),
    ("TCP_OLD_DATA", Routine, "its data had come already"),
    ("TCP_OFOMERGE", Routine, "its data had come already"),
    ("TCP_OLD_SEQUENCE", Routine, "its data had come already, or it is a keepalive"),
    ("TCP_OVERWINDOW", Routine, "it lies beyond the receive window"),
    ("TCP_INVALID_SEQUENCE", Routine, "it lies outside the receive window"),
    ("TCP_INVALID_END_SEQUENCE", Routine, "it ends beyond the receive window"),
    ("TCP_INVALID_ACK_SEQUENCE", Routine, "it belongs to an earlier connection"),
    ("TCP_RFC7323_PAWS", Routine, "its timestamp is older than the last"),
    ("TCP_RFC7323_PAWS_ACK", Routine, "an acknowledgement came out of order"),
    ("TCP_RFC7323_TW_PAWS", Routine, "it belongs to a connection that has ended"),
    ("TCP_RESET", Routine, "a reset"),
    ("TCP_INVALID_SYN", Routine, "a SYN on an open connection"),
    ("TCP_CLOSE", Routine, "its connection had been closed"),
    ("TCP_FASTOPEN", Routine, "a Fast Open request came twice"),
    ("TCP_OLD_ACK", Routine, "it acknowledges nothing new"),
    ("TCP_TOO_OLD_ACK", Routine, "it acknowledges nothing new"),
    ("TCP_ACK_UNSENT_DATA", Routine, "it acknowledges data that was never sent"),
];

struct Place {
    /// The starts of the names of kernel functions.
    prefixes: &'static [&'static str],
    cause: Cause,
    meaning: &'static str,
}

/// Where the kernel gives no reason, the function that dropped the packet may tell.
const PLACES: &[Place] = &[
    Place {
        prefixes: &["nf_queue", "__nf_queue", "nfqnl_", "nf_reinject"],
        cause: Queue,
        meaning: "an NFQUEUE's reader was absent or slow, or refused it",
    },
    Place {
        prefixes: &[
            "ip_defrag",
            "ip_frag_",
            "ip_expire",
            "ipv6_frag_",
            "ip6_frag_",
            "inet_frag_",
        ],
        cause: Reassembly,
        meaning: "its datagram could not be reassembled",
    },
    Place {
        prefixes: &["ip_fragment", "ip_do_fragment", "ip6_fragment"],
        cause: TooBig,
        meaning: "it was larger than the MTU",
    },
    Place {
        prefixes: &["ip_error", "dst_discard", "ip6_pkt_"],
        cause: NoRoute,
        meaning: "its route is of the type blackhole, prohibit or unreachable",
    },
    Place {
        prefixes: &["veth_xdp_"],
        cause: Xdp,
        meaning: "an XDP program",
    },
    Place {
        prefixes: &[
            "veth_",
            "__dev_forward_skb",
            "__dev_queue_xmit",
            "validate_xmit_",
        ],
        cause: Device,
        meaning: "the device was down or full, or its MTU was too small",
    },
    Place {
        prefixes: &["noop_enqueue"],
        cause: Qdisc,
        meaning: "the link was down",
    },
    Place {
        prefixes: &[
            "arp_error_report",
            "ndisc_error_report",
            "__neigh_event_send",
        ],
        cause: Neighbour,
        meaning: "the next hop did not answer",
    },
    Place {
        prefixes: &["br_", "macvlan_", "ipvlan_"],
        cause: Stray,
        meaning: "a bridge had nowhere to send it",
    },
    Place {
        prefixes: &["tcp_", "sk_stream_"],
        cause: Routine,
        meaning: "TCP had no use for it",
    },
    Place {
        prefixes: &[
            "skb_queue_purge",
            "udp_destruct",
            "inet_sock_destruct",
            "skb_release_",
        ],
        cause: Routine,
        meaning: "its socket was closed",
    },
    Place {
        prefixes: &[
            "skb_errqueue_",
            "__skb_tstamp_",
            "ip_icmp_error",
            "ipv6_icmp_error",
        ],
        cause: Routine,
        meaning: "a copy for a socket's error queue",
    },
];

/// Captures and raw sockets get copies, so whatever they drop still reaches its owner.
const COPIES: [&str; 4] = ["packet_", "tpacket_", "raw_", "rawv6_"];

/// The cause of a drop for `reason` in the kernel function `place`, and its meaning where that is
/// known.
pub fn explain(reason: &str, place: Option<&str>) -> (Cause, Option<&'static str>) {
    let is_in = |prefixes: &[&str]| {
        place.is_some_and(|place| prefixes.iter().any(|prefix| place.starts_with(prefix)))
    };
    if is_in(&COPIES) {
        return (Routine, Some("a copy for a packet capture or a raw socket"));
    }
    if reason.starts_with("QDISC_") {
        return (Qdisc, Some("the qdisc was full, or over its rate"));
    }
    if reason == "NOT_SPECIFIED"
        && let Some(known) = PLACES.iter().find(|known| is_in(known.prefixes))
    {
        return (known.cause, Some(known.meaning));
    }
    match REASONS.iter().find(|(name, ..)| *name == reason) {
        Some(&(_, cause, meaning)) => (cause, Some(meaning)),
        None => (Other, None),
    }
}
