//! What the requests say, and which protocol client says it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shortwire_base::Result;
use shortwire_datapath::stream::MAX_MESSAGE;
use shortwire_model::names::{Protocol as Name, Transport};

use crate::protocol::{dns, echo, native, ntp, payload, radius, snmp, sockperf};
use crate::{Common, Edns, Login, Oid, Payload, Queries, Secret};
use crate::{refuse, require};

pub const DEFAULT_SIZE: usize = 32;

/// One protocol client, for `with_protocol!` to unpack so that each worker's loop is compiled for its protocol.
/// The services whose servers cost far more than a call share one loop.
pub enum AnyProtocol {
    Native(native::Client),
    Echo(echo::Client),
    Sockperf(sockperf::Client),
    Dns(dns::Client),
    Other(Box<dyn crate::protocol::Protocol>),
}

macro_rules! with_protocol {
    ($any:expr, $protocol:ident => $body:expr) => {
        match $any {
            AnyProtocol::Native($protocol) => $body,
            AnyProtocol::Echo($protocol) => $body,
            AnyProtocol::Sockperf($protocol) => $body,
            AnyProtocol::Dns($protocol) => $body,
            AnyProtocol::Other($protocol) => $body,
        }
    };
}
pub(super) use with_protocol;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Content {
    pub size: Option<usize>,
    pub reply_size: Option<usize>,
    pub queries: Option<Arc<Queries>>,
    pub edns: Option<Edns>,
    /// RADIUS's shared secret, or SNMP's community.
    pub secret: Option<Secret>,
    /// Without one, RADIUS sends Status-Server.
    pub login: Option<Login>,
    pub oids: Vec<Oid>,
    pub payload: Option<Payload>,
}

impl Content {
    /// Returns the sizes of requests and replies, where the protocol lets us choose them.
    pub(super) fn check(&self, common: &Common) -> Result<Option<(usize, usize)>> {
        let (name, is_tcp) = (common.protocol, common.transport == Transport::Tcp);
        refuse(&[
            (self.queries.is_some() && name != Name::Dns, "--queries needs --protocol dns."),
            (
                self.edns.is_some() && name != Name::Dns,
                "--edns, --edns-size and --dnssec need --protocol dns.",
            ),
            (self.login.is_some() && name != Name::Radius, "--user needs --protocol radius."),
            (!self.oids.is_empty() && name != Name::Snmp, "--oid needs --protocol snmp."),
            (self.payload.is_some() && name != Name::Payload, "--payload needs --protocol payload."),
            (
                self.secret.is_some() && !matches!(name, Name::Radius | Name::Snmp),
                "--secret-file needs --protocol radius or snmp.",
            ),
            (
                name == Name::Dns && self.queries.is_none(),
                "--protocol dns needs --queries FILE, with a name and a type on each line.",
            ),
            (
                name == Name::Radius && self.secret.is_none(),
                "--protocol radius needs the shared secret, in --secret-file FILE or in SHORTWIRE_SECRET.",
            ),
            (
                name == Name::Payload && self.payload.is_none(),
                "--protocol payload needs --payload FILE and --id-offset N.",
            ),
            (
                is_tcp && matches!(name, Name::Ntp | Name::Radius | Name::Snmp),
                "NTP, RADIUS and SNMP run over UDP: drop --tcp.",
            ),
            (name == Name::Snmp && self.oids.len() > snmp::MAX_OIDS, "a GET can have 100 OIDs at most."),
        ])?;
        self.login.iter().try_for_each(Login::check)?;
        let smallest = match (name, &self.payload) {
            (Name::Native, _) => native::HEADER,
            (Name::Echo, _) => 1,
            (Name::Sockperf, _) => sockperf::HEADER,
            (_, Some(payload)) => {
                require(self.size.is_none(), || {
                    "a request is as long as its --payload: drop --size.".into()
                })?;
                return payload.check(is_tcp, self.reply_size).map(|()| None);
            }
            _ => {
                let problem = || {
                    format!(
                        "the size of a {name} request follows from what it asks: drop --size and --reply-size."
                    )
                };
                return require(self.size.or(self.reply_size).is_none(), problem).map(|()| None);
            }
        };
        let (size, reply_size) = self.sizes();
        require(reply_size == size || name == Name::Native, || {
            format!("{name} replies are as long as their requests: --reply-size needs --protocol native.")
        })?;
        require(size.min(reply_size) >= smallest, || match name {
            Name::Echo => "--size must be at least 1.".into(),
            _ => format!("a {name} message is at least {smallest} bytes. --protocol echo goes down to 1."),
        })?;
        require(size.max(reply_size) <= MAX_MESSAGE, || {
            "a message can be 1MiB at most over TCP, and 65507 bytes over UDP.".into()
        })?;
        Ok(Some((size, reply_size)))
    }

    fn sizes(&self) -> (usize, usize) {
        let size = self.size.unwrap_or(DEFAULT_SIZE);
        (size, self.reply_size.unwrap_or(size))
    }

    /// Call [`Self::check`] first.
    pub(super) fn protocol(&self, common: &Common, timed_every: u64) -> AnyProtocol {
        let ((size, reply_size), is_tcp) = (self.sizes(), common.transport == Transport::Tcp);
        AnyProtocol::Other(match (common.protocol, self) {
            (_, Self { queries: Some(queries), .. }) => {
                return AnyProtocol::Dns(dns::Client::new(queries.clone(), is_tcp, self.edns));
            }
            (_, Self { payload: Some(payload), .. }) => {
                Box::new(payload::Client::new(payload.clone(), is_tcp.then_some(reply_size)))
            }
            (Name::Radius, Self { secret: Some(secret), .. }) => {
                Box::new(radius::Client::new(secret, self.login.as_ref()))
            }
            (Name::Snmp, _) => Box::new(snmp::Client::new(self.secret.as_ref(), &self.oids)),
            (Name::Ntp, _) => Box::new(ntp::Client::default()),
            (Name::Echo, _) => return AnyProtocol::Echo(echo::Client::new(size)),
            (Name::Sockperf, _) => return AnyProtocol::Sockperf(sockperf::Client::new(size)),
            _ => return AnyProtocol::Native(native::Client::new(size, reply_size, timed_every)),
        })
    }
}
