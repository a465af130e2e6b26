//! Over SSH, a change that cuts the host off is undone, and any other stays.

use shortwire_testbed::{Host, Process, SERVER_IP, wait_for};

use crate::ssh::Hosts;
use crate::support::*;

const HARMLESS: &str = "--interface eth0 --set gro=on";
/// Once [`route_asymmetrically`] has run, strict source validation drops all that the client sends.
const CUT: &str = "--interface eth0 --set rp-filter=1";

/// The server's packets reach the client over a second link.
fn route_asymmetrically(hosts: &Hosts) {
    let (client, server) = (&hosts.bed.client, &hosts.bed.server);
    client.must(&format!(
        "ip link add back up type veth peer name back netns {}",
        server.pid()
    ));
    for (host, ip) in [(client, "198.18.2.1"), (server, "198.18.2.2")] {
        host.must(&format!(
            "sh -ec 'ip link set back up; ip address add {ip}/24 dev back
             sysctl -qw net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.eth0.rp_filter=0 \
             net.ipv4.conf.back.rp_filter=0'"
        ));
    }
    server.must(&format!(
        "ip route add {} via 198.18.2.1",
        shortwire_testbed::CLIENT_IP
    ));
}

fn filter(host: &Host) -> String {
    host.must("sysctl -n net.ipv4.conf.eth0.rp_filter")
        .trim()
        .into()
}

fn apply(hosts: &Hosts, changes: &str) -> String {
    format!(
        "tune apply --yes --json --state-dir {} {changes}",
        hosts.sshd.tmp().display()
    )
}

/// With no environment, as under sudo, and with no output until the end, as under Ansible.
fn in_login(hosts: &Hosts, args: &str) -> Process {
    let script =
        format!("out=$(env -i {SHORTWIRE} {args}); status=$?; echo \"$out\"; exit $status");
    hosts.bed.client.spawn(&format!(
        "{} far {}",
        hosts.sshd.command(),
        shlex::try_quote(&script).unwrap()
    ))
}

fn through_ssh(hosts: &Hosts, args: &str) -> Process {
    hosts.spawn(&format!("{args} --ssh far"))
}

#[test]
fn a_host_that_is_cut_off_comes_back_by_itself() {
    let ways: [fn(&Hosts, &str) -> Process; 2] = [through_ssh, in_login];
    let Some(all) = ways
        .iter()
        .map(|_| Hosts::new())
        .collect::<Option<Vec<_>>>()
    else {
        return;
    };
    let mut applies = Vec::new();
    for (hosts, way) in all.iter().zip(ways) {
        route_asymmetrically(hosts);
        applies.push(way(hosts, &apply(hosts, CUT)));
        wait_for("the change", || {
            (filter(&hosts.bed.server) == "1").then_some(())
        });
        hosts
            .bed
            .client
            .run(&format!(
                "{} -oConnectTimeout=1 far true",
                hosts.sshd.command()
            ))
            .expect_status(255);
    }
    for (hosts, applying) in all.iter().zip(applies) {
        wait_for("the watchdog", || {
            (filter(&hosts.bed.server) == "0").then_some(())
        });
        // ARP was cut off too, and a connection fails if it meets the end of those attempts.
        wait_for("a new login", || {
            let login = format!("{} far true", hosts.sshd.command());
            (hosts.bed.client.run(&login).status == Some(0)).then_some(())
        });
        assert_mentions(&applying.finish().expect_status(1).stderr, &["the changes"]);
    }
}

#[test]
fn a_harmless_change_confirms_itself_unless_a_time_is_given() {
    let Some(hosts) = Hosts::new() else { return };
    let tune = |action: &str| {
        run_in(
            &hosts.bed.server,
            &format!("tune {action} --state-dir {}", hosts.sshd.tmp().display()),
        )
    };
    for way in [through_ssh, in_login] {
        let applied = way(&hosts, &apply(&hosts, HARMLESS))
            .finish()
            .expect_status(0)
            .json();
        let status = tune("status");
        assert!(
            applied["changed"] == true && applied["reverts_in_ns"].is_null(),
            "{applied}"
        );
        assert!(
            status["settings"][0]["state"] == "applied" && status["reverts_in_ns"].is_null(),
            "{status}"
        );
        tune("revert");

        way(
            &hosts,
            &apply(&hosts, &format!("{HARMLESS} --revert-after 50s")),
        )
        .finish()
        .expect_status(0);
        assert!(tune("status")["reverts_in_ns"].is_u64());
        tune("revert");
    }
}

#[test]
fn a_connection_that_was_open_already_confirms_nothing() {
    let Some(hosts) = Hosts::new() else { return };
    let (server, folder) = (&hosts.bed.server, Folder::new());
    let shared = format!(
        "{} -oControlPath={}",
        hosts.sshd.command(),
        folder.path("control").display()
    );
    let _master = hosts.bed.client.spawn(&format!("{shared} -M -N far"));
    wait_for("the master", || {
        folder.path("control").exists().then_some(())
    });
    server.must(
        "nft 'table ip t { chain c { type filter hook input priority 0; tcp flags == syn counter \
         reject with tcp reset; }; }'",
    );

    let mut applying = hosts.spawn(&format!(
        "{} --ssh far --ssh-command '{shared}'",
        apply(&hosts, HARMLESS)
    ));
    wait_for("a new connection", || {
        (!server.must("nft list ruleset").contains("packets 0 ")).then_some(())
    });
    assert!(applying.is_running());
    server.must("nft flush ruleset");
    assert!(applying.finish().expect_status(0).json()["reverts_in_ns"].is_null());
}

#[test]
fn the_server_of_ssh_listens_only_where_it_is_measured() {
    let Some(hosts) = Hosts::new() else { return };
    let (client, server) = (&hosts.bed.client, &hosts.bed.server);
    server.must("ip address add 198.18.1.7/24 dev eth0");
    // 198.18.9.9 is the server's address outside a NAT.
    client.must(&format!(
        "sh -ec 'ip route add 198.18.9.9 dev eth0
         nft \"table ip t {{ chain c {{ type nat hook output priority 0; ip daddr 198.18.9.9 dnat \
         to {SERVER_IP}; }}; }}\"'"
    ));
    for (target, bound) in [("198.18.1.7", "198.18.1.7"), ("198.18.9.9", SERVER_IP)] {
        let mut ping = hosts.spawn(&format!(
            "ping {target} --ssh far --interval 1ms --background --background-rate 1M"
        ));
        ping.wait_for_progress();
        let listening = server.must("ss -Huln");
        assert_mentions(
            &listening,
            &[&format!("{bound}:4321"), &format!("{bound}:4322")],
        );
        assert!(
            listening.lines().all(|line| line.contains(bound)),
            "{listening}"
        );
        ping.interrupt().expect_status(0);
    }
}
