//! DNS over HTTP/2 (RFC 8484 and RFC 9113): a stream for each query.
//!
//! The `h2` crate needs an executor, and allocates and locks for each stream. A client that sends
//! one kind of request, and reads only a status and a body, does without all that.
//!
//! A request comes here as a tag and a length of two bytes each, and the query. A reply leaves as a
//! [`ReplyHeader`] and the body.

mod frame;
mod hpack;
mod request;
mod streams;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use shortwire_datapath::stream::session::{Buffers, Fault, Session, Stage};

pub use request::{Https, Template};

use crate::dns::MAX_QUERY;
use frame::{
    ACK, DATA, END_HEADERS, END_STREAM, Frame, GOAWAY, HEADERS, MAX_31_BITS, PING, PUSH_PROMISE,
    RST_STREAM, SETTINGS, WINDOW_UPDATE, broken, u31, write_frame,
};
use streams::{Stream, Streams};

pub const REQUEST_HEADER: usize = 4;
pub const OK: u16 = 200;
/// Stands for the status of a stream that the server ended without an answer.
pub const RESET: u16 = 0;
/// The same for one that it never looked at, so that it can be asked again.
pub const UNHEARD: u16 = 1;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

const HEADER_TABLE_SIZE: u16 = 1;
const ENABLE_PUSH: u16 = 2;
const MAX_CONCURRENT_STREAMS: u16 = 3;
const INITIAL_WINDOW_SIZE: u16 = 4;

const CANCEL: u32 = 8;
const ENHANCE_YOUR_CALM: u32 = 11;
const DEFAULT_WINDOW: usize = 65_535;
const OUR_WINDOW: u32 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplyHeader {
    /// That of the request.
    pub tag: u16,
    pub status: u16,
    /// It is 0 unless the status is [`OK`].
    pub body_len: u16,
}

impl ReplyHeader {
    pub const LEN: usize = 6;

    #[inline]
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let (fields, _) = bytes.first_chunk::<{ Self::LEN }>()?.as_chunks();
        let [tag, status, body_len] = [0, 1, 2].map(|at| u16::from_ne_bytes(fields[at]));
        Some(Self {
            tag,
            status,
            body_len,
        })
    }

    #[inline]
    pub fn bytes(self) -> [[u8; 2]; 3] {
        [self.tag, self.status, self.body_len].map(u16::to_ne_bytes)
    }
}

pub struct Http2 {
    template: Arc<Template>,
    streams: Streams,
    /// The start of a frame, and of each body that came in several.
    unread: Vec<u8>,
    bodies: HashMap<u32, Vec<u8>>,
    /// Known from the server's first SETTINGS.
    most_streams: Option<usize>,
    send_window: usize,
    /// What the server has sent since we last opened its window.
    received: u32,
    /// The streams below this were open at the last [`Session::expire`].
    stale_below: u32,
    is_going_away: bool,
}

impl Http2 {
    pub fn new(template: Arc<Template>) -> Self {
        Self {
            template,
            streams: Streams::default(),
            unread: Vec::new(),
            bodies: HashMap::new(),
            most_streams: None,
            send_window: DEFAULT_WINDOW,
            received: 0,
            stale_below: 0,
            is_going_away: false,
        }
    }

    /// Hands on the reply of a stream, of which `last` is the end.
    #[inline]
    fn finish(&mut self, id: u32, last: &[u8], out: &mut Buffers) -> Result<(), Fault> {
        let Some(stream) = self.streams.remove(id) else {
            return Ok(());
        };
        let status = stream
            .status
            .ok_or_else(|| broken("a response has no status"))?;
        let start = if self.bodies.is_empty() {
            None
        } else {
            self.bodies.remove(&id)
        };
        let body = match status {
            OK => [start.as_deref().unwrap_or_default(), last],
            _ => [&[][..]; 2],
        };
        // A body that is too long for DNS is handed on as an empty one, which is invalid too.
        let body_len = u16::try_from(body[0].len() + body[1].len()).unwrap_or(0);
        let header = ReplyHeader {
            tag: stream.tag,
            status,
            body_len,
        };
        out.replies.extend_from_slice(header.bytes().as_flattened());
        if body_len > 0 {
            out.replies.extend_from_slice(body[0]);
            out.replies.extend_from_slice(body[1]);
        }
        Ok(())
    }

    #[inline]
    fn on_data(&mut self, frame: Frame<'_>, out: &mut Buffers) -> Result<(), Fault> {
        self.received += frame.payload.len() as u32;
        if self.received >= OUR_WINDOW / 2 {
            let increment = std::mem::take(&mut self.received);
            write_frame(&mut out.wire, WINDOW_UPDATE, 0, 0, |out| {
                out.extend(increment.to_be_bytes())
            });
        }
        let content = frame.content()?;
        if frame.flags & END_STREAM != 0 {
            return self.finish(frame.stream, content, out);
        }
        if let Some(Some(Stream {
            status: Some(OK), ..
        })) = self.streams.slot(frame.stream)
        {
            let body = self.bodies.entry(frame.stream).or_default();
            if body.len() <= usize::from(u16::MAX) {
                body.extend_from_slice(content);
            }
        }
        Ok(())
    }

    /// Only the first field is read, so CONTINUATION frames and trailers can be passed over.
    #[inline]
    fn on_headers(&mut self, frame: Frame<'_>, out: &mut Buffers) -> Result<(), Fault> {
        if let Some(Some(stream)) = self.streams.slot(frame.stream)
            && stream.status.is_none()
        {
            let status = hpack::status(frame.content()?)
                .ok_or_else(|| broken("a response has no status"))?;
            stream.status = (status >= OK).then_some(status);
        }
        if frame.flags & END_STREAM != 0 {
            self.finish(frame.stream, &[], out)?;
        }
        Ok(())
    }

    fn end_without_answer(&mut self, id: u32, status: u16, out: &mut Buffers) -> Result<(), Fault> {
        if let Some(Some(stream)) = self.streams.slot(id) {
            stream.status = Some(status);
        }
        self.finish(id, &[], out)
    }

    fn on_settings(&mut self, frame: Frame<'_>, out: &mut Buffers) -> Result<(), Fault> {
        let mut most_streams = self.most_streams.unwrap_or(usize::MAX);
        for &[high, low, ref value @ ..] in frame.payload.as_chunks::<6>().0 {
            let value = u32::from_be_bytes(*value) as usize;
            match u16::from_be_bytes([high, low]) {
                MAX_CONCURRENT_STREAMS => most_streams = value,
                INITIAL_WINDOW_SIZE if value < MAX_QUERY && !self.template.uses_get => {
                    return Err(broken("its streams have no room for a query"));
                }
                _ => {}
            }
        }
        self.most_streams = Some(most_streams);
        write_frame(&mut out.wire, SETTINGS, ACK, 0, |_| {});
        Ok(())
    }

    /// The server will still answer the streams up to the one that it names.
    fn on_goaway(&mut self, frame: Frame<'_>, out: &mut Buffers) -> Result<(), Fault> {
        let last = u31(frame.payload)?;
        self.is_going_away = true;
        if let code @ 1.. = u31(&frame.payload[4..])? {
            let meaning = if code == ENHANCE_YOUR_CALM {
                ", which asks for less load"
            } else {
                ""
            };
            out.complaint = Some(format!(
                "it sent a GOAWAY with HTTP/2's error code {code}{meaning}."
            ));
        }
        for id in self.streams.open_ids().into_iter().filter(|&id| id > last) {
            self.end_without_answer(id, UNHEARD, out)?;
            out.unheard += 1;
        }
        Ok(())
    }

    /// Returns what is left after the last whole frame.
    #[inline]
    fn read_frames<'a>(
        &mut self,
        mut bytes: &'a [u8],
        out: &mut Buffers,
    ) -> Result<&'a [u8], Fault> {
        while let Some(frame) = Frame::take(&mut bytes)? {
            match frame.kind {
                DATA => self.on_data(frame, out)?,
                HEADERS => self.on_headers(frame, out)?,
                RST_STREAM => self.end_without_answer(frame.stream, RESET, out)?,
                SETTINGS if frame.flags & ACK == 0 => self.on_settings(frame, out)?,
                PING if frame.flags & ACK == 0 => {
                    write_frame(&mut out.wire, PING, ACK, 0, |out| out.extend(frame.payload))
                }
                GOAWAY => self.on_goaway(frame, out)?,
                WINDOW_UPDATE if frame.stream == 0 => {
                    self.send_window = self
                        .send_window
                        .saturating_add(u31(frame.payload)? as usize);
                }
                PUSH_PROMISE => return Err(broken("it pushes, though we asked it not to")),
                _ => {}
            }
        }
        Ok(bytes)
    }
}

impl Session for Http2 {
    fn begin(&mut self, out: &mut Buffers) -> Result<(), Fault> {
        *self = Self::new(Arc::clone(&self.template));
        out.wire.extend(PREFACE);
        write_frame(&mut out.wire, SETTINGS, 0, 0, |out| {
            for (setting, value) in [
                (HEADER_TABLE_SIZE, 0),
                (ENABLE_PUSH, 0),
                (INITIAL_WINDOW_SIZE, OUR_WINDOW),
            ] {
                out.extend(setting.to_be_bytes());
                out.extend(value.to_be_bytes());
            }
        });
        write_frame(&mut out.wire, WINDOW_UPDATE, 0, 0, |out| {
            out.extend(OUR_WINDOW.to_be_bytes())
        });
        Ok(())
    }

    fn receive(&mut self, bytes: &[u8], out: &mut Buffers) -> Result<(), Fault> {
        if self.unread.is_empty() {
            let rest = self.read_frames(bytes, out)?;
            self.unread.extend_from_slice(rest);
            return Ok(());
        }
        let mut unread = std::mem::take(&mut self.unread);
        unread.extend_from_slice(bytes);
        let used = unread.len() - self.read_frames(&unread, out)?.len();
        unread.drain(..used);
        self.unread = unread;
        Ok(())
    }

    fn send(&mut self, mut requests: &[u8], out: &mut Buffers) -> Result<(), Fault> {
        let template = &*self.template;
        while let Some((&[tag_high, tag_low, high, low], rest)) =
            requests.split_first_chunk::<REQUEST_HEADER>()
        {
            let query;
            (query, requests) = rest.split_at(u16::from_be_bytes([high, low]).into());
            let id = self.streams.next_id();
            let flags = if template.uses_get {
                END_HEADERS | END_STREAM
            } else {
                END_HEADERS
            };
            write_frame(&mut out.wire, HEADERS, flags, id, |out| {
                // A server that has made our table smaller waits for this (RFC 7541, section 4.2).
                if id == 1 {
                    out.push(hpack::NO_TABLE);
                }
                template.write_header_block(query, out);
            });
            if !template.uses_get {
                write_frame(&mut out.wire, DATA, END_STREAM, id, |out| {
                    out.extend_from_slice(query)
                });
                self.send_window = self.send_window.saturating_sub(query.len());
            }
            self.streams.push(u16::from_be_bytes([tag_high, tag_low]));
        }
        Ok(())
    }

    fn expire(&mut self, out: &mut Buffers) -> Result<(), Fault> {
        let stale_below = std::mem::replace(&mut self.stale_below, self.streams.next_id());
        for id in self
            .streams
            .open_ids()
            .into_iter()
            .filter(|&id| id < stale_below)
        {
            write_frame(&mut out.wire, RST_STREAM, 0, id, |out| {
                out.extend(CANCEL.to_be_bytes())
            });
            self.streams.remove(id);
            self.bodies.remove(&id);
            out.given_up += 1;
        }
        Ok(())
    }

    fn end(&mut self, out: &mut Buffers) {
        // No stream of the server's was handled, and there is no error.
        write_frame(&mut out.wire, GOAWAY, 0, 0, |out| out.extend([0; 8]));
    }

    #[inline]
    fn stage(&self) -> Stage {
        let ids_left = (MAX_31_BITS - 1).saturating_sub(self.streams.next_id()) as usize / 2;
        match self.most_streams {
            _ if self.is_going_away => Stage::Ending("goaway"),
            _ if ids_left == 0 => Stage::Ending("out_of_streams"),
            None => Stage::Starting,
            Some(most) => {
                let free_streams = most.saturating_sub(self.streams.open).min(ids_left);
                Stage::Open {
                    room: free_streams.min(self.send_window / MAX_QUERY),
                }
            }
        }
    }
}
