//! `accelerate` under programs that we didn't write, and under those that it can't get into.

use std::collections::BTreeSet;

use shortwire_testbed::{Bed, CLIENT_IP, DnsProgram, DnsServer, Nsd, SERVER_IP, require, wait_for};

use crate::accelerate::{
    Accelerated, await_acceleration, bed, launcher, saved, seen_by_kernel, total,
};
use crate::support::*;

const QUESTIONS: u64 = 100;

/// Starts a server without `accelerate` and then with it, and has `ask` put questions to each. The
/// answers must be the same, and the second server's kernel must see none of the questions.
fn assert_same_and_accelerated<S>(bed: &Bed, start: impl Fn(&str) -> S, ask: impl Fn() -> String) {
    let expected = {
        let _plain = start("");
        ask()
    };
    let folder = Folder::new();
    let server = start(&launcher(&folder, ""));
    assert_eq!(ask(), expected);
    await_acceleration(&bed.server);
    // A server that was slow to read, as when it starts, has its packets from the kernel for a
    // moment.
    wait_for("questions that go past the kernel", || {
        let before = bed.server.protocol_counter("UdpInDatagrams");
        assert_eq!(ask(), expected);
        (bed.server.protocol_counter("UdpInDatagrams") == before).then_some(())
    });
    drop(server);
    let document = saved(&folder);
    assert!(
        total(&document, "received") >= QUESTIONS && total(&document, "sent") >= QUESTIONS,
        "{document:#}"
    );
}

/// Sends what the Python expression `request` gives for each `n`, and prints `shown` of each
/// `reply`.
fn asking(bed: &Bed, port: u16, request: &str, shown: &str) -> String {
    bed.client.must(&python(&format!(
        "import socket, struct
s = socket.socket(type=socket.SOCK_DGRAM)
s.settimeout(10)
s.connect(('{SERVER_IP}', {port}))
for n in range({QUESTIONS}):
    s.send({request})
    reply = s.recv(2000)
    print({shown})"
    )))
}

#[test]
fn five_dns_servers_give_the_same_answers() {
    use DnsProgram::*;
    let Some(bed) =
        bed().filter(|_| require(&["dig", "nsd", "knotd", "unbound", "named", "dnsmasq"]))
    else {
        return;
    };
    // The last few names don't exist.
    let query = "struct.pack('!6H', n, 0, 1, 0, 0, 0) + \
                 b'%chost%d\\7example\\4test\\0\\0\\1\\0\\1' % (7 + (n >= 90), 910 + n)";
    for program in [Nsd, Knot, Unbound, Bind, Dnsmasq] {
        println!("{program:?}");
        let start = |launcher: &str| DnsServer::start(&bed.server, program, launcher, 5300);
        assert_same_and_accelerated(&bed, start, || asking(&bed, 5300, query, "reply.hex()"));
    }
}

#[test]
fn memcached_and_asyncio_give_the_same_answers() {
    let Some(bed) = bed().filter(|_| require(&["memcached"])) else {
        return;
    };
    let asyncio = python(
        "import asyncio
class Upper(asyncio.DatagramProtocol):
    def connection_made(self, transport): self.transport = transport
    def datagram_received(self, data, peer): self.transport.sendto(data.upper(), peer)
loop = asyncio.new_event_loop()
loop.run_until_complete(loop.create_datagram_endpoint(Upper, local_addr=('0.0.0.0', 7000)))
loop.run_forever()",
    );
    let memcached_request = "struct.pack('!4H', n, 0, 1, 0) + (b'get k\\r\\n' if n % 2 else b'set \
                             k 0 0 2\\r\\n%02d\\r\\n' % n)";
    for (line, request, shown) in [
        (
            &format!("memcached -u nobody -l {SERVER_IP} -U 7000 -p 0"),
            memcached_request,
            "reply",
        ),
        (&asyncio, "b'word %d' % n", "reply"),
    ] {
        println!("{line}");
        let start = |launcher: &str| {
            let process = bed.server.spawn(&format!("{launcher} {line}"));
            bed.server.wait_for_port(7000);
            process
        };
        assert_same_and_accelerated(&bed, start, || asking(&bed, 7000, request, shown));
    }
}

#[test]
fn chrony_keeps_the_kernels_timestamps_and_gives_the_same_answers() {
    let Some(bed) = bed().filter(|_| require(&["chronyd"])) else {
        return;
    };
    let folder = Folder::new();
    let pidfile = folder.path("pid");
    let chrony = format!(
        "chronyd -x -d -4 -u root 'allow {CLIENT_IP}' 'local stratum 9' 'port 7000' 'cmdport 0' \
         'bindcmdaddress /' 'pidfile {}'",
        pidfile.display()
    );
    // The mode, the stratum, and our own time.
    let ask = || {
        asking(
            &bed,
            7000,
            "b'#' + bytes(39) + struct.pack('!Q', n + 1)",
            "reply[:2], reply[24:32]",
        )
    };
    let plain = bed.server.spawn(&chrony);
    bed.server.wait_for_port(7000);
    let expected = ask();
    drop(plain);
    let server = Accelerated::start(&bed, "", &chrony);
    assert_eq!(ask(), expected);
    assert_eq!(bed.server.protocol_counter("UdpInDatagrams"), 2 * QUESTIONS);
    assert_mentions(&server.stop()["sockets"].to_string(), &["SO_TIMESTAMPING"]);
}

#[test]
fn sockperf_is_accelerated_at_both_ends() {
    let Some(bed) = Bed::new().filter(|_| require(&["sockperf"])) else {
        return;
    };
    let server = Accelerated::start(&bed, "", &format!("sockperf sr -i {SERVER_IP} -p 7000"));
    let folder = Folder::new();
    let client = format!("sockperf pp -i {SERVER_IP} -p 7000 -t 1 --mps 5000 --data-integrity");
    let printed = bed
        .client
        .must(&format!("{} {client}", launcher(&folder, "")));
    assert_mentions(
        &printed,
        &["dropped messages = 0; # duplicated messages = 0; # out-of-order messages = 0"],
    );
    for (host, document) in [(&bed.client, saved(&folder)), (&bed.server, server.stop())] {
        assert!(
            total(&document, "received") > host.protocol_counter("UdpInDatagrams"),
            "{document:#}"
        );
    }
}

#[test]
fn nsd_is_accelerated_as_a_daemon_and_across_a_reload() {
    let Some(bed) = Bed::new().filter(|_| require(&["nsd", "dig"])) else {
        return;
    };
    let files = Nsd::write_files(53, "old A 192.0.2.1", "");
    let (folder, path) = (Folder::new(), files.path().display());
    let control = |command: &str| {
        bed.server
            .must(&format!("nsd-control -c {path}/nsd.conf {command}"))
    };
    bed.server
        .must(&format!("{} nsd -c {path}/nsd.conf", launcher(&folder, "")));
    let mut answers = BTreeSet::new();
    let mut await_answer = |name: &str| {
        wait_for(name, || {
            let before = bed.server.protocol_counter("UdpInDatagrams");
            let answer = bed
                .client
                .run(&format!(
                    "dig +short +tries=1 @{SERVER_IP} {name}.example.test"
                ))
                .stdout;
            let is_accelerated = bed.server.protocol_counter("UdpInDatagrams") == before;
            (is_accelerated && answer.starts_with("192")).then(|| answers.insert(answer))
        })
    };
    await_answer("old");
    folder.must(&format!(
        "sed -i \"s/admin 1/admin 2/; s/old A 192.0.2.1/new A 192.0.2.2/\" {path}/zone"
    ));
    control("reload example.test");
    await_answer("new");
    control("stop");
    assert!(answers.len() == 2 && total(&saved(&folder), "sent") >= 2);
}

#[test]
fn a_go_program_a_static_one_and_one_on_io_uring_run_as_before_and_are_told_why() {
    let Some(bed) = Bed::new().filter(|_| require(&["cc", "go"])) else {
        return;
    };
    let folder = Folder::new();
    let programs = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
    folder.must(&format!("cc -static -o static {programs}/echo.c"));
    folder.must(&format!(
        "GOCACHE=$PWD/cache GOPATH=$PWD/path go build -o go {programs}/echo.go"
    ));
    let uring = format!(
        "{SHORTWIRE} serve --io io-uring --protocol echo --workers 1 --listen 0.0.0.0:7000"
    );
    let built = |name| folder.path(name).display().to_string();
    for (line, why) in [
        (built("static"), "linked statically"),
        (built("go"), "written in Go"),
        (uring, "io_uring"),
    ] {
        let server = Accelerated::start(&bed, "", &line);
        assert_eq!(seen_by_kernel(&bed), 200);
        let document = server.stop();
        assert_mentions(
            &format!("{} {}", document["notes"], document["sockets"]),
            &[why],
        );
    }
}
