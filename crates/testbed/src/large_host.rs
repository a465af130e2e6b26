//! The saved tree of a made-up host of any size.

use std::fmt::Write;
use std::fs;
use std::path::Path;

/// Eight NICs share the IRQs, and every IRQ has fired on every CPU. The counters grow with
/// `second`.
pub fn write_large_host(root: &Path, cpus: usize, irqs: usize, second: usize) {
    let write = |path: String, text: String| {
        fs::create_dir_all(root.join(&path).parent().unwrap()).unwrap();
        fs::write(root.join(path), text + "\n").unwrap();
    };
    let lines = |line: &dyn Fn(usize) -> String| (0..cpus).map(line).collect::<Vec<_>>().join("\n");
    let mask = |cpu: Option<usize>| {
        let group = |index: usize| {
            format!(
                "{:08x}",
                cpu.filter(|cpu| cpu / 32 == index)
                    .map_or(0, |cpu| 1u32 << (cpu % 32))
            )
        };
        (0..cpus.div_ceil(32))
            .rev()
            .map(group)
            .collect::<Vec<_>>()
            .join(",")
    };
    write("proc/uptime".into(), format!("{}.00 0", 1000 + second));
    write(
        "proc/stat".into(),
        lines(&|cpu| format!("cpu{cpu} {second}0 0 0 {} 0 0 {second}0 0 0 0", 80 * second)),
    );
    write(
        "proc/net/softnet_stat".into(),
        lines(&|cpu| format!("{:08x}{} {cpu:08x}", 5000 * second, " 00000000".repeat(11))),
    );
    write(
        "proc/net/snmp".into(),
        format!("Udp: InDatagrams NoPorts InErrors RcvbufErrors\nUdp: {second}00000 7 0 0"),
    );
    write(
        "sys/devices/system/cpu/online".into(),
        format!("0-{}", cpus - 1),
    );
    for node in 0..2 {
        write(
            format!("sys/devices/system/node/node{node}/cpulist"),
            format!("{}-{}", node * cpus / 2, (node + 1) * cpus / 2 - 1),
        );
    }
    for cpu in 0..cpus {
        write(
            format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"),
            format!("{}-{}", cpu & !1, cpu | 1),
        );
    }
    let mut interrupts: String = (0..cpus)
        .map(|cpu| format!("{:>11}", format!("CPU{cpu}")))
        .collect();
    for number in 0..irqs {
        let (irq, nic, queue, home) = (100 + number, number % 8, number / 8, number / 8 % cpus);
        write!(interrupts, "\n{irq:>5}:").unwrap();
        (0..cpus).for_each(|cpu| {
            write!(
                interrupts,
                " {:>10}",
                1 + irq * cpu + if cpu == home { 900 * second } else { 0 }
            )
            .unwrap()
        });
        write!(
            interrupts,
            "  IR-PCI-MSI {number}-edge      eth{nic}-TxRx-{queue}"
        )
        .unwrap();
        write(
            format!("proc/irq/{irq}/smp_affinity_list"),
            format!("0-{}", cpus - 1),
        );
        write(
            format!("proc/irq/{irq}/effective_affinity_list"),
            home.to_string(),
        );
        write(
            format!("sys/class/net/eth{nic}/queues/rx-{queue}/rps_cpus"),
            mask(None),
        );
        write(
            format!("sys/class/net/eth{nic}/queues/tx-{queue}/xps_cpus"),
            mask(Some(home)),
        );
    }
    write("proc/interrupts".into(), interrupts);
}
