//! All that a user can say about requests, before a protocol has picked what it needs.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shortwire_base::parameter::{
    EDNS, EXPIRY, KEY_PREFIX, KEYS, OID, PASSWORD_FILE, PAYLOAD, PROTOCOL, Parameter, QUERIES,
    REPLY_SIZE, SECRET_FILE, SIZE, USER, VALUE_SIZE, WRITES,
};
use shortwire_base::{Result, require};
use shortwire_datapath::stream::MAX_MESSAGE;
use shortwire_model::names::Transport;

use crate::cache;
use crate::dns::{Edns, Queries};
use crate::payload::Payload;
use crate::snmp::Oid;

pub const DEFAULT_SIZE: usize = 32;

/// A shared secret, a password or a community. It is never shown, and is serialised only for a
/// generator's agent.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret(pub Vec<u8>);

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Secret(..)")
    }
}

#[derive(Clone, Debug, Default)]
pub struct Inputs {
    pub transport: Transport,
    pub size: Option<usize>,
    pub reply_size: Option<usize>,
    pub queries: Option<Arc<Queries>>,
    pub edns: Option<Edns>,
    /// RADIUS's shared secret, SNMP's community, or the password of a cache.
    pub secret: Option<Secret>,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub cache: cache::Wishes,
    pub oids: Vec<Oid>,
    pub payload: Option<Payload>,
}

impl Inputs {
    pub(crate) fn given(&self) -> impl Iterator<Item = Parameter> {
        let all = [
            (QUERIES, self.queries.is_some()),
            (EDNS, self.edns.is_some()),
            (USER, self.user.is_some()),
            (PASSWORD_FILE, self.password.is_some()),
            (WRITES, self.cache.writes.is_some()),
            (KEYS, self.cache.keys.is_some()),
            (KEY_PREFIX, self.cache.key_prefix.is_some()),
            (VALUE_SIZE, self.cache.value_sizes.is_some()),
            (EXPIRY, self.cache.expiry.is_some()),
            (OID, !self.oids.is_empty()),
            (PAYLOAD, self.payload.is_some()),
            (SECRET_FILE, self.secret.is_some()),
            (SIZE, self.size.or(self.reply_size).is_some()),
        ];
        all.into_iter()
            .filter(|(_, is_given)| *is_given)
            .map(|(parameter, _)| parameter)
    }

    pub(crate) fn sizes(&self) -> Result<Sizes> {
        let request = self.size.unwrap_or(DEFAULT_SIZE);
        let reply = self.reply_size.unwrap_or(request);
        check_fits_a_message(request.max(reply))?;
        Ok(Sizes { request, reply })
    }

    /// For a protocol whose replies are as long as its requests.
    pub(crate) fn equal_sizes(&self, name: &str) -> Result<Sizes> {
        let sizes = self.sizes()?;
        require!(
            sizes.reply == sizes.request,
            "{name} replies are as long as their requests: {REPLY_SIZE} needs {PROTOCOL} native."
        );
        Ok(sizes)
    }
}

pub(crate) fn check_fits_a_message(len: usize) -> Result<()> {
    require!(
        len <= MAX_MESSAGE,
        "a message can be 1MiB at most over TCP, and 65507 bytes over UDP."
    );
    Ok(())
}

/// The lengths of a request and of its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sizes {
    pub request: usize,
    pub reply: usize,
}

impl Sizes {
    pub(crate) fn check_holds_header(self, name: &str, header: usize) -> Result<Self> {
        require!(
            self.request.min(self.reply) >= header,
            "a {name} message is at least {header} bytes. {PROTOCOL} echo goes down to 1."
        );
        Ok(self)
    }
}

impl Default for Sizes {
    fn default() -> Self {
        Self {
            request: DEFAULT_SIZE,
            reply: DEFAULT_SIZE,
        }
    }
}
