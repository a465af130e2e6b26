//! Joins the stalls that each worker or generator saw into those of the run.

use shortwire_model::run::{MOST_STALLS, Stall};

use super::machine::Account;

/// On a long path every round trip is a silence. A stall is this many times as long as a typical
/// one.
const ROUND_TRIPS: u64 = 4;

/// The workers' stalls, with times from `start_ns`. `typical_ns` is the median round trip.
pub fn of_workers(accounts: &[Account], start_ns: u64, typical_ns: u64) -> Vec<Stall> {
    let seen = accounts
        .iter()
        .flat_map(|account| &account.stalls)
        .map(|stall| Stall {
            start_ns: stall.start_ns.saturating_sub(start_ns),
            duration_ns: stall.end_ns - stall.start_ns,
            lost: stall.lost,
            stalled: stall.stalled,
            workers: 1,
        });
    join(
        seen.filter(|stall| stall.duration_ns >= ROUND_TRIPS * typical_ns || stall.lost > 0)
            .collect(),
    )
}

/// Stalls that mostly overlap are one, with the times of the longest.
pub fn join(mut stalls: Vec<Stall>) -> Vec<Stall> {
    stalls.sort_by_key(|stall| std::cmp::Reverse(stall.duration_ns));
    let mut joined: Vec<Stall> = Vec::new();
    for stall in stalls {
        let middle_ns = stall.start_ns + stall.duration_ns / 2;
        let holds_it = |longer: &&mut Stall| {
            (longer.start_ns..longer.start_ns + longer.duration_ns).contains(&middle_ns)
        };
        match joined.iter_mut().find(holds_it) {
            Some(longer) => {
                longer.lost += stall.lost;
                // A worker that saw only a small part of it was being answered for the rest.
                if 2 * stall.duration_ns > longer.duration_ns {
                    longer.workers += stall.workers;
                }
            }
            None => joined.push(stall),
        }
    }
    joined.truncate(MOST_STALLS);
    joined
}
