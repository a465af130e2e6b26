//! Splits a run among several generators, and merges what they measured.

use std::net::SocketAddr;
use std::time::SystemTime;

use shortwire_base::parameter::{COUNT, Parameter, SOURCE, WINDOW};
use shortwire_base::{Error, Result, require};
use shortwire_model::Breakdown;
use shortwire_model::prefix::Prefix;
use shortwire_model::run::{Contribution, Ending, Run};

use super::plan::even_share;
use super::{Client, Config, Mode, Outcome, stalls};
use crate::distribution::Distribution;
use crate::tally::Tally;

impl Config {
    /// The part of generator `index` among `generators`. The rate, the window and the count are
    /// totals.
    pub fn part(&self, index: usize, generators: usize) -> Result<Self> {
        let share = |total: u64, parameter: Parameter| {
            require!(
                total >= generators as u64,
                "{parameter} is shared among {generators} generators, so it must be at least that."
            );
            Ok(even_share(total, index, generators))
        };
        let mode = match self.mode {
            Mode::Rate { per_s, pacing } => Mode::Rate {
                per_s: per_s / generators as f64,
                pacing,
            },
            Mode::Window(Some(window)) => {
                Mode::Window(Some(share(window as u64, WINDOW)? as usize))
            }
            other => other,
        };
        let part_of = |prefix: Prefix| {
            prefix.part(index, generators).ok_or_else(|| {
                Error::invalid(format!(
                    "{SOURCE} is cut into a part for each of the {generators} generators, and \
                     {prefix} is too small for that."
                ))
            })
        };
        Ok(Self {
            sources: self.sources.map(part_of).transpose()?,
            first_query: self.first_query + index as u64,
            queries_between: generators as u64 - 1,
            mode,
            count: self.count.map(|count| share(count, COUNT)).transpose()?,
            ..self.clone()
        })
    }
}

fn add_breakdown(total: &mut Breakdown, part: Breakdown) {
    for (name, count) in part {
        *total.entry(name).or_default() += count;
    }
}

fn both<T: std::ops::Add<Output = T>>(a: Option<T>, b: Option<T>) -> Option<T> {
    a.zip(b).map(|(a, b)| a + b)
}

/// Adds all but the figures that come from the tally.
fn add(total: &mut Run, part: Run) {
    let cpu_ns =
        |run: &Run| run.cpu_ns_per_transaction.unwrap_or(0.0) * run.figures.counts.received as f64;
    let received = total.figures.counts.received + part.figures.counts.received;
    total.cpu_ns_per_transaction =
        (received > 0).then(|| (cpu_ns(total) + cpu_ns(&part)) / received as f64);
    total.figures.counts += part.figures.counts;
    total.ended = total.ended.max(part.ended);
    total.lost_outbound = both(total.lost_outbound, part.lost_outbound);
    total.lost_inbound = both(total.lost_inbound, part.lost_inbound);
    total.abandoned += part.abandoned;
    total.reconnects += part.reconnects;
    total.resent += part.resent;
    total.failed_in_outages += part.failed_in_outages;
    // Each worker stands for an equal part of the load.
    let outage_of_workers = |run: &Run| run.outage.map(|share| share * run.setup.workers as f64);
    let workers = (total.setup.workers + part.setup.workers) as f64;
    total.outage =
        both(outage_of_workers(total), outage_of_workers(&part)).map(|sum| sum / workers);
    total.stalls = stalls::join([std::mem::take(&mut total.stalls), part.stalls].concat());
    add_breakdown(&mut total.send_errors_by_reason, part.send_errors_by_reason);
    add_breakdown(&mut total.invalid_by_reason, part.invalid_by_reason);
    add_breakdown(&mut total.icmp_errors, part.icmp_errors);
    add_breakdown(&mut total.connections_closed, part.connections_closed);
    let (generator, setup) = (&mut total.generator, &mut total.setup);
    generator.is_bottleneck |= part.generator.is_bottleneck;
    generator.busy = generator
        .busy
        .into_iter()
        .chain(part.generator.busy)
        .reduce(f64::max);
    generator.missed = both(generator.missed, part.generator.missed);
    add_breakdown(&mut generator.drops, part.generator.drops);
    if let (Some(total), Some(part)) = (&mut generator.rings, part.generator.rings) {
        add_breakdown(total, part);
    }
    if let (Some(total), Some(part)) = (&mut total.handshakes, part.handshakes) {
        add_breakdown(&mut total.failed_by_reason, part.failed_by_reason);
    }
    if let (Some(total), Some(part)) = (&mut setup.sources, part.setup.sources) {
        total.addresses += part.addresses;
    }
    generator.handed_over += part.generator.handed_over;
    setup.probes += part.setup.probes;
    setup.flows += part.setup.flows;
    setup.source_ports += part.setup.source_ports;
    setup.workers += part.setup.workers;
    setup.window = both(setup.window, part.setup.window);
    setup.rate_per_s = both(setup.rate_per_s, part.setup.rate_per_s);
}

impl Outcome {
    fn absorb(&mut self, mut part: Self) {
        self.tally.absorb(&mut part.tally);
        self.backlog += part.backlog;
        self.ends_in_outage |= part.ends_in_outage;
        self.next_query = self.next_query.max(part.next_query);
        self.was_held_back |= part.was_held_back;
        self.was_answered |= part.was_answered;
        add(&mut self.run, part.run);
    }
}

fn sending_ns(run: &Run) -> u64 {
    match run.figures.offered_per_s {
        Some(per_s) if per_s > 0.0 => (1e9 * run.figures.counts.sent as f64 / per_s).round() as u64,
        _ => 0,
    }
}

/// The generators' results so far.
#[derive(Default)]
struct Gathered {
    total: Option<Outcome>,
    contributions: Vec<Contribution>,
    notes: Vec<String>,
    is_partial: bool,
    /// The longest of any generator.
    duration_ns: u64,
    sending_ns: u64,
}

impl Gathered {
    fn add_failure(&mut self, destination: String, error: String) {
        self.is_partial = true;
        self.contributions.push(Contribution {
            destination,
            error: Some(error),
            ..Contribution::default()
        });
    }

    fn add(&mut self, destination: String, part: Outcome, was_stopped: bool) {
        let run = &part.run;
        let mut error = run.error.clone();
        if run.ended != Ending::Completed && !was_stopped {
            self.is_partial = true;
            error.get_or_insert("it was interrupted on its own host.".into());
        }
        self.notes.extend(
            run.notes
                .iter()
                .map(|note| format!("On {destination}: {note}")),
        );
        self.duration_ns = self.duration_ns.max(run.figures.duration_ns);
        self.sending_ns = self.sending_ns.max(sending_ns(run));
        self.contributions.push(Contribution {
            destination,
            counts: Some(run.figures.counts),
            transactions_per_s: run.figures.transactions_per_s,
            rtt_ns: run.figures.rtt_ns.clone(),
            io: Some(run.io),
            host: Some(run.host.clone()),
            error,
        });
        match &mut self.total {
            Some(total) => total.absorb(part),
            None => self.total = Some(part),
        }
    }

    fn error(&self) -> Option<String> {
        let mut errors = Vec::new();
        for Contribution {
            destination, error, ..
        } in &self.contributions
        {
            if let Some(error) = error {
                errors.push(format!("generator {destination}: {error}"));
            }
        }
        (!errors.is_empty()).then(|| errors.join(" "))
    }
}

impl Client {
    /// One outcome from each generator's, by its name. `was_stopped` says whether we ended the run
    /// ourselves.
    pub fn merge(
        &self,
        target: SocketAddr,
        parts: Vec<(String, Result<Outcome>)>,
        was_stopped: bool,
    ) -> Outcome {
        let mut gathered = Gathered::default();
        for (destination, part) in parts {
            match part {
                Ok(part) => gathered.add(destination, part, was_stopped),
                Err(error) => gathered.add_failure(destination, error.to_string()),
            }
        }
        let shape = &self.plan.shape;
        let nothing = || {
            Outcome::new(
                &self.plan,
                target,
                SystemTime::now(),
                &[],
                Tally::new(shape),
                None,
            )
        };
        let mut outcome = gathered.total.take().unwrap_or_else(nothing);

        let Outcome { run, tally, .. } = &mut outcome;
        run.figures = tally.figures(shape, gathered.duration_ns, gathered.sending_ns);
        run.rtt_histogram = tally.rtt.with_all(Distribution::bins);
        run.rtt_curve = tally.rtt.with_all(Distribution::curve);
        run.by_answer = tally.by_answer(shape);
        run.handshakes = run
            .handshakes
            .take()
            .map(|first| tally.handshakes(shape, first.failed_by_reason));
        if let (Some(sources), Some(whole)) = (&mut run.setup.sources, self.plan.config.sources) {
            sources.prefix = whole.to_string();
        }
        run.error = gathered.error();
        run.partial = gathered.is_partial;
        run.notes = gathered.notes;
        if run.partial {
            run.notes
                .push("The result is partial: not every generator ran to the end.".into());
        }
        run.generators = Some(gathered.contributions);
        // These were the first generator's own.
        run.timeline.clear();
        run.incoming_cpu = None;
        run.setup.cpus = None;
        run.host = crate::this_host();
        outcome
    }
}
