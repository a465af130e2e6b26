//! What the user asked of `ping` or `load`.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shortwire_model::latency::Percentile;
use shortwire_model::names::Pacing;
use shortwire_model::prefix::Prefix;
use shortwire_protocols::ProtocolSpec;
use shortwire_protocols::dns::Timing;
use shortwire_protocols::session::Tls;

use crate::Common;

const HTTPS_PORT: u16 = 443;
const DNS_OVER_TLS_PORT: u16 = 853;

/// When requests are sent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mode {
    /// One in flight, and at most one for each interval.
    Ping { interval: Duration },
    /// A number in flight over all flows. `None` takes the default.
    Window(Option<usize>),
    /// On a schedule, whatever the replies do.
    Rate { per_s: f64, pacing: Pacing },
}

impl Default for Mode {
    fn default() -> Self {
        Self::Window(None)
    }
}

/// What one transaction is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exchange {
    #[default]
    RoundTrip,
    /// A round trip on a TCP connection of its own, handshake included.
    ConnectionPerRequest,
    /// A round trip on a TCP connection that is replaced after this many. None waits for a
    /// handshake.
    RequestsPerConnection(u64),
    /// A request that wants no reply. The server counts those that arrive.
    OneWay,
}

/// Bulk traffic beside the requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Background {
    /// `None` for the run's own target.
    pub to: Option<SocketAddr>,
    /// `None` for as much as the link takes.
    pub bits_per_s: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Config {
    pub common: Common,
    pub mode: Mode,
    pub protocol: ProtocolSpec,
    pub exchange: Exchange,
    pub tls: Option<Tls>,
    pub flows: Option<usize>,
    pub sources: Option<Prefix>,
    pub source_ports: Option<RangeInclusive<u16>>,
    /// The run ends at whichever of these two comes first. With neither it lasts 10 s.
    pub count: Option<u64>,
    pub duration: Option<Duration>,
    pub warmup: Duration,
    pub timeout: Duration,
    pub timestamps: bool,
    pub percentiles: Vec<Percentile>,
    pub dscp: Option<u8>,
    pub multicast_ttl: Option<u8>,
    pub background: Option<Background>,
    /// Where in the query file to start, and how many lines to leave to other generators after
    /// each of ours.
    pub first_query: u64,
    pub queries_between: u64,
    /// The run only asks whether the server answers, so its requests are those of a warm-up.
    pub is_probe: bool,
}

impl Config {
    pub fn is_one_way(&self) -> bool {
        self.exchange == Exchange::OneWay
    }

    pub fn has_connection_per_request(&self) -> bool {
        self.exchange == Exchange::ConnectionPerRequest
    }

    pub fn requests_per_connection(&self) -> Option<u64> {
        match self.exchange {
            Exchange::RequestsPerConnection(requests) => Some(requests),
            _ => None,
        }
    }

    /// Set if the queries are from a capture.
    pub fn timing(&self) -> Option<&Arc<Timing>> {
        self.protocol.queries()?.timing.as_ref()
    }

    /// The target's, if it names none.
    pub fn default_port(&self) -> u16 {
        match (&self.tls, &self.protocol) {
            (Some(Tls { https: Some(_), .. }), _) => HTTPS_PORT,
            (Some(_), ProtocolSpec::Dns(_)) => DNS_OVER_TLS_PORT,
            (_, protocol) => protocol.protocol().facts().port,
        }
    }

    pub fn is_ping(&self) -> bool {
        matches!(self.mode, Mode::Ping { .. })
    }

    pub fn is_paced(&self) -> bool {
        matches!(self.mode, Mode::Rate { .. })
    }
}
