use proptest::prelude::*;

use super::*;

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_frame(&mut bytes, kind, flags, stream, |out| out.extend(payload));
    bytes
}

/// A session whose server allows 4 streams, of which those with the tags 10, 11 and 12 are open.
fn with_three_streams() -> Http2 {
    let https = Https {
        path: "/q".into(),
        uses_get: false,
    };
    let mut session = Http2::new(Arc::new(Template::new(&https, "a.test", 443)));
    let mut out = Buffers::default();
    session.begin(&mut out).unwrap();
    assert_eq!(session.stage(), Stage::Starting);
    session
        .receive(&frame(SETTINGS, 0, 0, &[0, 3, 0, 0, 0, 4]), &mut out)
        .unwrap();
    session
        .send(b"\0\x0a\0\x01x\0\x0b\0\x01y\0\x0c\0\x01z", &mut out)
        .unwrap();
    assert_eq!(session.stage(), Stage::Open { room: 1 });
    session
}

fn reply(tag: u16, status: u16, body: &[u8]) -> Vec<u8> {
    let header = ReplyHeader {
        tag,
        status,
        body_len: body.len() as u16,
    };
    [header.bytes().as_flattened(), body].concat()
}

/// Padding, a priority, an interim response, a body in pieces, trailers, an error and a reset.
fn lively_server() -> Vec<u8> {
    [
        frame(HEADERS, END_HEADERS, 3, b"\x08\x03103"),
        frame(HEADERS, END_HEADERS | 0x28, 3, b"\x01\0\0\0\0\0\x88\0"),
        frame(DATA, 0x08, 3, b"\x02ab\0\0"),
        frame(HEADERS, END_HEADERS, 1, b"\x08\x03429"),
        frame(PING, 0, 0, &[7; 8]),
        frame(DATA, END_STREAM, 1, b"slow down"),
        frame(DATA, 0, 3, b"cd"),
        frame(HEADERS, END_HEADERS | END_STREAM, 3, b"\0\x01a\x01b"),
        frame(RST_STREAM, 0, 5, &[0, 0, 0, 7]),
        frame(RST_STREAM, 0, 1, &[0; 4]),
    ]
    .concat()
}

#[test]
fn replies_survive_any_cut() {
    for cut in 1..100 {
        let (mut session, mut out) = (with_three_streams(), Buffers::default());
        for piece in lively_server().chunks(cut) {
            session.receive(piece, &mut out).unwrap();
        }
        assert_eq!(
            out.replies,
            [
                reply(10, 429, b""),
                reply(11, OK, b"abcd"),
                reply(12, RESET, b"")
            ]
            .concat()
        );
        assert_eq!(out.wire, frame(PING, ACK, 0, &[7; 8]));
        assert_eq!(session.stage(), Stage::Open { room: 4 });
    }
}

#[test]
fn a_goaway_returns_only_the_streams_after_its_last() {
    let (mut session, mut out) = (with_three_streams(), Buffers::default());
    session
        .receive(&frame(GOAWAY, 0, 0, &[0, 0, 0, 1, 0, 0, 0, 0]), &mut out)
        .unwrap();
    assert_eq!((out.unheard, session.stage()), (2, Stage::Ending("goaway")));
    session
        .receive(&frame(HEADERS, END_STREAM, 1, &[0x8e]), &mut out)
        .unwrap();
    assert_eq!(
        out.replies,
        [
            reply(11, UNHEARD, b""),
            reply(12, UNHEARD, b""),
            reply(10, 500, b"")
        ]
        .concat()
    );
}

#[test]
fn a_stream_that_is_never_answered_is_cancelled_after_a_whole_period() {
    let (mut session, mut out) = (with_three_streams(), Buffers::default());
    session.expire(&mut out).unwrap();
    session.send(b"\0\x0d\0\x01x", &mut out).unwrap();
    assert_eq!(
        (out.given_up, session.stage()),
        (0, Stage::Open { room: 0 })
    );
    session.expire(&mut out).unwrap();
    assert_eq!(
        (out.given_up, session.stage()),
        (3, Stage::Open { room: 3 })
    );
    assert!(
        out.wire
            .ends_with(&frame(RST_STREAM, 0, 5, &CANCEL.to_be_bytes()))
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..crate::seeded() })]

    #[test]
    fn damage_never_answers_a_stream_twice(changes in prop::collection::vec((any::<usize>(), any::<u8>()), 1..4)) {
        let mut bytes = lively_server().repeat(2);
        let len = bytes.len();
        changes.into_iter().for_each(|(at, byte)| bytes[at % len] = byte);
        let (mut session, mut out) = (with_three_streams(), Buffers::default());
        let _ = session.receive(&bytes, &mut out);
        let (mut rest, mut tags) = (&out.replies[..], Vec::new());
        while let Some(header) = ReplyHeader::read(rest) {
            prop_assert!((10..=12).contains(&header.tag) && !tags.contains(&header.tag));
            tags.push(header.tag);
            rest = &rest[ReplyHeader::LEN + usize::from(header.body_len)..];
        }
        prop_assert!(rest.is_empty() && tags.len() + out.given_up <= 3);
    }
}
