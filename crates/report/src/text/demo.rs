//! The lines of `demo`.

use shortwire_model::doctor::Severity;
use shortwire_model::run::LabKind;
use shortwire_model::{Chapter, Demo, Document};

use super::wrap;
use crate::verdict;

fn chapter_lines(number: usize, chapter: &Chapter) -> Vec<String> {
    let mut body = vec![format!("$ {}", chapter.command)];
    body.extend(wrap(&verdict::of(&chapter.document).text, ""));
    match &chapter.document {
        Document::Explain(explain) => {
            body.push(String::new());
            body.extend(super::explain::waterfall(
                &explain.stages,
                "Round trip",
                true,
            ));
        }
        Document::Compare(comparison) => {
            body.push(String::new());
            body.extend(super::compare::variants(comparison));
        }
        Document::Doctor(doctor) => {
            if let Some(finding) = doctor.findings.first()
                && finding.severity > Severity::Info
            {
                body.extend(wrap(&finding.fix, ""));
            }
        }
        Document::History(history) => {
            for incident in &history.incidents {
                body.extend(wrap(&incident.summary, ""));
            }
        }
        _ => {}
    }
    let mut lines = vec![String::new(), format!("{number}. {}", chapter.title)];
    lines.extend(body.iter().map(|line| format!("   {line}")));
    lines
}

pub fn lines(demo: &Demo) -> Vec<String> {
    let network = match demo.lab {
        LabKind::Namespaces => "a veth pair between two private network namespaces",
        LabKind::Loopback => "loopback",
    };
    let mut lines = vec![format!("All of this ran on this machine, over {network}.")];
    for (chapter, number) in demo.chapters.iter().zip(1..) {
        lines.extend(chapter_lines(number, chapter));
    }
    lines.push(String::new());
    if let Some(path) = &demo.report {
        lines.push(format!("The charts are in {path}."));
    }
    lines.push("On your own network: `shortwire ping --ssh HOST --ssh-copy`.".into());
    lines
}
