//! The kernel's reasons for the drops that `explain` sees, in words.

use std::collections::{BTreeMap, HashMap};

use shortwire_model::drops::{self, Cause, KernelDrop};
use shortwire_sys::trace::{DropCount, Tracer};

use crate::symbols::Symbols;

/// What each count has gained.
pub fn since(before: &[DropCount], after: &[DropCount]) -> Vec<DropCount> {
    let gained = |now: &DropCount| {
        let then = before
            .iter()
            .find(|then| (then.cause, then.is_request) == (now.cause, now.is_request));
        DropCount {
            count: now.count - then.map_or(0, |then| then.count),
            ..*now
        }
    };
    after
        .iter()
        .map(gained)
        .filter(|drop| drop.count > 0)
        .collect()
}

pub struct Names {
    reasons: HashMap<u32, String>,
    /// The kernel's functions, by the addresses at which they have dropped something.
    places: HashMap<u64, Option<String>>,
}

impl Names {
    pub fn new(reasons: HashMap<u32, String>) -> Self {
        Self {
            reasons,
            places: HashMap::new(),
        }
    }

    /// Looks up the places that are new, in one pass over the kernel's symbols. Returns whether
    /// there were any, since that takes tens of milliseconds.
    pub fn learn(&mut self, causes: impl Iterator<Item = (u32, u64)>) -> bool {
        let mut new: Vec<u64> = causes.map(|(_, place)| place).collect();
        new.retain(|place| !self.places.contains_key(place));
        if !new.is_empty() {
            let symbols = Symbols::around(&new);
            let named = |&place: &u64| (place, symbols.name(place).map(Into::into));
            self.places.extend(new.iter().map(named));
        }
        !new.is_empty()
    }

    /// A reason's name, and that of the function at `place`.
    pub fn of(&self, (code, place): (u32, u64)) -> (String, Option<String>) {
        let reason = self
            .reasons
            .get(&code)
            .cloned()
            .unwrap_or_else(|| format!("REASON_{code}"));
        (reason, self.places.get(&place).cloned().flatten())
    }
}

/// The drops that lose a message, most frequent first. Dropping a copy or a repeat loses none.
pub fn describe(tracer: &Tracer, drops: &[DropCount]) -> Vec<KernelDrop> {
    if drops.is_empty() {
        return Vec::new();
    }
    let mut names = Names::new(tracer.drop_reasons());
    names.learn(drops.iter().map(|drop| drop.cause));
    let mut counts: BTreeMap<_, u64> = BTreeMap::new();
    for drop in drops.iter().filter(|drop| drop.count > 0) {
        *counts
            .entry((names.of(drop.cause), drop.is_request))
            .or_default() += drop.count;
    }
    let mut described = Vec::new();
    for (((reason, place), is_request), count) in counts {
        let (cause, meaning) = drops::explain(&reason, place.as_deref());
        if cause != Cause::Routine {
            let meaning = meaning.map(Into::into);
            described.push(KernelDrop {
                reason,
                meaning,
                place,
                is_request,
                is_routine: false,
                count,
            });
        }
    }
    described.sort_by_key(|drop| std::cmp::Reverse(drop.count));
    described
}
