//! The processes that own sockets: their threads, and the cgroups that limit them.

use std::collections::{BTreeMap, HashMap, HashSet};

use shortwire_model::accelerate::claimed_inode;
use shortwire_model::snapshot::{Cgroup, Process, Snapshot, Socket, Thread};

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
    // These are utime and stime. The fields are numbered as in proc(5).
    let ticks = field(14)
        .zip(field(15))
        .map(|(user, system)| user.saturating_add(system));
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
        cpu_ns: schedule(0).or(ticks.map(|ticks| ticks.saturating_mul(TICK_NS))),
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

/// Adds the cgroup and its parents to `found`, where `None` marks one that has no quota, so that
/// each is read once. Returns whether the cgroup could be seen.
fn add_quotas(
    tree: &Tree,
    mount: &str,
    path: &str,
    found: &mut BTreeMap<String, Option<Cgroup>>,
) -> bool {
    let has_cgroup = |root: &String| {
        tree.exists(&format!("{root}{path}/cgroup.procs"))
            || tree.exists(&format!("{root}{path}/cpu.stat"))
    };
    let mut roots = CGROUP_ROOTS.iter().map(|root| format!("{root}{mount}"));
    let Some(root) = roots.find(has_cgroup) else {
        return false;
    };
    let ancestors = std::iter::successors(Some(path), |path| {
        path.rsplit_once('/').map(|(parent, _)| parent)
    });
    for path in ancestors {
        let name = if path.is_empty() { "/" } else { path };
        found
            .entry(name.into())
            .or_insert_with(|| quota(tree, &format!("{root}{path}"), name));
    }
    true
}

/// Matches the open files of processes with the snapshot's sockets.
struct OwnerSearch<'a> {
    sockets: &'a mut [Socket],
    /// Each socket's place in `sockets`, by what a link to it in /proc/PID/fd says.
    by_link: HashMap<String, usize>,
    /// The same links for the AF_PACKET sockets.
    taps: HashSet<String>,
    tap_owners: HashSet<u32>,
}

impl<'a> OwnerSearch<'a> {
    fn new(tree: &Tree, sockets: &'a mut [Socket]) -> Self {
        let link = |inode: u64| format!("socket:[{inode}]");
        let by_link = sockets
            .iter()
            .enumerate()
            .map(|(index, socket)| (link(socket.inode), index))
            .collect();
        let tap_inodes = match tree.lines(&format!("{}/packet", tree.net)) {
            Ok(mut lines) => tables::packet_sockets(&mut lines),
            Err(_) => Vec::new(),
        };
        Self {
            sockets,
            by_link,
            taps: tap_inodes.into_iter().map(link).collect(),
            tap_owners: HashSet::new(),
        }
    }

    /// Adds a process to the owners of its sockets, and returns whether it has any.
    fn visit(&mut self, tree: &Tree, pid: u32) -> bool {
        if self.sockets.is_empty() {
            return false;
        }
        let folder = format!("proc/{pid}/fd");
        let mut is_owner = false;
        for descriptor in tree.list(&folder) {
            let Some(target) = tree.link_name(&folder, &descriptor) else {
                continue;
            };
            if self.taps.contains(&target) {
                self.tap_owners.insert(pid);
            }
            if let Some(&index) = self.by_link.get(&target) {
                let owners = &mut self.sockets[index].owners;
                if owners.last() != Some(&pid) {
                    owners.push(pid);
                }
                is_owner = true;
            }
        }
        is_owner
    }

    /// Marks the sockets whose owner has an AF_PACKET socket too, or is unknown and so may have.
    fn mark_tapped(self) {
        for socket in self.sockets {
            let owner_may_have_tap = socket.owners.is_empty() && !self.taps.is_empty();
            let owner_has_tap = socket
                .owners
                .iter()
                .any(|pid| self.tap_owners.contains(pid));
            socket.is_tapped = owner_may_have_tap || owner_has_tap;
        }
    }
}

fn threads(tree: &Tree, pid: u32) -> Vec<Thread> {
    tree.numbered(&format!("proc/{pid}/task"), "")
        .into_iter()
        .filter_map(|id| thread(tree, &format!("proc/{pid}/task/{id}"), id))
        .collect()
}

fn mark_accelerated(tree: &Tree, sockets: &mut [Socket]) {
    let Ok(lines) = tree.lines(&format!("{}/unix", tree.net)) else {
        return;
    };
    let claimed: HashSet<u64> = lines.filter_map(|line| claimed_inode(&line)).collect();
    for socket in sockets {
        socket.is_accelerated = claimed.contains(&socket.inode);
    }
}

/// Finds the owners of the snapshot's sockets. `also` is read whether it owns one or not.
pub fn read(tree: &Tree, snapshot: &mut Snapshot, also: Option<u32>) {
    let sockets = snapshot.sockets.as_deref_mut().unwrap_or_default();
    mark_accelerated(tree, sockets);
    let mut search = OwnerSearch::new(tree, sockets);
    let mut quotas = BTreeMap::new();
    let mut sees_cgroups = true;
    let mut processes_seen = 0;
    let mut runs_irqbalance = false;
    for pid in tree.numbered::<u32>("proc", "") {
        let Ok(comm) = tree.text(&format!("proc/{pid}/comm")) else {
            continue;
        };
        let name = comm.trim_end_matches('\n');
        processes_seen += 1;
        runs_irqbalance |= name == "irqbalance";
        let is_owner = search.visit(tree, pid);
        if !is_owner && also != Some(pid) {
            continue;
        }
        let cgroup = cgroup_of(tree, pid);
        sees_cgroups &= match &cgroup {
            Some((mount, path)) => add_quotas(tree, mount, path, &mut quotas),
            None => false,
        };
        snapshot.processes.push(Process {
            pid,
            name: name.to_owned(),
            cgroup: cgroup.map(|(_, path)| path),
            threads: threads(tree, pid),
        });
    }
    search.mark_tapped();
    // A saved tree with a process or two says nothing about the rest.
    let knows_irqbalance = runs_irqbalance || tree.is_live || processes_seen > 10;
    snapshot.runs_irqbalance = knows_irqbalance.then_some(runs_irqbalance);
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
