//! Finds the incidents of one port in its seconds. It has no clock, so it is tested on made-up
//! ones.
//!
//! Stalls and restarts are noted at once. Drops and slowness are judged a second later, when it is
//! known whether a stall explains them.

mod spell;
#[cfg(test)]
mod tests;
mod usual;

use std::collections::VecDeque;

use shortwire_model::history::{Incident, Service, Step};
use shortwire_model::moment::SECOND_NS;
use shortwire_model::names::StallCause;
use shortwire_trace::ports::{Dropped, Stall};

use crate::collector::{Second, Server};
use spell::{FEWEST_DROPS, Place, Spell, Trouble};
use usual::Usual;

const MS: u64 = 1_000_000;
/// Trouble that comes again within this time belongs to the same spell.
const QUIET_NS: u64 = 2 * SECOND_NS;
/// TCP waits ever longer before it sends again, so a port that lost everything may be silent for
/// long.
const LONGEST_SILENCE_NS: u64 = 30 * SECOND_NS;
/// A server that goes on after a stall needs this long to empty its socket.
const AFTERMATH_NS: u64 = 250 * MS;
/// The probes may take a stall's start from a read that was this much later than the first drop.
const LEEWAY_NS: u64 = 5 * MS;
/// The seconds before a spell that its evidence has.
const EARLIER_SECONDS: usize = 6;
/// A spell that has lasted this long is given out only this often.
const LONG_SPELL_NS: u64 = 10 * SECOND_NS;

/// A server that works on a tick leaves requests waiting all the time. A stall stands out if it is
/// this many times as long as usual.
const UNUSUAL_STALL: u64 = 4;
/// Drops stand out if they are this share of the traffic and this many, or this many times as many
/// as usual.
const LOSSY_SHARE: f64 = 0.01;
const FEWEST_LOSSY: u64 = 10;
const UNUSUAL_DROPS: u64 = 10;
/// A second is slow if its p99 is this many times the usual one, and this much more.
const UNUSUAL_P99: u64 = 8;
const NOTICEABLE_NS: u64 = MS;
/// Fewer requests in a second have no p99 to speak of.
const FEWEST_REQUESTS: u64 = 20;
/// A slow spell this long has become what is usual.
const LONGEST_SLOW_SECONDS: usize = 600;

/// An incident that is new or has changed.
pub struct Update {
    /// The same in each update of one incident.
    pub number: u64,
    pub incident: Incident,
    pub is_new: bool,
    pub is_last: bool,
}

#[derive(Default)]
pub struct Detector {
    service: Service,
    /// The latest is last, and its drops and times have not been judged yet.
    recent: VecDeque<Second>,
    spells: Vec<Spell>,
    spell_count: u64,
    usual_stall: Usual,
    usual_drops: Usual,
    /// Of the time to the read, and of the time to the reply.
    usual_p99: [Usual; 2],
}

/// Whether the server may have chosen it.
fn is_own_doing(stall: &Stall) -> bool {
    matches!(
        stall.blame.cause,
        StallCause::Running | StallCause::Sleeping
    )
}

fn may_be_routine(stall: &Stall) -> bool {
    is_own_doing(stall) && stall.duration_ns() < SECOND_NS
}

fn step(service: Service, second: &Second) -> Step {
    Step {
        histogram: Vec::new(),
        ..Step::new(second.start_ns, service, &second.tally)
    }
}

impl Detector {
    pub fn new(service: Service) -> Self {
        Self {
            service,
            ..Self::default()
        }
    }

    /// The first spell that `fits`, or else a new one.
    fn spell(
        &mut self,
        fits: impl Fn(&Spell) -> bool,
        trouble: Trouble,
        start_ns: u64,
    ) -> &mut Spell {
        let index = self.spells.iter().position(fits).unwrap_or_else(|| {
            let seconds = self.recent.iter().map(|second| step(self.service, second));
            let spell = Spell::new(self.spell_count, trouble, start_ns, seconds.collect());
            self.spell_count += 1;
            self.spells.push(spell);
            self.spells.len() - 1
        });
        &mut self.spells[index]
    }

    fn absence(&mut self) -> Option<&mut Spell> {
        let is_absence = |spell: &&mut Spell| matches!(spell.trouble, Trouble::Absence { .. });
        self.spells.iter_mut().find(is_absence)
    }

    fn note_server(&mut self, second: &Second) {
        if second.server == Server::Unchanged {
            return;
        }
        let has_returned = second.server == Server::Restarted;
        // The first and the last request that were turned away tell the times best.
        let refused = || {
            second
                .drops
                .iter()
                .filter(|dropped| Place::of(dropped) == Place::NoListener)
        };
        let middle_ns = second.start_ns.midpoint(second.end_ns);
        let start_ns = refused()
            .map(|dropped| dropped.since_ns)
            .min()
            .unwrap_or(middle_ns);
        let end_ns = match refused().map(|dropped| dropped.last_ns).max() {
            Some(last_ns) if has_returned => last_ns,
            None if has_returned => middle_ns,
            _ => second.end_ns,
        };
        // A server that is shutting down stops reading first.
        let is_its_start = |spell: &Spell| match &spell.trouble {
            Trouble::Absence { .. } => true,
            Trouble::Stalls { longest, .. } => longest.is_ongoing && may_be_routine(longest),
            Trouble::Loss { place, .. } => {
                *place == Place::NoListener && spell.start_ns + QUIET_NS >= second.start_ns
            }
            Trouble::Slow { .. } => false,
        };
        let spell = self.spell(is_its_start, Trouble::Absence { has_returned }, start_ns);
        spell.trouble = Trouble::Absence { has_returned };
        spell.end_ns = spell.end_ns.max(end_ns);
    }

    /// The length up to which a stall of the server's own doing is routine.
    fn routine_stall_ns(&mut self, second: &Second) -> u64 {
        let own = second.stalls.iter().filter(|stall| may_be_routine(stall));
        let mut lengths: Vec<u64> = own.map(Stall::duration_ns).collect();
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        if second.tally.requests > 0 {
            self.usual_stall.note(lengths.first().copied().unwrap_or(0));
        }
        // At the start, a tick shows by its repeats within this second.
        let usual_ns = self
            .usual_stall
            .percentile(50, 4)
            .or(lengths.get(2).copied());
        UNUSUAL_STALL * usual_ns.unwrap_or(0)
    }

    fn note_stall(&mut self, stall: &Stall) {
        // A server that is starting binds its port before it reads.
        if let Some(absence) = self.absence()
            && is_own_doing(stall)
            && stall.start_ns < absence.end_ns + SECOND_NS
        {
            absence.end_ns = absence.end_ns.max(stall.end_ns);
            return;
        }
        let fits = |spell: &Spell| match &spell.trouble {
            Trouble::Stalls { longest, .. } => {
                let is_repeat = longest.blame.cause == stall.blame.cause
                    && stall.start_ns < spell.end_ns + SECOND_NS;
                is_repeat || stall.start_ns < spell.end_ns
            }
            _ => false,
        };
        let blank = Trouble::Stalls {
            count: 0,
            stalled_ns: 0,
            longest: Box::new(stall.clone()),
        };
        let spell = self.spell(fits, blank, stall.start_ns);
        if let Trouble::Stalls {
            count,
            stalled_ns,
            longest,
        } = &mut spell.trouble
        {
            *count += u64::from(stall.start_ns >= spell.end_ns);
            *stalled_ns += stall
                .end_ns
                .saturating_sub(stall.start_ns.max(spell.end_ns));
            if stall.duration_ns() >= longest.duration_ns() {
                let earlier = std::mem::replace(&mut **longest, stall.clone());
                if longest.stack.is_empty() && longest.addresses == earlier.addresses {
                    longest.stack = earlier.stack;
                }
            }
        }
        spell.end_ns = spell.end_ns.max(stall.end_ns);
    }

    /// The stall or the restart that made the server miss these.
    fn spell_behind(&mut self, dropped: &Dropped) -> Option<&mut Spell> {
        if Place::of(dropped) == Place::NoListener {
            return self.absence();
        }
        let covers = |spell: &Spell, ns: u64| {
            matches!(
                spell.trouble,
                Trouble::Stalls { .. } | Trouble::Absence { .. }
            ) && (spell.start_ns..=spell.end_ns + AFTERMATH_NS).contains(&(ns + LEEWAY_NS))
        };
        // A second may have two stalls, and its drops can't be divided between them.
        let ends = [dropped.since_ns, dropped.last_ns];
        let is_covered = |ns: &u64| self.spells.iter().any(|spell| covers(spell, *ns));
        if !dropped.is_overflow() || !ends.iter().all(is_covered) {
            return None;
        }
        let spells = self.spells.iter_mut();
        spells
            .filter(|spell| ends.iter().any(|&ns| covers(spell, ns)))
            .max_by_key(|spell| {
                spell
                    .end_ns
                    .min(dropped.last_ns)
                    .saturating_sub(spell.start_ns.max(dropped.since_ns))
            })
    }

    /// Whether a second lost more than is usual, and whether that was most of a busy port's
    /// traffic.
    fn weigh_drops(&self, second: &Second) -> (bool, bool) {
        let all = second.tally.dropped();
        let share = all as f64 / (second.tally.requests + all).max(1) as f64;
        let usual = self.usual_drops.percentile(50, 1).unwrap_or(0);
        let is_silenced = |spell: &Spell| {
            matches!(
                spell.trouble,
                Trouble::Loss {
                    was_outage: true,
                    ..
                }
            )
        };
        let was_busy = self.spells.iter().any(is_silenced)
            || self
                .recent
                .iter()
                .any(|second| second.tally.requests >= FEWEST_REQUESTS);
        let is_outage = was_busy && share >= 0.5;
        (
            (share >= LOSSY_SHARE && all >= FEWEST_LOSSY)
                || is_outage
                || all >= FEWEST_DROPS.max(UNUSUAL_DROPS * usual),
            is_outage,
        )
    }

    /// The first and the last second of a burst may hold little of it, so they count if the `next`
    /// or the one before is lossy.
    fn judge_drops(&mut self, second: &Second, next: Option<&Second>) {
        let (is_lossy, is_outage) = self.weigh_drops(second);
        let mut neighbours = next.into_iter().chain(self.recent.iter().nth_back(1));
        let is_edge = neighbours.any(|other| self.weigh_drops(other).0);
        self.usual_drops.note(second.tally.dropped());

        for dropped in &second.drops {
            if let Some(spell) = self.spell_behind(dropped) {
                spell.add_drops(dropped);
                continue;
            }
            if !is_lossy && !is_edge {
                continue;
            }
            let place = Place::of(dropped);
            let is_of_place = |spell: &Spell| matches!(spell.trouble, Trouble::Loss { place: known, .. } if known == place);
            // A standing loss, as from a rate limit, must not hide a far larger one.
            let fits = |spell: &Spell| {
                let length_ns = spell.end_ns - spell.start_ns;
                let mean = spell.dropped() / length_ns.div_ceil(SECOND_NS).max(1);
                let is_jump = length_ns >= LONG_SPELL_NS && dropped.count > UNUSUAL_DROPS * mean;
                is_of_place(spell) && !is_jump
            };
            let blank = Trouble::Loss {
                place,
                was_outage: false,
            };
            // The standing one goes on meanwhile.
            for spell in self
                .spells
                .iter_mut()
                .filter(|spell| is_of_place(spell) && !fits(spell))
            {
                spell.end_ns = spell.end_ns.max(dropped.last_ns);
            }
            let spell = self.spell(fits, blank, dropped.since_ns.max(second.start_ns));
            spell.add_drops(dropped);
            spell.end_ns = spell.end_ns.max(dropped.last_ns);
            if let Trouble::Loss { was_outage, .. } = &mut spell.trouble {
                *was_outage |= is_outage;
            }
        }
    }

    fn judge_times(&mut self, second: &Second) {
        let times = &second.tally.time;
        let Some(p99_ns) = times
            .percentile(99.0)
            .filter(|_| times.count() >= FEWEST_REQUESTS)
        else {
            return;
        };
        let explains_it = |spell: &Spell| {
            let fills_queue = matches!(
                spell.trouble,
                Trouble::Loss {
                    place: Place::SocketBuffer,
                    ..
                }
            );
            let holds_up = matches!(
                spell.trouble,
                Trouble::Stalls { .. } | Trouble::Absence { .. }
            );
            (fills_queue || holds_up)
                && spell.is_incident()
                && spell.start_ns < second.end_ns
                && spell.end_ns + AFTERMATH_NS > second.start_ns
        };
        if self.spells.iter().any(explains_it) {
            return;
        }
        let measure = usize::from(second.tally.reply.count() > 0);
        let is_slow =
            |usual_ns: &u64| p99_ns >= (UNUSUAL_P99 * usual_ns).max(usual_ns + NOTICEABLE_NS);
        let Some(usual_ns) = self.usual_p99[measure].percentile(90, 5).filter(is_slow) else {
            return self.usual_p99[measure].note(p99_ns);
        };
        let fits = |spell: &Spell| matches!(spell.trouble, Trouble::Slow { .. });
        let blank = Trouble::Slow {
            usual_ns,
            measure,
            seconds: Vec::new(),
        };
        let spell = self.spell(fits, blank, second.start_ns);
        spell.end_ns = second.end_ns;
        if let Trouble::Slow { seconds, .. } = &mut spell.trouble {
            seconds.push((p99_ns, second.blame.clone()));
            if seconds.len() > LONGEST_SLOW_SECONDS {
                self.usual_p99[measure].note(p99_ns);
            }
        }
    }

    /// Judges the latest second, once the stalls of the next one are known.
    fn judge_latest(&mut self, next: Option<&Second>) {
        let Some(second) = self.recent.back().cloned() else {
            return;
        };
        self.judge_drops(&second, next);
        self.judge_times(&second);
        for spell in self
            .spells
            .iter_mut()
            .filter(|spell| spell.is_judged_late())
        {
            spell.add_steal(&second);
        }
    }

    fn has_ended(spell: &Spell, judged: &Second) -> bool {
        let may_go_on = matches!(
            spell.trouble,
            Trouble::Loss {
                was_outage: true,
                ..
            }
        ) && judged.tally.requests == 0;
        judged.end_ns
            >= spell.end_ns
                + if may_go_on {
                    LONGEST_SILENCE_NS
                } else {
                    QUIET_NS
                }
    }

    fn update(
        &self,
        spell: &Spell,
        wall_offset_ns: u64,
        seen_until_ns: u64,
        is_last: bool,
    ) -> Update {
        let is_ongoing = spell.end_ns + AFTERMATH_NS > seen_until_ns;
        Update {
            number: spell.number,
            incident: spell.describe(self.service, wall_offset_ns, is_ongoing),
            is_new: spell.published_ns.is_none(),
            is_last,
        }
    }

    fn close(&mut self, spell: &Spell, wall_offset_ns: u64) -> Option<Update> {
        if spell.is_incident() {
            return Some(self.update(spell, wall_offset_ns, u64::MAX, true));
        }
        // A slow second here and there is part of what is usual.
        if let Trouble::Slow {
            seconds, measure, ..
        } = &spell.trouble
        {
            for (p99_ns, _) in seconds {
                self.usual_p99[*measure].note(*p99_ns);
            }
        }
        None
    }

    /// `wall_offset_ns` is how far the time of day is ahead of the seconds' clock.
    pub fn take(&mut self, second: Second, wall_offset_ns: u64) -> Vec<Update> {
        self.note_server(&second);
        let routine_ns = self.routine_stall_ns(&second);
        for stall in &second.stalls {
            if !may_be_routine(stall) || stall.duration_ns() > routine_ns {
                self.note_stall(stall);
            }
        }
        self.judge_latest(Some(&second));

        let mut updates = Vec::new();
        for mut spell in std::mem::take(&mut self.spells) {
            spell.add_second(step(self.service, &second));
            if !spell.is_judged_late() {
                spell.add_steal(&second);
            }
            if self
                .recent
                .back()
                .is_some_and(|judged| Self::has_ended(&spell, judged))
            {
                updates.extend(self.close(&spell, wall_offset_ns));
                continue;
            }
            let is_due = |published_ns: u64| {
                published_ns < spell.start_ns + LONG_SPELL_NS
                    || second.end_ns >= published_ns + LONG_SPELL_NS
            };
            if spell.is_incident() && spell.published_ns.is_none_or(is_due) {
                let seen_until_ns = if spell.is_judged_late() {
                    second.start_ns
                } else {
                    second.end_ns
                };
                updates.push(self.update(&spell, wall_offset_ns, seen_until_ns, false));
                spell.published_ns = Some(second.end_ns);
            }
            self.spells.push(spell);
        }
        if self.recent.len() == EARLIER_SECONDS {
            self.recent.pop_front();
        }
        self.recent.push_back(second);
        updates
    }

    /// The last word on each incident that is still open.
    pub fn finish(mut self, wall_offset_ns: u64) -> Vec<Update> {
        self.judge_latest(None);
        let end_ns = self.recent.back().map_or(0, |second| second.end_ns);
        let incidents = self.spells.iter().filter(|spell| spell.is_incident());
        incidents
            .map(|spell| self.update(spell, wall_offset_ns, end_ns, true))
            .collect()
    }
}
