//! Gives each `af-xdp` worker source ports whose replies arrive on its own queues.
//!
//! That depends on the NIC's hash, key and table, on its steering rules and, under a hypervisor, on
//! the queue that a request left by. So it is learned by asking the server from each port.

use std::collections::VecDeque;

/// A source address, by its place among the run's, and a port, by its place in the reserved range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidate {
    pub source: usize,
    pub port: usize,
}

/// Tries candidates, each through the worker beside it. Returns the worker that got each reply.
pub type Probe<'a> = dyn FnMut(&[(Candidate, usize)]) -> Vec<Option<usize>> + 'a;

/// The most probes in flight.
const ROUND: usize = 128;

/// How many ports to reserve for one port for each flow. With an even hash, less than one run in a
/// hundred finds too few for some worker.
pub fn ports_to_try(flows: usize, workers: usize) -> usize {
    2 * flows + 12 * workers
}

/// Deals one port to each flow, from `ports`. `shares` has each worker's number of flows. A flow
/// that finds no fitting port gets any.
pub fn place(
    shares: &[usize],
    sources: usize,
    mut ports: std::ops::Range<usize>,
    probe: &mut Probe<'_>,
) -> Vec<Vec<Candidate>> {
    let flows: usize = shares.iter().sum();
    let mut placed = vec![Vec::new(); shares.len()];
    let mut unplaced: VecDeque<usize> = (0..flows).map(|flow| flow % sources).collect();
    // A port that didn't fit still does for a flow that is left over.
    let mut misfits = Vec::new();
    while !unplaced.is_empty() && !ports.is_empty() {
        let has_room = |worker: &usize| placed[*worker].len() < shares[*worker];
        let senders = (0..shares.len()).filter(has_room).cycle();
        let count = unplaced.len().min(ports.len()).min(ROUND);
        let candidates = unplaced
            .drain(..count)
            .zip(&mut ports)
            .map(|(source, port)| Candidate { source, port });
        let round: Vec<(Candidate, usize)> = candidates.zip(senders).collect();
        for (&(candidate, _), receiver) in round.iter().zip(probe(&round)) {
            match receiver {
                Some(worker) if placed[worker].len() < shares[worker] => {
                    placed[worker].push(candidate)
                }
                _ => {
                    unplaced.push_back(candidate.source);
                    misfits.push(candidate.port);
                }
            }
        }
    }
    let mut left_over = unplaced
        .into_iter()
        .zip(misfits)
        .map(|(source, port)| Candidate { source, port });
    for (own, &share) in placed.iter_mut().zip(shares) {
        own.extend(left_over.by_ref().take(share - own.len()));
    }
    placed
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const SHARES: [usize; 8] = [33, 33, 33, 33, 32, 32, 32, 32];
    const FLOWS: usize = 260;

    /// Checks that each flow has its own port and source, and returns how many got the wrong
    /// worker.
    fn misplaced(ports: usize, nic: impl Fn(Candidate, usize) -> Option<usize>) -> usize {
        let mut probe = |round: &[(Candidate, usize)]| {
            round
                .iter()
                .map(|&(candidate, sender)| nic(candidate, sender))
                .collect()
        };
        let placed = place(&SHARES, FLOWS, 0..ports, &mut probe);
        assert_eq!(placed.iter().map(Vec::len).collect::<Vec<_>>(), SHARES);
        for part in [|flow: &Candidate| flow.port, |flow: &Candidate| flow.source] {
            assert_eq!(
                placed
                    .iter()
                    .flatten()
                    .map(part)
                    .collect::<HashSet<_>>()
                    .len(),
                FLOWS
            );
        }
        let wrong = |(worker, own): (usize, &Vec<Candidate>)| {
            own.iter()
                .filter(|&&flow| nic(flow, worker) != Some(worker))
                .count()
        };
        placed.iter().enumerate().map(wrong).sum()
    }

    #[test]
    fn every_flow_gets_a_port_whatever_the_nic_does() {
        let enough = ports_to_try(FLOWS, SHARES.len());
        let hash = |flow: Candidate, _| {
            Some(fastrand::Rng::with_seed((flow.port << 20 | flow.source) as u64).usize(..8))
        };
        assert_eq!(misplaced(enough, hash), 0);
        assert_eq!(misplaced(enough, |_, sender| Some(sender)), 0);
        assert_eq!(misplaced(enough, |_, _| Some(0)), FLOWS - 33);
        assert_eq!(misplaced(enough, |_, _| None), FLOWS);
        assert!(misplaced(FLOWS, hash) < FLOWS / 8);
    }
}
