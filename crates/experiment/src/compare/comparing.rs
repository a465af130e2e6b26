//! One experiment, from its variants to its document. It touches no host itself.

use std::time::SystemTime;

use shortwire_base::{Error, Result};
use shortwire_model::compare::{Comparison, Skipped};
use shortwire_model::run::Ending;
use shortwire_model::tune::Change;

use super::experiment::{Experiment, Recipe, Variant};
use super::testbench::{REHEARSAL, label};
use super::variant::{Syntax, VariantSpec};
use super::{Admitted, Column, Criteria, Testbench, document, rounds};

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

/// Whether a step of a ladder changes nothing: it has only settings that the hosts had anyway, and
/// that no step below it has changed.
fn is_idle(step: &Recipe, below: &Recipe, admitted: &Admitted) -> bool {
    let changes_nothing = |change: &Change| {
        let is_set_below = below.changes().any(|earlier| earlier.key == change.key);
        admitted.in_force.contains(&label(change)) && !is_set_below
    };
    step.is_only_settings() && step.changes().all(changes_nothing)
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
            None if below.is_some() => self.columns.len().checked_sub(1),
            None => None,
        };
        let recipe = admitted.spec.reported.clone();
        self.columns.push(Column {
            name: name.clone(),
            recipe,
            versus,
            samples: Vec::new(),
        });
        self.variants.push(admitted);
    }
}

/// An experiment with all that it needs to run.
pub struct Comparing<'a, H> {
    pub experiment: &'a Experiment,
    pub criteria: &'a Criteria,
    pub syntax: &'a dyn Syntax,
    pub testbench: &'a mut H,
}

impl<H: Testbench> Comparing<'_, H> {
    /// Whether no further trial can run.
    fn is_over(&self) -> bool {
        self.testbench.stop().is_raised() || !self.testbench.restore_failures().is_empty()
    }

    /// Where variants are optional, only running one shows that the hosts can do it.
    fn try_out(&mut self, spec: VariantSpec, name: &str) -> Result<Admitted> {
        let admitted = self.testbench.admit(spec)?;
        if self.experiment.is_optional {
            let metric = &self.criteria.metric;
            let sample = self.testbench.trial(&admitted, name, REHEARSAL, metric)?;
            if let Some(error) = sample.error {
                return Err(Error::failed(error));
            }
        }
        Ok(admitted)
    }

    /// Parses each variant, and checks it against the hosts.
    fn line_up(&mut self) -> Result<Lineup> {
        let experiment = self.experiment;
        let mut lineup = Lineup::default();
        // What the next variant adds to: the top of the file, and in a ladder the steps so far.
        let mut below = experiment.base.clone();
        if experiment.is_optional && !self.testbench.can_start_servers() && !below.server.is_empty()
        {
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
            self.testbench.reserve(&spec)?;
            if let Some(versus) = &variant.versus
                && lineup.position(&versus.value).is_none()
            {
                let reason = format!("it is judged against {:?}, which can't run.", versus.value);
                lineup.skip(variant, reason);
                continue;
            }
            let tried = self.try_out(spec, &variant.name.value);
            if self.is_over() {
                let is_users_wish = self.testbench.stop().is_interrupted()
                    && self.testbench.restore_failures().is_empty();
                if !is_users_wish {
                    lineup.failure = tried.err();
                }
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
            return match lineup.failure.take() {
                Some(error) => Err(error),
                None => Ok(()),
            };
        }
        if lineup.columns.len() < 2 {
            return Err(Error::failed(
                "fewer than two variants can run here, so there is nothing to compare.",
            ));
        }
        let stop = self.testbench.stop().clone();
        let names: Vec<String> = lineup
            .columns
            .iter()
            .map(|column| column.name.clone())
            .collect();
        let trial = |at: usize, round| {
            self.testbench.trial(
                &lineup.variants[at],
                &names[at],
                round,
                &self.criteria.metric,
            )
        };
        rounds::play(
            &mut lineup.columns,
            self.criteria.rounds,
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

        let name = &self.experiment.name;
        let mut document = document::build(name, &lineup.columns, self.criteria, started);
        // More rounds can't settle a step that changes nothing, so none are suggested.
        for at in lineup.idle {
            if let Some(step) = &mut document.variants[at].step {
                step.contrast.more_rounds = None;
            }
        }
        let was_interrupted = self.testbench.stop().is_interrupted();
        if was_interrupted && played.is_ok() && document.rounds < self.criteria.rounds {
            document.ended = Ending::Interrupted;
            lineup.notes.push(format!(
                "It was interrupted, and keeps the {} of {} rounds that were finished.",
                document.rounds, self.criteria.rounds
            ));
        }
        document.error = match self.testbench.with_restore_failures(played) {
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
            place: self.testbench.place(),
            skipped: lineup.skipped,
            restore_failures: self.testbench.restore_failures().into(),
            ..document
        })
    }
}

#[cfg(test)]
mod tests {
    use shortwire_measure::serve;
    use shortwire_model::condition::Metric;
    use shortwire_model::names::Verdict;
    use shortwire_model::tune::Plan;
    use shortwire_sys::stop::Stop;

    use super::super::variant::Measurement;
    use super::super::{Overrides, Sample, file};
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
            match variant.spec.reported.command.as_deref().unwrap() {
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
                .reported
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
        let criteria =
            Criteria::for_experiment(&experiment, &Overrides::default(), false, &NoLines).unwrap();
        let mut testbench = MadeUp {
            stop: Stop::new().unwrap(),
            restore_failures: Vec::new(),
        };
        Comparing {
            experiment: &experiment,
            criteria: &criteria,
            syntax: &NoLines,
            testbench: &mut testbench,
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
