//! Runs trials on real hosts, for `compare`, `tune prove` and `demo`.

use std::net::{IpAddr, UdpSocket};
use std::path::PathBuf;

use shortwire_base::parameter::{CLIENT_INTERFACE, INTERFACE};
use shortwire_base::parameter::{LAB, LAB_NAPI, LAB_RATE, PORT, SSH, TARGET};
use shortwire_base::{Error, ErrorKind, Result};
use shortwire_model::condition::{Metric, Reading};
use shortwire_model::names::{Knob, Napi, Weakening};
use shortwire_model::run::Ending;
use shortwire_model::tune::{Change, Plan};
use shortwire_remote::claims::Claim;
use shortwire_remote::conditions::{Conditions, Left};
use shortwire_remote::jobs::TuneAction;
use shortwire_remote::lab::Lab;
use shortwire_remote::server as far_server;
use shortwire_remote::shell::Script;
use shortwire_remote::{Agent, Host};
use shortwire_sys::stop::Stop;

use super::Sample;
use super::experiment::Text;
use super::experiment::Written;
use super::run::{Admitted, Testbench};
use super::variant::{Measurement, Method, VariantSpec, blaming};
use crate::topology::{Far, RunSpec, Topology};

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Server,
    Client,
}

impl Side {
    fn settings(self, spec: &VariantSpec) -> &[Written<Change>] {
        match self {
            Self::Server => &spec.recipe.settings,
            Self::Client => &spec.recipe.client_settings,
        }
    }
}

#[derive(Default)]
struct End {
    /// If it is not given, it is looked up when a setting needs it.
    interface: Option<String>,
    /// Where this end is on this host: an agent that restores things even if we are killed.
    local_agent: Option<Agent>,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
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
    options: Options,
    server: End,
    client: End,
    restore_failures: Vec<String>,
    /// Tells our claims from those of other experiments.
    id: u32,
    /// What followed the number that a command first printed.
    unit: Option<String>,
}

/// The variables that a trial's commands get.
struct Environment(Vec<(String, String)>);

impl Environment {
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
    pub fn new(topology: Topology, options: Options, stop: Stop) -> Self {
        let interfaces = match topology.is_lab() {
            true => Lab::interfaces().map(|name| Some(name.into())),
            false => [
                options.server_interface.clone(),
                options.client_interface.clone(),
            ],
        };
        let [server, client] = interfaces.map(|interface| End {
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

    fn end(&mut self, side: Side) -> &mut End {
        match side {
            Side::Server => &mut self.server,
            Side::Client => &mut self.client,
        }
    }

    fn agent(&mut self, side: Side) -> Result<&mut Agent> {
        let local = match (side, &mut self.topology.far) {
            (Side::Server, Far::Lab(lab)) => return Ok(lab.agent()),
            (Side::Server, Far::Host(agent)) => return Ok(agent),
            (Side::Server, Far::Nothing) => &mut self.server.local_agent,
            (Side::Client, _) => &mut self.client.local_agent,
        };
        match local {
            Some(agent) => Ok(agent),
            None => Ok(local.insert(Agent::here()?)),
        }
    }

    fn target_ip(&self, spec: &VariantSpec) -> Result<Option<IpAddr>> {
        self.topology.target_ip(spec.traffic())
    }

    fn interface(&mut self, side: Side, spec: &VariantSpec) -> Result<String> {
        if let Some(name) = &self.end(side).interface {
            return Ok(name.clone());
        }
        let Some(ip) = self.target_ip(spec)? else {
            let parameter = if side == Side::Server {
                INTERFACE
            } else {
                CLIENT_INTERFACE
            };
            return Err(Error::invalid(format!(
                "name the interface that the settings are about with {parameter}."
            )));
        };
        let name = self.agent(side)?.find_interface(ip)?;
        Ok(self.end(side).interface.insert(name).clone())
    }

    /// Whether the server is on another host, where we have no agent.
    fn is_out_of_reach(&self, spec: &VariantSpec) -> Result<bool> {
        let is_elsewhere = |ip| UdpSocket::bind((ip, 0)).is_err();
        Ok(!self.can_start_servers() && self.target_ip(spec)?.is_some_and(is_elsewhere))
    }

    /// Refuses a setting that would land on another host than the one that it is meant for.
    fn check_reach(&self, side: Side, spec: &VariantSpec, setting: &Written<Change>) -> Result<()> {
        let key = &setting.value.key;
        match &self.topology.far {
            Far::Lab(_) if !key.stays_in_namespace() => Err(setting.blame(format_args!(
                "{key} affects the whole host, which {LAB} never touches. Use {SSH}"
            ))),
            Far::Lab(lab) => lab.require_veth("a setting"),
            Far::Nothing if side == Side::Server && self.is_out_of_reach(spec)? => Err(setting
                .blame(format!(
                    "the server is on another host. Reach it with {SSH}, or use `client_settings` \
                     for this one"
                ))),
            _ => Ok(()),
        }
    }

    /// The plan for one side, and those of its settings that would change nothing.
    fn plan(&mut self, side: Side, spec: &VariantSpec) -> Result<(Plan, Vec<String>)> {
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
        let Options {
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
        let preview = blaming(settings, |settings| {
            agent.tune(&state_dir, TuneAction::Preview(plan_of(settings)))
        })?
        .preview;
        let plan = plan_of(settings);
        let is_in_force =
            |change: &&Change| preview.changes.iter().all(|other| other.key != change.key);
        let in_force = plan
            .changes
            .iter()
            .filter(is_in_force)
            .map(|change| format!("{}={}", change.key, change.value));
        let in_force = in_force.collect();
        Ok((plan, in_force))
    }

    fn check_traffic_place(&self, spec: &VariantSpec, run: &RunSpec, line: &Text) -> Result<()> {
        let is_lab = self.topology.is_lab();
        if is_lab && !run.target.host.is_empty() {
            return Err(line.blame(format!(
                "with {LAB} it takes no TARGET, except for a port, as in :5353"
            )));
        }
        if !is_lab && (run.lab_rate.is_some() || run.lab_napi.is_some()) {
            return Err(line.blame(format!("{LAB_RATE} and {LAB_NAPI} need {LAB}")));
        }
        let sets_gro = spec
            .recipe
            .settings
            .iter()
            .any(|setting| setting.value.key.knob == Knob::Gro);
        if sets_gro && run.lab_napi == Some(Napi::Threaded) {
            return Err(line.blame(format!(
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
    fn claims(&mut self, side: Side, spec: &VariantSpec) -> Vec<Claim> {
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
        let has_own_host = side == Side::Client || matches!(self.topology.far, Far::Host(_));
        let target = self.target_ip(spec).ok().flatten().filter(|_| has_own_host);
        let on_the_way = target.and_then(|ip| self.agent(side).ok()?.find_interface(ip).ok());
        let used = [self.end(side).interface.clone(), on_the_way]
            .into_iter()
            .flatten();
        claims.extend(used.map(|interface| claim(Some(interface), false)));
        claims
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
        // A run of its own, so that the probes are not in the metric.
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
            .agent(Side::Client)?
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

    /// For a workload that doesn't start its own.
    fn start_server(&mut self, spec: &VariantSpec) -> Result<()> {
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
        far_server::serve(self.agent(Side::Server)?, server).map(drop)
    }

    fn measure(
        &mut self,
        spec: &VariantSpec,
        metric: &Metric,
        environment: &Environment,
    ) -> Result<Sample> {
        if let (rate, Far::Lab(lab)) = (self.topology.lab_rate, &mut self.topology.far) {
            lab.shape(rate)?;
        }
        self.start_server(spec)?;
        match &spec.measurement {
            Measurement::Traffic(run, method) => self.send_traffic(run, method, metric),
            Measurement::Command(text) => self.run_command(environment.script("command", text)),
            Measurement::Watch(watching) => {
                let stop = self.stop.clone();
                let explained = self
                    .agent(Side::Server)?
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

    fn conditions(&self, plan: &Plan) -> Conditions {
        let state_dir = (!self.topology.is_lab()).then(|| self.options.state_dir.clone());
        Conditions {
            plan: plan.clone(),
            state_dir,
            ..Conditions::default()
        }
    }

    fn enter(&mut self, side: Side, conditions: Conditions) -> Result<()> {
        let stop = self.stop.clone();
        self.agent(side)?.enter(conditions, &stop)
    }

    /// Returns what the user should know of the settings.
    fn leave(&mut self, side: Side) -> Vec<String> {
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
            (Side::Server, &variant.server_plan),
            (Side::Client, &variant.client_plan),
        ] {
            if !plan.changes.is_empty() {
                let entered = self.enter(side, self.conditions(plan));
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
        !matches!(self.topology.far, Far::Nothing)
    }

    fn reserve(&mut self, spec: &VariantSpec) -> Result<()> {
        if let Some((run, line)) = spec.traffic().zip(spec.recipe.client.last()) {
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
        for side in [Side::Server, Side::Client] {
            for claim in self.claims(side, spec) {
                self.agent(side)?.claim(claim)?;
            }
        }
        Ok(())
    }

    fn admit(&mut self, mut spec: VariantSpec) -> Result<Admitted> {
        if !self.can_start_servers() {
            let has_arguments = spec
                .described
                .server
                .take()
                .is_some_and(|line| line != "serve");
            if let Some(line) = spec.recipe.server.last().filter(|_| has_arguments) {
                return Err(line.blame(format!(
                    "only {LAB} and {SSH} start a server, so its arguments would do nothing"
                )));
            }
            spec.server = None;
        }
        let (server_plan, on_server) = self.plan(Side::Server, &spec)?;
        let (client_plan, on_client) = self.plan(Side::Client, &spec)?;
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
        let target = self
            .target_ip(spec)?
            .map(|ip| ip.to_string())
            .unwrap_or_default();
        let variables = [
            ("VARIANT", name.into()),
            ("ROUND", round.to_string()),
            ("TARGET", target),
        ];
        let environment = Environment(
            variables
                .map(|(name, value)| (format!("SHORTWIRE_{name}"), value))
                .into(),
        );
        let on_server = Conditions {
            setup: environment.scripts("setup", &spec.recipe.setup),
            ready: environment.scripts("ready command", &spec.recipe.ready),
            teardown: environment.scripts("teardown", &spec.recipe.teardown),
            ..self.conditions(&variant.server_plan)
        };
        let on_client = self.conditions(&variant.client_plan);

        let mut entered = Vec::new();
        let enter_and_measure = || {
            for (side, conditions) in [(Side::Server, on_server), (Side::Client, on_client)] {
                // Leaving also stops the server.
                if !conditions.is_empty() || (side == Side::Server && spec.server.is_some()) {
                    entered.push(side);
                    self.enter(side, conditions)?;
                }
            }
            self.measure(spec, metric, &environment)
        };
        let sample = enter_and_measure();
        if let (Err(_), Far::Lab(lab)) = (&sample, &mut self.topology.far) {
            self.restore_failures
                .extend(lab.abandon().err().map(|error| error.to_string()));
        }
        let mut notes: Vec<String> = entered
            .into_iter()
            .rev()
            .flat_map(|side| self.leave(side))
            .collect();
        // Whatever the user's interruption made fail is no fault of the variant.
        let mut sample = sample.map_err(|error| match self.stop.is_interrupted() {
            true => error.with_kind(ErrorKind::Interrupted),
            false => error,
        })?;
        self.check_restored()?;
        notes.append(&mut sample.notes);
        Ok(Sample { notes, ..sample })
    }

    fn restore_failures(&self) -> &[String] {
        &self.restore_failures
    }
}
