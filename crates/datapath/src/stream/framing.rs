//! Finding message boundaries.

use super::MAX_MESSAGE;

/// What the first bytes of a message say about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// Too few to tell.
    Unknown,
    /// Its whole length, which may be more than has arrived.
    Length(usize),
    /// The stream makes no sense from here on, for this reason.
    Bad(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub enum Framing {
    /// Whatever has arrived is a message.
    Any,
    Fixed(usize),
    /// Reads the length from a header.
    Header(fn(&[u8]) -> Frame),
}

impl Framing {
    #[inline]
    fn frame(self, bytes: &[u8]) -> Frame {
        let frame = match self {
            Self::Any => Frame::Length(bytes.len().min(MAX_MESSAGE)),
            Self::Fixed(len) => Frame::Length(len),
            Self::Header(read) => read(bytes),
        };
        match frame {
            Frame::Length(len) if len == 0 || len > MAX_MESSAGE => Frame::Bad("bad_length"),
            other => other,
        }
    }
}

/// The bytes of a connection that have been read but not yet delivered.
#[derive(Default)]
pub struct Inbox(Vec<u8>);

impl Inbox {
    /// The bytes that wait. After a bad frame, they begin with it.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn memory(&self) -> usize {
        self.0.capacity()
    }

    /// Gives back the memory of an empty buffer that is larger than `kept_bytes`.
    pub fn trim(&mut self, kept_bytes: usize) {
        if self.0.is_empty() && self.0.capacity() > kept_bytes {
            self.0 = Vec::new();
        }
    }

    /// Delivers each whole message of what waited plus `fresh`, until `deliver` returns false. The
    /// rest waits.
    #[inline]
    pub fn deliver(
        &mut self,
        fresh: &[u8],
        framing: Framing,
        mut deliver: impl FnMut(&[u8]) -> bool,
    ) -> Result<(), &'static str> {
        let buffered = !self.0.is_empty();
        if buffered {
            self.0.extend_from_slice(fresh);
        }
        let bytes = if buffered { &self.0[..] } else { fresh };
        let mut used = 0;
        let mut result = Ok(());
        while used < bytes.len() {
            match framing.frame(&bytes[used..]) {
                Frame::Length(len) if used + len <= bytes.len() => {
                    used += len;
                    if !deliver(&bytes[used - len..used]) {
                        break;
                    }
                }
                Frame::Length(_) | Frame::Unknown => break,
                Frame::Bad(reason) => {
                    result = Err(reason);
                    break;
                }
            }
        }
        if buffered {
            self.0.drain(..used);
        } else {
            self.0.extend_from_slice(&fresh[used..]);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const FIRST_BYTE: Framing = Framing::Header(|bytes| Frame::Length(bytes[0].into()));

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn messages_survive_any_cuts_and_pauses(
            lens in prop::collection::vec(1u8..40, 0..30),
            cut in 1usize..50,
            pause in 1usize..5,
        ) {
            let messages: Vec<Vec<u8>> = lens.iter().map(|&len| vec![len; len.into()]).collect();
            let (mut inbox, mut got) = (Inbox::default(), Vec::new());
            let stream = messages.concat();
            for piece in stream.chunks(cut).chain(std::iter::repeat_n(&[][..], 30)) {
                inbox.deliver(piece, FIRST_BYTE, |message| {
                    got.push(message.to_vec());
                    got.len() % pause != 0
                }).unwrap();
            }
            prop_assert_eq!(got, messages);
            prop_assert!(inbox.bytes().is_empty());
        }
    }

    #[test]
    fn a_length_of_zero_ends_the_stream_instead_of_looping() {
        let mut inbox = Inbox::default();
        assert_eq!(
            inbox.deliver(&[1, 0, 7], FIRST_BYTE, |_| true),
            Err("bad_length")
        );
        assert_eq!(inbox.bytes(), [0, 7]);
    }
}
