//! A frame of `top`, fitted to a screen.

use shortwire_model::top::{Cpu, Top};
use shortwire_model::units::{show_count, show_rate};

use super::{printable, table};

fn rate(per_s: Option<f64>) -> String {
    per_s.map_or("-".into(), |per_s| show_count(per_s.round() as u64))
}

fn share(share: Option<f64>) -> String {
    share.map_or("-".into(), |share| {
        format!("{:.0}%", 100.0 * share.max(0.0))
    })
}

fn number(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// A heading and its rows, the busiest first.
fn section<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Vec<String> {
    let mut cells = vec![super::headings(&headings)];
    for row in rows {
        cells.push(row.iter().map(|cell| printable(cell)).collect());
    }
    table(&cells)
}

/// Every CPU's softirq share in at most four lines. Where they don't fit, a cell shows the busiest
/// of several.
fn strip(cpus: &[Cpu], width: usize) -> Vec<String> {
    let cells = 1 << width.saturating_sub(14).clamp(1, 128).ilog2();
    let in_cell = cpus.len().div_ceil(4 * cells).max(1);
    let cell = |group: &[Cpu]| {
        let most = group.iter().filter_map(|cpu| cpu.softirq).reduce(f64::max);
        most.map_or('?', |share| {
            ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][((share * 8.0 + 0.8) as usize).min(8)]
        })
    };
    cpus.chunks(cells * in_cell)
        .map(|line| {
            format!(
                "softirq {:>4}  {}",
                line[0].id,
                line.chunks(in_cell).map(cell).collect::<String>()
            )
        })
        .collect()
}

fn queues(top: &Top) -> Vec<String> {
    let rows = top.queues.iter().map(|queue| {
        [
            queue.interface.clone(),
            queue.index.map_or("all".into(), |index| index.to_string()),
            rate(queue.received_per_s),
            rate(queue.sent_per_s),
            number(queue.irq),
            rate(queue.interrupts_per_s),
            number(queue.cpu),
        ]
    });
    section(
        ["INTERFACE", "QUEUE", "RX/s", "TX/s", "IRQ", "IRQS/s", "CPU"],
        rows,
    )
}

/// What CPUs are sorted by: drops, then the softirq share in steps of 5%, then packets.
fn load(cpu: &Cpu) -> [u64; 3] {
    let softirq_steps = cpu.softirq.map(|share| share * 20.0);
    [cpu.drops_per_s, softirq_steps, cpu.packets_per_s].map(|value| value.unwrap_or(0.0) as u64)
}

fn cpus(top: &Top) -> Vec<String> {
    let mut cpus: Vec<&Cpu> = top.cpus.iter().collect();
    cpus.sort_by_key(|cpu| std::cmp::Reverse(load(cpu)));
    let rows = cpus.into_iter().map(|cpu| {
        [
            cpu.id.to_string(),
            rate(cpu.packets_per_s),
            rate(cpu.drops_per_s),
            share(cpu.softirq),
            share(cpu.busy),
            share(cpu.steal),
        ]
    });
    section(
        ["CPU", "PACKETS/s", "DROPS/s", "SOFTIRQ", "BUSY", "STEAL"],
        rows,
    )
}

fn sockets(top: &Top) -> Vec<String> {
    let rows = top.sockets.iter().map(|socket| {
        let [queued, drops] = if socket.is_accelerated {
            ["accelerated".into(), "unseen".into()]
        } else {
            [show_count(socket.queued), rate(socket.drops_per_s)]
        };
        [
            socket.name.clone(),
            queued,
            drops,
            share(socket.busy_cpus),
            number(socket.process.as_ref()),
        ]
    });
    section(["SOCKET", "QUEUED", "DROPS/s", "CPU", "PROCESS"], rows)
}

fn findings(top: &Top) -> Vec<String> {
    if top.findings.is_empty() {
        return vec!["FINDINGS: none".into()];
    }
    let mut lines = vec!["FINDINGS (`shortwire doctor` has the fixes)".into()];
    for finding in &top.findings {
        let severity = finding.severity.to_string().to_uppercase();
        let line = format!("{severity} {}: {}", finding.id, finding.summary);
        lines.push(printable(&line));
    }
    lines
}

/// The packets lost in a second, by place.
fn losses(top: &Top) -> String {
    let mut places = Vec::new();
    for (name, count) in top.lost.places() {
        if let Some(count @ 1..) = count {
            let per_s = count as f64 * 1e9 / top.duration_ns.unwrap_or(1) as f64;
            places.push(format!("{} {}", name.replace('_', " "), show_rate(per_s)));
        }
    }
    if places.is_empty() {
        "none seen".into()
    } else {
        places.join(", ")
    }
}

/// The lines above the sections.
fn header(top: &Top, width: usize) -> Vec<String> {
    let time = match top.taken_at.as_deref().and_then(|time| time.get(11..19)) {
        Some(time) => format!("  {time} UTC"),
        None => String::new(),
    };
    let traffic = format!(
        "{}{time}  in {}/s  out {}/s",
        top.hostname.as_deref().unwrap_or_default(),
        rate(top.received_per_s),
        rate(top.sent_per_s)
    );
    let mut lines = vec![printable(&traffic), format!("lost/s: {}", losses(top))];
    let mut drops = Vec::new();
    for drop in &top.driver_drops {
        let per_s = rate(drop.drops_per_s);
        drops.push(format!("{} {} {per_s}", drop.interface, drop.counter));
    }
    if !drops.is_empty() {
        lines.push(printable(&format!("in the NICs: {}", drops.join(", "))));
    }
    if top.cpus.len() > 4 {
        lines.extend(strip(&top.cpus, width));
    }
    lines
}

/// How many lines each section gets. They take one each in turn, until `room` is used up.
fn share_height(sections: &[Vec<String>], mut room: usize) -> Vec<usize> {
    let mut heights = vec![0; sections.len()];
    let longest = sections.iter().map(Vec::len).max().unwrap_or(0);
    for _ in 0..longest {
        for (height, section) in heights.iter_mut().zip(sections) {
            if room > 0 && *height < section.len() {
                *height += 1;
                room -= 1;
            }
        }
    }
    heights
}

/// Each line, and whether it is a heading. The sections share the height, and the quietest rows are
/// left out.
pub fn screen(top: &Top, width: usize, height: usize) -> Vec<(String, bool)> {
    let mut lines: Vec<(String, bool)> = header(top, width)
        .into_iter()
        .map(|line| (line, false))
        .collect();
    let sections = [queues(top), cpus(top), sockets(top), findings(top)];
    let heights = share_height(&sections, height.saturating_sub(lines.len()));
    for (section, shown) in sections.into_iter().zip(heights) {
        let hidden = section.len() - shown;
        for (row, mut line) in section.into_iter().take(shown).enumerate() {
            let is_heading = row == 0;
            if is_heading && hidden > 0 {
                line += &format!("  (+{hidden} more)");
            }
            lines.push((line, is_heading));
        }
    }
    lines
        .into_iter()
        .take(height)
        .map(|(line, is_heading)| (line.chars().take(width).collect(), is_heading))
        .collect()
}

#[cfg(test)]
mod tests {
    use shortwire_model::doctor::Finding;
    use shortwire_model::top::{Queue, Socket};

    use super::*;

    #[test]
    fn a_large_host_fits_any_screen_with_its_busiest_cpu_in_view() {
        let cpu = |id| Cpu {
            id,
            softirq: Some(if id == 200 { 1.0 } else { 0.1 }),
            ..Cpu::default()
        };
        let top = Top {
            cpus: (0..256).map(cpu).collect(),
            queues: vec![Queue::default(); 256],
            sockets: vec![
                Socket {
                    process: Some("\u{1b}[2J".into()),
                    ..Socket::default()
                };
                256
            ],
            findings: vec![Finding {
                id: "irqs-stacked".into(),
                ..Finding::default()
            }],
            ..Top::default()
        };
        for (width, height) in [(80, 24), (0, 0), (1, 1), (20, 9), (300, 90)] {
            let lines = screen(&top, width, height);
            assert!(
                lines.len() == height
                    && lines
                        .iter()
                        .all(|(line, _)| line.chars().count() <= width && !line.contains('\u{1b}'))
            );
        }
        let text: Vec<String> = screen(&top, 80, 24)
            .into_iter()
            .map(|(line, _)| line)
            .collect();
        assert_eq!(
            text[5],
            format!("softirq  192  {}█{}", "▁".repeat(8), "▁".repeat(55))
        );
        assert!(
            ["200 ", "INFO irqs-stacked", "SOCKET"]
                .iter()
                .all(|start| text.iter().any(|line| line.starts_with(start))),
            "{text:#?}"
        );
    }
}
