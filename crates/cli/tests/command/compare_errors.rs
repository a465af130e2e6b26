//! `compare` refuses an experiment with a mistake, and ends one whose verdict would be wrong.

use shortwire_testbed::Process;

use crate::compare::File;
use crate::support::*;

#[test]
fn a_mistake_is_named_by_line_and_key_before_anything_runs() {
    let good = "metric = 'rtt.p50'\n\
                client = 'ping --count 5'\n\
                setup = 'echo x > FOLDER/ran'\n\
                [[variant]]\n\
                name = 'a'\n\
                [[variant]]\n\
                name = 'b'\n\
                client = '--spin'\n\
                server = '--work 1us'\n\
                settings = { gro = 'on' }\n";
    for (from, to, place, expected) in [
        (
            "rtt.p50",
            "rtt.median",
            "line 1, key `metric`",
            "rtt_ns.p50",
        ),
        (
            "ping",
            "pnig",
            "line 2, key `client`",
            "ping, load or explain",
        ),
        ("count 5", "count five", "line 2, key `client`", "--count"),
        ("--spin", "--spinn", "line 8, key `client`", "--spin"),
        (
            "--spin",
            "--tcp --io af-xdp",
            "line 8, key `client`",
            "only UDP",
        ),
        ("--spin", "--out x", "line 8, key `client`", "output flags"),
        ("1us", "1", "line 9, key `server`", "add a unit"),
        (
            "gro = 'on'",
            "gro = 'maybe'",
            "line 10, key `settings.gro`",
            "on or off",
        ),
        (
            "gro = 'on'",
            "gro = 'on', sysctl.net.core.busy_read = 50",
            "line 10, key `settings.sysctl.net.core.busy_read`",
            "never touches",
        ),
        (
            "gro = 'on'",
            "rps = 8000, gro = 'on'",
            "line 10, key `settings.rps`",
            "8000",
        ),
        ("settings", "setings", "line 10, key `setings`", "settings"),
    ] {
        let file = File::new(&good.replace(from, to));
        assert_mentions(
            &shortwire(&file.compare("--lab")).expect_status(2).stderr,
            &[place, expected],
        );
        assert!(file.read("ran").is_empty());
    }
    let file = File::new(good);
    assert_mentions(
        &shortwire(&file.compare("--target 127.0.0.1"))
            .expect_status(2)
            .stderr,
        &["line 9, key `server`", "--lab"],
    );
    let forbid = "echo 0 | tee /proc/sys/user/max_net_namespaces \
                  /proc/sys/user/max_user_namespaces >/dev/null";
    let on_loopback = Process::spawn(&format!(
        "unshare --user --map-root-user sh -ec '{forbid}; exec {SHORTWIRE} {}'",
        file.compare("--lab")
    ));
    assert_mentions(
        &on_loopback.finish().expect_status(1).stderr,
        &["a setting needs the lab's veth pair"],
    );
    assert!(file.read("ran").is_empty() && run(&file.compare("--lab --rounds 2"))["rounds"] == 2);

    let failing = File::new(&good.replace(
        "settings = { gro = 'on' }",
        "setup = 'echo no licence >&2; false'",
    ));
    assert_mentions(
        &shortwire(&failing.compare("--lab")).expect_status(1).stderr,
        &["in \"b\"", "no licence"],
    );
}

#[test]
fn what_would_make_a_verdict_wrong_ends_the_experiment() {
    for (top, second, expected) in [
        (
            "better = 'lower'\ncommand = 'echo 950us'",
            "command = 'echo 1.2ms'",
            "one unit",
        ),
        (
            "metric = 'response.p99'\nclient = 'load --count 9'",
            "client = '--rate 1k'",
            "doesn't measure response_ns.p99",
        ),
        (
            "optional = true\nclient = 'ping --count 9'",
            "teardown = 'false'\n[[variant]]\nname = 'c'",
            "the teardown `false` failed",
        ),
    ] {
        let file = File::new(&format!(
            "{top}\n[[variant]]\nname = 'a'\n[[variant]]\nname = 'b'\n{second}"
        ));
        assert_mentions(
            &shortwire(&file.compare("--lab --rounds 2"))
                .expect_status(1)
                .stderr,
            &[expected],
        );
    }
    let server = Server::start("--tcp --protocol echo");
    let file = File::new(
        &shortwire("compare --print message-size")
            .stdout
            .replace("200ms", "5ms")
            .replace("50ms", "0"),
    );
    assert_eq!(
        run(&file.compare(&format!("--target {} --rounds 2", server.address)))["rounds"],
        2
    );
    assert_mentions(
        &shortwire("compare send-cost").expect_status(2).stderr,
        &["--lab, --ssh DEST or --target"],
    );
}
