//! Turns a snapshot and a goal into a plan. It is a pure function, so it works for a saved host
//! too.

use shortwire_base::{Error, Result};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::names::{Goal, Transport, Weakening};
use shortwire_model::setting::{Key, Knob};
use shortwire_model::snapshot::{Cpu, Nic, Queue, Snapshot, Values};
use shortwire_model::tune::{Change, Plan, Skipped};
use shortwire_model::units::show_cpus as show_in_order;

use super::values::{show_cpus, show_table, summarise, switch};
use crate::drivers;
use crate::placement::{Home, receive_groups, rss_limit, transmit_cpus};

/// A running irqbalance takes about a hundred bans, and a queue may have two IRQs.
const MOST_BANNED_QUEUES: usize = 48;

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub interface: String,
    pub goal: Goal,
    /// The application's.
    pub cpus: Option<CpuSet>,
    pub port: Option<u16>,
    pub is_host_wide: bool,
    pub allow: Vec<Weakening>,
}

struct Planner<'a> {
    host: &'a Snapshot,
    nic: &'a Nic,
    home: Home,
    request: &'a Request,
    plan: Plan,
}

fn field(values: &Option<Values>, name: &str) -> Option<u64> {
    values.as_ref()?.get(name).copied()
}

impl<'a> Planner<'a> {
    /// `old` is `None` where the host doesn't have the setting.
    fn want(
        &mut self,
        key: Key,
        old: Option<String>,
        value: impl ToString,
        [reason, risk]: [&str; 2],
    ) {
        let (value, resets_link) = (
            value.to_string(),
            drivers::of(self.nic).resets_link_for(key.knob),
        );
        // Only trying shows what a driver lets be changed. The rest of the plan rests on the number
        // of queues.
        let optional =
            (key.knob.is_drivers() && key.knob != Knob::Channels) || key.knob == Knob::Irqbalance;
        // A reset can erase RPS, but never turns it on.
        let stays_off = key.knob == Knob::Rps && value == "off";
        let is_undone = self.changes_queues()
            && !stays_off
            && (key.knob.is_per_queue() || key.knob == Knob::RssTable);
        match old {
            None => self.skip(
                key,
                "the driver or the kernel doesn't offer it, or the snapshot doesn't show it",
            ),
            Some(old) if old == value && !is_undone => {}
            old => self.plan.changes.push(Change {
                evidence: None,
                key,
                value,
                optional,
                old,
                reason: Some(reason.into()),
                risk: Some(risk.into()),
                resets_link,
            }),
        }
    }

    fn skip(&mut self, key: Key, reason: &str) {
        self.plan.skipped.push(Skipped {
            evidence: None,
            key,
            reason: reason.into(),
        });
    }

    fn changes_queues(&self) -> bool {
        self.plan.changes.iter().any(|change| change.resets_link)
    }

    fn node(&self, cpu: usize) -> Option<usize> {
        self.host.cpu(cpu)?.node
    }

    /// The CPUs that may get packet work, and one thread of each of their cores. The NIC's node
    /// comes first.
    fn candidates(&self) -> (Vec<usize>, Vec<usize>) {
        let (app, is_latency) = (
            self.request.cpus.as_ref(),
            self.request.goal == Goal::Latency,
        );
        let mut cpus: Vec<&Cpu> = self.host.cpus.iter().collect();
        // Each preference holds only if it leaves enough cores.
        let mut prefer = |keep: &dyn Fn(&Cpu) -> bool, least: usize| {
            let core = |cpu: &&Cpu| {
                cpu.siblings
                    .iter()
                    .flat_map(CpuSet::iter)
                    .next()
                    .unwrap_or(cpu.id)
            };
            if cpus
                .iter()
                .filter(|cpu| keep(cpu))
                .map(core)
                .collect::<CpuSet>()
                .len()
                >= least
            {
                cpus.retain(|cpu| keep(cpu));
            }
        };
        prefer(&|cpu| cpu.is_isolated != Some(true), 1);
        let shares_core = |cpu: &Cpu, with: &dyn Fn(usize) -> bool| {
            with(cpu.id) || cpu.siblings.iter().flat_map(CpuSet::iter).any(with)
        };
        if is_latency {
            prefer(&|cpu| self.home.has(cpu), 1);
            prefer(
                &|cpu| !shares_core(cpu, &|id| app.is_some_and(|app| app.contains(id))),
                1,
            );
            // CPU 0 has the timers and most other interrupts.
            prefer(&|cpu| !shares_core(cpu, &|id| id == 0), 3);
        } else {
            prefer(&|cpu| app.is_none_or(|app| app.contains(cpu.id)), 1);
        }
        cpus.sort_by_key(|cpu| !self.home.has(cpu));
        let all: CpuSet = cpus.iter().map(|cpu| cpu.id).collect();
        let is_first = |cpu: &&&Cpu| {
            cpu.siblings
                .iter()
                .flat_map(CpuSet::iter)
                .find(|&id| all.contains(id))
                .is_none_or(|first| first == cpu.id)
        };
        (
            cpus.iter().map(|cpu| cpu.id).collect(),
            cpus.iter().filter(is_first).map(|cpu| cpu.id).collect(),
        )
    }

    /// Returns the number of receive queues that there will be.
    fn channels(&mut self, cores: usize) -> usize {
        let now = self.nic.receive_queues().max(1);
        let has_rules = self
            .nic
            .flow_rules
            .as_ref()
            .is_some_and(|rules| !rules.is_empty());
        if cores > now && has_rules && drivers::of(self.nic).rules_hold_channels {
            self.skip(
                Knob::Channels.key(),
                "the driver refuses while it has ntuple rules",
            );
            return now;
        }
        let most = ["max_combined", "max_rx"]
            .iter()
            .filter_map(|name| field(&self.nic.channels, name))
            .find(|&most| most > 0);
        // Fewer are never needed: the table leaves the spare ones out, and they still serve to
        // transmit.
        let wanted = most.map_or(now, |most| cores.min(most as usize).max(now));
        if cores > now {
            let why = [
                "Each core gets a queue of its own.",
                "Resets the link, and each queue takes memory for its rings.",
            ];
            self.want(
                Knob::Channels.key(),
                most.map(|_| now.to_string()),
                wanted,
                why,
            );
        }
        wanted
    }

    fn per_queue(&self, value: impl Fn(&Queue) -> Option<String>) -> Option<String> {
        let values: Vec<String> = self.nic.queues.iter().filter_map(value).collect();
        (!values.is_empty()).then(|| summarise(&values))
    }

    /// Returns the CPU of each queue that receives.
    fn interrupts(&mut self, mut cores: Vec<usize>, queues: usize) -> Vec<usize> {
        let used = if self.nic.rss_table.is_some() {
            queues.min(cores.len())
        } else {
            queues
        }
        .min(rss_limit(self.nic));
        if self.request.goal == Goal::Throughput && used < cores.len() {
            // RPS will help within each node, so every node gets its share of the queues.
            let place = |at: usize| {
                cores[..at]
                    .iter()
                    .filter(|&&other| self.node(other) == self.node(cores[at]))
                    .count()
            };
            let mut dealt: Vec<(usize, usize)> =
                (0..cores.len()).map(|at| (place(at), at)).collect();
            dealt.sort_unstable();
            cores = dealt.into_iter().map(|(_, at)| cores[at]).collect();
        }
        cores.truncate(queues);
        if queues > 1 {
            let old = self
                .nic
                .rss_table
                .as_ref()
                .map(|table| show_table(table, self.nic));
            let is_all = used == queues.min(rss_limit(self.nic));
            let value = if is_all {
                "default".into()
            } else {
                (0..used).collect::<CpuSet>().to_string()
            };
            self.want(
                Knob::RssTable.key(),
                old,
                value,
                [
                    "Packets go to one queue for each chosen core.",
                    "Flows move to other queues once.",
                ],
            );
        }
        let affinity = |queue: &Queue| {
            Some(
                self.host
                    .irq(queue.rx_irq?)?
                    .affinity
                    .as_ref()
                    .map_or("?".into(), CpuSet::to_string),
            )
        };
        let is_there = self
            .nic
            .queues
            .iter()
            .filter(|queue| queue.rx_irq.is_some())
            .all(|queue| affinity(queue) == Some(cores[queue.index % cores.len()].to_string()));
        let (value, old) = (show_in_order(&cores), self.per_queue(affinity));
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
        if old.is_some() && self.host.runs_irqbalance == Some(true) && queues > MOST_BANNED_QUEUES {
            self.plan.notes.push(
                "irqbalance runs, and takes too few bans for this NIC, so the IRQs won't stay. \
                 Stop it, or start it with --banirq for each."
                    .into(),
            );
        } else if old.is_some() && self.host.runs_irqbalance == Some(true) {
            let why = [
                "irqbalance would move the IRQs again.",
                "The ban ends when irqbalance restarts, and then the IRQs won't stay.",
            ];
            self.want(Knob::Irqbalance.key(), Some("?".into()), "ban", why);
        }
        self.want(
            Knob::Irq.key(),
            old.map(|old| if is_there { value.clone() } else { old }),
            &value,
            [reason, "What else runs on those CPUs is interrupted."],
        );
        (0..used).map(|queue| cores[queue % cores.len()]).collect()
    }

    fn warn_of_a_shared_socket(&mut self) {
        let is_service = |socket: &&shortwire_model::snapshot::Socket| {
            socket.transport == Transport::Udp
                && !socket.is_connected
                && self.request.port.is_some()
                && socket.address.map(|address| address.port()) == self.request.port
        };
        let note = match (
            self.host
                .sockets
                .iter()
                .flatten()
                .filter(is_service)
                .map(|socket| socket.group_size)
                .min(),
            self.request.port,
        ) {
            (Some(2..), _) => return,
            (Some(_), Some(port)) => format!(
                "Port {port} has one socket, and this plan feeds it from more CPUs. That has cut \
                 throughput 16-fold: give the server SO_REUSEPORT first."
            ),
            _ => "If the server has one socket, feeding it from more CPUs can make throughput \
                  collapse. Give --port to have that checked."
                .into(),
        };
        self.plan.notes.push(note);
    }

    /// Gives each CPU that has no queue to the least helped queue of its node.
    fn rps(&mut self, cpus: &[usize], cores: usize, receiving: &[usize]) {
        let old = |queue: &Queue| queue.rps_cpus.as_ref().map(show_cpus);
        if self.request.goal == Goal::Latency || receiving.len() >= cores {
            return self.want(
                Knob::Rps.key(),
                self.per_queue(old),
                "off",
                [
                    "The queues are enough, so a hand-over between CPUs only costs.",
                    "None.",
                ],
            );
        }
        let spare = cpus.iter().copied().filter(|cpu| !receiving.contains(cpu));
        for (index, group) in receive_groups(self.host, receiving, spare)
            .into_iter()
            .enumerate()
        {
            let now = self.nic.queues.get(index).map_or(Some("off".into()), old);
            let value = if group.len() > 1 {
                CpuSet::from_iter(group).to_string()
            } else {
                "off".into()
            };
            self.want(
                Knob::Rps.at(index),
                now,
                value,
                [
                    "There are more cores than queues, so CPUs of the same node share this one's \
                     work.",
                    "Each packet pays for a hand-over.",
                ],
            );
        }
    }

    fn xps(&mut self) {
        let old: Option<Vec<CpuSet>> = self
            .nic
            .queues
            .iter()
            .filter(|queue| queue.has_tx)
            .map(|queue| queue.xps_cpus.clone())
            .collect();
        if self.nic.queues.iter().filter(|queue| queue.has_tx).count() > 1 {
            let show = |old: Vec<CpuSet>| {
                if old == transmit_cpus(&self.host.cpus, old.len()) {
                    "auto".into()
                } else {
                    summarise(&old.iter().map(show_cpus).collect::<Vec<_>>())
                }
            };
            self.want(
                Knob::Xps.key(),
                old.map(show),
                "auto",
                [
                    "Each CPU sends on its own queue, and waits for no other's lock.",
                    "None.",
                ],
            );
        }
    }

    fn offload(&mut self, knob: Knob, name: &str, on: bool, why: [&str; 2]) {
        let offload = self
            .nic
            .offloads
            .as_ref()
            .and_then(|offloads| offloads.get(name))
            .filter(|offload| !offload.is_fixed || offload.is_on == on);
        self.want(
            knob.key(),
            offload.map(|offload| switch(offload.is_on)),
            switch(on),
            why,
        );
    }

    /// What may reset the link, and so comes before the queues.
    fn link(&mut self) {
        self.offload(
            Knob::Lro,
            "rx-lro",
            false,
            [
                "LRO holds packets back to join them.",
                "Bulk TCP costs more CPU.",
            ],
        );
        if self.request.goal == Goal::Latency {
            for (knob, name) in [
                (Knob::PauseAutoneg, "autoneg"),
                (Knob::PauseRx, "rx"),
                (Knob::PauseTx, "tx"),
            ] {
                let why = [
                    "A pause frame stops every flow on the link.",
                    "Resets the link. A burst is dropped, and RDMA needs pause frames.",
                ];
                let old = field(&self.nic.pause, name).map(|state| switch(state == 1));
                if knob != Knob::PauseAutoneg || !drivers::of(self.nic).has_fixed_pause_autoneg {
                    self.want(knob.key(), old, "off", why);
                }
            }
        }
    }

    fn driver(&mut self, queues: usize) {
        self.offload(
            Knob::Gro,
            "rx-gro",
            false,
            [
                "Small requests from many clients can't be joined.",
                "Bulk TCP, virtual machines and UDP_GRO get much slower.",
            ],
        );
        if queues > 1 {
            let why = [
                "Clients that share an address are spread over the queues too.",
                "Fragments may be reordered against whole datagrams.",
            ];
            self.offload(
                Knob::Rxhash,
                "rx-hashing",
                true,
                ["The NIC's hash spares the kernel its own.", "None."],
            );
            for (knob, flow) in [(Knob::HashUdp4, "udp4"), (Knob::HashUdp6, "udp6")] {
                let old = self
                    .nic
                    .hash_fields
                    .as_ref()
                    .and_then(|fields| fields.get(flow))
                    .filter(|letters| !letters.is_empty());
                self.want(knob.key(), old.cloned(), "sdfn", why);
            }
        }
        if self.request.goal == Goal::Latency {
            let why = [
                "A packet's interrupt comes at once.",
                "More interrupts: less throughput, and a flood does more harm.",
            ];
            self.want(
                Knob::AdaptiveRx.key(),
                field(&self.nic.coalescing, "adaptive_rx").map(|state| switch(state == 1)),
                "off",
                why,
            );
            self.want(
                Knob::RxUsecs.key(),
                field(&self.nic.coalescing, "rx_usecs").map(|usecs| usecs.to_string()),
                0,
                why,
            );
        }
    }

    /// Sets a sysctl, unless it is that high already.
    fn raise(&mut self, name: &str, least: u64, why: [&str; 2]) {
        let old = self.host.sysctls.get(name).copied();
        self.want(
            Key {
                name: name.into(),
                ..Knob::Sysctl.key()
            },
            old.map(|old| old.to_string()),
            old.unwrap_or(0).max(least),
            why,
        );
    }

    fn host_wide(&mut self) {
        if self.request.goal == Goal::Throughput {
            self.raise(
                "net.core.rmem_max",
                8 << 20,
                [
                    "A server may ask for a buffer that rides out a burst.",
                    "Under overload, requests wait longer before they are dropped.",
                ],
            );
            return self.raise(
                "net.core.netdev_max_backlog",
                4096,
                [
                    "RPS has room for a burst.",
                    "Under overload, packets wait longer.",
                ],
            );
        }
        for name in ["net.core.busy_read", "net.core.busy_poll"] {
            self.raise(
                name,
                50,
                [
                    "A thread polls the NIC for 50 µs before it sleeps.",
                    "Every program that waits on a socket uses more CPU.",
                ],
            );
        }
        let deepest = self
            .host
            .cpus
            .iter()
            .flat_map(|cpu| cpu.idle_states.iter().flatten())
            .map(|state| state.exit_latency_ns / 1000)
            .max();
        if deepest.is_none_or(|us| us > 10) {
            self.want(
                Knob::CStateLimit.key(),
                deepest.map(|us| format!("up to {us}us")),
                "10us",
                ["An idle CPU wakes quickly.", "More power, and less turbo."],
            );
        }
        let governors: Vec<String> = self
            .host
            .cpus
            .iter()
            .filter_map(|cpu| cpu.governor.clone())
            .collect();
        self.want(
            Knob::Governor.key(),
            (!governors.is_empty()).then(|| summarise(&governors)),
            "performance",
            ["The first packets meet a CPU at full speed.", "More power."],
        );
    }

    fn firewall(&mut self) {
        let firewall = self.host.firewall.as_ref();
        if let Some(port) = self
            .request
            .port
            .filter(|_| self.request.allow.contains(&Weakening::ConntrackBypass))
        {
            let has_table = firewall.map(|firewall| {
                firewall
                    .chains
                    .iter()
                    .any(|chain| chain.table == shortwire_sys::netlink::notrack_table(port))
            });
            let why = [
                "A request no longer creates a conntrack entry.",
                "That port can't use NAT or `ct state` rules, so the firewall must accept it by \
                 port.",
            ];
            self.want(
                Knob::Notrack.at(port.into()),
                Some(switch(has_table == Some(true))),
                "on",
                why,
            );
        }
        for name in firewall
            .iter()
            .flat_map(|firewall| &firewall.legacy_tables)
            .filter(|_| self.request.allow.contains(&Weakening::ModuleUnload))
        {
            let why = [
                "Every packet passes this table.",
                "The apply stops if it has rules. Whatever uses it later loads it again.",
            ];
            self.want(
                Key {
                    name: name.clone(),
                    ..Knob::Module.key()
                },
                Some("on".into()),
                "off",
                why,
            );
        }
    }

    fn source_validation(&mut self) {
        let (old, why) = (
            self.nic.rp_filter.map(|mode| mode.to_string()),
            [
                "It spares each packet a route look-up.",
                "Forged source addresses get in.",
            ],
        );
        if !self.request.allow.contains(&Weakening::NoSourceValidation) {
            return self
                .nic
                .rp_filter
                .filter(|&mode| mode > 0)
                .into_iter()
                .for_each(|_| {
                    self.skip(
                        Knob::RpFilter.key(),
                        "it weakens security, so it needs --allow no-source-validation",
                    )
                });
        }
        self.want(Knob::RpFilter.key(), old.clone(), 0, why);
        let all = Key {
            name: "net.ipv4.conf.all.rp_filter".into(),
            ..Knob::Sysctl.key()
        };
        match self.host.sysctls.get(&all.name).filter(|&&mode| mode > 0) {
            Some(mode) if self.request.is_host_wide => {
                self.want(all, Some(mode.to_string()), 0, why)
            }
            Some(_) => self.skip(
                all,
                "it keeps source validation on for every interface, and needs --host-wide",
            ),
            None => {}
        }
    }
}

pub fn plan(host: &Snapshot, request: &Request) -> Result<Plan> {
    let nic = host
        .nics
        .iter()
        .find(|nic| nic.name == request.interface)
        .ok_or_else(|| Error::invalid(format!("there is no interface {:?}.", request.interface)))?;
    if host.cpus.is_empty() || nic.queues.is_empty() {
        return Err(Error::failed(format!(
            "the snapshot shows no CPUs, or no queues of {}, so there is nothing to plan from.",
            nic.name
        )));
    }
    if let Some(first) = nic.lower.first() {
        return Err(Error::invalid(format!(
            "{} has no queues of its own. Plan for each interface under it, such as {first}.",
            nic.name
        )));
    }
    if let Some(cpu) = request
        .cpus
        .iter()
        .flat_map(CpuSet::iter)
        .find(|&cpu| host.cpu(cpu).is_none())
    {
        return Err(Error::invalid(format!(
            "--cpus names CPU {cpu}, which is not online."
        )));
    }
    if request.allow.contains(&Weakening::ConntrackBypass) && request.port.is_none() {
        return Err(Error::invalid(
            "--allow conntrack-bypass needs the service's --port.",
        ));
    }
    if request.allow.contains(&Weakening::ModuleUnload) && !request.is_host_wide {
        return Err(Error::invalid("--allow module-unload needs --host-wide."));
    }
    let (interface, allow) = (Some(nic.name.clone()), request.allow.clone());
    let plan = Plan {
        version: DOCUMENT_VERSION,
        interface,
        goal: Some(request.goal),
        allow,
        ..Plan::default()
    };
    let mut planner = Planner {
        host,
        nic,
        home: Home::of(host, nic),
        request,
        plan,
    };
    let (cpus, cores) = planner.candidates();
    if cores.is_empty() {
        return Err(Error::invalid(
            "the snapshot has no core to plan for: its lists of sibling CPUs are damaged.",
        ));
    }
    let is_app = |&cpu: &usize| request.cpus.as_ref().is_some_and(|app| app.contains(cpu));
    let compromise = match (request.goal, cpus.iter().any(is_app)) {
        (Goal::Latency, true) => Some(
            "--cpus takes every core of the NIC's node, so the interrupts share the application's \
             CPUs. Leave one free.",
        ),
        (Goal::Throughput, false) if request.cpus.is_some() => {
            Some("The CPUs of --cpus are isolated, so the packets' work stays on the others.")
        }
        _ => None,
    };
    planner.plan.notes.extend(compromise.map(String::from));
    planner.plan.notes.extend(planner.home.doubt(nic));
    if host.cpus.len() > 1 && host.cpus.iter().all(|cpu| cpu.is_isolated.is_none()) {
        planner
            .plan
            .notes
            .push("It is unknown whether any CPUs are isolated, so the plan may use them.".into());
    }
    let queues = planner.channels(cores.len());
    planner.link();
    planner.driver(queues);
    let receiving = planner.interrupts(cores.clone(), queues);
    planner.xps();
    planner.rps(&cpus, cores.len(), &receiving);
    planner.source_validation();
    planner.firewall();
    if request.is_host_wide {
        planner.host_wide();
    }
    let spreads = |change: &Change| {
        matches!(
            change.key.knob,
            Knob::Channels | Knob::RssTable | Knob::Irq | Knob::Rps
        )
    };
    if request.goal == Goal::Throughput
        && cpus.len() > 1
        && planner.plan.changes.iter().any(spreads)
    {
        planner.warn_of_a_shared_socket();
    }
    let mut plan = planner.plan;
    plan.changes
        .sort_by_key(|change| change.key.rank(&change.value));
    plan.notes.extend(
        host.audit
            .as_ref()
            .filter(|audit| audit.is_enabled && !audit.skips_tasks)
            .map(|_| {
                "Audit slows every system call. That is security policy, so it is left alone: \
                 `auditctl -a task,never` ends it."
                    .into()
            }),
    );
    Ok(plan)
}
