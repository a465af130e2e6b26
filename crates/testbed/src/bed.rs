//! Two unnamed network namespaces and a veth pair, with no link to this machine's own network.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::{Finished, Process, command, named_number, require, skip, wait_for, wait_until};

pub const CLIENT_IP: &str = "198.18.1.1";
pub const SERVER_IP: &str = "198.18.1.2";
pub const CLIENT_IPV6: &str = "2001:2:0:1::1";
pub const SERVER_IPV6: &str = "2001:2:0:1::2";

/// One namespace, with its own sysfs. Its end of the pair is `eth0`.
pub struct Host {
    /// Keeps the namespace alive until its input closes, which it also does if the test is killed.
    holder: Child,
}

impl Host {
    pub(crate) fn new() -> Option<Self> {
        let script = "mount -t sysfs sysfs /sys && echo && exec cat";
        let holder = command(&format!("unshare --net --mount sh -c '{script}'"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .ok()?;
        let mut host = Self { holder };
        // The script prints an empty line once the namespace is ready.
        host.holder.stdout.as_mut()?.read_exact(&mut [0]).ok()?;
        Some(host)
    }

    /// A process in this namespace.
    pub fn pid(&self) -> u32 {
        self.holder.id()
    }

    fn inside(&self, line: &str) -> String {
        format!("nsenter --target {} --net --mount {line}", self.holder.id())
    }

    pub fn command(&self, line: &str) -> Command {
        command(&self.inside(line))
    }

    pub fn spawn(&self, line: &str) -> Process {
        Process::spawn(&self.inside(line))
    }

    pub fn run(&self, line: &str) -> Finished {
        self.spawn(line).finish()
    }

    /// Runs a command that must succeed, and returns its output.
    #[track_caller]
    pub fn must(&self, line: &str) -> String {
        self.run(line).expect_status(0).stdout
    }

    /// Runs `work` on a thread in this namespace. Sockets and threads that it creates stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/proc/{}/ns/net", self.holder.id())).unwrap();
        let inside = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        std::thread::scope(|scope| {
            scope
                .spawn(inside)
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// A new host at 198.18.`subnet`.2, whose default route leads to this one.
    pub fn attach(&self, subnet: u8) -> Host {
        let other = Host::new().unwrap();
        let network = format!("198.18.{subnet}");
        self.must(&format!(
            "sh -ec 'ip link add to{subnet} up type veth peer name eth0 netns {}
             ip address add {network}.1/24 dev to{subnet}'",
            other.pid()
        ));
        other.must(&format!(
            "sh -ec 'ip link set lo up
             ip link set eth0 up
             ip address add {network}.2/24 dev eth0
             ip route add default via {network}.1'"
        ));
        self.wait_for_link(&format!("to{subnet}"));
        other.wait_for_link("eth0");
        other
    }

    fn wait_for_link(&self, link: &str) {
        let show = format!("ip link show {link}");
        wait_until("the link", || self.must(&show).contains("state UP"));
    }

    /// One of `eth0`'s counters, such as `tx_packets`.
    pub fn link_counter(&self, name: &str) -> u64 {
        self.must(&format!("cat /sys/class/net/eth0/statistics/{name}"))
            .trim()
            .parse()
            .unwrap()
    }

    /// The same, once it stands still. A new link's last multicast report can be some ticks late.
    pub fn settled_link_counter(&self, name: &str) -> u64 {
        wait_for("a quiet link", || {
            let count = self.link_counter(name);
            std::thread::sleep(Duration::from_millis(200));
            (self.link_counter(name) == count).then_some(count)
        })
    }

    /// One of the kernel's protocol counters by its `nstat` name, such as `UdpNoPorts`.
    pub fn protocol_counter(&self, name: &str) -> u64 {
        let output = self.must(&format!("nstat --ignore --noupdate --zeros {name}"));
        named_number(&output, name, "").expect(name)
    }

    /// Waits until a UDP or TCP socket listens on `port`.
    pub fn wait_for_port(&self, port: u16) {
        let list = format!("ss -Htuln sport = {port}");
        wait_until(&format!("port {port}"), || !self.must(&list).is_empty());
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.holder.wait();
    }
}

pub struct Bed {
    pub client: Host,
    pub server: Host,
}

impl Bed {
    /// `None`, reported as a skip, where the bed can't be built.
    pub fn new() -> Option<Self> {
        Self::with_queues(1)
    }

    pub fn with_queues(queues: usize) -> Option<Self> {
        if !require(&["ip", "ethtool", "unshare", "nsenter"]) {
            return None;
        }
        let Some((client, server)) = Host::new().zip(Host::new()) else {
            skip("network namespaces need root");
            return None;
        };
        let queues = format!("numrxqueues {queues} numtxqueues {queues}");
        client.must(&format!(
            "ip link add eth0 {queues} type veth peer name eth0 {queues} netns {}",
            server.holder.id()
        ));
        for (host, ip, ipv6) in [
            (&client, CLIENT_IP, CLIENT_IPV6),
            (&server, SERVER_IP, SERVER_IPV6),
        ] {
            // IPv6 must not blur the packet counters. With no link-local address it sends no router
            // solicitations. Its multicast reports would go on for a second, so the interval
            // between them is cut to 1 ms.
            host.must(&format!(
                "sh -ec 'ethtool -K eth0 tso off tx-udp-segmentation off
                 ip link set eth0 addrgenmode none
                 echo 1 > /proc/sys/net/ipv6/conf/eth0/mldv2_unsolicited_report_interval
                 ip link set lo up
                 ip link set eth0 up
                 ip address add {ip}/24 dev eth0
                 ip address add {ipv6}/64 dev eth0 nodad'"
            ));
        }
        let bed = Self { client, server };
        bed.wait_for_link();
        Some(bed)
    }

    pub fn wait_for_link(&self) {
        self.client.wait_for_link("eth0");
        self.server.wait_for_link("eth0");
    }
}
