//! What `accelerate` did with a program's sockets.

use shortwire_model::accelerate::{Acceleration, Socket};
use shortwire_model::units::show_count;

use super::{fact, headings, labelled, quantity, table};

const MOST_ROWS: usize = 24;

fn name(socket: &Socket) -> String {
    match socket.peer {
        Some(peer) => format!("{} to {peer}", socket.address),
        None => socket.address.to_string(),
    }
}

fn row(socket: &Socket) -> Vec<String> {
    let uncounted = if socket.was_accelerated() {
        "the rest"
    } else {
        "all"
    };
    vec![
        name(socket),
        show_count(socket.received),
        show_count(socket.sent),
        socket.through_kernel.map_or(uncounted.into(), show_count),
        show_count(socket.drops),
    ]
}

/// Each reason once, after the sockets that it is about.
fn reasons(sockets: &[Socket]) -> Vec<String> {
    let mut reasons: Vec<(&str, Vec<String>)> = Vec::new();
    for socket in sockets {
        let Some(why) = socket.why_not.as_deref() else {
            continue;
        };
        let name = name(socket);
        match reasons.iter_mut().find(|(known, _)| *known == why) {
            Some((_, names)) if names.contains(&name) => {}
            Some((_, names)) => names.push(name),
            None => reasons.push((why, vec![name])),
        }
    }
    let sentences = reasons
        .iter()
        .map(|(why, names)| format!("{}: {why}.", names.join(", ")));
    sentences
        .flat_map(|sentence| labelled("Kernel", sentence))
        .collect()
}

pub fn summary(acceleration: &Acceleration) -> String {
    let Acceleration {
        program, sockets, ..
    } = acceleration;
    let total = |count: fn(&Socket) -> u64| {
        show_count(sockets.iter().map(count).fold(0, u64::saturating_add))
    };
    match sockets
        .iter()
        .filter(|socket| socket.was_accelerated())
        .count()
    {
        0 => format!("{program} was not accelerated."),
        count => format!(
            "{program} received {} datagrams and sent {} past the kernel, on {}.",
            total(|socket| socket.received),
            total(|socket| socket.sent),
            quantity(count, "socket")
        ),
    }
}

pub fn lines(acceleration: &Acceleration) -> Vec<String> {
    let Acceleration {
        interface,
        xdp_mode,
        sockets,
        ..
    } = acceleration;
    let queues = quantity(acceleration.queues as usize, "queue");
    let copying = if acceleration.zero_copy {
        "zero-copy"
    } else {
        "copy mode"
    };
    let spinning = if acceleration.spin { ", spinning" } else { "" };
    let mut lines = vec![fact(
        "Interface",
        format!("{interface}, {queues}, {xdp_mode} XDP, {copying}{spinning}"),
    )];
    let (shown, others) = sockets.split_at(sockets.len().min(MOST_ROWS));
    if !shown.is_empty() {
        let mut rows = vec![headings(&[
            "Socket",
            "Received",
            "Sent",
            "Through kernel",
            "Drops",
        ])];
        rows.extend(shown.iter().map(row));
        lines.push(String::new());
        lines.extend(table(&rows));
        if !others.is_empty() {
            lines.push(format!(
                "and {} with less traffic",
                quantity(others.len(), "socket")
            ));
        }
        lines.push(String::new());
    }
    lines.extend(reasons(shown));
    let bad_frames = sockets
        .iter()
        .map(|socket| socket.bad_frames)
        .fold(0, u64::saturating_add);
    if bad_frames > 0 {
        let count = show_count(bad_frames);
        lines.extend(labelled(
            "Bad frames",
            format!("{count} had a wrong checksum, length or source."),
        ));
    }
    lines.extend(labelled("Result", summary(acceleration)));
    lines
}
