//! The store of `watch` in hard times.

use std::thread::sleep;

use serde_json::Value;
use shortwire_model::moment::Moment;
use shortwire_sys::clock;
use shortwire_testbed::{Bed, Signal, wait_for};

use crate::explain_port::{python_bed, python_server};
use crate::support::*;
use crate::watch::{ECHO, Watch, causes, echo_load, ms};

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/store-1");

fn gap_causes(history: &Value) -> Vec<&str> {
    let gaps = history["gaps"].as_array().unwrap().iter();
    gaps.map(|gap| gap["cause"].as_str().unwrap()).collect()
}

#[test]
fn it_survives_fifty_kills_and_lacks_only_the_last_seconds() {
    let Some(bed) = Bed::new() else { return };
    let folder = Folder::new();
    let store = folder.path("store").display().to_string();
    let line = format!("{SHORTWIRE} watch --port 7000 --store {store}");
    let mut random = fastrand::Rng::with_seed(1);
    for kill in 0..50 {
        let watch = bed.server.spawn(&line);
        // It writes as it starts, and just after the turn of a second.
        if kill % 5 == 4 {
            sleep(ms(400));
            sleep(ms(
                1000 - clock::wall_ns() / 1_000_000 % 1000 + random.u64(..8)
            ));
        } else {
            sleep(ms(random.u64(..150)));
        }
        watch.signal(Signal::KILL);
        assert_eq!(watch.finish().status, None, "after {kill} kills");
        if folder.path("store/history.sqlite").exists() {
            run(&format!("history --store {store}"));
        }
    }

    let watch = Watch::spawn(&bed.server, &line);
    let second = bed.server.run(&line).expect_status(1);
    assert_mentions(
        &second.stderr,
        &["another `shortwire watch`", &watch.pid().to_string()],
    );
    let replaces = folder.run("sw history --store store --out store/history.sqlite");
    assert_mentions(&replaces.expect_status(2).stderr, &["the store"]);
    sleep(ms(3500));
    watch.signal(Signal::KILL);
    let killed_ns = clock::wall_ns();
    watch.finish();
    let history = run(&format!("history --store {store}"));
    let last = history["series"].as_array().unwrap().last().unwrap();
    let last: Moment = serde_json::from_value(last["started_at"].clone()).unwrap();
    assert!(killed_ns - last.ns < 4_000_000_000, "{history}");
    let gaps = gap_causes(&history);
    assert!(
        !gaps.is_empty() && gaps.iter().all(|&cause| cause == "killed"),
        "{gaps:?}"
    );
    let check = "import sqlite3; print(*sqlite3.connect('store/history.sqlite').execute('PRAGMA \
                 integrity_check'))";
    assert_eq!(
        folder.must(&format!("/usr/bin/{}", python(check))).stdout,
        "('ok',)\n"
    );
}

#[test]
fn a_full_disk_leaves_a_gap_that_says_so_and_loses_no_incident() {
    let Some(bed) = python_bed() else { return };
    let server = python_server(&bed, ECHO);
    let folder = Folder::new();
    let disk = folder.0.path().display();
    bed.server
        .must(&format!("mount -t tmpfs -o size=2m none {disk}"));
    let line = format!("{SHORTWIRE} watch --port 7000 --store {disk}/store");
    let mut watch = Watch::spawn(&bed.server, &line);
    let _load = echo_load(&bed, "--rate 500 --duration 60s");
    let history = || run_in(&bed.server, &format!("history --store {disk}/store"));
    wait_for("a first second", || history()["series"].get(0).cloned());

    bed.server
        .run(&format!("dd if=/dev/zero of={disk}/filler"))
        .expect_status(1);
    assert_mentions(
        &watch.wait_for_output("warning: cannot write the store"),
        &["full"],
    );
    server.freeze(300);
    watch.wait_for_output("was stopped");
    assert_eq!(causes(&history()), [""; 0]);
    bed.server.must(&format!("rm {disk}/filler"));
    watch.wait_for_output("can be written again");
    let history = watch.interrupt().expect_status(0).json();
    assert_eq!(gap_causes(&history), ["unwritable"]);
    assert!(causes(&history).contains(&"stopped"), "{history}");
}

#[test]
fn the_stored_sample_opens_whole_and_takes_a_new_recording() {
    let Some(bed) = Bed::new() else { return };
    let folder = Folder::new();
    folder.must(&format!("cp -r {SAMPLE} store"));
    let expected: Value = serde_json::from_str(include_str!("../samples/1/history.json")).unwrap();
    let look = format!(
        "TZ=UTC sw history --json --store store --since {} --until {}",
        expected["since"], expected["until"]
    );
    assert!(crate::stored::is_within(
        &expected,
        &folder.must(&look).json()
    ));
    let store = folder.path("store").display().to_string();
    run_in(
        &bed.server,
        &format!("watch --port 53 --duration 100ms --store {store}"),
    );
    // On a host whose clock is behind the sample's, there is now a step of the clock too.
    let after = folder.must(&look).json();
    for part in ["incidents", "series"] {
        assert!(crate::stored::is_within(&expected[part], &after[part]));
    }
}
