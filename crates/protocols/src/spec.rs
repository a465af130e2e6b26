//! From what the user gave to a protocol's own checked settings, and from those to a codec.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use shortwire_base::parameter::{
    DNSSEC, EDNS, EDNS_SIZE, PROTOCOL, Parameter, REPLY_SIZE, SIZE, TCP, TLS, VALUE_SIZE,
};
use shortwire_base::{Error, Result, require};
use shortwire_model::ParseError;
use shortwire_model::names::Transport;

use crate::cache::Mix;
use crate::dns::Queries;
use crate::{Codec, Inputs, Protocol, ProtocolSpec, Sizes, native};

/// A server's workers get their share by a hash of the source port, so it takes many to reach all.
pub(crate) const MANY_PORTS: usize = 256;
/// Unbound takes 10 connections by default, and leaves the next ones waiting.
pub(crate) const FEW_CONNECTIONS: usize = 8;

/// What is true of a protocol, whatever its requests say.
#[derive(Clone, Copy, Debug)]
pub struct Facts {
    pub port: u16,
    /// The inputs that it uses. Any other is refused before [`Spec::new`] is called.
    pub takes: &'static [Parameter],
    /// How many flows a load has by default. `None` where it doesn't run over that transport.
    pub udp_flows: Option<usize>,
    pub tcp_flows: Option<usize>,
    /// The protocol in which our own server can answer its requests.
    pub served_as: Option<Protocol>,
}

impl Facts {
    pub fn default_flows(&self, transport: Transport) -> Option<usize> {
        match transport {
            Transport::Udp => self.udp_flows,
            Transport::Tcp => self.tcp_flows,
        }
    }
}

/// What a codec has to know of its run.
#[derive(Clone, Copy, Debug)]
pub struct Context {
    pub transport: Transport,
    /// Whether requests and replies are those of [`crate::session::http2`].
    pub is_http: bool,
    /// One request in this many asks for the server's own time, where the protocol can.
    pub timed_every: u64,
}

pub trait Spec: Sized {
    const FACTS: Facts;
    type Codec: Codec + 'static;

    fn new(inputs: Inputs) -> Result<Self>;

    /// Each worker has its own, with its own session and ids.
    fn codec(&self, context: Context) -> Self::Codec;

    fn sizes(&self) -> Option<Sizes> {
        None
    }
}

/// A function that is generic over the codec, which a closure can't be.
pub trait WithCodec {
    type Output;

    fn call<C: Codec + 'static>(self, codec: C) -> Self::Output;
}

struct Boxing;

impl WithCodec for Boxing {
    type Output = Box<dyn Codec>;

    fn call<C: Codec + 'static>(self, codec: C) -> Self::Output {
        Box::new(codec)
    }
}

fn needs_another_protocol(parameter: Parameter) -> Error {
    let users = Protocol::ALL
        .iter()
        .filter(|protocol| protocol.facts().takes.contains(&parameter));
    let names: Vec<&str> = users.map(|protocol| protocol.name()).collect();
    let names = match names.split_last() {
        Some((last, others @ [_, ..])) => format!("{} or {last}", others.join(", ")),
        _ => names.concat(),
    };
    Error::invalid(if parameter == EDNS {
        format!("{EDNS}, {EDNS_SIZE} and {DNSSEC} need {PROTOCOL} {names}.")
    } else {
        format!("{parameter} needs {PROTOCOL} {names}.")
    })
}

impl ProtocolSpec {
    pub fn new(protocol: Protocol, inputs: Inputs) -> Result<Self> {
        let facts = protocol.facts();
        if let Some(unused) = inputs
            .given()
            .find(|parameter| !facts.takes.contains(parameter))
        {
            require!(
                unused != SIZE || !facts.takes.contains(&VALUE_SIZE),
                "the size of a {protocol} request follows from its value: use {VALUE_SIZE}."
            );
            require!(
                unused != SIZE,
                "the size of a {protocol} request follows from what it asks: drop {SIZE} and \
                 {REPLY_SIZE}."
            );
            return Err(needs_another_protocol(unused));
        }
        require!(
            facts.default_flows(inputs.transport).is_some(),
            "NTP, RADIUS and SNMP run over UDP: drop {TCP} and {TLS}."
        );
        protocol.read_inputs(inputs)
    }

    /// Set for DNS.
    pub fn queries(&self) -> Option<&Arc<Queries>> {
        match self {
            Self::Dns(dns) => Some(&dns.queries),
            _ => None,
        }
    }

    /// Set for Redis and memcached.
    pub fn mix(&self) -> Option<&Mix> {
        match self {
            Self::Redis(redis) => Some(&redis.mix),
            Self::Memcached(memcached) => Some(&memcached.mix),
            _ => None,
        }
    }

    /// For questions outside the packet path.
    pub fn boxed_codec(&self, context: Context) -> Box<dyn Codec> {
        self.with_codec(context, Boxing)
    }
}

impl Default for ProtocolSpec {
    fn default() -> Self {
        Self::Native(native::Spec(Sizes::default()))
    }
}

impl Default for Protocol {
    fn default() -> Self {
        Self::ALL[0]
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Protocol {
    type Err = ParseError;

    fn from_str(text: &str) -> std::result::Result<Self, ParseError> {
        let found = Self::ALL
            .iter()
            .find(|protocol| protocol.name().eq_ignore_ascii_case(text.trim()));
        found.copied().ok_or_else(|| {
            let names: Vec<&str> = Self::ALL.iter().map(|protocol| protocol.name()).collect();
            ParseError(format!("choose one of {}", names.join(", ")))
        })
    }
}
