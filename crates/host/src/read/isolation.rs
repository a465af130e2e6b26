//! The CPUs that the host keeps for its applications.

use shortwire_model::cpu_set::CpuSet;

use super::cpus::FOLDER;
use super::tree::Tree;

/// One item of a list, as `bitmap_parselist` reads it: `3`, `2-N`, `all`, or `0-15:2/4` for two of
/// each four.
fn item(text: &str, last_cpu: usize) -> Option<impl Iterator<Item = usize>> {
    let number = |text: &str| {
        if text == "N" {
            Some(last_cpu)
        } else {
            text.parse().ok()
        }
    };
    let (range, pattern) = text.split_once(':').unwrap_or((text, "1/1"));
    let (first, last) = match range.split_once('-') {
        Some(ends) => ends,
        None if range.eq_ignore_ascii_case("all") => ("0", "N"),
        None => (range, range),
    };
    let (used, group) = pattern.split_once('/')?;
    let first = number(first)?;
    let last = number(last)?.min(last_cpu);
    let used = number(used)?;
    let group = number(group).filter(|&size| size > 0)?;
    Some((first..=last).filter(move |cpu| (cpu - first) % group < used))
}

/// Flags such as `managed_irq` are no items, and so are passed over. What follows `--` is for init.
fn on_command_line(line: &str, last_cpu: usize) -> CpuSet {
    let list = |argument: &'_ str| {
        let (name, value) = argument.trim_matches('"').split_once('=')?;
        ["isolcpus", "nohz_full", "nohz-full"]
            .contains(&name)
            .then(|| value.trim_matches('"').to_owned())
    };
    let lists: Vec<String> = line
        .split_whitespace()
        .take_while(|word| *word != "--")
        .filter_map(list)
        .collect();
    lists
        .iter()
        .flat_map(|list| list.split(','))
        .filter_map(|text| item(text, last_cpu))
        .flatten()
        .collect()
}

/// `None` if nothing says. The file `isolated` has only those that are kept from the scheduler.
pub fn read(tree: &Tree, last_cpu: usize) -> Option<CpuSet> {
    let file = |name: &str| tree.value::<CpuSet>(&format!("{FOLDER}/{name}"));
    let line = tree
        .text("proc/cmdline")
        .ok()
        .map(|line| on_command_line(&line, last_cpu));
    let sets: Vec<CpuSet> = [file("isolated"), file("nohz_full"), line]
        .into_iter()
        .flatten()
        .collect();
    (!sets.is_empty()).then(|| sets.iter().flat_map(CpuSet::iter).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::on_command_line;

    #[test]
    fn each_form_of_the_command_line_gives_its_cpus() {
        for (line, cpus) in [
            ("ro isolcpus=2-5,8", "2-5,8"),
            ("isolcpus=managed_irq,domain,2-11 quiet", "2-11"),
            ("nohz_full=\"4-N\" isolcpus=1", "1,4-11"),
            ("isolcpus=0-7:2/4", "0-1,4-5"),
            ("rcu_nocbs=3 my.isolcpus=2 -- isolcpus=1", ""),
        ] {
            assert_eq!(on_command_line(line, 11).to_string(), cpus, "{line}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_list_names_a_cpu_beyond_the_last(list in "([0-9]{1,20}|[-,:/N]|all){0,9}") {
            let line = format!("isolcpus={list}");
            prop_assert!(on_command_line(&line, 7).iter().all(|cpu| cpu <= 7));
        }
    }
}
