//! From a host's name to its address.

use std::net::{SocketAddr, ToSocketAddrs};

use shortwire_base::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Family {
    #[default]
    Any,
    V4,
    V6,
}

/// The first address of `host` in `family`.
pub fn resolve(host: &str, port: u16, family: Family) -> Result<SocketAddr> {
    let mut addresses = (host, port).to_socket_addrs().map_err(|cause| {
        Error::cannot(format_args!("resolve {host:?}"), &cause, "Check the spelling, or give an IP address.")
    })?;
    let version = if family == Family::V4 { 4 } else { 6 };
    addresses
        .find(|address| family == Family::Any || address.is_ipv4() == (family == Family::V4))
        .ok_or_else(|| Error::invalid(format!("{host} has no IPv{version} address. Drop --ipv{version}.")))
}
