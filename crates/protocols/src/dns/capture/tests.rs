use etherparse::{PacketBuilder, VlanId};
use proptest::prelude::*;

use super::*;

const QUERY: &[u8] = b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01";

fn udp(port: u16, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    let tagged = PacketBuilder::ethernet2([2; 6], [4; 6]).single_vlan(VlanId::try_new(7).unwrap());
    tagged
        .ipv6([1; 16], [2; 16], 64)
        .udp(40_000, port)
        .write(&mut frame, payload)
        .unwrap();
    frame
}

fn tcp(sequence: u32, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    let ip = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([192, 0, 2, 1], [192, 0, 2, 2], 64);
    ip.tcp(40_000, 53, sequence, 1000)
        .write(&mut frame, payload)
        .unwrap();
    frame
}

fn changed(at: usize, byte: u8) -> Vec<u8> {
    let mut message = QUERY.to_vec();
    message[at] = byte;
    message
}

/// Big-endian pcapng with two interfaces that count in milliseconds. The packets are 1 ms apart.
fn pcapng(packets: &[(u32, Vec<u8>)]) -> Vec<u8> {
    let block = |kind: u32, fields: &[u32], data: &[u8]| {
        let mut body: Vec<u8> = fields
            .iter()
            .flat_map(|field| field.to_be_bytes())
            .collect();
        body.extend(data);
        body.resize(body.len().next_multiple_of(4), 0);
        let len = (body.len() as u32 + 12).to_be_bytes();
        [&kind.to_be_bytes()[..], &len, &body, &len].concat()
    };
    let mut file = block(
        0x0a0d_0d0a,
        &[0x1a2b_3c4d, 1 << 16, u32::MAX, u32::MAX],
        &[],
    );
    file.extend(block(1, &[1 << 16, 0, 9 << 16 | 1, 3 << 24, 0], &[]).repeat(2));
    for (ms, (interface, frame)) in (0..).zip(packets) {
        let len = frame.len() as u32;
        file.extend(block(6, &[*interface, 0, ms, len, len], frame));
    }
    file
}

fn mixed_file() -> Vec<u8> {
    let framed = [&[0, QUERY.len() as u8], QUERY].concat();
    pcapng(&[
        (0, udp(5353, QUERY)),
        (1, udp(5353, QUERY)),
        (0, udp(5353, QUERY)),
        (0, udp(137, QUERY)),
        (0, udp(53, &[QUERY, b"x"].concat())),
        (0, udp(53, &changed(2, 5 << 3))),
        (0, udp(53, &changed(21, 252))),
        (
            0,
            udp(53, &[&changed(11, 1)[..], b"\x01k\0\0\xfa"].concat()),
        ),
        (0, tcp(1, &framed.repeat(2))),
        (0, tcp(1, &framed.repeat(2))),
        (0, tcp(99, &framed[..9])),
    ])
}

#[test]
fn each_packet_gives_queries_or_a_reason() {
    let file = mixed_file();
    assert!(is_capture(&file) && !is_capture(b"a.test A"));
    let skipped = [
        ("duplicate", 2),
        ("not_a_query", 1),
        ("not_dns", 2),
        ("part_of_a_query", 1),
        ("signed", 1),
        ("zone_transfer", 1),
    ];
    let expected = Capture {
        packets: 11,
        queries: 4,
        duration_ns: 8_000_000,
        skipped: skipped.map(|(reason, count)| (reason.into(), count)).into(),
        is_cut_off: false,
    };
    assert_eq!(
        Queries::from_capture(&file[..]).unwrap().capture,
        Some(expected)
    );
}

#[test]
fn a_file_larger_than_the_buffer_is_read_to_its_end() {
    let file = pcapng(&vec![(0, udp(53, QUERY)); 50_000]);
    let capture = Queries::from_capture(&file[..]).unwrap().capture.unwrap();
    assert_eq!((capture.queries, capture.is_cut_off), (50_000, false));
}

#[test]
fn a_capture_without_packets_was_taken_at_the_wrong_place_or_time() {
    let error = Queries::from_capture(&pcapng(&[])[..]).err().unwrap();
    assert!(
        error.contains("It has no packets. Capture where and while queries arrive"),
        "{error}"
    );
}

#[test]
fn every_cut_inside_a_packet_is_noticed() {
    let first = pcapng(&[(0, udp(53, QUERY))]).len();
    let file = pcapng(&vec![(0, udp(53, QUERY)); 2]);
    for len in 4..file.len() {
        match Queries::from_capture(&file[..len]) {
            Ok(queries) => assert_eq!(
                (queries.count(), queries.capture.unwrap().is_cut_off),
                (1, len != first)
            ),
            Err(error) => assert!(
                len < first && error.contains("no DNS queries"),
                "{len}: {error}"
            ),
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_damaged_file_gives_only_well_formed_questions(changes in prop::collection::vec((any::<usize>(), any::<u8>()), 1..6)) {
        let mut file = mixed_file();
        let len = file.len();
        changes.into_iter().for_each(|(at, byte)| file[at % len] = byte);
        if let Ok(queries) = Queries::from_capture(&file[..]) {
            for ordinal in 0..queries.count() {
                let question = queries.query(ordinal).question;
                prop_assert_eq!(question_len(question), Some(question.len()));
            }
        }
    }
}
