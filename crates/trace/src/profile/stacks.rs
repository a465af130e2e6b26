//! Named stacks and their counts: as groups, as folded text and as a flame graph.

use std::collections::{BTreeMap, HashMap};
use std::io;

use inferno::flamegraph::{self, color::Color, color::PaletteMap};
use shortwire_model::profile::{Cost, Hot, Stack};
use shortwire_model::text::is_unsafe;

use super::groups::{self, Group};

const HOTTEST: usize = 3;
const MOST_STACKS: usize = 1000;

#[derive(Default)]
pub struct Stacks {
    /// A process's name, then its kernel functions from the outermost in. Each has its group and
    /// its count.
    counts: BTreeMap<Vec<String>, (&'static str, u64)>,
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
    /// `functions` has the innermost first. An idle CPU is left out.
    pub fn add(&mut self, process: &str, functions: &[&str], count: u64) {
        let group = groups::classify(functions);
        if group.name == groups::IDLE.name {
            return;
        }
        let mut frames = vec![frame(process)];
        frames.extend(functions.iter().rev().copied().map(frame));
        let (_, samples) = self.counts.entry(frames).or_insert((group.name, 0));
        *samples += count;
        self.groups.insert(group.name, group);
    }

    pub fn samples(&self) -> u64 {
        self.counts.values().map(|(_, count)| count).sum()
    }

    fn cost(&self, group: &Group) -> Cost {
        let share = |samples: u64| samples as f64 / self.samples() as f64;
        let mut by_innermost: BTreeMap<&String, u64> = BTreeMap::new();
        for (frames, (name, count)) in &self.counts {
            if *name == group.name {
                *by_innermost.entry(&frames[frames.len() - 1]).or_default() += count;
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
        let stack = |(frames, (group, samples)): (&Vec<String>, &(&str, u64))| Stack {
            frames: frames.join(";"),
            group: (*group).into(),
            samples: *samples,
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
            .map(|(frames, (_, count))| format!("{} {count}\n", frames.join(";")))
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
        for frames in self.counts.keys() {
            let inner_first: Vec<&str> = frames[1..].iter().rev().map(String::as_str).collect();
            for depth in 0..frames.len() {
                if palette.get(&frames[depth]).is_none() {
                    let [r, g, b] =
                        groups::classify(&inner_first[inner_first.len() - depth..]).colour;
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
        stacks.add("<a>;x 9\n", &["nft_do_chain", "ip_rcv"], 3);
        stacks.add("idle", &["do_idle"], 5);
        assert_eq!(stacks.folded(), "<a>_x_9_;ip_rcv;nft_do_chain 3\n");
        let svg = String::from_utf8(stacks.flame_graph("title").unwrap()).unwrap();
        assert!(svg.contains("&lt;a&gt;_x_9_") && !svg.contains("<a>"));
    }
}
