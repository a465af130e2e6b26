use proptest::prelude::*;

use super::*;
use crate::payload::Payload;
use crate::radius::Login;

fn request(client: &dyn Codec, id: u64) -> Vec<u8> {
    let mut message = vec![0; client.request_len(Request::numbered(0))];
    client.write(
        Request {
            id,
            seq: id,
            ordinal: 0,
            counted: true,
            wants_reply: true,
        },
        &mut message,
    );
    message
}

fn kind(client: &dyn Codec, message: &[u8]) -> (&'static str, bool) {
    match client.read(message) {
        Reply::Answer(answer) => (client.answer_kinds()[answer.kind], answer.refused),
        Reply::Invalid(reason) => (reason, true),
        census => panic!("{census:?}"),
    }
}

fn clients() -> [Box<dyn Codec>; 4] {
    let secret = Secret(b"secret".into());
    [
        Box::new(ntp::Client::default()),
        Box::new(radius::Client::new(
            &secret,
            Some(&Login {
                user: "a".into(),
                password: secret.clone(),
            }),
        )),
        Box::new(snmp::Client::new(None, &[])),
        Box::new(payload::Client::new(
            Payload {
                bytes: vec![1; 9],
                id_offset: 1,
                id_size: 2,
                reply_id_offset: 5,
            },
            None,
        )),
    ]
}

#[test]
fn only_a_synchronised_ntp_server_gives_the_time() {
    for (first, stratum, reference, expected) in [
        (0x24, 2, b"RATE", "TIME"),
        (0xe4, 2, b"\0\0\0\0", "UNSYNCHRONIZED"),
        (0x24, 16, b"\0\0\0\0", "UNSYNCHRONIZED"),
        (0xe4, 0, b"\0\0\0\0", "UNSYNCHRONIZED"),
        (0xe4, 0, b"RATE", "KOD_RATE"),
        (0xe4, 0, b"DENY", "KOD_DENY"),
        (0xe4, 0, b"CRYP", "KOD_OTHER"),
        (0x23, 2, b"\0\0\0\0", "not_a_reply"),
    ] {
        let reply = [&[first, stratum][..], &[0; 10], reference, &[0; 32]].concat();
        assert_eq!(
            kind(&ntp::Client::default(), &reply),
            (expected, expected != "TIME")
        );
    }
}

#[test]
fn an_snmp_get_is_encoded_by_the_book_and_its_reply_must_name_our_oid() {
    let client = snmp::Client::new(None, &[".1.3.6.1.4.1.2021.128".parse().unwrap()]);
    let mut message = request(&client, 7);
    let expected = b"\x30\x2a\x02\x01\x01\x04\x06public\xa0\x1d\x02\x04\x40\0\0\x07\
                     \x02\x01\0\x02\x01\0\x30\x0f\x30\x0d\
                     \x06\x09\x2b\x06\x01\x04\x01\x8f\x65\x81\x00\x05\0";
    assert_eq!(message, expected);
    assert_eq!(kind(&client, &message).0, "not_a_reply");
    message[13] = 0xa2;
    let changed = |at: usize, byte| {
        kind(
            &client,
            &[&message[..at], &[byte], &message[at + 1..]].concat(),
        )
    };
    assert_eq!(changed(42, 0x04), ("NO_ERROR", false));
    assert_eq!(changed(42, 0x81), ("NO_SUCH_INSTANCE", true));
    assert_eq!(changed(23, 5), ("GEN_ERR", true));
    assert_eq!(changed(41, 1).0, "payload_differs");
    assert!(
        ["", "1", "1.40", "3.1", "sysUpTime.0", "1..3"]
            .iter()
            .all(|text| text.parse::<snmp::Oid>().is_err())
    );
}

#[test]
fn a_radius_reply_fits_only_its_own_request_and_secret() {
    use md5::{Digest, Md5};
    let client = &*clients()[1];
    let signed = |secret: &[u8], attributes: &[u8]| {
        let start = [2, 9, 0, 20 + attributes.len() as u8];
        let digest = Md5::digest([&start, &request(client, 9)[4..20], attributes, secret].concat());
        [&start, &digest[..], attributes].concat()
    };
    assert_eq!(
        client.mismatch(&signed(b"secret", &[18, 3, 1]), Request::numbered(9)),
        None
    );
    assert_eq!(
        client.mismatch(&signed(b"secret", &[]), Request::numbered(9 + 256)),
        Some("bad_authenticator")
    );
    assert_eq!(
        client.mismatch(&signed(b"other", &[]), Request::numbered(9)),
        Some("bad_authenticator")
    );
    assert_eq!(
        client.mismatch(
            &signed(b"secret", &[&[80, 18][..], &[0; 16]].concat()),
            Request::numbered(9)
        ),
        Some("bad_authenticator")
    );
    assert_eq!(
        client.mismatch(&signed(b"secret", &[18, 0]), Request::numbered(9)),
        Some("malformed")
    );
}

#[test]
fn a_boxed_codec_has_its_census_request() {
    let context = Context {
        transport: Default::default(),
        is_http: false,
        timed_every: 1,
    };
    assert!(
        ProtocolSpec::default()
            .boxed_codec(context)
            .census_request()
            .is_some()
    );
}

#[test]
fn an_input_that_a_protocol_does_not_use_names_those_that_do() {
    let inputs = Inputs {
        secret: Some(Secret(b"x".into())),
        ..Inputs::default()
    };
    let refusal = ProtocolSpec::new(Protocol::Ntp, inputs)
        .unwrap_err()
        .to_string();
    assert_eq!(
        refusal,
        "`secret_file` needs `protocol` radius, snmp, redis or memcached."
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..crate::seeded() })]

    #[test]
    fn damaged_messages_never_panic(
        changes in prop::collection::vec((0usize..100, any::<u8>()), 0..5),
        len in 0usize..120,
    ) {
        for client in clients() {
            let mut message = request(&*client, 1);
            message.resize(len, 0);
            for (at, byte) in &changes {
                if let Some(old) = message.get_mut(*at) {
                    *old = *byte;
                }
            }
            if let Reply::Answer(answer) = client.read(&message) {
                prop_assert!(answer.kind < client.answer_kinds().len().max(1));
            }
            let _ = (client.mismatch(&message, Request::numbered(1)), client.explain(&message));
        }
    }
}
