//! Runs the trials of `compare`, `tune prove` and `demo`.

mod entrant;
pub mod experiment;

use std::net::{IpAddr, UdpSocket};
use std::path::PathBuf;

use shortwire_experiment::agent::{Agent, Site};
use shortwire_experiment::claims::Claim;
use shortwire_experiment::compare::Sample;
use shortwire_experiment::compare::file::{Text, Written};
use shortwire_experiment::conditions::{self, Conditions, Left};
use shortwire_experiment::errands::Change as Errand;
use shortwire_experiment::lab::Lab;
use shortwire_experiment::remote;
use shortwire_experiment::shell::Script;
use shortwire_measure::{Error, Result};
use shortwire_model::condition::{Metric, Reading};
use shortwire_model::names::{Knob, Napi, Weakening};
use shortwire_model::run::Ending;
use shortwire_model::tune::{Change, Plan};
use shortwire_sys::stop::Stop;

use crate::files::registry;
use crate::stage::{self, Far, Stage};
use entrant::{Client, Traffic};
pub use entrant::{Entrant, is_ours, usual_metric};

const SERVER: usize = 0;
const CLIENT: usize = 1;

pub struct Arena {
    pub stage: Stage,
    pub stop: Stop,
    /// The server's and the client's. One that is not given is looked up when a setting needs it.
    pub interfaces: [Option<String>; 2],
    pub state_dir: PathBuf,
    pub allow: Vec<Weakening>,
    pub wants_stages: bool,
    /// What could not be restored. After that, no trial would mean anything.
    pub restore_failures: Vec<String>,
    /// Tells our claims from those of other experiments.
    id: u32,
    /// What followed the number that a command first printed.
    unit: Option<String>,
    /// Agents on this host, which restore things even if we are killed: for the server's side where that is here, and for the client's.
    local: [Option<Agent>; 2],
}

/// An entrant that has been checked against the hosts.
pub struct Admitted {
    pub entrant: Entrant,
    plans: [Plan; 2],
    /// Its settings that the host had already.
    pub in_force: Vec<String>,
}

impl Arena {
    pub fn new(stage: Stage, state_dir: PathBuf) -> Result<Self> {
        registry::reads_journals(&state_dir)?;
        let interfaces =
            if stage.is_lab() { Lab::interfaces().map(|name| Some(name.into())) } else { [None, None] };
        let stop = crate::stop_on_signals()?;
        Ok(Self {
            stage,
            stop,
            interfaces,
            state_dir,
            allow: Vec::new(),
            wants_stages: false,
            restore_failures: Vec::new(),
            id: fastrand::u32(..),
            unit: None,
            local: [None, None],
        })
    }

    fn agent(&mut self, side: usize) -> Result<&mut Agent> {
        match (&mut self.stage.far, &mut self.local[side]) {
            (Far::Lab(lab), _) if side == SERVER => Ok(lab.agent()),
            (Far::Host(agent), _) if side == SERVER => Ok(agent),
            (_, Some(agent)) => Ok(agent),
            (_, none) => Ok(none.insert(Agent::here()?)),
        }
    }

    fn target_ip(&self, entrant: &Entrant) -> Result<Option<IpAddr>> {
        self.stage.target_ip(if let Client::Traffic(traffic) = &entrant.client {
            Some(&traffic.args)
        } else {
            None
        })
    }

    fn interface(&mut self, side: usize, entrant: &Entrant) -> Result<String> {
        if let Some(name) = &self.interfaces[side] {
            return Ok(name.clone());
        }
        let flag = ["--interface", "--client-interface"][side];
        let ip = self.target_ip(entrant)?.ok_or_else(|| {
            Error::invalid(format!("name the interface that the settings are about with {flag}."))
        })?;
        let name = Site(Some(self.agent(side)?)).find_interface(ip)?;
        Ok(self.interfaces[side].insert(name).clone())
    }

    fn is_out_of_reach(&self, entrant: &Entrant) -> Result<bool> {
        Ok(matches!(self.stage.far, Far::Nothing)
            && self.target_ip(entrant)?.is_some_and(|ip| UdpSocket::bind((ip, 0)).is_err()))
    }

    /// Refuses a setting that would land on another host than the one that it is meant for.
    fn check_reach(&self, side: usize, entrant: &Entrant, setting: &Written<Change>) -> Result<()> {
        let key = &setting.value.key;
        match &self.stage.far {
            Far::Lab(_) if !key.stays_in_namespace() => Err(setting
                .blame(format_args!("{key} affects the whole host, which --lab never touches. Use --ssh"))),
            Far::Lab(lab) => lab.require_veth("a setting"),
            Far::Nothing if side == SERVER && self.is_out_of_reach(entrant)? => Err(setting.blame(
                "the server is on another host. Reach it with --ssh, or use `client_settings` for this one",
            )),
            _ => Ok(()),
        }
    }

    /// The plan for one side, and those of its settings that would change nothing.
    fn plan(&mut self, side: usize, entrant: &Entrant) -> Result<(Plan, Vec<String>)> {
        let settings = [&entrant.recipe.settings, &entrant.recipe.client_settings][side];
        settings.iter().try_for_each(|setting| self.check_reach(side, entrant, setting))?;
        let needs_interface = settings.iter().any(|setting| setting.value.key.knob.needs_interface());
        let plan = |count: usize, interface: &Option<String>, allow: &[Weakening]| Plan {
            interface: interface.clone(),
            allow: allow.into(),
            changes: settings[..count].iter().map(|setting| setting.value.clone()).collect(),
            ..Plan::default()
        };
        let (interface, allow) =
            (needs_interface.then(|| self.interface(side, entrant)).transpose()?, self.allow.clone());
        let whole = plan(settings.len(), &interface, &allow);
        if settings.is_empty() {
            return Ok((whole, Vec::new()));
        }
        let (state_dir, mut site) = (self.state_dir.clone(), Site(Some(self.agent(side)?)));
        let mut preview = |count| {
            site.tune(&state_dir, Errand::Preview(plan(count, &interface, &allow))).map(|tuned| tuned.preview)
        };
        let changing = preview(settings.len()).map_err(|error| {
            let count = (1..settings.len())
                .find(|&count| preview(count).is_err_and(|again| again.message == error.message));
            Error { kind: error.kind, ..settings[count.unwrap_or(settings.len()) - 1].blame(&error) }
        })?;
        let idle = whole
            .changes
            .iter()
            .filter(|change| changing.changes.iter().all(|other| other.key != change.key));
        let idle = idle.map(|change| format!("{}={}", change.key, change.value)).collect();
        Ok((whole, idle))
    }

    /// Refuses a client that doesn't suit the place, which no host could do better.
    pub fn check_place(&self, entrant: &Entrant) -> Result<()> {
        let is_lab = self.stage.is_lab();
        if let (Client::Traffic(traffic), Some(piece)) = (&entrant.client, entrant.recipe.client.last()) {
            let has_target = traffic.args.target.as_ref().is_some_and(|target| !target.host.is_empty());
            if is_lab && has_target {
                return Err(piece.blame("with --lab it takes no TARGET, except for a port, as in :5353"));
            }
            if !is_lab && (traffic.args.lab_rate.is_some() || traffic.args.lab_napi.is_some()) {
                return Err(piece.blame("--lab-rate and --lab-napi need --lab"));
            }
            let sets_gro = entrant.recipe.settings.iter().any(|setting| setting.value.key.knob == Knob::Gro);
            if sets_gro && traffic.args.lab_napi == Some(Napi::Threaded) {
                return Err(
                    piece.blame("--lab-napi threaded turns GRO on, so the setting `gro` would do nothing")
                );
            }
            self.target_ip(entrant)?.ok_or_else(|| {
                Error::invalid("say where the server is, with --lab, --ssh DEST or --target TARGET.")
            })?;
        }
        if matches!(entrant.client, Client::Watch(_)) && self.is_out_of_reach(entrant)? {
            return Err(Error::invalid(
                "explain --port must run on the server's host. Use --ssh instead of --target.",
            ));
        }
        Ok(())
    }

    /// The interfaces that a variant's settings or traffic are on. What can't be found out is left for `admit` to say.
    fn claims(&mut self, side: usize, entrant: &Entrant) -> Vec<Claim> {
        let experiment = self.id;
        let claim = |interface, changes_settings| Claim { experiment, interface, changes_settings };
        let mut claims = Vec::new();
        for setting in [&entrant.recipe.settings, &entrant.recipe.client_settings][side] {
            if !setting.value.key.knob.needs_interface() {
                claims.push(claim(None, true));
            } else if let Ok(interface) = self.interface(side, entrant) {
                claims.push(claim(Some(interface), true));
            }
        }
        let has_own_host = side == CLIENT || matches!(self.stage.far, Far::Host(_));
        let target = self.target_ip(entrant).ok().flatten().filter(|_| has_own_host);
        let on_the_way = target.and_then(|ip| Site(Some(self.agent(side).ok()?)).find_interface(ip).ok());
        let used = [self.interfaces[side].clone(), on_the_way].into_iter().flatten();
        claims.extend(used.map(|interface| claim(Some(interface), false)));
        claims
    }

    /// Fails if another experiment would spoil this variant, or be spoilt by it. Each lab has its own interfaces.
    pub fn claim(&mut self, entrant: &Entrant) -> Result<()> {
        if self.stage.is_lab() {
            return Ok(());
        }
        for side in [SERVER, CLIENT] {
            for claim in self.claims(side, entrant) {
                claim.take_through(self.agent(side)?)?;
            }
        }
        Ok(())
    }

    pub fn admit(&mut self, mut entrant: Entrant) -> Result<Admitted> {
        self.check_place(&entrant)?;
        let has_far_end = !matches!(self.stage.far, Far::Nothing);
        let server = entrant
            .recipe
            .server
            .last()
            .filter(|_| entrant.described.server.as_deref().is_some_and(|line| line != "serve"));
        if let Some(server) = server.filter(|_| !has_far_end) {
            return Err(
                server.blame("only --lab and --ssh start a server, so its arguments would do nothing")
            );
        }
        entrant.described.server.take_if(|_| !has_far_end);
        entrant.server.take_if(|_| !has_far_end);
        let [(server, mut in_force), (client, more)] =
            [self.plan(SERVER, &entrant)?, self.plan(CLIENT, &entrant)?];
        in_force.extend(more);
        Ok(Admitted { entrant, plans: [server, client], in_force })
    }

    fn send_traffic(
        &mut self,
        Traffic { args, config, search, explains }: &Traffic,
        metric: &Metric,
    ) -> Result<Sample> {
        let (stage, stop) = (&mut self.stage, &self.stop);
        let (outcome, mut explained) = match (search, *explains) {
            (Some((slos, pacing)), _) => {
                (stage::search(stage, args, config, (slos, *pacing), stop, |_, _| {})?, None)
            }
            (_, Some(detail)) => stage::explain(stage, args, config.clone(), detail, stop)
                .map(|(outcome, explained)| (outcome, Some(explained)))?,
            _ => (stage.run(args, config.clone(), stop)?, None),
        };
        if let Some(error) = outcome
            .run
            .error
            .as_ref()
            .filter(|_| stop.is_raised() || outcome.run.ended == Ending::Disconnected)
        {
            return Err(Error::failed(error));
        }
        if outcome.reading(metric) == Reading::Missing
            && outcome.run.error.is_none()
            && outcome.run.figures.counts.received > 0
        {
            return Err(Error::failed(format!(
                "this client doesn't measure {}. Choose another metric.",
                metric.name()
            )));
        }
        // A trial of its own, so that the probes are not in the metric.
        if self.wants_stages && explained.is_none() && shortwire_trace::trips::check(config).is_ok() {
            explained = Some(stage::explain(stage, args, config.clone(), false, stop)?.1);
        }
        Ok(Sample::of_outcome(&outcome, metric)
            .with_stages(&explained.map(|explained| explained.stages).unwrap_or_default()))
    }

    fn run_client(
        &mut self,
        entrant: &Entrant,
        metric: &Metric,
        script: impl Fn(&str, &str) -> Script,
    ) -> Result<Sample> {
        let stop = self.stop.clone();
        if let (rate, Far::Lab(lab)) = (self.stage.lab_rate, &mut self.stage.far) {
            lab.shape(rate)?;
        }
        if let Some(mut server) = entrant.server.clone() {
            if let Far::Lab(lab) = &self.stage.far {
                lab.confine(&mut server);
            }
            if let Some((target, agent)) = self.target_ip(entrant)?.zip(self.stage.host()) {
                remote::confine(agent, &mut server, target)?;
            }
            remote::serve(self.agent(SERVER)?, server)?;
        }
        match &entrant.client {
            Client::Traffic(traffic) => self.send_traffic(traffic, metric),
            Client::Command(text) => {
                let (value, unit) = script("command", text).score(self.agent(CLIENT)?, &stop)?;
                match self.unit.get_or_insert(unit.clone()) {
                    first if *first != unit => Err(Error::failed(format!(
                        "the command printed a number of {first:?} and then one of {unit:?}. Have it keep to one unit."
                    ))),
                    _ => Ok(Sample { value: Some(value), ..Sample::default() }),
                }
            }
            Client::Watch(watching) => {
                let explained = Site(Some(self.agent(SERVER)?)).watch(watching.clone(), &stop, || {})?;
                Ok(Sample::of_watch(&explained, metric).with_stages(if self.wants_stages {
                    &explained.stages
                } else {
                    &[]
                }))
            }
        }
    }

    /// Returns what the user should know of the settings.
    fn leave(&mut self, side: usize) -> Vec<String> {
        let left = self.agent(side).and_then(conditions::leave).unwrap_or_else(|error| Left {
            failures: vec![format!("there is no word that the host was restored: {error}")],
            ..Left::default()
        });
        self.restore_failures.extend(left.failures);
        left.notes
    }

    pub fn is_spoilt(&self) -> bool {
        !self.restore_failures.is_empty()
    }

    fn check_restored(&self) -> Result<()> {
        if self.is_spoilt() { Err(Error::failed("not everything could be restored.")) } else { Ok(()) }
    }

    /// The same result, or else an error that has all that could not be restored.
    pub fn with_restore_failures<T>(&self, result: Result<T>) -> Result<T> {
        if !self.is_spoilt() {
            return result;
        }
        let mut message = result.err().map_or("it was interrupted.".into(), |error| error.message);
        for failure in &self.restore_failures {
            message += &format!(" Not restored: {failure}");
        }
        Err(Error::failed(message))
    }

    /// Makes a variant's settings and undoes them, since a driver may refuse what looked fine.
    pub fn rehearse_settings(&mut self, admitted: &Admitted) -> Result<()> {
        let stop = self.stop.clone();
        for (side, plan) in
            admitted.plans.iter().cloned().enumerate().filter(|(_, plan)| !plan.changes.is_empty())
        {
            let conditions =
                Conditions { plan, state_dir: Some(self.state_dir.clone()), ..Conditions::default() };
            let entered = conditions.enter_through(self.agent(side)?, &stop);
            self.leave(side);
            entered.and(self.check_restored())?;
        }
        Ok(())
    }

    /// Brings about the variant's conditions, runs its client once, and undoes them. Round 0 is a rehearsal.
    pub fn trial(
        &mut self,
        Admitted { entrant, plans, .. }: &Admitted,
        name: &str,
        round: usize,
        metric: &Metric,
    ) -> Result<Sample> {
        let environment = [
            ("VARIANT", name.into()),
            ("ROUND", round.to_string()),
            ("TARGET", self.target_ip(entrant)?.map(|ip| ip.to_string()).unwrap_or_default()),
        ];
        let environment = environment.map(|(name, value)| (format!("SHORTWIRE_{name}"), value));
        let script = |role: &str, text: &str| Script {
            role: role.into(),
            text: text.into(),
            environment: environment.to_vec(),
        };
        let scripts = |role, texts: &[Text]| texts.iter().map(|text| script(role, &text.value)).collect();
        let (recipe, stop) = (&entrant.recipe, self.stop.clone());
        let [server, client] = plans.clone().map(|plan| Conditions {
            plan,
            state_dir: (!self.stage.is_lab()).then(|| self.state_dir.clone()),
            ..Conditions::default()
        });
        let server = Conditions {
            setup: scripts("setup", &recipe.setup),
            ready: scripts("ready command", &recipe.ready),
            teardown: scripts("teardown", &recipe.teardown),
            ..server
        };
        let mut entered = Vec::new();
        let play = || {
            for (side, conditions) in [(SERVER, server), (CLIENT, client)] {
                if !conditions.is_empty() || (side == SERVER && entrant.server.is_some()) {
                    entered.push(side);
                    conditions.enter_through(self.agent(side)?, &stop)?;
                }
            }
            self.run_client(entrant, metric, script)
        };
        let sample = play();
        if let (Err(_), Far::Lab(lab)) = (&sample, &mut self.stage.far) {
            self.restore_failures.extend(lab.abandon().err().map(|error| error.message));
        }
        let mut notes: Vec<String> = entered.into_iter().rev().flat_map(|side| self.leave(side)).collect();
        let mut sample = sample?;
        self.check_restored()?;
        notes.append(&mut sample.notes);
        Ok(Sample { notes, ..sample })
    }
}
