//! Input as users really have it: on stdin, compressed, archived, oddly named or large.

use std::sync::{Arc, Mutex};

use shortwire_testbed::{Bed, Process, require};

use crate::support::*;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/1");

/// What the script's client sent, without the DNS ids.
fn requests_of(folder: &Folder, script: &str) -> Vec<Vec<u8>> {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&seen);
    let peer = Peer::start(move |got| {
        log.lock().unwrap().push(got.bytes[2..].to_vec());
        got.reply(&[&got.bytes[..2], &[got.bytes[2] | 0x80], &got.bytes[3..]].concat());
    });
    folder.must(&script.replace(
        "DNS",
        &format!("ping {} --protocol dns --count 2 --warmup 0", peer.address),
    ));
    seen.lock().unwrap().clone()
}

#[test]
fn queries_are_the_same_from_stdin_compressed_or_in_utf16() {
    if !require(&["gzip", "xz", "iconv"]) {
        return;
    }
    let folder = Folder::new();
    folder.write("queries", "a.test A\nb.test MX\n");
    let clean = requests_of(&folder, "sw DNS --queries queries");
    assert_eq!(clean.len(), 2);
    for script in [
        "cat queries | sw DNS --queries -",
        "gzip <queries >q.gz; sw DNS --queries q.gz",
        "(head -1 queries | gzip; tail -1 queries | gzip) | sw DNS --queries -",
        "xz <queries >q; sw DNS --queries q",
        "iconv -t UTF-16 queries | gzip >q; sw DNS --queries q",
    ] {
        assert_eq!(requests_of(&folder, script), clean, "{script}");
    }
    folder.write(
        "e.toml",
        "rounds = 2\nclient = 'ping'\n[[variant]]\nname = 'a'\n[[variant]]\nname = 'b'\n",
    );
    let experiment =
        "sed \"s/'ping'/'DNS --queries -'/\" e.toml >f.toml; sw compare f.toml <queries";
    assert_eq!(requests_of(&folder, experiment), [&clean[..]; 4].concat());
    let cut =
        folder.run("gzip <queries | head -c 25 >q; sw ping 127.0.0.1:9 --protocol dns --queries q");
    assert_mentions(&cut.expect_status(2).stderr, &["cannot read", "\"q\""]);
}

#[test]
fn every_document_comes_from_stdin_too() {
    let folder = Folder::new();
    for (command, sample) in [
        ("report --csv - FILE", "run"),
        ("snapshot --from FILE", "snapshot"),
    ] {
        let path = format!("{SAMPLES}/{sample}.json");
        let piped = folder.must(&format!("cat {path} | sw {}", command.replace("FILE", "-")));
        assert_eq!(
            piped.stdout,
            folder
                .must(&format!("sw {}", command.replace("FILE", &path)))
                .stdout
        );
    }
    let experiment = "printf 'rounds=2\\nbetter=\"lower\"\\n[[variant]]\\nname=\"a\"\\ncommand=\"\
                      echo 1\"\\n[[variant]]\\nname=\"b\"\\ncommand=\"echo 2\"'";
    assert_eq!(
        folder
            .must(&format!("{experiment} | sw compare - --json"))
            .json()["rounds"],
        2
    );
    let twice = folder.run(
        "echo x | sw ping 127.0.0.1:9 --protocol radius --secret-file - --user a --password-file -",
    );
    assert_mentions(&twice.expect_status(2).stderr, &["both use stdin"]);
}

#[test]
fn a_unit_made_from_stdin_holds_its_plan() {
    let Some(bed) = require(&["systemd-analyze"]).then(Bed::new).flatten() else {
        return;
    };
    let folder = Folder::new();
    folder.must(&format!(
        "cat {SAMPLES}/plan.json | sw tune export /dev/stdin --format systemd --state-dir state \
         >a.service"
    ));
    assert!(
        !folder
            .must("systemd-analyze verify ./a.service")
            .stderr
            .contains("a.service")
    );
    let as_systemd = "sed -n 's/^StandardInputData=//p' a.service | base64 -d | eval \"$(sed -n \
                      's/^ExecStart=//p' a.service)\"";
    bed.server.must(&folder.line(as_systemd));
    assert_mentions(
        &bed.server.must("ethtool -k eth0"),
        &["generic-receive-offload: on"],
    );
}

#[test]
fn a_sosreport_is_read_as_it_comes_and_unpacked_nowhere_else() {
    if !require(&["tar", "xz"]) {
        return;
    }
    let folder = Folder::new();
    folder.must(
        "mkdir -p sos/proc/1/net sos/sos_commands/host sos/var/log tmp outside; cd sos
         cat /proc/stat >proc/stat; cat /proc/net/snmp >proc/1/net/snmp; ln -s 1/net proc/net
         echo ns1 >sos_commands/host/hostname; ln -s sos_commands/host/hostname hostname; echo log \
         >var/log/messages
         chmod 555 proc; cd ..; tar cJf sos.tar.xz sos; tar czf sos.tar.gz -C sos .; chmod 755 \
         sos/proc",
    );
    let read =
        |name: &str| folder.run(&format!("TMPDIR=$PWD/tmp sw snapshot --json --from {name}"));
    let unpacked = read("sos").expect_status(0).json();
    assert_eq!(unpacked["hostname"], "ns1");
    for archive in ["sos.tar.xz", "sos.tar.gz", "- <sos.tar.xz"] {
        assert_eq!(read(archive).expect_status(0).json(), unpacked);
    }

    folder.must(&python(
        "import io, os, tarfile
def write(name, *entries):
    with tarfile.open(name, 'w:gz') as archive:
        for path, link in entries:
            entry = tarfile.TarInfo(path)
            if link: entry.type, entry.linkname = tarfile.SYMTYPE, link
            archive.addfile(entry, io.BytesIO())
outside = os.path.abspath('outside')
write('link.tgz', ('sos/proc', outside), ('sos/proc/planted', None))
write('up.tgz', ('sos/proc/../../../../outside/planted', None), (outside + '/planted', None))
huge = tarfile.TarInfo('sos/proc/kcore'); huge.size = 2 << 30
open('huge.tar', 'wb').write(huge.tobuf())",
    ));
    for (archive, cause) in [
        ("link.tgz", "cannot unpack"),
        ("up.tgz", "nothing about a host"),
        ("huge.tar", "1 GiB"),
    ] {
        assert_mentions(&read(archive).expect_status(2).stderr, &[cause]);
    }
    assert_eq!(folder.must("find tmp outside -mindepth 1").stdout, "");
}

#[test]
fn blank_lines_after_a_secret_are_no_part_of_it() {
    let folder = Folder::new();
    for text in ["my secret", "my secret\n\n", "\u{feff}my secret\r\n \t\r\n"] {
        folder.write("secret", text);
        let (sender, requests) = std::sync::mpsc::channel();
        let peer = Peer::start(move |got| sender.send(got.bytes.to_vec()).unwrap());
        folder.run(&format!(
            "sw ping {} --protocol snmp --secret-file secret --count 1 --warmup 0 --timeout 10ms",
            peer.address
        ));
        let request = requests.try_recv().unwrap();
        assert!(
            request
                .windows(11)
                .any(|field| field == b"\x04\x09my secret"),
            "{text:?}"
        );
    }
}

#[test]
fn no_name_steers_the_terminal() {
    let (folder, name) = (Folder::new(), "a\u{1b}[2J\u{9b}\u{202e}b");
    let mut snapshot: serde_json::Value =
        serde_json::from_slice(&std::fs::read(format!("{SAMPLES}/snapshot.json")).unwrap())
            .unwrap();
    (snapshot["hostname"], snapshot["nics"][0]["name"]) = (name.into(), name.into());
    folder.write("host.json", snapshot.to_string());
    for command in [
        "snapshot --from host.json",
        "snapshot --from host.json --json",
        "doctor --from host.json --prometheus -",
        "report host.json --out -",
        "report host.json --csv -",
        &format!("ping --count '{name}'"),
        &format!("'{name}'"),
        &format!("report '{name}'"),
    ] {
        let finished = folder.run(&format!("CLICOLOR_FORCE=1 sw {command}"));
        let shown = finished.stdout + &finished.stderr;
        assert!(
            shown.contains("202e") && !shown.contains(['\u{1b}', '\u{9b}', '\u{202e}']),
            "{command}: {shown}"
        );
    }
}

#[test]
fn names_that_are_not_utf8_stay_apart() {
    let Some(bed) = Bed::new() else { return };
    let folder = Folder::new();
    bed.server
        .must(&folder.line("ip link add $'e\\xfe' type veth peer name $'e\\xff'"));
    let nics = run_in(&bed.server, "snapshot")["nics"].to_string();
    assert_mentions(&nics, &[r#""e\\xfe""#, r#""e\\xff""#]);
    let script = format!(
        "for name in $'\\xfe' $'\\xff'; do cp {SAMPLES}/run.json $name; done; sw compare $'\\xfe' \
         $'\\xff' --json"
    );
    let variants = &folder.must(&script).json()["variants"];
    assert_eq!(
        [&variants[0]["name"], &variants[1]["name"]],
        ["\\xfe", "\\xff"]
    );
}

#[test]
fn the_memory_of_report_is_in_proportion_and_a_huge_file_is_refused_unread() {
    const SIZE: usize = 8 << 20;
    let folder = Folder::new();
    let report = |flags: &str| {
        Process::spawn(&folder.line(&format!("exec {SHORTWIRE} report {flags}")))
            .finish_with_peak_data()
    };
    let snapshot = |fields: String| {
        folder.write(
            "big",
            format!(r#"{{"kind":"snapshot","version":1,{fields}}}"#),
        )
    };

    snapshot(format!(
        r#""nics":[{{"rss_table":[{}0]}}]"#,
        "12345,".repeat(SIZE / 6)
    ));
    let (finished, peak_kib) = report("big --csv /dev/null");
    finished.expect_status(0);
    assert!(peak_kib << 10 < 20 * SIZE as u64, "{peak_kib}");

    snapshot(format!(r#""nics":[{}{{}}]"#, "{},".repeat(SIZE / 3)));
    assert_mentions(
        &report("big").0.expect_status(2).stderr,
        &["far more values"],
    );

    folder.must("truncate -s 3G big");
    let (finished, peak_kib) = report("big");
    assert_mentions(&finished.expect_status(2).stderr, &["larger than 1024 MiB"]);
    assert!(peak_kib < 100_000, "{peak_kib}");
}
