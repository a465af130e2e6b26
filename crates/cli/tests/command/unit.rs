//! The packaged unit, under a real systemd in QEMU.

use shortwire_testbed::{Guest, VIRTIO_IP, wait_for};

use crate::support::*;

const UNIT: &str = include_str!("../../../../packaging/shortwire.service");

#[test]
fn in_the_guest_the_hardened_unit_serves_without_privileges_and_stops_cleanly() {
    let Some(mut guest) = Guest::boot("6.12", 4, &[SHORTWIRE, "/lib/systemd/systemd"]) else {
        return;
    };
    guest.must(&format!(
        "mkdir -p /etc/systemd/system /etc/default /usr/bin /var/tmp; cd /etc/systemd/system
         cp /opt/shortwire /usr/bin; chmod 755 /; echo ID=test >/etc/os-release; printf %032d 1 \
         >/etc/machine-id
         printf %s {} >shortwire.service; mkdir shortwire.service.d
         printf '[Unit]\\nDefaultDependencies=no\\n[Service]\\nStandardOutput=append:/log\\n' \
         >shortwire.service.d/guest.conf
         echo 'SHORTWIRE_ARGS=\"--steer cpu --json\"' >/etc/default/shortwire
         container=test unshare -fpm --mount-proc /opt/systemd --unit=shortwire.service \
         --log-target=kmsg >/dev/null 2>&1 &",
        shlex::try_quote(UNIT).unwrap()
    ));
    wait_for("the service", || {
        let log = guest
            .run("cat /log; dmesg | grep -i 'systemd\\|shortwire'")
            .stdout;
        assert!(!log.contains("Failed with result"), "{log}");
        log.contains("listening").then_some(())
    });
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
