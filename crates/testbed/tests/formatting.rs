//! Finds code that rustfmt gives up on.
//!
//! If an expression does not fit, rustfmt leaves it as it is and says nothing, so its `--check`
//! passes. This test adds a space after each `(` and `{`, and sees whether rustfmt removes it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use proc_macro2::{Delimiter, LineColumn, TokenStream, TokenTree};

/// These can come before a `!` that negates, as in `if !(a && b)`.
const KEYWORDS: [&str; 7] = ["break", "if", "in", "match", "mut", "return", "while"];

fn is_punct(token: &TokenTree, wanted: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == wanted)
}

/// Whether the group that follows `before` is the body of a macro call, of `macro_rules!` or of an
/// attribute. rustfmt need not format those.
fn is_macro_or_attribute(before: &[TokenTree]) -> bool {
    match before {
        [.., hash] if is_punct(hash, '#') => true,
        [.., hash, bang] if is_punct(hash, '#') && is_punct(bang, '!') => true,
        [.., TokenTree::Ident(name), bang] if is_punct(bang, '!') => {
            !KEYWORDS.iter().any(|keyword| name == keyword)
        }
        [.., TokenTree::Ident(name), bang, _] => name == "macro_rules" && is_punct(bang, '!'),
        _ => false,
    }
}

/// Collects each `(` and `{` that has code after it on its line.
fn find_openings(stream: TokenStream, openings: &mut Vec<LineColumn>) {
    let tokens: Vec<TokenTree> = stream.into_iter().collect();
    // A table that is laid out by hand says so, and ends with its semicolon.
    let mut is_skipped = false;
    for (index, token) in tokens.iter().enumerate() {
        let TokenTree::Group(group) = token else {
            is_skipped &= !is_punct(token, ';');
            continue;
        };
        is_skipped |= group.stream().to_string().replace(' ', "") == "rustfmt::skip";
        if is_skipped || is_macro_or_attribute(&tokens[..index]) {
            continue;
        }
        let opening = group.span_open().start();
        let next = match group.stream().into_iter().next() {
            Some(first) => first.span(),
            None => group.span_close(),
        };
        if group.delimiter() != Delimiter::Bracket && next.start().line == opening.line {
            openings.push(opening);
        }
        find_openings(group.stream(), openings);
    }
}

fn disturb(path: &Path, source: &str) -> String {
    let stream = source
        .parse()
        .unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let mut openings = Vec::new();
    find_openings(stream, &mut openings);
    // Columns count characters. Going backwards keeps those of the earlier openings valid.
    let mut lines: Vec<Vec<char>> = source
        .split_inclusive('\n')
        .map(|line| line.chars().collect())
        .collect();
    for opening in openings.iter().rev() {
        lines[opening.line - 1].insert(opening.column + 1, ' ');
    }
    lines.into_iter().flatten().collect()
}

/// The first line of each run of lines that differ, counted from 1.
fn differing_lines(expected: &str, actual: &str) -> Vec<usize> {
    let expected: Vec<&str> = expected.lines().collect();
    let actual: Vec<&str> = actual.lines().collect();
    let differing: BTreeSet<usize> = (1..=expected.len().max(actual.len()))
        .filter(|line| expected.get(line - 1) != actual.get(line - 1))
        .collect();
    let mut starts: Vec<usize> = differing
        .iter()
        .copied()
        .filter(|line| !differing.contains(&(line - 1)))
        .collect();
    if expected.len() != actual.len() {
        // The lines after the first difference may be out of step.
        starts.truncate(1);
    }
    starts
}

/// Returns `FILE:LINE` for each place that rustfmt leaves alone. `files` are relative to `root`,
/// and must include their modules. Lines are those of the formatted file.
fn find_unformatted(root: &Path, files: &[PathBuf]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let plain = folder.path().join("plain");
    let disturbed = folder.path().join("disturbed");
    // An empty configuration hides any that the user has.
    fs::write(folder.path().join("rustfmt.toml"), "").unwrap();

    let mut rustfmt = Command::new("rustfmt");
    rustfmt.args(["--edition", "2024"]);
    for file in files {
        let source = fs::read_to_string(root.join(file)).unwrap();
        for (tree, text) in [(&disturbed, disturb(file, &source)), (&plain, source)] {
            let copy = tree.join(file);
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            fs::write(&copy, text).unwrap();
            rustfmt.arg(copy);
        }
    }
    let output = rustfmt.output().expect("rustfmt is installed");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "rustfmt failed:\n{errors}");

    let mut places = Vec::new();
    for file in files {
        let expected = fs::read_to_string(plain.join(file)).unwrap();
        let actual = fs::read_to_string(disturbed.join(file)).unwrap();
        for line in differing_lines(&expected, &actual) {
            places.push(format!("{}:{line}", file.display()));
        }
    }
    places
}

/// Collects the Rust files under `folder`, as paths relative to `root`.
fn find_sources(root: &Path, folder: &Path, files: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(root.join(folder)).unwrap() {
        let entry = entry.unwrap();
        let path = folder.join(entry.file_name());
        if entry.file_type().unwrap().is_dir() {
            find_sources(root, &path, files);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
}

#[test]
fn rustfmt_gives_up_nowhere() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let mut files = Vec::new();
    for folder in ["crates", "fuzz/src"] {
        find_sources(&root, Path::new(folder), &mut files);
    }
    files.sort();
    assert!(!files.is_empty());
    let places = find_unformatted(&root, &files);
    assert!(
        places.is_empty(),
        "rustfmt gives up on the code at these places. Break a long string there, or move a part \
         of the expression into a variable.\n{}",
        places.join("\n")
    );
}

fn find_unformatted_in(source: &str) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("planted.rs"), source).unwrap();
    find_unformatted(folder.path(), &["planted.rs".into()])
}

#[test]
fn a_planted_expression_that_does_not_fit_is_found() {
    let source = |length: usize| {
        let text = "é".repeat(length);
        format!(
            "fn main() {{
    let fine = first(1);
    if !(items.iter().map(|item| item.join(\"{text}\")).any(is_good)) {{
        second(2);
    }}
}}
"
        )
    };
    assert_eq!(find_unformatted_in(&source(120)), ["planted.rs:3"]);
    assert_eq!(find_unformatted_in(&source(5)), [""; 0]);
}

#[test]
fn macros_attributes_strings_and_comments_are_left_alone() {
    let source = r#"#![cfg_attr(a, b(c => d))]
/// Text (in brackets).
#[odd(a => (b))]
fn main() {
    html! { p { (text) } }
    let text = "(a) {b}"; // (c)
}
macro_rules! twice {
    ($($a:tt)*) => { ($($a)* => $($a)*) };
}
"#;
    assert_eq!(find_unformatted_in(source), [""; 0]);
}
