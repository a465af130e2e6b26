//! `--lab` and `demo`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use shortwire_testbed::{Process, Signal, skip, wait_for};
use tempfile::TempDir;

use crate::support::*;

/// A command line that runs a copy of the binary as a user with no privileges.
pub fn unprivileged() -> (String, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o777)).unwrap();
    let copy = folder.path().join("shortwire");
    fs::copy(SHORTWIRE, &copy).unwrap();
    let drop_root = if rustix::process::geteuid().is_root() {
        "setpriv --reuid 65534 --regid 65534 --clear-groups"
    } else {
        ""
    };
    (format!("{drop_root} {}", copy.display()), folder)
}

fn user_namespaces_work(launcher: &str) -> bool {
    let probe = launcher.rsplit_once(' ').unwrap().0.to_owned()
        + " unshare --user --map-root-user --net true";
    let works = Process::spawn(&probe).finish().status == Some(0);
    if !works {
        skip("this host forbids user namespaces");
    }
    works
}

#[test]
fn the_lab_carries_real_packets_over_both_ip_versions_and_transports() {
    for flags in [
        "",
        "--ipv6",
        "--size 100 --reply-size 1200",
        "--protocol sockperf",
    ] {
        let run = run(&format!("load --lab --count 20000 --warmup 0 {flags}"));
        assert_all_answered(&run, 20_000);
        assert_eq!(number(&run["server"]["replies"]), 20_000);
        assert!(
            ["packets_sent", "packets_received"]
                .iter()
                .all(|name| (20_000..20_020).contains(&number(&run["lab"][name]))),
            "{run}"
        );
    }
    let run = run(
        "ping --lab --tcp --protocol echo --size 1 --count 50 --server-args '--work 2ms --listen \
         :7'",
    );
    assert!(
        run["target"] == "198.18.0.2:7" && number(&run["rtt_ns"]["min"]) > 2_000_000,
        "{run}"
    );
}

#[test]
fn each_end_sees_only_its_own_devices_and_kill_9_leaves_nothing() {
    let devices = |pid: &str| {
        let entries = fs::read_dir(format!("/proc/{pid}/root/sys/class/net")).unwrap();
        let mut names: Vec<String> = entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    };
    let before = devices("self");
    let mut client = spawn("ping --lab --duration 1m --server-args --spin");
    client.wait_for_progress();
    let pid = client.pid().to_string();
    let agent = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
        .unwrap()
        .trim()
        .to_owned();
    assert!(
        devices(&pid).contains(&"sw-client".into()) && !devices(&pid).contains(&"sw-server".into())
    );
    assert!(
        devices(&agent).contains(&"sw-server".into())
            && !devices(&agent).contains(&"sw-client".into())
    );
    assert_eq!(devices("self"), before);

    let namespaces =
        [&pid, &agent].map(|pid| fs::read_link(format!("/proc/{pid}/ns/net")).unwrap());
    client.signal(Signal::KILL);
    client.finish();
    wait_for("the lab's processes to end", || {
        let mut in_use = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| fs::read_link(entry.ok()?.path().join("ns/net")).ok());
        (!in_use.any(|namespace| namespaces.contains(&namespace))).then_some(())
    });
}

#[test]
fn the_demo_runs_without_root() {
    let (shortwire, folder) = unprivileged();
    if two_cpus().is_none() || !user_namespaces_work(&shortwire) {
        return;
    }
    let finished = Process::spawn(&format!(
        "env -C {} {shortwire} demo --out demo.json",
        folder.path().display()
    ))
    .finish()
    .expect_status(0);
    assert_mentions(
        &finished
            .stdout
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" "),
        &[
            "veth pair",
            "longest stage is client qdisc",
            "standing queue",
            "\"with priority\" is better",
            "spinning",
        ],
    );
    let read = |name: &str| fs::read_to_string(folder.path().join(name)).unwrap();
    assert_mentions(
        &read("shortwire-demo.html"),
        &["Stage waterfall", "Prove the fix"],
    );
    let again = crate::support::shortwire(&format!(
        "report {}/demo.json --out -",
        folder.path().display()
    ));
    assert_eq!(again.expect_status(0).stdout, read("shortwire-demo.html"));
}

#[test]
fn where_namespaces_are_forbidden_the_lab_uses_loopback_and_says_so() {
    let (shortwire, _folder) = unprivileged();
    if !user_namespaces_work(&shortwire) {
        return;
    }
    // These limits belong to the test's own user namespace.
    let forbid = "echo 0 | tee /proc/sys/user/max_net_namespaces \
                  /proc/sys/user/max_user_namespaces >/dev/null";
    let line = format!(
        "unshare --user --map-root-user sh -ec '{forbid}; exec {SHORTWIRE} ping --lab --count 10 \
         --json'"
    );
    let finished = Process::spawn(&line).finish().expect_status(0);
    assert_mentions(&finished.stderr, &["used loopback"]);
    assert_all_answered(&finished.json(), 10);
    assert!(
        finished.json()["lab"]["network"] == "loopback"
            && finished.json()["lab"]["packets_sent"].is_null()
    );
}
