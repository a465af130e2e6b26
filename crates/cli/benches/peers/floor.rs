//! The floor of a row: what its bed does with a bare C loop in place of our code.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use shortwire_testbed::{Finished, Process, SERVER_IP};

use crate::contestant::{Contestant, PORT, Reading, number_after};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("floor");
    let sources = ["main", "sockets", "frames"]
        .map(|name| format!("{}/benches/floor/{name}.c", env!("CARGO_MANIFEST_DIR")));
    let line = format!(
        "cc -O2 -Wall -Wextra -Werror -o {} {}",
        program.display(),
        sources.join(" ")
    );
    Process::spawn(&line).finish().expect_status(0);
    program
});

fn read(finished: &Finished) -> Option<Reading> {
    let received = number_after(&finished.stdout, "received")?;
    Some(Reading {
        p50_ns: number_after(&finished.stdout, "p50_ns")?,
        per_s: number_after(&finished.stdout, "per_s")?,
        sent: received,
        received,
    })
}

/// `datapaths` are the client's and the server's.
fn floor(
    [client, server]: [&str; 2],
    waiting: &str,
    size: usize,
    flows: usize,
    window: usize,
) -> Contestant {
    let line = |datapath| {
        format!(
            "{} {datapath} {SERVER_IP} {PORT} {waiting} {size}",
            PROGRAM.display()
        )
    };
    Contestant {
        name: format!("floor, {client} to {server}, {waiting}, {flows} flows"),
        is_reference: false,
        threaded_napi: false,
        dns_program: None,
        floor: None,
        server: line(server),
        client: format!("{} SECONDS {flows} {window}", line(client)),
        read,
    }
}

impl Contestant {
    /// `waiting` is `spin` or `block`.
    pub fn above_round_trip(self, datapaths: [&str; 2], waiting: &str) -> Self {
        Self {
            floor: Some(floor(datapaths, waiting, 32, 1, 1).into()),
            ..self
        }
    }

    /// Flows make a difference only on sockets.
    pub fn below_rate(self, datapaths: [&str; 2], flows: usize) -> Self {
        let mut floor = floor(datapaths, "spin", 100, flows, 128);
        floor.threaded_napi = self.threaded_napi;
        Self {
            floor: Some(floor.into()),
            ..self
        }
    }
}
