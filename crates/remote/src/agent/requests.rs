//! What an experiment asks of an agent.

use shortwire_base::Result;
use shortwire_sys::stop::Stop;

use super::{Agent, Request};
use crate::claims::Claim;
use crate::shell::Script;
use crate::trial_setup::{Left, TrialSetup};

impl Agent {
    pub fn claim(&mut self, claim: Claim) -> Result<()> {
        self.ask(&Request::Claim(claim))
    }

    /// Follow it with [`Self::leave`], even if it fails.
    pub fn enter(&mut self, setup: TrialSetup, stop: &Stop) -> Result<()> {
        self.send(&Request::Enter(Box::new(setup)));
        self.receive(Some(stop))
    }

    pub fn leave(&mut self) -> Result<Left> {
        self.ask(&Request::Leave)
    }

    /// Returns the end of what the script printed. The agent ends the script however we end.
    pub fn run_script(&mut self, script: Script, stop: &Stop) -> Result<String> {
        self.send(&Request::Shell(script));
        self.receive(Some(stop))
    }
}
