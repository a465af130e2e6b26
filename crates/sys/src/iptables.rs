//! The older iptables backend (include/uapi/linux/netfilter_ipv4/ip_tables.h), as far as unloading it needs.

use std::ffi::CString;
use std::io;
use std::os::fd::AsFd;

use socket2::{Domain, Socket, Type};

const GET_INFO: libc::c_int = 64;
const GET_ENTRIES: libc::c_int = 65;
const ACCEPT: i32 = -2;

/// Whether a table of this namespace has only its built-in chains, and those accept everything.
pub fn accepts_everything(table: &str, is_ipv6: bool) -> io::Result<bool> {
    let (domain, level, entry_bytes) =
        if is_ipv6 { (Domain::IPV6, libc::SOL_IPV6, 168) } else { (Domain::IPV4, libc::SOL_IP, 112) };
    let socket = Socket::new(domain, Type::RAW, Some(libc::IPPROTO_RAW.into()))?;
    let ask = |command, len: usize, size: u32| {
        let mut bytes = vec![0; len];
        bytes.iter_mut().zip(table.bytes().take(31)).for_each(|(to, from)| *to = from);
        bytes[32..36].copy_from_slice(&size.to_ne_bytes());
        let (fd, mut len) = (std::os::fd::AsRawFd::as_raw_fd(&socket.as_fd()), len as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes.
        crate::check(unsafe { libc::getsockopt(fd, level, command, bytes.as_mut_ptr().cast(), &mut len) })
            .map(|_| bytes)
    };
    // After the name: the hooks in use, where each starts, where each has its policy, the entries and their size.
    let info: Vec<u32> =
        ask(GET_INFO, 84, 0)?[32..].as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word)).collect();
    let entries = ask(GET_ENTRIES, 40 + info[12] as usize, info[12])?;
    let accepts = |hook: usize| {
        entries
            .get(40 + info[6 + hook] as usize + entry_bytes + 32..)
            .is_some_and(|verdict| verdict.starts_with(&ACCEPT.to_ne_bytes()))
    };
    Ok(info[11] == info[0].count_ones() + 1 && (0..5).filter(|hook| info[0] >> hook & 1 == 1).all(accepts))
}

pub fn unload(module: &str) -> io::Result<()> {
    Ok(rustix::system::delete_module(&CString::new(module)?, libc::O_NONBLOCK)?)
}
