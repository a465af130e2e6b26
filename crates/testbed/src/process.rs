//! Child processes whose output is kept, and which don't outlive their test.

use std::ffi::OsString;
use std::fs;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::{assert_timing, named_number, wait_for};

/// PATH, with the folders that an ordinary user's lacks.
pub(crate) fn search_path() -> OsString {
    let mut path = std::env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/sbin:/sbin");
    path
}

/// Splits a command line as a shell would, with no expansion.
pub fn words(line: &str) -> Vec<String> {
    shlex::split(line).expect("the quotes are balanced")
}

pub fn command(line: &str) -> Command {
    let words = words(line);
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("PATH", search_path());
    command
}

pub struct Process {
    child: Child,
    line: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

#[derive(Debug)]
pub struct Finished {
    pub line: String,
    /// `None` if a signal ended it.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

fn read(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file.path()).unwrap()).into_owned()
}

impl Process {
    pub fn spawn(line: &str) -> Self {
        let stdout = NamedTempFile::new().unwrap();
        let stderr = NamedTempFile::new().unwrap();
        let mut command = command(line);
        command
            .stdin(Stdio::null())
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap());
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {line}: {error}"));
        Self {
            child,
            line: line.to_owned(),
            stdout,
            stderr,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns once every thread has stopped, which can be milliseconds after the signal.
    pub fn suspend(&self) {
        self.signal(Signal::STOP);
        let stop_or_end = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.child)), stop_or_end).unwrap();
    }

    /// Keeps it stopped for at least this long.
    pub fn freeze(&self, length_ms: u64) {
        self.suspend();
        sleep(Duration::from_millis(length_ms));
        self.signal(Signal::CONT);
    }

    pub fn has_printed(&self, text: &str) -> bool {
        read(&self.stdout).contains(text)
    }

    fn wait_to_find(&mut self, what: &str, find: impl Fn(&str) -> Option<&str>) -> String {
        wait_for(&format!("{what} from {}", self.line), || {
            let has_ended = self.child.try_wait().unwrap().is_some();
            let output = read(&self.stdout) + &read(&self.stderr);
            let found = find(&output).map(String::from);
            assert!(
                found.is_some() || !has_ended,
                "{} ended early:\n{output}",
                self.line
            );
            found
        })
    }

    /// Waits until the process prints `text`, and returns the rest of that line.
    pub fn wait_for_output(&mut self, text: &str) -> String {
        self.wait_to_find(&format!("{text:?}"), |output| {
            let (_, after) = output.split_once(text)?;
            let (rest_of_line, _) = after.split_once('\n')?;
            Some(rest_of_line)
        })
    }

    /// Waits for a client's first line of progress. Its time is 1.0s, or later after a stall.
    pub fn wait_for_progress(&mut self) {
        self.wait_to_find("progress", |output| {
            let (_, after_heading) = output.split_once("trans/s")?;
            after_heading.lines().nth(1)
        });
    }

    /// A number from `/proc/PID/status`, such as `VmHWM` in KiB. `None` once the process has ended.
    pub fn status_field(&self, name: &str) -> Option<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).ok()?;
        named_number(&status, name, ":")
    }

    /// The peak memory in KiB without the program's code, whose size depends on the build.
    pub fn peak_data(&self) -> Option<u64> {
        let peak = self.status_field("VmHWM")?;
        let mapped_files = self.status_field("RssFile")?;
        Some(peak.saturating_sub(mapped_files))
    }

    /// Waits for the end, and returns the most memory that the process held, in KiB.
    pub fn finish_with_peak_memory(self) -> (Finished, u64) {
        self.finish_watching(|process| process.status_field("VmHWM"))
    }

    /// Waits for the end, and returns the highest [`Self::peak_data`].
    pub fn finish_with_peak_data(self) -> (Finished, u64) {
        self.finish_watching(Self::peak_data)
    }

    fn finish_watching(mut self, measure: fn(&Self) -> Option<u64>) -> (Finished, u64) {
        let mut peak = 0;
        wait_for(&self.line.clone(), || {
            peak = peak.max(measure(&self).unwrap_or(0));
            self.child.try_wait().unwrap()
        });
        (self.finish(), peak)
    }

    pub fn finish(mut self) -> Finished {
        let status = wait_for(&self.line, || self.child.try_wait().unwrap());
        self.finished(status.code())
    }

    /// Like [`Self::finish`], for a benchmark: it blocks with no time limit and does not poll.
    pub fn finish_undisturbed(mut self) -> Finished {
        let status = self.child.wait().unwrap();
        self.finished(status.code())
    }

    fn finished(&self, status: Option<i32>) -> Finished {
        Finished {
            line: self.line.clone(),
            status,
            stdout: read(&self.stdout),
            stderr: read(&self.stderr),
        }
    }

    /// Sends SIGINT, and waits for the end.
    pub fn interrupt(self) -> Finished {
        self.signal(Signal::INT);
        self.finish()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.is_running() {
            return;
        }
        // SIGTERM first, so that a server can take its own children with it.
        self.signal(Signal::TERM);
        for _ in 0..200 {
            if self.is_running() {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Finished {
    #[track_caller]
    pub fn expect_status(self, status: i32) -> Self {
        assert_eq!(
            self.status,
            Some(status),
            "{}\n{}\n{}",
            self.line,
            self.stdout,
            self.stderr
        );
        self
    }

    /// Like [`Self::expect_status`], for a status that follows from a measured time. A signal, a
    /// panic or a mistake in the arguments never does, so those are plain failures.
    #[track_caller]
    pub fn expect_timing_status(self, status: i32) -> Self {
        // Success, a run that failed, and a condition of `--fail-if` that held.
        if let Some(actual @ (0 | 1 | 3)) = self.status {
            assert_timing!(
                actual == status,
                "status {actual}, not {status}: {}\n{}\n{}",
                self.line,
                self.stdout,
                self.stderr
            );
        }
        self.expect_status(status)
    }

    /// The one JSON document that must be all of stdout.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| {
            panic!("{}: {error}\n{}\n{}", self.line, self.stdout, self.stderr)
        })
    }
}
