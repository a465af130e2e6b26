//! The settings that belong to neither a file nor a driver: iptables modules, and a thread's CPUs.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use shortwire_model::cpu_set::CpuSet;
use shortwire_sys::namespace::Network;
use shortwire_sys::{cpu, iptables};

pub fn is_loaded(module: &str) -> bool {
    fs::exists(format!("/sys/module/{module}/initstate")).unwrap_or(false)
}

/// Unloading a table's module discards its rules in every namespace, and no journal could bring
/// them back.
pub fn check_unused(module: &str) -> io::Result<()> {
    let (family, table) = module
        .split_once("table_")
        .ok_or(io::ErrorKind::InvalidInput)?;
    if is_used_in_another_namespace(family, table)? {
        return Err(io::Error::other(
            "another network namespace uses that table",
        ));
    }
    if has_table("self", family, table)
        && !iptables::Table::read(table, family == "ip6")?.accepts_everything()
    {
        return Err(io::Error::other(
            "its table has rules, or a policy that drops",
        ));
    }
    Ok(())
}

/// Whether the network namespace of `process`, a name in `/proc`, has that iptables table.
fn has_table(process: &str, family: &str, table: &str) -> bool {
    fs::read_to_string(format!("/proc/{process}/net/{family}_tables_names"))
        .is_ok_and(|names| names.lines().any(|name| name == table))
}

fn is_used_in_another_namespace(family: &str, table: &str) -> io::Result<bool> {
    let processes = fs::read_dir("/proc")?;
    let our_inode = fs::metadata("/proc/self/ns/net")?.ino();

    // A namespace that `ip netns` keeps may have no process.
    if let Ok(named) = fs::read_dir("/run/netns") {
        for entry in named.flatten() {
            if fs::metadata(entry.path()).is_ok_and(|found| found.ino() != our_inode)
                && let Ok(network) = Network::named(&entry.file_name().to_string_lossy())
                && let Ok(true) = network.visit(|| has_table("thread-self", family, table))
            {
                return Ok(true);
            }
        }
    }

    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).ok();
    for entry in processes.flatten() {
        if let Some(process) = entry.file_name().to_str()
            && has_table(process, family, table)
            && let Some(theirs) = namespace(process)
            && Some(theirs) != namespace("self")
        {
            return Ok(true);
        }
    }
    Ok(false)
}

pub fn set_loaded(module: &str, is_loaded: bool) -> io::Result<()> {
    if !is_loaded {
        check_unused(module)?;
        return iptables::unload(module);
    }
    let path = format!(
        "{}:/usr/sbin:/sbin",
        std::env::var("PATH").unwrap_or("/bin".into())
    );
    let status = Command::new("modprobe")
        .arg(module)
        .env("PATH", path)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .status()?;
    if status.success() {
        Ok(())
    } else {
        Err(io::Error::other("modprobe failed"))
    }
}

/// A thread's id and the time of its start, which no later thread of that id has.
pub fn thread_name(id: u32) -> Option<String> {
    let stat = fs::read(format!("/proc/{id}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (_, after_name) = stat.rsplit_once(')')?;
    let start_time = after_name.split_whitespace().nth(19)?;
    Some(format!("{id}-{start_time}"))
}

fn thread_id(name: &str) -> io::Result<u32> {
    let id = name.split('-').next().and_then(|id| id.parse().ok());
    id.filter(|&id| thread_name(id).as_deref() == Some(name))
        .ok_or(io::ErrorKind::NotFound.into())
}

pub fn affinity(thread: &str) -> io::Result<String> {
    let status = fs::read(format!("/proc/{}/status", thread_id(thread)?))?;
    let list = String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| Some(line.strip_prefix("Cpus_allowed_list:")?.trim().to_owned()));
    list.ok_or(io::ErrorKind::InvalidData.into())
}

pub fn set_affinity(thread: &str, cpus: &CpuSet) -> io::Result<()> {
    cpu::confine_thread(thread_id(thread)?, cpus.iter())
}
