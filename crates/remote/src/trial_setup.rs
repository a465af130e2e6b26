//! What a variant changes on one host for the length of a trial: settings, and the user's own
//! commands.

use std::io::Write;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use shortwire_base::{Context, Error, Result};
use shortwire_host::tune::{self, Journal, Prepared};
use shortwire_model::text::printable;
use shortwire_model::tune::Plan;
use shortwire_sys::netlink::Netlink;
use shortwire_sys::stop::Stop;
use tempfile::TempDir;

use crate::shell::{Ended, Script};

const COMMAND_LIMIT: Duration = Duration::from_secs(300);
const READY_LIMIT: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TrialSetup {
    pub plan: Plan,
    /// `None` in the lab, whose devices end with it.
    pub state_dir: Option<PathBuf>,
    pub setup: Vec<Script>,
    pub ready: Vec<Script>,
    pub teardown: Vec<Script>,
}

/// A [`TrialSetup`] that is in force, until this is left or dropped.
#[derive(Default)]
pub(crate) struct Entered {
    /// The journal's folder, and the id of our transaction in it.
    transaction: Option<(PathBuf, u64)>,
    /// Holds the journal in the lab.
    scratch: Option<TempDir>,
    /// The setup commands. Dropping them ends what they left running.
    started: Vec<Ended>,
    teardown: Vec<Script>,
    /// The interface, if the settings reset its link.
    reset: Option<String>,
    notes: Vec<String>,
}

fn await_link(name: &str) {
    let began = Instant::now();
    let is_down = || {
        Netlink::open()
            .and_then(|netlink| netlink.link_named(name))
            .is_ok_and(|link| !link.is_running)
    };
    // A link that stays down shows in the trial.
    while is_down() && began.elapsed() < READY_LIMIT / 4 {
        sleep(PAUSE);
    }
}

fn await_ready(script: &Script, stop: &Stop) -> Result<()> {
    let began = Instant::now();
    loop {
        let ended = script.run(READY_LIMIT, Some(stop))?;
        if ended.succeeded {
            return Ok(());
        }
        if stop.is_raised() {
            return Err(Error::interrupted(format!(
                "`{}` was interrupted.",
                script.text
            )));
        }
        if began.elapsed() > READY_LIMIT {
            return Err(Error::failed(format!(
                "`{}` did not say ready within {} s. {}",
                script.text,
                began.elapsed().as_secs(),
                ended.describe_output()
            )));
        }
        sleep(PAUSE);
    }
}

impl TrialSetup {
    pub fn is_empty(&self) -> bool {
        self.plan.changes.is_empty()
            && self.setup.is_empty()
            && self.ready.is_empty()
            && self.teardown.is_empty()
    }

    /// Records each step in `entered`, so that it can be undone even if a later one fails.
    pub(crate) fn enter(self, entered: &mut Entered, stop: &Stop) -> Result<()> {
        if !self.plan.changes.is_empty() {
            entered.apply(self.plan, self.state_dir)?;
        }
        // The teardown is due from here on, since a setup that fails may have done half of its
        // work.
        entered.teardown = self.teardown;
        for script in &self.setup {
            let ended = script.run_checked(COMMAND_LIMIT, Some(stop))?;
            entered.started.push(ended);
        }
        for script in &self.ready {
            let Err(error) = await_ready(script, stop) else {
                continue;
            };
            let Some(setup) = entered.started.last() else {
                return Err(error);
            };
            let output = setup.describe_output();
            return Err(Error::failed(format!(
                "{error} The setup had succeeded. {output}"
            )));
        }
        Ok(())
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Left {
    /// What the user should know of the settings.
    pub notes: Vec<String>,
    /// Each teardown that failed, and what could not be reverted.
    pub failures: Vec<String>,
}

impl Entered {
    fn apply(&mut self, plan: Plan, state_dir: Option<PathBuf>) -> Result<()> {
        let folder = match state_dir {
            Some(folder) => folder,
            None => {
                let scratch = tempfile::tempdir().doing("make a folder for the journal")?;
                self.scratch.insert(scratch).path().into()
            }
        };
        let mut journal = Journal::lock_when_settled(&folder)?;
        let prepared = Prepared::new(&plan)?;
        let changes = &prepared.preview.changes;
        if changes.iter().any(|change| change.resets_link) {
            self.reset = plan.interface;
        }
        let earlier = journal.transactions.len();
        let applied = prepared.apply(&mut journal, None, |_| Ok(()));
        // An apply that failed is still in the journal if undoing it failed too.
        if let Some(ours) = journal.transactions.get(earlier) {
            self.transaction = Some((folder, ours.id));
        }
        self.notes = applied?.notes;
        if let Some(interface) = &self.reset {
            await_link(interface);
        }
        Ok(())
    }

    /// Every step is tried, whatever fails.
    pub fn leave(&mut self) -> Left {
        let mut left = Left {
            notes: std::mem::take(&mut self.notes),
            failures: Vec::new(),
        };
        for script in self.teardown.drain(..).rev() {
            match script.run_checked(COMMAND_LIMIT, None) {
                // A teardown may start the usual server again, which must stay.
                Ok(ended) => ended.release(),
                Err(error) => left.failures.push(error.to_string()),
            }
        }
        self.started.clear();
        if let Some((folder, id)) = self.transaction.take() {
            match tune::revert_one(&folder, id) {
                Ok(undone) => left.notes.extend(undone.notes),
                Err(error) => left.failures.push(error.to_string()),
            }
        }
        if let Some(interface) = self.reset.take() {
            await_link(&interface);
        }
        left
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // Our client has gone, so there is nobody else to tell.
        for failure in self.leave().failures {
            let _ = writeln!(std::io::stderr(), "error: {}", printable(&failure));
        }
    }
}
