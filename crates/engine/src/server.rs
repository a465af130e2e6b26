//! Starting and stopping the workers.

use std::any::Any;
use std::net::SocketAddr;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use shortwire_base::{Context, Error, Result};
use shortwire_datapath::{Listen, open};
use shortwire_sys::{cpu, stop::Stop};

use crate::settings::{OnExit, Settings};
use crate::worker::{Details, Worker};
use crate::{Builder, Handler, WorkerStats};

/// A running server. Dropping it stops it.
#[derive(Debug)]
#[must_use = "the server stops when it is dropped"]
pub struct Server {
    address: SocketAddr,
    stop: Stop,
    workers: Vec<JoinHandle<Result<WorkerStats>>>,
}

/// Stops the whole server when one worker ends, however it ends: the port's share of a dead worker
/// would go unanswered without a sign.
struct StopOnExit {
    stop: Stop,
    on_exit: Option<OnExit>,
}

impl Drop for StopOnExit {
    fn drop(&mut self) {
        self.stop.raise();
        if let Some(OnExit(notify)) = &self.on_exit {
            notify();
        }
    }
}

fn panic_error(worker: usize, panic: &(dyn Any + Send)) -> Error {
    let text = panic
        .downcast_ref::<&str>()
        .copied()
        .or(panic.downcast_ref::<String>().map(String::as_str));
    Error::failed(format!(
        "worker {worker} panicked: {}",
        text.unwrap_or("no message")
    ))
}

impl Server {
    /// Begins to set up a server on `address`. `[::]` takes IPv4 too, and port 0 takes any free
    /// port.
    pub fn builder(address: SocketAddr) -> Builder {
        Builder::new(address)
    }

    pub(crate) fn start<H: Handler>(
        settings: &Settings,
        mut make_handler: impl FnMut(usize) -> H,
    ) -> Result<Self> {
        let stop = Stop::new().doing("create the stop signal")?;
        let cpus = settings.cpus()?;
        let listen = Listen {
            address: settings.address,
            cpus,
            steer: settings.steer,
        };
        let mut options = settings.options.clone();
        // A worker that sleeps waits on one socket only.
        options.peer_socket &= settings.spin;
        let (address, openers) = open::listen(&listen, &options, &stop)?;
        let mut server = Self {
            address,
            stop,
            workers: Vec::new(),
        };

        let (ready, readiness) = mpsc::channel();
        for (index, (open, cpu)) in openers.into_iter().zip(listen.cpus).enumerate() {
            let handler = make_handler(index);
            let ready = ready.clone();
            let guard = StopOnExit {
                stop: server.stop.clone(),
                on_exit: settings.on_exit.clone(),
            };
            let Settings {
                spin, max_reply, ..
            } = *settings;
            let work = move || {
                // Declared first, so that it is dropped last however the thread ends.
                let guard = guard;
                if let Some(cpu) = cpu {
                    cpu::pin(cpu).doing(format_args!("pin worker {index} to CPU {cpu}"))?;
                }
                let datapath = open()?;
                let worker = Worker {
                    handler,
                    max_reply,
                    counts: Details {
                        cpu,
                        ..Details::default()
                    },
                };
                // Nobody listens if another worker failed to start.
                let _ = ready.send(());
                drop(ready);
                worker.run(datapath, spin, &guard.stop)
            };
            let thread = thread::Builder::new()
                .name(format!("sw-serve-{index}"))
                .spawn(work);
            server.workers.push(thread.doing("start a worker thread")?);
        }
        drop(ready);
        if readiness.iter().count() < server.workers.len() {
            server.join()?;
        }
        Ok(server)
    }

    /// The address that the server listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Stops the workers, and returns what each one did.
    pub fn stop(self) -> std::result::Result<Vec<WorkerStats>, crate::Error> {
        self.stop.raise();
        self.wait()
    }

    /// Serves until the process ends, or until a worker fails or its handler panics, which stops
    /// them all.
    pub fn wait(mut self) -> std::result::Result<Vec<WorkerStats>, crate::Error> {
        self.join().map_err(crate::Error)
    }

    fn join(&mut self) -> Result<Vec<WorkerStats>> {
        let join = |(index, worker): (usize, JoinHandle<_>)| {
            worker
                .join()
                .unwrap_or_else(|panic| Err(panic_error(index, &*panic)))
        };
        // All are joined before the first error is returned, so that none still holds the port.
        let results: Vec<_> = self.workers.drain(..).enumerate().map(join).collect();
        results.into_iter().collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop.raise();
        // Whoever wants a worker's error calls `stop` or `wait`.
        let _ = self.join();
    }
}
