//! What comes from the network.

use std::sync::{Arc, LazyLock, Mutex};

use shortwire_datapath::frame::{Address, Datagram, Frame, Visitor};
use shortwire_datapath::stream::Framing;
use shortwire_engine::{Handler, Request, Verdict};
use shortwire_measure::protocol::{Protocol, Reply, dns, echo, native, ntp, payload, radius, snmp, sockperf};
use shortwire_measure::{Payload, Queries, Secret, serve};

struct Echo<'a>(&'a mut Vec<u8>);

impl Visitor for Echo<'_> {
    fn visit<A: Address>(self, datagram: Datagram<'_, A>) -> Result<(), &'static str> {
        let payload = datagram.message(true).payload;
        let len = datagram.reply(self.0, 1500, true, |out| {
            out[..payload.len()].copy_from_slice(payload);
            Some(payload.len())
        });
        self.0.truncate(len.unwrap_or(0));
        Ok(())
    }
}

/// A frame that is accepted must get a reply whose own checksums are right.
pub fn frames(bytes: &[u8]) {
    let mut reply = vec![0; bytes.len() + 2048];
    if Frame::new(bytes).parse(Echo(&mut reply)).is_ok() {
        let verdict = Frame::new(&reply).parse(Echo(&mut vec![0; reply.len() + 2048]));
        assert!(matches!(verdict, Ok(()) | Err("bad_source")), "{verdict:?}");
    }
}

static CLIENTS: LazyLock<Vec<Box<dyn Protocol + Send + Sync>>> = LazyLock::new(|| {
    let queries = Arc::new(Queries::parse(&b"a.test A"[..]).expect("it is a query"));
    vec![
        Box::new(native::Client::new(32, 40, 1)),
        Box::new(echo::Client::new(3)),
        Box::new(sockperf::Client::new(20)),
        Box::new(dns::Client::new(Arc::clone(&queries), false, None)),
        Box::new(dns::Client::new(queries, true, None)),
        Box::new(ntp::Client::default()),
        Box::new(radius::Client::new(&Secret(b"secret".into()), None)),
        Box::new(snmp::Client::new(None, &[])),
        Box::new(payload::Client::new(
            Payload { bytes: vec![0; 8], id_offset: 0, id_size: 2, reply_id_offset: 3 },
            None,
        )),
    ]
});

static SERVER: LazyLock<Mutex<Box<dyn Handler>>> =
    LazyLock::new(|| Mutex::new(Box::new(serve::native_handlers(1, 0, 0)(0))));

/// The bytes as a reply to each client, and as a request to the server, which must never send more than it got.
pub fn protocols(bytes: &[u8]) {
    for client in CLIENTS.iter() {
        if let Reply::Answer(answer) = client.read(bytes) {
            assert!(answer.kind < client.answer_kinds().len().max(1));
            client.misfit(bytes, 0, 0);
        }
        client.explain(bytes);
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
