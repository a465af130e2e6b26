//! Keeps two experiments off one interface, where either of them changes settings.

use std::collections::HashMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shortwire_base::{Context, Error, Result};
use shortwire_sys::claim::{self, Name};

const PREFIX: &str = "shortwire/claim/";
/// Held while the others' claims are read, so that of two that start together one goes on.
const TURN: &str = "shortwire/turn";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    /// The same in all the claims of one experiment.
    pub experiment: u32,
    /// `None` stands for the whole host.
    pub interface: Option<String>,
    /// Otherwise it only sends or receives there.
    pub changes_settings: bool,
}

impl Claim {
    fn name(&self) -> String {
        let interface = self.interface.as_deref().unwrap_or_default();
        format!(
            "{}/{}/{}/{interface}",
            std::process::id(),
            self.experiment,
            self.changes_settings
        )
    }

    /// The process that holds it, and the claim.
    fn parse(name: &str) -> Option<(u32, Self)> {
        let [pid, experiment, changes_settings, interface] =
            name.split('/').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let claim = Self {
            experiment: experiment.parse().ok()?,
            interface: (!interface.is_empty()).then(|| interface.into()),
            changes_settings: changes_settings.parse().ok()?,
        };
        Some((pid.parse().ok()?, claim))
    }

    fn clashes_with(&self, other: &Self) -> bool {
        let overlaps = match (&self.interface, &other.interface) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => true,
        };
        self.experiment != other.experiment
            && overlaps
            && (self.changes_settings || other.changes_settings)
    }
}

fn await_turn() -> Option<Name> {
    // A process that holds it for a whole second must be suspended, so we go on without it.
    for _ in 0..200 {
        if let Ok(turn) = Name::take(TURN) {
            return Some(turn);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    None
}

/// Those that an agent holds.
#[derive(Default)]
pub(crate) struct Claims(HashMap<String, Name>);

impl Claims {
    pub fn take(&mut self, claim: &Claim) -> Result<()> {
        let name = claim.name();
        if self.0.contains_key(&name) {
            return Ok(());
        }
        let _turn = await_turn();
        let held = claim::held(PREFIX).doing("look for other experiments")?;
        let mut others = held.iter().filter_map(|name| Claim::parse(name));
        if let Some((pid, other)) = others.find(|(_, other)| claim.clashes_with(other)) {
            let place = other.interface.as_deref().unwrap_or("this host");
            return Err(Error::failed(format!(
                "another experiment is running on {place} (process {pid}), and the settings of \
                 one would spoil the results of the other. Wait for it to end."
            )));
        }
        let held = Name::take(&format!("{PREFIX}{name}")).doing("claim the interface")?;
        self.0.insert(name, held);
        Ok(())
    }
}
