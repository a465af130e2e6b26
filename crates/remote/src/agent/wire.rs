//! Lines in both directions, with heartbeats. Each direction has a thread, so a stuck connection
//! blocks no work.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use shortwire_sys::{poll, stop::Stop};

const HEARTBEATS_PER_PATIENCE: u32 = 10;

pub fn encode(message: &impl Serialize) -> String {
    serde_json::to_string(message).expect("our messages have only text for keys")
}

/// Input that ends with an error after a silence, and at once when `quit` is raised.
pub struct Input {
    pub file: File,
    pub patience: Option<Duration>,
    pub quit: Option<Stop>,
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let began = Instant::now();
        loop {
            let left = self
                .patience
                .map(|patience| patience.saturating_sub(began.elapsed()));
            let sources = [Some(self.file.as_fd()), self.quit.as_ref().map(Stop::as_fd)];
            match poll::wait_readable(sources, left.map(|left| left.as_nanos() as u64))? {
                [_, true] => return Ok(0),
                [true, _] => return self.file.read(buffer),
                _ if left.is_some_and(|left| left.is_zero()) => {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                _ => {}
            }
        }
    }
}

/// The next whole line that is no heartbeat.
pub fn read_line(input: &mut BufReader<Input>) -> io::Result<String> {
    loop {
        let mut line = Vec::new();
        input.read_until(b'\n', &mut line)?;
        match line.pop() {
            Some(b'\n') if line.is_empty() => {}
            Some(b'\n') => {
                return Ok(String::from_utf8(line).unwrap_or_else(|error| {
                    String::from_utf8_lossy(error.as_bytes()).into_owned()
                }));
            }
            _ => return Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

/// Writes what is sent to the returned channel, and closes `out` once that is dropped.
pub fn start_writer(mut out: File, patience: Option<Duration>) -> io::Result<Sender<String>> {
    let (sender, lines) = channel::<String>();
    let pause = patience.map_or(Duration::MAX, |patience| patience / HEARTBEATS_PER_PATIENCE);
    let write = move || loop {
        let line = match lines.recv_timeout(pause) {
            Err(RecvTimeoutError::Disconnected) => return,
            other => other.unwrap_or_default(),
        };
        // The reader notices the end too, and says so.
        if out.write_all((line + "\n").as_bytes()).is_err() {
            return;
        }
    };
    thread::Builder::new()
        .name("sw-write".into())
        .spawn(write)
        .map(|_| sender)
}
