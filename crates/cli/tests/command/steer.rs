//! `steer` leaves a server's own program alone, and finds the threads of its sockets.

use serde_json::{Value, json};
use shortwire_testbed::{Bed, Finished, Host, SERVER_IP, Unbound, require};

use crate::support::*;

fn steer(host: &Host, folder: &Folder, flags: &str) -> Finished {
    host.run(&folder.line(&format!("sw steer --state-dir . --json {flags}")))
}

/// Two sockets on port 5000, with a classic program that sends everything to the second. Each
/// replies with its number.
const STEERS_ITSELF: &str = "import ctypes, select, socket, struct
sockets = [socket.socket(type=socket.SOCK_DGRAM) for _ in range(2)]
for each in sockets:
    each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    each.bind(('', 5000))
program = ctypes.create_string_buffer(struct.pack('HBBI', 6, 0, 0, 1))
sockets[0].setsockopt(socket.SOL_SOCKET, 51, struct.pack('HL', 1, ctypes.addressof(program)))
print('ready')
while True:
    for each in select.select(sockets, [], [])[0]:
        each.sendto(bytes([sockets.index(each)]), each.recvfrom(9)[1])";

#[test]
fn a_servers_own_program_goes_only_with_replace() {
    let (Some(bed), Some(_)) = (Bed::new(), two_cpus()) else {
        return;
    };
    let (folder, mut server) = (Folder::new(), bed.server.spawn(&python(STEERS_ITSELF)));
    server.wait_for_output("ready");
    let is_still_its_own = || {
        let socket_of_a_flow = |_| {
            let (client, mut reply) = (udp_to(format!("{SERVER_IP}:5000").parse().unwrap()), [9]);
            client
                .send(b"?")
                .and_then(|_| client.recv(&mut reply))
                .unwrap();
            reply[0]
        };
        bed.client
            .enter(|| (0..40).map(socket_of_a_flow).all(|socket| socket == 1))
    };
    let steer = |flags: &str| steer(&bed.server, &folder, &format!("--port 5000 {flags}"));
    let steering = || {
        bed.server
            .run(&folder.line("sw tune status --state-dir . --json"))
            .json()["steering"]
            .clone()
    };

    assert_mentions(
        &steer("").expect_status(1).stderr,
        &["not shortwire's", "--replace"],
    );
    assert_eq!(steer("--undo").expect_status(0).json()["changed"], false);
    // Without the kernel's types, nobody can tell whose it is.
    let blind = |flags: &str| {
        let hidden = format!(
            "mount -t tmpfs none /sys/kernel/btf; sw steer --port 5000 --state-dir . {flags}"
        );
        bed.server
            .run(&format!("unshare --mount {}", folder.line(&hidden)))
            .expect_status(1)
            .stderr
    };
    assert_mentions(
        &(blind("") + &blind("--undo")),
        &["cannot tell whether", "cannot tell whose"],
    );
    assert!(is_still_its_own() && steering()[0]["is_ours"] == false);

    assert_mentions(
        &steer("--replace --pin").expect_status(1).stderr,
        &["Drop --pin"],
    );
    assert!(is_still_its_own());
    assert_eq!(
        steer("--replace").expect_status(0).json()["replaced_program"],
        true
    );
    assert_eq!(steering()[0]["is_ours"], true);
    steer("").expect_status(0);
    assert_eq!(steer("--undo").expect_status(0).json()["changed"], true);
    assert!(steering() == json!([]) && !is_still_its_own());
}

/// Checks that the load from each CPU is done by one thread, which is the one that was pinned
/// there.
fn assert_pinned_threads_do_the_work(
    bed: &Bed,
    steered: &Value,
    load: &str,
    work_of: impl Fn(u64) -> u64,
) {
    let sockets = steered["sockets"].as_array().unwrap();
    let threads: Vec<u64> = sockets
        .iter()
        .map(|socket| number(&socket["pinned_threads"][0]))
        .collect();
    for (socket, &thread) in sockets.iter().zip(&threads) {
        let cpus = socket["cpus"].as_str().unwrap();
        assert_eq!(socket["pinned_threads"], json!([thread]));
        assert_mentions(
            &std::fs::read_to_string(format!("/proc/{thread}/status")).unwrap(),
            &[&format!("Cpus_allowed_list:\t{cpus}\n")],
        );
        let before: Vec<u64> = threads.iter().map(|&thread| work_of(thread)).collect();
        let cpu = cpus.split([',', '-']).next().unwrap();
        assert_all_answered(
            &run_in(
                &bed.client,
                &format!("{load} --flows 32 --rate 1k --count 200 --warmup 0 --cpus {cpu}"),
            ),
            200,
        );
        let busiest = threads
            .iter()
            .zip(before)
            .max_by_key(|(thread, before)| work_of(**thread) - before);
        assert_eq!(*busiest.unwrap().0, thread);
    }
}

fn wakeups(thread: u64) -> u64 {
    let schedule = std::fs::read_to_string(format!("/proc/{thread}/schedstat")).unwrap();
    schedule.split_whitespace().nth(2).unwrap().parse().unwrap()
}

#[test]
fn pin_finds_the_threads_of_unbound_and_of_knot() {
    let (Some(bed), Some(_)) = (
        require(&["unbound", "knotd"]).then(Bed::new).flatten(),
        two_cpus(),
    ) else {
        return;
    };
    let folder = Folder::new();
    folder.write("queries", "localhost. A\n");
    let path = folder.0.path().display();
    folder.write(
        "knot.conf",
        format!(
            "server:
  listen: {SERVER_IP}@5354
  udp-workers: 2
  tcp-workers: 1
  rundir: {path}
database:
  storage: {path}
zone:
  - domain: localhost
    file: {path}/zone
"
        ),
    );
    folder.write(
        "zone",
        "localhost. 60 SOA localhost. localhost. 1 60 60 60 60\n\
         localhost. 60 NS localhost.\n\
         localhost. 60 A 127.0.0.1\n",
    );
    let _unbound = Unbound::start_with(&bed.server, "num-threads: 2\n so-reuseport: yes");
    let mut knot = bed.server.spawn(&format!("knotd -c {path}/knot.conf"));
    knot.wait_for_output("server started");
    for port in [Unbound::PORT, 5354] {
        let steered = steer(&bed.server, &folder, &format!("--port {port} --pin"))
            .expect_status(0)
            .json();
        let load = format!("load {SERVER_IP}:{port} --protocol dns --queries {path}/queries");
        assert_pinned_threads_do_the_work(&bed, &steered, &load, wakeups);
    }
}

#[test]
fn pin_finds_threads_that_never_sleep() {
    let (Some(bed), Some(_)) = (Bed::new(), two_cpus()) else {
        return;
    };
    let _server = Server::start_in(&bed.server, "--workers 2 --cpus none --spin");
    let _load = bed.client.spawn(&format!(
        "{SHORTWIRE} load {SERVER_IP} --flows 32 --rate 2k --duration 20s"
    ));
    let steered = steer(&bed.server, &Folder::new(), "--port 4321 --pin")
        .expect_status(0)
        .json();
    let [first, second] =
        [0, 1].map(|socket| number(&steered["sockets"][socket]["pinned_threads"][0]));
    assert_ne!(first, second);
}
