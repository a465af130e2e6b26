//! The lines of `demo`.

use shortwire_model::doctor::Severity;
use shortwire_model::run::LabKind;
use shortwire_model::{Chapter, Demo, Document};

use super::wrap;
use crate::verdict;

fn chapter(
    number: usize,
    Chapter {
        title,
        command,
        document,
    }: &Chapter,
) -> Vec<String> {
    let details = match document {
        Document::Explain(explain) => {
            super::explain::waterfall(&explain.stages, "Round trip", true)
        }
        Document::Compare(comparison) => super::compare::variants(comparison),
        Document::Doctor(doctor) => doctor
            .findings
            .iter()
            .take(1)
            .filter(|finding| finding.severity > Severity::Info)
            .flat_map(|finding| wrap(&finding.fix, ""))
            .collect(),
        _ => Vec::new(),
    };
    let gap = matches!(document, Document::Explain(_) | Document::Compare(_)).then(String::new);
    let body = [format!("$ {command}")]
        .into_iter()
        .chain(wrap(&verdict::of(document).text, ""))
        .chain(gap)
        .chain(details);
    [String::new(), format!("{number}. {title}")]
        .into_iter()
        .chain(body.map(|line| format!("   {line}")))
        .collect()
}

pub fn lines(demo: &Demo) -> Vec<String> {
    let network = match demo.lab {
        LabKind::Namespaces => "a veth pair between two private network namespaces",
        LabKind::Loopback => "loopback",
    };
    let mut lines = vec![format!("All of this ran on this machine, over {network}.")];
    lines.extend(
        demo.chapters
            .iter()
            .zip(1..)
            .flat_map(|(one, number)| chapter(number, one)),
    );
    lines.push(String::new());
    lines.extend(
        demo.report
            .as_ref()
            .map(|path| format!("The charts are in {path}.")),
    );
    lines.push("On your own network: `shortwire ping --ssh HOST --ssh-copy`.".into());
    lines
}
