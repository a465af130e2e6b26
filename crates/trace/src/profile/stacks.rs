//! Named stacks and their counts: as groups, as folded text and as a flame graph.

use std::collections::{BTreeMap, HashMap};
use std::io;

use inferno::flamegraph::{self, color::Color, color::PaletteMap};
use shortwire_model::profile::{Cost, Hot, Stack};
use shortwire_model::text::is_unsafe;

use super::groups::{self, Group};

const HOTTEST: usize = 3;
const MOST_STACKS: usize = 1000;

struct Counted {
    group: &'static str,
    samples: u64,
    /// How many of the frames come before the kernel's.
    outside_kernel: usize,
}

#[derive(Default)]
pub struct Stacks {
    /// By their frames: a process's name, its own functions and then the kernel's, from the
    /// outermost in.
    counts: BTreeMap<Vec<String>, Counted>,
    groups: HashMap<&'static str, &'static Group>,
}

/// Any process can choose its name, and these characters would break the format or steer a
/// terminal.
fn frame(name: &str) -> String {
    let name = name.replace(|c: char| c == ';' || c.is_whitespace() || is_unsafe(c), "_");
    if name.is_empty() || name.starts_with('#') {
        format!("_{name}")
    } else {
        name
    }
}

impl Stacks {
    /// `own` and the kernel's `functions` have the innermost first. An idle CPU is left out.
    pub fn add(&mut self, process: &str, own: &[String], functions: &[&str], count: u64) {
        let group = groups::classify(functions);
        if group.name == groups::IDLE.name {
            return;
        }
        let mut frames = vec![frame(process)];
        frames.extend(own.iter().rev().map(|name| frame(name)));
        let outside_kernel = frames.len();
        frames.extend(functions.iter().rev().copied().map(frame));
        let counted = self.counts.entry(frames).or_insert(Counted {
            group: group.name,
            samples: 0,
            outside_kernel,
        });
        counted.samples += count;
        self.groups.insert(group.name, group);
    }

    pub fn samples(&self) -> u64 {
        self.counts.values().map(|counted| counted.samples).sum()
    }

    fn cost(&self, group: &Group) -> Cost {
        let share = |samples: u64| samples as f64 / self.samples() as f64;
        let mut by_innermost: BTreeMap<&String, u64> = BTreeMap::new();
        for (frames, counted) in &self.counts {
            if counted.group == group.name {
                *by_innermost.entry(&frames[frames.len() - 1]).or_default() += counted.samples;
            }
        }
        let samples = by_innermost.values().sum();
        let mut functions: Vec<_> = by_innermost.into_iter().collect();
        functions.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let mut hottest = Vec::new();
        for (name, count) in functions.into_iter().take(HOTTEST) {
            hottest.push(Hot {
                name: name.clone(),
                share: share(count),
            });
        }
        Cost {
            name: group.name.into(),
            samples,
            share: share(samples),
            hottest,
            fix: group.fix.map(Into::into),
        }
    }

    pub fn groups(&self) -> Vec<Cost> {
        let mut costs: Vec<Cost> = self.groups.values().map(|group| self.cost(group)).collect();
        costs.sort_by(|a, b| b.samples.cmp(&a.samples).then(a.name.cmp(&b.name)));
        costs
    }

    pub fn commonest(&self) -> Vec<Stack> {
        let stack = |(frames, counted): (&Vec<String>, &Counted)| Stack {
            frames: frames.join(";"),
            group: counted.group.into(),
            samples: counted.samples,
        };
        let mut stacks: Vec<Stack> = self.counts.iter().map(stack).collect();
        stacks.sort_by_key(|stack| std::cmp::Reverse(stack.samples));
        stacks.truncate(MOST_STACKS);
        stacks
    }

    /// The format of Brendan Gregg's FlameGraph tools.
    pub fn folded(&self) -> String {
        self.counts
            .iter()
            .map(|(frames, counted)| format!("{} {}\n", frames.join(";"), counted.samples))
            .collect()
    }

    /// Each function has the colour of its group.
    pub fn flame_graph(&self, title: &str) -> io::Result<Vec<u8>> {
        let mut palette = PaletteMap::default();
        // The frame under all others has no name.
        palette.insert(
            "",
            Color {
                r: 215,
                g: 215,
                b: 215,
            },
        );
        for (frames, counted) in &self.counts {
            let in_kernel = frames[counted.outside_kernel..].iter();
            let inner_first: Vec<&str> = in_kernel.rev().map(String::as_str).collect();
            for depth in 0..frames.len() {
                if palette.get(&frames[depth]).is_none() {
                    let deeper = (frames.len() - 1 - depth).min(inner_first.len());
                    let [r, g, b] = groups::classify(&inner_first[deeper..]).colour;
                    palette.insert(&frames[depth], Color { r, g, b });
                }
            }
        }
        let legend = self
            .groups()
            .into_iter()
            .take(6)
            .map(|cost| format!("{} {:.0}%", cost.name.replace('_', " "), 100.0 * cost.share));
        let mut options = flamegraph::Options::default();
        options.title = title.into();
        options.subtitle = Some(legend.collect::<Vec<_>>().join(", "));
        options.palette_map = Some(&mut palette);
        let mut svg = Vec::new();
        flamegraph::from_lines(&mut options, self.folded().lines(), &mut svg)?;
        Ok(svg)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostile_process_name_stays_text() {
        let mut stacks = Stacks::default();
        stacks.add("<a>;x 9\n", &[], &["nft_do_chain", "ip_rcv"], 3);
        stacks.add("idle", &[], &["do_idle"], 5);
        assert_eq!(stacks.folded(), "<a>_x_9_;ip_rcv;nft_do_chain 3\n");
        let svg = String::from_utf8(stacks.flame_graph("title").unwrap()).unwrap();
        assert!(svg.contains("&lt;a&gt;_x_9_") && !svg.contains("<a>"));
    }
}
