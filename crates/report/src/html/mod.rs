//! Documents as one HTML page that needs nothing else: no script, no font and no request.

mod chart;
mod compare;
mod history;
mod host;
mod profile;
mod run;
mod stages;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use shortwire_model::text::printable_lines;
use shortwire_model::{Document, Host};

use crate::text;
use crate::verdict::{self, Tone};

/// If some text were ever left unescaped, it could still neither run nor fetch anything.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

struct Section<'a> {
    title: String,
    /// The command that repeats it, where that is not the command that made it.
    command: Option<&'a str>,
    document: &'a Document,
}

fn title(document: &Document) -> String {
    let of_host = |what: &str, name: &Option<String>| {
        format!("{what} of {}", name.as_deref().unwrap_or("a host"))
    };
    match document {
        Document::Run(run) if run.search.is_some() => format!("Capacity of {}", run.target),
        Document::Run(run) if run.command == "ping" => format!("Round trips to {}", run.target),
        Document::Run(run) => format!("Load on {}", run.target),
        Document::Intervals(_) => "A run that did not finish".into(),
        Document::Sweep(_) => "Round trip by size".into(),
        Document::Explain(explain) => match &explain.port {
            Some(port) => format!("Stages inside port {}", port.number),
            None => "Stages of a round trip".into(),
        },
        Document::Compare(comparison) => format!("Experiment: {}", comparison.name),
        Document::Doctor(doctor) => of_host("Diagnosis", &doctor.hostname),
        Document::Snapshot(snapshot) => of_host("Snapshot", &snapshot.hostname),
        Document::Profile(profile) => of_host("CPU profile", &profile.host.hostname),
        Document::History(history) => {
            let name = history.host.as_ref().and_then(|host| host.hostname.clone());
            of_host("History", &name)
        }
        Document::Plan(_) => "Plan".into(),
        other => format!("Result of {}", other.kind()),
    }
}

fn sections(document: &Document) -> Vec<Section<'_>> {
    let Document::Demo(demo) = document else {
        return vec![Section {
            title: title(document),
            command: None,
            document,
        }];
    };
    let chapters = demo.chapters.iter().zip(1..);
    chapters
        .map(|(chapter, number)| Section {
            title: format!("{number}. {}", chapter.title),
            command: Some(&chapter.command),
            document: &chapter.document,
        })
        .collect()
}

/// Text with its commands between backquotes.
fn prose(text: &str) -> Markup {
    html! {
        @for (index, part) in text.split('`').enumerate() {
            @if index % 2 == 1 {
                code { (part) }
            } @else {
                (part)
            }
        }
    }
}

/// Flags are marked, since a browser would otherwise break a line after one of their dashes.
fn command(text: &str) -> Markup {
    html! {
        pre {
            @for word in text.split_inclusive([' ', '\n']) {
                @if word.starts_with('-') && word.len() < 30 {
                    span.flag { (word) }
                } @else {
                    (word)
                }
            }
        }
    }
}

fn tiles(figures: &[(&str, Option<String>)]) -> Markup {
    html! {
        div.tiles {
            @for (label, value) in figures {
                @if let Some(value) = value {
                    div { small { (label) } b { (value) } }
                }
            }
        }
    }
}

/// The terminal's labelled lines as a list.
fn facts(lines: &[String]) -> Markup {
    html! {
        dl {
            @for line in lines {
                @if let Some((label, text)) = line.split_at_checked(text::LABEL_WIDTH) {
                    dt { (label.trim()) }
                    dd { (text) }
                }
            }
        }
    }
}

fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Markup {
    html! {
        div.scroll {
            table.numbers {
                tr {
                    @for heading in headings { th { (heading) } }
                }
                @for row in rows {
                    tr {
                        @for cell in row { td { (cell) } }
                    }
                }
            }
        }
    }
}

fn body(document: &Document) -> Markup {
    let as_text = || html! { pre.wide { (text::document(document)) } };
    match document {
        Document::Run(found) => run::run(found),
        Document::Intervals(found) => run::unfinished(found),
        Document::Sweep(found) => run::sweep(found),
        Document::Explain(found) => stages::explain(found),
        Document::Compare(found) => compare::comparison(found),
        Document::Plan(found) => compare::plan(found),
        Document::Doctor(found) => host::doctor(found),
        Document::History(found) => history::history(found),
        Document::Profile(found) => profile::profile(found),
        Document::Snapshot(found) => html! {
            (host::queue_maps(found))
            h3 { "Outline" }
            (as_text())
        },
        _ => as_text(),
    }
}

fn notes(document: &Document) -> &[String] {
    match document {
        Document::Run(found) => &found.notes,
        Document::Sweep(found) => &found.notes,
        Document::Explain(found) => &found.notes,
        Document::Compare(found) => &found.notes,
        Document::Plan(found) => &found.notes,
        Document::Doctor(found) => &found.notes,
        Document::Profile(found) => &found.notes,
        Document::History(found) => &found.notes,
        Document::Serve(found) => &found.notes,
        Document::Accelerate(found) => &found.notes,
        Document::Budget(found) => &found.notes,
        Document::Tuning(found) => &found.notes,
        Document::Selftest(found) => &found.notes,
        Document::Steer(found) => &found.notes,
        _ => &[],
    }
}

/// When and where a document was made.
fn started(document: &Document) -> Option<(&str, &Host)> {
    match document {
        Document::Run(found) => Some((&found.started_at, &found.host)),
        Document::Explain(found) => Some((&found.started_at, &found.host)),
        Document::Compare(found) => Some((&found.started_at, &found.host)),
        Document::Profile(found) => Some((&found.started_at, &found.host)),
        Document::Serve(found) => Some((&found.started_at, &found.host)),
        Document::Accelerate(found) => Some((&found.started_at, &found.host)),
        Document::Selftest(found) => Some((&found.started_at, &found.host)),
        Document::Sweep(found) => {
            let run = found.runs.first()?;
            Some((&run.started_at, &run.host))
        }
        Document::Plan(found) => {
            let proof = found.proof.as_ref()?;
            Some((&proof.started_at, &proof.host))
        }
        _ => None,
    }
}

fn server_host(document: &Document) -> Option<&Host> {
    match document {
        Document::Run(run) => Some(&run.server.as_ref()?.host),
        Document::Compare(comparison) => comparison.server_host.as_ref(),
        Document::Plan(plan) => plan.proof.as_ref()?.server_host.as_ref(),
        _ => None,
    }
}

fn describe(host: &Host) -> String {
    let clock = host
        .clock_source
        .as_ref()
        .map(|source| format!(", clock source {source}"))
        .unwrap_or_default();
    format!(
        "{}, Linux {}, shortwire {}{clock}",
        host.hostname.as_deref().unwrap_or("unnamed"),
        host.kernel,
        host.shortwire
    )
}

fn command_line(section: &Section<'_>) -> Option<String> {
    if let Some(command) = section.command {
        return Some(command.into());
    }
    let (_, host) = started(section.document)?;
    let mut words = vec!["shortwire"];
    words.extend(host.command_line.iter().skip(1).map(String::as_str));
    shlex::try_join(words).ok()
}

fn origin(section: &Section<'_>) -> Markup {
    html! {
        @if let Some(line) = command_line(section) {
            h3 { "Command and environment" }
            (command(&line))
        }
        @if let Some((when, host)) = started(section.document) {
            @let host = describe(host);
            @let server = server_host(section.document).map(describe);
            dl {
                dt { "Started" } dd { (when) }
                dt { "Host" } dd { (host) }
                @if let Some(server) = server.filter(|server| *server != host) {
                    dt { "Server's host" } dd { (server) }
                }
            }
        }
    }
}

fn summary_box(section: &Section<'_>, link: Option<usize>) -> Markup {
    let summary = verdict::of(section.document);
    html! {
        div.verdict.good[summary.tone == Tone::Good].bad[summary.tone == Tone::Bad] {
            @if let Some(index) = link {
                a href={ "#s" (index) } { (section.title) }
            }
            (prose(&summary.text))
        }
    }
}

/// Whether text is the start of a page that [`page`] made.
pub fn is_our_page(start: &str) -> bool {
    start.starts_with("<!DOCTYPE html>") && start.contains("<body><h1>shortwire report</h1>")
}

pub fn page(documents: &[Document]) -> String {
    let sections: Vec<Section<'_>> = documents.iter().flat_map(sections).collect();
    let name = if let [only] = &sections[..] {
        format!("shortwire: {}", only.title)
    } else {
        "shortwire report".into()
    };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { (name) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { "shortwire report" }
                @if sections.len() > 1 {
                    nav {
                        @for (index, section) in sections.iter().enumerate() {
                            (summary_box(section, Some(index)))
                        }
                    }
                }
                @for (index, section) in sections.iter().enumerate() {
                    @let notes = notes(section.document);
                    section id={ "s" (index) } {
                        h2 { (section.title) }
                        (summary_box(section, None))
                        (body(section.document))
                        @if !notes.is_empty() {
                            h3 { "Notes" }
                            ul {
                                @for note in notes { li { (prose(note)) } }
                            }
                        }
                        (origin(section))
                    }
                }
            }
        }
    };
    // It may be printed to a terminal too.
    printable_lines(&page.into_string()) + "\n"
}
