//! From a host's name to its address.

use std::net::{SocketAddr, ToSocketAddrs};

use shortwire_base::parameter::{IPV4, IPV6, SOURCE};
use shortwire_base::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Family {
    #[default]
    Any,
    V4,
    V6,
}

impl Family {
    fn has(self, address: &SocketAddr) -> bool {
        self == Self::Any || address.is_ipv4() == (self == Self::V4)
    }
}

/// The first address of `host` in `family`.
pub fn resolve(host: &str, port: u16, family: Family) -> Result<SocketAddr> {
    let mut addresses = (host, port).to_socket_addrs().map_err(|cause| {
        Error::cannot(
            format_args!("resolve {host:?}"),
            &cause,
            "Check the spelling, or give an IP address.",
        )
    })?;
    if let Some(address) = addresses.find(|address| family.has(address)) {
        return Ok(address);
    }
    let (version, parameter) = if family == Family::V4 {
        (4, IPV4)
    } else {
        (6, IPV6)
    };
    Err(Error::invalid(format!(
        "{host} has no IPv{version} address. Drop {parameter}, or a {SOURCE} of that family."
    )))
}
