//! Waiting for what the kernel takes back from an ended process in the background.

use std::time::{Duration, Instant};
use std::{io, thread};

const PAUSE: Duration = Duration::from_millis(5);

/// Repeats `take` while it fails with the error number `taken`, for up to `patience`.
pub fn wait_for<T>(
    taken: i32,
    patience: Duration,
    mut take: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let started = Instant::now();
    loop {
        match take() {
            Err(error) if error.raw_os_error() == Some(taken) && started.elapsed() < patience => {
                thread::sleep(PAUSE)
            }
            result => return result,
        }
    }
}
