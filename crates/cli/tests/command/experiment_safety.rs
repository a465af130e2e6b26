//! Experiments keep out of each other's way, and say what they could not put back.

use shortwire_testbed::{Bed, Process, wait_for};

use crate::support::*;

const VARIANTS: &str =
    "\nbetter = 'lower'\nrounds = 2\n[[variant]]\nname = 'a'\n[[variant]]\nname = 'b'\n";

#[test]
fn a_second_experiment_on_an_interface_is_refused() {
    let Some(bed) = Bed::new() else { return };
    let folder = Folder::new();
    let slow = "command = 'touch running; while [ -e running ]; do sleep 0.02; done; echo 1'";
    folder.write(
        "first.toml",
        format!("{slow}{VARIANTS}settings = {{ gro = 'on' }}"),
    );
    folder.write(
        "changes.toml",
        format!("command = 'echo 1'{VARIANTS}settings = {{ rps = '0' }}"),
    );
    folder.write("measures.toml", format!("command = 'echo 1'{VARIANTS}"));
    let compare = |name: &str, interface: &str| {
        bed.server.spawn(&folder.line(&format!(
            "exec {SHORTWIRE} compare {name}.toml --interface {interface} --state-dir {name}"
        )))
    };
    let first = compare("first", "eth0");
    wait_for("the first", || {
        folder.path("running").exists().then_some(())
    });
    for name in ["changes", "measures"] {
        assert_mentions(
            &compare(name, "eth0").finish().expect_status(1).stderr,
            &["another experiment is running on eth0"],
        );
    }
    compare("changes", "lo").finish().expect_status(0);
    first.interrupt();
    compare("changes", "eth0").finish().expect_status(0);
}

#[test]
fn every_failure_to_restore_is_in_the_result_however_the_experiment_ends() {
    let folder = Folder::new();
    let teardowns = "teardown = 'echo outer; false'\n\
                     better = 'lower'\n\
                     [[variant]]\n\
                     name = 'a'\n\
                     teardown = 'echo inner; false'\n\
                     [[variant]]\n\
                     name = 'b'\n\
                     teardown = 'echo inner; false'";
    for (start, ended) in [
        ("command = 'echo 1'", "failed"),
        ("command = 'echo 1'\nsetup = 'false'", "failed"),
        ("command = 'echo 1'\noptional = true", "failed"),
        ("command = 'touch running; sleep 50'", "interrupted"),
    ] {
        folder.write("e.toml", format!("{start}\n{teardowns}"));
        let mut compare =
            Process::spawn(&folder.line(&format!("exec {SHORTWIRE} compare e.toml --json")));
        wait_for("the trial", || {
            (!compare.is_running() || folder.path("running").exists()).then_some(())
        });
        let finished = if ended == "interrupted" {
            compare.interrupt()
        } else {
            compare.finish()
        }
        .expect_status(1);
        let comparison = finished.json();
        assert_eq!(comparison["ended"], ended, "{start}");
        assert_eq!(
            comparison["restore_failures"].as_array().unwrap().len(),
            2,
            "{comparison}"
        );
        assert_mentions(
            comparison["error"].as_str().unwrap(),
            &["printed: inner", "printed: outer"],
        );
    }
}
