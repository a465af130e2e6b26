//! The matches and targets of iptables, which both of its backends use.

use super::{Field, Step, Test};

/// From `struct xt_udp`: a range of source ports, one of destination ports, and a bit to invert
/// each.
fn ports(data: &[u8]) -> Option<Vec<Step>> {
    let inverted = *data.get(8)?;
    let port = |at: usize| {
        u16::from_ne_bytes([data[at], data[at + 1]])
            .to_be_bytes()
            .to_vec()
    };
    let range = |side: usize| {
        Step::Test(Test {
            field: Field::Transport(2 * side),
            mask: None,
            low: port(4 * side),
            high: port(4 * side + 2),
            is_inverted: inverted >> side & 1 != 0,
        })
    };
    Some(vec![range(0), range(1)])
}

pub fn of_match((name, data): &(String, Vec<u8>)) -> Vec<Step> {
    match name.as_str() {
        "comment" => Vec::new(),
        "udp" => ports(data).unwrap_or(vec![Step::Unknown]),
        _ => vec![Step::Unknown],
    }
}

pub fn of_target(name: &str) -> Vec<Step> {
    match name {
        "NOTRACK" => Vec::new(),
        "DNAT" | "SNAT" | "REDIRECT" | "MASQUERADE" | "NETMAP" | "TPROXY" => vec![Step::Translate],
        _ => vec![Step::Act],
    }
}
