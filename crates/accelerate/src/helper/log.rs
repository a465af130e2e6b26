//! What the helper tells the user: changes as they happen, and each socket's counts at the end.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use shortwire_model::accelerate::Socket;

const MOST_NOTICES: usize = 100;
const MOST_ROWS: usize = 1000;

#[derive(Default)]
pub struct Log {
    /// A full pipe on stderr must not keep the helper from watching the firewall.
    writer: Option<(Sender<String>, JoinHandle<()>)>,
    said: HashSet<String>,
    rows: Vec<Socket>,
    rows_left_out: usize,
}

impl Log {
    pub fn start(&mut self, say: fn(&str)) {
        let (sender, lines) = mpsc::channel::<String>();
        self.writer = Some((
            sender,
            thread::spawn(move || lines.iter().for_each(|line| say(&line))),
        ));
    }

    /// Each is said once.
    pub fn notice(&mut self, line: String) {
        if let Some((sender, _)) = &self.writer
            && self.said.len() < MOST_NOTICES
            && self.said.insert(line.clone())
        {
            let _ = sender.send(format!("shortwire: {line}"));
        }
    }

    fn keep_busiest(&mut self) {
        let traffic = |row: &Socket| (row.received.saturating_add(row.sent), row.through_kernel);
        self.rows.sort_by_key(|row| Reverse(traffic(row)));
        self.rows_left_out += self.rows.len().saturating_sub(MOST_ROWS);
        self.rows.truncate(MOST_ROWS);
    }

    pub fn add(&mut self, row: Socket) {
        // A socket that is declined may be shown to us again and again.
        if row.through_kernel.is_some() || row.was_accelerated() || !self.rows.contains(&row) {
            self.rows.push(row);
        }
        if self.rows.len() >= 2 * MOST_ROWS {
            self.keep_busiest();
        }
    }

    /// The rows, and the number of those that were left out.
    pub fn finish(mut self) -> (Vec<Socket>, usize) {
        if let Some((sender, writer)) = self.writer.take() {
            drop(sender);
            let _ = writer.join();
        }
        self.keep_busiest();
        (self.rows, self.rows_left_out)
    }
}
