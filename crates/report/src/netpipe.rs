//! A sweep as NetPIPE writes one, for the scripts that plot those.

use shortwire_model::run::Run;
use shortwire_model::sweep::Sweep;

/// NetPIPE's megabit.
const MEGABIT: f64 = 1024.0 * 1024.0;

/// The bytes, the megabits a second, and half the mean round trip in seconds.
pub fn table(sweep: &Sweep) -> String {
    let row = |run: &Run| {
        let bytes = run.setup.size_bytes?;
        let seconds = run.figures.rtt_ns.as_ref()?.mean as f64 / 2e9;
        let megabits_per_s = 8.0 * bytes as f64 / seconds / MEGABIT;
        Some(format!("{bytes:8} {megabits_per_s:.6} {seconds:12.8}\n"))
    };
    sweep.runs.iter().filter_map(row).collect()
}
