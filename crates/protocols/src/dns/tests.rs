use super::*;

fn exchange(change: impl Fn(&mut Vec<u8>)) -> (Reply, bool) {
    let client = Client::new(
        Arc::new(Queries::parse(&b"a.test A\nb.test A"[..]).unwrap()),
        Carrier::Datagram,
        None,
    );
    let mut message = vec![0; client.request_len(Request::numbered(1))];
    client.write(
        Request {
            id: 0x1234,
            seq: 0,
            ordinal: 1,
            counted: true,
            wants_reply: true,
        },
        &mut message,
    );
    assert_eq!(
        message,
        b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x01b\x04test\0\0\x01\0\x01"
    );
    message[2] |= IS_RESPONSE;
    change(&mut message);
    (client.read(&message), client.fits(&message, 1))
}

fn answer(kind: &str, refused: bool) -> Reply {
    let kind = ANSWER_KINDS.iter().position(|name| *name == kind).unwrap();
    Reply::Answer(Answer {
        id: 0x1234,
        kind,
        refused,
        ..Answer::default()
    })
}

#[test]
fn only_noerror_and_nxdomain_in_full_are_useful() {
    assert_eq!(exchange(|_| {}), (answer("NOERROR", false), true));
    assert_eq!(
        exchange(|reply| reply[3] = 3),
        (answer("NXDOMAIN", false), true)
    );
    assert_eq!(
        exchange(|reply| reply[3] = 2),
        (answer("SERVFAIL", true), true)
    );
    assert_eq!(
        exchange(|reply| reply[2] |= IS_TRUNCATED),
        (answer("TRUNCATED", true), true)
    );
}

#[test]
fn the_question_must_be_ours_in_any_letter_case() {
    assert!(exchange(|reply| reply[13] = b'B').1);
    assert!(!exchange(|reply| reply[13] = b'a').1);
    assert!(!exchange(|reply| reply.truncate(15)).1);
    assert!(!exchange(|reply| reply[5] = 0).1);
    assert!(exchange(|reply| (reply[3], reply[5]) = (5, 0)).1);
}

#[test]
fn the_warm_up_asks_for_no_recursion_and_a_line_can_ask_for_edns() {
    let queries = Queries::parse(&b"a.test A\na.test A E\na.test A D"[..]).unwrap();
    let client = Client::new(Arc::new(queries), Carrier::Datagram, None);
    let [plain, edns, dnssec] = [0, 1, 2].map(|ordinal| {
        let mut message = vec![0; client.request_len(Request::numbered(ordinal))];
        client.write(
            Request {
                id: 0,
                seq: 0,
                ordinal,
                counted: ordinal > 0,
                wants_reply: true,
            },
            &mut message,
        );
        message
    });
    assert_eq!(
        [plain[2], edns[2], plain[11], edns[11]],
        [0, RECURSION_DESIRED, 0, 1]
    );
    assert_eq!(edns[plain.len()..], [0, 0, 41, 4, 208, 0, 0, 0, 0, 0, 0]);
    assert_eq!(
        dnssec[plain.len()..],
        [0, 0, 41, 4, 208, 0, 0, 0x80, 0, 0, 0]
    );
}

#[test]
fn badvers_is_not_noerror() {
    let with_opt = |upper: u8| {
        exchange(|reply| {
            reply[11] = 1;
            reply.extend([0, 0, 41, 4, 208, upper, 0, 0, 0, 0, 0]);
        })
        .0
    };
    assert_eq!(
        [with_opt(0), with_opt(1)],
        [answer("NOERROR", false), answer("EXTENDED", true)]
    );
}
