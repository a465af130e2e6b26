//! The conditions of `compare --fail-if`, such as `ratio>1.05`.

use std::str::FromStr;

use crate::ParseError;
use crate::checked::Checked;
use crate::compare::{Comparison, Contrast, Variant};
use crate::condition::Metric;
use crate::names::Verdict;
use crate::units::parse_number;

const FORMS: &str =
    "write a condition such as 'ratio>1.05', 'difference>20us', 'verdict=worse' or 'flags>0'";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Figure {
    Ratio,
    Difference,
}

/// The part of an interval that has to be past the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    Whole,
    Low,
    High,
}

#[derive(Clone, Debug)]
enum Test {
    /// A difference's limit is in the unit of the metric, which is known only later.
    Interval {
        figure: Figure,
        part: Part,
        compare: fn(&f64, &f64) -> bool,
        limit: String,
    },
    Verdict {
        verdict: Verdict,
        is_equal: bool,
    },
    Flagged,
}

#[derive(Clone, Debug)]
pub struct Gate {
    text: String,
    /// `None` for every variant but the baseline.
    variant: Option<String>,
    test: Test,
}

/// Splits off the last word of `path`. A variant's name may have dots of its own.
fn last_word(path: &str) -> (&str, String) {
    let (before, word) = path.rsplit_once('.').unwrap_or(("", path));
    (before.trim(), word.trim().to_lowercase())
}

fn parse(text: &str) -> Option<(&str, Test)> {
    let is_operator = |character: char| "<>=!".contains(character);
    let (left, limit) = text.split_at(text.rfind(is_operator)? + 1);
    let path = left.trim_end_matches(is_operator);
    let (operator, limit) = (&left[path.len()..], limit.trim());
    let (part, (variant, field)) = match last_word(path) {
        (before, word) if word == "low" => (Part::Low, last_word(before)),
        (before, word) if word == "high" => (Part::High, last_word(before)),
        whole => (Part::Whole, whole),
    };
    let figure = match (field.as_str(), part, operator) {
        ("ratio", ..) => Figure::Ratio,
        ("difference", ..) => Figure::Difference,
        ("verdict", Part::Whole, "=" | "==" | "!=") => {
            return Some((
                variant,
                Test::Verdict {
                    verdict: limit.parse().ok()?,
                    is_equal: operator != "!=",
                },
            ));
        }
        ("flags", Part::Whole, ">") if limit == "0" => return Some((variant, Test::Flagged)),
        _ => return None,
    };
    let compare = match operator {
        ">" => f64::gt,
        ">=" => f64::ge,
        "<" => f64::lt,
        "<=" => f64::le,
        _ => return None,
    };
    Some((
        variant,
        Test::Interval {
            figure,
            part,
            compare,
            limit: limit.into(),
        },
    ))
}

impl FromStr for Gate {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (variant, test) = parse(text).ok_or_else(|| ParseError(FORMS.into()))?;
        Ok(Self {
            text: text.trim().into(),
            variant: (!variant.is_empty()).then(|| variant.into()),
            test,
        })
    }
}

impl Figure {
    fn parse_limit(self, text: &str, metric: &Metric) -> Result<f64, ParseError> {
        match (self, text.strip_prefix('-')) {
            (Self::Ratio, _) => parse_number(text.trim_end_matches('x')).map_err(|_| {
                ParseError("a ratio is a plain number: 5% more is 1.05, and 5% less is 0.95".into())
            }),
            (Self::Difference, Some(size)) => Ok(-Self::Difference.parse_limit(size, metric)?),
            (Self::Difference, None) if text == "0" => Ok(0.0),
            (Self::Difference, None) => metric.parse_limit(text, false),
        }
    }

    fn interval(self, contrast: &Contrast) -> Option<[f64; 2]> {
        match self {
            Self::Ratio => contrast.ratio_interval,
            Self::Difference => contrast.difference_interval,
        }
    }

    fn show(self, [low, high]: [f64; 2], metric: &Metric) -> String {
        match self {
            Self::Ratio => format!("a ratio between {low:.3} and {high:.3}"),
            Self::Difference => format!(
                "a difference between {} and {}",
                metric.show(low),
                metric.show(high)
            ),
        }
    }
}

impl Gate {
    /// Checks what depends on the experiment. `variants` are the names of all but the baseline.
    pub fn check_fits(&self, metric: &Metric, variants: &[&str]) -> Result<(), ParseError> {
        let in_context = |problem: String| ParseError(format!("{:?}: {problem}", self.text));
        if let Some(name) = &self.variant
            && !variants.contains(&name.as_str())
        {
            return Err(in_context(format!(
                "no variant {name:?} is compared with the baseline. Choose from: {}",
                variants.join(", ")
            )));
        }
        if let Test::Interval { figure, limit, .. } = &self.test {
            figure
                .parse_limit(limit, metric)
                .map_err(|problem| in_context(problem.0))?;
        }
        Ok(())
    }

    fn applies_to(&self, name: &str) -> bool {
        self.variant.as_ref().is_none_or(|variant| variant == name)
    }

    fn checked(&self, holds: bool, value: Option<f64>, explanation: String) -> Checked {
        Checked {
            condition: self.text.clone(),
            holds,
            value,
            explanation,
        }
    }

    /// `None` if the variant lacks what the test is about.
    fn judge(&self, variant: &Variant, baseline: &Variant, metric: &Metric) -> Option<Checked> {
        let Variant { name, contrast, .. } = variant;
        let failed_rounds = variant.rounds_without_value();
        Some(match &self.test {
            // The interval, the verdict and the flags cover only the rounds that went well.
            _ if failed_rounds > baseline.rounds_without_value() => self.checked(
                true,
                None,
                format!("{name} had no value in {failed_rounds} of its rounds"),
            ),
            Test::Interval {
                figure,
                part,
                compare,
                limit,
            } => {
                let interval @ [low, high] = figure.interval(contrast)?;
                let limit = figure.parse_limit(limit, metric).ok()?;
                // The whole interval is past the limit once its nearer end is.
                let is_above = compare(&1.0, &0.0);
                let end = match part {
                    Part::Whole if is_above => low,
                    Part::Low => low,
                    Part::Whole | Part::High => high,
                };
                self.checked(
                    compare(&end, &limit),
                    Some(end),
                    format!("{name} has {}", figure.show(interval, metric)),
                )
            }
            Test::Verdict { verdict, is_equal } => {
                let found = contrast.verdict?;
                self.checked(
                    (found == *verdict) == *is_equal,
                    None,
                    format!("the verdict on {name} is {found}"),
                )
            }
            Test::Flagged => {
                let flags: Vec<String> = contrast.flags.iter().map(ToString::to_string).collect();
                let found = if flags.is_empty() {
                    "has no flags".into()
                } else {
                    flags.join(" and ")
                };
                self.checked(
                    !flags.is_empty(),
                    Some(flags.len() as f64),
                    format!("{name} {found}"),
                )
            }
        })
    }

    /// One outcome for each variant that it is about. A missing figure is never good news.
    pub fn check(&self, comparison: &Comparison) -> Vec<Checked> {
        let metric = Metric::named(&comparison.metric);
        let mut outcomes = Vec::new();
        for variant in comparison.variants.iter().skip(1) {
            if self.applies_to(&variant.name) {
                let missing = || {
                    self.checked(
                        true,
                        None,
                        format!("that figure of {} could not be measured", variant.name),
                    )
                };
                outcomes.push(
                    self.judge(variant, &comparison.variants[0], &metric)
                        .unwrap_or_else(missing),
                );
            }
        }
        for skipped in &comparison.skipped {
            if self.applies_to(&skipped.name) {
                outcomes.push(self.checked(true, None, format!("{} did not run", skipped.name)));
            }
        }
        if outcomes.is_empty() {
            outcomes.push(self.checked(true, None, "nothing was compared".into()));
        }
        outcomes
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::compare::Skipped;

    fn comparison() -> Comparison {
        let contrast = Contrast {
            ratio: Some(1.2),
            ratio_interval: Some([1.04, 1.4]),
            difference_interval: Some([-1000.0, 40_000.0]),
            verdict: Some(Verdict::Unclear),
            ..Contrast::default()
        };
        let new = Variant {
            name: "v1.2 io=mmsg".into(),
            contrast,
            ..Variant::default()
        };
        Comparison {
            metric: "rtt_ns.p50".into(),
            variants: vec![Variant::default(), new],
            ..Comparison::default()
        }
    }

    fn holds(text: &str, comparison: &Comparison) -> bool {
        text.parse::<Gate>()
            .unwrap()
            .check(comparison)
            .iter()
            .any(|checked| checked.holds)
    }

    #[test]
    fn the_interval_decides_and_not_the_estimate() {
        for (text, expected) in [
            ("ratio>1.1", false),
            ("ratio<1.3", false),
            ("Ratio > 1.03x", true),
            ("ratio.high>1.3", true),
            ("ratio.low<1", false),
            ("difference>0", false),
            ("difference>-2us", true),
            ("v1.2 io=mmsg.difference.high>=40us", true),
            ("verdict=worse", false),
            ("verdict!=same", true),
            ("flags>0", false),
        ] {
            assert_eq!(holds(text, &comparison()), expected, "{text}");
        }
    }

    #[test]
    fn a_variant_without_figures_fails_the_gate() {
        let mut comparison = comparison();
        comparison.skipped.push(Skipped {
            name: "xdp".into(),
            ..Skipped::default()
        });
        assert!(holds("ratio>2", &comparison) && !holds("v1.2 io=mmsg.ratio>2", &comparison));
        comparison.variants[1].values = vec![Some(1.0), None];
        for test in ["ratio>2", "flags>0", "verdict=better"] {
            assert!(
                holds(&format!("v1.2 io=mmsg.{test}"), &comparison),
                "{test}"
            );
        }
        comparison.variants[1].values.clear();
        comparison.variants[1].contrast = Contrast::default();
        assert!(holds("v1.2 io=mmsg.ratio>2", &comparison));
    }

    #[test]
    fn a_mistake_shows_before_anything_runs() {
        for text in [
            "rtt.p99>1ms",
            "ratio=1",
            "verdict=bad",
            "ratio",
            "ratio>5%",
            "difference>5",
            "old.ratio>1",
        ] {
            let fits = |gate: Gate| gate.check_fits(&Metric::named("rtt_ns.p50"), &["new"]);
            assert!(text.parse().and_then(fits).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn whatever_parses_has_an_outcome(text in "\\PC{0,3}\\.?(ratio|difference|verdict)(\\.low)?[<>=!]{0,3}[-0-9.a-z%]{0,5}") {
            if let Ok(gate) = text.parse::<Gate>() {
                prop_assert!(!gate.check(&comparison()).is_empty());
            }
        }
    }
}
