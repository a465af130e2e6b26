//! Says in words why a run failed.

use shortwire_base::parameter::{COUNT, HTTPS, PROTOCOL, SIZE, TCP, TIMEOUT, TLS};
use shortwire_datapath::Report;
use shortwire_model::Breakdown;
use shortwire_model::run::{Ending, Run};
use shortwire_model::units::{show_count, show_duration};

use super::machine::Account;
use super::plan::Plan;

/// How much of a reply in an unknown protocol is shown.
const SHOWN_BYTES: usize = 24;
/// How a record with a TLS alert starts.
const TLS_ALERT: [u8; 2] = [21, 3];

fn commonest(counts: &Breakdown) -> Option<&str> {
    let (name, _) = counts.iter().max_by_key(|(_, count)| **count)?;
    Some(name)
}

fn in_words(reason: &str) -> String {
    reason.replace('_', " ")
}

fn how_connections_ended(run: &Run) -> String {
    in_words(commonest(&run.connections_closed).unwrap_or("closed"))
}

/// A sentence to append, with the space before it.
fn further(sentence: Option<String>) -> String {
    sentence
        .map(|sentence| format!(" {sentence}"))
        .unwrap_or_default()
}

/// Describes the outage that the run ended in, if it did.
fn last_outage(run: &Run, accounts: &[Account]) -> Option<String> {
    let outages: Vec<_> = accounts
        .iter()
        .filter_map(|account| account.outages.last)
        .collect();
    let duration_ns = outages.iter().map(|outage| outage.duration_ns).max()?;
    let requests: u64 = outages.iter().map(|outage| outage.requests).sum();
    let whose = match outages.len() {
        all if all == accounts.len() => String::new(),
        some => format!(" of {some} of the {} workers", accounts.len()),
    };
    let sign = match commonest(&run.icmp_errors) {
        Some(kind) => format!(" ICMP says \"{}\".", in_words(kind)),
        None => String::new(),
    };
    Some(format!(
        "the run ended in an outage: for the last {}, none of the {} requests{whose} got an \
         answer from {} in time.{sign}",
        show_duration(duration_ns as f64),
        show_count(requests),
        run.target
    ))
}

/// For a run that had replies at first.
fn why_it_broke_off(run: &Run, accounts: &[Account]) -> Option<String> {
    let target = &run.target;
    match run.ended {
        Ending::Disconnected => {
            let again = match commonest(&run.send_errors_by_reason) {
                Some(reason) => format!(", and could not be made again ({})", in_words(reason)),
                None => String::new(),
            };
            let how = how_connections_ended(run);
            Some(format!(
                "the connection to {target} ended in mid-run ({how}){again}."
            ))
        }
        Ending::NoAnswer => Some(format!(
            "{target} stopped taking requests in mid-run, so {COUNT} can't be reached."
        )),
        _ => last_outage(run, accounts),
    }
}

fn another_protocol(run: &Run, plan: &Plan, message: &[u8]) -> String {
    let explanation = plan.codec().explain(message).unwrap_or_else(|| {
        if message.starts_with(&TLS_ALERT) {
            return format!("It is TLS: add {TLS}.");
        }
        let start = &message[..message.len().min(SHOWN_BYTES)];
        format!(
            "It starts with \"{}\". Check {PROTOCOL} and the port.",
            start.escape_ascii()
        )
    });
    format!(
        "what came back is another protocol than {}. {explanation}",
        run.protocol
    )
}

/// A server that expects TLS closes on anything else.
fn or_tls(plan: &Plan) -> String {
    let is_dns = plan.config.protocol.queries().is_some();
    match &plan.config.tls {
        None => format!(", and whether it needs {TLS}"),
        Some(tls) if is_dns && tls.https.is_none() => format!(", and whether it needs {HTTPS}"),
        Some(_) => String::new(),
    }
}

fn icmp_error(kind: &str) -> String {
    let advice = match kind {
        "port_unreachable" => format!(
            "Nothing listens on that UDP port, or a firewall rejects it: start the server, and \
             check the port and {TCP}."
        ),
        "packet_too_big" => format!("Try a smaller {SIZE}."),
        _ => "Check the address, the routes and any firewall on the way.".into(),
    };
    format!("ICMP says \"{}\". {advice}", in_words(kind))
}

/// The strongest sign of why no counted request had a reply.
fn why_no_reply(run: &Run, plan: &Plan, accounts: &[Account], report: &Report) -> String {
    let counts = run.figures.counts;
    let protocol = &run.protocol;
    let timeout = show_duration(plan.timeout_ns as f64);
    let connects_each_time = plan.config.has_connection_per_request();
    let was_answered = accounts.iter().any(|account| account.seen.answered);

    if let Some(fault) = &report.fault {
        return fault.clone();
    }
    if counts.late > 0 {
        let hint = further(plan.codec().lateness_hint());
        return format!(
            "replies came, but only after the timeout of {timeout}. Raise {TIMEOUT}.{hint}"
        );
    }
    if let Some(message) = accounts
        .iter()
        .find_map(|account| account.seen.first_invalid.as_deref())
    {
        return another_protocol(run, plan, message);
    }
    if let Some(kind) = commonest(&run.icmp_errors) {
        return icmp_error(kind);
    }
    if let Some(reason) = commonest(&run.send_errors_by_reason)
        && counts.sent == 0
        && (!plan.is_tcp() || connects_each_time)
    {
        return format!("no request could leave this host ({}).", in_words(reason));
    }
    if connects_each_time && commonest(&run.connections_closed) == Some("timed_out") {
        return format!("no connection had its reply within {timeout}. Raise {TIMEOUT}.");
    }
    if !run.connections_closed.is_empty() && !was_answered {
        let how = how_connections_ended(run);
        let when = if report.cut_replies > 0 {
            " in the middle of a reply"
        } else {
            ""
        };
        return format!(
            "the connection ended ({how}){when}. The server may speak another protocol than \
             {protocol}: check {PROTOCOL}{}.",
            or_tls(plan)
        );
    }
    if run.ended == Ending::Interrupted {
        return "the run was interrupted before the first counted reply.".into();
    }
    if was_answered {
        return "it answered during the warm-up, and then fell silent.".into();
    }
    let hint = further(plan.codec().silence_hint());
    let transport = run.transport.to_string().to_uppercase();
    format!(
        "only silence.{hint} Check that the server runs and speaks {protocol} over {transport}, \
         that no firewall drops the packets, and that {TIMEOUT} is long enough."
    )
}

/// Why the run counts as failed, if it does.
pub fn describe(run: &Run, plan: &Plan, accounts: &[Account], report: &Report) -> Option<String> {
    if let Some(error) = accounts.iter().find_map(|account| account.census_error) {
        return Some(error.into());
    }
    if run.figures.counts.received > 0 {
        return why_it_broke_off(run, accounts);
    }
    Some(format!(
        "no reply from {}: {}",
        run.target,
        why_no_reply(run, plan, accounts, report)
    ))
}
