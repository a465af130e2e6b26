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
    let has_it = |process: &str| {
        fs::read_to_string(format!("/proc/{process}/net/{family}_tables_names"))
            .is_ok_and(|names| names.lines().any(|name| name == table))
    };
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).ok();
    let mut processes = fs::read_dir("/proc")?
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    // One that `ip netns` keeps may have no process.
    let ours = fs::metadata("/proc/self/ns/net")?.ino();
    let mut named = fs::read_dir("/run/netns")
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| fs::metadata(entry.path()).is_ok_and(|found| found.ino() != ours));
    let is_used_there = |entry: fs::DirEntry| {
        Network::named(&entry.file_name().to_string_lossy())
            .and_then(|network| network.visit(|| has_it("thread-self")))
            .unwrap_or(false)
    };
    if named.any(is_used_there)
        || processes.any(|process| {
            has_it(&process)
                && namespace(&process).is_some_and(|theirs| Some(theirs) != namespace("self"))
        })
    {
        return Err(io::Error::other(
            "another network namespace uses that table",
        ));
    }
    match !has_it("self") || iptables::Table::read(table, family == "ip6")?.accepts_everything() {
        true => Ok(()),
        false => Err(io::Error::other(
            "its table has rules, or a policy that drops",
        )),
    }
}

pub fn set_loaded(module: &str, is_loaded: bool) -> io::Result<()> {
    if !is_loaded {
        return check_unused(module).and_then(|()| iptables::unload(module));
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
    Some(format!(
        "{id}-{}",
        String::from_utf8_lossy(&stat)
            .rsplit_once(')')?
            .1
            .split_whitespace()
            .nth(19)?
    ))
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
