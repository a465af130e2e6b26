//! Serves the metrics over HTTP, and nothing else.
//!
//! It shares its process with the recorder, so whatever a client sends, it takes a fixed number of
//! threads, a few kilobytes and a few seconds. tiny_http bounds none of those.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use shortwire_base::parameter::METRICS_LISTEN;
use shortwire_base::{Context, Error, Result};

const THREADS: usize = 4;
const MOST_HEAD_BYTES: u64 = 8192;
const PATIENCE: Duration = Duration::from_secs(3);

/// A stream whose reads and writes all end by one moment.
struct Timed {
    stream: TcpStream,
    deadline: Instant,
}

impl Timed {
    /// Setting a timeout of zero fails, which ends the exchange.
    fn time_left(&self) -> Option<Duration> {
        Some(self.deadline.saturating_duration_since(Instant::now()))
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(self.time_left())?;
        self.stream.read(buffer)
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(self.time_left())?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

/// The first line of a request. Its headers are read and ignored, and a body is never read.
fn request_line(client: &mut Timed) -> io::Result<String> {
    let mut lines = BufReader::new(client.take(MOST_HEAD_BYTES)).lines();
    let first = lines.next().transpose()?.unwrap_or_default();
    while lines
        .next()
        .transpose()?
        .is_some_and(|header| !header.is_empty())
    {}
    Ok(first)
}

fn answer(stream: TcpStream, metrics: &impl Fn() -> String) -> io::Result<()> {
    let deadline = Instant::now() + PATIENCE;
    let mut client = Timed { stream, deadline };
    let line = request_line(&mut client)?;
    let mut words = line.split([' ', '?']);
    let method = words.next();
    let (status, text) = match (method, words.next()) {
        (Some("GET" | "HEAD"), Some("/metrics")) => ("200 OK", metrics()),
        (Some("GET" | "HEAD"), _) => ("404 Not Found", "The metrics are at /metrics.\n".into()),
        _ => (
            "405 Method Not Allowed",
            "Only GET and HEAD are served.\n".into(),
        ),
    };
    let head = [
        &format!("HTTP/1.1 {status}"),
        "Content-Type: text/plain; version=0.0.4; charset=utf-8",
        &format!("Content-Length: {}", text.len()),
        "Allow: GET, HEAD",
        "Connection: close",
    ];
    let body = if method == Some("HEAD") { "" } else { &text };
    client.write_all(format!("{}\r\n\r\n{body}", head.join("\r\n")).as_bytes())
}

/// Answers until the process ends. It returns the address with the port that it got.
pub fn serve(
    address: SocketAddr,
    metrics: impl Fn() -> String + Send + Sync + 'static,
) -> Result<SocketAddr> {
    let listener = TcpListener::bind(address).map_err(|cause| {
        let fix = format!("Give {METRICS_LISTEN} an address of this host, and a free port.");
        Error::cannot(format_args!("listen on {address}"), &cause, &fix)
    })?;
    let bound = listener.local_addr().doing("listen")?;
    let shared = Arc::new((listener, metrics));
    for _ in 0..THREADS {
        let shared = Arc::clone(&shared);
        let work = move || {
            let (listener, metrics) = &*shared;
            for stream in listener.incoming() {
                match stream {
                    // A scraper that has gone will ask again.
                    Ok(stream) => drop(answer(stream, metrics)),
                    // The host may be out of descriptors or memory for a while.
                    Err(_) => thread::sleep(PATIENCE),
                }
            }
        };
        let thread = thread::Builder::new().name("sw-metrics".into());
        thread.spawn(work).doing("start a thread")?;
    }
    Ok(bound)
}
