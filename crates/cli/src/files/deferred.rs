//! A file that grows during a run, and keeps its earlier contents until that run has sent
//! something.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shortwire_base::Result;
use tempfile::SpooledTempFile;

use super::saved::{Destination, say_kept};

const HELD_IN_MEMORY: usize = 1 << 20;

enum State {
    /// What has been written waits here, and the file is as it was.
    Holding(PathBuf, SpooledTempFile),
    Writing(Box<dyn Write + Send>),
}

/// Clones write to the same file.
#[derive(Clone)]
pub struct Deferred {
    pub path: PathBuf,
    has_earlier_contents: bool,
    state: Arc<Mutex<State>>,
}

impl Deferred {
    pub fn prepare(role: &str, path: &Path) -> Result<Self> {
        let destination = Destination::prepare(role, path)?;
        let has_earlier_contents = destination.has_contents();
        let state = match destination {
            Destination::File(real) => State::Holding(real, SpooledTempFile::new(HELD_IN_MEMORY)),
            Destination::Appended(file) => State::Writing(Box::new(file)),
            Destination::Stdout => State::Writing(Box::new(io::stdout())),
        };
        Ok(Self {
            path: path.into(),
            has_earlier_contents,
            state: Arc::new(Mutex::new(state)),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Call it once the run is sure to start. A file with nothing to lose is written from then on.
    pub fn start(&self) -> io::Result<()> {
        if self.has_earlier_contents {
            Ok(())
        } else {
            self.replace()
        }
    }

    /// Gives up the earlier contents.
    pub fn replace(&self) -> io::Result<()> {
        let mut state = self.state();
        if let State::Holding(path, held) = &mut *state {
            let mut file = File::create(path)?;
            held.rewind()?;
            io::copy(held, &mut file)?;
            *state = State::Writing(Box::new(file));
        }
        Ok(())
    }

    pub fn say_if_kept(&self) {
        if matches!(*self.state(), State::Holding(..)) {
            say_kept(&self.path);
        }
    }
}

impl Write for Deferred {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut *self.state() {
            State::Holding(_, held) => held.write(bytes),
            State::Writing(file) => file.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match &mut *self.state() {
            State::Holding(..) => Ok(()),
            State::Writing(file) => file.flush(),
        }
    }
}
