//! One experiment, from its file to its document.

use std::time::SystemTime;

use shortwire_experiment::compare::file::{DEFAULT_ROUNDS, Experiment, Text};
use shortwire_experiment::compare::{CONFIDENCE, Column, DEFAULT_MARGIN, Judge, analyse, rounds};
use shortwire_measure::client::Mode;
use shortwire_measure::{Error, Result, this_host, timestamp};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::compare::{Comparison, Skipped};
use shortwire_model::condition::Metric;
use shortwire_model::run::Ending;

use super::entrant::Client;
use super::{Admitted, Arena, Entrant};
use crate::args::JudgeArgs;
use crate::stage::Far;

/// The most notes of single trials to pass on.
const MOST_NOTES: usize = 8;

/// How an experiment is judged, with the command line's word over the file's.
pub struct Rules {
    pub metric: Metric,
    pub judge: Judge,
    pub rounds: usize,
}

impl Rules {
    pub fn new(metric: Metric, args: &JudgeArgs, experiment: &Experiment) -> Result<Self> {
        let better = args.better.or(experiment.better).or(metric.better()).ok_or_else(|| {
            Error::invalid(format!(
                "say which way is good for {:?}, with --better lower or higher, or the key `better`.",
                metric.name()
            ))
        })?;
        let margin = args.margin.or(experiment.margin).unwrap_or(DEFAULT_MARGIN);
        let judge = Judge {
            better,
            margin,
            is_share: metric.is_share(),
            is_paired: true,
            is_linear: false,
            family: 1,
        };
        Ok(Self { metric, judge, rounds: args.rounds.or(experiment.rounds).unwrap_or(DEFAULT_ROUNDS) })
    }

    /// Also passes on what the trials noted.
    pub fn document(&self, name: &str, columns: &[Column], started: SystemTime) -> Comparison {
        let mut notes: Vec<(&String, Vec<&str>)> = Vec::new();
        for column in columns {
            // One of a kind, since most hold figures that differ in each round.
            let kind = |note: &str| note.chars().filter(|c| c.is_alphabetic()).take(30).collect::<String>();
            for note in column.samples.iter().flat_map(|sample| sample.error.iter().chain(&sample.notes)) {
                match notes.iter_mut().find(|(known, _)| kind(known) == kind(note)) {
                    Some((_, names)) => {
                        names.extend((names.last() != Some(&&*column.name)).then_some(&*column.name))
                    }
                    None => notes.push((note, vec![&column.name])),
                }
            }
        }
        let note = |(note, names): (&String, Vec<&str>)| match &names[..] {
            // Its figures are those of one trial.
            _ if names.len() == columns.len() && note.contains(|c: char| c.is_ascii_digit()) => {
                format!("In every variant, for example: {note}")
            }
            _ if names.len() == columns.len() => note.clone(),
            [first, more @ ..] if !more.is_empty() => format!("In {first:?} and {} more: {note}", more.len()),
            _ => format!("In {:?}: {note}", names[0]),
        };
        Comparison {
            version: DOCUMENT_VERSION,
            name: name.into(),
            metric: self.metric.name(),
            better: self.judge.better,
            margin: self.judge.margin,
            confidence: CONFIDENCE,
            interleaved: self.judge.is_paired,
            rounds: columns.iter().map(|column| column.samples.len()).min().unwrap_or(0),
            rounds_planned: self.rounds,
            started_at: timestamp(started),
            variants: analyse(columns, self.judge),
            host: this_host(),
            server_host: columns
                .iter()
                .flat_map(|column| &column.samples)
                .find_map(|sample| sample.server_host.clone()),
            notes: notes.into_iter().take(MOST_NOTES).map(note).collect(),
            ..Comparison::default()
        }
    }
}

/// Finds every mistake that needs no host to be found.
pub fn check(experiment: &Experiment, args: &JudgeArgs, wants_stages: bool) -> Result<Rules> {
    let (mut below, mut metric) = (experiment.base.clone(), None::<Metric>);
    for variant in &experiment.variants {
        let entrant = Entrant::new(below.then(&variant.recipe), &variant.name)?;
        let written = experiment.metric.as_ref().filter(|_| args.metric.is_none());
        let found = entrant.metric(args.metric.as_deref().or(written.map(|text| &*text.value)));
        let found = found.map_err(|error| {
            written.map_or_else(|| Error::invalid(format!("--metric: {error}.")), |text| text.blame(&error))
        })?;
        if *metric.get_or_insert(found.clone()) != found {
            return Err(variant.name.blame("this variant's client measures something else than the first one's. Give a `metric` that both have"));
        }
        let has_stages = match &entrant.client {
            Client::Traffic(traffic) => matches!(traffic.config.mode, Mode::Ping { .. }),
            other => matches!(other, Client::Watch(_)),
        };
        if wants_stages && !has_stages {
            return Err(Error::invalid("--stages needs a client that is a ping or an explain."));
        }
        if experiment.is_ladder {
            below = entrant.recipe;
        }
    }
    Rules::new(metric.unwrap_or_else(|| Metric::named("value")), args, experiment)
}

/// For the list of skipped steps, where a place in the file is of no help.
fn reason(error: &Error) -> String {
    error
        .message
        .split_once("`: ")
        .filter(|(place, _)| place.contains(", line "))
        .map_or(&*error.message, |(_, rest)| rest)
        .into()
}

impl Arena {
    /// Where variants are optional, only running one shows that the hosts can do it.
    fn try_out(
        &mut self,
        entrant: Entrant,
        name: &Text,
        rehearses: bool,
        metric: &Metric,
    ) -> Result<Admitted> {
        let admitted = self.admit(entrant)?;
        let error = if rehearses { self.trial(&admitted, &name.value, 0, metric)?.error } else { None };
        error.map_or(Ok(admitted), |error| Err(Error::failed(error)))
    }

    /// An error after the first trial is in the document, with the rounds that were finished.
    pub fn run(
        &mut self,
        experiment: &Experiment,
        rules: &Rules,
        progress: impl Fn(&str),
    ) -> Result<Comparison> {
        let (started, mut below) = (SystemTime::now(), experiment.base.clone());
        self.stage.lab_rate = experiment.lab_rate;
        let (mut columns, mut entrants, mut skipped, mut notes) =
            (Vec::<Column>::new(), Vec::<Admitted>::new(), Vec::new(), Vec::new());
        if experiment.is_optional
            && matches!(self.stage.far, Far::Nothing)
            && !std::mem::take(&mut below.server).is_empty()
        {
            notes.push(
                "The server was running already, so the experiment's own `server` line was not used.".into(),
            );
        }
        if experiment.is_optional {
            progress("trying each step once ...");
        }
        let (mut idle, mut rehearsed) = (Vec::new(), Ok(()));
        for variant in &experiment.variants {
            let (name, recipe) = (&variant.name.value, below.then(&variant.recipe));
            let entrant = Entrant::new(recipe.clone(), &variant.name)?;
            self.check_place(&entrant)?;
            self.claim(&entrant)?;
            if let Some(versus) = variant
                .versus
                .as_ref()
                .filter(|versus| columns.iter().all(|column| column.name != versus.value))
            {
                skipped.push(Skipped {
                    name: name.clone(),
                    reason: format!("it is judged against {:?}, which can't run.", versus.value),
                });
                continue;
            }
            let admitted = match self.try_out(entrant, &variant.name, experiment.is_optional, &rules.metric) {
                Err(error) if self.is_spoilt() => {
                    rehearsed = Err(error);
                    break;
                }
                _ if self.stop.is_raised() => break,
                Err(error) if experiment.is_optional && !(experiment.is_ladder && columns.is_empty()) => {
                    skipped.push(Skipped { name: name.clone(), reason: reason(&error) });
                    continue;
                }
                other => other?,
            };
            if columns.is_empty() && !skipped.is_empty() {
                notes.push(format!("The first variant can't run, so {name:?} is the baseline."));
            }
            let own = [&variant.recipe.settings[..], &variant.recipe.client_settings].concat();
            let is_idle = variant.recipe.is_only_settings()
                && own.iter().all(|setting| {
                    let mut earlier = below.settings.iter().chain(&below.client_settings);
                    admitted.in_force.contains(&format!("{}={}", setting.value.key, setting.value.value))
                        && earlier.all(|other| other.value.key != setting.value.key)
                });
            if is_idle && experiment.is_ladder {
                idle.push(columns.len());
                notes.push(format!("{name:?} changes nothing, since the host is set that way already."));
            }
            let versus = match &variant.versus {
                Some(versus) => columns.iter().position(|column| column.name == versus.value),
                None => columns.len().checked_sub(1).filter(|_| experiment.is_ladder),
            };
            columns.push(Column {
                name: name.clone(),
                recipe: admitted.entrant.described.clone(),
                versus,
                samples: Vec::new(),
            });
            entrants.push(admitted);
            if experiment.is_ladder {
                below = recipe;
            }
        }
        let (stop, names) =
            (self.stop.clone(), columns.iter().map(|column| column.name.clone()).collect::<Vec<_>>());
        let played = match columns.len() {
            _ if self.is_spoilt() || stop.is_raised() => rehearsed,
            ..2 => {
                Err(Error::failed("fewer than two variants can run here, so there is nothing to compare."))
            }
            _ => rounds::play(
                &mut columns,
                rules.rounds,
                &stop,
                |index, round| self.trial(&entrants[index], &names[index], round, &rules.metric),
                progress,
            ),
        };
        let mut document = rules.document(&experiment.name, &columns, started);
        // No number of rounds would show what isn't there.
        for at in idle {
            if let Some(step) = document.variants.get_mut(at).and_then(|variant| variant.step.as_mut()) {
                step.contrast.more_rounds = None;
            }
        }
        if stop.is_raised() && played.is_ok() && document.rounds < rules.rounds {
            document.ended = Ending::Interrupted;
            notes.push(format!(
                "It was interrupted, and keeps the {} of {} rounds that were finished.",
                document.rounds, rules.rounds
            ));
        }
        let nothing =
            (document.rounds == 0).then(|| "it was interrupted before a round was finished.".into());
        let error = self.with_restore_failures(played).err().map(|error| error.message).or(nothing);
        if error.is_some() && document.ended == Ending::Completed {
            document.ended = if stop.is_raised() { Ending::Interrupted } else { Ending::Failed };
        }
        document.notes.splice(0..0, notes);
        Ok(Comparison {
            description: experiment.description.clone(),
            place: self.stage.place(),
            skipped,
            restore_failures: self.restore_failures.clone(),
            error,
            ..document
        })
    }
}
