//! Splits a run among several generators, and merges what they measured.

use std::net::SocketAddr;
use std::time::SystemTime;

use shortwire_base::Result;
use shortwire_model::Breakdown;
use shortwire_model::run::{Contribution, Ending, Run};

use super::plan::even_share;
use super::{Client, Config, Mode, Outcome, stalls};
use crate::distribution::Distribution;
use crate::require;
use crate::tally::Tally;

impl Config {
    /// The part of generator `index` among `generators`. The rate, the window and the count are totals.
    pub fn part(&self, index: usize, generators: usize) -> Result<Self> {
        let share = |total: u64, flag: &str| {
            require(total >= generators as u64, || {
                format!("{flag} is shared among {generators} generators, so it must be at least that.")
            })?;
            Ok(even_share(total, index, generators))
        };
        let mode = match self.mode {
            Mode::Rate { per_s, pacing } => Mode::Rate { per_s: per_s / generators as f64, pacing },
            Mode::Window(Some(window)) => Mode::Window(Some(share(window as u64, "--window")? as usize)),
            other => other,
        };
        Ok(Self {
            first_query: self.first_query + index as u64,
            queries_between: generators as u64 - 1,
            mode,
            count: self.count.map(|count| share(count, "--count")).transpose()?,
            ..self.clone()
        })
    }
}

fn add_breakdown(total: &mut Breakdown, part: Breakdown) {
    part.into_iter().for_each(|(name, count)| *total.entry(name).or_default() += count);
}

fn both<T: std::ops::Add<Output = T>>(a: Option<T>, b: Option<T>) -> Option<T> {
    a.zip(b).map(|(a, b)| a + b)
}

/// Adds all but the figures that come from the tally.
fn add(total: &mut Run, part: Run) {
    let cpu_ns = |run: &Run| run.cpu_ns_per_transaction.unwrap_or(0.0) * run.figures.counts.received as f64;
    let received = total.figures.counts.received + part.figures.counts.received;
    total.cpu_ns_per_transaction = (received > 0).then(|| (cpu_ns(total) + cpu_ns(&part)) / received as f64);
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
    total.outage = both(outage_of_workers(total), outage_of_workers(&part)).map(|sum| sum / workers);
    total.stalls = stalls::join([std::mem::take(&mut total.stalls), part.stalls].concat());
    add_breakdown(&mut total.send_errors_by_reason, part.send_errors_by_reason);
    add_breakdown(&mut total.invalid_by_reason, part.invalid_by_reason);
    add_breakdown(&mut total.icmp_errors, part.icmp_errors);
    add_breakdown(&mut total.connections_closed, part.connections_closed);
    let (generator, setup) = (&mut total.generator, &mut total.setup);
    generator.is_bottleneck |= part.generator.is_bottleneck;
    generator.busy = generator.busy.into_iter().chain(part.generator.busy).reduce(f64::max);
    generator.missed = both(generator.missed, part.generator.missed);
    add_breakdown(&mut generator.drops, part.generator.drops);
    generator.rings.iter_mut().zip(part.generator.rings).for_each(|(total, part)| add_breakdown(total, part));
    setup.flows += part.setup.flows;
    setup.source_ports += part.setup.source_ports;
    setup.workers += part.setup.workers;
    setup.window = both(setup.window, part.setup.window);
    setup.rate_per_s = both(setup.rate_per_s, part.setup.rate_per_s);
}

impl Client {
    /// One outcome from each generator's, by its name. `was_stopped` says whether we ended the run ourselves.
    pub fn merge(
        &self,
        target: SocketAddr,
        parts: Vec<(String, Result<Outcome>)>,
        was_stopped: bool,
    ) -> Outcome {
        let mut is_partial = false;
        let (mut merged, mut contributions) = (None::<Outcome>, Vec::new());
        let (mut notes, mut errors, mut spans) = (Vec::new(), Vec::new(), [0; 2]);
        for (destination, part) in parts {
            let ended_early =
                part.as_ref().map_or(true, |part| part.run.ended != Ending::Completed && !was_stopped);
            let error =
                part.as_ref().map_or_else(|error| Some(error.to_string()), |part| part.run.error.clone());
            let error = error.or_else(|| ended_early.then(|| "it was interrupted on its own host.".into()));
            is_partial |= ended_early;
            errors.extend(error.iter().map(|error| format!("generator {destination}: {error}")));
            let Ok(mut part) = part else {
                contributions.push(Contribution { destination, error, ..Contribution::default() });
                continue;
            };
            let (run, figures) = (&part.run, &part.run.figures);
            notes.extend(run.notes.iter().map(|note| format!("On {destination}: {note}")));
            let sending_ns = figures
                .offered_per_s
                .filter(|&per_s| per_s > 0.0)
                .map_or(0.0, |per_s| 1e9 * figures.counts.sent as f64 / per_s);
            spans = [spans[0].max(figures.duration_ns), spans[1].max(sending_ns.round() as u64)];
            contributions.push(Contribution {
                destination,
                counts: Some(figures.counts),
                transactions_per_s: figures.transactions_per_s,
                rtt_ns: figures.rtt_ns.clone(),
                io: Some(run.io),
                host: Some(run.host.clone()),
                error,
            });
            match &mut merged {
                None => merged = Some(part),
                Some(merged) => {
                    merged.tally.absorb(&mut part.tally);
                    merged.backlog += part.backlog;
                    merged.ends_in_outage |= part.ends_in_outage;
                    merged.next_query = merged.next_query.max(part.next_query);
                    merged.was_held_back |= part.was_held_back;
                    merged.was_answered |= part.was_answered;
                    add(&mut merged.run, part.run);
                }
            }
        }
        let nothing =
            || Outcome::new(&self.plan, target, SystemTime::now(), &[], Tally::new(&self.plan.shape), None);
        let mut outcome = merged.unwrap_or_else(nothing);
        let Outcome { run, tally, .. } = &mut outcome;
        run.partial = is_partial;
        notes.extend(is_partial.then(|| "The result is partial: not every generator ran to the end.".into()));
        run.figures = tally.figures(&self.plan.shape, spans[0], spans[1]);
        (run.rtt_histogram, run.rtt_curve) =
            tally.rtt.with_all(|times: &Distribution| (times.bins(), times.curve()));
        (run.timeline, run.incoming_cpu, run.setup.cpus, run.host) =
            (Vec::new(), None, None, crate::this_host());
        (run.generators, run.notes, run.error) =
            (Some(contributions), notes, (!errors.is_empty()).then(|| errors.join(" ")));
        outcome
    }
}
