//! A variant's recipe as typed specs, made before anything of it runs.

use shortwire_base::{Error, Result};
use shortwire_measure::serve;
use shortwire_model::compare;
use shortwire_model::condition::Metric;
use shortwire_model::explain::{Explain, Port};
use shortwire_model::latency::Latency;
use shortwire_model::tune::Change;
use shortwire_remote::jobs::Watching;

use super::experiment::{Recipe, Text, Written};
use crate::topology::{RunSpec, Search};

const COMMANDS: [&str; 3] = ["ping", "load", "explain"];

/// Parses the command lines in an experiment's file. Only the `cli` crate knows the flags, so it
/// provides this, in `args/syntax.rs`.
pub trait Syntax {
    /// `line` is a `ping`, a `load` or an `explain`. Its spec includes a server to start, with
    /// `server` as further arguments, which may be empty. With `None`, no server is started.
    fn client(&self, line: &str, server: Option<&str>) -> Result<Measurement>;
    /// Parses the arguments of `serve`.
    fn server(&self, arguments: &str) -> Result<serve::Config>;
}

/// What a trial measures.
#[derive(Clone)]
pub enum Measurement {
    Traffic(Box<RunSpec>, Method),
    /// A running server's own traffic.
    Watch(Watching),
    /// A shell command that prints a number.
    Command(String),
}

#[derive(Clone)]
pub enum Method {
    Plain,
    Search(Search),
    Explain { is_detailed: bool },
}

#[derive(Clone)]
pub struct VariantSpec {
    pub measurement: Measurement,
    /// The server for a `Watch` or a `Command`. That of `Traffic` is in its own spec.
    pub server: Option<serve::Config>,
    pub recipe: Recipe,
    /// The recipe as the document shows it.
    pub reported: compare::Recipe,
}

fn strip_word<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    text.strip_prefix(word)
        .filter(|rest| rest.is_empty() || rest.starts_with(char::is_whitespace))
        .map(str::trim_start)
}

fn without_program(text: &str) -> &str {
    strip_word(text.trim(), "shortwire").unwrap_or(text.trim())
}

/// Whether a line is one of our own client commands, and not a program of the user's.
pub fn is_ours(line: &str) -> bool {
    COMMANDS
        .iter()
        .any(|command| strip_word(without_program(line), command).is_some())
}

/// The pieces as one line. One that names a command starts afresh.
fn client_line(pieces: &[Text]) -> String {
    let first = pieces
        .iter()
        .rposition(|piece| is_ours(&piece.value))
        .unwrap_or(0);
    pieces[first..]
        .iter()
        .map(|piece| without_program(&piece.value))
        .collect::<Vec<_>>()
        .join(" ")
}

/// The arguments of `serve`, or `None` for "none", which also cancels those before it.
fn server_line(pieces: &[Text]) -> Option<String> {
    let mut line = Some(String::new());
    for piece in pieces {
        let text = without_program(&piece.value);
        let arguments = strip_word(text, "serve").unwrap_or(text);
        let joined = format!("{} {arguments}", line.unwrap_or_default());
        line = (!text.eq_ignore_ascii_case("none")).then(|| joined.trim().into());
    }
    line
}

/// Calls `read` on all the `pieces`. If that fails, it is called on ever longer runs of them from
/// the start, and the error is blamed on the piece that first brings it about.
pub(super) fn blaming<P, T>(
    pieces: &[Written<P>],
    mut read: impl FnMut(&[Written<P>]) -> Result<T>,
) -> Result<T> {
    read(pieces).map_err(|error| {
        let brings_it_about =
            |&count: &usize| read(&pieces[..count]).is_err_and(|again| again == error);
        let count = (1..pieces.len())
            .find(brings_it_about)
            .unwrap_or(pieces.len());
        match pieces[..count].last() {
            Some(piece) => error.at(&piece.place),
            None => error,
        }
    })
}

pub(super) struct RunKind {
    pub is_search: bool,
    pub is_ping: bool,
    pub is_paced: bool,
    pub is_one_way: bool,
}

impl RunKind {
    /// What a run of this kind is for.
    pub fn usual_metric(&self) -> &'static str {
        if self.is_search {
            "max_rate"
        } else if self.is_ping {
            "rtt.p50"
        } else if self.is_paced && self.is_one_way {
            "loss"
        } else if self.is_paced {
            "response.p99"
        } else {
            "transactions"
        }
    }
}

fn read_client(recipe: &Recipe, syntax: &dyn Syntax) -> Result<Measurement> {
    // The line is parsed twice, so that a mistake is blamed on the right key: first without the
    // server's arguments, and then with them.
    let no_arguments = server_line(&recipe.server).map(|_| "");
    blaming(&recipe.client, |pieces| {
        let line = client_line(pieces);
        if !is_ours(&line) {
            return Err(Error::invalid(
                "start it with ping, load or explain. For a program of your own, use the key \
                 `command`",
            ));
        }
        syntax.client(&line, no_arguments)
    })?;
    let line = client_line(&recipe.client);
    let measurement = blaming(&recipe.server, |pieces| {
        syntax.client(&line, server_line(pieces).as_deref())
    })?;

    let has_arguments = server_line(&recipe.server).is_some_and(|line| !line.is_empty());
    match (&measurement, recipe.server.last()) {
        (Measurement::Traffic(spec, _), Some(piece)) if has_arguments && spec.server.is_none() => {
            let protocol = spec.client.protocol.protocol();
            Err(piece.blame(format_args!(
                "shortwire has no server for {protocol}. Start yours in `setup`"
            )))
        }
        _ => Ok(measurement),
    }
}

fn describe(recipe: &Recipe, has_server: bool) -> compare::Recipe {
    let settings = |list: &[Written<Change>]| {
        list.iter()
            .map(|change| (change.value.key.to_string(), change.value.value.clone()))
            .collect()
    };
    let texts = |list: &[Text]| list.iter().map(|text| text.value.clone()).collect();
    let server = server_line(&recipe.server).filter(|_| has_server);
    compare::Recipe {
        client: (!recipe.client.is_empty()).then(|| client_line(&recipe.client)),
        command: recipe.command.as_ref().map(|command| command.value.clone()),
        server: server.map(|line| format!("serve {line}").trim().into()),
        settings: settings(&recipe.settings),
        client_settings: settings(&recipe.client_settings),
        setup: texts(&recipe.setup),
        ready: texts(&recipe.ready),
        teardown: texts(&recipe.teardown),
    }
}

/// On the server's own host, the time from arrival to reply is all that there is of a round trip.
fn metric_of_a_watch(name: &str) -> std::result::Result<Metric, shortwire_model::ParseError> {
    let name = name.trim().to_lowercase();
    if name == "failure" || name == "loss" {
        return Ok(Metric::named("failure"));
    }
    let name = match name.strip_prefix("rtt.") {
        Some(field) => format!("port.time.{field}"),
        None => name,
    };
    let port = Port {
        time_ns: Some(Latency::default()),
        ..Port::default()
    };
    let specimen = Explain {
        port: Some(port),
        ..Explain::default()
    };
    Metric::find(&name, &specimen, "port.time.p50, port.time.p99, failure")
}

impl VariantSpec {
    pub fn new(recipe: Recipe, name: &Text, syntax: &dyn Syntax) -> Result<Self> {
        let measurement = match (&recipe.command, recipe.client.last()) {
            (Some(command), None) => Measurement::Command(command.value.clone()),
            (None, Some(_)) => read_client(&recipe, syntax)?,
            (Some(command), Some(_)) => {
                return Err(command.blame("a variant has a `client` or a `command`, not both"));
            }
            (None, None) => {
                return Err(name.blame(
                    "this variant has nothing to run. Give a `client`, such as \"ping\", or a \
                     `command`",
                ));
            }
        };
        let mut server = None;
        let has_server = match &measurement {
            Measurement::Traffic(spec, _) => spec.server.is_some(),
            _ if recipe.server.is_empty() => false,
            _ => {
                let read = |pieces: &[Text]| {
                    server_line(pieces)
                        .map(|line| syntax.server(&line))
                        .transpose()
                };
                server = blaming(&recipe.server, read)?;
                server.is_some()
            }
        };
        Ok(Self {
            measurement,
            server,
            reported: describe(&recipe, has_server),
            recipe,
        })
    }

    /// The same variant with other settings, for the server's host and for the client's.
    pub fn with_settings(
        &self,
        settings: Vec<Written<Change>>,
        client_settings: Vec<Written<Change>>,
    ) -> Self {
        let recipe = Recipe {
            settings,
            client_settings,
            ..self.recipe.clone()
        };
        let reported = describe(&recipe, self.reported.server.is_some());
        Self {
            recipe,
            reported,
            ..self.clone()
        }
    }

    pub fn traffic(&self) -> Option<&RunSpec> {
        if let Measurement::Traffic(spec, _) = &self.measurement {
            Some(spec)
        } else {
            None
        }
    }

    /// The metric that `name` stands for with this workload, or else its usual one.
    pub fn metric(&self, name: Option<&str>) -> Result<Metric> {
        let found = match &self.measurement {
            Measurement::Command(_) => Ok(Metric::named(name.unwrap_or("value"))),
            Measurement::Watch(_) => metric_of_a_watch(name.unwrap_or("port.time.p50")),
            Measurement::Traffic(spec, method) => {
                let kind = RunKind {
                    is_search: matches!(method, Method::Search(_)),
                    is_ping: spec.client.is_ping(),
                    is_paced: spec.client.is_paced(),
                    is_one_way: spec.client.is_one_way(),
                };
                name.unwrap_or(kind.usual_metric()).parse()
            }
        };
        let metric = found.map_err(|error| Error::invalid(error.0))?;
        if let Some(spec) = self.traffic() {
            spec.check()?.check_metric(&metric)?;
        }
        Ok(metric)
    }
}
