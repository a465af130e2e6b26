//! Answering the library. The program may have given up root, so nothing that it sends is trusted.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use shortwire_preload::protocol::{DECLINED, MESSAGE_BYTES, Refusal, Request};
use shortwire_preload::shared::MAX_SLOTS;
use shortwire_sys::handover;
use shortwire_sys::poll::Epoll;

use super::Helper;
use super::socket::{Reason, Socket, declined_row};
use crate::facts::Facts;
use crate::routes::is_confined;

/// Then the firewall gets its turn.
const MOST_IN_A_ROW: usize = 8;
const MOST_REFUSALS: usize = 65_536;
const MOST_LEAVING: usize = 256;

/// A process that has stopped waiting needs no answer.
fn answer(asker: &OwnedFd, value: u64, fds: &[BorrowedFd<'_>]) {
    let _ = handover::send(asker.as_fd(), &value.to_ne_bytes(), fds);
}

impl Helper {
    /// Answers what waits. It returns false once every process has closed its end.
    pub(super) fn answer_requests(&mut self) -> bool {
        for _ in 0..MOST_IN_A_ROW {
            let mut bytes = [0; MESSAGE_BYTES];
            match handover::receive(self.channel.as_fd(), &mut bytes) {
                Ok((1.., fds)) => {
                    if let Some(request) = Request::decode(&bytes) {
                        self.answer(request, fds);
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                _ => return false,
            }
        }
        true
    }

    fn answer(&mut self, request: Request, fds: Vec<OwnedFd>) {
        let mut fds = fds.into_iter();
        let asker = fds.next();
        let facts = fds.next().and_then(|socket| Facts::read(socket).ok());
        match (request, asker) {
            (Request::Loaded(pid), _) => {
                self.was_loaded = true;
                self.lanes.free_locks_of(pid);
            }
            (Request::Closed, None) => self.look_at_sockets_soon(),
            (Request::Closed, Some(asker)) => {
                self.look_at_sockets_now();
                answer(&asker, 0, &[]);
            }
            (Request::Memory, Some(asker)) => answer(&asker, 0, &[self.memory.as_fd()]),
            (Request::Attach, Some(asker)) => match facts.and_then(|facts| self.attach(facts)) {
                Some(slot) => answer(&asker, slot as u64, &[self.sockets[&slot].ready.as_fd()]),
                None => answer(&asker, DECLINED, &[]),
            },
            (Request::Refuse(refusal), Some(asker)) => {
                if let Some(facts) = facts {
                    self.refuse(facts, refusal);
                }
                answer(&asker, 0, &[]);
            }
            (Request::Lane(id), Some(asker)) => {
                if let Some(lane) = self.lanes.get(id) {
                    let frames = &self.device.queues[lane.queue].frames;
                    answer(
                        &asker,
                        0,
                        &[
                            lane.socket.as_fd(),
                            frames.socket.as_fd(),
                            frames.file.as_fd(),
                        ],
                    );
                }
            }
            (Request::Exiting, Some(asker)) if self.leaving.len() < MOST_LEAVING => {
                self.leaving.push(asker)
            }
            _ => {}
        }
    }

    fn slot_of(&self, facts: &Facts) -> Option<usize> {
        self.sockets
            .iter()
            .find(|(_, socket)| socket.facts.cookie == facts.cookie)
            .map(|(&slot, _)| slot)
    }

    /// Why the library need not follow this socket at all.
    fn reason_to_decline(&self, facts: &Facts) -> Option<Reason> {
        let ports = &self.options.ports;
        let is_elsewhere = facts.namespace != self.namespace
            || ![0, self.device.nic.link.index].contains(&facts.link_index)
            || is_confined(facts.ip());
        if !ports.is_empty() && !ports.contains(&facts.local.port()) {
            Some(Reason::OtherPort)
        } else if is_elsewhere {
            Some(Reason::OtherInterface)
        } else {
            None
        }
    }

    fn open_slot(&mut self, facts: &Facts) -> Result<usize, Reason> {
        if let Some(&refusal) = self.refusals.get(&facts.cookie) {
            return Err(Reason::Refused(refusal));
        }
        let number = (0..MAX_SLOTS)
            .find(|number| !self.sockets.contains_key(number))
            .ok_or(Reason::TooMany)?;
        let ready = Epoll::new(0).map_err(|_| Reason::TooMany)?;
        let slot = &self.shared.slots[number];
        for flag in [&slot.was_read, &slot.is_known_nonblocking, &slot.has_corked] {
            flag.set(false);
        }
        slot.through_kernel.set(0);
        slot.cookie.set(facts.cookie);
        let count = &self.shared.header.slot_count;
        count.set(count.get().max(number as u32 + 1));
        self.sockets
            .insert(number, Socket::new(facts.clone(), slot, ready));
        Ok(number)
    }

    /// Notes a socket that is new or has changed, and returns its slot.
    fn attach(&mut self, facts: Facts) -> Option<usize> {
        let known = self.slot_of(&facts);
        let port = facts.local.port();
        let slot = match (self.reason_to_decline(&facts), known) {
            _ if port == 0 => Err(None),
            (Some(reason), _) => Err(Some(reason)),
            (None, Some(slot)) => Ok(slot),
            (None, None) => self.open_slot(&facts).map_err(Some),
        };
        match (&slot, known) {
            (Ok(slot), _) => {
                if known.is_none() {
                    facts.publish(&self.shared.slots[*slot], 0);
                }
                self.sockets.get_mut(slot)?.facts = facts;
            }
            (Err(_), Some(known)) => self.close(&[known]),
            (Err(Some(reason)), None) => self.log.add(declined_row(&facts, Some(reason.clone()))),
            (Err(None), None) => {}
        }
        let is_affected =
            |socket: &Socket| !socket.lanes.is_empty() && socket.facts.local.port() == port;
        if known.is_some() || self.sockets.values().any(is_affected) {
            self.read_tables();
            self.reconcile();
        }
        slot.ok()
    }

    fn refuse(&mut self, facts: Facts, refusal: Refusal) {
        if let Some(socket) = self
            .slot_of(&facts)
            .and_then(|slot| self.sockets.get_mut(&slot))
        {
            socket.refusal.get_or_insert(Reason::Refused(refusal));
            return self.reconcile();
        }
        if self.refusals.len() == MOST_REFUSALS {
            self.refusals.pop_first();
        }
        self.refusals.insert(facts.cookie, refusal);
        self.attach(facts);
    }
}
