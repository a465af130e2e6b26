//! The public API, and the examples under real clients.

use std::net::UdpSocket;
use std::time::Duration;

use shortwire_engine::{Io, Request, Server, Verdict};
use shortwire_testbed::{Bed, Process, SERVER_IP, require};

const DATAPATHS: [&str; 5] = ["socket", "mmsg", "io-uring", "af-packet", "af-xdp"];

fn client_of(server: impl std::net::ToSocketAddrs) -> UdpSocket {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.connect(server).unwrap();
    socket
        .set_read_timeout(Some(Duration::from_secs(10)))
        .unwrap();
    socket
}

/// `cargo test` builds the examples beside the tests.
fn start_example(bed: &Bed, name: &str, args: &str) -> Process {
    let path = std::env::current_exe()
        .unwrap()
        .parent()
        .unwrap()
        .with_file_name("examples")
        .join(name);
    let mut process = bed.server.spawn(&format!("{} {args}", path.display()));
    process.wait_for_output("listening on");
    process
}

#[test]
fn the_echo_example_runs_unchanged_on_every_datapath() {
    let Some(bed) = Bed::new() else { return };
    for io in DATAPATHS {
        let _server = start_example(&bed, "echo", &format!("{SERVER_IP}:4321 {io}"));
        let (socket, mut reply) = (bed.client.enter(|| client_of((SERVER_IP, 4321))), [0; 20]);
        socket.send(io.as_bytes()).unwrap();
        let len = socket.recv(&mut reply).unwrap();
        assert_eq!(&reply[..len], io.as_bytes());
    }
}

#[test]
fn dig_and_dnsperf_accept_the_dns_example_on_every_datapath() {
    let Some(bed) = require(&["dig", "dnsperf"]).then(Bed::new).flatten() else {
        return;
    };
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    std::fs::write(
        folder.path().join("hosts"),
        "192.0.2.1 www.example.test # web\r\n192.0.2.2 WWW.example.test.\n2001:db8::1 \
         www.example.test\n",
    )
    .unwrap();
    std::fs::write(
        folder.path().join("queries"),
        "www.example.test A\nwww.example.test AAAA\nwww.example.test MX\nno.example.test A\n",
    )
    .unwrap();
    for io in DATAPATHS {
        let _server = start_example(&bed, "dns", &format!("{SERVER_IP}:53 {io} {path}/hosts"));
        let dig = |query: &str| bed.client.must(&format!("dig @{SERVER_IP} {query}"));
        assert_eq!(dig("+short wWw.Example.test A"), "192.0.2.1\n192.0.2.2\n");
        assert_eq!(dig("+short www.example.test AAAA"), "2001:db8::1\n");
        assert!(dig("no.example.test").contains("status: NXDOMAIN"));
        let report = bed.client.must(&format!(
            "dnsperf -s {SERVER_IP} -d {path}/queries -n 500 -q 20"
        ));
        assert!(
            report.contains("NOERROR 1500 (75.00%), NXDOMAIN 500 (25.00%)"),
            "{io}: {report}"
        );
    }
}

#[test]
fn a_panic_in_a_handler_stops_the_server_and_is_reported() {
    let explode = |_: &Request<'_>, _: &mut [u8]| -> Verdict { panic!("no such user") };
    let server = Server::builder("127.0.0.1:0".parse().unwrap())
        .workers(3)
        .start(|_| explode)
        .unwrap();
    let address = server.local_addr();
    client_of(address).send(b"x").unwrap();
    let error = server.wait().unwrap_err().to_string();
    assert!(error.contains("panicked: no such user"), "{error}");
    assert!(
        UdpSocket::bind(address).is_ok(),
        "every worker has let go of the port"
    );
}

#[test]
fn each_worker_owns_its_handler_and_long_replies_need_leave() {
    let builder = Server::builder("127.0.0.1:0".parse().unwrap())
        .workers(2)
        .io(Io::Mmsg)
        .max_reply(2);
    let make_handler = |worker: usize| {
        let mut seen = 0;
        move |request: &Request<'_>, reply: &mut [u8]| {
            seen += 1;
            reply[..2].copy_from_slice(&[worker as u8, seen]);
            match request.payload() {
                b"d" => Verdict::Drop("on_request"),
                b"l" => Verdict::Reply(3),
                b"x" => Verdict::Reply(usize::MAX),
                _ => Verdict::Reply(2),
            }
        }
    };
    let server = builder.start(make_handler).unwrap();
    let (socket, mut reply) = (client_of(server.local_addr()), [0; 9]);
    [b"d", b"l", b"x", b"?"]
        .iter()
        .for_each(|request| _ = socket.send(*request).unwrap());
    assert_eq!((socket.recv(&mut reply).unwrap(), reply[1]), (2, 4));
    let stats = &server.stop().unwrap()[usize::from(reply[0])];
    assert_eq!((stats.requests(), stats.replies()), (4, 1));
    assert_eq!(
        stats.drops().collect::<Vec<_>>(),
        [("on_request", 1), ("reply_too_large", 2)]
    );
}

#[test]
fn the_public_types_can_cross_threads() {
    fn crosses<T: Send + Sync + 'static>() {}
    crosses::<(
        shortwire_engine::Builder,
        shortwire_engine::Error,
        Server,
        shortwire_engine::WorkerStats,
    )>();
    let error = "carrier-pigeon"
        .parse::<shortwire_engine::Io>()
        .unwrap_err();
    let boxed: Box<dyn std::error::Error + Send + Sync> = error.into();
    assert!(
        std::thread::spawn(move || boxed.to_string())
            .join()
            .unwrap()
            .contains("is no datapath")
    );
}

#[test]
fn a_worker_that_fails_is_announced() {
    let (exits, exited) = std::sync::mpsc::channel();
    let builder = Server::builder("127.0.0.1:0".parse().unwrap())
        .workers(1)
        .cpus([]);
    assert_eq!(builder.planned_cpus().unwrap(), [None]);
    let fail = |_: &Request<'_>, _: &mut [u8]| -> Verdict { panic!("planted") };
    let server = builder
        .on_exit(move || _ = exits.send(()))
        .start(|_| fail)
        .unwrap();
    let client = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    client.send_to(b"x", server.local_addr()).unwrap();
    exited
        .recv_timeout(std::time::Duration::from_secs(10))
        .unwrap();
    assert!(server.stop().unwrap_err().to_string().contains("planted"));
}
