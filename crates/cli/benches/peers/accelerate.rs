//! Programs that nobody changed, each against itself without `accelerate`.

use shortwire_model::units::show_duration;
use shortwire_testbed::DnsProgram;

use crate::contestant::{Contestant, Metric, SHORTWIRE};
use crate::sections::Section;
use crate::summary::{Summary, show_rounded_rate};
use crate::{median_figure, play, ratios};

fn accelerated(flags: &str, line: &str) -> String {
    format!("{SHORTWIRE} accelerate --interface eth0 {flags} -- {line}")
}

/// Prints one row.
fn compare(name: &str, metric: Metric, rounds: usize, plain: Contestant, fast: Contestant) {
    let mut section = Section {
        title: "accelerate",
        metric,
        contestants: vec![plain, fast],
    };
    section.add_floors();
    let figures = play(&section, rounds);
    let show = |figure| match (figure, metric) {
        (None, _) => "failed".into(),
        (Some(time), Metric::RoundTrip) => show_duration(time),
        (Some(rate), Metric::Transactions) => show_rounded_rate(rate),
    };
    let [without, with] = [0, 1].map(|index| show(median_figure(&figures[index])));
    let ratio = Summary::of(&ratios(&figures[1], &figures[0]))
        .map_or("|".into(), |ratio| ratio.ratio_cells());
    let floor = Summary::of(&ratios(&figures[2], &figures[0]))
        .map_or(String::new(), |floor| format!("{:.2}", floor.median));
    println!("| {name} | {without} | {with} | {ratio} | {floor} |");
}

fn compare_dns(name: &str, program: DnsProgram, threaded_napi: bool, rounds: usize) {
    let plain = || Contestant {
        threaded_napi,
        ..Contestant::dns(name, program)
    };
    let fast = Contestant {
        server: accelerated("", ""),
        ..plain().below_rate(["af-xdp", "af-xdp-native"], 1)
    };
    let name = format!(
        "{name}, answers a second{}",
        if threaded_napi { ", threaded NAPI" } else { "" }
    );
    compare(&name, Metric::Transactions, rounds, plain(), fast);
}

fn compare_sockperf(own_flags: &str, flags: &str, rounds: usize) {
    let plain = || Contestant::sockperf(own_flags, "", 32);
    let floor = if flags.contains("generic") {
        "af-xdp"
    } else {
        "af-xdp-native"
    };
    let fast = Contestant {
        server: accelerated(flags, &plain().server),
        client: accelerated(flags, &plain().client),
        ..plain().above_round_trip([floor; 2], "spin")
    };
    let with_flags = if flags.is_empty() {
        String::new()
    } else {
        format!(", with `{flags}`")
    };
    compare(
        &format!("{}, round trip{with_flags}", plain().name),
        Metric::RoundTrip,
        rounds,
        plain(),
        fast,
    );
}

pub fn run(rounds: usize) {
    println!("| Program | Without | With | Ratio | Range | Floor |");
    println!("|---|--:|--:|--:|--:|--:|");
    for threaded_napi in [false, true] {
        for (name, program) in [
            ("NSD", DnsProgram::Nsd),
            ("Knot", DnsProgram::Knot),
            ("Unbound", DnsProgram::Unbound),
        ] {
            compare_dns(name, program, threaded_napi, rounds);
        }
    }
    compare_sockperf("--nonblocked", "", rounds);
    compare_sockperf("--nonblocked", "--xdp-mode generic", rounds);
    compare_sockperf("", "--spin", rounds);
}
