use proptest::prelude::*;
use shortwire_datapath::stream::Framing;
use shortwire_model::names::Transport;

use super::*;
use crate::{Codec, Context, Inputs, Protocol, ProtocolSpec};

fn codec(protocol: Protocol, writes: f64) -> Box<dyn Codec> {
    let cache = Wishes {
        writes: Some(writes),
        keys: Some(1),
        value_sizes: Some(0..=0),
        ..Wishes::default()
    };
    let inputs = Inputs {
        transport: Transport::Tcp,
        cache,
        ..Inputs::default()
    };
    let context = Context {
        transport: Transport::Tcp,
        is_http: false,
        timed_every: 1,
    };
    ProtocolSpec::new(protocol, inputs)
        .unwrap()
        .boxed_codec(context)
}

fn frame(codec: &dyn Codec, bytes: &[u8]) -> Frame {
    match codec.framing() {
        Framing::Header(read) => read(bytes),
        other => panic!("{other:?}"),
    }
}

#[test]
fn requests_are_as_the_protocols_describe_them() {
    for (protocol, writes, expected) in [
        (Protocol::Redis, 0.0, "*2|$3|GET|$11|shortwire:0|"),
        (
            Protocol::Redis,
            1.0,
            "*5|$3|SET|$11|shortwire:0|$0||$2|EX|$2|60|",
        ),
        (Protocol::Memcached, 0.0, "get shortwire:0|"),
        (Protocol::Memcached, 1.0, "set shortwire:0 0 60 0||"),
    ] {
        let (codec, request) = (codec(protocol, writes), Request::numbered(5));
        let mut bytes = vec![0; codec.request_len(request)];
        codec.write(request, &mut bytes);
        assert_eq!(
            String::from_utf8(bytes).unwrap().replace("\r\n", "|"),
            expected
        );
    }
}

#[test]
fn an_answer_to_another_request_is_noticed() {
    let request = Request::numbered(0);
    let (reader, writer) = (codec(Protocol::Memcached, 0.0), codec(Protocol::Redis, 1.0));
    assert_eq!(
        reader.mismatch(b"VALUE shortwire:0 0 1\r\nx\r\nEND\r\n", request),
        None
    );
    assert!(
        reader
            .mismatch(b"VALUE shortwire:1 0 1\r\nx\r\nEND\r\n", request)
            .is_some()
    );
    assert!(reader.mismatch(b"STORED\r\n", request).is_some());
    assert!(writer.mismatch(b"$-1\r\n", request).is_some());
}

#[test]
fn keys_are_spread_evenly_and_each_worker_gets_the_whole_mix() {
    let mix = Mix::new(Wishes {
        writes: Some(0.5),
        keys: Some(10),
        ..Wishes::default()
    })
    .unwrap();
    let mut writes_by_key = [0u32; 10];
    for ordinal in (0..400_000).step_by(4) {
        let operation = mix.operation(Request::numbered(ordinal));
        writes_by_key[operation.key as usize] += u32::from(operation.value_len.is_some());
    }
    assert!(
        writes_by_key
            .iter()
            .all(|writes| writes.abs_diff(5000) < 300),
        "{writes_by_key:?}"
    );
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_value_may_hold_anything_and_arrive_in_pieces(value in "(\r\n|END|[a$-]){0,9}") {
        let len = value.len();
        for (protocol, reply) in [
            (Protocol::Redis, format!("${len}\r\n{value}\r\n")),
            (Protocol::Memcached, format!("VALUE shortwire:0 7 {len}\r\n{value}\r\nEND\r\n")),
        ] {
            let (codec, reply) = (codec(protocol, 0.0), reply.as_bytes());
            prop_assert_eq!(codec.read(reply), answer(HIT));
            for cut in 0..reply.len() {
                prop_assert!([Frame::Unknown, Frame::Length(reply.len())].contains(&frame(&*codec, &reply[..cut])));
                prop_assert!(matches!(codec.read(&reply[..cut]), Reply::Invalid(_)));
            }
        }
    }

    #[test]
    fn only_a_whole_frame_is_an_answer(text in "(\r\n|\n|VALUE |END|ERROR|[ 0-9$+*-]){0,9}") {
        for codec in [codec(Protocol::Redis, 0.0), codec(Protocol::Memcached, 0.0)] {
            if let Reply::Answer(_) = codec.read(text.as_bytes()) {
                prop_assert_eq!(frame(&*codec, text.as_bytes()), Frame::Length(text.len()));
            }
        }
    }
}
