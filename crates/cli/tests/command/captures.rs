//! Replaying what a real tcpdump captured, times by kind of answer, and gates for CI.

use std::net::UdpSocket;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use shortwire_testbed::{Bed, CLIENT_IP, Nsd, SERVER_IP, SERVER_IPV6, require};

use crate::support::*;

type Arrivals = Arc<Mutex<Vec<(Instant, Vec<u8>)>>>;

/// Answers NOERROR, and keeps each query without its id.
fn recorder() -> (Peer, Arrivals) {
    let arrivals = Arrivals::default();
    let kept = Arc::clone(&arrivals);
    let peer = Peer::start(move |got| {
        kept.lock()
            .unwrap()
            .push((Instant::now(), got.bytes[2..].to_vec()));
        let mut reply = got.bytes.to_vec();
        reply[2] |= 0x80;
        got.reply(&reply);
    });
    (peer, arrivals)
}

fn query(id: u8, name: u8) -> Vec<u8> {
    [
        &[0, id, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 1, name][..],
        b"\x04test\0\0\x01\0\x01",
    ]
    .concat()
}

fn replay(folder: &Folder, peer: &Peer, flags: &str) -> Value {
    let line = format!(
        "sw load {} --protocol dns --warmup 0 --flows 1 --timeout 5s --json {flags}",
        peer.address
    );
    folder.must(&line).json()
}

/// Runs `traffic` while each tcpdump, given by its file and options, captures so many packets.
fn capture(bed: &Bed, folder: &Folder, dumps: &[(&str, &str)], traffic: impl FnOnce()) {
    let start = |(file, options): &(&str, &str)| {
        let mut process = bed.server.spawn(&format!(
            "tcpdump -Z root --immediate-mode -s 500 -w {} {options}",
            folder.path(file).display()
        ));
        process.wait_for_output("listening on");
        process
    };
    let processes: Vec<_> = dumps.iter().map(start).collect();
    traffic();
    for process in processes {
        process.finish().expect_status(0);
    }
}

#[test]
fn what_dig_sent_is_replayed_with_its_flags_and_options() {
    let Some(bed) = Bed::new().filter(|_| require(&["tcpdump", "dig", "nsd"])) else {
        return;
    };
    let _nsd = Nsd::start_with(
        &bed.server,
        "",
        53,
        "",
        &format!("ip-address: {SERVER_IPV6}"),
    );
    let folder = Folder::new();
    let dumps = [
        ("ethernet", "-i eth0 -c 6 udp"),
        ("any", "-i any -c 6 --time-stamp-precision nano udp"),
        ("cooked", "-i any -y LINUX_SLL -c 6 udp"),
        ("short", "-i eth0 -s 60 -c 6 udp"),
    ];
    capture(&bed, &folder, &dumps, || {
        for options in [
            &format!("@{SERVER_IP} +norecurse +noedns +noadflag"),
            &format!(
                "@{SERVER_IPV6} +cdflag +noadflag +dnssec +nocookie +bufsize=4096 \
                 +subnet=192.0.2.0/24"
            ),
            &format!("@{SERVER_IP} +opcode=notify"),
        ] {
            bed.client
                .must(&format!("dig {options} Ns.example.test AAAA"));
        }
    });
    let question = b"\x02Ns\x07example\x04test\0\0\x1c\0\x01";
    let edns = b"\0\0\x29\x10\0\0\0\x80\0\0\x0b\0\x08\0\x07\0\x01\x18\0\xc0\0\x02";
    let expected = [
        [&[0, 0, 0, 1, 0, 0, 0, 0, 0, 0][..], question].concat(),
        [&[1, 0x10, 0, 1, 0, 0, 0, 0, 0, 1][..], question, edns].concat(),
    ];
    folder.must("gzip -k any");
    for file in ["ethernet", "any", "cooked", "any.gz", "- < any"] {
        let (peer, arrivals) = recorder();
        let run = replay(&folder, &peer, &format!("--count 2 --queries {file}"));
        assert_all_answered(&run, 2);
        assert_eq!(
            run["capture"]["skipped"],
            json!({"not_a_query": 1, "response": 3}),
            "{file}"
        );
        let replayed: Vec<Vec<u8>> = arrivals
            .lock()
            .unwrap()
            .iter()
            .map(|(_, bytes)| bytes.clone())
            .collect();
        assert_eq!(replayed, expected, "{file}");
    }

    let (peer, _) = recorder();
    folder.must("head -c -10 ethernet > cut");
    let run = replay(&folder, &peer, "--count 2 --queries cut");
    assert_eq!(
        [&run["capture"]["packets"], &run["capture"]["queries"]],
        [5, 2]
    );
    assert_mentions(&run["notes"].to_string(), &["cut off"]);
    let refused = folder
        .run(&format!(
            "sw load {} --protocol dns --queries short",
            peer.address
        ))
        .expect_status(2);
    assert_mentions(&refused.stderr, &["no DNS queries", "5 truncated", "-s 0"]);
}

#[test]
fn a_capture_keeps_its_timing_at_another_speed() {
    let Some(bed) = Bed::new().filter(|_| require(&["tcpdump"])) else {
        return;
    };
    let folder = Folder::new();
    capture(
        &bed,
        &folder,
        &[
            ("bursts", "-i eth0 -c 100 udp"),
            ("other", "-i eth0 -c 1 icmp"),
        ],
        || {
            let socket = bed
                .client
                .enter(|| UdpSocket::bind((CLIENT_IP, 0)).unwrap());
            for id in 0..100 {
                std::thread::sleep(Duration::from_millis(if id == 90 { 800 } else { 0 }));
                socket.send_to(&query(id, b'a'), (SERVER_IP, 53)).unwrap();
            }
        },
    );
    despite_steal(|| {
        let (peer, arrivals) = recorder();
        let run = replay(&folder, &peer, "--queries bursts --speed 2");
        assert_all_answered(&run, 100);
        let arrivals = arrivals.lock().unwrap();
        let ns = |from: usize, to: usize| (arrivals[to].0 - arrivals[from].0).as_nanos() as u64;
        let half_ns = number(&run["capture"]["duration_ns"]) / 2;
        assert_timing!(
            ns(89, 90) > 350_000_000 && ns(0, 99).abs_diff(half_ns) < 50_000_000,
            "{} of {half_ns}",
            ns(0, 99)
        );
    });
    let refused = folder
        .run("sw load 127.0.0.1:9 --protocol dns --queries other")
        .expect_status(2);
    assert_mentions(&refused.stderr, &["no DNS queries", "1 not dns"]);
}

#[test]
fn quick_answers_of_one_kind_do_not_hide_slow_ones() {
    let peer = Peer::start(|got| {
        let mut reply = got.bytes.to_vec();
        reply[2] |= 0x80;
        match reply[13] {
            b'a' => std::thread::sleep(Duration::from_millis(20)),
            b'b' => reply[3] = 2,
            _ => reply[3] = 3,
        }
        got.reply(&reply);
    });
    let folder = Folder::new();
    folder.write(
        "queries",
        format!("a.test\nb.test\n{}", "c.test\n".repeat(198)),
    );
    let ping = format!(
        "sw ping {} --protocol dns --queries queries --count 400 --warmup 0 --timeout 20s",
        peer.address
    );
    let slow = "--fail-if 'by_answer.noerror.rtt.p50>=20ms' --fail-if 'rtt.p90>=20ms'";
    let shares = "--fail-if 'answers.SERVFAIL>0.4%' --fail-if 'answers.SERVFAIL>0.5%' --fail-if \
                  'answers.REFUSED>0%'";
    let text = folder
        .run(&format!("{ping} {slow} {shares} --out run.json"))
        .expect_status(3)
        .stdout;
    let run: Value = serde_json::from_str(&folder.read("run.json")).unwrap();
    let holds: Vec<&Value> = run["conditions"]
        .as_array()
        .unwrap()
        .iter()
        .map(|checked| &checked["holds"])
        .collect();
    assert_eq!(holds, [true, false, true, false, false]);
    assert_eq!(run["by_answer"]["NOERROR"]["count"], 2);
    assert!(
        text.lines()
            .any(|line| line.starts_with("  NOERROR") && line.contains(" ms")),
        "{text}"
    );
    assert_mentions(
        &folder.must("sw report run.json --out -").stdout,
        &["<td>NOERROR</td>"],
    );
}

#[test]
fn compare_stops_a_regression_only_when_its_whole_interval_is_one() {
    let folder = Folder::new();
    let server = Server::start("");
    let mut run = run(&format!("ping {} --count 10 --warmup 0", server.address));
    folder.must("mkdir old slower noisy");
    for (name, medians) in [
        ("old", [100, 101, 99, 100]),
        ("slower", [120, 121, 119, 120]),
        ("noisy", [80, 190, 100, 150]),
    ] {
        for (round, us) in medians.into_iter().enumerate() {
            run["rtt_ns"]["p50"] = json!(1000 * us);
            folder.write(&format!("{name}/{round}.json"), run.to_string());
        }
    }
    let stopped = folder
        .run("sw compare old slower --fail-if 'ratio>1.1' --json")
        .expect_status(3);
    assert_mentions(&stopped.stderr, &["slower has a ratio between 1.1"]);
    assert_eq!(stopped.json()["conditions"][0]["holds"], true);
    let passed = folder
        .must("sw compare old noisy --fail-if 'ratio>1.1' --fail-if verdict=worse --json")
        .json();
    assert!(passed["variants"][1]["ratio"].as_f64().unwrap() > 1.1);
    folder
        .run("sw compare old noisy --fail-if 'ratio.high>1.1'")
        .expect_status(3);
    folder.must("sw compare old slower noisy --fail-if 'noisy.difference>10us'");
    let mistaken = folder
        .run("sw compare latency-ladder --lab --fail-if 'nobody.ratio>1'")
        .expect_status(2);
    assert_mentions(&mistaken.stderr, &["nobody"]);
}
