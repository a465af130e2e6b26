//! /proc/interrupts, read row by row, since it reaches tens of megabytes.

use shortwire_model::snapshot::Irq;

use super::tables::{Lines, cpu_columns};

/// More would make a snapshot of a large host larger than it is useful.
const MOST_COUNTS: usize = 64;

#[derive(Default)]
pub struct Interrupts {
    /// The online CPUs.
    pub cpus: Vec<usize>,
    /// By rising number. Each name has the row's owners, with `, ` between them.
    pub irqs: Vec<Irq>,
}

/// The owners follow the controller and the trigger, which may have any number of words.
fn owners(description: &str) -> String {
    let mut parts = description.trim().split(", ");
    let first = parts
        .next()
        .and_then(|part| part.split_whitespace().next_back());
    first
        .into_iter()
        .chain(parts)
        .collect::<Vec<_>>()
        .join(", ")
}

/// `is_aimed_at` gives the CPUs whose counts an IRQ must keep, however small.
fn row(line: &str, cpus: &[usize], is_aimed_at: &impl Fn(u32) -> Vec<usize>) -> Option<Irq> {
    let (label, rest) = line.split_once(':')?;
    let number = label.trim().parse().ok()?;
    let bytes = rest.as_bytes();
    let mut at = 0;
    let mut counts = Vec::new();
    for &cpu in cpus {
        at += bytes[at..].iter().position(|&byte| byte != b' ')?;
        let digits = bytes[at..]
            .iter()
            .take_while(|byte| byte.is_ascii_digit())
            .count();
        // Most counts are 0, and need no parsing.
        let count: u64 = if bytes[at..at + digits] == *b"0" {
            0
        } else {
            rest[at..at + digits].parse().ok()?
        };
        if count > 0 {
            counts.push((cpu, count));
        }
        at += digits;
    }
    let total = counts
        .iter()
        .fold(0u64, |sum, (_, count)| sum.saturating_add(*count));
    if counts.len() > MOST_COUNTS {
        let aimed = is_aimed_at(number);
        counts.select_nth_unstable_by_key(MOST_COUNTS, |(cpu, count)| {
            std::cmp::Reverse((aimed.contains(cpu), *count))
        });
        counts.truncate(MOST_COUNTS);
    }
    Some(Irq {
        number,
        name: owners(&rest[at..]),
        total,
        counts: counts.into_iter().collect(),
        ..Irq::default()
    })
}

pub fn parse(lines: Lines<'_>, is_aimed_at: impl Fn(u32) -> Vec<usize>) -> Option<Interrupts> {
    let cpus = cpu_columns(&lines.next()?)?;
    let mut irqs: Vec<Irq> = lines
        .filter_map(|line| row(&line, &cpus, &is_aimed_at))
        .collect();
    irqs.sort_by_key(|irq| irq.number);
    irqs.dedup_by_key(|irq| irq.number);
    Some(Interrupts { cpus, irqs })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parsed(text: &str) -> Option<Interrupts> {
        parse(&mut text.lines().map(String::from), |_| Vec::new())
    }

    #[test]
    fn columns_are_the_online_cpus_and_odd_rows_are_left_out() {
        let text = "  CPU0  CPU3\n 11:4294967295  2  IO-APIC  11-fasteoi  usb1, eth0\n 12: \
                    5\nIPI0:1 2 x\nErr: 0\n 9: 0 1 GICv3 48 Edge eth1-rx-0";
        let irqs = parsed(text).unwrap().irqs;
        assert_eq!(
            irqs.iter()
                .map(|irq| (irq.number, irq.name.as_str(), irq.counts[&3]))
                .collect::<Vec<_>>(),
            [(9, "eth1-rx-0", 1), (11, "usb1, eth0", 2)]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn counts_never_exceed_the_total(
            rows in "( ?[0-9]{0,3}:( {0,2}[0-9é]{0,21}){0,4}[a-z, ]{0,6}\n){0,9}"
        ) {
            for irq in parsed(&format!("CPU0 CPU1\n{rows}")).unwrap().irqs {
                prop_assert!(irq.counts.values().all(|&count| count <= irq.total));
            }
        }
    }
}
