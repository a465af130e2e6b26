//! Plans what the user must ask for by name: host-wide settings, and those that weaken security.

use shortwire_base::parameter::{ALLOW, HOST_WIDE};
use shortwire_model::names::{Goal, Weakening};
use shortwire_model::setting::Knob;
use shortwire_sys::netlink::notrack_table;

use super::{Planner, Why};
use crate::tune::values::{summarise, switch};

impl Planner<'_> {
    pub(super) fn host_wide(&mut self) {
        match self.request.goal {
            Goal::Throughput => self.room_for_bursts(),
            Goal::Latency => {
                self.busy_polling();
                self.idle_states();
                self.governor();
            }
        }
    }

    /// Sets a sysctl, unless it is that high already.
    fn raise(&mut self, name: &str, least: u64, why: Why) {
        let old = self.host.sysctls.get(name).copied();
        let value = old.unwrap_or(0).max(least);
        let old = old.map(|old| old.to_string());
        self.want(Knob::Sysctl.named(name), old, value, why);
    }

    fn room_for_bursts(&mut self) {
        let why = Why {
            reason: "A server may ask for a buffer that rides out a burst.",
            risk: "Under overload, requests wait longer before they are dropped.",
        };
        self.raise("net.core.rmem_max", 8 << 20, why);
        let why = Why {
            reason: "RPS has room for a burst.",
            risk: "Under overload, packets wait longer.",
        };
        self.raise("net.core.netdev_max_backlog", 4096, why);
    }

    fn busy_polling(&mut self) {
        let why = Why {
            reason: "A thread polls the NIC for 50 µs before it sleeps.",
            risk: "Every program that waits on a socket uses more CPU.",
        };
        self.raise("net.core.busy_read", 50, why);
        self.raise("net.core.busy_poll", 50, why);
    }

    fn idle_states(&mut self) {
        let cpus = self.host.cpus.iter();
        let states = cpus.flat_map(|cpu| cpu.idle_states.iter().flatten());
        let slowest_exit_us = states.map(|state| state.exit_latency_ns / 1000).max();
        if slowest_exit_us.is_some_and(|us| us <= 10) {
            return;
        }
        let old = slowest_exit_us.map(|us| format!("up to {us}us"));
        let why = Why {
            reason: "An idle CPU wakes quickly.",
            risk: "More power, and less turbo.",
        };
        self.want(Knob::CStateLimit.key(), old, "10us", why);
    }

    fn governor(&mut self) {
        let cpus = self.host.cpus.iter();
        let governors: Vec<String> = cpus.filter_map(|cpu| cpu.governor.clone()).collect();
        let old = (!governors.is_empty()).then(|| summarise(&governors));
        let why = Why {
            reason: "The first packets meet a CPU at full speed.",
            risk: "More power.",
        };
        self.want(Knob::Governor.key(), old, "performance", why);
    }

    pub(super) fn notrack(&mut self) {
        if !self.allows(Weakening::ConntrackBypass) {
            return;
        }
        let Some(port) = self.request.port else {
            return;
        };
        let table = notrack_table(port);
        let mut chains = self
            .host
            .firewall
            .iter()
            .flat_map(|firewall| &firewall.chains);
        let old = switch(chains.any(|chain| chain.table == table));
        let why = Why {
            reason: "A request no longer creates a conntrack entry.",
            risk: "That port can't use NAT or `ct state` rules, so the firewall must accept it by \
                   port.",
        };
        self.want(Knob::Notrack.at(port.into()), Some(old), "on", why);
    }

    pub(super) fn iptables_modules(&mut self) {
        if !self.allows(Weakening::ModuleUnload) {
            return;
        }
        let Some(firewall) = &self.host.firewall else {
            return;
        };
        let why = Why {
            reason: "Every packet passes this table.",
            risk: "The apply stops if it has rules. Whatever uses it later loads it again.",
        };
        for module in &firewall.legacy_tables {
            self.want(Knob::Module.named(module), Some("on".into()), "off", why);
        }
    }

    pub(super) fn source_validation(&mut self) {
        if !self.allows(Weakening::NoSourceValidation) {
            if self.nic.rp_filter.is_some_and(|mode| mode > 0) {
                let reason =
                    format!("it weakens security, so it needs {ALLOW} no-source-validation");
                self.skip(Knob::RpFilter.key(), &reason);
            }
            return;
        }
        let why = Why {
            reason: "It spares each packet a route look-up.",
            risk: "Forged source addresses get in.",
        };
        let old = self.nic.rp_filter.map(|mode| mode.to_string());
        self.want(Knob::RpFilter.key(), old, 0, why);

        // The kernel goes by the higher of the interface's value and this one.
        let all = Knob::Sysctl.named("net.ipv4.conf.all.rp_filter");
        let mode = self.host.sysctls.get(&all.name).copied().unwrap_or(0);
        if mode == 0 {
            return;
        }
        if self.request.is_host_wide {
            self.want(all, Some(mode.to_string()), 0, why);
        } else {
            let reason =
                format!("it keeps source validation on for every interface, and needs {HOST_WIDE}");
            self.skip(all, &reason);
        }
    }
}
