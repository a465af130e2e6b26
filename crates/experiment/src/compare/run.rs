//! One experiment, from its variants to its document. It touches no host itself.

use std::time::SystemTime;

use shortwire_base::{Error, Result};
use shortwire_model::compare::{Comparison, Skipped};
use shortwire_model::condition::Metric;
use shortwire_model::run::Ending;
use shortwire_model::tune::Plan;
use shortwire_sys::stop::Stop;

use super::experiment::Experiment;
use super::experiment::Recipe;
use super::experiment::Variant;
use super::rules::Rules;
use super::variant::{Syntax, VariantSpec};
use super::{Column, Sample, rounds};

/// A variant that has been checked against the hosts.
pub struct Admitted {
    pub spec: VariantSpec,
    pub server_plan: Plan,
    pub client_plan: Plan,
    /// Its settings that the hosts had already, as `key=value`.
    pub in_force: Vec<String>,
}

/// The hosts that trials run on.
pub trait Testbench {
    fn stop(&self) -> &Stop;
    /// For the document.
    fn place(&self) -> Option<String>;
    fn can_start_servers(&self) -> bool;
    /// Fails for what no other host would do better, and if another experiment is in the way.
    fn reserve(&mut self, spec: &VariantSpec) -> Result<()>;
    fn admit(&mut self, spec: VariantSpec) -> Result<Admitted>;
    /// Brings about the variant's conditions, measures once, and undoes them. Round 0 is a
    /// rehearsal.
    fn trial(
        &mut self,
        variant: &Admitted,
        name: &str,
        round: usize,
        metric: &Metric,
    ) -> Result<Sample>;
    /// What could not be undone. After that, no trial would mean anything.
    fn restore_failures(&self) -> &[String];

    /// The same result, or else an error that has all that could not be restored.
    fn with_restore_failures<T>(&self, result: Result<T>) -> Result<T> {
        if self.restore_failures().is_empty() {
            return result;
        }
        let mut message = result
            .err()
            .map_or("it was interrupted.".into(), |error| error.to_string());
        for failure in self.restore_failures() {
            message += &format!(" Not restored: {failure}");
        }
        Err(Error::failed(message))
    }
}

/// The variants that can run, and what there is to say of the others.
#[derive(Default)]
struct Lineup {
    variants: Vec<Admitted>,
    columns: Vec<Column>,
    skipped: Vec<Skipped>,
    /// The columns of the steps of a ladder that change nothing.
    idle: Vec<usize>,
    notes: Vec<String>,
    /// What ended the experiment before its first round.
    failure: Option<Error>,
}

/// Whether a step has only settings that the hosts had anyway, and that no step below it has
/// changed.
fn is_idle(step: &Recipe, below: &Recipe, admitted: &Admitted) -> bool {
    let earlier: Vec<_> = below
        .settings
        .iter()
        .chain(&below.client_settings)
        .map(|each| &each.value.key)
        .collect();
    let mut own = step
        .settings
        .iter()
        .chain(&step.client_settings)
        .map(|each| &each.value);
    step.is_only_settings()
        && own.all(|change| {
            admitted
                .in_force
                .contains(&format!("{}={}", change.key, change.value))
                && !earlier.contains(&&change.key)
        })
}

impl Lineup {
    fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    fn skip(&mut self, variant: &Variant, reason: String) {
        self.skipped.push(Skipped {
            name: variant.name.value.clone(),
            reason,
        });
    }

    /// `below` is what the step builds on, if it is part of a ladder.
    fn add(&mut self, variant: &Variant, admitted: Admitted, below: Option<&Recipe>) {
        let name = &variant.name.value;
        if self.columns.is_empty() && !self.skipped.is_empty() {
            self.notes.push(format!(
                "The first variant can't run, so {name:?} is the baseline."
            ));
        }
        if below.is_some_and(|below| is_idle(&variant.recipe, below, &admitted)) {
            self.idle.push(self.columns.len());
            self.notes.push(format!(
                "{name:?} changes nothing, since the host is set that way already."
            ));
        }
        let versus = match &variant.versus {
            Some(versus) => self.position(&versus.value),
            None => below.and(self.columns.len().checked_sub(1)),
        };
        let recipe = admitted.spec.described.clone();
        self.columns.push(Column {
            name: name.clone(),
            recipe,
            versus,
            samples: Vec::new(),
        });
        self.variants.push(admitted);
    }
}

pub struct Comparing<'a, H> {
    pub experiment: &'a Experiment,
    pub rules: &'a Rules,
    pub syntax: &'a dyn Syntax,
    pub hosts: &'a mut H,
}

impl<H: Testbench> Comparing<'_, H> {
    /// Whether no further trial can run.
    fn is_over(&self) -> bool {
        self.hosts.stop().is_raised() || !self.hosts.restore_failures().is_empty()
    }

    /// Where variants are optional, only running one shows that the hosts can do it.
    fn try_out(&mut self, spec: VariantSpec, name: &str) -> Result<Admitted> {
        let admitted = self.hosts.admit(spec)?;
        if self.experiment.is_optional
            && let Some(error) = self
                .hosts
                .trial(&admitted, name, 0, &self.rules.metric)?
                .error
        {
            return Err(Error::failed(error));
        }
        Ok(admitted)
    }

    fn line_up(&mut self) -> Result<Lineup> {
        let experiment = self.experiment;
        let (mut lineup, mut below) = (Lineup::default(), experiment.base.clone());
        if experiment.is_optional && !self.hosts.can_start_servers() && !below.server.is_empty() {
            below.server.clear();
            lineup.notes.push(
                "The server was running already, so the experiment's own `server` line was not \
                 used."
                    .into(),
            );
        }
        for variant in &experiment.variants {
            let recipe = below.then(&variant.recipe);
            let spec = VariantSpec::new(recipe.clone(), &variant.name, self.syntax)?;
            self.hosts.reserve(&spec)?;
            if let Some(versus) = variant
                .versus
                .as_ref()
                .filter(|versus| lineup.position(&versus.value).is_none())
            {
                lineup.skip(
                    variant,
                    format!("it is judged against {:?}, which can't run.", versus.value),
                );
                continue;
            }
            let tried = self.try_out(spec, &variant.name.value);
            if self.is_over() {
                let is_users_wish =
                    self.hosts.stop().is_interrupted() && self.hosts.restore_failures().is_empty();
                lineup.failure = tried.err().filter(|_| !is_users_wish);
                break;
            }
            let is_foot_of_ladder = experiment.is_ladder && lineup.columns.is_empty();
            match tried {
                Ok(admitted) if experiment.is_ladder => {
                    lineup.add(variant, admitted, Some(&below));
                    below = recipe;
                }
                Ok(admitted) => lineup.add(variant, admitted, None),
                Err(error) if experiment.is_optional && !is_foot_of_ladder => {
                    lineup.skip(variant, error.without_location().into());
                }
                Err(error) => return Err(error),
            }
        }
        Ok(lineup)
    }

    fn play(&mut self, lineup: &mut Lineup, progress: impl Fn(&str)) -> Result<()> {
        if self.is_over() {
            return lineup.failure.take().map_or(Ok(()), Err);
        }
        if lineup.columns.len() < 2 {
            return Err(Error::failed(
                "fewer than two variants can run here, so there is nothing to compare.",
            ));
        }
        let stop = self.hosts.stop().clone();
        let names: Vec<String> = lineup
            .columns
            .iter()
            .map(|column| column.name.clone())
            .collect();
        let trial = |at: usize, round| {
            self.hosts
                .trial(&lineup.variants[at], &names[at], round, &self.rules.metric)
        };
        rounds::play(
            &mut lineup.columns,
            self.rules.rounds,
            &stop,
            trial,
            progress,
        )
    }

    /// An error after the first trial is in the document, with the rounds that were finished.
    pub fn run(mut self, progress: impl Fn(&str)) -> Result<Comparison> {
        let started = SystemTime::now();
        if self.experiment.is_optional {
            progress("trying each step once ...");
        }
        let mut lineup = self.line_up()?;
        let played = self.play(&mut lineup, progress);

        let mut document = self
            .rules
            .document(&self.experiment.name, &lineup.columns, started);
        // No number of rounds would show what isn't there.
        for at in lineup.idle {
            if let Some(step) = document
                .variants
                .get_mut(at)
                .and_then(|variant| variant.step.as_mut())
            {
                step.contrast.more_rounds = None;
            }
        }
        let was_interrupted = self.hosts.stop().is_interrupted();
        if was_interrupted && played.is_ok() && document.rounds < self.rules.rounds {
            document.ended = Ending::Interrupted;
            lineup.notes.push(format!(
                "It was interrupted, and keeps the {} of {} rounds that were finished.",
                document.rounds, self.rules.rounds
            ));
        }
        document.error = match self.hosts.with_restore_failures(played) {
            Err(error) => Some(error.to_string()),
            Ok(()) if document.rounds == 0 => {
                Some("it was interrupted before a round was finished.".into())
            }
            Ok(()) => None,
        };
        if document.error.is_some() {
            document.ended = if was_interrupted {
                Ending::Interrupted
            } else {
                Ending::Failed
            };
        }
        document.notes.splice(0..0, lineup.notes);
        Ok(Comparison {
            description: self.experiment.description.clone(),
            place: self.hosts.place(),
            skipped: lineup.skipped,
            restore_failures: self.hosts.restore_failures().into(),
            ..document
        })
    }
}

#[cfg(test)]
mod tests {
    use shortwire_measure::serve;
    use shortwire_model::names::Verdict;

    use super::super::file;
    use super::super::rules::Overrides;
    use super::super::variant::Measurement;
    use super::*;

    struct NoLines;

    impl Syntax for NoLines {
        fn client(&self, _: &str, _: Option<&str>) -> Result<Measurement> {
            unreachable!("the variants are commands")
        }

        fn server(&self, _: &str) -> Result<serve::Config> {
            unreachable!("they have no server")
        }
    }

    /// A command is the number that it gives, or a word for what happens in its trial.
    struct MadeUp {
        stop: Stop,
        restore_failures: Vec<String>,
    }

    impl Testbench for MadeUp {
        fn stop(&self) -> &Stop {
            &self.stop
        }

        fn place(&self) -> Option<String> {
            None
        }

        fn can_start_servers(&self) -> bool {
            false
        }

        fn reserve(&mut self, _: &VariantSpec) -> Result<()> {
            Ok(())
        }

        fn admit(&mut self, spec: VariantSpec) -> Result<Admitted> {
            if let Some(setting) = spec.recipe.settings.first() {
                return Err(setting.blame("the driver doesn't have it"));
            }
            Ok(Admitted {
                spec,
                server_plan: Plan::default(),
                client_plan: Plan::default(),
                in_force: Vec::new(),
            })
        }

        fn trial(
            &mut self,
            variant: &Admitted,
            _: &str,
            round: usize,
            _: &Metric,
        ) -> Result<Sample> {
            match variant.spec.described.command.as_deref().unwrap() {
                "lost" => {
                    self.stop.raise();
                    return Err(Error::failed("the connection ended."));
                }
                "stuck" => self.restore_failures.push("gro stayed off.".into()),
                "ctrl-c" if round == 3 => self.stop.interrupt(),
                _ => {}
            }
            let number = variant
                .spec
                .described
                .command
                .as_ref()
                .and_then(|text| text.parse().ok())
                .unwrap_or(1.0);
            Ok(Sample {
                value: Some(number + round as f64 / 1e3),
                ..Sample::default()
            })
        }

        fn restore_failures(&self) -> &[String] {
            &self.restore_failures
        }
    }

    fn compare(top: &str, variants: &[&str]) -> Comparison {
        let mut text = format!("better = 'lower'\ncommand = '10'\n{top}\n");
        for (number, variant) in variants.iter().enumerate() {
            text += &format!("[[variant]]\nname = 'v{number}'\n{variant}\n");
        }
        let experiment = file::parse(&text, "f", "f").unwrap();
        let rules = Rules::of(&experiment, &Overrides::default(), false, &NoLines).unwrap();
        let mut hosts = MadeUp {
            stop: Stop::new().unwrap(),
            restore_failures: Vec::new(),
        };
        Comparing {
            experiment: &experiment,
            rules: &rules,
            syntax: &NoLines,
            hosts: &mut hosts,
        }
        .run(|_| {})
        .unwrap()
    }

    #[test]
    fn a_ladder_goes_on_without_a_step_that_cannot_run() {
        let compared = compare(
            "ladder = true\noptional = true",
            &["", "settings.gro = 'off'", "command = '5'"],
        );
        assert_eq!(
            (&*compared.skipped[0].name, &*compared.skipped[0].reason),
            ("v1", "the driver doesn't have it.")
        );
        assert!(compared.variants[1].recipe.settings.is_empty());
        assert_eq!(
            (compared.rounds, compared.variants[1].contrast.verdict),
            (10, Some(Verdict::Better))
        );
    }

    #[test]
    fn a_failure_that_stops_everything_is_no_ctrl_c() {
        for top in ["", "optional = true"] {
            let compared = compare(top, &["", "command = 'lost'"]);
            assert_eq!(compared.ended, Ending::Failed, "{top}");
            assert!(
                compared.error.unwrap().ends_with("the connection ended.")
                    && compared.notes.is_empty(),
                "{top}"
            );
        }
    }

    #[test]
    fn ctrl_c_keeps_the_rounds_that_were_finished() {
        let compared = compare("", &["", "command = 'ctrl-c'"]);
        assert_eq!(
            (compared.ended, compared.rounds, compared.error),
            (Ending::Interrupted, 2, None)
        );
    }

    #[test]
    fn what_was_not_restored_fails_the_experiment() {
        let compared = compare("optional = true", &["", "command = 'stuck'", ""]);
        assert_eq!((compared.ended, compared.rounds), (Ending::Failed, 0));
        assert!(
            compared
                .error
                .unwrap()
                .ends_with("Not restored: gro stayed off.")
        );
    }
}
