//! A command of the user's that runs its further arguments somewhere else, such as `ip netns exec
//! NAME`.

use std::os::unix::process::CommandExt;
use std::process::Command;

use shortwire_base::parameter::EXEC;
use shortwire_base::{Error, Result};

use super::{Launcher, NO_INPUT};

pub struct Exec {
    line: String,
    words: Vec<String>,
}

impl Exec {
    pub fn new(line: &str) -> Result<Self> {
        let words = shlex::split(line)
            .filter(|words| !words.is_empty())
            .ok_or_else(|| {
                Error::invalid(format!(
                    "{EXEC} needs a command whose quotes are closed, as in 'ip netns exec NAME'."
                ))
            })?;
        Ok(Self {
            line: line.trim().into(),
            words,
        })
    }
}

impl Launcher for Exec {
    fn name(&self) -> &str {
        &self.line
    }

    fn command(&self, script: &str, _: bool) -> Result<Command> {
        let mut command = Command::new(&self.words[0]);
        // In a process group of its own, the agent goes on answering while we handle Ctrl-C.
        command
            .args(&self.words[1..])
            .args(["sh", "-c", script])
            .process_group(0);
        Ok(command)
    }

    fn explain(&self, status: Option<i32>, complaint: &str) -> Option<String> {
        let saw_no_input = complaint.is_empty() && status == Some(NO_INPUT);
        saw_no_input.then(|| {
            format!(
                "`{}` ended at once. It must pass its input on, as with -i.",
                self.line
            )
        })
    }

    fn may_share_files(&self) -> bool {
        true
    }
}
