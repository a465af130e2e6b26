//! Remembers lost requests for a while, so that a late reply can be told from a duplicate.

use std::collections::VecDeque;

/// The lost requests among 64 consecutive ones.
struct Block {
    index: u64,
    /// A bit for each request.
    lost: u64,
    forget_at: u64,
}

/// Takes no memory without loss, and 3 bits for each request when all are lost.
#[derive(Default)]
pub struct Overdue {
    blocks: VecDeque<Block>,
    /// Nothing is known any more of requests before this one.
    forgotten_below: u64,
}

impl Overdue {
    /// Sequence numbers must come in rising order.
    pub fn insert(&mut self, seq: u64, forget_at: u64) {
        let index = seq / 64;
        let lost = 1 << (seq % 64);
        match self.blocks.back_mut() {
            Some(block) if block.index == index => {
                block.lost |= lost;
                block.forget_at = forget_at;
            }
            _ => self.blocks.push_back(Block {
                index,
                lost,
                forget_at,
            }),
        }
    }

    fn position(&self, seq: u64) -> Option<usize> {
        let position = self
            .blocks
            .binary_search_by_key(&(seq / 64), |block| block.index)
            .ok()?;
        (self.blocks[position].lost >> (seq % 64) & 1 == 1).then_some(position)
    }

    #[inline]
    pub fn contains(&self, seq: u64) -> bool {
        !self.blocks.is_empty() && self.position(seq).is_some()
    }

    /// Returns whether `seq` was there.
    pub fn remove(&mut self, seq: u64) -> bool {
        let Some(position) = self.position(seq) else {
            return false;
        };
        self.blocks[position].lost &= !(1 << (seq % 64));
        true
    }

    /// When the last request that is still missing will be forgotten.
    pub fn last_horizon_ns(&self) -> Option<u64> {
        self.blocks
            .iter()
            .rev()
            .find(|block| block.lost != 0)
            .map(|block| block.forget_at)
    }

    pub fn is_forgotten(&self, seq: u64) -> bool {
        seq < self.forgotten_below
    }

    #[inline]
    pub fn forget(&mut self, now: u64) {
        while let Some(block) = self.blocks.pop_front_if(|block| block.forget_at < now) {
            if block.lost != 0 {
                self.forgotten_below = block.index * 64 + u64::from(block.lost.ilog2()) + 1;
            }
        }
    }
}
