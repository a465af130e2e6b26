//! DNS over TLS and over HTTPS, against a real Unbound and a real nginx.

use serde_json::{Value, json};
use shortwire_testbed::{Bed, Certificates, Finished, Nginx, Redis, SERVER_IP, Unbound, require};

use crate::support::*;

struct Setting {
    bed: Bed,
    certificates: Certificates,
    folder: Folder,
}

impl Setting {
    fn new() -> Option<Self> {
        let bed =
            Bed::new().filter(|_| require(&["unbound", "redis-server", "nginx", "openssl"]))?;
        let folder = Folder::new();
        folder.write(
            "queries",
            "www.example.test A\nwww.example.test A D\nwww.example.test A\nno.example.test A\n",
        );
        Some(Self {
            bed,
            certificates: Certificates::make(),
            folder,
        })
    }

    fn unbound(&self, certificate: &str, settings: &str) -> Unbound {
        Unbound::start_encrypted(
            &self.bed.server,
            "",
            &self.certificates,
            certificate,
            settings,
        )
    }

    /// `CA` stands for the flag that trusts the authority.
    fn command(&self, command: &str, port: &str, flags: &str) -> Finished {
        let flags = flags.replace(
            "CA",
            &format!("--ca-file {}", self.certificates.path("ca.pem")),
        );
        let line = format!(
            "sw {command} {SERVER_IP}{port} --protocol dns --queries queries --warmup 0 --timeout \
             5s --json {flags}"
        );
        self.bed.client.run(&self.folder.line(&line))
    }

    #[track_caller]
    fn load(&self, flags: &str) -> Value {
        self.command("load", "", flags).expect_status(0).json()
    }

    #[track_caller]
    fn refusal(&self, port: &str, flags: &str) -> String {
        let finished = self
            .command("load", port, &format!("--count 10 {flags}"))
            .expect_status(1);
        assert_eq!(finished.json()["counts"]["received"], 0);
        finished.stderr
    }
}

fn handshakes(run: &Value) -> [u64; 2] {
    ["full", "resumed"].map(|kind| number(&run["handshakes"][kind]["count"]))
}

#[test]
fn the_counts_are_unbounds_own_over_udp_tls_and_https() {
    let Some(setting) = Setting::new() else {
        return;
    };
    let unbound = setting.unbound("server", "incoming-num-tcp: 100");
    let names = [
        "total.num.queries",
        "num.answer.rcode.NXDOMAIN",
        "num.query.tls",
        "num.query.https",
    ];
    let counters = || names.map(|name| unbound.counter(&setting.bed.server, name));
    for (port, flags, [tls, https]) in [
        (":5353", "", [0, 0]),
        ("", "--tls CA", [4000, 0]),
        ("", "--tls CA --rate 20k --workers 2 --cpus none", [4000, 0]),
        ("", "--https CA", [4000, 4000]),
        (
            "",
            "--https --https-get --insecure --flows 1 --window 1000",
            [4000, 4000],
        ),
    ] {
        let before = counters();
        let run = setting
            .command("load", port, &format!("--count 4000 {flags}"))
            .expect_status(0)
            .json();
        assert_eq!(
            [&run["counts"]["sent"], &run["counts"]["received"]],
            [4000, 4000],
            "{flags}"
        );
        assert_eq!(run["answers"], json!({"NOERROR": 3000, "NXDOMAIN": 1000}));
        assert_eq!(run["by_answer"]["NXDOMAIN"]["count"], 1000);
        let after = counters();
        assert_eq!(
            [0, 1, 2, 3].map(|at| after[at] - before[at]),
            [4000, 1000, tls, https],
            "{flags}"
        );
    }
}

#[test]
fn handshakes_are_counted_and_timed_apart_from_the_queries() {
    let Some(setting) = Setting::new() else {
        return;
    };
    let unbound = setting.unbound("server", "");
    let run = setting.load("--tls CA --flows 1 --count 200 --requests-per-connection 10");
    assert_all_answered(&run, 200);
    assert_eq!(handshakes(&run), [1, 19]);
    assert_eq!(
        unbound.counter(&setting.bed.server, "num.query.tls.resume"),
        190
    );
    assert_eq!(
        (&run["reconnects"], &run["connections_closed"]),
        (&json!(0), &json!({}))
    );

    let run =
        setting.load("--https CA --flows 1 --count 200 --requests-per-connection 10 --no-resume");
    assert_eq!(handshakes(&run), [20, 0]);

    let run = setting
        .command("ping", "", "--tls CA --count 50 --connection-per-request")
        .expect_status(0)
        .json();
    assert_eq!(handshakes(&run), [1, 49]);
    assert!(
        number(&run["rtt_ns"]["min"]) < number(&run["handshakes"]["resumed"]["time_ns"]["min"])
    );
}

#[test]
fn ten_thousand_connections_each_carry_a_request() {
    let Some(Setting {
        bed, certificates, ..
    }) = Setting::new()
    else {
        return;
    };
    // Unbound closes the first ones as idle meanwhile, and NSD is slow to take so many.
    let options = format!(
        "{} --tls-auth-clients no --tls-session-caching no --maxclients 10100",
        Redis::tls_options(&certificates)
    );
    let redis = Redis::start(&bed.server, "prlimit --nofile=12000", &options);
    let line = format!(
        "timeout 300 {SHORTWIRE} load {SERVER_IP}:{} --protocol redis --tls --ca-file {} --flows \
         10000 --count 10000 --writes 0 --warmup 0 --timeout 20s --json",
        Redis::TLS_PORT,
        certificates.path("ca.pem")
    );
    let run = bed
        .client
        .spawn(&line)
        .finish_undisturbed()
        .expect_status(0)
        .json();
    assert_all_answered(&run, 10_000);
    assert_eq!(
        (handshakes(&run), &run["reconnects"]),
        ([10_000, 0], &json!(0))
    );
    assert_eq!(redis.counter("keyspace_misses"), 10_000);
}

#[test]
fn a_wrong_certificate_or_port_is_named_and_nothing_is_asked() {
    let Some(setting) = Setting::new() else {
        return;
    };
    let unbound = setting.unbound("server", "");
    let other = format!("--tls --ca-file {}", setting.certificates.path("self.pem"));
    for (port, flags, words) in [
        ("", "--tls", &["not from an authority", "--ca-file"][..]),
        ("", &other, &["not from an authority"]),
        (
            "",
            "--https CA --server-name other.test",
            &["other.test", Certificates::NAME, "--server-name"],
        ),
        (":853", "--https CA", &["during the handshake", "--https"]),
        (":853", "--tcp", &["--tls"]),
        (":854", "--tls CA", &["Nothing listens"]),
    ] {
        assert_mentions(&setting.refusal(port, flags), words);
    }
    assert_eq!(unbound.counter(&setting.bed.server, "total.num.queries"), 0);
    let run = setting.load(&format!(
        "--tls CA --count 10 --server-name {}",
        Certificates::NAME
    ));
    assert_eq!(run["setup"]["tls"]["is_verified"], true);
}

#[test]
fn a_self_signed_certificate_is_trusted_by_name_until_it_expires() {
    let Some(setting) = Setting::new() else {
        return;
    };
    let flags = format!("--tls --ca-file {}", setting.certificates.path("self.pem"));
    let unbound = setting.unbound("self", "");
    assert_eq!(
        setting.load(&format!("--count 10 {flags}"))["counts"]["received"],
        10
    );
    assert_mentions(
        &setting.refusal("", &format!("{flags} --server-name other.test")),
        &["other.test"],
    );
    drop(unbound);
    setting.certificates.expire_self_signed();
    let _unbound = setting.unbound("self", "");
    assert_mentions(&setting.refusal("", &flags), &["not valid", "xpired"]);
}

#[test]
fn http_errors_are_refused_answers_and_a_goaway_loses_nothing() {
    let Some(setting) = Setting::new() else {
        return;
    };
    let server = &setting.bed.server;
    let backend = format!(
        "interface: {SERVER_IP}@8080\n https-port: 8080\n http-notls-downstream: yes\n \
         incoming-num-tcp: 1000\n local-zone: example.test. static"
    );
    let unbound = Unbound::start_with(server, &backend);
    let pass = format!("grpc_pass {SERVER_IP}:8080;");
    let nginx = Nginx::start(
        server,
        &setting.certificates,
        &format!(
            "keepalive_requests 50;
             location /dns-query {{ {pass} }}
             location /limited {{ limit_req zone=all burst=29 nodelay; limit_req_status 429; \
             rewrite ^ /dns-query break; {pass} }}
             location /page {{ return 200 '<html>Welcome</html>'; }}
             location / {{ return 404; }}"
        ),
    );

    let run = setting.load("--https CA --count 1000 --flows 2 --window 32");
    assert_eq!(
        [&run["counts"]["sent"], &run["answers"]["NXDOMAIN"]],
        [1000, 1000]
    );
    assert!(
        number(&run["connections_closed"]["goaway"]) >= 18,
        "{}",
        run["connections_closed"]
    );
    assert_eq!(unbound.counter(server, "total.num.queries"), 1000);

    let run = setting.load("--https CA --count 100 --flows 1 --window 4 --https-path /limited");
    assert_eq!(run["answers"], json!({"HTTP_429": 70, "NXDOMAIN": 30}));
    assert_eq!(
        (number(&run["counts"]["refused"]), nginx.answered_with(429)),
        (70, 70)
    );

    let run = setting.load("--https CA --count 10 --https-path /elsewhere");
    assert_eq!(run["answers"], json!({"HTTP_4XX": 10}));
    assert_mentions(&run["notes"].to_string(), &["status 404", "--https-path"]);
    assert_mentions(
        &setting.refusal("", "--https CA --https-path /page --timeout 300ms"),
        &["status 200", "--https-path"],
    );
}

#[test]
fn explain_and_find_max_work_over_tls() {
    let Some(setting) = Setting::new() else {
        return;
    };
    let _unbound = setting.unbound("server", "");
    let explained = setting
        .command("explain", "", "--tls CA --count 3000")
        .expect_status(0)
        .json();
    assert!(
        explained["matched"].as_f64().unwrap() > 0.9,
        "{}",
        explained["notes"]
    );
    let found = setting.load("--https CA --find-max --duration 100ms --slo 'answers.SERVFAIL<1%'");
    assert!(found["max_rate_per_s"].as_f64().unwrap() > 100.0);
}
