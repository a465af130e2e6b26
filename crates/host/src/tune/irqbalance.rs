//! irqbalance's list of banned IRQs, through the socket that `irqbalance-ui` uses.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use shortwire_sys::sockopt;

/// Up to 1.6, the only request that reads the bans crashes the daemon once there is one
/// (`get_irq_data` in its irqbalance.c), and a new list would erase those that we can't read.
const OLDEST_SAFE: (u32, u32) = (1, 7);

/// The daemon doesn't tell its version over the socket, but its program has the text for
/// `--version`.
fn version(program: &[u8]) -> Option<(u32, u32)> {
    let text = String::from_utf8_lossy(program);
    let mut numbers = text
        .split_once("irqbalance version ")?
        .1
        .split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

fn is_safe_to_ask(program: &[u8]) -> bool {
    version(program).is_some_and(|version| version >= OLDEST_SAFE)
}

fn daemon() -> io::Result<u32> {
    let is_daemon =
        |pid: &u32| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"irqbalance\n");
    let entries = fs::read_dir("/proc")?.flatten();
    let mut pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.find(is_daemon).ok_or(io::ErrorKind::NotFound.into())
}

/// `NotFound` if no irqbalance runs, and `Unsupported` if it can't be asked.
fn connect() -> io::Result<UnixStream> {
    let pid = daemon()?;
    let unsupported = |why: &str| {
        let message =
            format!("irqbalance {why}, so stop it, or start it with --banirq for each IRQ");
        io::Error::new(io::ErrorKind::Unsupported, message)
    };
    if !is_safe_to_ask(&fs::read(format!("/proc/{pid}/exe"))?) {
        return Err(unsupported(
            "is not known to be 1.7 or later, and older ones crash when asked for their bans",
        ));
    }
    UnixStream::connect(format!("/run/irqbalance/irqbalance{pid}.sock"))
        .map_err(|_| unsupported("has no socket in /run/irqbalance"))
}

fn tell(command: &str) -> io::Result<String> {
    let mut socket = connect()?;
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    // The daemon wants our credentials. The kernel attaches them by itself only to what is sent
    // before the daemon accepts, or after it has asked for them, so we ask too.
    sockopt::PASS_CREDENTIALS.set(socket.as_fd(), 1)?;
    socket.write_all(command.as_bytes())?;
    let mut answer = String::new();
    socket.read_to_string(&mut answer)?;
    Ok(answer)
}

pub fn banned_irqs() -> io::Result<BTreeSet<u32>> {
    let answer = tell("setup")?;
    let words: Vec<&str> = answer.split_whitespace().collect();
    if words.first() != Some(&"SLEEP") {
        return Err(io::Error::other("irqbalance gave no answer"));
    }
    Ok(words
        .windows(2)
        .filter(|pair| pair[0] == "IRQ")
        .filter_map(|pair| pair[1].parse().ok())
        .collect())
}

pub fn set_banned(irqs: &[u32], is_banned: bool) -> io::Result<()> {
    let mut all = banned_irqs()?;
    all.retain(|irq| !irqs.contains(irq));
    if is_banned {
        all.extend(irqs);
    }
    let list = if all.is_empty() {
        "NONE".into()
    } else {
        all.iter().map(u32::to_string).collect::<Vec<_>>().join(" ")
    };
    let command = format!("settings ban irqs {list}");
    // The daemon reads 500 bytes, and would take a number that was cut short for another IRQ.
    if command.len() >= 500 {
        return Err(io::Error::other(
            "irqbalance takes no more bans this way, so start it with --banirq",
        ));
    }
    tell(&command)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_daemon_that_survives_the_question_is_asked() {
        assert!(is_safe_to_ask(b"\xff\0irqbalance version 1.7.0\n\0"));
        assert!(is_safe_to_ask(b"irqbalance version 1.10\n"));
        assert!(!is_safe_to_ask(b"irqbalance version 1.6.0\n"));
        assert!(!is_safe_to_ask(b"irqbalance version %s"));
        assert!(!is_safe_to_ask(b""));
    }
}
