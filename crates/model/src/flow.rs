//! An ntuple rule as text, in the words of `ethtool -N`: `udp4 dst-port 53 queue 2`, or
//! `tcp4 src-ip 192.0.2.7 drop`.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::ParseError;
use crate::snapshot::FlowRule;

fn parse(text: &str) -> Option<FlowRule> {
    let mut words = text.split_whitespace();
    let flow_type = words
        .next()
        .filter(|word| ["udp4", "udp6", "tcp4", "tcp6"].contains(word))?;
    let address = |word: &str| {
        word.parse()
            .ok()
            .filter(|ip: &IpAddr| ip.is_ipv4() == flow_type.ends_with('4'))
    };
    let mut rule = FlowRule {
        flow_type: Some(flow_type.into()),
        ..FlowRule::default()
    };
    loop {
        match (words.next()?, words.next()) {
            ("src-ip", Some(word)) => rule.source = Some(address(word)?),
            ("dst-ip", Some(word)) => rule.destination = Some(address(word)?),
            ("src-port", Some(word)) => rule.source_port = Some(word.parse().ok()?),
            ("dst-port", Some(word)) => rule.destination_port = Some(word.parse().ok()?),
            ("queue", Some(word)) if words.clone().next().is_none() => {
                return Some(FlowRule {
                    queue: Some(word.parse().ok()?),
                    ..rule
                });
            }
            ("drop", None) => return Some(rule),
            _ => return None,
        }
    }
}

impl FromStr for FlowRule {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        parse(text).ok_or_else(|| {
            ParseError(
                "write udp4, udp6, tcp4 or tcp6, any of src-ip, dst-ip, src-port and dst-port, \
                 then `queue N` or `drop`"
                    .into(),
            )
        })
    }
}

impl fmt::Display for FlowRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(flow_type) = &self.flow_type {
            write!(formatter, "{flow_type} ")?;
        }
        if let Some(ip) = self.source {
            write!(formatter, "src-ip {ip} ")?;
        }
        if let Some(ip) = self.destination {
            write!(formatter, "dst-ip {ip} ")?;
        }
        if let Some(port) = self.source_port {
            write!(formatter, "src-port {port} ")?;
        }
        if let Some(port) = self.destination_port {
            write!(formatter, "dst-port {port} ")?;
        }
        match self.queue {
            Some(queue) => write!(formatter, "queue {queue}"),
            None => formatter.write_str("drop"),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_rule_reads_back_and_a_doubtful_one_is_refused() {
        let parse = |text: &str| super::parse(text).map(|rule| rule.to_string());
        assert_eq!(
            parse("udp6  dst-port 53 src-ip 2001:db8:0::1 queue 2").unwrap(),
            "udp6 src-ip 2001:db8::1 dst-port 53 queue 2"
        );
        for bad in [
            "",
            "udp4",
            "udp4 dst-port 53",
            "udp4 src-ip ::1 drop",
            "udp4 drop now",
            "udp4 queue 1 drop",
            "udp4 dst-port 70000 drop",
        ] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }
}
