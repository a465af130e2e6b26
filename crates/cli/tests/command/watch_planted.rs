//! Faults that are planted in real Unbound and Redis under load: `history` must have each, with its
//! time and its cause, and nothing else.
//!
//! `SHORTWIRE_PLANT_MINUTES` and `SHORTWIRE_SEED` make it a long run, with the faults at random
//! times.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;
use shortwire_model::moment::Moment;
use shortwire_sys::clock;
use shortwire_testbed::{Bed, DnsProgram, DnsServer, Process, SERVER_IP, require};

use crate::doctor::Quota;
use crate::support::*;
use crate::watch::{Watch, ms};

/// Long enough for one incident to close before the next fault.
const SHORTEST_PAUSE_MS: u64 = 2200;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Stop,
    Hog,
    Quota,
    DebugSleep,
    Firewall,
    Burst,
    Restart,
}

impl Fault {
    const ALL: [Self; 7] = [
        Self::Stop,
        Self::Hog,
        Self::Quota,
        Self::DebugSleep,
        Self::Firewall,
        Self::Burst,
        Self::Restart,
    ];

    /// The incident's port, kind and cause, and something that it must mention.
    fn expected(self) -> (u16, &'static str, &'static str, &'static str) {
        match self {
            Self::Stop => (53, "stall", "stopped", "unbound"),
            Self::Hog => (53, "stall", "preempted", "backup.sh"),
            Self::Quota => (53, "stall", "throttled", "quota"),
            Self::DebugSleep => (6379, "stall", "sleeping", "nanosleep"),
            Self::Firewall => (53, "loss", "firewall", "NETFILTER_DROP"),
            Self::Burst => (53, "loss", "socket_buffer", "SOCKET_RCVBUFF"),
            Self::Restart => (53, "loss", "restart", "NO_SOCKET"),
        }
    }
}

/// Unbound has a CPU to itself, and all else shares the other.
struct Scene {
    unbound: Option<DnsServer>,
    _others: Vec<Process>,
    quota: Quota,
    bed: Bed,
    cpus: [usize; 2],
}

impl Scene {
    fn new() -> Option<Self> {
        let programs = ["unbound", "redis-server", "redis-cli", "nft", "python3"];
        let bed = Bed::new().filter(|_| require(&programs))?;
        let mut scene = Self {
            unbound: None,
            _others: Vec::new(),
            quota: Quota::new()?,
            bed,
            cpus: two_cpus()?,
        };
        scene.quota.set(None);
        scene.start_unbound();
        let Self {
            bed,
            unbound,
            cpus: [shared, _],
            ..
        } = &scene;
        let redis = bed.server.spawn(&format!(
            "taskset -c {shared} redis-server --save '' --protected-mode no \
             --enable-debug-command yes"
        ));
        bed.server.wait_for_port(6379);
        let mut dns_load = bed.client.spawn(&format!(
            "{SHORTWIRE} load {SERVER_IP} --protocol dns --queries {} --rate 3k --duration 1h \
             --cpus {shared}",
            unbound.as_ref()?.queries().display()
        ));
        let redis_load = bed.client.spawn(&format!(
            "taskset -c {shared} redis-cli -h {SERVER_IP} -r 3600000 -i 0.001 get key"
        ));
        dns_load.wait_for_progress();
        scene._others = vec![redis, dns_load, redis_load];
        Some(scene)
    }

    fn start_unbound(&mut self) {
        let pinned = format!("taskset -c {}", self.cpus[1]);
        let unbound = DnsServer::start(&self.bed.server, DnsProgram::Unbound, &pinned, 53);
        fs::write(
            self.quota.0.join("cgroup.procs"),
            unbound.process.pid().to_string(),
        )
        .unwrap();
        self.unbound = Some(unbound);
    }

    fn plant(&mut self, fault: Fault) {
        let Self {
            bed,
            cpus: [shared, own],
            ..
        } = &*self;
        match fault {
            Fault::Stop => self.unbound.as_ref().unwrap().process.freeze(400),
            Fault::Hog => drop(bed.server.must(&python(&format!(
                "import ctypes, os, time
ctypes.CDLL(None).prctl(15, b'backup.sh')
os.sched_setaffinity(0, [{own}])
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
end = time.monotonic() + 0.4
while time.monotonic() < end: pass
os._exit(0)"
            )))),
            Fault::Quota => {
                self.quota.set(Some(1000));
                sleep(ms(1200));
                self.quota.set(None);
            }
            Fault::DebugSleep => drop(
                bed.client
                    .must(&format!("redis-cli -h {SERVER_IP} debug sleep 0.4")),
            ),
            Fault::Firewall => {
                bed.server.must(
                    "nft 'table inet t { chain c { type filter hook input priority 0; udp dport \
                     53 drop; }; }'",
                );
                sleep(ms(700));
                bed.server.must("nft delete table inet t");
            }
            // Trains of 60 queries arrive faster than any server reads.
            Fault::Burst => drop(bed.client.must(&python(&format!(
                "import os, socket
os.sched_setaffinity(0, [{shared}])
query = b'ab\\1\\0\\0\\1' + bytes(6) + b'\\5host0\\7example\\4test\\0\\0\\1\\0\\1'
s = socket.socket(type=socket.SOCK_DGRAM)
s.setsockopt(socket.SOL_UDP, 103, len(query))
for _ in range(50): s.sendto(60 * query, ('{SERVER_IP}', 53))"
            )))),
            Fault::Restart => {
                self.unbound.take().unwrap().process.interrupt();
                sleep(ms(300));
                self.start_unbound();
            }
        }
    }
}

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

/// Each fault with the pause after it.
fn schedule() -> Vec<(Fault, Duration)> {
    let mut random = fastrand::Rng::with_seed(variable("SHORTWIRE_SEED").unwrap_or(1));
    let minutes = variable("SHORTWIRE_PLANT_MINUTES");
    let rounds = minutes.map_or(1, |minutes| minutes.div_ceil(2)) as usize;
    let mut faults = Fault::ALL.repeat(rounds);
    random.shuffle(&mut faults);
    let mean_ms = minutes.map_or(0, |minutes| 60_000 * minutes / faults.len() as u64);
    let spread_ms = 2 * mean_ms.saturating_sub(SHORTEST_PAUSE_MS) + 500;
    let with_pause = |fault| (fault, ms(SHORTEST_PAUSE_MS + random.u64(..spread_ms)));
    faults.into_iter().map(with_pause).collect()
}

fn started_ns(incident: &Value) -> u64 {
    serde_json::from_value::<Moment>(incident["started_at"].clone())
        .unwrap()
        .ns
}

#[test]
fn each_planted_fault_is_found_with_its_time_and_cause_and_nothing_else() {
    despite_steal(|| {
        let Some(mut scene) = Scene::new() else {
            return;
        };
        let watch = Watch::start(&scene.bed.server, "--port 53 --tcp-port 6379");
        sleep(ms(1500));
        let mut planted = Vec::new();
        for (fault, pause) in schedule() {
            planted.push((fault, clock::wall_ns()));
            scene.plant(fault);
            sleep(pause);
        }
        let history = format!("history --store {}", watch.file.path("store"));
        println!("{}", shortwire(&history).stdout);

        let mut incidents = run(&history)["incidents"].as_array().unwrap().clone();
        for (fault, planted_ns) in planted {
            let (port, kind, cause, mentioned) = fault.expected();
            let found = incidents.iter().position(|incident| {
                (&incident["port"], &incident["kind"], &incident["cause"])
                    == (&port.into(), &kind.into(), &cause.into())
                    && started_ns(incident).abs_diff(planted_ns) <= 1_000_000_000
            });
            assert_timing!(
                found.is_some(),
                "{fault:?} at {}",
                Moment::utc(planted_ns).show("%T%.3f")
            );
            let incident = incidents.remove(found.unwrap());
            assert_timing_mentions(&incident.to_string(), &[mentioned]);
            assert!(
                incident["seconds"].as_array().unwrap().len() >= 3,
                "{incident}"
            );
        }
        // What the hypervisor does is a real incident, and is named as its doing.
        incidents.retain(|incident| !incident["summary"].as_str().unwrap().contains("hypervisor"));
        assert_timing_eq!(incidents.len(), 0);
    });
}
