//! The user's own commands.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use shortwire_base::{Context, Error, Result};
use shortwire_sys::{child, stop::Stop};

const KEPT_BYTES: u64 = 4096;
const SHOWN_CHARS: usize = 400;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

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
    stdout: File,
    stderr: File,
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
        if let Some(mut child) = self.child.take() {
            let _ = child.wait();
        }
    }

    /// A sentence that quotes the end of what it printed.
    pub fn describe_output(&self) -> String {
        let printed = format!("{} {}", tail(&self.stdout), tail(&self.stderr));
        let words: Vec<&str> = printed.split_whitespace().collect();
        let chars: Vec<char> = words.join(" ").chars().collect();
        match &chars[chars.len().saturating_sub(SHOWN_CHARS)..] {
            [] => "It printed nothing.".into(),
            last => format!("It printed: {}", last.iter().collect::<String>()),
        }
    }
}

impl Drop for Ended {
    fn drop(&mut self) {
        if let Some(child) = self.child.take() {
            child::end_group(child);
        }
    }
}

impl Script {
    /// Its output goes to files, since a server that it leaves running would hold a pipe open.
    fn spawn(&self) -> io::Result<Ended> {
        let stdout = tempfile::tempfile()?;
        let stderr = tempfile::tempfile()?;
        let child = Command::new("sh")
            .args(["-c", &self.text])
            .envs(self.environment.clone())
            // A copy that came by SSH has no other name.
            .env("SHORTWIRE", format!("/proc/{}/exe", std::process::id()))
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .spawn()?;
        Ok(Ended {
            child: Some(child),
            succeeded: false,
            stdout,
            stderr,
        })
    }

    pub fn run(&self, limit: Duration, stop: Option<&Stop>) -> Result<Ended> {
        let mut ended = self.spawn().doing(format_args!("run the {}", self.role))?;
        let began = Instant::now();
        loop {
            if let Some(child) = &ended.child
                && let Some(succeeded) = child::peek(child).doing("wait for a command")?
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
                    ended.describe_output()
                )));
            }
            // Poll less often as it goes on, so as not to disturb what it measures.
            std::thread::sleep((began.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        }
    }

    /// As [`Self::run`], but a command that fails is an error.
    pub fn run_checked(&self, limit: Duration, stop: Option<&Stop>) -> Result<Ended> {
        let ended = self.run(limit, stop)?;
        if ended.succeeded {
            Ok(ended)
        } else {
            Err(Error::failed(format!(
                "the {} `{}` failed. {}",
                self.role,
                self.text,
                ended.describe_output()
            )))
        }
    }

    pub(crate) fn output(&self, stop: &Stop) -> Result<String> {
        let ended = self.run_checked(Duration::MAX, Some(stop))?;
        Ok(tail(&ended.stdout))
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
    let mut numbers = Vec::new();
    for (at, word) in words.iter().enumerate() {
        let word = word.trim_start_matches(['\u{feff}', '(', '"']);
        let digits = word.trim_end_matches(|c: char| !c.is_ascii_digit());
        let unit = match &word[digits.len()..] {
            "" => words.get(at + 1).copied().unwrap_or_default(),
            attached => attached,
        };
        if let Ok(number) = digits.parse::<f64>()
            && number.is_finite()
        {
            numbers.push((number, unit));
        }
    }
    if let [(number, unit)] = numbers[..] {
        return Ok((number, unit.into()));
    }
    let shown: String = line.chars().take(100).collect();
    Err(format!("that line is {shown:?}"))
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
