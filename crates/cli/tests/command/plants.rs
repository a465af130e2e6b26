//! Ways to make a kernel drop a known number of packets. Each has its own port or address, so they
//! can be mixed.

use std::net::UdpSocket;

use shortwire_testbed::{Bed, CLIENT_IP, Host, Process, SERVER_IP, require};

use crate::support::python;

pub const SERVER_MAC: &str = "02:00:00:00:00:02";

/// Sends `count` frames or datagrams, slowly enough for no queue to overflow.
const SENDER: &str = r#"
import socket, struct, sys, time
def checksum(data):
    total = sum(struct.unpack('!%dH' % (len(data) // 2), data))
    while total >> 16: total = (total & 0xffff) + (total >> 16)
    return ~total & 0xffff
def udp(port, payload=b'ping', check=0):
    return struct.pack('!4H', 40000, port, 8 + len(payload), check) + payload
def syn(port, n):
    header = struct.pack('!HHIIBBHHH', 20000 + n % 20000, port, 1, 0, 0x50, 2, 1000, 0, 0)
    addresses = socket.inet_aton('198.18.1.1') + socket.inet_aton('198.18.1.2')
    pseudo = addresses + struct.pack('!HH', 6, 20)
    return header[:16] + struct.pack('!H', checksum(pseudo + header)) + header[18:]
link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
def frame(body, to='198.18.1.2', source='198.18.1.1', mac='02:00:00:00:00:02',
          protocol=17, id=0, flags=0, longer=0, damage=0):
    header = struct.pack('!BBHHHBBH', 0x45, 0, 20 + len(body) + longer, id, flags, 64, protocol, 0)
    header += socket.inet_aton(source) + socket.inet_aton(to)
    header = header[:10] + struct.pack('!H', checksum(header) ^ damage) + header[12:]
    ethernet = bytes.fromhex(mac.replace(':', '') + '020000000001' + '0800')
    try: link.sendto(ethernet + header + body, ('eth0', 0))
    except OSError: pass
shared = socket.socket(type=socket.SOCK_DGRAM)
shared.setblocking(False)
def send(to, port, through=shared):
    try: through.sendto(b'ping', (to, port))
    except OSError: pass
small = socket.socket(type=socket.SOCK_DGRAM)
small.setblocking(False)
small.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
def from_port(port):
    fresh = socket.socket(type=socket.SOCK_DGRAM)
    fresh.bind(('', port))
    return fresh
"#;

/// Runs the Python expression `action` `count` times in `host`, with `n` counting up.
pub fn fire(host: &Host, action: &str, count: u64) {
    let program = format!(
        "{SENDER}\nfor n in range({count}):\n    {action}\n    if n % 50 == 0: time.sleep(0.001)"
    );
    host.must(&python(&program));
}

pub struct Plant {
    pub name: &'static str,
    /// A shell script for the server's namespace.
    setup: &'static str,
    /// For [`fire`]. The server runs it if it calls `send`, and otherwise the client.
    action: &'static str,
    pub id: &'static str,
    /// Words that the finding has.
    pub says: &'static str,
    /// The finding's id without root, where some counter has the drop.
    pub unprivileged_id: Option<&'static str>,
}

const fn plant(
    name: &'static str,
    setup: &'static str,
    action: &'static str,
    id: &'static str,
    says: &'static str,
) -> Plant {
    Plant {
        name,
        setup,
        action,
        id,
        says,
        unprivileged_id: Some(id),
    }
}

impl Plant {
    const fn without_root(self, unprivileged_id: Option<&'static str>) -> Self {
        Self {
            unprivileged_id,
            ..self
        }
    }

    pub fn set_up(&self, bed: &Bed) {
        bed.server
            .must(&format!("sh -ec {}", shlex::try_quote(self.setup).unwrap()));
    }

    pub fn fire(&self, bed: &Bed, count: u64) {
        fire(
            if self.action.starts_with("send") {
                &bed.server
            } else {
                &bed.client
            },
            self.action,
            count,
        );
    }
}

const UNEXPLAINED: Option<&str> = Some("unexplained-loss");

pub const PLANTS: [Plant; 27] = [
    plant(
        "a rule without a counter",
        "nft add rule inet t input udp dport 5001 drop",
        "frame(udp(5001))",
        "firewall-drop",
        "port 5001",
    )
    .without_root(UNEXPLAINED),
    plant(
        "a rule with a counter",
        "nft add rule inet t prerouting udp dport 5002 counter drop",
        "frame(udp(5002))",
        "firewall-drop",
        "inet t prerouting",
    )
    .without_root(UNEXPLAINED),
    plant(
        "an older iptables rule",
        "iptables-legacy -A INPUT -p udp --dport 5003 -j DROP",
        "frame(udp(5003))",
        "firewall-drop",
        "iptable_filter",
    )
    .without_root(UNEXPLAINED),
    plant(
        "a rule on the way out",
        "nft add rule inet t output udp dport 7001 drop",
        "send('198.18.1.1', 7001)",
        "firewall-drop",
        "inet t output",
    )
    .without_root(UNEXPLAINED),
    plant(
        "a queue with no reader",
        "iptables-nft -A INPUT -p udp --dport 5004 -j NFQUEUE --queue-num 7",
        "frame(udp(5004))",
        "nfqueue-drop",
        "NFQUEUE 7 has no reader",
    )
    .without_root(UNEXPLAINED),
    plant(
        "the same in older iptables",
        "iptables-legacy -A INPUT -p udp --dport 5005 -j NFQUEUE --queue-num 8",
        "frame(udp(5005))",
        "nfqueue-drop",
        "NFQUEUE 8 has no reader",
    )
    .without_root(UNEXPLAINED),
    plant(
        "NAT onto one port",
        "nft add rule ip nat out udp dport 7002 snat to 198.18.1.2:30000",
        "send('198.18.1.1', 7002, from_port(10000 + n))",
        "nat-exhausted",
        "NAT has run out of ports",
    ),
    plant(
        "a closed UDP port",
        "",
        "frame(udp(6001))",
        "no-listener",
        "port 6001",
    ),
    plant(
        "a closed TCP port",
        "",
        "frame(syn(6002, n), protocol=6)",
        "no-listener",
        "port 6002",
    )
    .without_root(None),
    plant(
        "a full receive buffer",
        "",
        "frame(udp(5100))",
        "socket-buffer-overflow",
        "0.0.0.0:5100 of python3",
    ),
    plant(
        "a socket filter",
        "",
        "frame(udp(5101))",
        "kernel-drop",
        "a filter on it",
    ),
    plant(
        "a bad UDP checksum",
        "",
        "frame(udp(5006, check=1))",
        "kernel-drop",
        "bad checksum",
    ),
    plant(
        "a bad IP checksum",
        "",
        "frame(udp(5006), damage=1)",
        "kernel-drop",
        "damaged",
    ),
    plant(
        "a packet that is cut short",
        "",
        "frame(udp(5006), longer=200)",
        "kernel-drop",
        "cut short",
    ),
    plant(
        "a stale MAC address",
        "",
        "frame(udp(5006), mac='02:00:00:00:00:99')",
        "wrong-mac",
        "another host's MAC",
    ),
    plant(
        "forwarding off",
        "",
        "frame(udp(53), to='198.18.9.9')",
        "forwarding-off",
        "forwarding is off",
    ),
    plant(
        "first fragments alone",
        "",
        "frame(udp(5006, bytes(8)), id=n, flags=0x2000)",
        "reassembly-failed",
        "Reassembly failed",
    ),
    plant(
        "source validation",
        "echo 1 > /proc/sys/net/ipv4/conf/eth0/rp_filter",
        "frame(udp(5006), source='198.19.0.1')",
        "kernel-drop",
        "rp_filter",
    ),
    plant(
        "our own address as the source",
        "",
        "frame(udp(5006), source='198.18.1.2')",
        "kernel-drop",
        "",
    )
    .without_root(UNEXPLAINED),
    plant(
        "an unknown protocol",
        "",
        "frame(bytes(20), protocol=253)",
        "kernel-drop",
        "IP protocol",
    ),
    plant(
        "an IPsec policy",
        "ip xfrm policy add dir in src 0.0.0.0/0 dst 0.0.0.0/0 \
         proto udp dport 5007 action block",
        "frame(udp(5007))",
        "kernel-drop",
        "IPsec",
    ),
    plant(
        "a tc filter",
        "tc qdisc add dev eth0 clsact; tc filter add dev eth0 ingress protocol ip bpf \
         da bytecode '4,40 0 0 36,21 0 1 5008,6 0 0 2,6 0 0 0'",
        "frame(udp(5008))",
        "kernel-drop",
        "tc filter",
    ),
    plant(
        "a frame beyond the MTU",
        "",
        "frame(udp(5006, bytes(2000)))",
        "nic-drop",
        "eth0",
    ),
    plant(
        "no route",
        "",
        "send('203.0.113.1', 53)",
        "kernel-drop",
        "no route",
    ),
    plant(
        "a dead neighbour",
        "echo 0 > /proc/sys/net/ipv4/neigh/eth0/unres_qlen_bytes",
        "send('198.18.1.77', 53)",
        "dead-neighbour",
        "198.18.1.77",
    )
    .without_root(None),
    plant(
        "a qdisc with no room",
        "tc qdisc add dev full root pfifo limit 0",
        "send('198.18.3.2', 53)",
        "qdisc-drop",
        "pfifo qdisc of full",
    ),
    plant(
        "a send buffer behind a shaper",
        "tc qdisc add dev slow root tbf rate 8bit burst 100 limit 10m",
        "send('198.18.4.2', 53, small)",
        "send-buffer-full",
        "send buffer",
    ),
];

/// Reads ports 5001 to 5008, never reads 5100, and filters everything out at 5101.
const LISTENERS: &str = "
import ctypes, select, socket, struct
def on(port):
    s = socket.socket(type=socket.SOCK_DGRAM)
    s.bind(('', port))
    return s
healthy, full, filtered = [on(port) for port in range(5001, 5009)], on(5100), on(5101)
full.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
for s in healthy: s.setsockopt(socket.SOL_SOCKET, 33, 8 << 20)
refuse = ctypes.create_string_buffer(struct.pack('HBBI', 6, 0, 0, 0))
filtered.setsockopt(socket.SOL_SOCKET, 26, struct.pack('HP', 1, ctypes.addressof(refuse)))
print('ready')
while True:
    for s in select.select(healthy, [], [])[0]: s.recv(9999)";

/// A lab in which every plant can be set up.
pub struct Garden {
    _listeners: Process,
    _sink: UdpSocket,
    pub bed: Bed,
}

impl Garden {
    pub fn new() -> Option<Self> {
        let bed = Bed::new()
            .filter(|_| require(&["python3", "nft", "iptables-nft", "iptables-legacy", "tc"]))?;
        bed.client
            .must("ip link set eth0 address 02:00:00:00:00:01 mtu 9000");
        bed.server.must(&format!(
            "sh -ec 'ip link set eth0 address {SERVER_MAC}
             ip neighbour add {CLIENT_IP} lladdr 02:00:00:00:00:01 dev eth0
             for chain in prerouting input output; do
               nft \"table inet t {{ chain $chain {{ type filter hook $chain priority 0; }}; }}\"
             done
             nft \"table ip nat {{ chain out {{ type nat hook postrouting priority 100; }}; }}\"
             echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6
             for pair in full:3 slow:4; do
               name=${{pair%:*}} net=198.18.${{pair#*:}}
               ip link add $name up type veth peer name $name-end
               ip link set $name-end up
               ip address add $net.1/24 dev $name
               ip neighbour add $net.2 lladdr 02:00:00:00:00:09 dev $name
             done'"
        ));
        bed.client.must(&format!(
            "ip neighbour add {SERVER_IP} lladdr {SERVER_MAC} dev eth0"
        ));
        let mut listeners = bed.server.spawn(&python(LISTENERS));
        listeners.wait_for_output("ready");
        let sink = bed
            .client
            .enter(|| UdpSocket::bind("0.0.0.0:7002").unwrap());
        Some(Self {
            _listeners: listeners,
            _sink: sink,
            bed,
        })
    }

    pub fn send_healthy_traffic(&self, count: u64) {
        fire(&self.bed.client, "frame(udp(5006))", count);
    }
}
