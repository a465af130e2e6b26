//! `tune` on a veth in the lab: whatever happens, a revert brings the dump back.

use std::fs;

use serde_json::Value;
use shortwire_testbed::{Bed, Finished, Signal, require, wait_for};
use tempfile::TempDir;

use crate::lab::unprivileged;
use crate::support::*;

const CHANGES: &str = "--interface eth0 --set channels=2 --set gro=on --set rps=0 --set xps=auto \
                       --set rfs=100 --set sysctl.net.ipv4.udp_rmem_min=8192";

pub struct Lab {
    pub bed: Bed,
    pub state: TempDir,
}

impl Lab {
    /// Its fourth queue has settings that fewer channels would erase.
    pub fn new() -> Option<Self> {
        let bed = Bed::with_queues(4)?;
        bed.server.must(
            "sh -ec 'cd /sys/class/net/eth0/queues; echo 1 >rx-3/rps_cpus; echo 1 >tx-3/xps_cpus'",
        );
        Some(Self {
            bed,
            state: tempfile::tempdir().unwrap(),
        })
    }

    fn line(&self, args: &str) -> String {
        format!(
            "{SHORTWIRE} tune {args} --state-dir {}",
            self.state.path().display()
        )
    }

    pub fn tune(&self, args: &str) -> Finished {
        self.bed.server.run(&self.line(args))
    }

    #[track_caller]
    pub fn json(&self, args: &str) -> Value {
        self.tune(&format!("{args} --json")).expect_status(0).json()
    }

    /// The settings, as read by tools that we didn't write.
    pub fn dump(&self) -> String {
        self.bed.server.must(
            "sh -c 'ethtool -l eth0; ethtool -k eth0; cd /sys/class/net/eth0; grep . \
             queues/*/[rx]ps_cpus queues/*/rps_flow_cnt threaded gro_flush_timeout \
             /proc/sys/net/ipv4/udp_rmem_min /proc/sys/net/ipv4/conf/eth0/rp_filter'",
        )
    }
}

#[test]
fn apply_is_idempotent_and_revert_restores_side_effects_too() {
    let Some(lab) = Lab::new() else { return };
    let original = lab.dump();
    assert_eq!(lab.json("revert")["changed"], false);
    assert_mentions(
        &lab.tune(&format!("apply {CHANGES}"))
            .expect_status(2)
            .stderr,
        &["channels: 4 -> 2  (resets the link)", "--yes"],
    );
    assert_eq!(
        (
            lab.dump() == original,
            &lab.json(&format!("apply --yes {CHANGES}"))["changed"]
        ),
        (true, &true.into())
    );
    assert_mentions(
        &lab.dump(),
        &[
            "generic-receive-offload: on",
            "rx-1/rps_flow_cnt:128",
            "udp_rmem_min:8192",
        ],
    );
    assert_eq!(
        lab.json(&format!("apply --yes {CHANGES}"))["changed"],
        false
    );
    lab.json(
        "apply --yes --interface eth0 --set gro=off --set gro-flush-timeout=20us --set channels=3",
    );
    assert!(
        lab.json("status")["settings"]
            .as_array()
            .unwrap()
            .iter()
            .any(|setting| setting["key"] == "channels"
                && setting["old"] == "4"
                && setting["current"] == "3")
    );
    assert_eq!(
        (&lab.json("revert")["changed"], lab.dump()),
        (&true.into(), original)
    );
    assert_eq!(lab.json("status")["settings"], serde_json::json!([]));
}

/// Injects `fault` into each step of an apply or a revert in turn, and returns how many there were.
fn undo_each_fault(lab: &Lab, is_revert: bool, fault: &str) -> usize {
    let (original, apply) = (lab.dump(), format!("apply --yes {CHANGES}"));
    let command = if is_revert { "revert" } else { &apply };
    let mut faults = 0;
    // Every change is a write or an ioctl, and a sync of the journal comes before and after each
    // ioctl of an apply.
    for call in ["write", "fsync", "/^rename", "/^unlink"]
        .into_iter()
        .chain(is_revert.then_some("ioctl"))
    {
        for step in 1.. {
            if is_revert {
                lab.json(&apply);
            }
            let hit = lab.bed.server.run(&format!(
                "strace -e trace={call} -e inject={call}:{fault}:when={step} {}",
                lab.line(command)
            ));
            if !is_revert && hit.stderr.contains("Nothing is changed") {
                assert_eq!(lab.dump(), original, "after a rollback at {call} {step}");
            }
            lab.json("revert");
            assert_eq!(lab.dump(), original, "{command}: {fault} at {call} {step}");
            if !hit.stderr.contains("INJECTED") && !hit.stderr.contains("SIGKILL") {
                break;
            }
            faults += 1;
        }
    }
    faults
}

#[test]
fn a_kill_or_a_failure_at_any_step_is_undone() {
    let cases = [
        (false, "signal=KILL"),
        (false, "error=EIO"),
        (true, "signal=KILL"),
        (true, "error=EIO"),
    ];
    let labs: Option<Vec<Lab>> = cases.iter().map(|_| Lab::new()).collect();
    let Some(labs) = labs.filter(|_| require(&["strace"])) else {
        return;
    };
    // Side by side, since they mostly wait for the kernel and the disk.
    let faults: usize = std::thread::scope(|scope| {
        let start = |(lab, (is_revert, fault))| {
            scope.spawn(move || undo_each_fault(&lab, is_revert, fault))
        };
        let threads: Vec<_> = labs.into_iter().zip(cases).map(start).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .sum()
    });
    assert!(faults > 80, "{faults}");
}

#[test]
fn a_value_that_a_later_step_undoes_fails_the_apply() {
    let Some(lab) = Lab::new() else { return };
    let original = lab.dump();
    // Two names for one value, as some drivers have with rx-usecs and tx-usecs.
    let tied = format!(
        "unshare --mount sh -ec 'mount --bind /proc/sys/net/ipv4/udp_rmem_min \
         /proc/sys/net/ipv4/udp_wmem_min; {}'",
        lab.line(
            "apply --yes --set sysctl.net.ipv4.udp_rmem_min=5000 --set \
             sysctl.net.ipv4.udp_wmem_min=6000"
        )
    );
    assert_mentions(
        &lab.bed.server.run(&tied).expect_status(1).stderr,
        &[
            "udp_rmem_min did not stay at 5000",
            "made it 6000",
            "Nothing is changed",
        ],
    );
    assert_eq!(lab.dump(), original);
}

#[test]
fn what_someone_else_changed_is_kept_unless_forced() {
    let Some(lab) = Lab::new() else { return };
    let original = lab.dump();
    for (flag, is_kept) in [("--force", false), ("", true)] {
        lab.json(&format!("apply --yes {CHANGES}"));
        lab.bed.server.must("sysctl -w net.ipv4.udp_rmem_min=5000");
        let status = lab.json("status");
        let drifted: Vec<&Value> = status["settings"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|setting| setting["state"] == "drifted")
            .map(|setting| &setting["key"])
            .collect();
        assert_eq!(drifted, ["sysctl.net.ipv4.udp_rmem_min"]);
        assert_eq!(
            lab.tune(&format!("revert {flag}"))
                .expect_status(0)
                .stderr
                .contains("someone else"),
            is_kept
        );
        assert_eq!(
            lab.dump(),
            if is_kept {
                original.replace("min:4096", "min:5000")
            } else {
                original.clone()
            }
        );
    }
}

#[test]
fn a_journal_is_never_restored_in_another_namespace() {
    let Some(lab) = Lab::new() else { return };
    lab.json("apply --yes --interface eth0 --set gro=on");
    lab.bed.client.must("ethtool -K eth0 gro on");
    assert_mentions(
        &lab.bed
            .client
            .run(&lab.line("revert"))
            .expect_status(0)
            .stderr,
        &["left alone"],
    );

    assert!(
        !lab.bed
            .client
            .must("ethtool -k eth0")
            .contains("generic-receive-offload: off")
    );
    assert_eq!(lab.json("revert")["settings"][0]["state"], "restored");
}

#[test]
fn the_watchdog_reverts_what_is_not_confirmed_even_after_a_hangup() {
    let Some(lab) = Lab::new() else { return };
    let (original, apply) = (
        lab.dump(),
        lab.line(&format!("apply --yes {CHANGES} --revert-after 1s")),
    );
    let mut session = lab.bed.server.spawn(&format!(
        "setsid sh -c 'trap \"kill -KILL 0\" HUP; {apply}; sleep 60 & wait'"
    ));
    session.wait_for_output("tune confirm");
    session.signal(Signal::HUP);
    wait_for("the watchdog", || (lab.dump() == original).then_some(()));
    assert_mentions(
        &lab.tune("confirm").expect_status(1).stderr,
        &["nothing waits"],
    );

    lab.bed.server.must(&apply.replace("1s", "2s"));
    lab.json("confirm");
    std::thread::sleep(std::time::Duration::from_millis(2500));
    assert_ne!(lab.dump(), original);
}

#[test]
fn confirm_and_the_watchdog_find_an_apply_that_is_not_the_last() {
    let Some(lab) = Lab::new() else { return };
    lab.json("apply --yes --interface eth0 --set gro=on");
    let with_gro = lab.dump();
    // A failed `steer --undo` moves an older transaction to the end in this way.
    let apply_and_reorder = |flags: &str| {
        lab.json(&format!("apply --yes --interface eth0 {flags}"));
        let files = fs::read_dir(lab.state.path())
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let file = files
            .into_iter()
            .find(|file| file.extension().is_some_and(|end| end == "json"))
            .unwrap();
        let mut journal: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        journal["transactions"].as_array_mut().unwrap().reverse();
        let draft = file.with_extension("new");
        fs::write(&draft, journal.to_string())
            .and_then(|()| fs::rename(draft, file))
            .unwrap();
    };
    apply_and_reorder("--set rps.0=0 --revert-after 2s");
    wait_for("the watchdog", || {
        (lab.json("status")["settings"].as_array()?.len() == 1).then_some(())
    });
    assert_eq!(lab.dump(), with_gro);
    apply_and_reorder("--set rps.0=0 --revert-after 60s");
    lab.json("confirm");
    assert!(lab.json("status")["reverts_in_ns"].is_null());
}

#[test]
fn two_applies_at_once_dont_interleave() {
    let Some(lab) = Lab::new() else { return };
    let original = lab.dump();
    let both = [CHANGES, "--interface eth0 --set channels=3 --set rfs=512"].map(|changes| {
        lab.bed
            .server
            .spawn(&lab.line(&format!("apply --yes {changes}")))
    });
    both.into_iter()
        .for_each(|apply| _ = apply.finish().expect_status(0));
    lab.json("revert");
    assert_eq!(lab.dump(), original);
}

#[test]
fn an_edited_plan_applies_and_leaves_nothing_to_plan() {
    let Some(lab) = Lab::new() else { return };
    let (original, file) = (lab.dump(), lab.state.path().join("plan.json"));
    lab.tune(&format!(
        "plan --interface eth0 --goal throughput --out {}",
        file.display()
    ))
    .expect_status(0);
    fs::write(
        &file,
        format!(
            "\u{feff}{}",
            fs::read_to_string(&file)
                .unwrap()
                .replace('\n', "\r\n")
                .replace("\"auto\"", "\"Auto \"")
        ),
    )
    .unwrap();
    assert_eq!(
        lab.json(&format!("apply --yes {}", file.display()))["changed"],
        true
    );
    let again = lab.json("plan --interface eth0 --goal throughput");
    assert!(
        again["changes"] == serde_json::json!([])
            && again["skipped"]
                .as_array()
                .unwrap()
                .iter()
                .any(|skipped| skipped["key"] == "irq"),
        "{again}"
    );
    lab.json("revert");
    assert_eq!(lab.dump(), original);
}

#[test]
fn what_cant_be_done_is_refused_with_nothing_changed() {
    let Some(lab) = Lab::new() else { return };
    let original = lab.dump();
    for (set, status, cause) in [
        ("grro=off", 2, "no setting \"grro\""),
        ("channels=9", 2, "the most that it takes is 4"),
        ("rps=8000", 2, "CPU 8000 is not online"),
        ("rps.4=0", 2, "no queue 4"),
        ("irq=0", 2, "names no IRQ"),
        ("rp-filter=2", 2, "--allow no-source-validation"),
        ("notrack.53=on", 2, "--allow conntrack-bypass"),
        (
            "'rule.0=udp4 dst-port 53 drop'",
            1,
            "its driver doesn't have",
        ),
        ("sysctl.kernel.hostname=1", 2, "not among the sysctls"),
        ("rx-usecs=0", 1, "its driver doesn't have"),
        ("sysctl.net.ipv4.udp_rmem_min=0", 1, "Nothing is changed"),
    ] {
        assert_mentions(
            &lab.tune(&format!(
                "apply --yes --interface eth0 --set gro=on --set {set}"
            ))
            .expect_status(status)
            .stderr,
            &[cause],
        );
    }
    let ((as_nobody, _folder), state) = (unprivileged(), lab.state.path().display());
    let apply = lab.line("apply --yes --interface eth0 --set gro=on --set rps=0");
    for (line, cause) in [
        (apply.replace(SHORTWIRE, &as_nobody), "needs root"),
        (
            format!("unshare --mount sh -c 'mount -o remount,bind,ro /sys && {apply}'"),
            "read-only",
        ),
        (
            format!(
                "unshare --mount sh -c 'mount -t tmpfs -o size=4k full {state} && echo \
                 >{state}/filler && {apply}'"
            ),
            "no space left",
        ),
    ] {
        assert_mentions(&lab.bed.server.run(&line).expect_status(1).stderr, &[cause]);
    }
    assert_eq!(lab.dump(), original);
}

#[test]
fn settings_that_depend_on_others_revert_and_so_do_those_of_a_queue_that_came_back() {
    let Some(lab) = Lab::new() else { return };
    let original = lab.dump();
    lab.json("apply --yes --interface eth0 --set gro=on --set threaded-napi=on");
    lab.json("apply --yes --interface eth0 --set gro=off --set threaded-napi=off --set channels=2");
    lab.bed.server.must("ethtool -L eth0 rx 4 tx 4");
    lab.json("revert");
    assert_eq!(lab.dump(), original);
    lab.bed.server.must("ethtool -L eth0 tx 2");
    lab.json("apply --yes --interface eth0 --set channels=4 --set xps.3=0");
}

#[test]
fn what_cant_be_restored_stays_in_the_journal_until_it_is_forgotten() {
    let Some(lab) = Lab::new() else { return };
    lab.json(
        "apply --yes --interface eth0 --set gro=on --set rps.0=0 --set \
         sysctl.net.ipv4.udp_rmem_min=8192",
    );
    let revert = |flag: &str| {
        lab.bed.server.run(&format!(
            "unshare --mount sh -c 'mount -o remount,bind,ro /sys && {} {flag}'",
            lab.line("revert")
        ))
    };
    assert_mentions(
        &revert("").expect_status(1).stderr,
        &["rps.0 of eth0", "--forget"],
    );
    assert_mentions(
        &lab.tune("apply --yes --interface eth0 --set gro=on")
            .expect_status(1)
            .stderr,
        &["cut short"],
    );
    lab.bed.server.must("sysctl -w net.ipv4.udp_rmem_min=5000");
    assert_mentions(
        &revert("--forget").expect_status(0).stderr,
        &["Forgotten", "someone else"],
    );
    assert_mentions(
        &lab.dump(),
        &["generic-receive-offload: off", "udp_rmem_min:5000"],
    );
    assert_eq!(lab.json("status")["settings"], serde_json::json!([]));
}

#[test]
fn a_journal_that_cannot_be_saved_holds_up_no_revert_and_loses_nothing() {
    let Some(lab) = Lab::new() else { return };
    let (before, state) = (lab.dump(), lab.state.path().display());
    lab.bed
        .server
        .must(&format!("mount -t tmpfs -o size=64k none {state}"));
    lab.json("apply --interface eth0 --set gro=on --yes");
    lab.json("apply --interface eth0 --set rps=0 --yes");
    lab.bed.server.run(&format!(
        "dd if=/dev/zero of={state}/filler bs=4k count=100"
    ));
    lab.tune("revert --forget");
    assert_eq!(lab.dump(), before);
}
