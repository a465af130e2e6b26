//! The text of an experiment's file, for naming places in it.

use std::fmt::Display;
use std::ops::Range;

use shortwire_base::Error;

/// How much of a line an error quotes.
const QUOTED_CHARS: usize = 80;

pub struct Source<'a> {
    origin: &'a str,
    pub text: String,
    /// Where each line but the first begins.
    line_starts: Vec<usize>,
}

impl<'a> Source<'a> {
    pub fn new(text: &str, origin: &'a str) -> Self {
        // Pasted text has no-break spaces, and old editors end lines with a lone CR. TOML allows
        // neither.
        let text = text
            .replace("\r\n", "\n")
            .replace('\r', "\n")
            .replace('\u{a0}', " ");
        let line_starts = text.match_indices('\n').map(|(at, _)| at + 1).collect();
        Self {
            origin,
            text,
            line_starts,
        }
    }

    fn line_number(&self, span: Range<usize>) -> usize {
        1 + self
            .line_starts
            .partition_point(|&start| start <= span.start)
    }

    /// Such as ``"a.toml", line 3, key `client` ``.
    pub fn place(&self, span: Range<usize>, key: &str) -> String {
        format!(
            "{}, line {}, key `{key}`",
            self.origin,
            self.line_number(span)
        )
    }

    /// The place of a key that is missing.
    pub fn last_line(&self, key: &str) -> String {
        let end = self.text.len().saturating_sub(1);
        self.place(end..end, key)
    }

    pub fn blame(&self, span: Range<usize>, key: &str, problem: impl Display) -> Error {
        Error::invalid(problem.to_string()).at(self.place(span, key))
    }

    pub fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let number = self.line_number(error.span().unwrap_or_default());
        let line = self.text.lines().nth(number - 1).unwrap_or_default();
        let quoted: String = line.trim().chars().take(QUOTED_CHARS).collect();
        let key = match quoted.split_once('=') {
            Some((key, _)) => format!(", key `{}`", key.trim()),
            None => String::new(),
        };
        let problem = error.message().trim_end().replace('\n', ", ");
        Error::invalid(format!(
            "{}, line {number}{key}: {problem}. The line is: {quoted}",
            self.origin
        ))
    }
}
