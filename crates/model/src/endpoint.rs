//! A host and port as the user wrote them.

use std::net::Ipv6Addr;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ParseError;

/// `host`, `host:port`, `[v6]:port`, a bare IPv6 address, or `:port`, which leaves the host empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Endpoint {
    pub host: String,
    pub port: Option<u16>,
}

fn is_ipv6(text: &str) -> bool {
    text.split('%')
        .next()
        .is_some_and(|address| address.parse::<Ipv6Addr>().is_ok())
}

impl FromStr for Endpoint {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let malformed = || ParseError("write host, host:port or [IPv6 address]:port".into());
        let text = text.trim();
        if text.contains("://") {
            return Err(ParseError(
                "write host or host:port, not a URL. Its other parts have options of their own"
                    .into(),
            ));
        }
        let (host, port) = match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((host, "")) if is_ipv6(host) => (host, None),
            Some((host, rest)) if is_ipv6(host) => {
                (host, Some(rest.strip_prefix(':').ok_or_else(malformed)?))
            }
            None if is_ipv6(text) => (text, None),
            _ => match text.rsplit_once(':') {
                Some((host, port)) => (host, Some(port)),
                None => (text, None),
            },
        };
        let allowed = |c: char| {
            c.is_alphanumeric() || "._-".contains(c) || (is_ipv6(host) && ":%".contains(c))
        };
        if text.is_empty() || !host.chars().all(allowed) {
            return Err(malformed());
        }
        let port = port
            .map(str::parse)
            .transpose()
            .map_err(|_| ParseError("a port is a number up to 65535".into()))?;
        // The resolver would read `4321` as the address 0.0.16.225.
        if port.is_none() && host.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(ParseError(format!(
                "that is only a port: write host:{host}, or :{host} to listen on all addresses"
            )));
        }
        Ok(Self {
            host: host.to_owned(),
            port,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_form_reads() {
        for (text, host, port) in [
            ("db1.example", "db1.example", None),
            (" 192.0.2.1:53 ", "192.0.2.1", Some(53)),
            ("[::1]:9", "::1", Some(9)),
            ("[::1]", "::1", None),
            ("2001:db8::1", "2001:db8::1", None),
            ("[fe80::1%eth0]:9", "fe80::1%eth0", Some(9)),
            (":0", "", Some(0)),
        ] {
            assert_eq!(
                text.parse(),
                Ok(Endpoint {
                    host: host.into(),
                    port
                }),
                "{text}"
            );
        }
        for bad in [
            "",
            "4321",
            "a:70000",
            "a:",
            "[::1",
            "[::1]9",
            "[a]:1",
            "udp://a:1",
            "a b",
            "a\u{1b}[2J",
        ] {
            assert!(bad.parse::<Endpoint>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_socket_address_reads(
            ip in any::<std::net::IpAddr>(),
            port in any::<u16>(),
            junk in "[\\[\\]:%a1.]{0,10}",
        ) {
            let text = std::net::SocketAddr::new(ip, port).to_string();
            prop_assert_eq!(text.parse(), Ok(Endpoint { host: ip.to_string(), port: Some(port) }));
            if let Ok(endpoint) = junk.parse::<Endpoint>() {
                prop_assert!(!endpoint.host.contains('['));
            }
        }
    }
}
