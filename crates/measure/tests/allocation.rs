//! Neither the client nor the server allocates for a packet.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use shortwire_measure::client::{Client, Config, Mode};
use shortwire_measure::{Common, serve};
use shortwire_model::names::{Io, Pacing, Transport};
use shortwire_protocols::{Inputs, Protocol, ProtocolSpec};
use shortwire_sys::stop::Stop;
use shortwire_testbed::{Bed, SERVER_IP};

struct Counting;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

// SAFETY: it passes every call on to the system's allocator. The default `realloc` goes through
// `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's conditions are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's conditions are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The allocations of both ends over a whole run, set-up and report included.
fn allocations(
    bed: Option<&Bed>,
    common: &Common,
    protocol: Protocol,
    mode: Mode,
    flows: usize,
    count: u64,
) -> u64 {
    let before = ALLOCATIONS.load(Ordering::Relaxed);
    let server = serve::Config {
        common: common.clone(),
        protocol,
        listen: if bed.is_some() {
            SERVER_IP
        } else {
            "127.0.0.1:0"
        }
        .parse()
        .unwrap(),
        ..serve::Config::default()
    };
    let start = || serve::start(&server, &Stop::new().unwrap()).unwrap();
    let server = bed.map_or_else(start, |bed| bed.server.enter(start));
    let config = Config {
        common: common.clone(),
        mode,
        protocol: ProtocolSpec::new(protocol, Inputs::default()).unwrap(),
        flows: Some(flows),
        count: Some(count),
        warmup: Duration::ZERO,
        timeout: Duration::from_secs(5),
        timestamps: common.io != Io::AfXdp,
        ..Config::default()
    };
    let run = || {
        Client::new(&config)
            .unwrap()
            .run(server.address(), &Stop::new().unwrap(), |_, _| {})
            .unwrap()
    };
    let outcome = bed.map_or_else(run, |bed| bed.client.enter(run));
    assert_eq!(outcome.run.figures.counts.received, count);
    server.finish().unwrap();
    ALLOCATIONS.load(Ordering::Relaxed) - before
}

#[test]
fn twenty_thousand_more_transactions_allocate_nothing_more() {
    let ping = Mode::Ping {
        interval: Duration::ZERO,
    };
    let open_loop = Mode::Rate {
        per_s: 40e3,
        pacing: Pacing::Poisson,
    };
    for (transport, io, protocol, mode, flows) in [
        (Transport::Udp, Io::Socket, Protocol::Native, ping, 1),
        (
            Transport::Udp,
            Io::Mmsg,
            Protocol::Native,
            Mode::Window(None),
            1,
        ),
        (
            Transport::Udp,
            Io::Mmsg,
            Protocol::Echo,
            Mode::Window(None),
            64,
        ),
        (Transport::Udp, Io::Mmsg, Protocol::Sockperf, open_loop, 8),
        (
            Transport::Udp,
            Io::IoUring,
            Protocol::Native,
            Mode::Window(None),
            16,
        ),
        (
            Transport::Tcp,
            Io::Auto,
            Protocol::Native,
            Mode::Window(None),
            4,
        ),
        (Transport::Tcp, Io::Auto, Protocol::Echo, ping, 1),
        (
            Transport::Udp,
            Io::AfPacket,
            Protocol::Native,
            Mode::Window(None),
            16,
        ),
        (
            Transport::Udp,
            Io::AfXdp,
            Protocol::Native,
            Mode::Window(None),
            16,
        ),
    ] {
        let bed = io.is_bypass().then(Bed::new).flatten();
        if io.is_bypass() && bed.is_none() {
            continue;
        }
        let common = Common {
            transport,
            io,
            workers: Some(1),
            ..Common::default()
        };
        let [few, many] = [1000, 21_000]
            .map(|count| allocations(bed.as_ref(), &common, protocol, mode, flows, count));
        // The margin is for the report's notes, and for each second's summary. One for each batch
        // would be 300.
        assert!(many < few + 60, "{few}, then {many}, with {common:?}");
    }
}
