//! The processes that own sockets: their threads, and the cgroups that limit them.

use std::collections::{BTreeMap, HashMap, HashSet};

use shortwire_model::snapshot::{Cgroup, Process, Snapshot, Thread};

use super::tables::{self, TICK_NS};
use super::tree::Tree;

/// The second is for a mount namespace that has a sysfs of its own, as `ip netns exec` makes.
const CGROUP_ROOTS: [&str; 2] = ["sys/fs/cgroup", "proc/1/root/sys/fs/cgroup"];

fn thread(tree: &Tree, folder: &str, id: u32) -> Option<Thread> {
    let stat = tree.text(&format!("{folder}/stat")).ok()?;
    // The name may hold anything, a bracket too.
    let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
    let fields: Vec<&str> = fields.split_whitespace().collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    let schedule = tree
        .text(&format!("{folder}/schedstat"))
        .unwrap_or_default();
    let schedule = |index: usize| schedule.split_whitespace().nth(index)?.parse().ok();
    let status = tree.text(&format!("{folder}/status")).unwrap_or_default();
    Some(Thread {
        id,
        name: name.into(),
        allowed_cpus: status
            .lines()
            .find_map(|line| line.strip_prefix("Cpus_allowed_list:")?.trim().parse().ok()),
        last_cpu: field(39).map(|cpu| cpu as usize),
        cpu_ns: schedule(0).or_else(|| {
            Some(
                field(14)?
                    .saturating_add(field(15)?)
                    .saturating_mul(TICK_NS),
            )
        }),
        wait_ns: schedule(1),
        turns: schedule(2),
    })
}

/// The folder of its hierarchy under the cgroup mount, and its path there.
fn cgroup_of(tree: &Tree, pid: u32) -> Option<(&'static str, String)> {
    let text = tree.text(&format!("proc/{pid}/cgroup")).ok()?;
    shortwire_sys::cgroup::of_cpu(&text).map(|(mount, path)| (mount, path.into()))
}

/// `None` if it has no quota.
fn quota(tree: &Tree, folder: &str, path: &str) -> Option<Cgroup> {
    let both = tree.text(&format!("{folder}/cpu.max")).ok();
    let old = |name: &str| tree.value::<u64>(&format!("{folder}/cpu.cfs_{name}_us"));
    let (quota, period) = match both.as_deref().and_then(|text| text.split_once(' ')) {
        Some((quota, period)) => (quota.parse().ok()?, period.trim().parse().ok()?),
        None => (old("quota")?, old("period")?),
    };
    let stat = tables::pairs(&mut tree.lines(&format!("{folder}/cpu.stat")).ok()?)?;
    Some(Cgroup {
        path: path.into(),
        quota_cpus: quota as f64 / period.max(1) as f64,
        periods: *stat.get("nr_periods")?,
        throttled_periods: *stat.get("nr_throttled")?,
        throttled_ns: stat
            .get("throttled_usec")
            .map(|us| us.saturating_mul(1000))
            .or(stat.get("throttled_time").copied())?,
    })
}

/// Each cgroup and each of its parents is read once. `None` marks one that has no quota.
fn add_quotas(
    tree: &Tree,
    mount: &str,
    path: &str,
    found: &mut BTreeMap<String, Option<Cgroup>>,
) -> bool {
    let Some(root) = CGROUP_ROOTS
        .iter()
        .map(|root| format!("{root}{mount}"))
        .find(|root| {
            tree.exists(&format!("{root}{path}/cgroup.procs"))
                || tree.exists(&format!("{root}{path}/cpu.stat"))
        })
    else {
        return false;
    };
    for path in std::iter::successors(Some(path), |path| {
        path.rsplit_once('/').map(|(parent, _)| parent)
    }) {
        let name = if path.is_empty() { "/" } else { path };
        found
            .entry(name.into())
            .or_insert_with(|| quota(tree, &format!("{root}{path}"), name));
    }
    true
}

/// Finds the owners of the snapshot's sockets. `also` is read whether it owns one or not.
pub fn read(tree: &Tree, snapshot: &mut Snapshot, also: Option<u32>) {
    let sockets = snapshot.sockets.as_deref_mut().unwrap_or_default();
    let by_name: HashMap<String, usize> = sockets
        .iter()
        .enumerate()
        .map(|(index, socket)| (format!("socket:[{}]", socket.inode), index))
        .collect();
    let taps = tree
        .lines(&format!("{}/packet", tree.net))
        .map(|mut lines| tables::packet_sockets(&mut lines));
    let taps: HashSet<String> = taps
        .iter()
        .flatten()
        .map(|inode| format!("socket:[{inode}]"))
        .collect();
    let mut tap_owners = HashSet::new();
    let (mut quotas, mut sees_cgroups, mut seen) = (BTreeMap::new(), true, 0);
    let mut runs_irqbalance = false;
    for pid in tree.numbered::<u32>("proc", "") {
        let Ok(name) = tree
            .text(&format!("proc/{pid}/comm"))
            .map(|name| name.trim_end_matches('\n').to_owned())
        else {
            continue;
        };
        (seen, runs_irqbalance) = (seen + 1, runs_irqbalance || name == "irqbalance");
        let (folder, mut is_wanted) = (format!("proc/{pid}/fd"), also == Some(pid));
        for descriptor in if by_name.is_empty() {
            Vec::new()
        } else {
            tree.list(&folder)
        } {
            let Some(target) = tree.link_name(&folder, &descriptor) else {
                continue;
            };
            if taps.contains(&target) {
                tap_owners.insert(pid);
            }
            if let Some(&index) = by_name.get(&target) {
                let owners = &mut sockets[index].owners;
                owners.extend((owners.last() != Some(&pid)).then_some(pid));
                is_wanted = true;
            }
        }
        if is_wanted {
            let cgroup = cgroup_of(tree, pid);
            sees_cgroups &= cgroup
                .as_ref()
                .is_some_and(|(mount, path)| add_quotas(tree, mount, path, &mut quotas));
            let ids = tree.numbered(&format!("proc/{pid}/task"), "").into_iter();
            let threads = ids
                .filter_map(|id| thread(tree, &format!("proc/{pid}/task/{id}"), id))
                .collect();
            snapshot.processes.push(Process {
                pid,
                name,
                cgroup: cgroup.map(|(_, path)| path),
                threads,
            });
        }
    }
    for socket in sockets.iter_mut() {
        let owner_may_have_tap = socket.owners.is_empty() && !taps.is_empty();
        socket.is_tapped =
            owner_may_have_tap || socket.owners.iter().any(|pid| tap_owners.contains(pid));
    }
    // A saved tree with a process or two says nothing about the rest.
    snapshot.runs_irqbalance =
        (runs_irqbalance || tree.is_live || seen > 10).then_some(runs_irqbalance);
    snapshot.cgroups = quotas.into_values().flatten().collect();
    if sockets
        .iter()
        .any(|socket| socket.owners.is_empty() && !socket.is_connected && socket.inode != 0)
    {
        let reason = if tree.is_live {
            "some belong to the kernel, or to processes that only root can see"
        } else {
            "the folder doesn't have them"
        };
        tree.mark_absent("socket owners", reason);
    }
    if !sees_cgroups {
        tree.mark_absent(
            "CPU quotas",
            "some processes' cgroups are not under /sys/fs/cgroup",
        );
    }
}
