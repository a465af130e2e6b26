use proptest::prelude::*;
use shortwire_model::compare::Flag;
use shortwire_model::names::{Better, Verdict};

use super::*;

const JUDGE: Judge = Judge {
    better: Better::Lower,
    margin: DEFAULT_MARGIN,
    is_share: false,
    is_paired: true,
    is_linear: false,
    family: 1,
};
const BASE: [f64; 8] = [20.1, 22.4, 19.8, 35.2, 21.0, 20.6, 23.9, 40.3];
const OTHER: [f64; 8] = [21.9, 24.0, 22.3, 37.1, 22.4, 23.5, 25.0, 45.2];

fn some(values: &[f64]) -> Vec<Option<f64>> {
    values.iter().copied().map(Some).collect()
}

fn column(values: impl IntoIterator<Item = f64>) -> Column {
    Column {
        samples: values
            .into_iter()
            .map(|value| Sample {
                value: Some(value),
                ..Sample::default()
            })
            .collect(),
        ..Column::default()
    }
}

#[track_caller]
fn assert_close(found: Option<[f64; 2]>, expected: [f64; 2]) {
    assert!(
        found
            .unwrap()
            .iter()
            .zip(expected)
            .all(|(found, expected)| (found - expected).abs() < 1e-7),
        "{found:?}"
    );
}

/// The expected values are SciPy 1.10's: `ttest_rel(...).confidence_interval(level)`, on the
/// logarithms for ratios.
#[test]
fn the_intervals_agree_with_scipy() {
    assert_close(
        JUDGE.contrast(&some(&BASE), &some(&OTHER)).ratio_interval,
        [1.0595402103268998, 1.1193201506484534],
    );
    let four = analyse(&[BASE, OTHER, BASE, BASE].map(column), JUDGE);
    assert_close(
        four[1].contrast.ratio_interval,
        [1.0502000855155407, 1.1292750059708978],
    );
    assert!(
        (four[1].value.unwrap() / four[0].value.unwrap() - four[1].contrast.ratio.unwrap()).abs()
            < 1e-12
    );

    let with_zero = [&[0.0], &BASE[1..]].concat();
    assert_close(
        JUDGE
            .contrast(&some(&with_zero), &some(&OTHER))
            .difference_interval,
        [-1.0960118211188936, 10.646011821118893],
    );

    // At the p-value of `ttest_ind(equal_var=False)`, the interval just touches "no difference".
    let logs = |values: &[f64]| {
        crate::statistics::Estimate::of(&values.iter().map(|value| value.ln()).collect::<Vec<_>>())
            .unwrap()
    };
    let [low, high] = logs(&OTHER[..5])
        .minus(logs(&BASE))
        .interval(0.895352761857698)
        .unwrap();
    assert!(low.abs().min(high.abs()) < 1e-7, "{low} {high}");
}

/// A machine that drifts by a factor of two, flips between two modes, and now and then stalls.
fn simulate(
    rng: &mut fastrand::Rng,
    effects: &[f64],
    rounds: usize,
    roughness: f64,
) -> Vec<Column> {
    let (mut level, mut is_slow, mut values) = (0.0f64, false, vec![Vec::new(); effects.len()]);
    let mut order: Vec<usize> = (0..effects.len()).collect();
    for _ in 0..rounds {
        rng.shuffle(&mut order);
        for &variant in &order {
            level = (level + 0.1 * roughness * (rng.f64() - 0.4)).clamp(0.0, 2f64.ln());
            is_slow ^= rng.f64() < 0.15 * roughness;
            let stall = if rng.f64() < 0.03 * roughness {
                2.0 + 8.0 * rng.f64()
            } else {
                1.0
            };
            values[variant].push(
                effects[variant]
                    * level.exp()
                    * if is_slow { 1.5 } else { 1.0 }
                    * stall
                    * (1.0 + 0.1 * rng.f64()),
            );
        }
    }
    values.into_iter().map(column).collect()
}

fn verdicts(columns: &[Column]) -> Vec<Verdict> {
    analyse(columns, JUDGE)
        .iter()
        .filter_map(|variant| variant.contrast.verdict)
        .collect()
}

#[test]
fn identical_variants_are_told_apart_one_time_in_twenty_at_most() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (variants, rounds, roughness) in [
        (2, 3, 1.0),
        (2, 10, 1.0),
        (2, 30, 1.0),
        (2, 10, 3.0),
        (2, 5, 0.0),
        (8, 10, 1.0),
        (8, 5, 0.0),
    ] {
        let is_wrong = |_: &usize| {
            let found = verdicts(&simulate(&mut rng, &vec![1.0; variants], rounds, roughness));
            found.contains(&Verdict::Better) || found.contains(&Verdict::Worse)
        };
        let wrong = (0..4000).filter(is_wrong).count();
        println!(
            "{variants} variants, {rounds} rounds, roughness {roughness}: {:.1}%",
            wrong as f64 / 40.0
        );
        assert!(
            wrong <= 240,
            "{wrong} of 4,000 with {variants} variants, {rounds} rounds and roughness {roughness}"
        );
    }
}

#[test]
fn enough_rounds_reach_same_and_unclear_says_how_many() {
    let mut rng = fastrand::Rng::with_seed(2);
    assert!(
        (0..20).all(|_| verdicts(&simulate(&mut rng, &[1.0, 1.0], 3000, 1.0)) == [Verdict::Same])
    );
    assert!((0..20).all(
        |_| verdicts(&simulate(&mut rng, &[1.0, 1.1, 0.9], 1000, 1.0))
            == [Verdict::Worse, Verdict::Better]
    ));

    let rounds = |count: usize| {
        JUDGE.contrast(
            &some(&vec![1.0; count]),
            &some(&[0.9, 1.4].repeat(count / 2)),
        )
    };
    let more = rounds(6).more_rounds.unwrap();
    assert_eq!(
        [6, 6 + more / 2, 6 + more].map(|count| rounds(count / 2 * 2).verdict.unwrap()),
        [Verdict::Unclear, Verdict::Unclear, Verdict::Worse]
    );
}

#[test]
fn a_round_with_no_value_is_never_good_news() {
    let (base, faster) = (some(&[10.0; 8]), some(&[5.0; 8]));
    let with_gaps = |gaps: usize| [vec![None; gaps], faster[gaps..].to_vec()].concat();
    let found = [0, 1, 6, 8].map(|gaps| JUDGE.contrast(&base, &with_gaps(gaps)).verdict.unwrap());
    assert_eq!(
        found,
        [
            Verdict::Better,
            Verdict::Unclear,
            Verdict::Unclear,
            Verdict::Worse
        ]
    );
    assert_eq!(
        JUDGE.contrast(&with_gaps(8), &base).verdict,
        Some(Verdict::Better)
    );
    let gap_in_the_baseline = [vec![None], some(&[10.0; 9])].concat();
    for hopeless in [some(&[100.0; 10]), vec![None; 10]] {
        assert_eq!(
            JUDGE.contrast(&gap_in_the_baseline, &hopeless).verdict,
            Some(Verdict::Worse)
        );
    }
}

#[test]
fn a_baseline_of_zero_has_a_difference_and_no_ratio() {
    let judge = Judge {
        is_share: true,
        ..JUDGE
    };
    let lossy = judge.contrast(&some(&[0.0; 4]), &some(&[0.011, 0.01, 0.012, 0.009]));
    assert!(
        lossy.verdict == Some(Verdict::Worse)
            && lossy.ratio.is_none()
            && lossy.ratio_interval.is_none()
    );
    assert_eq!(
        judge
            .contrast(&some(&[0.0; 4]), &some(&[0.0, 0.0, 1e-6, 0.0]))
            .verdict,
        Some(Verdict::Same)
    );
}

#[test]
fn a_win_that_costs_packets_or_the_tail_is_flagged() {
    let with = |value, failure, tail| Column {
        samples: vec![
            Sample {
                value: Some(value),
                failure: Some(failure),
                tail: Tail::Nanos(tail),
                ..Sample::default()
            };
            5
        ],
        ..Column::default()
    };
    let variants = analyse(
        &[
            with(10.0, 0.0, 20.0),
            with(5.0, 0.002, 20.0),
            with(5.0, 0.0, 40.0),
            with(5.0, 0.0, 21.0),
        ],
        JUDGE,
    );
    let flags: Vec<&[Flag]> = variants[1..]
        .iter()
        .map(|variant| &variant.contrast.flags[..])
        .collect();
    assert_eq!(
        flags,
        [&[Flag::LosesPackets][..], &[Flag::WorsensTail], &[]]
    );

    let mut stray = with(5.0, 0.0, 20.0);
    stray.samples[0].failure = Some(0.001);
    assert_eq!(stray.against(&with(10.0, 0.0, 20.0), &JUDGE).flags, []);
    assert_eq!(
        with(5.0, 0.29, 20.0)
            .against(&with(10.0, 0.2, 20.0), &JUDGE)
            .flags,
        [Flag::LosesPackets]
    );
}

const FILE: &str = r#"rounds = 4
client = "ping"

[[variant]]
name = "a"

[[variant]]
name = "b"
settings = { gro = "off", sysctl.net.core.busy_read = 50 }
"#;

#[test]
fn files_as_people_write_them_read_alike() {
    let settings = |text: &str| {
        let experiment = file::parse(text, "f", "f").unwrap();
        let settings: Vec<String> = experiment.variants[1].recipe.changes().map(label).collect();
        (experiment.rounds, settings)
    };
    assert_eq!(
        settings(FILE),
        (
            Some(4),
            vec!["gro=off".into(), "sysctl.net.core.busy_read=50".into()]
        )
    );
    for text in [
        FILE.replace('\n', "\r\n"),
        FILE.replace('\n', "\r"),
        FILE.replace("rounds = 4", "Rounds\u{a0}= \"4\""),
        FILE.replace("\"off\"", "false"),
    ] {
        assert_eq!(settings(&text), settings(FILE));
    }
    assert!(
        builtin::list()
            .iter()
            .all(|listed| !listed.description.is_empty())
    );
}

#[test]
fn a_mistake_is_named_by_line_and_key() {
    for (from, to, expected) in [
        (
            "rounds",
            "round",
            "line 1, key `round`: there is no such key",
        ),
        ("4", "1", "line 1, key `rounds`: write a number from 2"),
        ("\"ping\"", "ping", "line 2, key `client`"),
        ("\"ping\"", "[1]", "line 2, key `client`: write one value"),
        ("\"b\"", "\"a\"", "line 8, key `name`: an earlier variant"),
        ("name = \"a\"", "", "line 4, key `name`: each variant needs"),
        (
            "name = \"a\"",
            "metric = \"loss\"",
            "line 5, key `metric`: it belongs at the top",
        ),
        (
            "gro",
            "grow",
            "line 9, key `settings.grow`: there is no setting",
        ),
        (
            "50",
            "\"x\"",
            "line 9, key `settings.sysctl.net.core.busy_read`: write a whole number",
        ),
        (
            "rounds = 4",
            "version = 2",
            "line 1, key `version`: this release reads version 1",
        ),
    ] {
        let error = file::parse(&FILE.replacen(from, to, 1), "f", "f")
            .unwrap_err()
            .to_string();
        assert!(error.contains(expected), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file_reads_or_names_a_line(
        at in 0..FILE.len(),
        cut in 0usize..8,
        junk in "[\\[\\]{}=\"'.,\n#a-z0-9é-]{0,4}",
    ) {
        let text = [&FILE[..at], &junk, &FILE[(at + cut).min(FILE.len())..]].concat();
        if let Err(error) = file::parse(&text, "f", "f") {
            prop_assert!(error.to_string().starts_with("f, line "), "{error}");
        }
    }
}

#[test]
fn a_ratio_of_losses_is_never_negative() {
    let judge = Judge {
        better: Better::Lower,
        margin: 0.05,
        is_share: true,
        is_paired: true,
        is_linear: false,
        family: 1,
    };
    let contrast = judge.contrast(
        &[0.05, 0.2, 0.08, 0.12].map(Some),
        &[0.0, 0.001, 0.0, 0.0].map(Some),
    );
    assert_eq!(contrast.ratio_interval.unwrap()[0], 0.0);
}
