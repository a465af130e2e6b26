//! The SSH login that this process runs in, also under sudo, Ansible or tmux.

use std::fs;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use shortwire_sys::connection::{Connection, Probe};

const DAEMONS: [&str; 2] = ["sshd", "dropbear"];
const GLANCE: Duration = Duration::from_millis(20);
/// A probe leaves within a second, and another follows each second.
const TIME_TO_ANSWER: Duration = Duration::from_secs(3);

fn parent(pid: u32) -> Option<u32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    // The process's name may hold anything, a bracket too. The state and the parent follow it.
    let (_, after_name) = stat.rsplit_once(')')?;
    after_name.split_whitespace().nth(1)?.parse().ok()
}

/// This process, and then those above it.
fn ancestry() -> impl Iterator<Item = u32> {
    std::iter::successors(Some(std::process::id()), |&pid| {
        parent(pid).filter(|&parent| parent != 0)
    })
}

fn numbers_in<T: std::str::FromStr + Ord>(folder: &str) -> Vec<T> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut numbers: Vec<T> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    numbers.sort();
    numbers
}

fn is_daemon(pid: u32) -> bool {
    let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    DAEMONS.iter().any(|daemon| name.starts_with(daemon))
}

/// A daemon's connection to its client comes before those that it forwards.
fn connection_of(pid: u32) -> Option<Connection> {
    numbers_in(&format!("/proc/{pid}/fd"))
        .into_iter()
        .find_map(|descriptor: i32| {
            let link = fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).ok()?;
            let inode = link
                .to_str()?
                .strip_prefix("socket:[")?
                .strip_suffix(']')?
                .parse()
                .ok()?;
            Connection::borrow(pid, descriptor, inode).ok()
        })
}

fn own_connection() -> Option<Connection> {
    ancestry()
        .filter(|&pid| is_daemon(pid))
        .find_map(connection_of)
}

/// This host's address and port in `SSH_CONNECTION`. sudo clears it, but keeps its own.
fn stated_arrival() -> Option<(IpAddr, u16)> {
    ancestry().find_map(|pid| {
        let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
        let value = environment
            .split(|&byte| byte == 0)
            .find_map(|entry| entry.strip_prefix(b"SSH_CONNECTION="))?;
        let [_, _, ip, port] = str::from_utf8(value).ok()?.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some((ip.split('%').next()?.parse().ok()?, port.parse().ok()?))
    })
}

/// This host's address that the login arrived on.
pub fn arrival_address() -> Option<IpAddr> {
    let stated = stated_arrival().map(|(ip, _)| ip);
    stated
        .or_else(|| Some(own_connection()?.local_address()?.ip()))
        .map(|ip| ip.to_canonical())
}

pub fn is_stated() -> bool {
    stated_arrival().is_some()
}

/// The connections through which the user may be logged in.
pub struct Login(Vec<Connection>);

impl Login {
    /// `None` where nobody is on the other end of one.
    pub fn find() -> Option<Self> {
        if let Some(connection) = own_connection() {
            return Some(Self(vec![connection]));
        }
        // A session of tmux outlives the login that it was started from, and any other may be
        // attached to it.
        let (_, port) = stated_arrival()?;
        let daemons = numbers_in("/proc")
            .into_iter()
            .filter(|&pid| is_daemon(pid));
        let has_port = |connection: &Connection| {
            connection
                .local_address()
                .is_some_and(|local| local.port() == port)
        };
        let login = Self(daemons.filter_map(connection_of).filter(has_port).collect());
        login.is_heard_within(TIME_TO_ANSWER).then_some(login)
    }

    /// Whether a peer acknowledges something that is sent from now on.
    pub fn is_heard_within(&self, patience: Duration) -> bool {
        let mut probes: Vec<Probe<'_>> = self
            .0
            .iter()
            .filter_map(|connection| connection.probe().ok())
            .collect();
        let began = Instant::now();
        let mut is_heard = false;
        while !is_heard && !probes.is_empty() && began.elapsed() < patience {
            std::thread::sleep(GLANCE);
            is_heard = probes
                .iter()
                .any(|probe| probe.is_answered().unwrap_or(false));
        }
        // Dropped last to first: two processes may share a connection, and then only the first
        // probe has saved its real options.
        while probes.pop().is_some() {}
        is_heard
    }
}
