//! Reads a variant's command lines with the parser of the real ones, before anything runs.

use std::time::Duration;

use clap::Parser;
use shortwire_experiment::compare::file::{Recipe, Text, Written};
use shortwire_experiment::errands::Watching;
use shortwire_measure::client::{Config, Mode};
use shortwire_measure::{Error, Result, serve};
use shortwire_model::compare;
use shortwire_model::condition::{Condition, Metric};
use shortwire_model::explain::{Explain, Port};
use shortwire_model::latency::Latency;
use shortwire_model::names::Pacing;
use shortwire_model::tune::Change;
use shortwire_trace::trips;

use crate::args::{Cli, ClientArgs, Command, ServerArgs, clap_cause};
use crate::stage;

const COMMANDS: [&str; 3] = ["ping", "load", "explain"];
const TRIAL_DURATION: Duration = Duration::from_secs(1);

pub struct Traffic {
    pub args: ClientArgs,
    pub config: Config,
    /// Set for `load --find-max`.
    pub search: Option<(Vec<Condition>, Pacing)>,
    /// Set for `explain`, to its `--detail`.
    pub explains: Option<bool>,
}

pub enum Client {
    Traffic(Box<Traffic>),
    Watch(Watching),
    Command(String),
}

pub struct Entrant {
    pub client: Client,
    /// For a client that is not ours, and so doesn't bring its server's arguments along.
    pub server: Option<serve::Config>,
    pub recipe: Recipe,
    pub described: compare::Recipe,
}

fn strip_word<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    text.strip_prefix(word)
        .filter(|rest| rest.is_empty() || rest.starts_with(char::is_whitespace))
        .map(str::trim_start)
}

fn without_program(text: &str) -> &str {
    strip_word(text.trim(), "shortwire").unwrap_or(text.trim())
}

pub fn is_ours(line: &str) -> bool {
    COMMANDS.iter().any(|command| strip_word(without_program(line), command).is_some())
}

/// The pieces as one line. One that names a command starts afresh.
fn client_line(pieces: &[Text]) -> String {
    let first = pieces.iter().rposition(|piece| is_ours(&piece.value)).unwrap_or(0);
    pieces[first..].iter().map(|piece| without_program(&piece.value)).collect::<Vec<_>>().join(" ")
}

/// The arguments of `serve`, or `None` for "none".
fn server_line(pieces: &[Text]) -> Option<String> {
    let add = |line: Option<String>, piece: &Text| match without_program(&piece.value) {
        none if none.eq_ignore_ascii_case("none") => None,
        text => Some(
            format!("{} {}", line.unwrap_or_default(), strip_word(text, "serve").unwrap_or(text))
                .trim()
                .into(),
        ),
    };
    pieces.iter().fold(Some(String::new()), add)
}

/// Blames an error on the first piece that brings it about.
fn read_pieces<T>(pieces: &[Text], read: impl Fn(&[Text]) -> Result<T>) -> Result<T> {
    read(pieces).map_err(|error| {
        let culprit = (1..=pieces.len())
            .find(|&count| read(&pieces[..count]).is_err_and(|again| again.message == error.message));
        match culprit {
            Some(count) => pieces[count - 1].blame(error.message.replace("in --server-args: ", "")),
            None => error,
        }
    })
}

fn parse_client(line: &str) -> Result<Client> {
    if !is_ours(line) {
        return Err(Error::invalid(
            "start it with ping, load or explain. For a program of your own, use the key `command`",
        ));
    }
    let words = shlex::split(line).ok_or_else(|| Error::invalid("it has an unfinished quote"))?;
    let parsed = Cli::try_parse_from(["shortwire".into()].into_iter().chain(words));
    let (mut watching, mut search, mut explains) = (None, None, None);
    let (mut config, is_series, args) =
        match parsed.map_err(|error| Error::invalid(clap_cause(&error)))?.command {
            Command::Ping(ping) => (ping.config()?, ping.sizes.is_some(), ping.client),
            Command::Load(load) => {
                search = load.find_max.then(|| (load.slo.clone(), load.pacing.unwrap_or_default()));
                (load.config()?, !load.generators.is_empty(), load.client)
            }
            Command::Explain(explain) => {
                (watching, explains) = (explain.watching(TRIAL_DURATION)?, Some(explain.detail));
                (explain.ping.config()?, explain.ping.sizes.is_some(), explain.ping.client)
            }
            _ => unreachable!("it starts with one of those"),
        };
    let has_output = args.output.json
        || [&args.output.out, &args.csv, &args.jsonl, &args.hdr_log, &args.raw_log]
            .iter()
            .any(|path| path.is_some());
    let problems = [
        (
            args.lab || args.ssh.ssh.is_some(),
            "--lab and --ssh go on the command line, since they hold for every variant",
        ),
        (
            has_output || !args.fail_if.is_empty(),
            "the experiment takes this client's result, so drop its output flags and --fail-if",
        ),
        (is_series, "--sizes and --generators can't be part of a trial"),
    ];
    if let Some((_, problem)) = problems.iter().find(|(applies, _)| *applies) {
        return Err(Error::invalid(*problem));
    }
    args.ssh.refuse_if_unused()?;
    config.duration = config.duration.or(config.count.is_none().then_some(TRIAL_DURATION));
    stage::check(&args, &config, true)?;
    explains.map_or(Ok(()), |_| trips::check(&config))?;
    Ok(watching
        .map_or_else(|| Client::Traffic(Box::new(Traffic { args, config, search, explains })), Client::Watch))
}

/// What a run of this kind is for.
pub fn usual_metric(is_search: bool, is_ping: bool, is_paced: bool, is_one_way: bool) -> &'static str {
    match is_paced {
        _ if is_search => "max_rate",
        _ if is_ping => "rtt.p50",
        true if is_one_way => "loss",
        true => "response.p99",
        false => "transactions",
    }
}

impl Entrant {
    pub fn new(recipe: Recipe, name: &Text) -> Result<Self> {
        let (mut client, line) = match (&recipe.command, recipe.client.last()) {
            (Some(command), None) => (Client::Command(command.value.clone()), None),
            (None, Some(_)) => (
                read_pieces(&recipe.client, |pieces| parse_client(&client_line(pieces)))?,
                Some(client_line(&recipe.client)),
            ),
            (Some(command), Some(_)) => {
                return Err(command.blame("a variant has a `client` or a `command`, not both"));
            }
            (None, None) => {
                return Err(name.blame(
                    "this variant has nothing to run. Give a `client`, such as \"ping\", or a `command`",
                ));
            }
        };
        let mut server = None;
        let serves = match &mut client {
            Client::Traffic(traffic) => {
                let (Traffic { args, config, .. }, own) = (&mut **traffic, server_line(&recipe.server));
                let line = |pieces: &[Text]| {
                    format!(
                        "{} {}",
                        args.server_args.as_deref().unwrap_or_default(),
                        server_line(pieces).unwrap_or_default()
                    )
                };
                args.uses_own_server |= own.is_none();
                let found =
                    read_pieces(&recipe.server, |pieces| args.server_config_with(config, &line(pieces)))?;
                if let Some(piece) =
                    recipe.server.last().filter(|_| found.is_none() && own.is_some_and(|own| !own.is_empty()))
                {
                    return Err(piece.blame(format_args!(
                        "shortwire has no server for {}. Start yours in `setup`",
                        config.common.protocol
                    )));
                }
                args.server_args = Some(line(&recipe.server));
                found.is_some()
            }
            _ => {
                let read = |pieces: &[Text]| {
                    server_line(pieces)
                        .map(|line| ServerArgs::parse_after(Vec::new(), &line)?.config())
                        .transpose()
                };
                server = read_pieces(&recipe.server, read)?.filter(|_| !recipe.server.is_empty());
                server.is_some()
            }
        };
        let settings = |list: &[Written<Change>]| {
            list.iter().map(|change| (change.value.key.to_string(), change.value.value.clone())).collect()
        };
        let texts = |list: &[Text]| list.iter().map(|text| text.value.clone()).collect();
        let described = compare::Recipe {
            client: line,
            command: recipe.command.as_ref().map(|command| command.value.clone()),
            server: server_line(&recipe.server)
                .filter(|_| serves)
                .map(|line| format!("serve {line}").trim().into()),
            settings: settings(&recipe.settings),
            client_settings: settings(&recipe.client_settings),
            setup: texts(&recipe.setup),
            ready: texts(&recipe.ready),
            teardown: texts(&recipe.teardown),
        };
        Ok(Self { client, server, recipe, described })
    }

    /// The metric that `name` stands for with this client, or else its usual one.
    pub fn metric(&self, name: Option<&str>) -> Result<Metric> {
        let found = match &self.client {
            Client::Command(_) => Ok(Metric::named(name.unwrap_or("value"))),
            Client::Watch(_) => {
                let specimen = Explain {
                    port: Some(Port { time_ns: Some(Latency::default()), ..Port::default() }),
                    ..Explain::default()
                };
                let name = name.unwrap_or("port.time.p50").trim().to_lowercase();
                // All that a server's own host sees of a round trip.
                let name =
                    name.strip_prefix("rtt.").map_or(name.clone(), |field| format!("port.time.{field}"));
                match name.as_str() {
                    "failure" | "loss" => Ok(Metric::named("failure")),
                    _ => Metric::find(&name, &specimen, "port.time.p50, port.time.p99, failure"),
                }
            }
            Client::Traffic(traffic) => {
                let Config { mode, one_way, .. } = &traffic.config;
                let (is_ping, is_paced) =
                    (matches!(mode, Mode::Ping { .. }), matches!(mode, Mode::Rate { .. }));
                name.unwrap_or(usual_metric(traffic.search.is_some(), is_ping, is_paced, *one_way)).parse()
            }
        };
        let metric = found.map_err(|error| Error::invalid(error.0))?;
        if let Client::Traffic(traffic) = &self.client {
            stage::check(&traffic.args, &traffic.config, true)?.check_metric(&metric)?;
        }
        Ok(metric)
    }
}
