//! Messages that wait for a flush, packed end to end so that neighbours can leave as one GSO train
//! or one write.

/// An outbox counts as full at this many bytes. Its buffer holds one largest message more.
const FULL_BYTES: usize = 128 * 1024;

#[derive(Clone, Copy, Debug)]
pub struct Entry<To> {
    pub start: usize,
    pub end: usize,
    pub token: u64,
    pub to: To,
}

impl<To> Entry<To> {
    #[inline]
    pub fn len(&self) -> usize {
        self.end - self.start
    }
}

pub struct Outbox<To> {
    bytes: Box<[u8]>,
    used: usize,
    entries: Vec<Entry<To>>,
    batch: usize,
}

impl<To> Outbox<To> {
    pub fn new(batch: usize, max_message: usize) -> Self {
        Self {
            bytes: vec![0; FULL_BYTES + max_message].into(),
            used: 0,
            entries: Vec::with_capacity(batch),
            batch,
        }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.entries.len() >= self.batch || self.used >= FULL_BYTES
    }

    /// Where the next message is to be written. The outbox must not be full.
    #[inline]
    pub fn space(&mut self, len: usize) -> &mut [u8] {
        &mut self.bytes[self.used..][..len]
    }

    /// Keeps the first `len` bytes of the last [`Self::space`].
    #[inline]
    pub fn commit(&mut self, len: usize, token: u64, to: To) {
        self.entries.push(Entry {
            start: self.used,
            end: self.used + len,
            token,
            to,
        });
        self.used += len;
    }

    #[inline]
    pub fn entries(&self) -> &[Entry<To>] {
        &self.entries
    }

    /// The bytes of a run of neighbouring entries.
    #[inline]
    pub fn bytes(&self, run: &[Entry<To>]) -> &[u8] {
        &self.bytes[run[0].start..run[run.len() - 1].end]
    }

    #[inline]
    pub fn clear(&mut self) {
        self.entries.clear();
        self.used = 0;
    }
}
