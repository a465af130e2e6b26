//! The engine's own work for one packet on `af-xdp`: parse and verify, count, run the handler,
//! write the reply's headers and checksums. It runs the real server over a wire that is only
//! memory.

use std::hint::black_box;
use std::net::SocketAddr;
use std::time::Instant;

use criterion::{Criterion, criterion_group, criterion_main};
use shortwire_datapath::seam::Wait;
use shortwire_datapath::wire::{Failures, Outlet, Wire};
use shortwire_datapath::{FrameServer, Options, Report};
use shortwire_engine::internal::{Details, Worker};
use shortwire_engine::{Handler, Request, Verdict};
use shortwire_frame::{Frame, Template};
use shortwire_measure::serve::native_handlers;
use shortwire_sys::xsk::TX_OFFSET;

const SIZE: usize = 100;
const BATCH: usize = 64;
/// As in a UMEM, with a little more so that the frames don't all share a few cache sets.
const FRAME: usize = 2048 + 256;

#[derive(Clone)]
#[repr(align(64))]
struct Buffer([u8; FRAME]);

struct Replies {
    frames: Vec<Buffer>,
    count: usize,
}

impl Outlet for Replies {
    fn space(&mut self) -> Result<&mut [u8], &'static str> {
        Ok(&mut self.frames[self.count % BATCH].0[TX_OFFSET..])
    }

    fn commit(&mut self, len: usize, _token: u64) {
        self.count += 1;
        black_box((self.frames.as_ptr(), len));
    }
}

struct Memory {
    requests: Vec<Vec<u8>>,
    replies: Replies,
}

impl Wire for Memory {
    type Outlet = Replies;

    fn fetch(&mut self, _: usize, _: Wait, _: &mut Failures) -> std::io::Result<bool> {
        Ok(true)
    }

    fn visit(&mut self, mut visit: impl FnMut(Frame<'_>, &mut Replies)) {
        black_box(&self.requests)
            .iter()
            .for_each(|bytes| visit(Frame::new(bytes), &mut self.replies));
    }

    fn outlet(&mut self, _: usize) -> &mut Replies {
        &mut self.replies
    }

    fn flush(&mut self, _: &mut Failures) {}

    fn mtu(&self) -> usize {
        1500
    }

    fn describe(&mut self, _: &mut Report) {}
}

/// Native requests as `load` sends them: all counted, and one in 61 timed.
fn requests(client: SocketAddr, server: SocketAddr) -> Vec<Vec<u8>> {
    let template = Template::new([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2], client.ip(), server);
    let request = |number: usize| {
        let mut frame = vec![0; 256];
        let len = template.request(&mut frame, client.port() + number as u16, SIZE, |payload| {
            let flags = if number.is_multiple_of(61) { 6 } else { 4 };
            payload.fill(number as u8);
            payload[..16].copy_from_slice(&[
                0xf5, 0x57, 1, flags, 0, 0, 0, SIZE as u8, 0, 0, 0, 7, 0, 0, 0, SIZE as u8,
            ]);
        });
        frame.truncate(len);
        frame
    };
    (0..BATCH).map(request).collect()
}

fn echo(request: &Request<'_>, reply: &mut [u8]) -> Verdict {
    reply[..request.payload().len()].copy_from_slice(request.payload());
    Verdict::Reply(request.payload().len())
}

fn measure(
    criterion: &mut Criterion,
    name: &str,
    [client, server]: [SocketAddr; 2],
    handler: impl Handler,
) {
    let replies = Replies {
        frames: vec![Buffer([0; FRAME]); BATCH],
        count: 0,
    };
    let wire = Memory {
        requests: requests(client, server),
        replies,
    };
    let mut datapath = FrameServer::new(wire, [server.ip()].into(), &Options::default());
    let mut worker = Worker {
        handler,
        max_reply: 0,
        counts: Details::default(),
    };
    criterion.bench_function(name, |bencher| {
        bencher.iter_custom(|packets| {
            let (batches, started) = (packets.div_ceil(BATCH as u64), Instant::now());
            for _ in 0..batches {
                worker.answer(&mut datapath);
            }
            started
                .elapsed()
                .mul_f64(packets as f64 / (batches * BATCH as u64) as f64)
        });
    });
    assert_eq!(
        worker.counts.answered, worker.counts.requests,
        "every request must get its reply"
    );
}

fn packet(criterion: &mut Criterion) {
    for (version, ends) in [
        ("IPv4", ["198.18.0.1:40000", "198.18.0.2:4321"]),
        ("IPv6", ["[2001:2::1]:40000", "[2001:2::2]:4321"]),
    ] {
        let ends = ends.map(|end| end.parse().unwrap());
        measure(criterion, &format!("echo {version}"), ends, echo);
        measure(
            criterion,
            &format!("native {version}"),
            ends,
            native_handlers(1, 0, 0)(0),
        );
    }
}

criterion_group!(benches, packet);
criterion_main!(benches);
