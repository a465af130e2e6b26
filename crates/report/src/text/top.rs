//! A frame of `top`, fitted to a screen.

use shortwire_model::top::{Cpu, DriverDrop, Top};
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
    table(
        &[headings.map(String::from)]
            .into_iter()
            .chain(rows)
            .map(|row| row.map(|cell| printable(&cell)).to_vec())
            .collect::<Vec<_>>(),
    )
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

fn sections(top: &Top) -> [Vec<String>; 4] {
    let queues = top.queues.iter().map(|queue| {
        let [received, sent, interrupts] = [
            queue.received_per_s,
            queue.sent_per_s,
            queue.interrupts_per_s,
        ]
        .map(rate);
        [
            queue.interface.clone(),
            queue.index.map_or("all".into(), |index| index.to_string()),
            received,
            sent,
            number(queue.irq),
            interrupts,
            number(queue.cpu),
        ]
    });
    let mut cpus: Vec<&Cpu> = top.cpus.iter().collect();
    cpus.sort_by_key(|cpu| {
        std::cmp::Reverse(
            [
                cpu.drops_per_s,
                cpu.softirq.map(|share| share * 20.0),
                cpu.packets_per_s,
            ]
            .map(|value| value.unwrap_or(0.0) as u64),
        )
    });
    let cpus = cpus.into_iter().map(|cpu| {
        [
            cpu.id.to_string(),
            rate(cpu.packets_per_s),
            rate(cpu.drops_per_s),
            share(cpu.softirq),
            share(cpu.busy),
            share(cpu.steal),
        ]
    });
    let sockets = top.sockets.iter().map(|socket| {
        [
            socket.name.clone(),
            show_count(socket.queued),
            rate(socket.drops_per_s),
            share(socket.busy_cpus),
            number(socket.process.as_ref()),
        ]
    });
    let findings = top.findings.iter().map(|finding| {
        printable(&format!(
            "{} {}: {}",
            finding.severity.to_string().to_uppercase(),
            finding.id,
            finding.summary
        ))
    });
    [
        section(
            ["INTERFACE", "QUEUE", "RX/s", "TX/s", "IRQ", "IRQS/s", "CPU"],
            queues,
        ),
        section(
            ["CPU", "PACKETS/s", "DROPS/s", "SOFTIRQ", "BUSY", "STEAL"],
            cpus,
        ),
        section(["SOCKET", "QUEUED", "DROPS/s", "CPU", "PROCESS"], sockets),
        [if top.findings.is_empty() {
            "FINDINGS: none"
        } else {
            "FINDINGS (`shortwire doctor` has the fixes)"
        }
        .into()]
        .into_iter()
        .chain(findings)
        .collect(),
    ]
}

/// Each line, and whether it is a heading. The sections share the height, and the quietest rows are
/// left out.
pub fn screen(top: &Top, width: usize, height: usize) -> Vec<(String, bool)> {
    let time = top
        .taken_at
        .as_deref()
        .and_then(|time| time.get(11..19))
        .map(|time| format!("  {time} UTC"))
        .unwrap_or_default();
    let per_s = |count: u64| show_rate(count as f64 * 1e9 / top.duration_ns.unwrap_or(1) as f64);
    let places: Vec<String> = top
        .lost
        .places()
        .into_iter()
        .filter_map(|(name, count)| {
            Some(format!(
                "{} {}",
                name.replace('_', " "),
                per_s(count.filter(|&count| count > 0)?)
            ))
        })
        .collect();
    let mut head = vec![
        printable(&format!(
            "{}{time}  in {}/s  out {}/s",
            top.hostname.as_deref().unwrap_or_default(),
            rate(top.received_per_s),
            rate(top.sent_per_s)
        )),
        format!(
            "lost/s: {}",
            if places.is_empty() {
                "none seen".into()
            } else {
                places.join(", ")
            }
        ),
    ];
    let drop = |drop: &DriverDrop| {
        format!(
            "{} {} {}",
            drop.interface,
            drop.counter,
            rate(drop.drops_per_s)
        )
    };
    let drops: Vec<String> = top.driver_drops.iter().map(drop).collect();
    head.extend(
        (!drops.is_empty()).then(|| printable(&format!("in the NICs: {}", drops.join(", ")))),
    );
    head.extend(
        strip(&top.cpus, width)
            .into_iter()
            .filter(|_| top.cpus.len() > 4),
    );
    let sections = sections(top);
    let (mut shown, mut room) = ([0; 4], height.saturating_sub(head.len()));
    while room > 0
        && shown
            .iter()
            .zip(&sections)
            .any(|(shown, lines)| *shown < lines.len())
    {
        for (shown, _) in shown
            .iter_mut()
            .zip(&sections)
            .filter(|(shown, lines)| **shown < lines.len())
            .take(room)
        {
            (*shown, room) = (*shown + 1, room - 1);
        }
    }
    let mut lines: Vec<(String, bool)> = head.into_iter().map(|line| (line, false)).collect();
    for (section, shown) in sections.into_iter().zip(shown) {
        let hidden = if shown < section.len() {
            format!("  (+{} more)", section.len() - shown)
        } else {
            String::new()
        };
        lines.extend(
            section
                .into_iter()
                .take(shown)
                .enumerate()
                .map(|(row, line)| (if row == 0 { line + &hidden } else { line }, row == 0)),
        );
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
