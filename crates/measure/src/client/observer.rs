//! Lets `explain` look at each round trip of a ping, and act between two of them.

use shortwire_base::Result;
use shortwire_datapath::Stamps;
use shortwire_datapath::seam::Requester;

use super::machine::Observations;

/// One counted request, on `CLOCK_MONOTONIC`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trip {
    pub sent_ns: u64,
    /// `None` if it was lost or never left.
    pub received_ns: Option<u64>,
    /// What the server says that it spent on it.
    pub server_time_ns: Option<u64>,
    pub stamps: Stamps,
}

/// It is called on the worker's thread, and only while nothing is in flight.
pub trait Observer: Send {
    fn connected(&mut self, source_port: Option<u16>) -> Result<()>;

    /// The ping has moved on to another source port, for fresh ids or on a new connection.
    fn moved(&mut self, source_port: Option<u16>) -> Result<()>;

    /// Comes before each counted request, and says whether the socket is to stamp it.
    fn before(&mut self) -> Result<bool>;

    fn after(&mut self, trip: &Trip);
}

/// The worker's side of it.
pub struct Observed<'a> {
    observer: &'a mut dyn Observer,
    flow: usize,
    /// It also changes when a connection is made again.
    source_port: Option<u16>,
    is_stamping: bool,
    is_prepared: bool,
    sent_ns: Option<u64>,
}

impl<'a> Observed<'a> {
    pub fn new(observer: &'a mut dyn Observer, datapath: &impl Requester) -> Result<Self> {
        let source_port = datapath.source_port(0);
        observer.connected(source_port)?;
        Ok(Self {
            observer,
            flow: 0,
            source_port,
            is_stamping: false,
            is_prepared: false,
            sent_ns: None,
        })
    }

    pub fn note_departure(&mut self, sent_ns: u64) {
        self.sent_ns = Some(sent_ns);
        self.is_prepared = false;
    }

    /// Hands over the last request, whose fate is known by now.
    pub fn settle(&mut self, datapath: &mut impl Requester, seen: &Observations) {
        if let Some(sent_ns) = self.sent_ns.take() {
            self.observer.after(&Trip {
                sent_ns,
                received_ns: seen.last_received_ns.filter(|&ns| ns > sent_ns),
                server_time_ns: seen.last_server_time_ns,
                stamps: if self.is_stamping {
                    datapath.take_stamps(self.flow)
                } else {
                    Stamps::default()
                },
            });
        }
    }

    /// Gets ready for the next request, unless that is done already.
    pub fn prepare(&mut self, datapath: &mut impl Requester, flow: usize) -> Result<()> {
        let source_port = datapath.source_port(flow);
        if source_port != self.source_port {
            if self.is_stamping {
                datapath
                    .set_stamping(self.flow, false)
                    .and(datapath.set_stamping(flow, true))?;
            }
            self.flow = flow;
            self.source_port = source_port;
            self.observer.moved(source_port)?;
        }
        if self.is_prepared {
            return Ok(());
        }
        self.is_prepared = true;
        let wants_stamps = self.observer.before()?;
        if wants_stamps != self.is_stamping {
            self.is_stamping = wants_stamps;
            datapath.set_stamping(flow, wants_stamps)?;
        }
        Ok(())
    }
}
