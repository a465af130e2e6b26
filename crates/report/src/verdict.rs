//! What a document comes down to, in a sentence or two.

use shortwire_model::Document;
use shortwire_model::compare::{Comparison, Contrast, Variant};
use shortwire_model::condition::Metric;
use shortwire_model::doctor::{Doctor, Severity};
use shortwire_model::explain::Explain;
use shortwire_model::intervals::Intervals;
use shortwire_model::names::{Better, Limiter, Verdict as Judged};
use shortwire_model::run::Run;
use shortwire_model::sweep::Sweep;
use shortwire_model::tune::Plan;
use shortwire_model::units::{show_count, show_duration, show_rate, show_share};

use crate::words::{self, change, duration, metric_name, quantity, stage_name};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Good,
    Plain,
    Bad,
}

pub struct Verdict {
    pub tone: Tone,
    pub text: String,
}

fn run(run: &Run) -> (Tone, String) {
    let figures = &run.figures;
    if let Some(rate) = run.max_rate_per_s {
        let slos = run
            .search
            .as_ref()
            .map(|search| search.slo.join(" and "))
            .unwrap_or_default();
        let limit = match run.limited_by.unwrap_or_default() {
            Limiter::Server => "The server, or the network on the way to it, is the limit.",
            Limiter::Generator => "The generator is the limit, so the server may do more.",
        };
        return (
            Tone::Plain,
            format!(
                "{} meets {slos} up to {} requests a second. {limit}",
                run.target,
                show_rate(rate)
            ),
        );
    }
    let mut parts = Vec::new();
    parts.extend(
        figures
            .transactions_per_s
            .filter(|_| run.command != "ping")
            .map(|rate| {
                format!(
                    "{} {} a second.",
                    show_rate(rate),
                    if run.setup.one_way {
                        "arrivals"
                    } else {
                        "transactions"
                    }
                )
            }),
    );
    parts.extend(figures.rtt_ns.as_ref().map(|rtt| {
        let [p50, p99, p99_9, max] = [rtt.p50, rtt.p99, rtt.p99_9, rtt.max].map(duration);
        format!(
            "A round trip takes {p50} at the median, {p99} at p99, {p99_9} at p99.9 and {max} at \
             most."
        )
    }));
    parts.push(match figures.counts.failures() {
        0 => format!(
            "All {} requests {}.",
            show_count(figures.counts.received),
            if run.setup.one_way {
                "arrived"
            } else {
                "were answered"
            }
        ),
        _ => format!(
            "{} of the requests failed.",
            show_share(figures.failure.unwrap_or(1.0))
        ),
    });
    if let Some(outage) = run.outage.filter(|&share| share > 0.0) {
        parts.push(format!(
            "An outage took {} of the time.",
            show_share(outage)
        ));
    }
    if let Some(worst) = run.stalls.first() {
        parts.push(format!(
            "In the worst stall, {}.",
            words::stall(worst, run.setup.workers)
        ));
    }
    parts.extend(
        run.conditions
            .iter()
            .filter(|checked| checked.holds)
            .map(|checked| format!("It fails on {}.", checked.condition)),
    );
    let is_bad =
        run.weighted_failure() > Some(0.001) || run.conditions.iter().any(|checked| checked.holds);
    (
        if is_bad { Tone::Bad } else { Tone::Plain },
        parts.join(" "),
    )
}

fn unfinished(intervals: &Intervals) -> (Tone, String) {
    let counts = intervals.counts;
    let text = format!(
        "The run did not finish. In the {} that it recorded, {} requests were sent and {} failed.",
        duration(intervals.duration_ns),
        show_count(counts.sent),
        show_count(counts.failures())
    );
    (
        if counts.failure() > Some(0.001) {
            Tone::Bad
        } else {
            Tone::Plain
        },
        text,
    )
}

fn sweep(sweep: &Sweep) -> String {
    let points = || {
        sweep
            .runs
            .iter()
            .filter_map(|run| Some((run.setup.size_bytes?, run.figures.rtt_ns.as_ref()?.p50)))
    };
    let show = |(size, ns): (usize, u64)| format!("{} at {}", duration(ns), quantity(size, "byte"));
    points()
        .min()
        .zip(points().max())
        .map_or("Nothing was answered.".into(), |(first, last)| {
            format!(
                "The median round trip goes from {} to {}.",
                show(first),
                show(last)
            )
        })
}

fn explain(explain: &Explain) -> String {
    let worst = explain.stalls.iter().flatten().next();
    let stall = worst
        .map(|stall| format!(" It stalled. {}", stall.summary))
        .unwrap_or_default();
    let each = explain
        .paths()
        .into_iter()
        .flat_map(|(path, _)| path.iter().map(move |stage| (stage, path)));
    let Some((longest, path)) = each.max_by_key(|(stage, _)| stage.typical_ns) else {
        return format!("No message could be followed.{stall}");
    };
    let whole = path
        .iter()
        .map(|stage| stage.typical_ns)
        .fold(0, u64::saturating_add);
    let name = stage_name(longest.side, &longest.name);
    let tail = explain
        .tail
        .as_ref()
        .filter(|tail| tail.excess_ns > whole / 2)
        .map(|tail| format!(" {}", tail.summary))
        .unwrap_or_default();
    let stall = if worst.is_some_and(|worst| tail.ends_with(&worst.summary)) {
        ""
    } else {
        &stall
    };
    format!(
        "The longest stage is {name}, with {} of the typical {}.{tail}{stall}",
        duration(longest.typical_ns),
        duration(whole)
    )
}

fn doctor(doctor: &Doctor) -> (Tone, String) {
    match doctor
        .findings
        .first()
        .filter(|finding| finding.severity > Severity::Info)
    {
        None => {
            let (is_all_clear, text) = words::without_problems(doctor);
            (
                if is_all_clear {
                    Tone::Good
                } else {
                    Tone::Plain
                },
                text,
            )
        }
        Some(first) if doctor.counts.problems <= 1 => (Tone::Bad, first.summary.clone()),
        Some(first) => (
            Tone::Bad,
            format!(
                "{} problems. The first: {}",
                doctor.counts.problems, first.summary
            ),
        ),
    }
}

fn comparison(comparison: &Comparison) -> (Tone, String) {
    let (metric, what) = (
        Metric::named(&comparison.metric),
        metric_name(&comparison.metric),
    );
    let Some((base, others)) = comparison
        .variants
        .split_first()
        .filter(|(_, others)| !others.is_empty())
    else {
        return (Tone::Plain, "Nothing was compared.".into());
    };
    let with = |verdict| {
        others
            .iter()
            .filter(move |variant| variant.main_contrast().verdict == Some(verdict))
    };
    let size = |variant: &&Variant| {
        variant
            .main_contrast()
            .ratio
            .map_or(f64::MAX, |ratio| ratio.ln().abs())
    };
    let largest = |verdict| with(verdict).max_by(|a, b| size(a).total_cmp(&size(b)));
    let sentence = |variant: &Variant, contrast: &Contrast, versus: &str| {
        let [change, interval] = change(contrast, &metric);
        let figures = if change == "-" {
            String::new()
        } else {
            format!(": {change} the {what} ({interval})")
        };
        let sides = comparison
            .variants
            .iter()
            .filter(|side| side.name == variant.name || side.name == versus);
        let gaps = match sides.map(Variant::rounds_without_value).sum() {
            0 => String::new(),
            gaps => format!(
                " The figures leave out {} with no value, which the verdict counts as the worst.",
                quantity(gaps, "trial")
            ),
        };
        let flags: String = contrast
            .flags
            .iter()
            .map(|flag| format!(" It also {flag}."))
            .collect();
        format!(
            "\"{}\" is {} than \"{versus}\"{figures}.{flags}{gaps}",
            variant.name,
            contrast.verdict.unwrap_or_default()
        )
    };
    let step = |variant: &Variant| {
        sentence(
            variant,
            variant.main_contrast(),
            variant
                .step
                .as_ref()
                .map_or(&base.name, |step| &step.versus),
        )
    };
    let sign = if comparison.better == Better::Lower {
        1.0
    } else {
        -1.0
    };
    let winners = others
        .iter()
        .filter(|variant| variant.contrast.verdict == Some(Judged::Better));
    let best = winners
        .min_by(|a, b| (sign * a.value.unwrap_or(0.0)).total_cmp(&(sign * b.value.unwrap_or(0.0))));
    let margin = format!("{}%", (1e4 * comparison.margin).round() / 100.0);
    match (best, largest(Judged::Worse), largest(Judged::Better)) {
        (Some(best), worse, _) => {
            let mut text = sentence(best, &best.contrast, &base.name);
            // In a ladder, the steps below it may have made all the gain.
            if let Some(own) = best.step.as_ref().filter(|own| own.versus != base.name) {
                let own_verdict = words::judgement(&own.contrast);
                text += &format!(
                    " That includes the steps before it. Against \"{}\" alone: {own_verdict}.",
                    own.versus
                );
            }
            text.extend(
                worse
                    .filter(|worse| worse.name != best.name)
                    .map(|worse| format!(" {}", step(worse))),
            );
            (
                if best.contrast.flags.is_empty() && worse.is_none() {
                    Tone::Good
                } else {
                    Tone::Plain
                },
                text,
            )
        }
        (_, Some(worse), Some(better)) => {
            (Tone::Plain, format!("{} {}", step(worse), step(better)))
        }
        (_, None, Some(better)) => (Tone::Good, step(better)),
        (_, Some(worse), None) => (Tone::Bad, step(worse)),
        // Steps that are each too small to count can add up.
        _ if let Some(worse) = others
            .iter()
            .rfind(|variant| variant.contrast.verdict == Some(Judged::Worse)) =>
        {
            (Tone::Bad, sentence(worse, &worse.contrast, &base.name))
        }
        _ if let Some(gappy) = comparison
            .variants
            .iter()
            .find(|variant| variant.rounds_without_value() > 0) =>
        {
            let rounds = quantity(gappy.rounds_without_value(), "round");
            let why = if gappy.failure > Some(0.0) {
                ", since too many requests failed"
            } else {
                ""
            };
            (
                Tone::Bad,
                format!(
                    "There is no verdict: {rounds} of \"{}\" gave no {what}{why}.",
                    gappy.name
                ),
            )
        }
        _ if let Some((variant, flag)) = others
            .iter()
            .find_map(|variant| Some((variant, variant.main_contrast().flags.first()?))) =>
        {
            (
                Tone::Bad,
                format!(
                    "No difference in the {what} has shown, but \"{}\" {flag}.",
                    variant.name
                ),
            )
        }
        _ if with(Judged::Same).count() == others.len() => (
            Tone::Plain,
            format!(
                "No difference: the {what} changes by less than {margin} of its value{}.",
                words::smallest_change(&metric)
            ),
        ),
        _ => {
            let more = with(Judged::Unclear)
                .filter_map(|variant| variant.main_contrast().more_rounds)
                .max();
            let more = more
                .map(|more| format!(" About {} may settle it.", quantity(more, "more round")))
                .unwrap_or_default();
            (
                Tone::Plain,
                format!(
                    "No difference in the {what} has shown, but the rounds vary too much to rule \
                     out one of {margin} or more.{more}"
                ),
            )
        }
    }
}

fn plan(plan: &Plan) -> (Tone, String) {
    let (count, subject) = (
        plan.changes.len(),
        plan.interface.as_deref().unwrap_or("the host"),
    );
    let Some(proof) = &plan.proof else {
        return (
            Tone::Plain,
            format!(
                "{} to {subject}, not yet proven.",
                quantity(count, "change")
            ),
        );
    };
    let tried = quantity(count + plan.skipped.len(), "change");
    let together = proof
        .variants
        .get(1)
        .filter(|_| count > 0)
        .map(|kept| change(&kept.contrast, &Metric::named(&proof.metric)));
    match together {
        Some([change, interval]) => (
            Tone::Good,
            format!(
                "{count} of {tried} to {subject} earned a place, for {change} the {} ({interval}).",
                metric_name(&proof.metric)
            ),
        ),
        None => (
            Tone::Plain,
            format!("None of {tried} to {subject} earned a place."),
        ),
    }
}

pub fn of(document: &Document) -> Verdict {
    let plain = |text: String| (Tone::Plain, text);
    let ((tone, text), error) = match document {
        Document::Run(found) => (run(found), &found.error),
        Document::Intervals(found) => (unfinished(found), &None),
        Document::Sweep(found) => (plain(sweep(found)), &found.error),
        Document::Explain(found) => (plain(explain(found)), &found.error),
        Document::Compare(found) => (comparison(found), &found.error),
        Document::Doctor(found) => (doctor(found), &None),
        Document::Plan(found) => (plan(found), &None),
        Document::Tuning(found) => (
            plain(format!(
                "`tune {}` covered {}.",
                found.command,
                quantity(found.settings.len(), "setting")
            )),
            &found.error,
        ),
        Document::Profile(found) => {
            let costs: Vec<String> = found
                .groups
                .iter()
                .take(3)
                .map(|cost| {
                    format!(
                        "{} ({})",
                        cost.name.replace('_', " "),
                        show_share(cost.share)
                    )
                })
                .collect();
            (
                plain(if costs.is_empty() {
                    "No CPU was busy.".into()
                } else {
                    format!(
                        "{:.2} CPUs were busy, mostly with {}.",
                        found.busy_cpus,
                        costs.join(", ")
                    )
                }),
                &None,
            )
        }
        Document::Snapshot(found) => {
            let name = found.hostname.as_deref().unwrap_or("The host");
            (
                plain(format!(
                    "{name} has {} and {}.",
                    quantity(found.cpus.len(), "CPU"),
                    quantity(found.nics.len(), "interface")
                )),
                &None,
            )
        }
        Document::Serve(found) => (
            plain(format!(
                "The server got {} requests, and dropped {}.",
                found.total.requests.map_or("uncounted".into(), show_count),
                show_count(found.total.dropped)
            )),
            &None,
        ),
        Document::Budget(found) => (
            plain(format!(
                "The link carries {} packets a second, which leaves {} for each.",
                show_rate(found.packets_per_s),
                show_duration(found.ns_per_packet)
            )),
            &None,
        ),
        Document::Top(found) => (
            plain(format!(
                "The host lost {} packets, and has {}.",
                found.lost.total.map_or("uncounted".into(), show_count),
                quantity(found.findings.len(), "finding")
            )),
            &None,
        ),
        Document::Selftest(found) => (plain(crate::text::selftest::verdict(found)), &found.error),
        Document::Steer(found) => (
            plain(format!(
                "Port {} has {} steered by CPU.",
                found.port,
                quantity(found.sockets.len(), "socket")
            )),
            &None,
        ),
        Document::Demo(found) => (
            plain(format!(
                "The demo, in {}.",
                quantity(found.chapters.len(), "step")
            )),
            &None,
        ),
        Document::Interval(_) | Document::Experiments(_) | Document::Report(_) => (
            plain(format!("A document of kind {}.", document.kind())),
            &None,
        ),
    };
    match error {
        Some(error) => Verdict {
            tone: Tone::Bad,
            text: format!("It failed: {error}"),
        },
        None => Verdict { tone, text },
    }
}
