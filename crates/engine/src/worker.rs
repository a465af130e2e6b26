//! The loop that each worker runs.

use shortwire_base::Result;
use shortwire_datapath::Report;
use shortwire_datapath::seam::{Message, Responder, Wait};
use shortwire_sys::{clock, stop::Stop};

use crate::{Handler, Request, Verdict};

/// A worker's counts in full.
#[doc(hidden)]
#[derive(Clone, Debug, Default)]
pub struct Details {
    pub cpu: Option<usize>,
    pub requests: u64,
    pub request_bytes: u64,
    /// Replies that the handler gave, whether or not they left.
    pub answered: u64,
    pub declined: shortwire_datapath::Reasons,
    pub cpu_ns: Option<u64>,
    pub report: Report,
}

/// What one worker did. Each request that reached it is a reply or a drop.
#[derive(Clone, Debug)]
pub struct WorkerStats(pub(crate) Details);

impl WorkerStats {
    /// The CPU that the worker was pinned to.
    pub fn cpu(&self) -> Option<usize> {
        self.0.cpu
    }

    /// Requests that the handler saw.
    pub fn requests(&self) -> u64 {
        self.0.requests
    }

    /// Replies that left.
    pub fn replies(&self) -> u64 {
        self.0.answered - self.0.report.send_failures.total()
    }

    /// Counts by reason of the packets that got no reply: those that the kernel dropped before the
    /// handler saw them, those that the handler declined, and those whose reply could not be
    /// sent.
    pub fn drops(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let mut drops = self.0.report.receive_drops.clone();
        drops.merge(&self.0.declined);
        drops.merge(&self.0.report.send_failures);
        drops.iter().collect::<Vec<_>>().into_iter()
    }
}

#[doc(hidden)]
pub struct Worker<H> {
    pub handler: H,
    pub max_reply: usize,
    pub counts: Details,
}

impl<H: Handler> Worker<H> {
    /// Gives one request its outcome, and returns the length of the reply to send.
    #[inline(always)]
    fn respond(
        &mut self,
        message: &Message<'_>,
        received_ns: u64,
        reply: &mut [u8],
    ) -> Option<usize> {
        self.counts.requests += 1;
        self.counts.request_bytes += message.payload.len() as u64;
        let reason = match self
            .handler
            .handle(&Request::from_message(message, received_ns), reply)
        {
            Verdict::Reply(len)
                if (len <= message.payload.len() || len <= self.max_reply)
                    && len <= reply.len() =>
            {
                self.counts.answered += 1;
                return Some(len);
            }
            Verdict::Reply(_) => "reply_too_large",
            Verdict::Drop(reason) => reason,
        };
        self.counts.declined.add(reason, 1);
        None
    }

    /// Answers the batch that `datapath` has just received.
    #[inline]
    pub fn answer(&mut self, datapath: &mut impl Responder) {
        let received_ns = clock::now_ns();
        datapath.answer(
            #[inline(always)]
            |message, reply| self.respond(message, received_ns, reply),
        );
    }

    pub(crate) fn run(
        mut self,
        mut datapath: impl Responder,
        spin: bool,
        stop: &Stop,
    ) -> Result<WorkerStats> {
        let wait = if spin { Wait::No } else { Wait::Forever };
        let cpu_at_start = clock::thread_cpu_ns();
        while !stop.is_raised() {
            if datapath.receive(wait)? {
                self.answer(&mut datapath);
                datapath.flush();
            }
        }
        let cpu_ns = Some(clock::thread_cpu_ns() - cpu_at_start);
        Ok(WorkerStats(Details {
            cpu_ns,
            report: datapath.report(),
            ..self.counts
        }))
    }
}
