//! `snapshot --from` and `doctor --from`: captures of real hosts, and trees that are damaged.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde_json::Value;
use shortwire_testbed::{Process, write_large_host};
use tempfile::TempDir;

use crate::support::*;

fn place(root: &Path, to: &str, from: &Path) {
    fs::create_dir_all(root.join(to).parent().unwrap()).unwrap();
    fs::copy(from, root.join(to)).unwrap();
}

/// The captures are not part of the project, so these tests run only where a variable names their
/// folder.
pub fn captures() -> Option<PathBuf> {
    std::env::var_os("SHORTWIRE_HOSTDATA").map(PathBuf::from)
}

/// Lays a flat capture out as a sosreport would have it.
fn lay_out(capture: &Path) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    place(root.path(), "proc/interrupts", &capture.join("interrupts"));
    for flag in ["i", "c", "g"] {
        for file in fs::read_dir(capture.join("ethtool").join(flag))
            .into_iter()
            .flatten()
            .flatten()
        {
            place(
                root.path(),
                &format!(
                    "sos_commands/networking/ethtool_-{flag}_{}",
                    file.file_name().display()
                ),
                &file.path(),
            );
        }
    }
    root
}

/// `4 CPUs; eth0 33-36`: each NIC's receive IRQs, and its transmit IRQs if those differ.
fn outline(snapshot: &Value) -> String {
    let mut parts = vec![format!(
        "{} CPUs",
        snapshot["cpus"].as_array().unwrap().len()
    )];
    for nic in snapshot["nics"].as_array().unwrap() {
        let [rx, tx] = ["rx_irq", "tx_irq"].map(|field| {
            let queues = nic["queues"].as_array().unwrap();
            assert!(
                queues
                    .iter()
                    .zip(0..)
                    .all(|(queue, index)| queue["index"] == index)
            );
            shortwire_model::units::show_cpus(
                &queues
                    .iter()
                    .filter_map(|queue| Some(queue[field].as_u64()? as usize))
                    .collect::<Vec<_>>(),
            )
        });
        parts.extend((!rx.is_empty()).then(|| {
            format!(
                "{} {}",
                nic["name"].as_str().unwrap(),
                if rx == tx { rx } else { format!("{rx}/{tx}") }
            )
        }));
    }
    parts.join("; ")
}

#[test]
fn real_hosts_give_their_cpus_and_queues() {
    let Some(captures) = captures() else { return };
    for (name, expected) in [
        ("e1000-kvm-2cpu", "2 CPUs; eth0 11; eth1 11"),
        ("ena-arm64-8cpu", "8 CPUs; eth0 58-65"),
        ("i40e-4cpu", "4 CPUs; eth0 33-36; eth2 60; eth3 62-65"),
        (
            "ixgbe-12cpu",
            "12 CPUs; eth0 66-73; eth1 75-82; eth2 63; eth3 64",
        ),
        (
            "ixgbe-igb-32cpu",
            "32 CPUs; eth0 92-99; eth1 101-108; eth2 175-206; eth3 208-239; eth4 142-173; eth5 \
             109-140",
        ),
        (
            "mlx4-16cpu",
            "16 CPUs; eth0 162-165/161; eth1 167-170/166; eth6 113-120; eth7 121-128",
        ),
        (
            "mlx5-4cpu",
            "4 CPUs; eth0 41; eth1 17; pci:0000:01:00.0 30-33; pci:0000:01:00.1 37-40",
        ),
        ("virtio-1cpu", "1 CPUs; eth0 27/28"),
        ("virtio-2cpu-linux5.4", "2 CPUs; ens3 29/30"),
    ] {
        let capture = captures.join(name);
        let flat = capture
            .join("interrupts")
            .exists()
            .then(|| lay_out(&capture));
        let root = flat
            .as_ref()
            .map_or(capture.as_path(), TempDir::path)
            .display()
            .to_string();
        assert_eq!(
            outline(&run(&format!("snapshot --from {root}"))),
            expected,
            "{name}"
        );
        assert_eq!(
            run(&format!("doctor --from {root}"))["counts"]["problems"],
            0,
            "{name}"
        );
    }
}

#[test]
fn real_series_give_their_differences() {
    let Some(captures) = captures() else { return };
    let sample = |number: u8| {
        let root = tempfile::tempdir().unwrap();
        place(
            root.path(),
            "proc/net/snmp",
            &captures.join(format!("series-snmp/snmp{number}")),
        );
        place(
            root.path(),
            "proc/net/softnet_stat",
            &captures.join(format!("series-softnet/softnet_stat{number}")),
        );
        root
    };
    let samples = [1, 2].map(sample);
    let [first, second] = samples
        .each_ref()
        .map(|root| root.path().display().to_string());
    let no_ports =
        |root: &str| number(&run(&format!("snapshot --from {root}"))["counters"]["UdpNoPorts"]);
    let doctor = run(&format!("doctor --from {first} {second}"));
    assert_eq!(
        (no_ports(&first), number(&doctor["lost"]["no_listener"])),
        (14_809_371, no_ports(&second) - 14_809_371)
    );
    assert!(doctor["duration_ns"].is_null() && doctor["lost"]["backlog"] == 0);
    for (series, file, expected) in [
        (
            "series-interrupts-4cpu/interrupts3",
            "proc/interrupts",
            "4 CPUs; eth0 44; eth4 34-37; eth5 39-42",
        ),
        (
            "series-softnet/softnet_stat3",
            "proc/net/softnet_stat",
            "8 CPUs",
        ),
    ] {
        let root = tempfile::tempdir().unwrap();
        place(root.path(), file, &captures.join(series));
        assert_eq!(
            outline(&run(&format!("snapshot --from {}", root.path().display()))),
            expected
        );
    }
}

#[test]
fn a_saved_snapshot_opens_whole_however_it_was_saved() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("host.json");
    let saved = shortwire("snapshot --json").expect_status(0);
    let utf16: Vec<u8> = [0xfeff]
        .into_iter()
        .chain(saved.stdout.encode_utf16())
        .flat_map(u16::to_le_bytes)
        .collect();
    for bytes in [
        saved.stdout.clone().into_bytes(),
        format!("\u{feff}{}", saved.stdout.replace('\n', "\r\n")).into_bytes(),
        utf16,
    ] {
        fs::write(&file, bytes).unwrap();
        assert_eq!(
            run(&format!("snapshot --from {}", file.display())),
            saved.json()
        );
    }
    for (text, cause) in [
        (
            saved.stdout.replacen("\"version\": 1", "\"version\": 2", 1),
            "newer shortwire",
        ),
        (
            saved.stdout[..saved.stdout.len() / 2].to_owned(),
            "not a snapshot",
        ),
        (
            shortwire("budget --link 1G --frame 64 --json").stdout,
            "not a snapshot",
        ),
        ("[".repeat(100_000), "not a snapshot"),
    ] {
        fs::write(&file, text).unwrap();
        assert_mentions(
            &shortwire(&format!("doctor --from {}", file.display()))
                .expect_status(2)
                .stderr,
            &[cause],
        );
    }
    assert_mentions(
        &shortwire(&format!("doctor --from {}", folder.path().display()))
            .expect_status(2)
            .stderr,
        &["nothing about a host"],
    );
    assert_mentions(
        &shortwire(&format!("doctor --from {0} --out {0}", file.display()))
            .expect_status(2)
            .stderr,
        &["--from"],
    );
}

#[test]
fn a_cut_or_odd_file_is_a_gap_and_never_a_finding() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = [1, 2].map(|second| folder.path().join(second.to_string()));
    write_large_host(&first, 66, 32, 1);
    write_large_host(&second, 66, 32, 2);
    let check = |what: &str| {
        for order in [[&first, &second], [&first, &first]] {
            let doctor = run(&format!(
                "doctor --from {} {}",
                order[0].display(),
                order[1].display()
            ));
            assert_eq!(doctor["findings"], serde_json::json!([]), "{what}");
        }
    };
    assert_eq!(
        run(&format!("snapshot --from {}", second.display()))["nics"][7]["queues"][3]["rx_irq"],
        131
    );
    for root in [&first, &second] {
        for name in [
            "proc/interrupts",
            "proc/stat",
            "proc/net/softnet_stat",
            "proc/net/snmp",
            "sys/devices/system/cpu/online",
        ] {
            let (path, whole) = (root.join(name), fs::read(root.join(name)).unwrap());
            for len in [0, 3, whole.len() / 2, whole.len() - 4] {
                fs::write(&path, &whole[..len]).unwrap();
                check(&format!("{name} cut at {len}"));
            }
            fs::write(
                &path,
                whole.iter().map(|byte| byte ^ 0x80).collect::<Vec<_>>(),
            )
            .unwrap();
            check(name);
            fs::write(&path, whole).unwrap();
        }
    }
}

#[test]
fn a_saved_tree_cant_reach_outside_itself_or_hang_us() {
    let folder = tempfile::tempdir().unwrap();
    write_large_host(folder.path(), 4, 8, 1);
    let path = |name: &str| folder.path().join(name);
    ["proc/interrupts", "proc/stat"]
        .iter()
        .for_each(|name| fs::remove_file(path(name)).unwrap());
    symlink("/proc/interrupts", path("proc/interrupts")).unwrap();
    Process::spawn(&format!("mkfifo {}", path("proc/stat").display()))
        .finish()
        .expect_status(0);
    fs::write(path("hostname"), "\u{1b}[2Jevil\n").unwrap();
    let text = shortwire(&format!("snapshot --from {}", folder.path().display()))
        .expect_status(0)
        .stdout;
    assert_mentions(
        &text,
        &["no proc/interrupts", "not a plain file", "\\u{1b}[2Jevil"],
    );
}
