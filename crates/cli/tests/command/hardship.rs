//! Every command where things are short. Each must do its job or say why not: no panic, no signal
//! and no hang.

use std::fs;

use shortwire_testbed::{Bed, Finished};

use crate::compare::File;
use crate::lab::unprivileged;
use crate::support::*;

const EXPERIMENT: &str = "rounds = 2\n\
                          client = 'ping --count 5 --warmup 0'\n\
                          [[variant]]\n\
                          name = 'a'\n\
                          [[variant]]\n\
                          name = 'b'";

/// Each with whether it must still succeed for an ordinary user on a small host.
fn commands(file: &File) -> Vec<(String, bool)> {
    let tune = format!("tune --state-dir {}", file.path("state"));
    let plain = [
        "serve --duration 1ms",
        "ping --lab --count 5 --warmup 0",
        "ping --lab --sizes 32,64 --count 5 --warmup 0",
        "load --lab --tcp --flows 8 --count 100 --warmup 0",
        "explain --lab --count 20 --warmup 0",
        "budget --link 10G --frame 64",
        "snapshot",
        "doctor --duration 10ms",
        "top --interval 10ms --count 1",
        "compare --list",
        &file.compare("--lab"),
        &format!("{tune} plan --interface eth0 --goal latency"),
        &format!("{tune} status"),
        &format!("{tune} revert"),
    ];
    let demanding = [
        "profile --duration 20ms",
        "explain --port 9 --duration 10ms --timeout 1ms",
        "steer --port 9",
        "load --lab --io af-xdp --count 9 --warmup 0",
    ];
    plain
        .map(|line| (line.into(), true))
        .into_iter()
        .chain(demanding.map(|line| (line.into(), false)))
        .collect()
}

#[track_caller]
fn assert_civil(finished: &Finished, must_succeed: bool) {
    let has_failed_well = matches!(finished.status, Some(1 | 2))
        && finished.stderr.contains("error: ")
        && !must_succeed;
    assert!(
        (finished.status == Some(0) || has_failed_well) && !finished.stderr.contains("panicked"),
        "{finished:?}"
    );
}

#[test]
fn with_one_cpu_no_ipv6_or_no_privileges() {
    let Some(bed) = Bed::new() else { return };
    let (file, (nobody, _copy), cpu) = (
        File::new(EXPERIMENT),
        unprivileged(),
        shortwire_sys::cpu::allowed().unwrap()[0],
    );
    bed.server.must(&format!(
        "sh -ec 'echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6; chmod -R a+rwX {}'",
        file.path("")
    ));
    for (line, must_succeed) in commands(&file) {
        for launcher in [&nobody, &format!("taskset -c {cpu} {SHORTWIRE}")] {
            assert_civil(&bed.server.run(&format!("{launcher} {line}")), must_succeed);
        }
    }
}

#[test]
fn with_a_closed_pipe_a_full_disk_or_few_descriptors() {
    let Some(bed) = Bed::new() else { return };
    let file = File::new(EXPERIMENT);
    let (disk, old) = (file.path("disk"), file.path("disk/old.json"));
    fs::create_dir(&disk).unwrap();
    bed.server.must(&format!(
        "sh -ec 'mount -t tmpfs -o size=4k disk {disk}; echo earlier > {old}'"
    ));
    for (line, must_succeed) in commands(&file) {
        let closed = python(
            "import os, sys\n\
             r, w = os.pipe(); os.close(r); os.dup2(w, 1); os.execv(sys.argv[1], sys.argv[1:])",
        );
        assert_civil(
            &bed.server.run(&format!("{closed} {SHORTWIRE} {line}")),
            must_succeed,
        );
        for limit in [6, 12, 20] {
            assert_civil(
                &bed.server
                    .run(&format!("prlimit --nofile={limit} {SHORTWIRE} {line}")),
                false,
            );
        }
        let full = bed.server.run(&format!("{SHORTWIRE} {line} --out {old}"));
        assert_civil(&full, false);
        assert!(
            !must_succeed
                || full.stderr.contains("no storage space")
                || full.stderr.contains("No space"),
            "{full:?}"
        );
    }
    assert_eq!(
        bed.server.must(&format!("sh -c 'ls -A {disk}; cat {old}'")),
        "old.json\nearlier\n"
    );
}
