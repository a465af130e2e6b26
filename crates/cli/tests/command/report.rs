//! `report`, in a real browser.

use std::fs;

use shortwire_testbed::{Bed, Host, SERVER_IP, require};

use crate::compare::File;
use crate::support::*;

/// The page as Chromium has built it, and what it said on its console. The host has no way out.
pub fn open(host: &Host, file: &File, name: &str) -> (String, Vec<String>) {
    let flags = "--headless --no-sandbox --disable-gpu --no-first-run \
                 --disable-background-networking --enable-logging=stderr --dump-dom";
    let finished = host
        .run(&format!(
            "chromium {flags} --user-data-dir={} file://{}",
            file.path("profile"),
            file.path(name)
        ))
        .expect_status(0);
    (
        finished.stdout,
        finished
            .stderr
            .lines()
            .filter(|line| line.contains(":CONSOLE"))
            .map(String::from)
            .collect(),
    )
}

#[test]
fn every_chart_opens_with_no_error_and_no_request_and_names_stay_text() {
    const VARIANT: &str = "=1+1</b><script>alert(1)</script><img src=//198.18.1.2/x>";
    let Some(bed) = require(&["chromium"]).then(Bed::new).flatten() else {
        return;
    };
    let file = File::new(&format!(
        "rounds = 2\nclient = 'ping --count 100 --warmup 0'\n[[variant]]\nname = \
         'a'\n[[variant]]\nname = '{VARIANT}'"
    ));
    let program = file.path("=<b>srv");
    fs::copy(SHORTWIRE, &program).unwrap();
    bed.server.must(
        "sh -ec 'ip link add \"=<i>if\" type veth peer name peer0; echo 1 > \
         \"/sys/class/net/=<i>if/queues/rx-0/rps_cpus\"'",
    );
    let server = Server::await_port(bed.server.spawn(&format!("'{program}' serve --workers 1")));
    let load = bed.client.spawn(&format!(
        "{SHORTWIRE} load {SERVER_IP} --rate 20k --duration 3s --out {}",
        file.path("load.json")
    ));
    let commands = [
        "explain --port 4321 --duration 300ms".into(),
        format!("profile --pid {} --duration 1s", server.process.pid()),
        "snapshot".into(),
        "doctor --duration 100ms".into(),
        "top --interval 50ms".into(),
        "tune plan --interface eth0 --goal latency".into(),
        "budget --link 10G --frame 64".into(),
        "serve --listen :7 --duration 1ms".into(),
        file.compare(&format!(
            "--lab --stages --csv {}",
            file.path("variants.csv")
        )),
        "ping --lab --sizes 32-512 --count 50 --warmup 0".into(),
        "load --lab --find-max --duration 50ms --warmup 0 --server-args '--work 1ms'".into(),
    ];
    let mut saved = vec![file.path("load.json")];
    for (index, command) in commands.iter().enumerate() {
        saved.push(file.path(&format!("{index}.json")));
        run_in(
            &bed.server,
            &format!("{command} --out {}", saved[index + 1]),
        );
    }
    load.finish().expect_status(0);
    crate::stored::assert_valid(&saved);
    let written = run(&format!(
        "report {} --out {} --csv {}",
        saved.join(" "),
        file.path("report.html"),
        file.path("fields.csv")
    ));
    assert_eq!(written["verdicts"].as_array().unwrap().len(), saved.len());

    let (page, console) = open(&bed.client, &file, "report.html");
    assert_eq!(console, [""; 0]);
    let charts = [
        "Percentiles",
        "Histogram",
        "Round trip over time",
        "Latency against load",
        "Latency against size",
        "Stage waterfall",
        "Each variant against",
        "Queues and CPUs",
        "Flame graph",
    ];
    assert_mentions(&page, &charts);
    assert_mentions(
        &page,
        &[
            "=1+1&lt;/b&gt;&lt;script&gt;",
            "=&lt;i&gt;if",
            "=&lt;b&gt;srv",
            "shortwire load 198",
        ],
    );
    assert!(
        !page.contains("<script")
            && !page.contains("<img")
            && !page.contains("<i>")
            && !page.contains("NaN")
    );
    // The page's policy turns any request into a console error, as this one shows.
    fs::write(
        file.path("control.html"),
        fs::read_to_string(file.path("report.html")).unwrap() + "<img src='http://198.18.1.2/x'>",
    )
    .unwrap();
    assert_eq!(open(&bed.client, &file, "control.html").1.len(), 1);

    let cells = ["fields.csv", "variants.csv"]
        .map(|name| fs::read_to_string(file.path(name)).unwrap())
        .concat();
    assert_mentions(&cells, &[&format!("\n'{VARIANT}"), ",'=<i>if", ",'=<b>srv"]);
    assert!(cells.split([',', '\n']).all(|cell| !cell.starts_with('=')));
}

#[test]
fn a_file_that_is_no_result_or_from_a_newer_release_is_refused() {
    for (text, expected) in [
        ("", "holds no"),
        ("rounds = 3", "line 1"),
        ("[1]", "no `kind`"),
        ("{\"kind\": \"run\", \"version\": 2}", "newer shortwire"),
        ("{\"kind\": \"run\", \"version\": 1}", "missing field"),
    ] {
        let file = File::new(text);
        let finished = shortwire(&format!(
            "report {} --out {}",
            file.path("experiment.toml"),
            file.path("out.html")
        ));
        assert_mentions(&finished.expect_status(2).stderr, &[expected]);
        assert!(!fs::exists(file.path("out.html")).unwrap());
    }
}
