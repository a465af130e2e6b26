//! The packaged units, under a real systemd in QEMU.

use shortwire_testbed::{Guest, VIRTIO_IP, wait_for};

use crate::support::*;
use crate::watch::causes;

const UNIT: &str = include_str!("../../../../packaging/shortwire.service");
const WATCH_UNIT: &str = include_str!("../../../../packaging/shortwire-watch.service");

/// Starts systemd with this unit, and waits until that has logged `ready`. Its log is /log.
fn start_unit(guest: &mut Guest, name: &str, unit: &str, args: &str, ready: &str) {
    guest.must(&format!(
        "mkdir -p /etc/systemd/system /etc/default /usr/bin /var/tmp; cd /etc/systemd/system
         cp /opt/shortwire /usr/bin; chmod 755 /; echo ID=test >/etc/os-release; printf %032d 1 \
         >/etc/machine-id
         printf %s {} >{name}.service; mkdir {name}.service.d
         printf '[Unit]\\nDefaultDependencies=no\\n[Service]\\nStandardOutput=append:/log\\n' \
         >{name}.service.d/guest.conf
         echo 'SHORTWIRE_ARGS=\"{args}\"' >/etc/default/{name}
         container=test unshare -fpm --mount-proc /opt/systemd --unit={name}.service \
         --log-target=kmsg >/dev/null 2>&1 &",
        shlex::try_quote(unit).unwrap()
    ));
    wait_for("the service", || {
        let log = guest
            .run("cat /log; dmesg | grep -i 'systemd\\|shortwire'")
            .stdout;
        assert!(!log.contains("Failed with result"), "{log}");
        log.contains(ready).then_some(())
    });
}

/// Linux 6.1 has no tracepoints on sockets.
#[test]
fn in_the_guest_the_hardened_unit_of_watch_records_what_each_kernel_shows() {
    for (series, sees_requests) in [("6.12", true), ("6.1", false)] {
        let Some(mut guest) = Guest::boot(series, 4, &[SHORTWIRE, "/lib/systemd/systemd"]) else {
            return;
        };
        let args = "--port 7000 --tcp-port 7000";
        start_unit(&mut guest, "shortwire-watch", WATCH_UNIT, args, "watching");
        let status = guest.must("cat /proc/$(pidof shortwire)/status");
        assert_mentions(&status, &["NoNewPrivs:\t1", "Seccomp:\t2"]);
        guest.outside.enter(|| {
            let socket = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
            for _ in 0..150 {
                socket.send_to(b"anyone?", (VIRTIO_IP, 7000)).unwrap();
            }
        });
        let history = wait_for("the incident", || {
            let history = guest
                .run("/opt/shortwire history --json")
                .expect_status(0)
                .json();
            (history["incidents"][0]["drops"] == 150).then_some(history)
        });
        assert_eq!(causes(&history), ["no_listener"]);
        assert_eq!(
            history["ports"][0]["requests"].is_u64(),
            sees_requests,
            "{history}"
        );
    }
}

#[test]
fn in_the_guest_the_hardened_unit_serves_without_privileges_and_stops_cleanly() {
    let Some(mut guest) = Guest::boot("6.12", 4, &[SHORTWIRE, "/lib/systemd/systemd"]) else {
        return;
    };
    start_unit(
        &mut guest,
        "shortwire",
        UNIT,
        "--steer cpu --json",
        "listening",
    );
    let ping = format!("ping {VIRTIO_IP} --count 20 --warmup 0 --timeout 10s");
    assert_all_answered(&run_in(&guest.outside, &ping), 20);
    let status = guest.must("cat /proc/$(pidof shortwire)/status");
    assert_mentions(
        &status,
        &["CapEff:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"],
    );
    assert!(!status.contains("Uid:\t0"), "{status}");
    let stop = "kill $(pidof shortwire); until grep -q '^}' /log; do sleep 0.1; done; sed -n \
                '/^{/,/^}/p' /log";
    assert_eq!(guest.run(stop).json()["replies"], 20);
}
