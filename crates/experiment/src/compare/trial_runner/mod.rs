//! Runs trials on real hosts, for `compare`, `tune prove` and `demo`.
//!
//! An agent makes each host's settings and runs the user's commands, even on this host, so that
//! they are undone if this process is killed. The measuring client runs in this process.

mod checks;

use std::net::IpAddr;
use std::path::PathBuf;

use shortwire_base::parameter::{LAB, PORT, SSH, TARGET};
use shortwire_base::{Error, ErrorKind, Result};
use shortwire_model::condition::{Metric, Reading};
use shortwire_model::names::Weakening;
use shortwire_model::run::Ending;
use shortwire_model::tune::{Change, Plan};
use shortwire_remote::lab::Lab;
use shortwire_remote::server as far_server;
use shortwire_remote::shell::Script;
use shortwire_remote::trial_setup::{Left, TrialSetup};
use shortwire_remote::{Agent, Host};
use shortwire_sys::stop::Stop;

use super::experiment::{Text, Written};
use super::variant::{Measurement, Method, VariantSpec};
use super::{Admitted, Sample, Testbench};
use crate::topology::{Far, RunSpec, Topology};

/// Which of a trial's two hosts. Both may be this one.
#[derive(Clone, Copy, PartialEq)]
enum HostSide {
    Server,
    Client,
}

impl HostSide {
    fn settings(self, spec: &VariantSpec) -> &[Written<Change>] {
        match self {
            Self::Server => &spec.recipe.settings,
            Self::Client => &spec.recipe.client_settings,
        }
    }
}

#[derive(Default)]
struct HostState {
    /// If it is not given, it is looked up when a setting needs it.
    interface: Option<String>,
    /// Started on first use, unless the topology has an agent on that host.
    local_agent: Option<Agent>,
}

#[derive(Clone, Debug, Default)]
pub struct TrialOptions {
    /// The folder of the journal, on each host.
    pub state_dir: PathBuf,
    pub server_interface: Option<String>,
    pub client_interface: Option<String>,
    pub allow: Vec<Weakening>,
    pub wants_stages: bool,
}

pub struct TrialRunner {
    pub topology: Topology,
    pub stop: Stop,
    options: TrialOptions,
    server: HostState,
    client: HostState,
    restore_failures: Vec<String>,
    /// Tells our claims from those of other experiments.
    id: u32,
    /// What followed the number that a command first printed.
    unit: Option<String>,
}

const INTERFACE_VARIABLE: &str = "SHORTWIRE_INTERFACE";

/// The variables that a trial's commands get.
struct Environment(Vec<(String, String)>);

impl Environment {
    fn new(variant: &str, round: usize, target: Option<IpAddr>) -> Self {
        let target = target.map(|ip| ip.to_string()).unwrap_or_default();
        Self(vec![
            ("SHORTWIRE_VARIANT".into(), variant.into()),
            ("SHORTWIRE_ROUND".into(), round.to_string()),
            ("SHORTWIRE_TARGET".into(), target),
        ])
    }

    fn script(&self, role: &str, text: &str) -> Script {
        Script {
            role: role.into(),
            text: text.into(),
            environment: self.0.clone(),
        }
    }

    fn scripts(&self, role: &str, texts: &[Text]) -> Vec<Script> {
        texts
            .iter()
            .map(|text| self.script(role, &text.value))
            .collect()
    }
}

impl TrialRunner {
    pub fn new(topology: Topology, options: TrialOptions, stop: Stop) -> Self {
        let interfaces = if topology.is_lab() {
            Lab::interfaces().map(|name| Some(name.into()))
        } else {
            [
                options.server_interface.clone(),
                options.client_interface.clone(),
            ]
        };
        let [server, client] = interfaces.map(|interface| HostState {
            interface,
            local_agent: None,
        });
        let id = fastrand::u32(..);
        Self {
            topology,
            stop,
            options,
            server,
            client,
            restore_failures: Vec::new(),
            id,
            unit: None,
        }
    }

    fn state_of(&mut self, side: HostSide) -> &mut HostState {
        match side {
            HostSide::Server => &mut self.server,
            HostSide::Client => &mut self.client,
        }
    }

    fn agent(&mut self, side: HostSide) -> Result<&mut Agent> {
        let local = match (side, &mut self.topology.far) {
            (HostSide::Server, Far::Lab(lab)) => return Ok(lab.agent()),
            (HostSide::Server, Far::Host(agent)) => return Ok(agent),
            (HostSide::Server, Far::Unmanaged) => &mut self.server.local_agent,
            (HostSide::Client, _) => &mut self.client.local_agent,
        };
        match local {
            Some(agent) => Ok(agent),
            None => Ok(local.insert(Agent::here()?)),
        }
    }

    fn target_ip(&self, spec: &VariantSpec) -> Result<Option<IpAddr>> {
        self.topology.target_ip(spec.traffic())
    }

    fn send_traffic(&mut self, spec: &RunSpec, method: &Method, metric: &Metric) -> Result<Sample> {
        let (topology, stop) = (&mut self.topology, &self.stop);
        let (outcome, mut explained) = match method {
            Method::Plain => (topology.run(spec, stop)?, None),
            Method::Search(search) => (topology.search(spec, search, stop, |_, _| {})?, None),
            Method::Explain { is_detailed } => {
                let (outcome, explained) = topology.explain(spec, *is_detailed, stop)?;
                (outcome, Some(explained))
            }
        };
        let run = &outcome.run;
        match &run.error {
            Some(error) if stop.is_raised() || run.ended == Ending::Disconnected => {
                return Err(Error::failed(error));
            }
            None if run.figures.counts.received > 0
                && outcome.reading(metric) == Reading::Missing =>
            {
                let name = metric.name();
                return Err(Error::failed(format!(
                    "this client doesn't measure {name}. Choose another metric."
                )));
            }
            _ => {}
        }
        // The stages come from a second run, so that the probes don't slow the one that is judged.
        if self.options.wants_stages
            && explained.is_none()
            && shortwire_trace::trips::check(&spec.client).is_ok()
        {
            explained = Some(topology.explain(spec, false, stop)?.1);
        }
        let stages = explained
            .map(|explained| explained.stages)
            .unwrap_or_default();
        Ok(Sample::of_outcome(&outcome, metric).with_stages(&stages))
    }

    fn run_command(&mut self, script: Script) -> Result<Sample> {
        let stop = self.stop.clone();
        let output = self
            .agent(HostSide::Client)?
            .run_script(script.clone(), &stop)?;
        let (value, unit) = script.score(&output)?;
        let first = self.unit.get_or_insert(unit.clone());
        if *first != unit {
            return Err(Error::failed(format!(
                "the command printed a number of {first:?} and then one of {unit:?}. Have it keep \
                 to one unit."
            )));
        }
        Ok(Sample {
            value: Some(value),
            ..Sample::default()
        })
    }

    /// Starts the server of a `command` or of `explain --port`, if the variant has one. That of a
    /// ping or a load is started by [`Topology::prepare`].
    fn start_standalone_server(&mut self, spec: &VariantSpec) -> Result<()> {
        let Some(mut server) = spec.server.clone() else {
            return Ok(());
        };
        match (self.target_ip(spec)?, &mut self.topology.far) {
            (_, Far::Lab(lab)) => lab.confine(&mut server),
            (Some(target), Far::Host(agent)) => far_server::confine(agent, &mut server, target)?,
            (None, Far::Host(_)) if server.listen.host.is_empty() => {
                return Err(Error::invalid(format!(
                    "say which address the server is to listen on, with {TARGET} TARGET."
                )));
            }
            _ => {}
        }
        far_server::serve(self.agent(HostSide::Server)?, server).map(drop)
    }

    fn measure(
        &mut self,
        spec: &VariantSpec,
        metric: &Metric,
        environment: &Environment,
    ) -> Result<Sample> {
        if let Far::Lab(lab) = &mut self.topology.far {
            lab.shape(self.topology.lab_rate)?;
        }
        self.start_standalone_server(spec)?;
        match &spec.measurement {
            Measurement::Traffic(run, method) => self.send_traffic(run, method, metric),
            Measurement::Command(text) => self.run_command(environment.script("command", text)),
            Measurement::Watch(watching) => {
                let stop = self.stop.clone();
                let explained =
                    self.agent(HostSide::Server)?
                        .watch(watching.clone(), &stop, &|| {})?;
                let stages = if self.options.wants_stages {
                    &explained.stages[..]
                } else {
                    &[]
                };
                Ok(Sample::of_watch(&explained, metric).with_stages(stages))
            }
        }
    }

    fn setup_for(&self, plan: &Plan) -> TrialSetup {
        let state_dir = (!self.topology.is_lab()).then(|| self.options.state_dir.clone());
        TrialSetup {
            plan: plan.clone(),
            state_dir,
            ..TrialSetup::default()
        }
    }

    fn enter(&mut self, side: HostSide, setup: TrialSetup) -> Result<()> {
        let stop = self.stop.clone();
        self.agent(side)?.enter(setup, &stop)
    }

    /// Returns what the user should know of the settings.
    fn leave(&mut self, side: HostSide) -> Vec<String> {
        let left = self
            .agent(side)
            .and_then(Agent::leave)
            .unwrap_or_else(|error| Left {
                failures: vec![format!(
                    "there is no word that the host was restored: {error}"
                )],
                ..Left::default()
            });
        self.restore_failures.extend(left.failures);
        left.notes
    }

    fn check_restored(&self) -> Result<()> {
        if self.restore_failures.is_empty() {
            Ok(())
        } else {
            Err(Error::failed("not everything could be restored."))
        }
    }

    /// Makes a variant's settings and undoes them, since a driver may refuse what looked fine.
    pub fn rehearse_settings(&mut self, variant: &Admitted) -> Result<()> {
        for (side, plan) in [
            (HostSide::Server, &variant.server_plan),
            (HostSide::Client, &variant.client_plan),
        ] {
            if !plan.changes.is_empty() {
                let entered = self.enter(side, self.setup_for(plan));
                self.leave(side);
                entered.and(self.check_restored())?;
            }
        }
        Ok(())
    }
}

impl Testbench for TrialRunner {
    fn stop(&self) -> &Stop {
        &self.stop
    }

    fn place(&self) -> Option<String> {
        self.topology.place()
    }

    fn can_start_servers(&self) -> bool {
        !matches!(self.topology.far, Far::Unmanaged)
    }

    fn reserve(&mut self, spec: &VariantSpec) -> Result<()> {
        if let Some(run) = spec.traffic()
            && let Some(line) = spec.recipe.client.last()
        {
            self.check_traffic_place(spec, run, line)?;
        }
        if matches!(spec.measurement, Measurement::Watch(_)) && self.is_out_of_reach(spec)? {
            return Err(Error::invalid(format!(
                "explain {PORT} must run on the server's host. Use {SSH} instead of {TARGET}."
            )));
        }
        // Each lab has its own interfaces.
        if self.topology.is_lab() {
            return Ok(());
        }
        for side in [HostSide::Server, HostSide::Client] {
            for claim in self.claims(side, spec) {
                self.agent(side)?.claim(claim)?;
            }
        }
        Ok(())
    }

    fn admit(&mut self, mut spec: VariantSpec) -> Result<Admitted> {
        if !self.can_start_servers() {
            let server_line = spec.reported.server.take();
            let has_arguments = server_line.is_some_and(|line| line != "serve");
            if has_arguments && let Some(line) = spec.recipe.server.last() {
                return Err(line.blame(format_args!(
                    "only {LAB} and {SSH} start a server, so its arguments would do nothing"
                )));
            }
            spec.server = None;
        }
        let (server_plan, on_server) = self.plan(HostSide::Server, &spec)?;
        let (client_plan, on_client) = self.plan(HostSide::Client, &spec)?;
        Ok(Admitted {
            spec,
            server_plan,
            client_plan,
            in_force: [on_server, on_client].concat(),
        })
    }

    fn trial(
        &mut self,
        variant: &Admitted,
        name: &str,
        round: usize,
        metric: &Metric,
    ) -> Result<Sample> {
        let spec = &variant.spec;
        let mut environment = Environment::new(name, round, self.target_ip(spec)?);
        // It may not be known, which matters only to a command that asks for it.
        if spec
            .recipe
            .shell_commands()
            .any(|command| command.value.contains(INTERFACE_VARIABLE))
        {
            let interface = self.interface(HostSide::Server, spec)?;
            environment.0.push((INTERFACE_VARIABLE.into(), interface));
        }
        let on_server = TrialSetup {
            setup: environment.scripts("setup", &spec.recipe.setup),
            ready: environment.scripts("ready command", &spec.recipe.ready),
            teardown: environment.scripts("teardown", &spec.recipe.teardown),
            ..self.setup_for(&variant.server_plan)
        };
        let on_client = self.setup_for(&variant.client_plan);

        let mut entered = Vec::new();
        let enter_and_measure = || {
            for (side, setup) in [(HostSide::Server, on_server), (HostSide::Client, on_client)] {
                // Leaving also stops the server.
                if !setup.is_empty() || (side == HostSide::Server && spec.server.is_some()) {
                    entered.push(side);
                    self.enter(side, setup)?;
                }
            }
            self.measure(spec, metric, &environment)
        };
        let sample = enter_and_measure();
        if sample.is_err()
            && let Far::Lab(lab) = &mut self.topology.far
            && let Err(error) = lab.abandon()
        {
            self.restore_failures.push(error.to_string());
        }
        let mut notes = Vec::new();
        for side in entered.into_iter().rev() {
            notes.extend(self.leave(side));
        }
        let mut sample = match sample {
            // Whatever the user's interruption made fail is no fault of the variant.
            Err(error) if self.stop.is_interrupted() => {
                return Err(error.with_kind(ErrorKind::Interrupted));
            }
            other => other?,
        };
        self.check_restored()?;
        notes.append(&mut sample.notes);
        Ok(Sample { notes, ..sample })
    }

    fn restore_failures(&self) -> &[String] {
        &self.restore_failures
    }
}
