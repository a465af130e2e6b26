//! A plan as a shell script, for a host that has no shortwire.

use std::rc::Rc;

use shortwire_base::parameter::FORMAT;
use shortwire_base::{Error, Result};
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::setting::{Key, Knob};
use shortwire_model::snapshot::{Nic, Snapshot};
use shortwire_model::text::is_unsafe;
use shortwire_model::tune::Plan;
use shortwire_model::units::Cpus;
use shortwire_sys::ethtool;
use shortwire_sys::netlink::{notrack_table, notrack_text};

use crate::placement::transmit_cpus;
use crate::tune::kernel::Live;
use crate::tune::machine::{Machine, RELINK_PATIENCE};
use crate::tune::place::{File, Form, Place};
use crate::tune::prepare::{check_ranges, checked_changes};

/// The shell functions that the commands use. IRQ numbers change between boots, so they find a
/// queue's IRQs by name.
const PREAMBLE: &str = include_str!("preamble.sh");

/// Whether `irqs` in the script would find this name for `queue`.
fn script_finds(name: &str, nic: &str, queue: usize) -> bool {
    let before_address = name.split('@').next().unwrap_or_default();
    let Some(stem) = before_address.strip_suffix(&queue.to_string()) else {
        return false;
    };
    let stem = stem.to_lowercase();
    let after_nic = format!("{}-", nic.to_lowercase());
    let endings = ["put.", "rx-", "tx-", "_comp", "_q", &after_nic];
    endings.iter().any(|ending| stem.ends_with(ending))
}

/// A script that missed an IRQ would stop halfway, or aim the wrong one.
fn check_irq_names(host: &Snapshot, nic: &Nic) -> Result<()> {
    for queue in &nic.queues {
        if let Some(irq) = queue.rx_irq.and_then(|number| host.irq(number))
            && !script_finds(&irq.name, &nic.name, queue.index)
        {
            return Err(Error::failed(format!(
                "a script can't tell that the IRQ {:?} is queue {}'s. Use {FORMAT} systemd.",
                irq.name, queue.index
            )));
        }
    }
    Ok(())
}

fn ethtool_command(option: char, arguments: &str) -> String {
    format!("tool -{option} \"$nic\" {arguments}")
}

/// The arguments of `ethtool -X`.
fn rss_arguments(value: &str) -> String {
    if value == "default" {
        return value.into();
    }
    let used: Vec<usize> = value.parse::<CpuSet>().unwrap_or_default().iter().collect();
    let first = used[0];
    let last = used[used.len() - 1];
    let has_no_gaps = last - first + 1 == used.len();
    if has_no_gaps {
        return format!("start {first} equal {}", used.len());
    }
    let weight = |queue| if used.contains(&queue) { "1" } else { "0" };
    let weights: Vec<&str> = (0..=last).map(weight).collect();
    format!("weight {}", weights.join(" "))
}

/// One change of the plan. Its key and value have been checked, and hold nothing that a shell would
/// expand.
struct Step<'a> {
    key: &'a Key,
    value: &'a str,
    host: &'a Snapshot,
    /// Their number once the plan is through.
    queues: usize,
}

impl Step<'_> {
    /// One on each line.
    fn commands(&self) -> String {
        let Self { key, value, .. } = *self;
        match Place::of(key.knob) {
            Place::Channels => self.channels(),
            Place::RssTable => ethtool_command('X', &rss_arguments(value)),
            Place::Hash(flow) => ethtool_command('N', &format!("rx-flow-hash {flow} {value}")),
            Place::Field(block, field, _) => {
                let option = match block {
                    ethtool::CHANNELS => 'L',
                    ethtool::RINGS => 'G',
                    ethtool::PAUSE => 'A',
                    _ => 'C',
                };
                ethtool_command(option, &format!("{} {value}", field.replace('_', "-")))
            }
            // An offload's knob has the name that `ethtool -K` uses.
            Place::Feature(_) => ethtool_command('K', &format!("{} {value}", key.knob)),
            Place::File(file, form) => self.file(file, form),
            Place::Rule => self.rule(),
            Place::Notrack => self.notrack(),
            Place::Module if value == "on" => format!("modprobe {}", key.name),
            // Unloading needs a check for rules, and the others have no plain command.
            Place::Module | Place::Ban | Place::Thread => self.not_set(),
        }
    }

    /// The key's number, or a pattern for all.
    fn index(&self) -> String {
        self.key.index.map_or("*".into(), |index| index.to_string())
    }

    fn not_set(&self) -> String {
        let Self { key, value, .. } = self;
        format!("echo 'not set, since only shortwire tune apply can: {key}={value}' >&2")
    }

    fn channels(&self) -> String {
        let has_combined = |nic: &Nic| {
            let combined = nic.channels.as_ref().and_then(|all| all.get("combined"));
            combined.is_some_and(|&count| count > 0)
        };
        let count = self.value;
        if self.host.nics.iter().any(has_combined) {
            ethtool_command('L', &format!("combined {count}"))
        } else {
            ethtool_command('L', &format!("rx {count} tx {count}"))
        }
    }

    fn file(&self, file: File, form: Form) -> String {
        let index = self.index();
        let put = |path: String| {
            let text = form.encode(self.value).expect("the value has been checked");
            format!("put {text} {path}")
        };
        match file {
            File::Interface(name) => put(format!("\"$net\"/{name}")),
            File::RxQueue(name) => put(format!("\"$net\"/queues/rx-{index}/{name}")),
            File::TxQueue(name) if self.value == "auto" => self.spread_over_tx_queues(name),
            File::TxQueue(name) => put(format!("\"$net\"/queues/tx-{index}/{name}")),
            File::Ipv4Conf(name) => put(format!("\"/proc/sys/net/ipv4/conf/$nic/{name}\"")),
            File::Cpu(name) => {
                let cpus = index.replace('*', "[0-9]*");
                put(format!("/sys/devices/system/cpu/cpu{cpus}/{name}"))
            }
            File::Sysctl => {
                let path = self.key.name.replace('.', "/");
                format!("put '{}' /proc/sys/{path}", self.value)
            }
            // The script can't tell a queue's transmit IRQ from its receive IRQ.
            File::IrqAffinity if self.key.knob == Knob::TxIrq => self.not_set(),
            File::IrqAffinity => self.irq_affinity(),
        }
    }

    fn spread_over_tx_queues(&self, file: &str) -> String {
        let sets = transmit_cpus(&self.host.cpus, self.queues);
        let mut lines = Vec::new();
        for (queue, cpus) in sets.iter().enumerate() {
            let mask = cpus.mask();
            lines.push(format!("put {mask} \"$net\"/queues/tx-{queue}/{file}"));
        }
        lines.join("\n")
    }

    fn irq_affinity(&self) -> String {
        if let Some(queue) = self.key.index {
            return format!("aim {queue} {}", self.value);
        }
        let in_turn = match self.value.parse() {
            Ok(Cpus::List(cpus)) => cpus.iter().map(usize::to_string).collect(),
            _ => vec![self.value.to_owned()],
        };
        let mut lines = Vec::new();
        for queue in 0..self.queues {
            lines.push(format!("aim {queue} {}", in_turn[queue % in_turn.len()]));
        }
        lines.join("\n")
    }

    fn rule(&self) -> String {
        let location = self.index();
        if self.value == "off" {
            return ethtool_command('N', &format!("delete {location} || true"));
        }
        let rule = self
            .value
            .replace("queue", "action")
            .replace("drop", "action -1");
        if self.host.nics.iter().any(|nic| nic.picks_rule_locations) {
            ethtool_command('N', &format!("flow-type {rule}"))
        } else {
            ethtool_command('N', &format!("flow-type {rule} loc {location}"))
        }
    }

    fn notrack(&self) -> String {
        let port = self.index();
        let table = notrack_table(&port);
        let mut statements = format!("table inet {table}; delete table inet {table}");
        if self.value == "on" {
            statements += &format!("; {}", notrack_text(&table, &port));
        }
        format!("nft '{statements}'")
    }
}

/// All that comes before the first change.
fn header(interface: Option<&str>) -> Result<String> {
    let interface = interface.unwrap_or("none");
    if interface.contains(is_unsafe) {
        return Err(Error::invalid(format!(
            "the interface's name has a control character, which would go into the script. Use \
             {FORMAT} systemd."
        )));
    }
    let nic = shlex::try_quote(interface)
        .map_err(|error| Error::invalid(format!("the interface's name is unusable: {error}.")))?;
    let relink_seconds = RELINK_PATIENCE.as_secs();
    Ok(format!(
        "#!/bin/sh\n\
         # Made by `shortwire tune export`. It keeps no journal, so \
         `shortwire tune revert` can't undo it.\n\
         set -eu\n\
         nic={nic}\n\
         net=/sys/class/net/$nic\n\
         relink_seconds={relink_seconds}\n\
         \n\
         {PREAMBLE}"
    ))
}

/// `host` has only the plan's interface, and gives its CPUs and its number of queues.
pub fn shell_script(plan: &Plan, host: &Snapshot) -> Result<String> {
    let changes = checked_changes(plan)?;
    let machine = Machine {
        kernel: Rc::new(Live),
        host: host.clone(),
        interface: plan.interface.clone(),
    };
    let queues = check_ranges(&machine, &changes)?.unwrap_or(machine.queues().len());
    if let Some(nic) = machine.nic()
        && changes.iter().any(|(key, _)| key.knob == Knob::Irq)
    {
        check_irq_names(host, nic)?;
    }

    let mut script = header(plan.interface.as_deref())?;
    for (key, value) in &changes {
        let planned = plan.changes.iter().rfind(|change| change.key == *key);
        script += &format!("\n# {key}={value}");
        if let Some(reason) = planned.and_then(|change| change.reason.as_deref()) {
            script += &format!(": {}", reason.replace(is_unsafe, " "));
        }
        script.push('\n');
        let step = Step {
            key,
            value,
            host,
            queues,
        };
        script += &step.commands();
        if key.knob.is_drivers() && planned.is_some_and(|change| change.optional) {
            script += &format!(" || echo 'left out: {key}' >&2");
        }
        script.push('\n');
    }
    Ok(script)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_script_is_trusted_only_with_the_irq_names_that_it_knows() {
        for name in [
            "eth0-TxRx-3",
            "virtio1-input.3",
            "mlx5_comp3@pci:0000:3b:00.0",
            "eth0-3",
        ] {
            assert!(super::script_finds(name, "eth0", 3), "{name}");
        }
        for name in [
            "mlx4-4@0000:05:00.0",
            "gve-ntfy-blk3@pci",
            "eth0-fp-3",
            "eth0",
            "eth0-rx-4",
            "eth0-rx-13",
        ] {
            assert!(!super::script_finds(name, "eth0", 3), "{name}");
        }
    }
}
