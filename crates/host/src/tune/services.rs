//! The settings that belong to neither a file nor a driver: irqbalance's bans, iptables modules, a thread's CPUs.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use shortwire_model::cpu_set::CpuSet;
use shortwire_sys::namespace::Network;
use shortwire_sys::{cpu, iptables};

/// One command on the socket that `irqbalance-ui` uses. `NotFound` if no irqbalance listens.
fn tell_irqbalance(command: &str) -> io::Result<String> {
    let mut sockets =
        fs::read_dir("/run/irqbalance")?.flatten().filter_map(|entry| UnixStream::connect(entry.path()).ok());
    let (mut socket, mut answer) = (sockets.next().ok_or(io::ErrorKind::NotFound)?, String::new());
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    // It wants our credentials, which the kernel adds by itself to what is sent before the accept, or after it asks.
    shortwire_sys::sockopt::PASS_CREDENTIALS.set(std::os::fd::AsFd::as_fd(&socket), 1)?;
    socket.write_all(command.as_bytes())?;
    socket.read_to_string(&mut answer).map(|_| answer)
}

pub fn banned_irqs() -> io::Result<BTreeSet<u32>> {
    let answer = tell_irqbalance("setup")?;
    let words: Vec<&str> = answer.split_whitespace().collect();
    words
        .first()
        .filter(|word| **word == "SLEEP")
        .ok_or_else(|| io::Error::other("irqbalance gave no answer"))?;
    Ok(words.windows(2).filter(|pair| pair[0] == "IRQ").filter_map(|pair| pair[1].parse().ok()).collect())
}

pub fn set_banned(irqs: &[u32], is_banned: bool) -> io::Result<()> {
    let mut all = banned_irqs()?;
    all.retain(|irq| !irqs.contains(irq));
    all.extend(irqs.iter().filter(|_| is_banned));
    let list = if all.is_empty() {
        "NONE".into()
    } else {
        all.iter().map(u32::to_string).collect::<Vec<_>>().join(" ")
    };
    // It reads 500 bytes, and would take a number that was cut short for another IRQ.
    let command = Some(format!("settings ban irqs {list}")).filter(|command| command.len() < 500);
    tell_irqbalance(&command.ok_or_else(|| {
        io::Error::other("irqbalance takes no more bans this way, so start it with --banirq")
    })?)
    .map(drop)
}

pub fn is_loaded(module: &str) -> bool {
    fs::exists(format!("/sys/module/{module}/initstate")).unwrap_or(false)
}

/// Unloading a table's module discards its rules in every namespace, and no journal could bring them back.
pub fn check_unused(module: &str) -> io::Result<()> {
    let (family, table) = module.split_once("table_").ok_or(io::ErrorKind::InvalidInput)?;
    let has_it = |process: &str| {
        fs::read_to_string(format!("/proc/{process}/net/{family}_tables_names"))
            .is_ok_and(|names| names.lines().any(|name| name == table))
    };
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).ok();
    let mut processes =
        fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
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
            has_it(&process) && namespace(&process).is_some_and(|theirs| Some(theirs) != namespace("self"))
        })
    {
        return Err(io::Error::other("another network namespace uses that table"));
    }
    match !has_it("self") || iptables::Table::read(table, family == "ip6")?.accepts_everything() {
        true => Ok(()),
        false => Err(io::Error::other("its table has rules, or a policy that drops")),
    }
}

pub fn set_loaded(module: &str, is_loaded: bool) -> io::Result<()> {
    if !is_loaded {
        return check_unused(module).and_then(|()| iptables::unload(module));
    }
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or("/bin".into()));
    let status = Command::new("modprobe")
        .arg(module)
        .env("PATH", path)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .status()?;
    if status.success() { Ok(()) } else { Err(io::Error::other("modprobe failed")) }
}

/// A thread's id and the time of its start, which no later thread of that id has.
pub fn thread_name(id: u32) -> Option<String> {
    let stat = fs::read(format!("/proc/{id}/stat")).ok()?;
    Some(format!("{id}-{}", String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(19)?))
}

fn thread_id(name: &str) -> io::Result<u32> {
    let id = name.split('-').next().and_then(|id| id.parse().ok());
    id.filter(|&id| thread_name(id).as_deref() == Some(name)).ok_or(io::ErrorKind::NotFound.into())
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
