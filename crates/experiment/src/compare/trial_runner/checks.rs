//! What is checked on the hosts before a variant's first trial.

use std::net::UdpSocket;

use shortwire_base::parameter::{
    CLIENT_INTERFACE, INTERFACE, LAB, LAB_NAPI, LAB_RATE, SSH, TARGET,
};
use shortwire_base::{Error, Result};
use shortwire_model::names::{Knob, Napi};
use shortwire_model::tune::{Change, Plan};
use shortwire_remote::Host;
use shortwire_remote::claims::Claim;
use shortwire_remote::jobs::TuneAction;

use super::{HostSide, TrialOptions, TrialRunner};
use crate::compare::experiment::{Text, Written};
use crate::compare::variant::{VariantSpec, blaming};
use crate::compare::{Testbench, label};
use crate::topology::{Far, RunSpec};

impl TrialRunner {
    pub(super) fn interface(&mut self, side: HostSide, spec: &VariantSpec) -> Result<String> {
        if let Some(name) = &self.state_of(side).interface {
            return Ok(name.clone());
        }
        let Some(ip) = self.target_ip(spec)? else {
            let parameter = if side == HostSide::Server {
                INTERFACE
            } else {
                CLIENT_INTERFACE
            };
            return Err(Error::invalid(format!(
                "name the interface that the settings or commands are about with {parameter}."
            )));
        };
        let name = self.agent(side)?.find_interface(ip)?;
        Ok(self.state_of(side).interface.insert(name).clone())
    }

    /// Whether the server is on another host, where we have no agent.
    pub(super) fn is_out_of_reach(&self, spec: &VariantSpec) -> Result<bool> {
        let is_elsewhere = |ip| UdpSocket::bind((ip, 0)).is_err();
        Ok(!self.can_start_servers() && self.target_ip(spec)?.is_some_and(is_elsewhere))
    }

    /// Refuses a setting that would land on another host than the one that it is meant for.
    fn check_reach(
        &self,
        side: HostSide,
        spec: &VariantSpec,
        setting: &Written<Change>,
    ) -> Result<()> {
        let key = &setting.value.key;
        match &self.topology.far {
            Far::Lab(_) if !key.stays_in_namespace() => Err(setting.blame(format_args!(
                "{key} affects the whole host, which {LAB} never touches. Use {SSH}"
            ))),
            Far::Lab(lab) => lab.require_veth("a setting"),
            Far::Unmanaged if side == HostSide::Server && self.is_out_of_reach(spec)? => {
                Err(setting.blame(format_args!(
                    "the server is on another host. Reach it with {SSH}, or use `client_settings` \
                     for this one"
                )))
            }
            _ => Ok(()),
        }
    }

    /// The plan for one host, and those of its settings that would change nothing.
    pub(super) fn plan(
        &mut self,
        side: HostSide,
        spec: &VariantSpec,
    ) -> Result<(Plan, Vec<String>)> {
        let settings = side.settings(spec);
        if settings.is_empty() {
            return Ok((Plan::default(), Vec::new()));
        }
        for setting in settings {
            self.check_reach(side, spec, setting)?;
        }
        let needs_interface = settings
            .iter()
            .any(|setting| setting.value.key.knob.needs_interface());
        let interface = if needs_interface {
            Some(self.interface(side, spec)?)
        } else {
            None
        };
        let TrialOptions {
            allow, state_dir, ..
        } = self.options.clone();
        let plan_of = |settings: &[Written<Change>]| Plan {
            interface: interface.clone(),
            allow: allow.clone(),
            changes: settings
                .iter()
                .map(|setting| setting.value.clone())
                .collect(),
            ..Plan::default()
        };

        let agent = self.agent(side)?;
        let try_plan = |settings: &[Written<Change>]| {
            agent.tune(&state_dir, TuneAction::Preview(plan_of(settings)))
        };
        let preview = blaming(settings, try_plan)?.preview;
        let plan = plan_of(settings);
        // The preview has only the changes that would have an effect.
        let is_in_force =
            |change: &&Change| preview.changes.iter().all(|other| other.key != change.key);
        let in_force = plan.changes.iter().filter(is_in_force).map(label).collect();
        Ok((plan, in_force))
    }

    pub(super) fn check_traffic_place(
        &self,
        spec: &VariantSpec,
        run: &RunSpec,
        line: &Text,
    ) -> Result<()> {
        let is_lab = self.topology.is_lab();
        if is_lab && !run.target.host.is_empty() {
            return Err(line.blame(format_args!(
                "with {LAB} it takes no TARGET, except for a port, as in :5353"
            )));
        }
        if !is_lab && (run.lab_rate.is_some() || run.lab_napi.is_some()) {
            return Err(line.blame(format_args!("{LAB_RATE} and {LAB_NAPI} need {LAB}")));
        }
        let sets_gro = spec
            .recipe
            .settings
            .iter()
            .any(|setting| setting.value.key.knob == Knob::Gro);
        if sets_gro && run.lab_napi == Some(Napi::Threaded) {
            return Err(line.blame(format_args!(
                "{LAB_NAPI} threaded turns GRO on, so the setting `gro` would do nothing"
            )));
        }
        if self.target_ip(spec)?.is_none() {
            return Err(Error::invalid(format!(
                "say where the server is, with {LAB}, {SSH} DEST or {TARGET} TARGET."
            )));
        }
        Ok(())
    }

    /// The interfaces that a variant's settings or traffic are on. What can't be found out is left
    /// for `admit` to say.
    pub(super) fn claims(&mut self, side: HostSide, spec: &VariantSpec) -> Vec<Claim> {
        let experiment = self.id;
        let claim = |interface, changes_settings| Claim {
            experiment,
            interface,
            changes_settings,
        };
        let mut claims = Vec::new();
        for setting in side.settings(spec) {
            if !setting.value.key.knob.needs_interface() {
                claims.push(claim(None, true));
            } else if let Ok(interface) = self.interface(side, spec) {
                claims.push(claim(Some(interface), true));
            }
        }
        let has_own_host = side == HostSide::Client || matches!(self.topology.far, Far::Host(_));
        let mut on_the_way = None;
        if let Ok(Some(target)) = self.target_ip(spec)
            && has_own_host
            && let Ok(agent) = self.agent(side)
        {
            on_the_way = agent.find_interface(target).ok();
        }
        let named = self.state_of(side).interface.clone();
        for interface in [named, on_the_way].into_iter().flatten() {
            claims.push(claim(Some(interface), false));
        }
        claims
    }
}
