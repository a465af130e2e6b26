//! Moving whole Ethernet frames.

use std::io;

use crate::seam::Wait;
use crate::{Reasons, Report};
use shortwire_frame::Frame;

/// The frames that never left.
#[derive(Default)]
pub struct Failures {
    pub counts: Reasons,
    /// A client also needs to know which requests they were.
    pub tokens: Option<Vec<(u64, &'static str)>>,
}

impl Failures {
    #[cold]
    pub fn add(&mut self, token: u64, reason: &'static str) {
        self.counts.add(reason, 1);
        if let Some(tokens) = &mut self.tokens {
            tokens.push((token, reason));
        }
    }
}

/// The sending half of one queue.
pub trait Outlet {
    /// A buffer for the next frame, or the reason that there is none.
    fn space(&mut self) -> Result<&mut [u8], &'static str>;

    /// Queues the first `len` bytes of the last [`Self::space`].
    fn commit(&mut self, len: usize, token: u64);
}

pub trait Wire {
    type Outlet: Outlet;

    /// Gives up the last batch and fetches the next, of `most` frames at most.
    fn fetch(&mut self, most: usize, wait: Wait, failures: &mut Failures) -> io::Result<bool>;

    /// Visits each frame of the batch, with the outlet of the queue that it came in on.
    fn visit(&mut self, visit: impl FnMut(Frame<'_>, &mut Self::Outlet));

    fn outlet(&mut self, flow: usize) -> &mut Self::Outlet;

    fn flush(&mut self, failures: &mut Failures);

    /// The longest IP packet that can be sent and received.
    fn mtu(&self) -> usize;

    /// Adds what only the wire knows.
    fn describe(&mut self, report: &mut Report);
}
