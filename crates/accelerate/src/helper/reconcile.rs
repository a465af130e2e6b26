//! Bringing the lanes and the XDP program in line with all that the helper knows.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;

use shortwire_base::describe;
use shortwire_model::accelerate::CLAIM_PREFIX;
use shortwire_preload::shared::option;
use shortwire_sys::claim::Name;
use shortwire_sys::divert::{Key, Target};
use shortwire_sys::poll::READABLE;

use super::Helper;
use super::socket::{Reason, Socket};
use crate::demux::{self, Candidate, Plan};

/// What stands against a socket's having lanes, and against its sending on them.
struct Assessment {
    obstacle: Option<Reason>,
    sends_through_kernel: bool,
}

impl Socket {
    fn publish_lanes(&self) {
        let slot = self.slot;
        for (place, &id) in slot.lanes.iter().zip(self.lanes.values()) {
            place.set(id);
        }
        slot.lane_count.set(self.lanes.len() as u32);
    }
}

impl Helper {
    /// Ours, and the groups that we have joined.
    pub(super) fn addresses(&self) -> Vec<IpAddr> {
        [&self.routes.addresses[..], &self.groups].concat()
    }

    fn assess(&self, socket: &Socket, addresses: &[IpAddr]) -> Assessment {
        let Socket { facts, .. } = socket;
        let candidate = Candidate::own(0, facts, true, true);
        let its_own: Vec<IpAddr> = addresses
            .iter()
            .copied()
            .filter(|&address| candidate.takes(address))
            .collect();
        let verdict = self.firewall.judge(facts, &its_own, &self.device.nic.link);
        let needs_source_check =
            self.routes.needs_kernel_for_ipv4 && its_own.iter().any(IpAddr::is_ipv4);
        let obstacles = [
            socket.refusal.clone(),
            facts.unsupported.map(Reason::Option),
            (!self.is_link_usable).then_some(Reason::MacChanged),
            its_own.is_empty().then_some(Reason::OtherInterface),
            verdict
                .bypassed
                .filter(|_| !self.options.may_bypass_firewall)
                .map(Reason::Firewall),
            needs_source_check.then_some(Reason::SourceCheck),
            socket.is_paused().then_some(Reason::Stalled),
        ];
        Assessment {
            obstacle: obstacles.into_iter().flatten().next(),
            sends_through_kernel: verdict.sends_through_kernel,
        }
    }

    fn plan(&self, assessments: &BTreeMap<usize, Assessment>, addresses: &[IpAddr]) -> Plan {
        let mut candidates = Vec::new();
        for (&slot, socket) in self.sockets.iter().filter(|(_, socket)| !socket.is_closed) {
            candidates.push(Candidate::own(
                slot,
                &socket.facts,
                assessments[&slot].obstacle.is_none(),
                socket.was_read,
            ));
        }
        candidates.extend(self.foreign.iter().map(Candidate::foreign));
        demux::plan(&candidates, addresses)
    }

    fn give_lane(&mut self, slot: usize, queue: usize) -> io::Result<()> {
        let Some(socket) = self
            .sockets
            .get_mut(&slot)
            .filter(|socket| !socket.lanes.contains_key(&queue))
        else {
            return Ok(());
        };
        if socket.lanes.is_empty() {
            socket
                .slot
                .activations
                .set(socket.slot.activations.get().wrapping_add(1));
        }
        let id = self.lanes.lend(&self.device, queue, &socket.facts)?;
        socket.lanes.insert(queue, id);
        socket.publish_lanes();
        self.lanes.get(id.into()).map_or(Ok(()), |lane| {
            socket.ready.add(lane.socket.as_fd(), 0, READABLE)
        })
    }

    fn take_lane(&mut self, slot: usize, queue: usize, addresses: &[IpAddr]) {
        let Some(socket) = self.sockets.get_mut(&slot) else {
            return;
        };
        let Some(id) = socket.lanes.remove(&queue) else {
            return;
        };
        socket.publish_lanes();
        socket.counts.add(self.lanes.take_back(id, addresses));
        if let Some(lane) = self.lanes.get(id.into()) {
            // It fails only if adding it had failed.
            let _ = socket.ready.remove(lane.socket.as_fd());
        }
    }

    fn spread(&self, slots: &[usize]) -> Vec<(usize, usize)> {
        demux::spread(slots, self.device.usual_queues, self.device.queues.len())
    }

    fn targets_for(&self, plan: &Plan) -> BTreeMap<Key, Target> {
        let with_peers: BTreeSet<Key> = plan
            .keys()
            .filter(|key| key.peer.is_some())
            .map(|&key| Key { peer: None, ..key })
            .collect();
        let target = |key: &Key, slots: &[usize]| {
            let lanes = self.spread(slots);
            Target {
                lanes: lanes
                    .iter()
                    .map(|(slot, queue)| self.sockets[slot].lanes[queue])
                    .collect(),
                wants_stamps: slots
                    .iter()
                    .any(|slot| self.sockets[slot].facts.wants_stamps()),
                has_peers: with_peers.contains(key),
            }
        };
        plan.iter()
            .map(|(key, slots)| (*key, target(key, slots)))
            .collect()
    }

    /// A peer's key is there before its listener's, and goes after it.
    fn set_targets(&mut self, wanted: BTreeMap<Key, Target>) -> io::Result<()> {
        let program = &self.device.attached.program;
        for (key, target) in wanted.iter().rev() {
            if self.targets.get(key) != Some(target) {
                program.set_target(key, target)?;
                self.targets.insert(*key, target.clone());
            }
        }
        for key in self.targets.keys().filter(|key| !wanted.contains_key(key)) {
            program.remove_target(key)?;
        }
        self.targets = wanted;
        Ok(())
    }

    /// Says which socket to blame if it fails.
    fn follow(&mut self, plan: &Plan) -> Result<(), (Option<usize>, io::Error)> {
        let wanted: BTreeSet<(usize, usize)> =
            plan.values().flat_map(|slots| self.spread(slots)).collect();
        for &(slot, queue) in &wanted {
            self.give_lane(slot, queue)
                .map_err(|cause| (Some(slot), cause))?;
        }
        let addresses = self.addresses();
        let mut unwanted = Vec::new();
        for (&slot, socket) in &self.sockets {
            for (&queue, &id) in socket
                .lanes
                .iter()
                .filter(|&(&queue, _)| !wanted.contains(&(slot, queue)))
            {
                // Before the kernel gets newer packets, so that few are overtaken.
                self.lanes.hand_back(id, &addresses);
                unwanted.push((slot, queue));
            }
        }
        self.set_targets(self.targets_for(plan))
            .map_err(|cause| (None, cause))?;
        for (slot, queue) in unwanted {
            self.take_lane(slot, queue, &addresses);
        }
        Ok(())
    }

    fn note_outcome(&mut self, slot: usize, assessment: Assessment) {
        let Some(socket) = self
            .sockets
            .get_mut(&slot)
            .filter(|socket| !socket.is_closed)
        else {
            return;
        };
        let has_lanes = !socket.lanes.is_empty();
        let otherwise = if socket.was_read {
            Reason::Shared
        } else {
            Reason::NotRead
        };
        socket.reason = (!has_lanes).then(|| assessment.obstacle.unwrap_or(otherwise));
        if socket.refusal.is_some() && !has_lanes {
            socket.facts.publish(socket.slot, option::IS_REFUSED);
        }
        if !has_lanes {
            socket.claim = None;
        } else if socket.claim.is_none() {
            socket.claim = Name::take(&format!("{CLAIM_PREFIX}{}", socket.facts.inode)).ok();
        }
        let address = socket.facts.local;
        match &socket.reason {
            None => self.log.notice(format!("{address} is accelerated.")),
            // These are the usual states of sockets that come and go.
            Some(Reason::NotRead | Reason::OtherInterface) => {}
            Some(Reason::Firewall(_)) if !socket.was_read => {}
            Some(reason) => self
                .log
                .notice(format!("{address} goes through the kernel: {reason}.")),
        }
    }

    pub(super) fn reconcile(&mut self) {
        let addresses = self.addresses();
        // Each failure refuses at least one more socket.
        for _ in 0..=self.sockets.len() {
            let assessments: BTreeMap<usize, Assessment> = self
                .sockets
                .iter()
                .map(|(&slot, socket)| (slot, self.assess(socket, &addresses)))
                .collect();
            for (socket, assessment) in self.sockets.values().zip(assessments.values()) {
                let more_options = if assessment.sends_through_kernel {
                    option::SENDS_THROUGH_KERNEL
                } else {
                    0
                };
                socket.facts.publish(
                    socket.slot,
                    more_options | (socket.slot.options.get() & option::IS_REFUSED),
                );
            }
            match self.follow(&self.plan(&assessments, &addresses)) {
                Ok(()) => {
                    return assessments
                        .into_iter()
                        .for_each(|(slot, assessment)| self.note_outcome(slot, assessment));
                }
                Err((culprit, cause)) => {
                    for (_, socket) in self
                        .sockets
                        .iter_mut()
                        .filter(|(slot, _)| culprit.is_none_or(|culprit| culprit == **slot))
                    {
                        socket
                            .refusal
                            .get_or_insert(Reason::NoLane(describe(&cause)));
                    }
                }
            }
        }
    }

    /// Forgets sockets, and frees their slots.
    pub(super) fn close(&mut self, slots: &[usize]) {
        for (_, socket) in self
            .sockets
            .iter_mut()
            .filter(|(slot, _)| slots.contains(slot))
        {
            socket.is_closed = true;
        }
        self.reconcile();
        for socket in slots.iter().filter_map(|slot| self.sockets.remove(slot)) {
            self.log.add(socket.row());
            socket.slot.cookie.set(0);
            socket.slot.options.set(0);
        }
    }
}
