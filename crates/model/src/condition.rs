//! Conditions on a document's figures, such as `rtt.p99>200us`.

use std::str::FromStr;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::ParseError;
use crate::checked::Checked;
use crate::latency::Percentile;
use crate::names::Better;
use crate::run::{ANY_ANSWER, Run};
use crate::units::{
    parse_duration, parse_number, show_count, show_duration, show_rate, show_share,
};

/// The endings of field names that a metric may leave out.
const UNIT_SUFFIXES: [&str; 5] = ["", "_ns", "_per_s", "_bytes", "_ns_per_transaction"];
const RUN_EXAMPLES: &str = "rtt.p99, response.p99, loss, failure, transactions, counts.lost";
const SHARES: [&str; 5] = ["loss", "failure", "outage", "busy", "share"];

/// The full path of a numeric field of a document.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metric(Vec<String>);

/// What a metric turned out to be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reading {
    Value(f64),
    /// A share that is higher than the document's field, because an outage counts by its length.
    Weighted(f64),
    /// A percentile that can't be given, because this share of the requests got no useful answer.
    /// It counts as slower than any limit.
    Unanswered(f64),
    Missing,
}

impl Reading {
    pub fn value(self) -> Option<f64> {
        match self {
            Self::Value(value) | Self::Weighted(value) => Some(value),
            Self::Unanswered(_) | Self::Missing => None,
        }
    }

    /// A share as a condition sees it, given its field and its value with outages weighed by time.
    pub fn of_share(field: Option<f64>, weighted: Option<f64>) -> Self {
        match weighted {
            None => Self::Missing,
            Some(share) if field.is_none_or(|field| share > field) => Self::Weighted(share),
            Some(share) => Self::Value(share),
        }
    }
}

impl Metric {
    pub fn path(&self) -> Vec<&str> {
        self.0.iter().map(String::as_str).collect()
    }

    pub fn is_duration(&self) -> bool {
        self.0.iter().any(|field| field.contains("_ns"))
    }

    pub fn is_share(&self) -> bool {
        self.0
            .last()
            .is_some_and(|field| SHARES.contains(&field.as_str()))
    }

    /// Looks the metric up in a run's JSON. A kind of answer that never came counts as 0.
    pub fn read(&self, document: &Value) -> Reading {
        let field = self
            .0
            .iter()
            .try_fold(document, |value, name| value.get(name));
        match (
            field.and_then(Value::as_f64),
            &self.path()[..],
            document["answers"].as_object(),
        ) {
            (Some(value), ..) => Reading::Value(value),
            (_, ["answers", _] | ["by_answer", _, "count"], Some(_)) => Reading::Value(0.0),
            // Files that have no `by_answer` have the counts, too.
            (_, ["by_answer", kind, "share"], Some(answers)) if !answers.is_empty() => {
                let total: f64 = answers.values().filter_map(Value::as_f64).sum();
                Reading::Value(answers.get(*kind).and_then(Value::as_f64).unwrap_or(0.0) / total)
            }
            _ => Reading::Missing,
        }
    }

    /// The kind of answer that it is about, if any.
    pub fn answer_kind(&self) -> Option<&str> {
        match self.path()[..] {
            ["answers" | "by_answer", kind, ..] => Some(kind),
            _ => None,
        }
    }

    /// A path as a document has it, or any name for a plain number.
    pub fn named(path: &str) -> Self {
        Self(path.split('.').map(String::from).collect())
    }

    pub fn name(&self) -> String {
        self.0.join(".")
    }

    /// Which way is good, where the name says so.
    pub fn better(&self) -> Option<Better> {
        match self.0.last()?.as_str() {
            // More hits are good, and more errors are not.
            "share" => None,
            _ if self.is_duration() || self.is_share() => Some(Better::Lower),
            "received" => Some(Better::Higher),
            name if name.ends_with("_per_s") => Some(Better::Higher),
            "lost" | "late" | "duplicated" | "reordered" | "invalid" | "send_errors"
            | "refused" | "unanswered" | "dropped" | "missed" => Some(Better::Lower),
            _ => None,
        }
    }

    pub fn show(&self, value: f64) -> String {
        if value < 0.0 {
            format!("-{}", self.show(-value))
        } else if self.is_rate() {
            format!("{}/s", show_rate(value))
        } else if self.is_duration() {
            show_duration(value)
        } else if self.is_share() {
            show_share(value)
        } else if value > 0.0 && value < 0.1 {
            format!("{value:.2e}")
        } else if value.fract() == 0.0 {
            show_count(value as u64)
        } else {
            show_rate(value)
        }
    }

    fn is_rate(&self) -> bool {
        self.0.last().is_some_and(|name| name.ends_with("_per_s"))
    }

    /// Reads a limit in this metric's unit. A duration must have a unit, unless the user wrote the
    /// metric with `_ns`, which `names_unit` says.
    pub(crate) fn parse_limit(&self, text: &str, names_unit: bool) -> Result<f64, ParseError> {
        let text = text.trim();
        match text.strip_suffix('%') {
            // Dividing by 100 would make 0.7% differ from 7 in 1,000.
            Some(percent) if self.is_share() => parse_number(&format!("{percent}e-2")),
            Some(_) => Err(ParseError(format!(
                "{} is not a share, so it takes no %",
                self.0.join(".")
            ))),
            None if self.is_duration() && !(names_unit && text.parse::<f64>().is_ok()) => {
                Ok(parse_duration(text)?.as_nanos() as f64)
            }
            None => parse_number(text.trim_end_matches("/s")),
        }
    }
}

/// Whether the field at `path` is a number. A `null` doesn't show its type, so this puts a number
/// in its place and sees whether the document still parses.
fn takes_number<T: DeserializeOwned>(specimen: &Value, path: &[String]) -> bool {
    let mut trial = specimen.clone();
    let field = path
        .iter()
        .try_fold(&mut trial, |node, name| node.get_mut(name));
    let Some(field) = field else {
        return false;
    };
    if !field.is_null() {
        return field.is_number();
    }
    *field = 1.into();
    serde_json::from_str::<T>(&trial.to_string()).is_ok()
}

/// The field that `rest` names, where the object at `path` may have fields that no specimen has:
/// any kind of answer, or any percentile.
fn open_ended_field(
    path: &[String],
    fields: &Map<String, Value>,
    rest: &str,
) -> Result<Option<String>, ParseError> {
    Ok(match path.last().map(String::as_str) {
        Some("answers") if !rest.is_empty() => Some(rest.to_uppercase()),
        Some(_) if fields.contains_key("p50") && rest.starts_with('p') => {
            Some(rest.parse::<Percentile>()?.field())
        }
        _ => None,
    })
}

/// The metrics in `node`, which is at `path`. For the document's root there are too many to offer.
fn metrics_under<T: DeserializeOwned>(
    specimen: &Value,
    node: &Value,
    path: &[String],
) -> Vec<String> {
    let mut metrics = Vec::new();
    if let Some(fields) = node.as_object()
        && !path.is_empty()
    {
        for name in fields.keys() {
            let mut full_path = path.to_vec();
            full_path.push(name.clone());
            if takes_number::<T>(specimen, &full_path) {
                metrics.push(full_path.join("."));
            }
        }
    }
    metrics
}

impl FromStr for Metric {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::find(text, &Run::specimen(), RUN_EXAMPLES)
    }
}

impl Metric {
    /// Looks for it in a document that has every optional part.
    pub fn find<T: Serialize + DeserializeOwned>(
        text: &str,
        specimen: &T,
        examples: &str,
    ) -> Result<Self, ParseError> {
        let specimen =
            serde_json::to_value(specimen).map_err(|error| ParseError(error.to_string()))?;
        let text = text.trim().to_lowercase();
        let of_a_kind = text
            .strip_prefix("by_answer.")
            .map(|rest| rest.split_once('.').unwrap_or((rest, "")));
        let Some((kind, field)) = of_a_kind else {
            return Self::find_in::<T>(&specimen, &text, examples);
        };
        let mut metric = Self::find_in::<T>(
            &specimen,
            &format!("by_answer.{ANY_ANSWER}.{field}"),
            examples,
        )
        .map_err(|_| {
            ParseError(format!(
                "{text:?} is not a number in the result. Try by_answer.{}.rtt.p99, or its count \
                 or share",
                kind.to_uppercase()
            ))
        })?;
        metric.0[1] = kind.to_uppercase();
        Ok(metric)
    }

    fn find_in<T: DeserializeOwned>(
        specimen: &Value,
        text: &str,
        examples: &str,
    ) -> Result<Self, ParseError> {
        let mut node = specimen;
        let mut rest = text;
        let mut path = Vec::new();
        while let Some(fields) = node.as_object() {
            if let Some(field) = open_ended_field(&path, fields, rest)? {
                path.push(field);
                return Ok(Self(path));
            }
            let (name, later) = rest.split_once('.').unwrap_or((rest, ""));
            let found = UNIT_SUFFIXES
                .iter()
                .find_map(|suffix| fields.get_key_value(&format!("{name}{suffix}")));
            let Some((field, value)) = found else { break };
            path.push(field.clone());
            node = value;
            rest = later;
        }
        if rest.is_empty() && takes_number::<T>(specimen, &path) {
            return Ok(Self(path));
        }
        let siblings = metrics_under::<T>(specimen, node, &path);
        let hint = if siblings.is_empty() {
            examples.into()
        } else {
            siblings.join(", ")
        };
        Err(ParseError(format!(
            "{text:?} is not a number in the result. Try {hint}"
        )))
    }
}

type Comparison = fn(&f64, &f64) -> bool;

/// Longer ones first, so that `>=` is not read as `>`.
const OPERATORS: [(&str, Comparison); 7] = [
    (">=", f64::ge),
    ("<=", f64::le),
    ("==", f64::eq),
    ("!=", f64::ne),
    (">", f64::gt),
    ("<", f64::lt),
    ("=", f64::eq),
];

#[derive(Clone, Debug)]
pub struct Condition {
    text: String,
    pub metric: Metric,
    compare: Comparison,
    limit: f64,
}

impl FromStr for Condition {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::on(text, &Run::specimen(), RUN_EXAMPLES)
    }
}

impl Condition {
    /// Reads a condition on documents like `specimen`. An error offers `examples` of their metrics.
    pub fn on<T: Serialize + DeserializeOwned>(
        text: &str,
        specimen: &T,
        examples: &str,
    ) -> Result<Self, ParseError> {
        let split = OPERATORS
            .iter()
            .find_map(|(operator, compare)| Some((text.split_once(operator)?, *compare)));
        let Some(((metric, limit), compare)) = split else {
            return Err(ParseError(
                "write a condition such as 'rtt.p99>200us', in quotes so that the shell leaves > \
                 alone"
                    .into(),
            ));
        };
        let names_unit = metric.to_lowercase().contains("_ns");
        let mut metric = Metric::find(metric, specimen, examples)?;
        if let ["answers", kind] = metric.path()[..]
            && limit.trim_end().ends_with('%')
        {
            metric = Metric::named(&format!("by_answer.{kind}.share"));
        }
        let limit = metric.parse_limit(limit, names_unit)?;
        if metric.is_share() && limit >= 1.0 && compare(&1.0, &limit) == compare(&0.0, &limit) {
            return Err(ParseError(
                "that decides nothing, since a share is between 0 and 1, or 0% and 100%. If you \
                 meant a percentage, add %"
                    .into(),
            ));
        }
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        Ok(Self {
            text,
            limit,
            metric,
            compare,
        })
    }

    /// Judges it as an `--slo`, which a missing figure doesn't meet.
    pub fn check_as_goal(&self, reading: Reading) -> Checked {
        let checked = self.check_as_failure(reading);
        Checked {
            holds: checked.holds && reading != Reading::Missing,
            ..checked
        }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Judges it as a `--fail-if`, for which a missing figure is never good news.
    pub fn check_as_failure(&self, reading: Reading) -> Checked {
        let holds = match reading {
            Reading::Value(value) | Reading::Weighted(value) => (self.compare)(&value, &self.limit),
            Reading::Unanswered(_) => (self.compare)(&f64::INFINITY, &self.limit),
            Reading::Missing => true,
        };
        Checked {
            condition: self.text.clone(),
            holds,
            value: reading.value(),
            explanation: self.explain(reading),
        }
    }

    fn explain(&self, reading: Reading) -> String {
        let name = self.metric.name();
        match reading {
            Reading::Value(value) => format!("{name} is {}", self.metric.show(value)),
            Reading::Weighted(share) => format!(
                "{name} is {}, counting an outage by its length and not by its requests",
                show_share(share)
            ),
            Reading::Unanswered(share) => format!(
                "{name} can't be given: {} of the requests got no useful answer",
                show_share(share)
            ),
            Reading::Missing => match self.metric.path()[..] {
                ["by_answer", kind, ..] => {
                    format!("{name} could not be measured, since no {kind} answer was timed")
                }
                _ => format!("{name} could not be measured in this run"),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn holds(text: &str, reading: Reading) -> bool {
        text.parse::<Condition>()
            .unwrap()
            .check_as_failure(reading)
            .holds
    }

    #[test]
    fn a_condition_that_means_nothing_is_refused() {
        for text in [
            "failure<5",
            "loss<=1",
            "loss>5",
            "error>0",
            "limited_by>0",
            "search>0",
            "setup.pacing>0",
        ] {
            assert!(text.parse::<Condition>().is_err(), "{text}");
        }
        for text in [
            "failure<1",
            "loss>=1",
            "max_rate>1k",
            "lost_outbound>0",
            "setup.window>1",
            "server.replies>1",
        ] {
            assert!(text.parse::<Condition>().is_ok(), "{text}");
        }
    }

    #[test]
    fn metrics_may_leave_out_their_unit() {
        for (text, path) in [
            ("rtt.p99", "rtt_ns.p99"),
            ("RTT_ns.P99.9", "rtt_ns.p99_9"),
            ("response.p99_99", "response_ns.p99_99"),
            ("transactions", "transactions_per_s"),
            ("counts.lost", "counts.lost"),
            ("answers.nxdomain", "answers.NXDOMAIN"),
            ("by_answer.hit.rtt.p99.9", "by_answer.HIT.rtt_ns.p99_9"),
            ("handshakes.full.time.p50", "handshakes.full.time_ns.p50"),
            ("cpu", "cpu_ns_per_transaction"),
            ("server.dropped", "server.dropped"),
        ] {
            assert_eq!(text.parse::<Metric>().unwrap().path().join("."), path);
        }
        for bad in [
            "",
            "rtt",
            "rtt.p999",
            "rt.p99",
            "io",
            "counts.lots",
            "loss.x",
            "answers",
            "notes",
        ] {
            assert!(bad.parse::<Metric>().is_err(), "{bad}");
        }
        assert!(
            "rtt.avg"
                .parse::<Metric>()
                .unwrap_err()
                .0
                .contains("rtt_ns.mean")
        );
    }

    #[test]
    fn limits_are_read_in_the_metrics_unit() {
        assert!(holds("rtt.p99 > 200us", Reading::Value(200_001.0)));
        assert!(!holds("rtt.p99>200us", Reading::Value(200_000.0)));
        assert!(holds("rtt_ns.p99>=200000", Reading::Value(200_000.0)));
        assert!(!holds("loss>0.7%", Reading::Value(7.0 / 1000.0)));
        assert!(holds("loss>=0.7%", Reading::Value(7.0 / 1000.0)));
        assert!(holds("transactions<1.5M", Reading::Value(1e6)));
        for bad in [
            "rtt.p99>200",
            "loss>1",
            "loss>1ms",
            "rtt.p99>1%",
            "rtt.p99",
            "rtt.p99>",
            "loss>nan",
            "loss>>1",
        ] {
            assert!(bad.parse::<Condition>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_percentage_of_a_kind_is_its_share_of_the_answers() {
        let holds_for = |text: &str, answers: Value| {
            let condition: Condition = text.parse().unwrap();
            holds(
                text,
                condition
                    .metric
                    .read(&serde_json::json!({ "answers": answers })),
            )
        };
        let answers = || serde_json::json!({ "NOERROR": 998, "SERVFAIL": 2 });
        assert!(holds_for("answers.servfail>0.1%", answers()));
        assert!(!holds_for("answers.SERVFAIL>0.2%", answers()));
        assert!(!holds_for("answers.REFUSED>0%", answers()));
        assert!(holds_for("answers.SERVFAIL>1", answers()));
        assert!(holds_for("answers.SERVFAIL>1%", serde_json::json!({})));
    }

    #[test]
    fn no_answer_is_slow_and_null_is_bad_news() {
        assert!(holds("rtt.p99>1h", Reading::Unanswered(0.5)));
        assert!(!holds("rtt.p99<1h", Reading::Unanswered(0.5)));
        assert!(holds("transactions<1", Reading::Missing) && holds("loss>1%", Reading::Missing));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_condition_that_parses_has_a_real_limit(
            text in "(rtt|loss|answers|counts|\\PC{0,3})[.a-z0-9_]{0,6}[<>=!]{0,3}[-0-9.a-z%]{0,6}",
        ) {
            if let Ok(condition) = text.parse::<Condition>() {
                prop_assert!(condition.limit.is_finite());
            }
        }
    }
}
