//! What comes from the network.

use std::sync::{Arc, LazyLock, Mutex};

use etherparse::PacketBuilder;
use etherparse::checksum::Sum16BitWords;
use shortwire_datapath::stream::Framing;
use shortwire_engine::{Handler, Request, Verdict};
use shortwire_frame::{Address, Datagram, Frame, Visitor};
use shortwire_measure::serve;
use shortwire_model::names::Transport;
use shortwire_protocols::dns::Queries;
use shortwire_protocols::payload::Payload;
use shortwire_protocols::{
    self as protocol, Codec, Context, Inputs, Reply, Secret, Spec, dns, echo, memcached, native,
    ntp, payload, radius, redis, snmp, sockperf,
};

struct Echo<'a>(&'a mut Vec<u8>);

impl Visitor for Echo<'_> {
    fn visit<A: Address>(self, datagram: Datagram<'_, A>) -> Result<(), &'static str> {
        let payload = datagram.message(true).payload;
        let len = datagram.reply(self.0, 1500, datagram.marks(), |out| {
            out[..payload.len()].copy_from_slice(payload);
            Some(payload.len())
        });
        self.0.truncate(len.unwrap_or(0));
        Ok(())
    }
}

/// Flips the bits of `valid` that `changes` names, and appends the rest. Random bytes would pass no
/// first check.
pub fn damaged(mut valid: Vec<u8>, changes: &[u8]) -> Vec<u8> {
    valid.resize(valid.len().max(changes.len()), 0);
    valid
        .iter_mut()
        .zip(changes)
        .for_each(|(byte, change)| *byte ^= change);
    valid
}

/// `choices` picks IPv6, a VLAN, a payload's length, and whether the checksums are mended after the
/// damage.
fn frame(choices: u8, changes: &[u8]) -> Vec<u8> {
    let [is_ipv6, has_vlan, mends] = [1, 2, 4].map(|bit| choices & bit != 0);
    let link = PacketBuilder::ethernet2([2; 6], [4; 6]);
    let ip = match is_ipv6 {
        true => link.ipv6([0x20; 16], [0x21; 16], 64),
        false => link.ipv4([192, 0, 2, 1], [192, 0, 2, 2], 64),
    };
    let mut valid = Vec::new();
    ip.udp(5000, 4321)
        .write(&mut valid, &vec![7; usize::from(choices >> 3) * 11])
        .expect("it fits");
    if has_vlan {
        valid.splice(12..12, [0x81, 0, 0, 5]);
    }
    let mut frame = damaged(valid, changes);
    if mends && !is_ipv6 {
        let header = &mut frame[if has_vlan { 18 } else { 14 }..];
        header[10..12].fill(0);
        let sum = Sum16BitWords::new()
            .add_slice(&header[..20])
            .ones_complement();
        header[10..12].copy_from_slice(&sum.to_ne_bytes());
        header[26..28].fill(0);
    }
    frame
}

/// A frame that is accepted must get a reply whose own checksums are right.
pub fn frames(bytes: &[u8]) {
    let Some((&choices, changes)) = bytes.split_first() else {
        return;
    };
    let frame = frame(choices, changes);
    for bytes in [changes, &frame, &frame[..changes.len()]] {
        let mut reply = vec![0; bytes.len() + 2048];
        if Frame::new(bytes).parse(Echo(&mut reply)).is_ok() && !reply.is_empty() {
            let verdict = Frame::new(&reply).parse(Echo(&mut vec![0; reply.len() + 2048]));
            assert!(matches!(verdict, Ok(()) | Err("bad_source")), "{verdict:?}");
        }
    }
}

fn cache<S: Spec>() -> S::Codec {
    let context = Context {
        transport: Transport::Tcp,
        is_http: false,
        timed_every: 1,
    };
    S::new(Inputs::default())
        .expect("the defaults are valid")
        .codec(context)
}

fn clients() -> Vec<Box<dyn Codec + Send + Sync>> {
    let queries = Arc::new(Queries::parse(&b"a.test A"[..]).expect("it is a query"));
    vec![
        Box::new(native::Client::new(32, 40, 1)),
        Box::new(echo::Client::new(3)),
        Box::new(sockperf::Client::new(20)),
        Box::new(dns::Client::new(
            Arc::clone(&queries),
            dns::Carrier::Datagram,
            None,
        )),
        Box::new(dns::Client::new(
            Arc::clone(&queries),
            dns::Carrier::Http,
            None,
        )),
        Box::new(cache::<redis::Spec>()),
        Box::new(cache::<memcached::Spec>()),
        Box::new(dns::Client::new(queries, dns::Carrier::Stream, None)),
        Box::new(ntp::Client::default()),
        Box::new(radius::Client::new(&Secret(b"secret".into()), None)),
        Box::new(snmp::Client::new(None, &[])),
        Box::new(payload::Client::new(
            Payload {
                bytes: vec![0; 8],
                id_offset: 0,
                id_size: 2,
                reply_id_offset: 3,
            },
            None,
        )),
    ]
}

static CLIENTS: LazyLock<Vec<Box<dyn Codec + Send + Sync>>> = LazyLock::new(clients);

static REQUESTS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let write = |client: Box<dyn Codec + Send + Sync>| {
        let mut bytes = vec![0; client.request_len(protocol::Request::numbered(0))];
        client.write(
            protocol::Request {
                id: 0,
                seq: 0,
                ordinal: 0,
                counted: true,
                wants_reply: true,
            },
            &mut bytes,
        );
        bytes
    };
    clients().into_iter().map(write).collect()
});

static SERVER: LazyLock<Mutex<Box<dyn Handler>>> =
    LazyLock::new(|| Mutex::new(Box::new(serve::native_handlers(1, 0, 0)(0))));

/// A reply is much like its request, so the bytes also serve as changes to each client's request.
pub fn protocols(bytes: &[u8]) {
    message(bytes);
    REQUESTS
        .iter()
        .for_each(|request| message(&damaged(request.clone(), bytes)));
}

/// The bytes as a reply to each client, and as a request to the server, which must never send more
/// than it got.
fn message(bytes: &[u8]) {
    for client in CLIENTS.iter() {
        if let Reply::Answer(answer) = client.read(bytes) {
            assert!(answer.kind < client.answer_kinds().len().max(1));
            client.mismatch(bytes, protocol::Request::numbered(0));
        }
        client.explain(bytes);
        client.explain_refusal(bytes);
        if let Framing::Header(frame) = client.framing() {
            frame(bytes);
        }
    }
    let (address, mut reply) = (([192, 0, 2, 1], 4321).into(), vec![0; bytes.len() + 64]);
    let verdict = SERVER
        .lock()
        .expect("there is one thread")
        .handle(&Request::new(bytes, address, address), &mut reply);
    assert!(!matches!(verdict, Verdict::Reply(len) if len > bytes.len()));
}
