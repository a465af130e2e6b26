//! Plans, applies, crashes and reverts on each simulated driver.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use shortwire_base::Result;
use shortwire_model::names::Goal;
use shortwire_model::selftest::Outcome;
use shortwire_model::setting::Key;
use shortwire_model::tune::{Change, Plan, Tuning};
use shortwire_sys::ethtool::{self, Block, FLOW_TYPES, StoredRule};
use tempfile::TempDir;

use super::card::{self, ADDRESSES, ADDRESSES_AND_PORTS, CPUS, INTERFACE, NTUPLE, State};
use super::drivers::ALL;
use super::{Killed, Simulated};
use crate::tune::kernel::{Driver, Kernel};
use crate::tune::selftest::{KNOBS, Tester};
use crate::tune::values::parse_rule;
use crate::tune::{Journal, Prepared, Request, plan, revert};

const CASES_FOR_EACH_DRIVER: u64 = 150;

struct Bench {
    host: Rc<Simulated>,
    folder: TempDir,
}

impl Bench {
    fn new(driver: &str) -> Self {
        let model = ALL
            .into_iter()
            .find(|model| model.profile().name == driver)
            .unwrap();
        // Every step syncs the journal.
        let folder = tempfile::tempdir_in("/dev/shm")
            .or_else(|_| tempfile::tempdir())
            .unwrap();
        Self {
            host: Rc::new(Simulated::new(model)),
            folder,
        }
    }

    /// As each command finds it on the disk.
    fn journal(&self) -> Journal {
        let mut journal = Journal::lock(self.folder.path()).unwrap();
        journal.kernel = self.host.clone();
        journal
    }

    /// A driver that picks the locations gives a rule that is put back a new one.
    fn state(&self) -> State {
        let card = self.host.card.borrow();
        let mut state = card.state.clone();
        if card.profile.picks_rule_locations {
            let mut rules: Vec<StoredRule> = state.rules.into_values().collect();
            rules.sort_by_key(|rule| format!("{rule:?}"));
            state.rules = (0..).zip(rules).collect();
        }
        state
    }

    fn plan(&self, goal: Goal) -> Plan {
        let request = Request {
            interface: INTERFACE.into(),
            goal,
            ..Request::default()
        };
        plan(&self.host.snapshot(None).unwrap(), &request).unwrap()
    }

    fn apply(&self, plan: &Plan) -> Result<Tuning> {
        Prepared::on(self.host.clone(), plan)?.apply(&mut self.journal(), None, |_| Ok(()))
    }

    /// The message with which an apply of one change fails.
    fn refusal(&self, change: &str) -> String {
        self.apply(&changes([change])).unwrap_err().to_string()
    }

    fn revert(&self) -> Result<()> {
        let mut journal = self.journal();
        while !journal.transactions.is_empty() {
            revert::undo_last(&mut journal, false, &mut revert::document("revert"))?;
        }
        Ok(())
    }

    /// `None` if the process was killed at that step.
    fn run_until<T>(&self, step: Option<usize>, command: impl FnOnce() -> T) -> Option<T> {
        self.host.fuse.set(step);
        let outcome = catch_unwind(AssertUnwindSafe(command));
        self.host.fuse.set(None);
        match outcome {
            Ok(value) => Some(value),
            Err(panic) if panic.is::<Killed>() => {
                self.host.sleep(Duration::MAX);
                None
            }
            Err(panic) => resume_unwind(panic),
        }
    }

    fn set_field(&self, block: Block, field: &str, value: u32) {
        let driver = &*self.host;
        if let Ok(mut values) = Driver::get(&driver, block) {
            values[block.position(field)] = value;
            let _ = driver.set(block, &values);
        }
    }

    /// What someone with `ethtool` might have done before, whether or not the driver took it.
    fn meddle(&self, rng: &mut Rng) {
        let driver = &*self.host;
        let queues = self.state().queues;
        let combines = self.host.card.borrow().profile.combines_channels;
        match rng.u8(..10) {
            0 => self.set_field(
                ethtool::CHANNELS,
                if combines { "combined" } else { "rx" },
                rng.u32(1..=24),
            ),
            1 => self.set_field(ethtool::RINGS, pick(rng, ["rx", "tx"]), 256 << rng.u32(..4)),
            2 => self.set_field(
                ethtool::PAUSE,
                pick(rng, ["autoneg", "rx", "tx"]),
                rng.u32(..2),
            ),
            3 => self.set_field(
                ethtool::COALESCING,
                pick(rng, ["adaptive_rx", "adaptive_tx"]),
                rng.u32(..2),
            ),
            4 => {
                let field = pick(rng, ["rx_usecs", "tx_usecs", "rx_frames", "tx_frames"]);
                self.set_field(ethtool::COALESCING, field, pick(rng, [0, 1, 4, 8, 84]));
            }
            5 => drop(
                driver.set_feature(pick(rng, ["rx-lro", NTUPLE, NTUPLE, "rx-gro"]), rng.bool()),
            ),
            6 => {
                let used = rng.u32(1..=queues);
                let is_even = rng.bool();
                let table: Vec<u32> = (0..128)
                    .map(|at| if is_even { at % used } else { rng.u32(..used) })
                    .collect();
                drop(driver.set_rss_table(&table));
            }
            7 => drop(driver.set_hash_fields(
                pick(rng, FLOW_TYPES).1,
                pick(rng, [ADDRESSES, ADDRESSES_AND_PORTS]),
            )),
            8 => {
                let rule = if rng.bool() {
                    random_rule(rng, queues)
                } else {
                    format!("raw:7,{}", rng.u8(..))
                };
                let location = Some(rng.u32(..3))
                    .filter(|_| !self.host.card.borrow().profile.picks_rule_locations);
                drop(driver.insert_rule(location, &parse_rule(&rule).unwrap()));
            }
            _ => {
                let file_of = pick(rng, [card::irq_file, card::rps_file, card::xps_file]);
                let file = file_of(rng.usize(..queues as usize));
                let mask = format!("{:x}", rng.u32(1..1 << CPUS));
                drop(self.host.write(&file, &mask));
            }
        }
        self.host.sleep(Duration::MAX);
    }
}

fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}

fn random_rule(rng: &mut Rng, queues: u32) -> String {
    format!("udp4 dst-port {} queue {}", rng.u8(1..4), rng.u32(..queues))
}

fn changes<'a>(changes: impl IntoIterator<Item = &'a str>) -> Plan {
    let change = |text: &str| {
        let (key, value) = text.split_once('=').unwrap();
        Change::new(key.parse::<Key>().unwrap(), value.into())
    };
    Plan {
        interface: Some(INTERFACE.into()),
        changes: changes.into_iter().map(change).collect(),
        ..Plan::default()
    }
}

/// What a user might ask for with `--set`, whether or not the driver takes it.
fn random_change(rng: &mut Rng) -> String {
    let state = pick(rng, ["on", "off"]);
    match rng.u8(..12) {
        0 | 1 => format!("channels={}", rng.u8(1..=24)),
        2 => format!(
            "{}-ring={}",
            pick(rng, ["rx", "tx"]),
            pick(rng, [512, 1000, 2048])
        ),
        3 => format!("pause-{}={state}", pick(rng, ["autoneg", "rx", "tx"])),
        4 => format!("{}={state}", pick(rng, ["lro", "ntuple", "gro", "rxhash"])),
        5 => format!("adaptive-{}={state}", pick(rng, ["rx", "tx"])),
        6 => format!(
            "{}={}",
            pick(rng, ["rx-usecs", "rx-usecs", "tx-usecs", "rx-frames"]),
            pick(rng, [0, 1, 5, 20])
        ),
        7 => format!(
            "rss-table={}",
            pick(rng, ["default", "0", "0-1", "1-3", "0-15"])
        ),
        8 => format!(
            "rule.{}={}",
            rng.u8(..3),
            if rng.bool() {
                random_rule(rng, 12)
            } else {
                "off".into()
            }
        ),
        9 => format!(
            "hash-{}={}",
            pick(rng, FLOW_TYPES).0,
            pick(rng, ["sd", "sdfn"])
        ),
        10 => format!("irq={}", pick(rng, ["3", "4-9"])),
        _ => pick(rng, ["xps=auto", "xps=off", "rps=2-5", "rps.0=1"]).into(),
    }
}

/// The step at which a command is killed, if it is. Early steps get more than their share.
fn random_crash(rng: &mut Rng) -> Option<usize> {
    if !rng.bool() {
        return None;
    }
    let steps = if rng.bool() { 16 } else { 120 };
    Some(rng.usize(..steps))
}

fn run_case(driver: &str, seed: u64) {
    let bench = Bench::new(driver);
    let rng = &mut Rng::with_seed(seed);
    for _ in 0..rng.u8(..25) {
        bench.meddle(rng);
    }
    let start = bench.state();
    let mut story = format!("{driver}, seed {seed}");

    for _ in 0..rng.u8(1..=3) {
        let goal = rng
            .bool()
            .then(|| pick(rng, [Goal::Latency, Goal::Throughput]));
        let wishes: Vec<String> = (0..rng.u8(1..6)).map(|_| random_change(rng)).collect();
        let plan = match goal {
            Some(goal) => bench.plan(goal),
            None => changes(wishes.iter().map(String::as_str)),
        };
        let before = bench.state();
        let step = random_crash(rng);
        story += &format!(
            "; {} killed at {step:?}",
            goal.map_or(wishes.join(" "), |goal| goal.to_string())
        );
        match bench.run_until(step, || bench.apply(&plan)) {
            None => break,
            Some(Ok(_)) => {
                assert!(
                    !bench.apply(&plan).unwrap().changed,
                    "a second apply changed it: {story}"
                )
            }
            Some(Err(error)) => {
                assert!(
                    goal.is_none(),
                    "the planner's own plan failed: {error} {story}"
                );
                assert_eq!(bench.state(), before, "{error} {story}");
            }
        }
    }
    let step = random_crash(rng);
    story += &format!("; revert killed at {step:?}");
    let reverted = bench
        .run_until(step, || bench.revert())
        .unwrap_or_else(|| bench.revert());
    assert!(reverted.is_ok(), "{reverted:?} {story}");
    assert_eq!(bench.state(), start, "{story}");
    assert_eq!(bench.host.requests_without_link.get(), 0, "{story}");
}

#[test]
fn any_plan_with_a_crash_at_any_step_ends_where_it_began() {
    for model in ALL {
        for seed in 0..CASES_FOR_EACH_DRIVER {
            run_case(model.profile().name, seed);
        }
    }
}

#[test]
fn the_latency_plan_takes_effect_and_reverts_after_a_crash_at_each_of_its_steps() {
    for model in ALL {
        let driver = model.profile().name;
        for step in 0.. {
            let bench = Bench::new(driver);
            let start = bench.state();
            let plan = bench.plan(Goal::Latency);
            let applied = bench.run_until(Some(step), || bench.apply(&plan).unwrap());
            let tuned = bench.state();
            bench.revert().unwrap();
            assert_eq!(bench.state(), start, "{driver}, killed at {step}");
            if applied.is_some() {
                assert!(
                    tuned
                        .coalescing
                        .is_none_or(|now| !now.rx.adapts && now.rx.usecs == 0),
                    "{driver}"
                );
                assert!(tuned.pause.is_none_or(|now| !now.rx && !now.tx), "{driver}");
                break;
            }
        }
    }
}

#[test]
fn what_a_driver_turns_out_not_to_offer_is_left_out_of_a_plan_but_fails_a_wish() {
    let bench = Bench::new("sfc");
    let notes = bench.apply(&bench.plan(Goal::Throughput)).unwrap().notes;
    assert!(notes[0].starts_with("hash-udp4 is left out"), "{notes:?}");
    assert!(bench.apply(&changes(["hash-udp4=sdfn"])).is_err());
    let refusal = Bench::new("ice").refusal("rx-usecs=0");
    assert!(
        refusal.contains("need adaptive-rx=off") && refusal.ends_with("Nothing is changed."),
        "{refusal}"
    );
}

#[test]
fn a_request_for_pause_frames_that_the_partner_ignores_is_taken_back() {
    let bench = Bench::new("i40e");
    bench
        .apply(&changes(["pause-rx=off", "pause-tx=off"]))
        .unwrap();
    bench.host.card.borrow_mut().partner_pauses = false;
    assert!(
        bench
            .refusal("pause-rx=on")
            .ends_with("Nothing is changed.")
    );
    assert!(!bench.host.card.borrow().requested_pause.unwrap().rx);
}

#[test]
fn coalescing_that_differs_between_queues_is_left_alone() {
    let bench = Bench::new("ice");
    let before = bench.state().coalescing;
    bench.host.card.borrow_mut().odd_queue = Some((3, card::Coalescing::default()));
    let notes = bench.apply(&bench.plan(Goal::Latency)).unwrap().notes;
    assert!(
        notes
            .iter()
            .any(|note| note.starts_with("rx-usecs is left out")),
        "{notes:?}"
    );
    assert!(bench.refusal("adaptive-rx=off").contains("--per-queue"));
    assert_eq!(bench.state().coalescing, before);
}

#[test]
fn a_default_table_over_fewer_queues_is_no_users_table() {
    let bench = Bench::new("ixgbe");
    let plan = bench.plan(Goal::Throughput);
    assert!(
        plan.changes
            .iter()
            .all(|change| change.key.to_string() != "rss-table"),
        "{plan:#?}"
    );
    assert!(!bench.apply(&changes(["rss-table=0-15"])).unwrap().changed);
    assert!(
        bench
            .refusal("rss-table=0-19")
            .contains("only queues 0 to 15")
    );
}

#[test]
fn a_plan_says_which_changes_reset_this_drivers_link() {
    let resets = |driver| {
        let plan = Bench::new(driver).plan(Goal::Latency);
        plan.changes
            .iter()
            .find(|change| change.key.to_string() == "rx-usecs")
            .unwrap()
            .resets_link
    };
    assert_eq!(["ixgbe", "ice"].map(resets), [true, false]);
}

#[test]
fn a_driver_that_picks_the_location_takes_a_rule_and_says_where() {
    for driver in ["sfc", "bnxt_en"] {
        let bench = Bench::new(driver);
        let tuning = bench
            .apply(&changes(["ntuple=on", "rule.0=udp4 dst-port 53 queue 2"]))
            .unwrap();
        assert!(
            tuning.notes[0].ends_with("`udp4 dst-port 53 queue 2` at 8193."),
            "{:?}",
            tuning.notes
        );
        assert!(
            bench.apply(&changes(["rule.8193=off"])).unwrap().changed
                && bench.state().rules.is_empty()
        );
    }
}

#[test]
fn a_selftest_finds_each_drivers_ways_and_leaves_it_as_it_was() {
    for model in ALL {
        let driver = model.profile().name;
        let bench = Bench::new(driver);
        let start = bench.state();
        let mut tester = Tester::with(bench.journal(), INTERFACE).unwrap();
        let trials = KNOBS.map(|knob| tester.try_setting(knob));
        assert_eq!(
            (bench.state(), tester.differences().unwrap()),
            (start, Vec::new()),
            "{driver}"
        );
        let trial = |key: &str| {
            trials
                .iter()
                .find(|trial| trial.key.to_string() == key)
                .unwrap()
        };
        match driver {
            "ixgbe" => assert!(trial("rx-usecs").reset_link && !trial("gro").reset_link),
            "ice" => assert_eq!(
                ["pause-autoneg", "rx-usecs"].map(|key| trial(key).outcome),
                [Outcome::NotOffered, Outcome::Works]
            ),
            "sfc" => assert_eq!(
                trial("rx-usecs").side_effects[0].key.to_string(),
                "tx-usecs"
            ),
            _ => assert_eq!(trial("irq.0").outcome, Outcome::Works, "{driver}"),
        }
    }
}
