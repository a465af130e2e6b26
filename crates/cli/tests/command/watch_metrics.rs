//! The metrics of `watch`, the rules and the dashboard, against a real Prometheus.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;
use shortwire_testbed::{Host, require, wait_for};

use crate::explain_port::{python_bed, python_server};
use crate::support::*;
use crate::watch::{ECHO, Watch, echo_load};

const RULES: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../packaging/prometheus-rules.yml"
);
const DASHBOARD: &str = include_str!("../../../../packaging/grafana-dashboard.json");

/// The body that it announces never comes, which must make no difference.
fn http(host: &Host, request: &str) -> String {
    host.enter(|| {
        let mut stream = TcpStream::connect("127.0.0.1:9953").unwrap();
        let head = format!("{request} HTTP/1.1\r\nContent-Length: {}\r\n\r\n", u64::MAX);
        stream.write_all(head.as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    })
}

/// Whether a query gives a number.
fn has_data(host: &Host, query: &str) -> bool {
    let query = shlex::try_quote(query).unwrap();
    let answer = host.run(&format!(
        "promtool query instant http://127.0.0.1:9090 {query}"
    ));
    answer.stdout.contains("=>") && !answer.stdout.contains("NaN")
}

#[test]
fn prometheus_scrapes_it_alerts_on_a_stall_and_answers_every_query_of_the_dashboard() {
    let Some(bed) = python_bed().filter(|_| require(&["prometheus", "promtool"])) else {
        return;
    };
    let server = python_server(&bed, ECHO);
    let folder = Folder::new();
    let textfile = folder.path("shortwire.prom").display().to_string();
    let watch = Watch::start(
        &bed.server,
        &format!("--port 7000 --metrics-listen 127.0.0.1:9953 --prometheus {textfile}"),
    );
    let _load = echo_load(&bed, "--rate 200 --duration 100s");
    folder.write(
        "prometheus.yml",
        format!(
            "global: {{scrape_interval: 500ms, evaluation_interval: 500ms}}
rule_files: [{RULES}]
scrape_configs: [{{job_name: shortwire, static_configs: [{{targets: ['127.0.0.1:9953']}}]}}]"
        ),
    );
    let _prometheus = bed.server.spawn(&format!(
        "prometheus --config.file={0}/prometheus.yml --storage.tsdb.path={0}/data \
         --web.listen-address=127.0.0.1:9090",
        folder.0.path().display()
    ));
    let await_data = |query: &str| wait_for(query, || has_data(&bed.server, query).then_some(()));
    await_data("rate(shortwire_requests_total[1m]) > 0");
    let alert =
        "ALERTS{alertname='ShortwireStall', alertstate='firing', port='7000', cause='stopped'}";
    assert!(!has_data(&bed.server, alert));
    server.freeze(400);
    await_data(alert);

    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    for panel in dashboard["panels"].as_array().unwrap() {
        for target in panel["targets"].as_array().unwrap() {
            let query = target["expr"]
                .as_str()
                .unwrap()
                .replace("$__rate_interval", "1m");
            await_data(&query.replace("$instance", ".*").replace("$port", ".*"));
        }
    }

    for (request, status) in [("POST /metrics", "405"), ("GET /../etc/passwd", "404")] {
        assert_eq!(http(&bed.server, request).split(' ').nth(1), Some(status));
    }
    let response = http(&bed.server, "GET /metrics");
    folder.write("served", response.split_once("\r\n\r\n").unwrap().1);
    watch.stop();
    folder.must(&format!(
        "promtool check metrics <served; promtool check metrics <{textfile}; promtool check rules \
         {RULES}"
    ));
    assert_mentions(
        &folder.read("shortwire.prom"),
        &["kind=\"stall\",cause=\"stopped\"} 1"],
    );
}
