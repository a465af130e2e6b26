//! Documents as one HTML page that needs nothing else: no script, no font and no request.

mod chart;
mod compare;
mod host;
mod profile;
mod run;
mod stages;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use shortwire_model::text::printable_lines;
use shortwire_model::{Document, Host};

use crate::text;
use crate::verdict::{self, Tone};

/// Even text that escaped its escaping could then neither run nor fetch anything.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

struct Section<'a> {
    title: String,
    /// What repeats it, where that is not the command that made it.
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
        Document::Explain(explain) => explain
            .port
            .as_ref()
            .map_or("Stages of a round trip".into(), |port| {
                format!("Stages inside port {}", port.number)
            }),
        Document::Compare(comparison) => format!("Experiment: {}", comparison.name),
        Document::Doctor(doctor) => of_host("Diagnosis", &doctor.hostname),
        Document::Snapshot(snapshot) => of_host("Snapshot", &snapshot.hostname),
        Document::Profile(profile) => of_host("CPU profile", &profile.host.hostname),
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
    html! { @for (index, part) in text.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } } }
}

/// A browser would break its lines inside a flag's dashes.
fn command(text: &str) -> Markup {
    html! { pre { @for word in text.split_inclusive([' ', '\n']) { @if word.starts_with('-') && word.len() < 30 { span.flag { (word) } } @else { (word) } } } }
}

fn tiles(figures: &[(&str, Option<String>)]) -> Markup {
    html! { div.tiles { @for (label, value) in figures { @if let Some(value) = value { div { small { (label) } b { (value) } } } } } }
}

/// The terminal's labelled lines as a list.
fn facts(lines: &[String]) -> Markup {
    html! { dl { @for (label, text) in lines.iter().filter_map(|line| line.split_at_checked(text::LABEL_WIDTH)) { dt { (label.trim()) } dd { (text) } } } }
}

fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Markup {
    html! { div.scroll { table.numbers { tr { @for heading in headings { th { (heading) } } } @for row in rows { tr { @for cell in row { td { (cell) } } } } } } }
}

/// Its charts, its notes, and when and where it was made.
fn body(document: &Document) -> (Markup, &[String], Option<(&str, &Host)>) {
    let as_text = || html! { pre.wide { (text::document(document)) } };
    match document {
        Document::Run(found) => (
            run::run(found),
            &found.notes,
            Some((&found.started_at, &found.host)),
        ),
        Document::Intervals(found) => (run::unfinished(found), &[], None),
        Document::Sweep(found) => (
            run::sweep(found),
            &found.notes,
            found.runs.first().map(|run| (&*run.started_at, &run.host)),
        ),
        Document::Explain(found) => (
            stages::explain(found),
            &found.notes,
            Some((&found.started_at, &found.host)),
        ),
        Document::Compare(found) => (
            compare::comparison(found),
            &found.notes,
            Some((&found.started_at, &found.host)),
        ),
        Document::Plan(found) => (
            compare::plan(found),
            &found.notes,
            found
                .proof
                .as_ref()
                .map(|proof| (&*proof.started_at, &proof.host)),
        ),
        Document::Doctor(found) => (host::doctor(found), &found.notes, None),
        Document::Snapshot(found) => (
            html! { (host::queue_maps(found)) h3 { "Outline" } (as_text()) },
            &[],
            None,
        ),
        Document::Profile(found) => (
            profile::profile(found),
            &found.notes,
            Some((&found.started_at, &found.host)),
        ),
        Document::Serve(found) => (
            as_text(),
            &found.notes,
            Some((&found.started_at, &found.host)),
        ),
        Document::Budget(found) => (as_text(), &found.notes, None),
        Document::Tuning(found) => (as_text(), &found.notes, None),
        Document::Selftest(found) => (
            as_text(),
            &found.notes,
            Some((&found.started_at, &found.host)),
        ),
        Document::Steer(found) => (as_text(), &found.notes, None),
        _ => (as_text(), &[], None),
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

fn origin(section: &Section<'_>, made: Option<(&str, &Host)>) -> Markup {
    let typed = made.and_then(|(_, host)| {
        shlex::try_join(
            ["shortwire"]
                .into_iter()
                .chain(host.command_line.iter().skip(1).map(String::as_str)),
        )
        .ok()
    });
    let server = match section.document {
        Document::Run(run) => run.server.as_ref().map(|server| &server.host),
        Document::Compare(comparison) => comparison.server_host.as_ref(),
        Document::Plan(plan) => plan
            .proof
            .as_ref()
            .and_then(|proof| proof.server_host.as_ref()),
        _ => None,
    };
    html! {
        @if let Some(line) = section.command.map(String::from).or(typed) { h3 { "Command and environment" } (command(&line)) }
        @if let Some((when, host)) = made {
            dl {
                dt { "Started" } dd { (when) }
                dt { "Host" } dd { (describe(host)) }
                @if let Some(server) = server.filter(|server| describe(server) != describe(host)) { dt { "Server's host" } dd { (describe(server)) } }
            }
        }
    }
}

fn verdict_box(section: &Section<'_>, link: Option<usize>) -> Markup {
    let verdict = verdict::of(section.document);
    html! { div.verdict.good[verdict.tone == Tone::Good].bad[verdict.tone == Tone::Bad] {
        @if let Some(index) = link { a href={ "#s" (index) } { (section.title) } }
        (prose(&verdict.text))
    } }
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
                @if sections.len() > 1 { nav { @for (index, section) in sections.iter().enumerate() { (verdict_box(section, Some(index))) } } }
                @for (index, section) in sections.iter().enumerate() {
                    @let (charts, notes, made) = body(section.document);
                    section id={ "s" (index) } {
                        h2 { (section.title) }
                        (verdict_box(section, None))
                        (charts)
                        @if !notes.is_empty() { h3 { "Notes" } ul { @for note in notes { li { (prose(note)) } } } }
                        (origin(section, made))
                    }
                }
            }
        }
    };
    // It may be printed to a terminal too.
    printable_lines(&page.into_string()) + "\n"
}
