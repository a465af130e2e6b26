//! Whole runs on virtual time: the real loop and the real server's handler, over a made-up network.

use std::cell::Cell;
use std::collections::VecDeque;
use std::net::SocketAddr;

use shortwire_base::ErrorKind;
use shortwire_datapath::Report;
use shortwire_datapath::seam::{Datapath, Message, Room};
use shortwire_datapath::stream::Framing;
use shortwire_engine::{self as engine, Handler, Verdict};
use shortwire_model::counts::Counts;
use shortwire_model::run::Staller;
use shortwire_protocols::{Answer, Matching, Reply, Request, native};

use super::*;
use crate::client::collector::Collector;
use crate::client::machine::LostByDirection;
use crate::client::workload::{Ordinals, Pace};
use crate::pacer::Spacing;
use crate::serve::native_handlers;
use crate::tally::Shape;

const US: u64 = 1000;
const MS: u64 = 1000 * US;
const SECOND: u64 = 1000 * MS;
const ROUND_TRIP: u64 = 100 * US;
/// What a call of the datapath takes.
const CALL: u64 = US;
const TIME_TO_RECONNECT: u64 = MS;

impl Clock for &Cell<u64> {
    fn now_ns(&self) -> u64 {
        self.get()
    }

    fn wall_ns(&self) -> u64 {
        0
    }

    fn thread_cpu_ns(&self) -> u64 {
        0
    }
}

/// What happens to one message.
#[derive(Clone, Copy)]
enum Event {
    ReplyAfter(u64),
    LoseRequest,
    LoseReply,
    FailToSend,
    /// The server ends the connection instead of answering.
    Close,
    CloseForGood,
    /// It is answered, but the client is not running for this long.
    FreezeClient(u64),
    /// It is lost, and the user presses Ctrl-C.
    Interrupt,
}

const PROMPT: Event = Event::ReplyAfter(ROUND_TRIP);

/// One flow to a server. `script` gets each message's number and the time.
struct Network<'a, H, S> {
    time: &'a Cell<u64>,
    stop: &'a Stop,
    server: H,
    script: S,
    messages: u64,
    queued: Vec<(u64, Vec<u8>)>,
    /// By their time of arrival.
    replies: VecDeque<(u64, Vec<u8>)>,
    batch: Vec<Vec<u8>>,
    failures: Vec<u64>,
    /// When the connection is there again, if it has ended.
    reopens_ns: Option<u64>,
    has_just_closed: bool,
}

fn address() -> SocketAddr {
    ([192, 0, 2, 1], 40_000).into()
}

impl<H: Handler, S: FnMut(u64, u64) -> Event> Network<'_, H, S> {
    fn answer(&mut self, request: &[u8], delay: Option<u64>) {
        let mut reply = vec![0; request.len()];
        let verdict = self.server.handle(
            &engine::Request::new(request, address(), address()),
            &mut reply,
        );
        if let (Verdict::Reply(len), Some(delay)) = (verdict, delay) {
            let arrival = self.time.get() + delay;
            let place = self.replies.partition_point(|(other, _)| *other <= arrival);
            self.replies.insert(place, (arrival, reply[..len].to_vec()));
        }
    }

    fn close(&mut self, reopens_ns: u64) {
        self.replies.clear();
        self.reopens_ns = Some(reopens_ns);
        self.has_just_closed = true;
    }
}

impl<H: Handler, S: FnMut(u64, u64) -> Event> Datapath for Network<'_, H, S> {
    fn receive(&mut self, wait: Wait) -> Result<bool> {
        let longest = if let Wait::For(ns) = wait { ns } else { 0 };
        let arrival = self.replies.front().map(|(arrival, _)| *arrival);
        let events = [
            arrival,
            self.reopens_ns,
            Some(self.time.get().saturating_add(longest)),
        ];
        let wake = events.into_iter().flatten().min().unwrap();
        assert!(wake < 3600 * SECOND, "it would sleep for ever");
        self.time.set(wake.max(self.time.get() + CALL));

        let now = self.time.get();
        self.reopens_ns.take_if(|time| *time <= now);
        while let Some((_, reply)) = self.replies.pop_front_if(|(arrival, _)| *arrival <= now) {
            self.batch.push(reply);
        }
        Ok(!self.batch.is_empty())
    }

    fn flush(&mut self) {
        for (token, request) in std::mem::take(&mut self.queued) {
            if self.reopens_ns.is_some() {
                break;
            }
            let now = self.time.get();
            match (self.script)(self.messages, now) {
                Event::ReplyAfter(delay) => self.answer(&request, Some(delay)),
                Event::LoseRequest => {}
                Event::LoseReply => self.answer(&request, None),
                Event::FailToSend => self.failures.push(token),
                Event::Close => self.close(now + TIME_TO_RECONNECT),
                Event::CloseForGood => self.close(u64::MAX),
                Event::FreezeClient(duration) => {
                    self.answer(&request, Some(ROUND_TRIP));
                    self.time.set(now + duration);
                }
                Event::Interrupt => self.stop.interrupt(),
            }
            self.messages += 1;
        }
        self.time.set(self.time.get() + CALL);
    }

    fn report(&mut self) -> Report {
        Report::default()
    }
}

impl<H: Handler, S: FnMut(u64, u64) -> Event> Requester for Network<'_, H, S> {
    fn read(&mut self, mut visit: impl FnMut(&Message<'_>)) {
        for payload in self.batch.drain(..) {
            visit(&Message {
                payload: &payload,
                peer: address(),
                local: address(),
                flow: 0,
                tos: None,
                stamp_ns: None,
            });
        }
    }

    fn batch(&self) -> usize {
        4
    }

    fn room(&self, _: usize) -> Room {
        match self.reopens_ns {
            Some(u64::MAX) => Room::Closed,
            Some(_) => Room::Reconnecting,
            None if self.queued.len() == self.batch() => Room::Full,
            None => Room::Yes,
        }
    }

    fn queue(&mut self, _: usize, token: u64, len: usize, fill: impl FnOnce(&mut [u8])) {
        let mut request = vec![0; len];
        fill(&mut request);
        self.queued.push((token, request));
    }

    fn take_failures(&mut self, mut failed: impl FnMut(u64, &'static str)) {
        for token in self.failures.drain(..) {
            failed(token, "planted");
        }
    }

    fn take_closed(&mut self) -> Option<usize> {
        std::mem::take(&mut self.has_just_closed).then_some(0)
    }
}

struct Finished {
    account: Account,
    counts: Counts,
    longest_rtt_ns: u64,
    /// The virtual time at the end.
    took_ns: u64,
}

fn run_with(
    workload: Workload,
    codec: impl Codec,
    server: impl Handler,
    script: impl FnMut(u64, u64) -> Event,
) -> Result<Finished> {
    let time = Cell::new(0);
    let stop = Stop::new().unwrap();
    let any_answered = AtomicBool::new(false);
    let shape = workload.shape.clone();
    let (collector, mut reporters) = Collector::new(1, &shape);
    let network = Network {
        time: &time,
        stop: &stop,
        server,
        script,
        messages: 0,
        queued: Vec::new(),
        replies: VecDeque::new(),
        batch: Vec::new(),
        failures: Vec::new(),
        reopens_ns: None,
        has_just_closed: false,
    };
    let ties = Ties {
        stop: &stop,
        any_answered: &any_answered,
        reporter: reporters.remove(0),
        observed: None,
        log: None,
    };
    let account = Worker::prepare(workload, network, codec, &time, ties)?.run(time.get())?;
    let (tally, _) = collector.run(&shape, |_, _| {});
    let longest_rtt_ns = tally.figures(&shape, 1, 1).rtt_ns.map_or(0, |rtt| rtt.max);
    Ok(Finished {
        account,
        counts: tally.counts,
        longest_rtt_ns,
        took_ns: time.get(),
    })
}

fn try_run(workload: Workload, script: impl FnMut(u64, u64) -> Event) -> Result<Finished> {
    run_with(
        workload,
        native::Client::new(32, 32, u64::MAX),
        native_handlers(1, 0, 0)(0),
        script,
    )
}

fn run(workload: Workload, script: impl FnMut(u64, u64) -> Event) -> Finished {
    try_run(workload, script).unwrap()
}

fn window(window: usize, count: u64) -> Workload {
    Workload {
        pace: Pace::Closed { window, gap_ns: 0 },
        is_one_way: false,
        warmup_ns: 0,
        duration_ns: None,
        count: Some(count),
        timeout_ns: SECOND,
        max_lag_ns: 5 * SECOND,
        id_hold_ns: 5 * SECOND,
        most_per_hold: None,
        flows: 1,
        ports_per_flow: 1,
        requests_per_turn: window,
        refill_at: usize::MAX,
        ordinals: Ordinals { first: 1, step: 1 },
        is_probe: false,
        reconnects: true,
        is_datagram: true,
        has_handshakes: false,
        spins: false,
        shape: Shape {
            highest_ns: 10 * SECOND,
            ..Shape::default()
        },
    }
}

fn ping_for(duration_ns: u64) -> Workload {
    Workload {
        count: None,
        duration_ns: Some(duration_ns),
        ..window(1, 0)
    }
}

fn paced(per_s: f64, duration_ns: u64) -> Workload {
    let pace = Pace::Open {
        per_s,
        spacing: Spacing::Even,
        offset_ns: 0,
        excess_ns: 0,
    };
    let mut workload = Workload {
        pace,
        ..ping_for(duration_ns)
    };
    workload.shape.has_response = true;
    workload
}

fn flood(count: u64) -> Workload {
    Workload {
        is_one_way: true,
        ..window(128, count)
    }
}

fn at_message(planted: u64, event: Event) -> impl FnMut(u64, u64) -> Event {
    move |number, _| if number == planted { event } else { PROMPT }
}

#[track_caller]
fn assert_near(found: u64, expected: u64) {
    assert!(
        found.abs_diff(expected) <= expected / 50,
        "{found} is not near {expected}"
    );
}

#[test]
fn an_open_loop_sends_its_rate_and_the_warm_up_is_not_counted() {
    let workload = Workload {
        warmup_ns: 200 * MS,
        ..paced(1000.0, 3 * SECOND)
    };
    let lost_in_warm_up = |number, _| {
        if number < 50 {
            Event::LoseRequest
        } else {
            PROMPT
        }
    };
    let finished = run(workload, lost_in_warm_up);
    assert_eq!(
        finished.counts,
        Counts {
            sent: 3000,
            received: 3000,
            ..Counts::default()
        }
    );
    assert_eq!(
        (finished.account.start, finished.account.arrears.missed),
        (200 * MS, 0)
    );
    assert_near(finished.longest_rtt_ns, ROUND_TRIP);
}

#[test]
fn a_ping_counts_from_the_reply_to_its_last_warm_up_request() {
    let workload = Workload {
        warmup_ns: MS,
        ..window(1, 10)
    };
    let finished = run(workload, at_message(0, Event::ReplyAfter(300 * MS)));
    assert_eq!(
        (finished.account.start, finished.counts.received),
        (300 * MS, 10)
    );
    assert_eq!(finished.account.stalls, []);
}

#[test]
fn a_reply_after_the_timeout_is_lost_and_late() {
    let just_in_time = run(window(1, 5), at_message(2, Event::ReplyAfter(SECOND)));
    assert_eq!(
        (just_in_time.counts.received, just_in_time.counts.lost),
        (5, 0)
    );
    let late = run(window(1, 5), at_message(2, Event::ReplyAfter(2 * SECOND)));
    assert_eq!(
        (late.counts.received, late.counts.lost, late.counts.late),
        (4, 1, 1)
    );
    assert_eq!(
        late.account.lost_by_direction,
        Some(LostByDirection::default())
    );
}

#[test]
fn the_servers_count_tells_on_which_way_requests_were_lost() {
    let script = |number, _| match number {
        10 | 20 | 30 => Event::LoseRequest,
        40 | 50 => Event::LoseReply,
        // The first question about the count.
        100 => Event::LoseRequest,
        _ => PROMPT,
    };
    let finished = run(window(8, 100), script);
    assert_eq!(
        finished.account.lost_by_direction,
        Some(LostByDirection {
            outbound: 3,
            inbound: 2
        })
    );
}

#[test]
fn a_request_that_never_left_is_neither_sent_nor_lost() {
    let finished = run(window(4, 20), at_message(7, Event::FailToSend));
    assert_eq!(
        finished.counts,
        Counts {
            sent: 19,
            received: 19,
            send_errors: 1,
            ..Counts::default()
        }
    );
}

#[test]
fn a_stall_is_put_down_to_whoever_stopped() {
    for (event, staller) in [
        (Event::ReplyAfter(300 * MS), Staller::ServerOrNetwork),
        (Event::FreezeClient(300 * MS), Staller::Client),
    ] {
        let stalls = run(window(1, 100), at_message(50, event)).account.stalls;
        assert_eq!((stalls.len(), stalls[0].stalled), (1, staller));
        assert_near(stalls[0].end_ns - stalls[0].start_ns, 300 * MS);
    }
}

#[test]
fn a_server_that_dies_ends_the_run_in_an_outage() {
    let dies = |_, now| {
        if now < 500 * MS {
            PROMPT
        } else {
            Event::LoseRequest
        }
    };
    let outages = run(ping_for(4 * SECOND), dies).account.outages;
    assert_near(outages.last.unwrap().duration_ns, 3500 * MS);
}

#[test]
fn one_request_lost_at_the_very_end_is_no_outage() {
    let mut has_lost = false;
    let loses_one = |_, now| {
        if now > 90 * MS && !std::mem::replace(&mut has_lost, true) {
            Event::LoseRequest
        } else {
            PROMPT
        }
    };
    let finished = run(ping_for(100 * MS), loses_one);
    assert_eq!(
        (finished.counts.lost, finished.account.outages.last),
        (1, None)
    );
}

#[test]
fn silence_ends_a_long_run_early() {
    let finished = run(ping_for(600 * SECOND), |_, _| Event::LoseRequest);
    assert_eq!(
        (finished.account.ended, finished.counts.received),
        (Ending::NoAnswer, 0)
    );
    assert!(
        (3500 * MS..5 * SECOND).contains(&finished.took_ns),
        "{}",
        finished.took_ns
    );
}

#[test]
fn ctrl_c_waits_a_second_for_what_is_in_flight_and_does_not_count_it() {
    let workload = Workload {
        timeout_ns: 60 * SECOND,
        ..ping_for(600 * SECOND)
    };
    let finished = run(workload, at_message(10, Event::Interrupt));
    assert_eq!(
        (finished.account.ended, finished.account.abandoned),
        (Ending::Interrupted, 1)
    );
    assert_eq!(
        finished.counts,
        Counts {
            sent: 10,
            received: 10,
            ..Counts::default()
        }
    );
    assert!(
        (SECOND..1100 * MS).contains(&finished.took_ns),
        "{}",
        finished.took_ns
    );
}

/// Its replies have no id.
struct InOrder {
    asks_again: bool,
}

impl Codec for InOrder {
    fn matching(&self) -> Matching {
        Matching::InOrder
    }

    fn framing(&self) -> Framing {
        Framing::Fixed(8)
    }

    fn request_len(&self, _: Request) -> usize {
        8
    }

    fn write(&self, request: Request, out: &mut [u8]) {
        out.copy_from_slice(&request.seq.to_be_bytes());
    }

    fn read(&self, _: &[u8]) -> Reply {
        Reply::Answer(Answer::default())
    }

    /// Only the test can see whose reply it really is.
    fn mismatch(&self, message: &[u8], Request { seq, .. }: Request) -> Option<&'static str> {
        (message != seq.to_be_bytes()).then_some("another_requests")
    }

    fn asks_again(&self) -> bool {
        self.asks_again
    }

    fn explain(&self, _: &[u8]) -> Option<String> {
        None
    }
}

fn run_over_stream(asks_again: bool, script: impl FnMut(u64, u64) -> Event) -> Finished {
    let echo = |request: &engine::Request<'_>, reply: &mut [u8]| {
        reply.copy_from_slice(request.payload());
        Verdict::Reply(reply.len())
    };
    let workload = Workload {
        is_datagram: false,
        ..window(16, 100)
    };
    run_with(workload, InOrder { asks_again }, echo, script).unwrap()
}

#[test]
fn what_was_in_flight_on_a_closed_connection_is_lost_at_once() {
    let finished = run_over_stream(false, at_message(15, Event::Close));
    assert_eq!(
        finished.counts,
        Counts {
            sent: 100,
            received: 84,
            lost: 16,
            ..Counts::default()
        }
    );
    assert!(finished.took_ns < 100 * MS);
}

#[test]
fn a_protocol_that_asks_again_loses_nothing_with_its_connection() {
    // The second time, the run has nothing new left to send.
    for closed_at in [15, 99] {
        let finished = run_over_stream(true, at_message(closed_at, Event::Close));
        assert_eq!(
            finished.counts,
            Counts {
                sent: 100,
                received: 100,
                ..Counts::default()
            }
        );
        assert!(finished.account.seen.resent > 0 && finished.took_ns < 100 * MS);
        assert!(finished.longest_rtt_ns > TIME_TO_RECONNECT);
    }
}

#[test]
fn a_connection_that_cannot_be_made_again_ends_the_run() {
    for (asks_again, closed_at) in [(false, 15), (true, 15), (true, 99)] {
        let finished = run_over_stream(asks_again, at_message(closed_at, Event::CloseForGood));
        assert_eq!(
            (finished.account.ended, finished.account.abandoned),
            (Ending::Disconnected, 0)
        );
        assert!(finished.counts.lost > 0 && finished.took_ns < 100 * MS);
    }
}

#[test]
fn a_flood_is_counted_by_the_server() {
    let script = |number, _| match number {
        // The greeting.
        0 => Event::LoseRequest,
        100..110 => Event::LoseRequest,
        200 => Event::FailToSend,
        _ => PROMPT,
    };
    let finished = run(flood(1000), script);
    assert_eq!(
        finished.counts,
        Counts {
            sent: 999,
            received: 989,
            lost: 10,
            send_errors: 1,
            ..Counts::default()
        }
    );
}

#[test]
fn a_paced_flood_keeps_its_rate_after_a_warm_up() {
    let workload = Workload {
        is_one_way: true,
        warmup_ns: 100 * MS,
        ..paced(1000.0, 2 * SECOND)
    };
    assert_eq!(
        run(workload, |_, _| PROMPT).counts,
        Counts {
            sent: 2000,
            received: 2000,
            ..Counts::default()
        }
    );
}

#[test]
fn a_flood_needs_its_server_at_the_start_and_keeps_what_it_has_at_the_end() {
    let unanswered = try_run(flood(1000), |_, _| Event::LoseRequest)
        .err()
        .unwrap();
    assert_eq!(unanswered.kind, ErrorKind::Unreachable);
    let finished = run(flood(1000), |number, _| {
        if number < 500 {
            PROMPT
        } else {
            Event::LoseRequest
        }
    });
    assert_eq!(
        (finished.account.ended, finished.counts.sent),
        (Ending::Failed, 1000)
    );
    assert!(finished.account.census_error.is_some());
}
