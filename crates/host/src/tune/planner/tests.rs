use proptest::prelude::*;
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::names::Goal;
use shortwire_model::setting::Knob;
use shortwire_model::snapshot::Snapshot;
use shortwire_model::tune::Plan;
use shortwire_model::units::Cpus;

use super::{Request, plan};
use crate::placement::transmit_cpus;
use crate::rules::fixture::Host;

/// CPU n and n + `cores` are the threads of a core, and every IRQ may go anywhere.
fn host(cores: usize, threads: usize, queues: usize, node: impl Fn(usize) -> usize) -> Snapshot {
    let mut host = Host::new(cores * threads, queues.min(cores * threads), |_| 0).now;
    for cpu in &mut host.cpus {
        cpu.is_isolated = Some(false);
        let core = cpu.id % cores;
        cpu.node = Some(node(core));
        cpu.siblings = Some((0..threads).map(|thread| core + thread * cores).collect());
    }
    for irq in &mut host.irqs {
        irq.affinity = Some((0..cores * threads + 1).collect());
    }
    host.nics[0].channels = Some([("max_combined".into(), queues as u64)].into());
    for queue in &mut host.nics[0].queues {
        queue.xps_cpus = Some(CpuSet::default());
    }
    host
}

fn request(goal: Goal) -> Request {
    Request {
        interface: "eth0".into(),
        goal,
        ..Request::default()
    }
}

fn value(plan: &Plan, knob: Knob) -> Option<&str> {
    plan.changes
        .iter()
        .find(|change| change.key.knob == knob)
        .map(|change| change.value.as_str())
}

fn irq_cpus(plan: &Plan) -> Vec<usize> {
    let Ok(Cpus::List(cpus)) = value(plan, Knob::Irq).unwrap().parse() else {
        panic!()
    };
    cpus
}

fn rps_groups(plan: &Plan) -> Vec<(usize, CpuSet)> {
    let changes = plan
        .changes
        .iter()
        .filter(|change| change.key.knob == Knob::Rps);
    changes
        .filter_map(|change| Some((change.key.index?, change.value.parse().ok()?)))
        .collect()
}

#[test]
fn majkowskis_host_gets_his_layout_and_spares_cpu_0() {
    let mut host = host(12, 2, 11, |core| core / 6);
    host.nics[0]
        .coalescing
        .as_mut()
        .unwrap()
        .insert("rx_usecs".into(), 1);
    let plan = plan(&host, &request(Goal::Latency)).unwrap();
    assert_eq!(value(&plan, Knob::Irq), Some("1-5"));
    assert_eq!(value(&plan, Knob::RssTable), Some("0-4"));
    assert_eq!(value(&plan, Knob::Xps), Some("auto"));
    assert_eq!(value(&plan, Knob::RxUsecs), Some("0"));
    assert_eq!(value(&plan, Knob::Rps), None);
    assert_eq!(value(&plan, Knob::Channels), None);
    assert_eq!(transmit_cpus(&host.cpus, 11)[3].to_string(), "3,15");
    let with_application_on = |cpus: &str| {
        let request = Request {
            cpus: cpus.parse().ok(),
            ..request(Goal::Latency)
        };
        super::plan(&host, &request).unwrap()
    };
    let beside = with_application_on("14");
    assert_eq!(value(&beside, Knob::Irq), Some("1,3-5"));
    let crowded = with_application_on("0-5");
    assert!(beside.notes.is_empty() && crowded.notes[0].contains("share the application's"));
}

#[test]
fn makitas_host_gets_every_thread_working_within_its_node_and_a_warning() {
    let mut host = host(20, 2, 20, |core| core / 5 % 2);
    for socket in host.sockets.as_mut().unwrap() {
        socket.group_size = 1;
    }
    let request = Request {
        port: Some(53),
        ..request(Goal::Throughput)
    };
    let plan = plan(&host, &request).unwrap();
    let irqs = irq_cpus(&plan);
    let groups = rps_groups(&plan);
    assert_eq!(CpuSet::from_iter(irqs.clone()).to_string(), "0-19");
    assert_eq!(value(&plan, Knob::Xps), Some("auto"));
    let working: CpuSet = groups.iter().flat_map(|(_, cpus)| cpus.iter()).collect();
    assert_eq!((groups.len(), working.len()), (16, 40));
    assert!(groups.iter().all(|(queue, cpus)| {
        cpus.iter()
            .all(|cpu| host.cpus[cpu].node == host.cpus[irqs[*queue]].node)
            && cpus.len() <= 4
    }));
    assert!(plan.notes[0].contains("Port 53 has one socket"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, ..crate::seeded() })]

    #[test]
    fn any_topology_gets_a_sound_plan(
        cores in prop_oneof![1..9usize, 1..=576usize, Just(576)],
        threads in 1..=2usize,
        nodes in 1..=8usize,
        queues in 1..70usize,
        isolated in prop::collection::vec(0..1152usize, 0..9),
        is_latency: bool,
        is_host_wide: bool,
    ) {
        let mut host = host(cores, threads, queues, |core| core * nodes / cores);
        host.nics[0].driver = None;
        for cpu in &mut host.cpus[1..] {
            cpu.is_isolated = Some(isolated.contains(&cpu.id));
        }
        let goal = if is_latency { Goal::Latency } else { Goal::Throughput };
        let plan = plan(&host, &Request { is_host_wide, ..request(goal) }).unwrap();

        let irqs = irq_cpus(&plan);
        let groups = rps_groups(&plan);
        let helpers = groups.iter().flat_map(|(_, cpus)| cpus.iter());
        let used: CpuSet = irqs.iter().copied().chain(helpers).collect();
        prop_assert!(used.iter().all(|cpu| host.cpus[cpu].is_isolated != Some(true)));
        let irq_cores: CpuSet = irqs.iter().map(|cpu| cpu % cores).collect();
        prop_assert_eq!(irq_cores.len(), irqs.len(), "two IRQs on one core");
        prop_assert!(groups.is_empty() || (!is_latency && queues < cores));
        prop_assert!(!is_latency || irqs.iter().all(|&cpu| host.cpus[cpu].node == Some(0)));
        prop_assert!(plan.changes.is_sorted_by_key(|change| change.key.rank(&change.value)));
        for change in &plan.changes {
            prop_assert_eq!(&change.key.value(&change.value).unwrap(), &change.value);
            prop_assert!(is_host_wide || change.key.knob.needs_interface());
            prop_assert!(change.key.weakening(&change.value).is_none());
        }
        let sending: usize = transmit_cpus(&host.cpus, queues).iter().map(CpuSet::len).sum();
        prop_assert_eq!(sending, cores * threads);
    }
}
