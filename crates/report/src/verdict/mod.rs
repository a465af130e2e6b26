//! What a document comes down to, in a sentence or two.

mod comparison;
pub(crate) mod history;

use shortwire_model::Document;
use shortwire_model::condition::Metric;
use shortwire_model::doctor::{Doctor, Severity};
use shortwire_model::explain::Explain;
use shortwire_model::intervals::Intervals;
use shortwire_model::names::Limiter;
use shortwire_model::profile::Profile;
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

pub struct Summary {
    pub tone: Tone,
    pub text: String,
}

impl Summary {
    fn good(text: String) -> Self {
        Self {
            tone: Tone::Good,
            text,
        }
    }

    fn plain(text: String) -> Self {
        Self {
            tone: Tone::Plain,
            text,
        }
    }

    fn bad(text: String) -> Self {
        Self {
            tone: Tone::Bad,
            text,
        }
    }
}

/// A run in which a larger share of the requests failed is bad news.
const TOLERATED_FAILURE: f64 = 0.001;

fn capacity(run: &Run, max_rate_per_s: f64) -> String {
    let slos = match &run.search {
        Some(search) => search.slo.join(" and "),
        None => String::new(),
    };
    let limit = match run.limited_by.unwrap_or_default() {
        Limiter::Server => "The server, or the network on the way to it, is the limit.",
        Limiter::Generator => "The generator is the limit, so the server may do more.",
    };
    format!(
        "{} meets {slos} up to {} requests a second. {limit}",
        run.target,
        show_rate(max_rate_per_s)
    )
}

fn run(run: &Run) -> Summary {
    if let Some(rate) = run.max_rate_per_s {
        return Summary::plain(capacity(run, rate));
    }
    let figures = &run.figures;
    let (unit, success) = if run.setup.one_way {
        ("arrivals", "arrived")
    } else {
        ("transactions", "were answered")
    };
    let mut parts = Vec::new();
    if let Some(rate) = figures.transactions_per_s
        && run.command != "ping"
    {
        parts.push(format!("{} {unit} a second.", show_rate(rate)));
    }
    if let Some(rtt) = &figures.rtt_ns {
        let [p50, p99, p99_9, max] = [rtt.p50, rtt.p99, rtt.p99_9, rtt.max].map(duration);
        parts.push(format!(
            "A round trip takes {p50} at the median, {p99} at p99, {p99_9} at p99.9 and {max} at \
             most."
        ));
    }
    if figures.counts.failures() == 0 {
        let received = show_count(figures.counts.received);
        parts.push(format!("All {received} requests {success}."));
    } else {
        let share = show_share(figures.failure.unwrap_or(1.0));
        parts.push(format!("{share} of the requests failed."));
    }
    if let Some(outage) = run.outage
        && outage > 0.0
    {
        let share = show_share(outage);
        parts.push(format!("An outage took {share} of the time."));
    }
    if let Some(worst) = run.stalls.first() {
        let stall = words::stall(worst, run.setup.workers);
        parts.push(format!("In the worst stall, {stall}."));
    }
    let mut is_bad = run
        .weighted_failure()
        .is_some_and(|share| share > TOLERATED_FAILURE);
    for checked in &run.conditions {
        if checked.holds {
            parts.push(format!("It fails on {}.", checked.condition));
            is_bad = true;
        }
    }
    Summary {
        tone: if is_bad { Tone::Bad } else { Tone::Plain },
        text: parts.join(" "),
    }
}

fn unfinished(intervals: &Intervals) -> Summary {
    let counts = intervals.counts;
    let text = format!(
        "The run did not finish. In the {} that it recorded, {} requests were sent and {} failed.",
        duration(intervals.duration_ns),
        show_count(counts.sent),
        show_count(counts.failures())
    );
    match counts.failure() {
        Some(share) if share > TOLERATED_FAILURE => Summary::bad(text),
        _ => Summary::plain(text),
    }
}

fn sweep(sweep: &Sweep) -> String {
    let mut medians = Vec::new();
    for run in &sweep.runs {
        if let (Some(size), Some(rtt)) = (run.setup.size_bytes, &run.figures.rtt_ns) {
            medians.push((size, rtt.p50));
        }
    }
    let (Some(&smallest), Some(&largest)) = (medians.iter().min(), medians.iter().max()) else {
        return "Nothing was answered.".into();
    };
    let show = |(size, ns): (usize, u64)| format!("{} at {}", duration(ns), quantity(size, "byte"));
    format!(
        "The median round trip goes from {} to {}.",
        show(smallest),
        show(largest)
    )
}

fn explain(explain: &Explain) -> String {
    let worst_stall = explain.stalls.iter().flatten().next();
    let stall = match worst_stall {
        Some(stall) => format!(" It stalled. {}", stall.summary),
        None => String::new(),
    };
    let stages = explain
        .paths()
        .into_iter()
        .flat_map(|(path, _)| path.iter().map(move |stage| (stage, path)));
    let Some((longest, path)) = stages.max_by_key(|(stage, _)| stage.typical_ns) else {
        return format!("No message could be followed.{stall}");
    };
    let whole = path
        .iter()
        .map(|stage| stage.typical_ns)
        .fold(0, u64::saturating_add);
    let name = stage_name(longest.side, &longest.name);
    let tail = match &explain.tail {
        Some(tail) if tail.excess_ns > whole / 2 => format!(" {}", tail.summary),
        _ => String::new(),
    };
    let is_stall_in_tail = worst_stall.is_some_and(|worst| tail.ends_with(&worst.summary));
    let stall = if is_stall_in_tail { "" } else { &stall };
    format!(
        "The longest stage is {name}, with {} of the typical {}.{tail}{stall}",
        duration(longest.typical_ns),
        duration(whole)
    )
}

fn doctor(doctor: &Doctor) -> Summary {
    if let Some(first) = doctor.findings.first()
        && first.severity > Severity::Info
    {
        return Summary::bad(match doctor.counts.problems {
            0 | 1 => first.summary.clone(),
            problems => format!("{problems} problems. The first: {}", first.summary),
        });
    }
    let (is_all_clear, text) = words::without_problems(doctor);
    if is_all_clear {
        Summary::good(text)
    } else {
        Summary::plain(text)
    }
}

fn plan(plan: &Plan) -> Summary {
    let count = plan.changes.len();
    let subject = plan.interface.as_deref().unwrap_or("the host");
    let Some(proof) = &plan.proof else {
        let changes = quantity(count, "change");
        return Summary::plain(format!("{changes} to {subject}, not yet proven."));
    };
    let tried = quantity(count + plan.skipped.len(), "change");
    match proof.variants.get(1) {
        Some(kept) if count > 0 => {
            let [change, interval] = change(&kept.contrast, &Metric::named(&proof.metric));
            Summary::good(format!(
                "{count} of {tried} to {subject} earned a place, for {change} the {} ({interval}).",
                metric_name(&proof.metric)
            ))
        }
        _ => Summary::plain(format!("None of {tried} to {subject} earned a place.")),
    }
}

fn profile(profile: &Profile) -> String {
    if profile.groups.is_empty() {
        return "No CPU was busy.".into();
    }
    let mut costs = Vec::new();
    for cost in profile.groups.iter().take(3) {
        let name = cost.name.replace('_', " ");
        costs.push(format!("{name} ({})", show_share(cost.share)));
    }
    format!(
        "{:.2} CPUs were busy, mostly with {}.",
        profile.busy_cpus,
        costs.join(", ")
    )
}

fn error(document: &Document) -> Option<&str> {
    match document {
        Document::Run(found) => found.error.as_deref(),
        Document::Sweep(found) => found.error.as_deref(),
        Document::Explain(found) => found.error.as_deref(),
        Document::Compare(found) => found.error.as_deref(),
        Document::Tuning(found) => found.error.as_deref(),
        Document::Selftest(found) => found.error.as_deref(),
        _ => None,
    }
}

pub fn of(document: &Document) -> Summary {
    if let Some(error) = error(document) {
        return Summary::bad(format!("It failed: {error}"));
    }
    match document {
        Document::Run(found) => run(found),
        Document::Intervals(found) => unfinished(found),
        Document::Sweep(found) => Summary::plain(sweep(found)),
        Document::Explain(found) => Summary::plain(explain(found)),
        Document::Compare(found) => comparison::summary(found),
        Document::Doctor(found) => doctor(found),
        Document::History(found) => history::summary(found),
        Document::Plan(found) => plan(found),
        Document::Profile(found) => Summary::plain(profile(found)),
        Document::Accelerate(found) => Summary::plain(crate::text::accelerate::summary(found)),
        Document::Selftest(found) => Summary::plain(crate::text::selftest::summary(found)),
        Document::Tuning(found) => Summary::plain(format!(
            "`tune {}` covered {}.",
            found.command,
            quantity(found.settings.len(), "setting")
        )),
        Document::Snapshot(found) => Summary::plain(format!(
            "{} has {} and {}.",
            found.hostname.as_deref().unwrap_or("The host"),
            quantity(found.cpus.len(), "CPU"),
            quantity(found.nics.len(), "interface")
        )),
        Document::Serve(found) => Summary::plain(format!(
            "The server got {} requests, and dropped {}.",
            found.total.requests.map_or("uncounted".into(), show_count),
            show_count(found.total.dropped)
        )),
        Document::Budget(found) => Summary::plain(format!(
            "The link carries {} packets a second, which leaves {} for each.",
            show_rate(found.packets_per_s),
            show_duration(found.ns_per_packet)
        )),
        Document::Top(found) => Summary::plain(format!(
            "The host lost {} packets, and has {}.",
            found.lost.total.map_or("uncounted".into(), show_count),
            quantity(found.findings.len(), "finding")
        )),
        Document::Steer(found) => Summary::plain(format!(
            "Port {} has {} steered by CPU.",
            found.port,
            quantity(found.sockets.len(), "socket")
        )),
        Document::Demo(found) => {
            let steps = quantity(found.chapters.len(), "step");
            Summary::plain(format!("The demo, in {steps}."))
        }
        Document::Interval(_) | Document::Experiments(_) | Document::Report(_) => {
            Summary::plain(format!("A document of kind {}.", document.kind()))
        }
    }
}
