//! The saved tree of a made-up host of any size.

use std::fmt::Write;
use std::fs;
use std::path::Path;

const NICS: usize = 8;

/// Eight NICs share the IRQs, and every IRQ has fired on every CPU. The counters grow with
/// `second`.
pub fn write_large_host(root: &Path, cpus: usize, irqs: usize, second: usize) {
    let host = LargeHost { root, cpus, second };
    host.write_counters();
    host.write_topology();
    host.write_irqs(irqs);
}

struct LargeHost<'a> {
    root: &'a Path,
    cpus: usize,
    second: usize,
}

impl LargeHost<'_> {
    fn write(&self, path: &str, text: &str) {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    fn write_line_per_cpu(&self, path: &str, line: impl Fn(usize) -> String) {
        let lines: Vec<String> = (0..self.cpus).map(line).collect();
        self.write(path, &lines.join("\n"));
    }

    fn all_cpus(&self) -> String {
        format!("0-{}", self.cpus - 1)
    }

    /// A mask of one CPU or none, in the kernel's form: words of 32 bits, the highest first.
    fn mask(&self, cpu: Option<usize>) -> String {
        let mut words = vec![0u32; self.cpus.div_ceil(32)];
        if let Some(cpu) = cpu {
            words[cpu / 32] = 1 << (cpu % 32);
        }
        let words: Vec<String> = words
            .iter()
            .rev()
            .map(|word| format!("{word:08x}"))
            .collect();
        words.join(",")
    }

    fn write_counters(&self) {
        let second = self.second;
        self.write("proc/uptime", &format!("{}.00 0", 1000 + second));
        self.write_line_per_cpu("proc/stat", |cpu| {
            format!("cpu{cpu} {second}0 0 0 {} 0 0 {second}0 0 0 0", 80 * second)
        });
        self.write_line_per_cpu("proc/net/softnet_stat", |cpu| {
            format!("{:08x}{} {cpu:08x}", 5000 * second, " 00000000".repeat(11))
        });
        self.write(
            "proc/net/snmp",
            &format!("Udp: InDatagrams NoPorts InErrors RcvbufErrors\nUdp: {second}00000 7 0 0"),
        );
    }

    /// Two NUMA nodes, and two threads on each core.
    fn write_topology(&self) {
        self.write("sys/devices/system/cpu/online", &self.all_cpus());
        for node in 0..2 {
            let first = node * self.cpus / 2;
            let last = (node + 1) * self.cpus / 2 - 1;
            let path = format!("sys/devices/system/node/node{node}/cpulist");
            self.write(&path, &format!("{first}-{last}"));
        }
        for cpu in 0..self.cpus {
            let path = format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            self.write(&path, &format!("{}-{}", cpu & !1, cpu | 1));
        }
    }

    fn write_irqs(&self, irqs: usize) {
        let mut table = String::new();
        for cpu in 0..self.cpus {
            write!(table, "{:>11}", format!("CPU{cpu}")).unwrap();
        }
        for number in 0..irqs {
            let irq = 100 + number;
            let nic = number % NICS;
            let queue = number / NICS;
            let busy_cpu = queue % self.cpus;

            write!(table, "\n{irq:>5}:").unwrap();
            for cpu in 0..self.cpus {
                let mut count = 1 + irq * cpu;
                if cpu == busy_cpu {
                    count += 900 * self.second;
                }
                write!(table, " {count:>10}").unwrap();
            }
            write!(
                table,
                "  IR-PCI-MSI {number}-edge      eth{nic}-TxRx-{queue}"
            )
            .unwrap();

            let allowed = format!("proc/irq/{irq}/smp_affinity_list");
            self.write(&allowed, &self.all_cpus());
            let effective = format!("proc/irq/{irq}/effective_affinity_list");
            self.write(&effective, &busy_cpu.to_string());
            let rps = format!("sys/class/net/eth{nic}/queues/rx-{queue}/rps_cpus");
            self.write(&rps, &self.mask(None));
            let xps = format!("sys/class/net/eth{nic}/queues/tx-{queue}/xps_cpus");
            self.write(&xps, &self.mask(Some(busy_cpu)));
        }
        self.write("proc/interrupts", &table);
    }
}
