//! Splits a run among several generators, and merges what they measured.

use shortwire_datapath::{Error, Result};
use shortwire_model::Breakdown;
use shortwire_model::run::{Contribution, Run};

use super::{Client, Config, Mode, Outcome};
use crate::common::{self, require};
use crate::distribution::Distribution;

impl Config {
    /// The part of generator `index` among `generators`. The rate, the window and the count are totals.
    pub fn part(&self, index: usize, generators: usize) -> Result<Self> {
        let share = |total: u64, flag: &str| {
            require(total >= generators as u64, || {
                format!("{flag} is shared among {generators} generators, so it must be at least that.")
            })?;
            Ok(total / generators as u64 + u64::from((index as u64) < total % generators as u64))
        };
        let mode = match self.mode {
            Mode::Rate { per_s, pacing } => Mode::Rate { per_s: per_s / generators as f64, pacing },
            Mode::Window(Some(window)) => Mode::Window(Some(share(window as u64, "--window")? as usize)),
            other => other,
        };
        Ok(Self { mode, count: self.count.map(|count| share(count, "--count")).transpose()?, ..self.clone() })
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
    /// One outcome from each generator's, by its name. It fails only if all of them did.
    pub fn merge(&self, parts: Vec<(String, Result<Outcome>)>) -> Result<Outcome> {
        let (mut merged, mut contributions) = (None::<Outcome>, Vec::new());
        let (mut notes, mut errors, mut spans) = (Vec::new(), Vec::new(), [0; 2]);
        for (destination, part) in parts {
            let error =
                part.as_ref().map_or_else(|error| Some(error.message.clone()), |part| part.run.error.clone());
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
                    add(&mut merged.run, part.run);
                }
            }
        }
        let Outcome { mut run, tally, backlog } = merged.ok_or_else(|| Error::failed(errors.join(" ")))?;
        run.partial = contributions.iter().any(|part| part.counts.is_none());
        notes.extend(
            run.partial.then(|| "The result is partial: it covers only the generators that finished.".into()),
        );
        run.figures = tally.figures(&self.plan.shape, spans[0], spans[1]);
        (run.rtt_histogram, run.rtt_curve) =
            tally.rtt.with_all(|times: &Distribution| (times.bins(), times.curve()));
        (run.timeline, run.incoming_cpu, run.setup.cpus, run.host) =
            (Vec::new(), None, None, common::this_host());
        (run.generators, run.notes, run.error) =
            (Some(contributions), notes, (!errors.is_empty()).then(|| errors.join(" ")));
        Ok(Outcome { run, tally, backlog })
    }
}
