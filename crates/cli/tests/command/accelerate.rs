//! `accelerate`: what a program sees under it, and what happens when something ends or stalls.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;
use shortwire_testbed::{
    Bed, CLIENT_IP, Guest, Host, Process, SERVER_IP, Signal, VIRTIO_IP, assert_timing,
    despite_steal, require, wait_for,
};

use crate::support::*;

pub const ECHO: &str = "import os, socket, sys
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind(('', 7000))
print('ready', flush=True)
while True: s.sendto(*s.recvfrom(2000))";

/// A program under `accelerate` on the server's host.
pub struct Accelerated {
    pub process: Process,
    folder: Folder,
}

/// What goes before a command, to run it accelerated and save the document in `folder`.
pub fn launcher(folder: &Folder, flags: &str) -> String {
    format!(
        "{SHORTWIRE} accelerate --interface eth0 --out {} {flags} --",
        folder.path("out.json").display()
    )
}

/// The helper writes it once the program has ended.
pub fn saved(folder: &Folder) -> Value {
    wait_for("the document", || {
        serde_json::from_slice(&fs::read(folder.path("out.json")).ok()?).ok()
    })
}

pub fn total(document: &Value, count: &str) -> u64 {
    document["sockets"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|socket| socket[count].as_u64())
        .sum()
}

pub fn is_accelerated(host: &Host) -> bool {
    host.must("cat /proc/net/unix")
        .contains("@shortwire-accelerated-")
}

pub fn await_acceleration(host: &Host) {
    wait_for("acceleration", || is_accelerated(host).then_some(()));
}

pub fn echoes(bed: &Bed, flags: &str) -> Value {
    run_in(
        &bed.client,
        &format!("load {SERVER_IP}:7000 --protocol echo --warmup 0 {flags}"),
    )
}

/// Sends 200 requests, which must all be answered, and returns how many the server's kernel saw.
pub fn seen_by_kernel(bed: &Bed) -> u64 {
    let before = bed.server.protocol_counter("UdpInDatagrams");
    assert_all_answered(&echoes(bed, "--flows 16 --rate 2k --count 200"), 200);
    bed.server.protocol_counter("UdpInDatagrams") - before
}

impl Accelerated {
    pub fn start(bed: &Bed, flags: &str, line: &str) -> Self {
        let folder = Folder::new();
        let process = bed
            .server
            .spawn(&format!("{} {line}", launcher(&folder, flags)));
        bed.server.wait_for_port(7000);
        Self { process, folder }
    }

    pub fn echo(bed: &Bed, flags: &str) -> Self {
        Self::start(bed, flags, &python(ECHO))
    }

    pub fn stop(self) -> Value {
        drop(self.process);
        saved(&self.folder)
    }
}

pub fn bed() -> Option<Bed> {
    Bed::new().filter(|_| require(&["python3"]))
}

fn has_xdp(host: &Host) -> bool {
    host.must("ip link show eth0").contains("xdp")
}

/// The processes in a host's namespace that have this name.
fn processes(host: &Host, name: &str) -> Vec<String> {
    let found = Process::spawn(&format!(
        "pgrep --ns {} --nslist net -x {name} -r R,S,D",
        host.pid()
    ))
    .finish();
    found.stdout.lines().map(String::from).collect()
}

fn kill(pid: &str) {
    Process::spawn(&format!("kill -9 {pid}"))
        .finish()
        .expect_status(0);
}

#[test]
fn a_seeded_script_of_socket_calls_gives_the_same_results() {
    let Some(bed) = Bed::new().filter(|_| require(&["cc"])) else {
        return;
    };
    let folder = Folder::new();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/calls.c");
    let calls = folder.path("calls").display().to_string();
    for (build, runs) in [
        ("-U_FORTIFY_SOURCE", [(1, ""), (2, "--spin")]),
        ("-D_FORTIFY_SOURCE=2", [(3, ""), (4, "--xdp-mode generic")]),
    ] {
        folder.must(&format!("cc -O2 {build} -o calls {source}"));
        assert_eq!(
            fs::read(&calls)
                .unwrap()
                .windows(10)
                .any(|name| name == b"__recv_chk"),
            build.starts_with("-D")
        );
        for (seed, flags) in runs {
            let script = format!("{calls} {seed} 4000 /proc/{}/ns/net", bed.client.pid());
            let expected = bed.server.must(&script);
            let flags = format!("--port 7000,7001,7002,7003,7004,7005 {flags}");
            // After a long pause the helper hands datagrams back, and may change their order.
            despite_steal(|| {
                let found = bed
                    .server
                    .must(&format!("{} {script}", launcher(&folder, &flags)));
                for (found, expected) in found.lines().zip(expected.lines()) {
                    assert_timing!(found == expected, "with seed {seed}:\n{found}\n{expected}");
                }
                assert!(found.ends_with("done\n"));
                let document = saved(&folder);
                for socket in &document["sockets"].as_array().unwrap()[..6] {
                    assert_timing!(
                        number(&socket["received"]) > 20 && number(&socket["sent"]) > 5,
                        "{document:#}"
                    );
                }
            });
        }
    }
}

#[test]
fn the_program_keeps_the_process_id_the_streams_and_the_exit_status() {
    let Some(bed) = bed() else { return };
    let folder = Folder::new();
    let process = bed.server.spawn(&format!(
        "{} sh -c 'echo $$; /bin/true; exit 7'",
        launcher(&folder, "")
    ));
    let pid = process.pid();
    let finished = process.finish().expect_status(7);
    assert_eq!(finished.stdout, format!("{pid}\n"));
    assert_mentions(
        &finished.stderr,
        &["sh was not accelerated", "no UDP socket"],
    );
    assert!(!has_xdp(&bed.server));
}

#[test]
fn what_cannot_work_is_refused_before_the_program_runs() {
    let Some(bed) = bed() else { return };
    bed.server.must("ip link add br0 type bridge");
    for (args, status, says) in [
        ("--interface eth9 -- echo ran", 1, "eth9"),
        ("--interface lo -- echo ran", 1, "Ethernet"),
        ("--interface br0 -- echo ran", 1, "bridge"),
        (
            "--interface eth0 --zero-copy -- echo ran",
            1,
            "no zero-copy mode",
        ),
        ("--interface eth0 --port 0 -- echo ran", 2, "--port"),
        ("--interface eth0 --out - -- echo ran", 2, "stdout"),
        ("--interface eth0 -- no-such-program", 2, "not on the PATH"),
    ] {
        let finished = bed
            .server
            .run(&format!("{SHORTWIRE} accelerate {args}"))
            .expect_status(status);
        assert_mentions(&finished.stderr, &[says]);
        assert!(
            finished.stdout.is_empty() && !has_xdp(&bed.server),
            "{args}"
        );
    }
    let _owner = Server::start_in(&bed.server, "--io xdp --interface eth0");
    let finished = bed.server.run(&format!(
        "{SHORTWIRE} accelerate --interface eth0 -- echo ran"
    ));
    assert_mentions(&finished.expect_status(1).stderr, &["never replaces"]);
}

#[test]
fn an_idle_program_sleeps_and_other_commands_say_that_they_cannot_see_in() {
    let Some(bed) = bed() else { return };
    let server = Accelerated::echo(&bed, "");
    await_acceleration(&bed.server);
    let before = server.process.status_field("voluntary_ctxt_switches");
    sleep(Duration::from_millis(300));
    assert_eq!(
        server.process.status_field("voluntary_ctxt_switches"),
        before
    );

    let _load = bed.client.spawn(&format!(
        "{SHORTWIRE} load {SERVER_IP}:7000 --protocol echo --rate 2k --duration 1m"
    ));
    let doctor = run_in(&bed.server, "doctor --duration 500ms");
    assert_mentions(
        &doctor["notes"].to_string(),
        &["0.0.0.0:7000 past the kernel"],
    );
    assert_eq!(doctor["lost"]["total"], 0, "{doctor:#}");
    let top = bed
        .server
        .must(&format!("{SHORTWIRE} top --count 1 --interval 200ms"));
    assert_mentions(&top, &["accelerated"]);
    let explained = bed
        .server
        .run(&format!("{SHORTWIRE} explain --port 7000 --duration 200ms"));
    assert_mentions(
        &explained.expect_status(1).stderr,
        &["cannot see into port 7000"],
    );
}

#[test]
fn after_kill_9_nothing_stays_attached_and_a_new_server_answers() {
    let Some(bed) = bed() else { return };
    let _load = bed.client.spawn(&format!(
        "{SHORTWIRE} load {SERVER_IP}:7000 --protocol echo --rate 2k --duration 1m"
    ));
    let first = Accelerated::echo(&bed, "");
    await_acceleration(&bed.server);
    first.process.signal(Signal::KILL);
    // The next one starts while the first one's helper may still be there.
    let folder = first.folder;
    first.process.finish();
    let second = Accelerated::echo(&bed, "");
    assert_eq!(saved(&folder)["kind"], "accelerate");
    await_acceleration(&bed.server);
    assert_eq!(seen_by_kernel(&bed), 0);

    let helpers = wait_for("one helper", || {
        Some(processes(&bed.server, "shortwire")).filter(|found| found.len() == 1)
    });
    kill(&helpers[0]);
    wait_for("the end of the XDP program", || {
        (!has_xdp(&bed.server)).then_some(())
    });
    assert!(seen_by_kernel(&bed) >= 200);
    // The library lets go of the queues too, although its program goes on.
    bed.server
        .must(&format!("{SHORTWIRE} accelerate --interface eth0 -- true"));
    drop(second);
}

#[test]
fn the_flows_of_a_killed_worker_go_to_the_others() {
    let Some(bed) = bed() else { return };
    let program = "import os, socket
is_parent = os.fork()
s = socket.socket(type=socket.SOCK_DGRAM)
s.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
s.bind(('', 7000))
if not is_parent: print('worker', os.getpid(), flush=True)
while True: s.sendto(*s.recvfrom(2000))";
    let mut server = Accelerated::start(&bed, "", &python(program));
    let worker = server.process.wait_for_output("worker ");
    await_acceleration(&bed.server);
    let load = bed.client.spawn(&format!(
        "{SHORTWIRE} load {SERVER_IP}:7000 --protocol echo --flows 32 --rate 2k --duration 1s"
    ));
    sleep(Duration::from_millis(400));
    kill(&worker);
    load.finish();
    await_acceleration(&bed.server);
    assert_eq!(seen_by_kernel(&bed), 0);
    let document = server.stop();
    assert!(
        document["sockets"]
            .as_array()
            .unwrap()
            .iter()
            .all(|socket| number(&socket["received"]) > 0),
        "{document:#}"
    );
}

#[test]
fn a_program_that_stops_reading_through_the_library_loses_nothing() {
    let Some(bed) = bed() else { return };
    // libc's own handle gives its functions, and not the library's.
    let program = "import ctypes, socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind(('', 7000))
for _ in range(50): s.sendto(*s.recvfrom(2000))
libc, data, name = ctypes.CDLL('libc.so.6'), ctypes.create_string_buffer(2000), \
                   ctypes.create_string_buffer(16)
while True:
    size = libc.recvfrom(s.fileno(), data, 2000, 0, name, ctypes.byref(ctypes.c_int(16)))
    libc.sendto(s.fileno(), data, size, 0, name, 16)";
    let server = Accelerated::start(&bed, "", &python(program));
    await_acceleration(&bed.server);
    assert_all_answered(&echoes(&bed, "--rate 400 --count 300 --timeout 3s"), 300);
    let socket = &server.stop()["sockets"][0];
    assert_eq!([&socket["received"], &socket["drops"]], [50, 0]);
    assert_mentions(socket["why_not"].as_str().unwrap(), &["handed back"]);
}

#[test]
fn a_reply_that_waits_for_a_batch_leaves_although_the_program_turns_to_other_things() {
    despite_steal(|| {
        let Some(bed) = bed() else { return };
        let program = "import socket, time
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind(('', 7000))
while True:
    data, peer = s.recvfrom(2000)
    if data == b'wait': time.sleep(0.002)
    else: s.sendto(data, peer)
    if data == b'last': time.sleep(0.08)";
        let _server = Accelerated::start(&bed, "", &python(program));
        await_acceleration(&bed.server);
        let socket = bed
            .client
            .enter(|| udp_to(format!("{SERVER_IP}:7000").parse().unwrap()));
        let ask = |request: &[u8]| {
            for request in [b"wait", request, b"wait"] {
                socket.send(request).unwrap();
            }
            let began = Instant::now();
            socket.recv(&mut [0; 16]).unwrap();
            began.elapsed()
        };
        for _ in 0..50 {
            ask(b"more");
        }
        let took = ask(b"last");
        assert_timing!(took < Duration::from_millis(30), "{took:?}");
    });
}

#[test]
fn a_frame_that_the_kernel_would_drop_never_reaches_the_program() {
    let Some(bed) = bed() else { return };
    let server = Accelerated::echo(&bed, "");
    await_acceleration(&bed.server);
    let mac = bed
        .server
        .must("cat /sys/class/net/eth0/address")
        .trim()
        .replace(':', "");
    bed.client.must(&python(&format!(
        "import socket, struct
s = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
s.bind(('eth0', 0))
def send(source, udp_len=10, checksum=0, damage=0):
    ip = struct.pack('!BBHHHBBH4s4s', 0x45, 0, 30, 0, 0, 64, 17, 0, socket.inet_aton(source), \
         socket.inet_aton('{SERVER_IP}'))
    total = sum(struct.unpack('!10H', ip))
    ip = ip[:10] + struct.pack('!H', (~(total + (total >> 16)) & 0xffff) ^ damage) + ip[12:]
    s.send(bytes.fromhex('{mac}0200000000010800') + ip + struct.pack('!4H', 9, 7000, udp_len, \
         checksum) + b'hi')
for source in ['{SERVER_IP}', '127.0.0.1', '224.0.0.9', '198.18.1.255']: send(source)
for fault in [dict(udp_len=11), dict(checksum=1), dict(damage=1), dict()]: send('{CLIENT_IP}', \
         **fault)"
    )));
    assert_all_answered(&echoes(&bed, "--rate 1k --count 1"), 1);
    let socket = &server.stop()["sockets"][0];
    assert_eq!([&socket["received"], &socket["bad_frames"]], [2, 7]);
}

#[test]
fn a_group_is_received_past_the_kernel_until_another_process_shares_the_port() {
    let Some(bed) = bed() else { return };
    let receiver = python(&format!(
        "import socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
s.bind(('239.1.2.3', 7000))
s.setsockopt(socket.SOL_IP, socket.IP_ADD_MEMBERSHIP, socket.inet_aton('239.1.2.3') + \
         socket.inet_aton('{SERVER_IP}'))
print('joined', flush=True)
while True: print('got', s.recv(99).decode(), flush=True)"
    ));
    bed.client.must("ip route add 239.0.0.0/8 dev eth0");
    let send = |text: &str| {
        bed.client.enter(|| {
            udp_to("239.1.2.3:7000".parse().unwrap())
                .send(text.as_bytes())
                .unwrap()
        })
    };
    let mut first = Accelerated::start(&bed, "", &receiver);
    await_acceleration(&bed.server);
    send("one");
    first.process.wait_for_output("got one");

    let mut second = bed.server.spawn(&receiver);
    second.wait_for_output("joined");
    wait_for("the kernel's turn", || {
        (!is_accelerated(&bed.server)).then_some(())
    });
    send("two");
    first.process.wait_for_output("got two");
    second.wait_for_output("got two");
    let socket = &first.stop()["sockets"][0];
    assert_eq!([&socket["received"], &socket["through_kernel"]], [1, 1]);
}

#[test]
fn replies_follow_a_gateway_and_a_route_that_changes() {
    let Some(bed) = bed() else { return };
    let far = bed.client.attach(9);
    bed.client.must("sysctl net.ipv4.ip_forward=1");
    bed.server
        .must(&format!("ip route add default via {CLIENT_IP}"));
    let server = Accelerated::echo(&bed, "");
    await_acceleration(&bed.server);
    let ping =
        format!("{SHORTWIRE} ping {SERVER_IP}:7000 --protocol echo --count 100 --warmup 0 --json");
    assert_all_answered(&far.run(&ping).json(), 100);
    bed.server.must("ip route add blackhole 198.18.9.0/24");
    sleep(Duration::from_millis(100));
    assert_eq!(
        far.run(&format!("{ping} --count 1 --timeout 200ms")).json()["counts"]["received"],
        0
    );
    assert!(total(&server.stop(), "sent") > 0);
}

#[test]
fn in_the_guest_every_flow_is_answered_with_fewer_or_more_workers_than_queues() {
    let Some(mut guest) = Guest::boot("6.12", 4, &[SHORTWIRE, "ethtool"]) else {
        return;
    };
    guest.must("ethtool -L eth0 combined 4");
    let through_kernel = |guest: &mut Guest| {
        let counter = guest.must("awk '/^Udp: [0-9]/ { print $2 }' /proc/net/snmp");
        counter.trim().parse::<u64>().unwrap()
    };
    for workers in [1, 4, 6] {
        // The last server has said that it was listening too.
        guest.must(": >/tmp/said");
        guest.must(&format!(
            "shortwire accelerate --interface eth0 --out /tmp/out -- shortwire serve --workers \
             {workers} --cpus none --steer hash --peer-socket off >/dev/null 2>/tmp/said & echo \
             $! >/tmp/server
             until grep -q listening /tmp/said; do kill -0 $! || {{ cat /tmp/said >&2; exit 1; }}; \
             sleep 0.1; done"
        ));
        // Under emulation a worker can take so long that some packets are handed back.
        wait_for("a load of which 90% goes past the kernel", || {
            let before = through_kernel(&mut guest);
            let load = format!(
                "load {VIRTIO_IP} --flows 128 --rate 200 --count 256 --timeout 5s --warmup 0"
            );
            assert_all_answered(&run_in(&guest.outside, &load), 256);
            let seen = through_kernel(&mut guest) - before;
            println!("{workers} workers: the kernel saw {seen} of 256");
            (seen < 26).then_some(())
        });
        let document = guest
            .run(
                "kill $(cat /tmp/server); until [ -s /tmp/out ]; do sleep 0.1; done; cat \
                 /tmp/out; rm /tmp/out",
            )
            .json();
        let sockets = document["sockets"].as_array().unwrap();
        assert_eq!(
            (sockets.len(), number(&document["queues"])),
            // virtio adds a queue for each CPU.
            (workers, 8),
            "{document:#}"
        );
        assert!(
            sockets.iter().all(|socket| number(&socket["received"]) > 0),
            "{document:#}"
        );
    }
}

/// Each part prints what it saw, which must be what the kernel would have shown it.
#[test]
fn rare_turns_of_a_program_go_as_they_do_with_the_kernel() {
    let Some(bed) = bed() else { return };
    let program = format!(
        "import ctypes, os, select, socket, struct, threading, time
libc, home = ctypes.CDLL(None), os.open('/proc/self/ns/net', 0)
libc.setns(os.open('/proc/{pid}/ns/net', 0), 0)
peer = socket.socket(type=socket.SOCK_DGRAM)
raw = socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_UDP)
libc.setns(home, 0)
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind(('', 7000))
def send(): peer.sendto(b'hi', ('{SERVER_IP}', 7000))
def read_late(what, source, meanwhile=lambda: 0):
    threading.Timer(0.03, lambda: (meanwhile(), time.sleep(0.02), send())).start()
    data = ctypes.create_string_buffer(9)
    print(what, libc.recv(source, data, 9, 0))
read_late('first', s.fileno())
time.sleep(0.15)
read_late('setgid', s.fileno(), lambda: os.setgid(0))
events = select.epoll()
events.register(s, select.EPOLLIN)
raw.sendto(struct.pack('!4H', 9, 7000, 8, 1), ('{SERVER_IP}', 0))
print('bad checksum', events.poll(0.03))
s.setblocking(False)
print('empty', libc.recv(s.fileno(), None, 0, 0))
copy = os.dup(s.fileno())
libc.fcntl(copy, 4, 0)
read_late('blocking again', copy)
os.close(copy)
send(), time.sleep(0.01), s.close()
print('closed', events.poll(0))",
        pid = bed.client.pid()
    );
    let folder = Folder::new();
    let expected = "first 2\nsetgid 2\nbad checksum []\nempty -1\nblocking again 2\nclosed []\n";
    for launcher in [String::new(), launcher(&folder, "--port 7000")] {
        assert_eq!(
            bed.server.must(&format!("{launcher} {}", python(&program))),
            expected
        );
    }
}
