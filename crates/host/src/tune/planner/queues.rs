//! Plans the NIC's queues, and which CPUs work for each.

use shortwire_model::cpu_set::CpuSet;
use shortwire_model::names::Goal;
use shortwire_model::setting::Knob;
use shortwire_model::snapshot::Queue;
use shortwire_model::units::show_cpus as show_in_order;

use super::{Planner, Why};
use crate::drivers;
use crate::placement::{receive_groups, rss_limit, transmit_cpus};
use crate::tune::values::{show_cpus, show_table, stated_limit, summarise};

/// A running irqbalance takes about a hundred bans, and a queue may have two IRQs.
const MOST_BANNED_QUEUES: usize = 48;

fn rps_cpus(queue: &Queue) -> Option<String> {
    queue.rps_cpus.as_ref().map(show_cpus)
}

impl Planner<'_> {
    /// The queues' present values in one text. `None` if no queue has one.
    fn per_queue(&self, value: impl Fn(&Queue) -> Option<String>) -> Option<String> {
        let values: Vec<String> = self.nic.queues.iter().filter_map(value).collect();
        (!values.is_empty()).then(|| summarise(&values))
    }

    /// Returns the number of receive queues that there will be.
    pub(super) fn channels(&mut self, cores: usize) -> usize {
        let now = self.nic.receive_queues().max(1);
        // Fewer are never needed: the table leaves the spare ones out, and they still serve to
        // transmit.
        if cores <= now {
            return now;
        }
        let rules = self.nic.flow_rules.as_deref().unwrap_or_default();
        if !rules.is_empty() && drivers::of(self.nic).rules_hold_channels {
            self.skip(
                Knob::Channels.key(),
                "the driver refuses while it has ntuple rules",
            );
            return now;
        }
        let most = stated_limit(&self.nic.channels, &["max_combined", "max_rx"]);
        let wanted = most.map_or(now, |most| cores.min(most as usize).max(now));
        let old = most.map(|_| now.to_string());
        let why = Why {
            reason: "Each core gets a queue of its own.",
            risk: "Resets the link, and each queue takes memory for its rings.",
        };
        self.want(Knob::Channels.key(), old, wanted, why);
        wanted
    }

    /// Plans the RSS table and the IRQs. Returns the CPU of each queue that will receive.
    pub(super) fn interrupts(&mut self, mut cores: Vec<usize>, queues: usize) -> Vec<usize> {
        let mut used = queues.min(rss_limit(self.nic));
        if self.nic.rss_table.is_some() {
            used = used.min(cores.len());
        }
        if self.request.goal == Goal::Throughput && used < cores.len() {
            // RPS will help within each node, so every node gets its share of the queues.
            cores = self.alternate_between_nodes(&cores);
        }
        cores.truncate(queues);
        if queues > 1 {
            self.rss_table(used, queues);
        }
        self.irq_affinity(&cores, queues);
        (0..used).map(|queue| cores[queue % cores.len()]).collect()
    }

    /// The first core of each node, then the second of each, and so on.
    fn alternate_between_nodes(&self, cores: &[usize]) -> Vec<usize> {
        let node = |cpu: usize| self.host.cpu(cpu)?.node;
        let mut ranked = Vec::new();
        for (at, &core) in cores.iter().enumerate() {
            let earlier = cores[..at].iter();
            let rank_in_node = earlier.filter(|&&other| node(other) == node(core)).count();
            ranked.push((rank_in_node, core));
        }
        ranked.sort_by_key(|&(rank_in_node, _)| rank_in_node);
        ranked.into_iter().map(|(_, core)| core).collect()
    }

    /// Sends packets to the first `used` queues.
    fn rss_table(&mut self, used: usize, queues: usize) {
        let table = self.nic.rss_table.as_ref();
        let old = table.map(|table| show_table(table, self.nic));
        let value = if used == queues.min(rss_limit(self.nic)) {
            "default".into()
        } else {
            CpuSet::from_iter(0..used).to_string()
        };
        let why = Why {
            reason: "Packets go to one queue for each chosen core.",
            risk: "Flows move to other queues once.",
        };
        self.want(Knob::RssTable.key(), old, value, why);
    }

    /// `None` if the queue has no IRQ, and `?` if its CPUs are unknown.
    fn affinity_of(&self, queue: &Queue) -> Option<String> {
        let irq = self.host.irq(queue.rx_irq?)?;
        Some(irq.affinity.as_ref().map_or("?".into(), CpuSet::to_string))
    }

    /// Gives the queues' IRQs to `cores` in turn.
    fn irq_affinity(&mut self, cores: &[usize], queues: usize) {
        let value = show_in_order(cores);
        let mut old = self.per_queue(|queue| self.affinity_of(queue));
        if old.is_some() {
            let is_in_place = |queue: &Queue| {
                let core = cores[queue.index % cores.len()];
                queue.rx_irq.is_none() || self.affinity_of(queue) == Some(core.to_string())
            };
            if self.nic.queues.iter().all(is_in_place) {
                old = Some(value.clone());
            }
            self.irqbalance(queues);
        }
        let reason = match self.request.goal {
            Goal::Throughput => "Each queue's interrupt gets a core of its own.",
            Goal::Latency if self.home.is_the_nics() => {
                "Interrupts stay on the NIC's node and, as far as its cores allow, off the \
                 application's and CPU 0."
            }
            Goal::Latency => {
                "As far as the cores allow, interrupts stay off the application's and CPU 0."
            }
        };
        let risk = "What else runs on those CPUs is interrupted.";
        self.want(Knob::Irq.key(), old, value, Why { reason, risk });
    }

    fn irqbalance(&mut self, queues: usize) {
        if self.host.runs_irqbalance != Some(true) {
            return;
        }
        if queues > MOST_BANNED_QUEUES {
            return self.note(
                "irqbalance runs, and takes too few bans for this NIC, so the IRQs won't stay. \
                 Stop it, or start it with --banirq for each.",
            );
        }
        let why = Why {
            reason: "irqbalance would move the IRQs again.",
            risk: "The ban ends when irqbalance restarts, and then the IRQs won't stay.",
        };
        self.want(Knob::Irqbalance.key(), Some("?".into()), "ban", why);
    }

    /// Gives each CPU that has no queue to the least helped queue of its node.
    pub(super) fn rps(&mut self, cpus: &[usize], cores: usize, receiving: &[usize]) {
        if self.request.goal == Goal::Latency || receiving.len() >= cores {
            let why = Why {
                reason: "The queues are enough, so a hand-over between CPUs only costs.",
                risk: "None.",
            };
            return self.want(Knob::Rps.key(), self.per_queue(rps_cpus), "off", why);
        }
        let why = Why {
            reason: "There are more cores than queues, so CPUs of the same node share this one's \
                     work.",
            risk: "Each packet pays for a hand-over.",
        };
        let spare = cpus.iter().copied().filter(|cpu| !receiving.contains(cpu));
        let groups = receive_groups(self.host, receiving, spare);
        for (index, group) in groups.into_iter().enumerate() {
            let old = match self.nic.queues.get(index) {
                Some(queue) => rps_cpus(queue),
                // The plan adds this queue.
                None => Some("off".into()),
            };
            let value = if group.len() > 1 {
                CpuSet::from_iter(group).to_string()
            } else {
                "off".into()
            };
            self.want(Knob::Rps.at(index), old, value, why);
        }
    }

    pub(super) fn xps(&mut self) {
        let transmitting: Vec<&Queue> = self
            .nic
            .queues
            .iter()
            .filter(|queue| queue.has_tx)
            .collect();
        if transmitting.len() < 2 {
            return;
        }
        let sets: Option<Vec<CpuSet>> = transmitting
            .iter()
            .map(|queue| queue.xps_cpus.clone())
            .collect();
        let old = sets.map(|sets| self.show_xps(&sets));
        let why = Why {
            reason: "Each CPU sends on its own queue, and waits for no other's lock.",
            risk: "None.",
        };
        self.want(Knob::Xps.key(), old, "auto", why);
    }

    fn show_xps(&self, sets: &[CpuSet]) -> String {
        if sets == transmit_cpus(&self.host.cpus, sets.len()) {
            return "auto".into();
        }
        let shown: Vec<String> = sets.iter().map(show_cpus).collect();
        summarise(&shown)
    }
}
