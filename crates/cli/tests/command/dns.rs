//! A DNS test measures what was asked for, by the own statistics of Unbound and NSD.

use shortwire_testbed::{Bed, Nsd, SERVER_IP, Unbound, require};

use crate::support::*;

fn names(count: usize) -> String {
    (0..count)
        .map(|number| format!("n{number}.example.test A\n"))
        .collect()
}

#[test]
fn the_warm_up_leaves_a_resolvers_cache_cold_and_its_upstream_alone() {
    let Some(bed) = require(&["nsd", "unbound"]).then(Bed::new).flatten() else {
        return;
    };
    let upstream = Nsd::start(&bed.server, "* A 192.0.2.1");
    let resolver = Unbound::start(&bed.server);
    let queries = upstream.file("queries", &names(1000));
    let target = format!(
        "{SERVER_IP}:{} --protocol dns --queries {}",
        Unbound::PORT,
        queries.display()
    );
    let run = run_in(&bed.client, &format!("load {target} --rate 1k --count 100"));
    assert_eq!(run["answers"]["NOERROR"], 100);
    assert_eq!(resolver.counter(&bed.server, "total.num.cachemiss"), 100);
    // A resolver may repeat a query whose answer is slow.
    assert!((100..110).contains(&upstream.counters(&bed.server, ["num.queries"])[0]));
}

#[test]
fn a_search_asks_no_name_twice_until_it_says_that_the_file_has_wrapped() {
    let Some(bed) = require(&["nsd", "unbound"]).then(Bed::new).flatten() else {
        return;
    };
    let upstream = Nsd::start(&bed.server, "* A 192.0.2.1");
    let search = |count: usize| {
        let resolver = Unbound::start(&bed.server);
        let queries = upstream.file("queries", &names(count));
        let target = format!(
            "{SERVER_IP}:{} --protocol dns --queries {}",
            Unbound::PORT,
            queries.display()
        );
        let flags = "--find-max --workers 2 --duration 100ms --warmup 20ms --slo failure<5% --json";
        let found = bed
            .client
            .run(&format!("{SHORTWIRE} load {target} {flags}"))
            .json();
        let trials = found["search"]["trials"].as_array().unwrap();
        let answered: u64 = trials
            .iter()
            .map(|trial| number(&trial["counts"]["received"]))
            .sum();
        (
            answered,
            resolver.counter(&bed.server, "total.num.cachemiss"),
            found["notes"].to_string(),
        )
    };
    let (answered, misses, notes) = search(400_000);
    assert!(
        answered > 100 && misses > answered && !notes.contains("wrapped"),
        "{answered} {misses} {notes}"
    );
    assert_mentions(
        &search(50).2,
        &["The query file wrapped", "the file has 50."],
    );
}

#[test]
fn a_server_that_closes_its_connections_is_dialled_again_and_every_query_is_answered() {
    let Some(bed) = require(&["nsd"]).then(Bed::new).flatten() else {
        return;
    };
    let nsd = Nsd::start_with(&bed.server, "", 53, "* A 192.0.2.1", "tcp-query-count: 50");
    let target = format!(
        "{SERVER_IP} --tcp --protocol dns --queries {}",
        nsd.file("q", &names(70)).display()
    );
    for client in [
        "ping",
        "load --flows 1",
        "load --flows 1 --rate 2k",
        "load --flows 4 --window 16",
        "ping --source-port 4000",
    ] {
        let [before] = nsd.counters(&bed.server, ["num.queries"]);
        let run = run_in(
            &bed.client,
            &format!("{client} {target} --count 1010 --warmup 0 --timeout 10s"),
        );
        assert_all_answered(&run, 1010);
        let [after] = nsd.counters(&bed.server, ["num.queries"]);
        assert_eq!(after - before, 1010, "{client}");
        assert!(
            (17..=20).contains(&number(&run["reconnects"])),
            "{client}: {}",
            run["reconnects"]
        );
    }
    assert_all_answered(
        &run_in(
            &bed.client,
            &format!("load {target} --count 1000 --timeout 10s"),
        ),
        1000,
    );
}

#[test]
fn query_files_of_other_tools_reach_the_server_as_they_are_written() {
    let Some(bed) = require(&["nsd"]).then(Bed::new).flatten() else {
        return;
    };
    let nsd = Nsd::start(&bed.server, "www A 192.0.2.1");
    let lines = "www.example.test\nwww.example.test. A E\nwww.example.test. MX \
                 D\nwww.example.test RKEY\nwww.example.test TALINK\nwww.example.test DOA\n";
    let queries = nsd.file("queries", lines);
    let ping = format!(
        "ping {SERVER_IP} --protocol dns --queries {} --count 6 --warmup 0",
        queries.display()
    );
    assert_all_answered(&run_in(&bed.client, &ping), 6);
    assert_eq!(
        nsd.counters(&bed.server, ["num.type.A", "num.type.MX", "num.edns"]),
        [2, 1, 2]
    );
}
