//! The values of settings, as plans and journals write them.

use shortwire_model::cpu_set::CpuSet;

/// `default`, the queues that it deals out in turn, or else every entry.
pub fn show_table(table: &[usize], queues: usize) -> String {
    let used: CpuSet = table.iter().copied().collect();
    match table.iter().copied().eq(used.iter().collect::<Vec<_>>().into_iter().cycle().take(table.len())) {
        true if used.iter().eq(0..queues.min(table.len())) => "default".into(),
        true => used.to_string(),
        false => format!("table:{}", table.iter().map(usize::to_string).collect::<Vec<_>>().join(",")),
    }
}

/// One number, unless the directions differ.
pub fn show_channels([rx, tx, combined]: [u64; 3]) -> String {
    match [rx, tx, combined] {
        [0, 0, count] => count.to_string(),
        [count, other, 0] if count == other => count.to_string(),
        _ => format!("{rx}:{tx}:{combined}"),
    }
}

pub fn show_cpus(cpus: &CpuSet) -> String {
    if cpus.is_empty() { "off".into() } else { cpus.to_string() }
}

pub fn switch(is_on: bool) -> String {
    if is_on { "on" } else { "off" }.into()
}

/// One value for all queues or CPUs, or else each in turn.
pub fn summarise(values: &[String]) -> String {
    if values.iter().all(|value| *value == values[0]) {
        values.first().cloned().unwrap_or_default()
    } else {
        values.join(" ")
    }
}
