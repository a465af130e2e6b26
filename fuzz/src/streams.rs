//! A server's HTTP/2, and captures.

use std::sync::Arc;

use etherparse::PacketBuilder;
use shortwire_datapath::stream::session::{Buffers, Session};
use shortwire_protocols::dns::{Carrier, Client, Queries};
use shortwire_protocols::session::http2::{Http2, Https, ReplyHeader, Template};
use shortwire_protocols::{Codec, Request};

use crate::packets::damaged;

const STREAMS: u8 = 3;

/// The first byte says how the rest is cut. No stream may get two outcomes.
pub fn http2(bytes: &[u8]) {
    let Some((&cut, bytes)) = bytes.split_first() else {
        return;
    };
    let https = Https {
        path: "/".into(),
        uses_get: cut % 2 == 0,
    };
    let mut session = Http2::new(Arc::new(Template::new(&https, "a.test", 443)));
    let mut out = Buffers::default();
    let _ = session.begin(&mut out);
    for tag in 0..STREAMS {
        let _ = session.send(&[0, tag, 0, 1, 7], &mut out);
    }
    for piece in bytes.chunks(usize::from(cut) + 1) {
        if session.receive(piece, &mut out).is_err() {
            break;
        }
        session.stage();
    }
    let (mut rest, mut outcomes) = (&out.replies[..], out.given_up);
    while let Some(header) = ReplyHeader::read(rest) {
        outcomes += 1;
        rest = &rest[ReplyHeader::LEN + usize::from(header.body_len)..];
    }
    assert!(rest.is_empty() && outcomes <= STREAMS.into());
}

/// A pcap file and a pcapng file, each with one query.
fn valid_captures() -> [Vec<u8>; 2] {
    let query =
        b"\0\x07\x01\0\0\x01\0\0\0\0\0\x01\x02ab\0\0\x01\0\x01\0\0\x29\x10\0\0\0\0\0\0\x03opt";
    let mut frame = Vec::new();
    let ip = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([192, 0, 2, 1], [192, 0, 2, 2], 64);
    ip.udp(5000, 53).write(&mut frame, query).expect("it fits");
    let len = frame.len() as u32;
    let words =
        |words: &[u32]| -> Vec<u8> { words.iter().flat_map(|word| word.to_le_bytes()).collect() };
    let pcap = words(&[0xa1b2_c3d4, 4 << 16 | 2, 0, 0, 65_535, 1, 1, 1, len, len]);
    let pcapng = words(&[
        0x0a0d_0d0a,
        28,
        0x1a2b_3c4d,
        1,
        0,
        0,
        28,
        1,
        20,
        1,
        0,
        20,
        6,
        len + 32,
        0,
        0,
        0,
        len,
        len,
    ]);
    [
        [pcap, frame.clone()].concat(),
        [pcapng, frame, words(&[len + 32])].concat(),
    ]
}

/// Whatever is taken from a capture can be sent.
pub fn captures(bytes: &[u8]) {
    for valid in valid_captures() {
        assert!(!bytes.is_empty() || Queries::from_capture(&valid[..]).is_ok());
        let Ok(queries) = Queries::from_capture(&damaged(valid, bytes)[..]) else {
            continue;
        };
        let count = queries.count();
        let client = Client::new(Arc::new(queries), Carrier::Datagram, None);
        for request in (0..count).map(Request::numbered) {
            let mut message = vec![0; client.request_len(request)];
            client.write(request, &mut message);
            assert_eq!(client.mismatch(&message, request), None);
        }
    }
}
