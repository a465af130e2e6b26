//! The user's own commands.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use shortwire_base::{Context, Error, Result};
use shortwire_sys::{child, stop::Stop};

const KEPT_BYTES: u64 = 4096;
const SHOWN_CHARS: usize = 400;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Script {
    /// What the experiment calls it, such as `setup`.
    pub role: String,
    pub text: String,
    pub environment: Vec<(String, String)>,
}

/// A command that has ended. Dropping it ends what it left running in its process group.
pub struct Ended {
    child: Option<Child>,
    pub succeeded: bool,
    outputs: [File; 2],
}

/// The end of a file.
fn tail(file: &File) -> String {
    let len = file.metadata().map_or(0, |metadata| metadata.len());
    let mut bytes = vec![0; len.min(KEPT_BYTES) as usize];
    let _ = file.read_exact_at(&mut bytes, len.saturating_sub(KEPT_BYTES));
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Ended {
    /// Leaves what it started running.
    pub fn release(mut self) {
        self.child
            .take()
            .iter_mut()
            .for_each(|child| _ = child.wait());
    }

    /// Its last words, to follow a sentence.
    pub fn complaint(&self) -> String {
        let words: Vec<char> = self
            .outputs
            .each_ref()
            .map(tail)
            .join(" ")
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
            .chars()
            .collect();
        match &words[words.len().saturating_sub(SHOWN_CHARS)..] {
            [] => "It printed nothing.".into(),
            last => format!("It printed: {}", last.iter().collect::<String>()),
        }
    }
}

impl Drop for Ended {
    fn drop(&mut self) {
        self.child.take().into_iter().for_each(child::end_group);
    }
}

impl Script {
    /// Its output goes to files, since a server that it leaves running would hold a pipe open.
    pub fn run(&self, limit: Duration, stop: Option<&Stop>) -> Result<Ended> {
        let start = || {
            let outputs = [tempfile::tempfile()?, tempfile::tempfile()?];
            let mut command = Command::new("sh");
            command
                .args(["-c", &self.text])
                .envs(self.environment.clone())
                .process_group(0);
            let child = command
                .stdin(Stdio::null())
                .stdout(outputs[0].try_clone()?)
                .stderr(outputs[1].try_clone()?)
                .spawn()?;
            Ok(Ended {
                child: Some(child),
                succeeded: false,
                outputs,
            })
        };
        let (mut ended, began) = (
            start().doing(format_args!("run the {}", self.role))?,
            Instant::now(),
        );
        loop {
            if let Some(succeeded) = ended
                .child
                .as_ref()
                .map_or(Ok(None), child::peek)
                .doing("wait for a command")?
            {
                ended.succeeded = succeeded;
                return Ok(ended);
            }
            if stop.is_some_and(Stop::is_raised) {
                return Err(Error::interrupted(format!(
                    "the {} was interrupted.",
                    self.role
                )));
            }
            if began.elapsed() > limit {
                return Err(Error::failed(format!(
                    "the {} `{}` did not end within {} s. Start a server in the background, with \
                     &. {}",
                    self.role,
                    self.text,
                    limit.as_secs(),
                    ended.complaint()
                )));
            }
            // Seldom, once it is under way, so as not to disturb what it measures.
            std::thread::sleep(
                (began.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)),
            );
        }
    }

    pub fn must(&self, limit: Duration, stop: Option<&Stop>) -> Result<Ended> {
        let ended = self.run(limit, stop)?;
        if ended.succeeded {
            Ok(ended)
        } else {
            Err(Error::failed(format!(
                "the {} `{}` failed. {}",
                self.role,
                self.text,
                ended.complaint()
            )))
        }
    }

    pub(crate) fn output(&self, stop: &Stop) -> Result<String> {
        Ok(tail(&self.must(Duration::MAX, Some(stop))?.outputs[0]))
    }

    /// The number in its `output`, and the word after that, which may be a unit.
    pub fn score(&self, output: &str) -> Result<(f64, String)> {
        last_number(output).map_err(|problem| {
            Error::failed(format!(
                "`{}` must print one number on its last line, but {problem}.",
                self.text
            ))
        })
    }
}

/// The one number on the last line. Words and a unit around it are fine.
fn last_number(output: &str) -> std::result::Result<(f64, String), String> {
    let line = output
        .lines()
        .map(str::trim)
        .rfind(|line| !line.is_empty())
        .ok_or("it printed nothing")?;
    let words: Vec<&str> = line
        .split(|c: char| c.is_whitespace() || "=:".contains(c))
        .filter(|word| !word.is_empty())
        .collect();
    let number = |at: usize| {
        let word = words[at].trim_start_matches(['\u{feff}', '(', '"']);
        let (digits, unit) =
            word.split_at(word.trim_end_matches(|c: char| !c.is_ascii_digit()).len());
        let unit = if unit.is_empty() {
            words.get(at + 1).unwrap_or(&"")
        } else {
            unit
        };
        digits
            .parse::<f64>()
            .ok()
            .filter(|number| number.is_finite())
            .map(|number| (number, unit.into()))
    };
    match &(0..words.len()).filter_map(number).collect::<Vec<_>>()[..] {
        [score] => Ok(score.clone()),
        _ => Err(format!(
            "that line is {:?}",
            line.chars().take(100).collect::<String>()
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::last_number;

    #[test]
    fn a_score_is_the_one_number_on_the_last_line() {
        for (output, number, unit) in [
            ("12", 12.0, ""),
            ("warming 1\r\n 1.5e3 \r\n\r\n", 1500.0, ""),
            ("p99=0.25ms", 0.25, "ms"),
            ("Rate: -3 k", -3.0, "k"),
        ] {
            assert_eq!(last_number(output), Ok((number, unit.into())));
        }
        assert!(
            ["", "1 2", "1,234", "nan", "inf", "12\ndone"]
                .iter()
                .all(|output| last_number(output).is_err())
        );
    }
}
