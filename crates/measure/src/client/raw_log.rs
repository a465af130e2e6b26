//! A CSV row for each counted request, written by a thread of its own while the run goes on.

use std::io::{self, BufWriter, Write};
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};

use shortwire_sys::clock;

use super::plan::Plan;
use crate::ledger::{Disposition, Record};

/// A worker hands over this many records at once.
pub const BATCH: usize = 2048;
/// About 50 MB. A worker whose log is further behind waits, since a row must not be lost.
const MAX_WAITING: usize = 256;
const HEADER: &str = "request,flow,due_ns,sent_ns,rtt_ns,outcome,answer";

struct Batch {
    worker: usize,
    origin_ns: u64,
    records: Vec<Record>,
}

impl Batch {
    fn write_rows(&self, plan: &Plan, out: &mut impl Write) -> io::Result<()> {
        let workers = plan.cpus.len() as u64;
        let flows = plan.share(plan.flows as u64, self.worker);
        let first_flow = plan.flows_before(self.worker);
        for record in &self.records {
            // Requests and flows are numbered over the whole run, and not within the worker.
            let request = record.ordinal * workers + self.worker as u64;
            let flow = first_flow + u64::from(record.flow) % flows;
            let due_ns = record.due_ns.saturating_sub(self.origin_ns);
            let sent_ns = record.sent_ns.saturating_sub(self.origin_ns);
            write!(out, "{request},{flow},{due_ns},")?;
            match record.disposition {
                Disposition::Received {
                    rtt_ns,
                    kind,
                    is_refused,
                } => {
                    let outcome = if is_refused { "refused" } else { "received" };
                    let kinds = plan.shape.answer_kinds;
                    let answer = kinds.get(usize::from(kind)).unwrap_or(&"");
                    writeln!(out, "{sent_ns},{rtt_ns},{outcome},{answer}")?;
                }
                Disposition::Lost => writeln!(out, "{sent_ns},,lost,")?,
                Disposition::Unsent => writeln!(out, ",,unsent,")?,
            }
        }
        Ok(())
    }
}

/// A worker's end.
pub struct Feed {
    worker: usize,
    pub origin_ns: u64,
    /// The longest that the worker had to wait for the writer.
    pub longest_wait_ns: u64,
    batches: SyncSender<Batch>,
    spares: Receiver<Vec<Record>>,
}

impl Feed {
    pub fn buffer(&self) -> Vec<Record> {
        self.spares
            .try_recv()
            .unwrap_or_else(|_| Vec::with_capacity(2 * BATCH))
    }

    #[cold]
    pub fn send(&mut self, records: &mut Vec<Record>) {
        let records = std::mem::replace(records, self.buffer());
        let batch = Batch {
            worker: self.worker,
            origin_ns: self.origin_ns,
            records,
        };
        // A writer that has failed has ended the run, and reports why.
        if let Err(TrySendError::Full(batch)) = self.batches.try_send(batch) {
            let began = clock::now_ns();
            let _ = self.batches.send(batch);
            self.longest_wait_ns = self.longest_wait_ns.max(clock::now_ns() - began);
        }
    }
}

pub struct Writer {
    batches: Receiver<Batch>,
    spares: Vec<SyncSender<Vec<Record>>>,
}

impl Writer {
    pub fn new(workers: usize) -> (Self, Vec<Feed>) {
        let (sender, batches) = sync_channel(MAX_WAITING);
        let link = |worker| {
            let (spare_sender, spares) = sync_channel(4);
            let feed = Feed {
                worker,
                origin_ns: 0,
                longest_wait_ns: 0,
                batches: sender.clone(),
                spares,
            };
            (spare_sender, feed)
        };
        let (spares, feeds) = (0..workers).map(link).unzip();
        (Self { batches, spares }, feeds)
    }

    /// Returns once every feed has gone.
    pub fn run(self, plan: &Plan, out: impl Write) -> io::Result<()> {
        let mut out = BufWriter::with_capacity(1 << 16, out);
        writeln!(out, "{HEADER}")?;
        for mut batch in self.batches {
            batch.write_rows(plan, &mut out)?;
            out.flush()?;
            batch.records.clear();
            let _ = self.spares[batch.worker].try_send(batch.records);
        }
        out.flush()
    }
}
