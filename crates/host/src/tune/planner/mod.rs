//! Turns a snapshot and a goal into a plan. It is a pure function, so it works for a saved host
//! too.

mod cpus;
mod driver;
mod host;
mod queues;
#[cfg(test)]
mod tests;

use shortwire_base::parameter::{ALLOW, CPUS, HOST_WIDE, PORT};
use shortwire_base::{Error, Result};
use shortwire_model::DOCUMENT_VERSION;
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::names::{Goal, Transport, Weakening};
use shortwire_model::setting::{Key, Knob};
use shortwire_model::snapshot::{Nic, Snapshot, Socket};
use shortwire_model::tune::{Change, Plan, Skipped};

use crate::drivers;
use crate::placement::Home;
use cpus::Candidates;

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

/// What a plan tells its reader about a change.
#[derive(Clone, Copy)]
struct Why {
    reason: &'static str,
    risk: &'static str,
}

impl Planner<'_> {
    /// Plans a change, unless the host has that value and will keep it. `old` is `None` where the
    /// host doesn't have the setting.
    fn want(&mut self, key: Key, old: Option<String>, value: impl ToString, why: Why) {
        let Some(old) = old else {
            let reason =
                "the driver or the kernel doesn't offer it, or the snapshot doesn't show it";
            return self.skip(key, reason);
        };
        let value = value.to_string();
        let knob = key.knob;
        if old == value && !self.may_be_lost_in_reset(knob, &value) {
            return;
        }
        // Only trying shows what a driver lets be changed. The number of queues is not optional,
        // since the rest of the plan rests on it.
        let optional = (knob.is_drivers() && knob != Knob::Channels) || knob == Knob::Irqbalance;
        self.plan.changes.push(Change {
            key,
            value,
            optional,
            old: Some(old),
            reason: Some(why.reason.into()),
            risk: Some(why.risk.into()),
            resets_link: drivers::of(self.nic).resets_link_for(knob),
            evidence: None,
        });
    }

    /// Whether the changes so far reset the link, and that may take this value away.
    fn may_be_lost_in_reset(&self, knob: Knob, value: &str) -> bool {
        let resets_link = self.plan.changes.iter().any(|change| change.resets_link);
        // A reset can erase RPS, but never turns it on.
        let stays_off = knob == Knob::Rps && value == "off";
        resets_link && !stays_off && (knob.is_per_queue() || knob == Knob::RssTable)
    }

    fn skip(&mut self, key: Key, reason: &str) {
        self.plan.skipped.push(Skipped {
            key,
            reason: reason.into(),
            evidence: None,
        });
    }

    fn note(&mut self, note: impl Into<String>) {
        self.plan.notes.push(note.into());
    }

    fn allows(&self, weakening: Weakening) -> bool {
        self.request.allow.contains(&weakening)
    }

    /// Says where the chosen CPUs may not be what the user expects.
    fn note_choice_of_cpus(&mut self, chosen: &[usize]) {
        if let Some(application) = &self.request.cpus {
            let overlaps = chosen.iter().any(|&cpu| application.contains(cpu));
            match self.request.goal {
                Goal::Latency if overlaps => self.note(format!(
                    "{CPUS} takes every core of the NIC's node, so the interrupts share the \
                     application's CPUs. Leave one free."
                )),
                Goal::Throughput if !overlaps => self.note(format!(
                    "The CPUs of {CPUS} are isolated, so the packets' work stays on the others."
                )),
                _ => {}
            }
        }
        self.plan.notes.extend(self.home.doubt(self.nic));
        let cpus = &self.host.cpus;
        if cpus.len() > 1 && cpus.iter().all(|cpu| cpu.is_isolated.is_none()) {
            self.note("It is unknown whether any CPUs are isolated, so the plan may use them.");
        }
    }

    fn spreads_packets(&self) -> bool {
        let mut knobs = self.plan.changes.iter().map(|change| change.key.knob);
        knobs.any(|knob| {
            matches!(
                knob,
                Knob::Channels | Knob::RssTable | Knob::Irq | Knob::Rps
            )
        })
    }

    /// The size of the smallest SO_REUSEPORT group on a UDP port. `None` if nothing listens there.
    fn fewest_sockets_on(&self, port: u16) -> Option<usize> {
        let listens = |socket: &&Socket| {
            socket.transport == Transport::Udp
                && !socket.is_connected
                && socket.address.is_some_and(|address| address.port() == port)
        };
        let listeners = self.host.sockets.as_ref()?.iter().filter(listens);
        listeners.map(|socket| socket.group_size).min()
    }

    fn warn_of_a_shared_socket(&mut self) {
        if let Some(port) = self.request.port
            && let Some(sockets) = self.fewest_sockets_on(port)
        {
            if sockets < 2 {
                self.note(format!(
                    "Port {port} has one socket, and this plan feeds it from more CPUs. That has \
                     cut throughput 16-fold: give the server SO_REUSEPORT first."
                ));
            }
            return;
        }
        self.note(format!(
            "If the server has one socket, feeding it from more CPUs can make throughput \
             collapse. Give {PORT} to have that checked."
        ));
    }

    fn note_audit(&mut self) {
        if let Some(audit) = &self.host.audit
            && audit.is_enabled
            && !audit.skips_tasks
        {
            self.note(
                "Audit slows every system call. That is security policy, so it is left alone: \
                 `auditctl -a task,never` ends it.",
            );
        }
    }
}

fn find_nic<'a>(host: &'a Snapshot, name: &str) -> Result<&'a Nic> {
    let Some(nic) = host.nics.iter().find(|nic| nic.name == name) else {
        return Err(Error::invalid(format!("there is no interface {name:?}.")));
    };
    if host.cpus.is_empty() || nic.queues.is_empty() {
        return Err(Error::failed(format!(
            "the snapshot shows no CPUs, or no queues of {name}, so there is nothing to plan from."
        )));
    }
    if let Some(first) = nic.lower.first() {
        return Err(Error::invalid(format!(
            "{name} has no queues of its own. Plan for each interface under it, such as {first}."
        )));
    }
    Ok(nic)
}

fn check_request(host: &Snapshot, request: &Request) -> Result<()> {
    if let Some(cpus) = &request.cpus
        && let Some(cpu) = cpus.iter().find(|&cpu| host.cpu(cpu).is_none())
    {
        return Err(Error::invalid(format!(
            "{CPUS} names CPU {cpu}, which is not online."
        )));
    }
    if request.allow.contains(&Weakening::ConntrackBypass) && request.port.is_none() {
        return Err(Error::invalid(format!(
            "{ALLOW} conntrack-bypass needs the service's {PORT}."
        )));
    }
    if request.allow.contains(&Weakening::ModuleUnload) && !request.is_host_wide {
        return Err(Error::invalid(format!(
            "{ALLOW} module-unload needs {HOST_WIDE}."
        )));
    }
    Ok(())
}

pub fn plan(host: &Snapshot, request: &Request) -> Result<Plan> {
    let nic = find_nic(host, &request.interface)?;
    check_request(host, request)?;
    let home = Home::of(host, nic);
    let Candidates { cpus, cores } = Candidates::choose(host, &home, request);
    if cores.is_empty() {
        return Err(Error::invalid(
            "the snapshot has no core to plan for: its lists of sibling CPUs are damaged.",
        ));
    }
    let plan = Plan {
        version: DOCUMENT_VERSION,
        interface: Some(nic.name.clone()),
        goal: Some(request.goal),
        allow: request.allow.clone(),
        ..Plan::default()
    };
    let mut planner = Planner {
        host,
        nic,
        home,
        request,
        plan,
    };
    planner.note_choice_of_cpus(&cpus);

    // What may reset the link is planned first, since a reset means setting the queues up again.
    let queues = planner.channels(cores.len());
    planner.link();
    planner.driver(queues);
    let receiving = planner.interrupts(cores.clone(), queues);
    planner.xps();
    planner.rps(&cpus, cores.len(), &receiving);
    planner.source_validation();
    planner.notrack();
    planner.iptables_modules();
    if request.is_host_wide {
        planner.host_wide();
    }

    if request.goal == Goal::Throughput && cpus.len() > 1 && planner.spreads_packets() {
        planner.warn_of_a_shared_socket();
    }
    planner.note_audit();
    let mut plan = planner.plan;
    plan.changes
        .sort_by_key(|change| change.key.rank(&change.value));
    Ok(plan)
}
