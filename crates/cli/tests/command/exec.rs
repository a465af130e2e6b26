//! `--exec`, through `nsenter` into a namespace that stands for a container.

use shortwire_testbed::{Bed, SERVER_IP};

use crate::support::*;

fn exec_flag(bed: &Bed) -> String {
    format!(
        "--exec 'nsenter --target {} --net --mount'",
        bed.server.pid()
    )
}

#[test]
fn a_server_is_started_and_its_host_is_read_through_the_command() {
    let Some(bed) = Bed::new() else { return };
    let exec = exec_flag(&bed);
    let ping = run_in(
        &bed.client,
        &format!("ping {SERVER_IP} {exec} --count 50 --warmup 0"),
    );
    assert_all_answered(&ping, 50);
    assert_eq!(
        (
            &ping["server"]["requests"],
            &ping["remote"]["counters"]["UdpInDatagrams"]
        ),
        (&50.into(), &50.into())
    );

    bed.server
        .must("ip link add only-there type veth peer name its-peer");
    for command in ["snapshot", "snapshot --ssh-copy"] {
        assert_mentions(
            &run_in(&bed.client, &format!("{command} {exec}")).to_string(),
            &["only-there"],
        );
    }
    assert_eq!(
        run_in(&bed.client, &format!("doctor {exec} --duration 100ms"))["kind"],
        "doctor"
    );
}

#[test]
fn settings_are_made_and_undone_through_the_command() {
    let Some(bed) = Bed::new() else { return };
    let folder = Folder::new();
    let there = format!(
        "{} --state-dir {}",
        exec_flag(&bed),
        folder.path("state").display()
    );
    let had_gro = has_gro(&bed.server);
    let other = if had_gro { "off" } else { "on" };
    run_in(
        &bed.client,
        &format!("tune apply {there} --yes --interface eth0 --set gro={other}"),
    );
    assert_eq!(
        (has_gro(&bed.server), has_gro(&bed.client)),
        (!had_gro, had_gro)
    );
    run_in(&bed.client, &format!("tune revert {there}"));
    assert_eq!(has_gro(&bed.server), had_gro);

    let variants =
        format!("[[variant]]\nname = 'a'\n[[variant]]\nname = 'b'\nsettings.gro = '{other}'");
    folder.write(
        "gro.toml",
        format!("rounds = 2\nclient = 'ping --count 20 --warmup 0'\n{variants}"),
    );
    let file = folder.path("gro.toml");
    let compared = run_in(
        &bed.client,
        &format!("compare {} {there} --target {SERVER_IP}", file.display()),
    );
    assert_eq!(
        (&compared["rounds"], has_gro(&bed.server)),
        (&2.into(), had_gro)
    );
}

#[test]
fn a_command_that_cannot_carry_an_agent_is_told_why() {
    for (arguments, status, cause) in [
        ("ping --exec env", 2, "as the TARGET"),
        ("snapshot --exec ''", 2, "needs a command"),
        ("snapshot --exec env --ssh host", 2, "cannot be used with"),
        ("snapshot --exec no-such-program", 1, "no-such-program"),
        (
            r#"snapshot --exec 'sh -c "exec \"\$@\" </dev/null" -'"#,
            1,
            "must pass its input on",
        ),
    ] {
        assert_mentions(&shortwire(arguments).expect_status(status).stderr, &[cause]);
    }
}
