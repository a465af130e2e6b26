//! No output destroys what the user had, and no result is lost.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::Value;
use shortwire_testbed::{Bed, Process, SERVER_IP, Signal, wait_for};

use crate::lab::unprivileged;
use crate::support::*;

const BUDGET: &str = "budget --link 1G --frame 64";

#[test]
fn no_output_replaces_an_input_under_any_name() {
    let folder = Folder::new();
    folder.write("queries", "a.test A\n");
    folder.write("score.sh", "echo 1\n");
    let variants = "\n[[variant]]\nname = 'a'\n[[variant]]\nname = 'b'\n";
    folder.write(
        "dns.toml",
        format!("client = 'ping --protocol dns --queries queries'{variants}"),
    );
    folder.write(
        "own.toml",
        format!("command = 'sh ./score.sh'\nbetter = 'lower'{variants}"),
    );
    folder.must(
        "ln queries hard; ln -s queries soft; mkdir -p a b host/proc state; cat /proc/stat \
         >host/proc/stat
         echo {} >state/journal-1.json; sw snapshot --out host.json
         sw ping --lab --count 5 --out a/1.json; cp a/1.json b/1.json
         echo '{\"kind\":\"plan\",\"version\":1,\"changes\":[]}' >plan.json",
    );
    let contents = || folder.must("find . -type f | sort | xargs sha1sum").stdout;
    let before = contents();
    let dns = "sw ping 127.0.0.1:9 --protocol dns --count 1";
    for command in [
        &format!("{dns} --queries queries --csv hard"),
        &format!("{dns} --queries soft --raw-log hard"),
        &format!("{dns} --queries - --out queries <queries"),
        "sw compare dns.toml --target 127.0.0.1:9 --out queries",
        "sw compare own.toml --csv score.sh",
        "sw compare a b --out b/1.json",
        "sw tune prove plan.json --workload 'sh score.sh' --better lower --out score.sh",
        "sw tune prove plan.json --workload 'ping 127.0.0.1:9 --protocol dns --queries queries' \
         --out hard",
        "sw tune status --state-dir state --out state/journal-1.json",
        "sw snapshot --from host --out host/proc/stat",
        "sw doctor --from - --prometheus host.json <host.json",
        "sw report a/1.json --out - >>a/1.json",
        "sw ping --lab --count 1 --csv new --jsonl a/../new",
    ] {
        assert_mentions(&folder.run(command).expect_status(2).stderr, &["both use"]);
        assert_eq!(contents(), before, "{command}");
    }
}

#[test]
fn a_name_that_the_user_did_not_give_replaces_only_our_own_page() {
    let folder = Folder::new();
    folder.must(&format!(
        "sw {BUDGET} --out a.json; sw report a.json; sw report a.json a.json"
    ));
    assert_eq!(folder.read("report.html").matches("<section").count(), 2);
    let own = "<!DOCTYPE html><h1>My thesis on shortwire</h1>";
    for name in ["report.html", "shortwire-demo.html"] {
        folder.write(name, own);
    }
    assert_mentions(
        &folder.run("sw report a.json").expect_status(2).stderr,
        &["didn't write", "--out"],
    );
    // With one CPU the demo is shortest.
    let cpu = shortwire_sys::cpu::allowed().unwrap()[0];
    let demo = Process::spawn(&folder.line(&format!("taskset -c {cpu} {SHORTWIRE} demo --json")))
        .finish_undisturbed();
    assert_eq!(
        demo.expect_status(0).json()["report"],
        "shortwire-demo-2.html"
    );
    assert_eq!(
        [
            folder.read("report.html"),
            folder.read("shortwire-demo.html")
        ],
        [own; 2]
    );
}

#[test]
fn a_run_that_sent_nothing_keeps_every_earlier_file() {
    let (folder, server) = (Folder::new(), Server::start("--tcp"));
    let files =
        "--out run.json --csv run.csv --jsonl run.jsonl --hdr-log run.hlog --raw-log raw.csv";
    let ping = |count: u64| {
        folder.run(&format!(
            "sw ping {} --tcp --count {count} {files}",
            server.address
        ))
    };
    ping(500).expect_status(0);
    ping(5).expect_status(0);
    assert_eq!(
        [folder.read("raw.csv"), folder.read("run.csv")].map(|text| text.lines().count()),
        [6, 3]
    );

    let before = folder.must("sha1sum *").stdout;
    let refused = folder
        .run(&format!("sw ping 127.0.0.1:{} --tcp {files}", free_port()))
        .expect_status(1);
    assert_mentions(
        &refused.stderr,
        &[
            "\"run.json\" is left as it was",
            "\"raw.csv\" is left as it was",
        ],
    );
    assert_eq!(folder.must("sha1sum *").stdout, before);
}

#[test]
fn a_read_only_file_stays_and_a_replaced_one_keeps_its_owner_and_mode() {
    let Some(_root) = Bed::new() else { return };
    let (folder, (as_nobody, _program)) = (Folder::new(), unprivileged());
    folder.must(
        "chmod 777 .; for name in kept theirs shared; do echo old >$name; done; chmod 444 kept",
    );
    for command in [
        format!("sw {BUDGET} --out kept"),
        "sw ping --lab --count 1 --csv kept".into(),
    ] {
        assert_mentions(
            &folder.run(&command).expect_status(2).stderr,
            &["read-only"],
        );
    }
    folder
        .run(&format!("{as_nobody} {BUDGET} --out theirs"))
        .expect_status(2);
    assert_eq!([folder.read("kept"), folder.read("theirs")], ["old\n"; 2]);

    folder.must(&format!(
        "chown 1234:5678 theirs shared; chmod 666 theirs shared; umask 077; sw {BUDGET} --out \
         theirs"
    ));
    folder.must(&format!("{as_nobody} {BUDGET} --out shared"));
    for name in ["theirs", "shared"] {
        let file = fs::metadata(folder.path(name)).unwrap();
        assert_eq!(
            (file.uid(), file.gid(), file.mode() & 0o777),
            (1234, 5678, 0o666)
        );
        assert_mentions(&folder.read(name), &["packets_per_s"]);
    }
}

#[test]
fn a_hangup_ends_a_run_with_its_files_unless_under_nohup() {
    let (folder, server) = (Folder::new(), Server::start(""));
    for (prefix, duration, ended) in [("", "50s", "interrupted"), ("nohup", "2s", "completed")] {
        let flags = format!("--interval 1ms --duration {duration} --out run.json");
        // The tests may run under nohup themselves.
        let mut ping = Process::spawn(&folder.line(&format!(
            "exec env --default-signal=HUP {prefix} {SHORTWIRE} ping {} {flags}",
            server.address
        )));
        ping.wait_for_progress();
        ping.signal(Signal::HUP);
        let text = ping.finish().expect_status(0).stdout;
        assert_eq!(text.contains("early, by a signal"), ended == "interrupted");
        assert_eq!(
            serde_json::from_str::<Value>(&folder.read("run.json")).unwrap()["ended"],
            ended
        );
    }
}

#[test]
fn report_draws_the_json_lines_of_a_killed_run() {
    let (folder, server) = (Folder::new(), Server::start(""));
    let ping = spawn(&format!(
        "ping {} --interval 1ms --duration 50s --jsonl {}",
        server.address,
        folder.path("run").display()
    ));
    wait_for("three intervals", || {
        (folder.read("run").lines().count() >= 3).then_some(())
    });
    ping.signal(Signal::KILL);
    ping.finish();
    let lines = folder.read("run");
    let sent: u64 = lines
        .lines()
        .map(|line| number(&serde_json::from_str::<Value>(line).unwrap()["counts"]["sent"]))
        .sum();
    folder.write("cut", lines.clone() + &lines[..70]);
    for name in ["run", "cut"] {
        let report = folder.must(&format!("sw report {name} --json")).json();
        assert_mentions(
            report["verdicts"][0].as_str().unwrap(),
            &[
                "did not finish",
                &format!(
                    "{} requests were sent",
                    shortwire_model::units::show_count(sent)
                ),
            ],
        );
        assert_mentions(&folder.read("report.html"), &["Round trip over time"]);
    }
}

#[test]
fn a_flood_whose_server_has_gone_gives_what_it_sent_and_claims_no_arrivals() {
    let Some(bed) = Bed::new() else { return };
    let server = Server::start_in(&bed.server, "--workers 1");
    let load = bed.client.spawn(&format!(
        "{SHORTWIRE} load {SERVER_IP} --one-way --rate 2k --duration 2s --json"
    ));
    wait_for("the flood", || {
        (bed.server.protocol_counter("UdpInDatagrams") > 800).then_some(())
    });
    server.stop();
    let run = load.finish().expect_status(1).json();
    assert!(
        number(&run["counts"]["sent"]) > 1000 && run["ended"] == "failed",
        "{run}"
    );
    assert!(
        ["loss", "failure", "transactions_per_s"]
            .iter()
            .all(|field| run[field].is_null()),
        "{run}"
    );
}
