//! Turns the workers' accounts and the total tally into the run's document.

use std::net::SocketAddr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use shortwire_datapath::{Reasons, Report};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::condition::{Condition, Metric, Reading};
use shortwire_model::run::{Generator, Run, Setup};

use super::exchange::Obstacle;
use super::plan::Plan;
use super::worker::Account;
use super::{Mode, diagnosis, stalls};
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
    pub(super) backlog: i64,
    pub(super) was_held_back: bool,
    /// In the warm-up or too late, if not otherwise.
    pub(super) was_answered: bool,
}

fn setup(plan: &Plan, report: &Report) -> Setup {
    let config = &plan.config;
    let (rate_per_s, pacing, interval_ns) = match config.mode {
        Mode::Rate { per_s, pacing } => (Some(per_s), Some(pacing), None),
        Mode::Ping { interval } => (None, None, Some(nanos(interval))),
        Mode::Window(_) => (None, None, None),
    };
    Setup {
        size_bytes: plan.sizes.map(|(size, _)| size),
        reply_size_bytes: plan.sizes.map(|(_, reply_size)| reply_size),
        flows: plan.flows,
        source_ports: plan.flows * plan.ports_per_flow,
        dscp: config.dscp,
        connection_per_request: config.connection_per_request,
        one_way: config.one_way,
        workers: plan.cpus.len(),
        window: plan.window.filter(|_| !config.one_way),
        rate_per_s,
        pacing,
        interval_ns,
        timeout_ns: plan.timeout_ns,
        // A connection of its own is closed at the timeout, so no late reply can come.
        horizon_ns: if config.connection_per_request { 1 } else { HORIZON_TIMEOUTS } * plan.timeout_ns,
        warmup_ns: nanos(config.warmup),
        cpus: plan.cpus.iter().copied().collect(),
        datapath: config.common.setup(&plan.options, report),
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
        let report = common::merged(accounts.iter().map(|account| &account.report))
            .unwrap_or_else(|| Report { io: plan.options.io, ..Report::default() });
        let sum = |part: fn(&Account) -> u64| accounts.iter().map(part).sum::<u64>();
        let start = accounts.iter().map(|account| account.start).min().unwrap_or(0);
        let span = |end: fn(&Account) -> u64| accounts.iter().map(end).max().unwrap_or(0) - start;
        let mut figures =
            tally.figures(&plan.shape, span(|account| account.end), span(|account| account.sending_end));
        if figures.counts.attempts() == 0 {
            (figures.offered_per_s, figures.transactions_per_s) = (None, None);
        }
        let counts = figures.counts;
        let lost = accounts
            .iter()
            .map(|account| account.lost_by_direction)
            .collect::<Option<Vec<_>>>()
            .filter(|_| counts.sent > 0);
        let (mut invalid, mut send_errors) = (Reasons::default(), Reasons::default());
        for account in accounts {
            invalid.merge(&account.seen.invalid);
            send_errors.merge(&account.seen.send_errors);
        }
        let sending_ns = sum(|account| account.sending_end.saturating_sub(account.start));
        let outage = (counts.attempts() > 0 && !plan.config.one_way).then(|| match counts.received {
            0 if counts.attempts() > 1 => 1.0,
            _ => {
                (sum(|account| account.outages.total.duration_ns) as f64 / sending_ns.max(1) as f64).min(1.0)
            }
        });
        let stalls = stalls::of_workers(accounts, start, figures.rtt_ns.as_ref().map_or(0, |rtt| rtt.p50));
        let mut run = Run {
            version: DOCUMENT_VERSION,
            command: if matches!(plan.config.mode, Mode::Ping { .. }) { "ping" } else { "load" }.into(),
            target: target.to_string(),
            transport: plan.config.common.transport,
            protocol: plan.config.common.protocol,
            io: common::io_name(report.io),
            started_at: crate::timestamp(started),
            ended: accounts.iter().map(|account| account.ended).max().unwrap_or_default(),
            figures,
            outage,
            failed_in_outages: sum(|account| account.outages.total.requests),
            stalls,
            reconnects: report.reconnects,
            resent: sum(|account| account.seen.resent),
            lost_outbound: lost.as_ref().map(|parts| parts.iter().map(|part| part.0).sum()),
            lost_inbound: lost.as_ref().map(|parts| parts.iter().map(|part| part.1).sum()),
            abandoned: sum(|account| account.abandoned),
            send_errors_by_reason: breakdown(&send_errors),
            invalid_by_reason: breakdown(&invalid),
            icmp_errors: breakdown(&report.icmp),
            connections_closed: breakdown(&report.closed),
            cpu_ns_per_transaction: Some(if plan.config.one_way { counts.sent } else { counts.received })
                .filter(|&count| count > 0)
                .map(|count| sum(|account| account.cpu_ns) as f64 / count as f64),
            incoming_cpu: report.incoming_cpu.filter(|_| !plan.config.one_way),
            generator: Generator {
                is_bottleneck: false,
                busy: accounts
                    .iter()
                    .map(|account| account.busy)
                    .reduce(f64::max)
                    .filter(|_| counts.attempts() > 0),
                missed: plan.shape.has_response.then(|| sum(|account| account.missed)),
                drops: breakdown(&report.receive_drops),
                rings: common::rings(&report),
            },
            rtt_histogram: tally.rtt.with_all(Distribution::bins),
            rtt_curve: tally.rtt.with_all(Distribution::curve),
            setup: setup(plan, &report),
            host: crate::this_host(),
            ..Run::default()
        };
        run.error = diagnosis::error(&run, plan, accounts);
        let limit = diagnosis::generator_limit(&run, accounts);
        run.generator.is_bottleneck = limit.is_some();
        run.notes =
            limit.into_iter().chain(diagnosis::notes(&run, plan, accounts, &report, egress)).collect();
        let was_held_back =
            accounts.iter().any(|account| account.seen.obstacle.is_some_and(Obstacle::is_remote));
        let was_answered = accounts.iter().any(|account| account.seen.answered);
        Self {
            run,
            ends_in_outage: counts.received > 0
                && accounts.iter().any(|account| account.outages.last.is_some()),
            next_query: accounts.iter().map(|account| account.next_query).max().unwrap_or(0),
            tally,
            was_held_back,
            was_answered,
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
            offered * (counts.received as i64 - self.backlog) as f64 / counts.sent.max(1) as f64
        })
    }

    /// Whether the server answers, but no counted request had its reply in time.
    pub fn is_swamped(&self) -> bool {
        let counts = self.run.figures.counts;
        self.was_answered && counts.received == 0 && counts.lost > 0
    }

    /// The share of the answered requests that the server fell behind by. Its buffers hide that from a short run's loss.
    pub fn arrears(&self) -> f64 {
        let (figures, warmup_ns) = (&self.run.figures, self.run.setup.warmup_ns);
        // After a warm-up that is shorter than the path, the path's own delay is no queue.
        let unfilled_ns = figures.rtt_ns.as_ref().map_or(0, |rtt| rtt.min.saturating_sub(warmup_ns));
        let on_the_path = figures.offered_per_s.unwrap_or(0.0) * unfilled_ns as f64 / 1e9;
        (self.backlog as f64 - on_the_path - QUEUE_NOISE) / figures.counts.received.max(1) as f64
    }

    /// The requests with no useful answer that make up `share` of all: as many as would have been sent, had an outage
    /// not held the client up.
    fn unanswered(&self, share: Option<f64>, at_least: u64) -> u64 {
        let counts = self.run.figures.counts;
        let useful = (counts.received - counts.refused) as f64;
        let by_time = match share.filter(|_| self.run.outage > Some(0.0)) {
            Some(share) => (useful * share / (1.0 - share).max(1e-6)).round() as u64,
            None => 0,
        };
        by_time.max(at_least)
    }

    /// A metric as a condition sees it. Round trips and response times then include the requests that got no useful
    /// answer, as slower than any limit, and an outage is weighed by its time.
    pub fn reading(&self, metric: &Metric) -> Reading {
        let run = &self.run;
        let failures = run.figures.counts.failures();
        let at = |times: &Distribution, percentile| {
            let rank = shortwire_model::latency::Percentile::rank(percentile, times.count());
            times.at_rank(rank).map_or(Reading::Missing, |ns| Reading::Value(ns as f64))
        };
        let path = metric.path();
        let percentile = path.last().and_then(|field| field.parse().ok());
        match (path.as_slice(), percentile, run.generator.missed) {
            (["counts", "received" | "lost"], ..) if !run.figures.counts.is_settled() => Reading::Missing,
            (["failure"], ..) => Reading::of_share(run.figures.failure, run.weighted_failure()),
            (["loss"], ..) => Reading::of_share(run.figures.loss, run.weighted_loss()),
            (["rtt_ns", field], ..) => {
                self.tally.rtt.reading(field, self.unanswered(run.weighted_failure(), failures))
            }
            (["response_ns", field], _, Some(missed)) => {
                let unanswered = self.unanswered(run.weighted_failure_of_due(), failures + missed);
                self.tally.response.reading(field, unanswered)
            }
            (["server_time_ns", _], Some(percentile), _) => at(&self.tally.server_time, percentile),
            (["receive_delay_ns", _], Some(percentile), _) => at(&self.tally.receive_delay, percentile),
            _ => serde_json::to_value(run).map_or(Reading::Missing, |document| metric.read(&document)),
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
