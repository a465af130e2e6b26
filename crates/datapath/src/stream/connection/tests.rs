use std::collections::VecDeque;

use super::*;

/// A message's first byte is its length.
const FRAMING: Framing = Framing::Header(|bytes| crate::stream::Frame::Length(bytes[0].into()));
const MESSAGES: [&[u8]; 3] = [b"\x05abcd", b"\x02e", b"\x08fghijkl"];
const BYTES_PER_CALL: usize = 3;

/// A stream in memory that moves at most [`BYTES_PER_CALL`] at a time.
#[derive(Default)]
struct SlowStream {
    incoming: VecDeque<u8>,
    written: Vec<u8>,
    /// While this is set, writes fail with it.
    write_errno: Option<i32>,
    is_closed: bool,
}

impl AsFd for SlowStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        panic!("a connection must move bytes through its stream, not its descriptor")
    }
}

impl ByteStream for SlowStream {
    fn write_bytes(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(errno) = self.write_errno {
            return Err(io::Error::from_raw_os_error(errno));
        }
        let len = bytes.len().min(BYTES_PER_CALL);
        self.written.extend(&bytes[..len]);
        Ok(len)
    }

    fn read_bytes(&mut self, buffer: &mut [u8], take: Take, _: bool) -> io::Result<(usize, Stamp)> {
        if self.incoming.is_empty() && !self.is_closed {
            return Err(io::Error::from_raw_os_error(libc::EAGAIN));
        }
        let len = self.incoming.len().min(buffer.len()).min(BYTES_PER_CALL);
        buffer[..len].copy_from_slice(&self.incoming.make_contiguous()[..len]);
        if take != Take::Peek {
            self.incoming.drain(..len);
        }
        Ok((len, Stamp::default()))
    }
}

fn stream(connection: &mut Connection<SlowStream>) -> &mut SlowStream {
    &mut connection.writer.stream
}

/// Sends `messages` in one write, with their positions as tokens.
fn send(connection: &mut Connection<SlowStream>, messages: &[&[u8]]) -> io::Result<()> {
    let mut outbox = Outbox::new(messages.len(), 0);
    for (token, message) in (0..).zip(messages) {
        outbox.space(message.len()).copy_from_slice(message);
        outbox.commit(message.len(), token, ());
    }
    connection.send(&outbox, outbox.entries())
}

#[test]
fn partial_writes_keep_every_byte_in_order() {
    let mut connection = Connection::new(SlowStream::default());
    send(&mut connection, &MESSAGES[..2]).unwrap();
    // This one must wait behind the others, although the stream would take some of it.
    send(&mut connection, &MESSAGES[2..]).unwrap();
    assert_eq!(stream(&mut connection).written, b"\x05ab");

    stream(&mut connection).write_errno = Some(libc::EAGAIN);
    assert!(!connection.resume_sending().unwrap());
    stream(&mut connection).write_errno = None;

    for unsent in [2, 1, 1, 0] {
        assert!(connection.resume_sending().unwrap());
        assert_eq!(connection.unsent_messages(), unsent);
    }
    assert_eq!(stream(&mut connection).written, MESSAGES.concat());
}

#[test]
fn abandoning_names_each_message_that_was_not_wholly_written() {
    let mut connection = Connection::new(SlowStream::default());
    send(&mut connection, &MESSAGES).unwrap();
    // That finishes the first message, and starts the second.
    connection.resume_sending().unwrap();
    assert_eq!(connection.abandon_unsent().collect::<Vec<_>>(), [1, 2]);
    assert!(!connection.has_unsent());
    assert_eq!(connection.memory(), 0);
}

#[test]
fn a_failed_write_leaves_its_messages_unsent() {
    let mut connection = Connection::new(SlowStream::default());
    stream(&mut connection).write_errno = Some(libc::EPIPE);
    let error = send(&mut connection, &MESSAGES).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EPIPE));
    assert_eq!(connection.abandon_unsent().collect::<Vec<_>>(), [0, 1, 2]);
}

#[test]
fn a_message_queued_before_connecting_is_written_later() {
    let mut queued = Backlog::default();
    queued.push(2, 7, |out| out.copy_from_slice(b"hi"));
    let mut connection = Connection::new(SlowStream::default());
    connection.swap_unsent(&mut queued);
    assert!(connection.resume_sending().unwrap());
    assert!(!connection.has_unsent());
    assert_eq!(stream(&mut connection).written, b"hi");
}

#[test]
fn messages_split_across_reads_arrive_whole() {
    let mut connection = Connection::new(SlowStream {
        incoming: [&MESSAGES.concat()[..], b"\x09cut"].concat().into(),
        is_closed: true,
        ..SlowStream::default()
    });
    let mut reader = Reader::new(false);
    let mut delivered = Vec::new();
    while let Outcome::Bytes = connection.read(&mut reader, 0, Read::Ready).unwrap() {
        let framed = connection.deliver(reader.bytes(), FRAMING, |payload, _| {
            delivered.push(payload.to_vec());
            true
        });
        assert_eq!(framed, Ok(()));
    }
    assert_eq!(delivered, MESSAGES);
    assert_eq!(connection.undelivered(), b"\x09cut");
}

#[test]
fn a_spinning_reader_peeks_after_idling_and_discards_later() {
    let mut connection = Connection::new(SlowStream::default());
    let mut reader = Reader::new(false);
    let outcome = connection.read(&mut reader, 4, Read::Try).unwrap();
    assert!(matches!(outcome, Outcome::Nothing));

    stream(&mut connection).incoming.extend(b"abcde");
    connection.read(&mut reader, 4, Read::Try).unwrap();
    assert_eq!(reader.bytes(), b"abc");
    assert_eq!(stream(&mut connection).incoming, b"abcde");
    assert_eq!(reader.take_peeked_source(), Some(4));
    connection.discard_peeked(&mut reader).unwrap();

    // It is no longer idle, so this read takes its bytes.
    connection.read(&mut reader, 4, Read::Try).unwrap();
    assert_eq!(reader.bytes(), b"de");
    assert_eq!(reader.take_peeked_source(), None);
    assert!(stream(&mut connection).incoming.is_empty());
}
