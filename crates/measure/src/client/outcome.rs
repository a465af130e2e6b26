//! Turns the workers' accounts and the total tally into the run's document.

use std::net::SocketAddr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use shortwire_datapath::{Reasons, Report};
use shortwire_model::Breakdown;
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::condition::{Condition, Metric, Reading};
use shortwire_model::counts::Counts;
use shortwire_model::run::{Figures, Generator, Run, Setup};
use shortwire_model::workload::{Sources, Tls};
use shortwire_protocols::cache::Mix;
use shortwire_protocols::session;

use super::machine::{Account, LostByDirection, Obstacle};
use super::plan::Plan;
use super::{Mode, failure, notes, stalls};
use crate::common::{self, breakdown};
use crate::distribution::Distribution;
use crate::egress::Egress;
use crate::ledger::HORIZON_TIMEOUTS;
use crate::nanos;
use crate::tally::Tally;

/// A queue this much longer at the end of a run than at its start is chance.
const QUEUE_NOISE: f64 = 4.0;

/// A finished run, with the samples behind its figures.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub run: Run,
    /// Whether the server answered at first, and not at the end.
    pub ends_in_outage: bool,
    /// Where another run has to start in the query file, to repeat none of this one's queries.
    pub next_query: u64,
    pub(super) tally: Tally,
    answer_kinds: Vec<String>,
    pub(super) backlog: i64,
    pub(super) was_held_back: bool,
    /// Whether any reply came, even in the warm-up or too late.
    pub(super) was_answered: bool,
}

fn tls_setup(tls: &session::Tls, target: SocketAddr, report: &Report) -> Tls {
    let https = tls.https.as_ref();
    Tls {
        server_name: tls.name_for(target.ip()),
        is_verified: !matches!(tls.trust, session::Trust::Any),
        version: report.handshake.map(|first| first.version.into()),
        cipher: report.handshake.map(|first| first.cipher.into()),
        http_method: https.map(|https| if https.uses_get { "GET" } else { "POST" }.into()),
        http_path: https.map(|https| https.path.clone()),
    }
}

fn setup(plan: &Plan, target: SocketAddr, report: &Report) -> Setup {
    let config = &plan.config;
    let (rate_per_s, pacing, interval_ns) = match config.mode {
        Mode::Rate { per_s, pacing } => (Some(per_s), Some(pacing), None),
        Mode::Ping { interval } => (None, None, Some(nanos(interval))),
        Mode::Window(_) => (None, None, None),
    };
    // A connection of its own is closed at the timeout, so no late reply can come.
    let horizon_timeouts = if config.has_connection_per_request() {
        1
    } else {
        HORIZON_TIMEOUTS
    };
    Setup {
        size_bytes: config.protocol.sizes().map(|sizes| sizes.request),
        reply_size_bytes: config.protocol.sizes().map(|sizes| sizes.reply),
        flows: plan.flows,
        source_ports: plan.flows * plan.ports_per_flow,
        dscp: config.dscp,
        connection_per_request: config.has_connection_per_request(),
        requests_per_connection: config.requests_per_connection(),
        sources: config.sources.map(|prefix| Sources {
            prefix: prefix.to_string(),
            addresses: plan.sources.len(),
        }),
        tls: config
            .tls
            .as_ref()
            .map(|tls| tls_setup(tls, target, report)),
        cache: config.protocol.mix().map(Mix::describe),
        probes: 0,
        one_way: config.is_one_way(),
        workers: plan.cpus.len(),
        window: plan.window.filter(|_| !config.is_one_way()),
        rate_per_s,
        pacing,
        interval_ns,
        timeout_ns: plan.timeout_ns,
        horizon_ns: horizon_timeouts * plan.timeout_ns,
        warmup_ns: nanos(config.warmup),
        cpus: plan.cpus.iter().copied().collect(),
        datapath: config.common.setup(&plan.options, report),
    }
}

/// The accounts of all workers. There are none if the run never started.
struct Workers<'a>(&'a [Account]);

impl Workers<'_> {
    fn sum(&self, part: impl Fn(&Account) -> u64) -> u64 {
        self.0.iter().map(part).sum()
    }

    fn max(&self, part: impl Fn(&Account) -> u64) -> u64 {
        self.0.iter().map(part).max().unwrap_or(0)
    }

    fn any(&self, holds: impl Fn(&Account) -> bool) -> bool {
        self.0.iter().any(holds)
    }

    fn start(&self) -> u64 {
        self.0
            .iter()
            .map(|account| account.start)
            .min()
            .unwrap_or(0)
    }

    fn reasons(&self, part: impl Fn(&Account) -> &Reasons) -> Breakdown {
        let mut all = Reasons::default();
        for account in self.0 {
            all.merge(part(account));
        }
        breakdown(&all)
    }

    fn figures(&self, plan: &Plan, tally: &Tally) -> Figures {
        let duration_ns = self.max(|account| account.end) - self.start();
        let sending_ns = self.max(|account| account.sending_end) - self.start();
        let mut figures = tally.figures(&plan.shape, duration_ns, sending_ns);
        if figures.counts.attempts() == 0 {
            figures.offered_per_s = None;
            figures.transactions_per_s = None;
        }
        figures
    }

    /// Known only if every worker knows its own.
    fn lost_by_direction(&self) -> Option<LostByDirection> {
        let mut total = LostByDirection::default();
        for account in self.0 {
            let own = account.lost_by_direction?;
            total.outbound += own.outbound;
            total.inbound += own.inbound;
        }
        Some(total)
    }

    /// The share of the sending time that was spent in outages.
    fn outage(&self, counts: Counts) -> f64 {
        if counts.received == 0 && counts.attempts() > 1 {
            return 1.0;
        }
        let sending_ns = self.sum(|account| account.sending_end.saturating_sub(account.start));
        let outage_ns = self.sum(|account| account.outages.total.duration_ns);
        (outage_ns as f64 / sending_ns.max(1) as f64).min(1.0)
    }

    fn generator(&self, plan: &Plan, counts: Counts, report: &Report) -> Generator {
        let busiest = self.0.iter().map(|account| account.busy).reduce(f64::max);
        let missed = self.sum(|account| account.arrears.missed);
        Generator {
            is_bottleneck: false,
            busy: busiest.filter(|_| counts.attempts() > 0),
            missed: plan.config.is_paced().then_some(missed),
            drops: breakdown(&report.receive_drops),
            handed_over: report.handed_over,
            rings: common::rings(report),
        }
    }

    /// All of the document but what is said in words, and where and when it ran.
    fn describe(&self, plan: &Plan, tally: &Tally, report: &Report) -> Run {
        let config = &plan.config;
        let figures = self.figures(plan, tally);
        let counts = figures.counts;
        let lost = self.lost_by_direction().filter(|_| counts.sent > 0);
        let can_have_outage = counts.attempts() > 0 && !config.is_one_way();
        let typical_rtt_ns = figures.rtt_ns.as_ref().map_or(0, |rtt| rtt.p50);
        let transactions = if config.is_one_way() {
            counts.sent
        } else {
            counts.received
        };
        let cpu_ns = self.sum(|account| account.cpu_ns);
        Run {
            version: DOCUMENT_VERSION,
            command: if config.is_ping() { "ping" } else { "load" }.into(),
            transport: config.common.transport,
            protocol: config.protocol.protocol().to_string(),
            io: common::io_name(report.io),
            ended: self
                .0
                .iter()
                .map(|account| account.ended)
                .max()
                .unwrap_or_default(),
            figures,
            outage: can_have_outage.then(|| self.outage(counts)),
            failed_in_outages: self.sum(|account| account.outages.total.requests),
            stalls: stalls::of_workers(self.0, self.start(), typical_rtt_ns),
            reconnects: report.reconnects,
            resent: self.sum(|account| account.seen.resent),
            lost_outbound: lost.map(|lost| lost.outbound),
            lost_inbound: lost.map(|lost| lost.inbound),
            abandoned: self.sum(|account| account.abandoned),
            send_errors_by_reason: self.reasons(|account| &account.seen.send_errors),
            invalid_by_reason: self.reasons(|account| &account.seen.invalid),
            icmp_errors: breakdown(&report.icmp),
            connections_closed: breakdown(&report.closed),
            cpu_ns_per_transaction: (transactions > 0).then(|| cpu_ns as f64 / transactions as f64),
            incoming_cpu: report.incoming_cpu.filter(|_| !config.is_one_way()),
            generator: self.generator(plan, counts, report),
            rtt_histogram: tally.rtt.with_all(Distribution::bins),
            rtt_curve: tally.rtt.with_all(Distribution::curve),
            by_answer: tally.by_answer(&plan.shape),
            handshakes: config
                .tls
                .is_some()
                .then(|| tally.handshakes(&plan.shape, breakdown(&report.failed_sessions))),
            capture: config
                .protocol
                .queries()
                .and_then(|queries| queries.capture.clone()),
            ..Run::default()
        }
    }
}

impl Outcome {
    /// `accounts` is empty if the run never started.
    pub(super) fn new(
        plan: &Plan,
        target: SocketAddr,
        started: SystemTime,
        accounts: &[Account],
        tally: Tally,
        egress: Option<&Egress>,
    ) -> Self {
        let workers = Workers(accounts);
        let report =
            common::merged(accounts.iter().map(|account| &account.report)).unwrap_or_else(|| {
                Report {
                    io: plan.options.io,
                    ..Report::default()
                }
            });
        let mut run = Run {
            target: target.to_string(),
            started_at: crate::timestamp(started),
            host: crate::this_host(),
            setup: setup(plan, target, &report),
            ..workers.describe(plan, &tally, &report)
        };
        run.error = failure::describe(&run, plan, accounts, &report);
        let limit = notes::generator_limit(&run, accounts);
        run.generator.is_bottleneck = limit.is_some();
        run.notes.extend(limit);
        run.notes
            .extend(notes::on_run(&run, plan, accounts, &report, egress));

        let has_replies = run.figures.counts.received > 0;
        Self {
            run,
            ends_in_outage: has_replies && workers.any(|account| account.outages.last.is_some()),
            next_query: workers.max(|account| account.next_query),
            tally,
            answer_kinds: plan
                .shape
                .answer_kinds
                .iter()
                .map(|&kind| kind.into())
                .collect(),
            was_held_back: workers
                .any(|account| account.seen.obstacle.is_some_and(Obstacle::is_remote)),
            was_answered: workers.any(|account| account.seen.answered),
            backlog: accounts.iter().map(|account| account.backlog).sum(),
        }
    }

    /// Whether the server or the network left the client no room to send.
    pub fn was_held_back(&self) -> bool {
        self.was_held_back
    }

    /// The replies that came while the run was sending, whichever requests they were for.
    pub fn served_per_s(&self) -> Option<f64> {
        let counts = self.run.figures.counts;
        self.run.figures.offered_per_s.map(|offered| {
            // A queue that shrank was the warm-up's, and its replies are not this run's.
            let served = counts.received as i64 - self.backlog.max(0);
            offered * served as f64 / counts.sent.max(1) as f64
        })
    }

    /// Whether the server answers, but no counted request had its reply in time.
    pub fn is_swamped(&self) -> bool {
        let counts = self.run.figures.counts;
        self.was_answered && counts.received == 0 && counts.lost > 0
    }

    /// The share of the answered requests that the server fell behind by. Its buffers hide that
    /// from a short run's loss.
    pub fn arrears(&self) -> f64 {
        let (figures, warmup_ns) = (&self.run.figures, self.run.setup.warmup_ns);
        // After a warm-up that is shorter than the path, the path's own delay is no queue.
        let unfilled_ns = figures
            .rtt_ns
            .as_ref()
            .map_or(0, |rtt| rtt.min.saturating_sub(warmup_ns));
        let on_the_path = figures.offered_per_s.unwrap_or(0.0) * unfilled_ns as f64 / 1e9;
        (self.backlog as f64 - on_the_path - QUEUE_NOISE) / figures.counts.received.max(1) as f64
    }

    /// How many requests to count as unanswered. An outage holds the client up, so it sends few
    /// then. This counts as many as make up `share` of all, as if it had gone on sending.
    fn unanswered(&self, share: Option<f64>, at_least: u64) -> u64 {
        let counts = self.run.figures.counts;
        let useful = (counts.received - counts.refused) as f64;
        let had_outage = self.run.outage.is_some_and(|outage| outage > 0.0);
        let by_time = match share {
            Some(share) if had_outage => (useful * share / (1.0 - share).max(1e-6)).round() as u64,
            _ => 0,
        };
        by_time.max(at_least)
    }

    /// A metric as a condition sees it. Round trips and response times then include the requests
    /// that got no useful answer, as slower than any limit, and an outage is weighed by its
    /// time.
    pub fn reading(&self, metric: &Metric) -> Reading {
        let run = &self.run;
        let failures = run.figures.counts.failures();
        let at = |times: &Distribution, percentile| {
            let rank = shortwire_model::latency::Percentile::rank(percentile, times.count());
            times
                .at_rank(rank)
                .map_or(Reading::Missing, |ns| Reading::Value(ns as f64))
        };
        let path = metric.path();
        let percentile = path.last().and_then(|field| field.parse().ok());
        match (path.as_slice(), percentile, run.generator.missed) {
            (["counts", "received" | "lost"], ..) if !run.figures.counts.is_settled() => {
                Reading::Missing
            }
            (["failure"], ..) => Reading::of_share(run.figures.failure, run.weighted_failure()),
            (["loss"], ..) => Reading::of_share(run.figures.loss, run.weighted_loss()),
            (["rtt_ns", field], ..) => self
                .tally
                .rtt
                .reading(field, self.unanswered(run.weighted_failure(), failures)),
            (["response_ns", field], _, Some(missed)) => {
                let unanswered = self.unanswered(run.weighted_failure_of_due(), failures + missed);
                self.tally.response.reading(field, unanswered)
            }
            (["server_time_ns", _], Some(percentile), _) => at(&self.tally.server_time, percentile),
            (["receive_delay_ns", _], Some(percentile), _) => {
                at(&self.tally.receive_delay, percentile)
            }
            (["by_answer", kind, "rtt_ns", _], Some(percentile), _) => {
                match self.answer_kinds.iter().position(|known| known == kind) {
                    Some(class) => at(self.tally.rtt.class(class), percentile),
                    None => Reading::Missing,
                }
            }
            (["handshakes", "full", "time_ns", _], Some(percentile), _) => {
                at(&self.tally.full_handshakes, percentile)
            }
            (["handshakes", "resumed", "time_ns", _], Some(percentile), _) => {
                at(&self.tally.resumed_handshakes, percentile)
            }
            _ => serde_json::to_value(run)
                .map_or(Reading::Missing, |document| metric.read(&document)),
        }
    }

    /// Judges `--fail-if` conditions, and records the verdicts in the document.
    pub fn check(&mut self, conditions: &[Condition]) {
        self.run.conditions = conditions
            .iter()
            .map(|condition| condition.check_as_failure(self.reading(&condition.metric)))
            .collect();
    }
}
