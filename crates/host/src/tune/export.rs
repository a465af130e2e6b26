//! A plan as a shell script or a systemd unit, for the next boot.

use std::path::Path;
use std::rc::Rc;

use base64::prelude::{BASE64_STANDARD, Engine};
use shortwire_base::{Error, Result};
use shortwire_model::Document;
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::setting::{Key, Knob};
use shortwire_model::snapshot::{Nic, Snapshot};
use shortwire_model::text::is_unsafe;
use shortwire_model::tune::{Change, Plan};
use shortwire_model::units::Cpus;
use shortwire_sys::netlink::{notrack_table, notrack_text};

use super::apply::{check_ranges, checked_changes};
use super::kernel::Live;
use super::machine::{Machine, RELINK_PATIENCE};
use crate::placement::transmit_cpus;

/// IRQ numbers change between boots, so the script finds a queue's by their names.
const PREAMBLE: &str = r#"
# put VALUE FILE...
put() {
  value=$1
  shift
  for file; do echo "$value" >"$file"; done
}

# irqs QUEUE: its IRQs, among those of the device.
irqs() {
  for vector in "$net"/device/msi_irqs/* "$net"/device/../msi_irqs/*; do
    awk -v irq="${vector##*/}:" -v name="(put[.]|[RrTt][Xx]-|_comp|_q|$nic-)$1(@.*)?\$" \
      '$1 == irq && $NF ~ name && $NF !~ /fdir/ { print $1 + 0 }' /proc/interrupts
  done
}

# aim QUEUE CPUS: CPUS is a list, or "hint" for the driver's.
aim() {
  found=$(irqs "$1")
  [ -n "$found" ] || { echo "queue $1 of $nic has no IRQ that this script knows" >&2; exit 1; }
  for irq in $found; do
    if [ "$2" = hint ]; then cat "/proc/irq/$irq/affinity_hint" >"/proc/irq/$irq/smp_affinity"; else put "$2" "/proc/irq/$irq/smp_affinity_list"; fi
  done
}

has_carrier() { grep -qs 1 "$net/carrier"; }

# tool ARGUMENT...: ethtool. It waits for a link that it has reset, whose return would overwrite pause settings.
tool() {
  if has_carrier; then left=$relink_seconds; else left=0; fi
  # Some versions exit with 80 when there is nothing to change.
  ethtool "$@" || [ $? = 80 ] || return
  while [ "$left" -gt 0 ] && ! has_carrier; do
    sleep 1
    left=$((left - 1))
  done
}
"#;

/// Whether `irqs` in the script would find this name for `queue`.
fn script_finds(name: &str, nic: &str, queue: usize) -> bool {
    let stem = name
        .split('@')
        .next()
        .and_then(|name| name.strip_suffix(&queue.to_string()))
        .unwrap_or_default();
    [
        "put.",
        "rx-",
        "tx-",
        "_comp",
        "_q",
        &format!("{}-", nic.to_lowercase()),
    ]
    .iter()
    .any(|end| stem.to_lowercase().ends_with(end))
}

/// A script that missed an IRQ would stop halfway, or aim the wrong one.
fn check_irq_names(host: &Snapshot, nic: &Nic) -> Result<()> {
    for (queue, irq) in nic
        .queues
        .iter()
        .filter_map(|queue| Some((queue.index, host.irq(queue.rx_irq?)?)))
    {
        if !script_finds(&irq.name, &nic.name, queue) {
            return Err(Error::failed(format!(
                "a script can't tell that the IRQ {:?} is queue {queue}'s. Use --format systemd.",
                irq.name
            )));
        }
    }
    Ok(())
}

fn mask(value: &str) -> String {
    value.parse::<CpuSet>().unwrap_or_default().mask()
}

/// Keys and values have been checked, and hold nothing that a shell would expand.
fn commands(key: &Key, value: &str, host: &Snapshot, queues: usize) -> Vec<String> {
    use Knob::*;
    let (knob, index, name) = (
        key.knob,
        key.index.map_or("*".into(), |index| index.to_string()),
        &key.name,
    );
    let tool = |flag: &str, what: &str| format!("tool -{flag} \"$nic\" {what} {value}");
    let put = |value: &str, file: &str| format!("put {value} \"$net\"/{file}");
    let of_cpu = |value: &str, file: &str| {
        format!(
            "put {value} /sys/devices/system/cpu/cpu{}/{file}",
            index.replace('*', "[0-9]*")
        )
    };
    let is_combined = host.nics.iter().any(|nic| {
        nic.channels
            .as_ref()
            .and_then(|channels| channels.get("combined"))
            > Some(&0)
    });
    vec![match (knob, value) {
        (Channels, _) => tool(
            "L",
            &if is_combined {
                "combined".into()
            } else {
                format!("rx {value} tx")
            },
        ),
        (RxRing | TxRing, _) => tool("G", &knob.to_string()[..2]),
        (PauseAutoneg | PauseRx | PauseTx, _) => tool("A", &knob.to_string()["pause-".len()..]),
        (Lro | Ntuple | Gro | Rxhash, _) => tool("K", &knob.to_string()),
        (AdaptiveRx | AdaptiveTx | RxUsecs | TxUsecs | RxFrames | TxFrames, _) => {
            tool("C", &knob.to_string())
        }
        (HashUdp4 | HashUdp6 | HashTcp4 | HashTcp6, _) => {
            tool("N", &knob.to_string().replace("hash-", "rx-flow-hash "))
        }
        (RssTable, "default") => "tool -X \"$nic\" default".into(),
        (RssTable, _) => {
            let used: Vec<usize> = value.parse::<CpuSet>().unwrap_or_default().iter().collect();
            let weights: Vec<&str> = (0..=used[used.len() - 1])
                .map(|queue| if used.contains(&queue) { "1" } else { "0" })
                .collect();
            match weights.iter().skip(used[0]).all(|weight| *weight == "1") {
                true => format!("tool -X \"$nic\" start {} equal {}", used[0], used.len()),
                false => format!("tool -X \"$nic\" weight {}", weights.join(" ")),
            }
        }
        (Rule, "off") => format!("tool -N \"$nic\" delete {index} || true"),
        (Rule, _) => {
            let rule = value
                .replace("queue", "action")
                .replace("drop", "action -1");
            let driver_picks = host.nics.iter().any(|nic| nic.picks_rule_locations);
            let location = if driver_picks {
                String::new()
            } else {
                format!(" loc {index}")
            };
            format!("tool -N \"$nic\" flow-type {rule}{location}")
        }
        (Irq, _) if key.index.is_none() => {
            let cpus = if let Ok(Cpus::List(cpus)) = value.parse() {
                cpus.iter().map(usize::to_string).collect()
            } else {
                vec![value.to_owned()]
            };
            return (0..queues)
                .map(|queue| format!("aim {queue} {}", cpus[queue % cpus.len()]))
                .collect();
        }
        (Irq, _) => format!("aim {index} {value}"),
        (Xps, "auto") => {
            return transmit_cpus(&host.cpus, queues)
                .iter()
                .enumerate()
                .map(|(queue, cpus)| put(&cpus.mask(), &format!("queues/tx-{queue}/xps_cpus")))
                .collect();
        }
        (Xps, _) => put(&mask(value), &format!("queues/tx-{index}/xps_cpus")),
        (Rps, _) => put(&mask(value), &format!("queues/rx-{index}/rps_cpus")),
        (Rfs, _) => put(value, &format!("queues/rx-{index}/rps_flow_cnt")),
        (ThreadedNapi, _) => put(if value == "on" { "1" } else { "0" }, "threaded"),
        (DeferIrqs, _) => put(value, "napi_defer_hard_irqs"),
        (GroFlushTimeout, _) => put(value.trim_end_matches("ns"), "gro_flush_timeout"),
        (RpFilter, _) => format!("put {value} \"/proc/sys/net/ipv4/conf/$nic/rp_filter\""),
        (Sysctl, _) => format!("put '{value}' /proc/sys/{}", name.replace('.', "/")),
        (CStateLimit, _) => of_cpu(
            if value == "0us" {
                "n/a"
            } else if value == "off" {
                "0"
            } else {
                value.trim_end_matches("us")
            },
            "power/pm_qos_resume_latency_us",
        ),
        (Governor, _) => of_cpu(value, "cpufreq/scaling_governor"),
        (Notrack, _) => {
            let table = notrack_table(&index);
            let rules = if value == "on" {
                format!("; {}", notrack_text(&table, &index))
            } else {
                String::new()
            };
            format!("nft 'table inet {table}; delete table inet {table}{rules}'")
        }
        (Module, "on") => format!("modprobe {name}"),
        // Unloading needs a check for rules, and the others have no plain command.
        (Module | Irqbalance | TxIrq | Pin, _) => {
            format!("echo 'not set, since only shortwire tune apply can: {key}={value}' >&2")
        }
    }]
}

/// `host` has only the plan's interface, and gives its CPUs and its number of queues.
pub fn shell_script(plan: &Plan, host: &Snapshot) -> Result<String> {
    let changes = checked_changes(plan)?;
    let machine = Machine {
        kernel: Rc::new(Live),
        host: host.clone(),
        interface: plan.interface.clone(),
    };
    let queues = check_ranges(&machine, &changes)?
        .unwrap_or_else(|| machine.nic().map_or(0, |nic| nic.queues.len()));
    if let Some(nic) = machine
        .nic()
        .filter(|_| changes.iter().any(|(key, _)| key.knob == Knob::Irq))
    {
        check_irq_names(host, nic)?;
    }
    if plan
        .interface
        .as_ref()
        .is_some_and(|name| name.contains(is_unsafe))
    {
        return Err(Error::invalid(
            "the interface's name has a control character, which would go into the script. Use \
             --format systemd.",
        ));
    }
    let nic = shlex::try_quote(plan.interface.as_deref().unwrap_or("none"))
        .map_err(|error| Error::invalid(format!("the interface's name is unusable: {error}.")))?;
    let mut script = format!(
        "#!/bin/sh\n# Made by `shortwire tune export`. It keeps no journal, so `shortwire tune \
         revert` can't undo it.\nset \
         -eu\nnic={nic}\nnet=/sys/class/net/$nic\nrelink_seconds={}\n{PREAMBLE}",
        RELINK_PATIENCE.as_secs()
    );
    for (key, value) in &changes {
        let planned = plan.changes.iter().rfind(|change| change.key == *key);
        let reason = planned.and_then(|change| change.reason.as_deref());
        let reason = reason
            .map(|reason| format!(": {}", reason.replace(is_unsafe, " ")))
            .unwrap_or_default();
        let commands = commands(key, value, host, queues).join("\n");
        let is_optional = key.knob.is_drivers() && planned.is_some_and(|change| change.optional);
        let otherwise = if is_optional {
            format!(" || echo 'left out: {key}' >&2")
        } else {
            String::new()
        };
        script += &format!("\n# {key}={value}{reason}\n{commands}{otherwise}\n");
    }
    Ok(script)
}

/// As `systemd-escape` writes a part of a unit's name.
fn unit_name(text: &str) -> String {
    text.bytes()
        .map(|byte| {
            if byte.is_ascii_alphanumeric() || b"_.:".contains(&byte) {
                char::from(byte).to_string()
            } else {
                format!("\\x{byte:02x}")
            }
        })
        .collect()
}

fn argument(path: &Path) -> String {
    let escape = |&byte: &u8| match byte {
        b'%' => "%%".into(),
        b'$' => "$$".into(),
        b'"' | b'\\' | ..b' ' | 0x7f.. => format!("\\x{byte:02x}"),
        _ => char::from(byte).to_string(),
    };
    format!(
        "\"{}\"",
        path.as_os_str()
            .as_encoded_bytes()
            .iter()
            .map(escape)
            .collect::<String>()
    )
}

/// The lines that make systemd feed the plan to the command.
fn as_input(plan: &Plan) -> String {
    const BYTES_PER_LINE: usize = 57;
    let bare = |change: &Change| Change {
        optional: change.optional,
        ..Change::new(change.key.clone(), change.value.clone())
    };
    let changes = plan.changes.iter().map(bare);
    let bare = Plan {
        changes: changes.collect(),
        skipped: Vec::new(),
        notes: Vec::new(),
        proof: None,
        ..plan.clone()
    };
    let json =
        serde_json::to_vec(&Document::Plan(Box::new(bare))).expect("a plan has only text for keys");
    let mut lines = String::from("# The plan, in base64.\n");
    for part in json.chunks(BYTES_PER_LINE) {
        lines += &format!("StandardInputData={}\n", BASE64_STANDARD.encode(part));
    }
    lines
}

/// It applies the plan with `program` whenever the interface appears. Without a `file`, the unit
/// holds the plan.
pub fn systemd_unit(
    plan: &Plan,
    file: Option<&Path>,
    program: &Path,
    state_dir: &Path,
) -> Result<String> {
    checked_changes(plan)?;
    let device = plan
        .interface
        .as_ref()
        .map(|name| format!("sys-subsystem-net-devices-{}.device", unit_name(name)));
    let binding = device
        .as_ref()
        .map(|device| format!("BindsTo={device}\nAfter={device}\n"))
        .unwrap_or_default();
    let (source, input) = match file {
        Some(file) => (argument(file), String::new()),
        None => ("-".into(), as_input(plan)),
    };
    Ok(format!(
        "[Unit]\nDescription=Network settings from a shortwire plan\n{binding}# Many drivers have \
         their IRQs only once the link is \
         up.\nWants=network-online.target\nAfter=network-online.target \
         irqbalance.service\n\n[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart={} tune \
         apply --yes --state-dir {} {source}\n{input}\n[Install]\nWantedBy={}\n",
        argument(program),
        argument(state_dir),
        device.as_deref().unwrap_or("multi-user.target")
    ))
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
