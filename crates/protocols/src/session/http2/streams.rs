//! The streams of one connection.

use std::collections::VecDeque;

#[derive(Clone, Copy)]
pub struct Stream {
    pub tag: u16,
    /// Once the final response's headers have come.
    pub status: Option<u16>,
}

/// The streams that await their replies.
#[derive(Default)]
pub struct Streams {
    /// From the oldest open one on. Those that have ended since are `None`.
    slots: VecDeque<Option<Stream>>,
    /// How many came before the first slot.
    passed: u32,
    pub open: usize,
}

impl Streams {
    /// A client's streams have the odd numbers.
    #[inline]
    fn id_at(&self, slot: usize) -> u32 {
        2 * (self.passed + slot as u32) + 1
    }

    #[inline]
    pub fn next_id(&self) -> u32 {
        self.id_at(self.slots.len())
    }

    #[inline]
    pub fn slot(&mut self, id: u32) -> Option<&mut Option<Stream>> {
        let slot = (id / 2).checked_sub(self.passed).filter(|_| id % 2 == 1)?;
        self.slots.get_mut(slot as usize)
    }

    #[inline]
    pub fn push(&mut self, tag: u16) {
        self.slots.push_back(Some(Stream { tag, status: None }));
        self.open += 1;
    }

    #[inline]
    pub fn remove(&mut self, id: u32) -> Option<Stream> {
        let stream = self.slot(id)?.take()?;
        self.open -= 1;
        while self.slots.pop_front_if(|slot| slot.is_none()).is_some() {
            self.passed += 1;
        }
        Some(stream)
    }

    pub fn open_ids(&self) -> Vec<u32> {
        let open = (0..self.slots.len()).filter(|&slot| self.slots[slot].is_some());
        open.map(|slot| self.id_at(slot)).collect()
    }
}
