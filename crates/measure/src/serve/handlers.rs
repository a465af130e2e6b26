//! The server's side of each protocol.

use std::sync::Arc;

use shortwire_engine::{Handler, Request, Verdict};
use shortwire_protocols::native::{
    self, CENSUS, COUNTED, HEADER, Header, ONE_WAY, PREFIX, REPLY, SHORTENED, TIMED,
};
use shortwire_protocols::sockperf;
use shortwire_sys::clock;

use super::sessions::Sessions;

/// Ports below this belong to services, which might answer an echo and start an endless exchange.
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// Keeps the CPU busy, as an application would.
#[inline(always)]
fn work_for(ns: u64) {
    #[cold]
    fn spin(ns: u64) {
        let end = clock::now_ns() + ns;
        while clock::now_ns() < end {}
    }
    if ns > 0 {
        spin(ns);
    }
}

pub struct Native {
    pub sessions: Arc<Sessions>,
    pub worker: usize,
    pub max_reply: usize,
    pub work_ns: u64,
}

impl Handler for Native {
    #[inline(always)]
    fn handle(&mut self, request: &Request<'_>, reply: &mut [u8]) -> Verdict {
        let message = request.payload();
        let asked = match Header::parse(message) {
            Ok(_) | Err("other_version") if message[3] & REPLY != 0 => {
                return Verdict::Drop("is_reply");
            }
            Ok(header) if (header.size_or_time as usize) < HEADER => {
                return Verdict::Drop("malformed");
            }
            Ok(header) => header,
            Err("other_version") => {
                reply[..PREFIX]
                    .copy_from_slice(&native::prefix(REPLY, PREFIX as u32).to_be_bytes());
                return Verdict::Reply(PREFIX);
            }
            Err(reason) => return Verdict::Drop(reason),
        };
        let session = asked.session_or_epoch;
        if asked.flags & CENSUS != 0 {
            let (epoch, seen) = self.sessions.census(session);
            Header {
                flags: REPLY | CENSUS,
                len: HEADER as u32,
                session_or_epoch: epoch,
                size_or_time: 0,
                id: seen,
            }
            .write(reply);
            return Verdict::Reply(HEADER);
        }

        let mut len = asked.size_or_time as usize;
        let mut flags = REPLY;
        if len > message.len() && len > self.max_reply.min(reply.len()) {
            len = message.len();
            flags |= SHORTENED;
        }
        let shared = len.min(message.len());
        // The header is replaced below. A copy from the start is aligned, and so is quicker.
        reply[..shared].copy_from_slice(&message[..shared]);
        if len > shared {
            reply[shared..len].fill(0);
        }
        let epoch = if asked.flags & COUNTED != 0 {
            self.sessions.count(self.worker, session)
        } else {
            0
        };
        work_for(self.work_ns);
        if asked.flags & ONE_WAY != 0 {
            return Verdict::Drop("no_reply_wanted");
        }
        let mut time_ns = 0;
        // A time too long for its field is left out rather than cut down.
        if asked.flags & TIMED != 0
            && let Ok(spent) = u32::try_from(request.age().as_nanos())
        {
            time_ns = spent;
            flags |= TIMED;
        }
        Header {
            flags,
            len: len as u32,
            session_or_epoch: epoch,
            size_or_time: time_ns,
            id: asked.id,
        }
        .write(reply);
        Verdict::Reply(len)
    }
}

pub struct Echo {
    /// False over TCP, where a sender can't be forged.
    pub guards_against_loops: bool,
    pub work_ns: u64,
}

impl Handler for Echo {
    #[inline]
    fn handle(&mut self, request: &Request<'_>, reply: &mut [u8]) -> Verdict {
        match request.peer().port() {
            port if self.guards_against_loops && port == request.local().port() => {
                Verdict::Drop("own_source_port")
            }
            ..FIRST_UNPRIVILEGED_PORT if self.guards_against_loops => {
                Verdict::Drop("well_known_source_port")
            }
            _ => {
                let message = request.payload();
                reply[..message.len()].copy_from_slice(message);
                work_for(self.work_ns);
                Verdict::Reply(message.len())
            }
        }
    }
}

pub struct Sockperf {
    pub work_ns: u64,
}

impl Handler for Sockperf {
    #[inline]
    fn handle(&mut self, request: &Request<'_>, reply: &mut [u8]) -> Verdict {
        use sockperf::{FLAGS_AT, FROM_CLIENT, WANTS_REPLY, WARM_UP};
        let message = request.payload();
        match sockperf::flags(message) {
            Err(reason) => Verdict::Drop(reason),
            Ok(flags) if flags & FROM_CLIENT == 0 => Verdict::Drop("is_reply"),
            Ok(flags) if flags & (WANTS_REPLY | WARM_UP) != WANTS_REPLY => {
                Verdict::Drop("no_reply_wanted")
            }
            Ok(flags) => {
                reply[..message.len()].copy_from_slice(message);
                reply[FLAGS_AT] = flags & !FROM_CLIENT;
                work_for(self.work_ns);
                Verdict::Reply(message.len())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use shortwire_protocols::{self as protocol, Answer, Codec, Reply, echo};

    fn native_server(max_reply: usize) -> Native {
        Native {
            sessions: Arc::new(Sessions::new(1)),
            worker: 0,
            max_reply,
            work_ns: 0,
        }
    }

    fn ask_from(port: u16, server: &mut impl Handler, message: &[u8]) -> Result<Vec<u8>, Verdict> {
        let mut reply = vec![0xee; 2000];
        let request = Request::new(
            message,
            ([192, 0, 2, 1], port).into(),
            ([192, 0, 2, 2], 4321).into(),
        );
        match server.handle(&request, &mut reply) {
            Verdict::Reply(len) => Ok(reply[..len].to_vec()),
            dropped => Err(dropped),
        }
    }

    fn ask(server: &mut impl Handler, message: &[u8]) -> Result<Vec<u8>, Verdict> {
        ask_from(40_000, server, message)
    }

    fn request(client: &impl Codec) -> Vec<u8> {
        let mut message = vec![0; client.request_len(shortwire_protocols::Request::numbered(0))];
        client.write(
            protocol::Request {
                id: 77,
                seq: 0,
                ordinal: 0,
                counted: true,
                wants_reply: true,
            },
            &mut message,
        );
        message
    }

    #[test]
    fn a_longer_reply_needs_the_operators_leave() {
        let client = native::Client::new(32, 1000, 1);
        for (max_reply, len, refused) in [(0, 32, true), (999, 32, true), (1000, 1000, false)] {
            let reply = ask(&mut native_server(max_reply), &request(&client)).unwrap();
            let Reply::Answer(answer) = client.read(&reply) else {
                panic!("{reply:?}")
            };
            assert_eq!((reply.len(), answer.id, answer.refused), (len, 77, refused));
        }
    }

    #[test]
    fn another_version_is_told_ours() {
        let client = native::Client::new(32, 32, 1);
        let mut message = request(&client);
        message[2] = 9;
        let notice = ask(&mut native_server(0), &message).unwrap();
        assert_eq!(notice, [0xf5, 0x57, 1, 1, 0, 0, 0, 8]);
        let explanation = client.explain(&[0xf5, 0x57, 9, 1, 0, 0, 0, 8]).unwrap();
        assert!(explanation.contains("version 9") && explanation.contains("version 1"));
    }

    #[test]
    fn echo_ignores_its_own_port_and_well_known_ones() {
        let mut server = Echo {
            guards_against_loops: true,
            work_ns: 0,
        };
        assert_eq!(
            ask_from(4321, &mut server, b"x"),
            Err(Verdict::Drop("own_source_port"))
        );
        assert_eq!(
            ask_from(1023, &mut server, b"x"),
            Err(Verdict::Drop("well_known_source_port"))
        );
        assert_eq!(ask_from(1024, &mut server, b"x"), Ok(b"x".to_vec()));
    }

    fn check_exchange(client: &impl Codec, server: &mut impl Handler) -> Vec<u8> {
        let mut reply = ask(server, &request(client)).unwrap();
        assert!(matches!(
            client.read(&reply),
            Reply::Answer(Answer {
                id: 77,
                refused: false,
                ..
            })
        ));
        assert!(matches!(
            client.read(&reply[..reply.len() - 1]),
            Reply::Invalid(_)
        ));
        let intact = reply.clone();
        *reply.last_mut().unwrap() ^= 0x40;
        assert!(!matches!(
            client.read(&reply),
            Reply::Answer(Answer { id: 77, .. })
        ));
        intact
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_reply_is_recognised_when_whole_and_never_answered(
            size in 24usize..300,
            reply_size in 24usize..300,
            tiny in 1usize..12,
        ) {
            let mut server = native_server(300);
            let reply = check_exchange(&native::Client::new(size, reply_size, 1), &mut server);
            prop_assert_eq!(ask(&mut server, &reply), Err(Verdict::Drop("is_reply")));
            let reply = check_exchange(&sockperf::Client::new(size), &mut Sockperf { work_ns: 0 });
            let answer = ask(&mut Sockperf { work_ns: 0 }, &reply);
            prop_assert_eq!(answer, Err(Verdict::Drop("is_reply")));
            let mut server = Echo { guards_against_loops: true, work_ns: 0 };
            check_exchange(&echo::Client::new(tiny), &mut server);
        }

        #[test]
        fn no_damaged_request_gets_more_than_it_sent(
            damage in prop::collection::vec((0usize..32, any::<u8>()), 0..4),
            len in 0usize..40,
        ) {
            let client = native::Client::new(32, 32, 1);
            for mut message in [request(&client), request(&sockperf::Client::new(32))] {
                damage.iter().for_each(|&(at, byte)| message[at] = byte);
                message.resize(if len % 2 == 0 { 32 } else { len }, 0);
                let replies = [
                    ask(&mut native_server(0), &message),
                    ask(&mut Sockperf { work_ns: 0 }, &message),
                ];
                prop_assert!(replies.iter().flatten().all(|reply| reply.len() <= message.len()));
                let took_as_answer = matches!(client.read(&message), Reply::Answer(_));
                prop_assert!(!took_as_answer || (message.len() == 32 && message[3] & REPLY != 0));
            }
        }
    }
}
