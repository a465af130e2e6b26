//! Classic BPF programs, which choose among sockets and filter what one receives.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;

use libc::{
    BPF_A, BPF_ABS, BPF_ADD, BPF_ALU, BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JA, BPF_JEQ, BPF_JGE,
    BPF_JGT, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_LDX, BPF_RET, BPF_W, sock_filter,
};

use crate::sockopt;

fn instruction(code: u32, jt: u8, jf: u8, k: u32) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    }
}

/// Attaches a classic BPF program through the socket option `name`.
pub(crate) fn attach(
    fd: BorrowedFd<'_>,
    level: libc::c_int,
    name: libc::c_int,
    program: &[sock_filter],
) -> io::Result<()> {
    let len = u16::try_from(program.len()).map_err(|_| io::ErrorKind::InvalidInput)?;
    // The kernel copies the instructions during the call and never writes to them.
    sockopt::set(
        fd,
        level,
        name,
        &libc::sock_fprog {
            len,
            filter: program.as_ptr().cast_mut(),
        },
    )
}

/// Sends packets that arrive on `cpus[i]` to the `i`th socket that joined `member`'s group.
/// Packets on any other CPU are spread by their hash.
pub fn steer_by_cpu(member: BorrowedFd<'_>, cpus: &[usize]) -> io::Result<()> {
    attach(
        member,
        libc::SOL_SOCKET,
        libc::SO_ATTACH_REUSEPORT_CBPF,
        &index_of_cpu(cpus),
    )
}

/// Makes a socket drop everything. It then holds its port, and the kernel sends no "port
/// unreachable" for it.
pub fn drop_all(fd: BorrowedFd<'_>) -> io::Result<()> {
    attach(
        fd,
        libc::SOL_SOCKET,
        libc::SO_ATTACH_FILTER,
        &[instruction(BPF_RET | BPF_K, 0, 0, 0)],
    )
}

/// Makes a packet socket take only whole UDP datagrams to `ports` that came for this host's MAC
/// address.
pub(crate) fn accept_udp_ports(fd: BorrowedFd<'_>, ports: RangeInclusive<u16>) -> io::Result<()> {
    const VLAN: u32 = 0x8100;
    const FRAGMENT_BITS: u32 = 0x3fff;
    const UDP: u32 = libc::IPPROTO_UDP as u32;
    let step = |code, k| instruction(code, 0, 0, k);
    let load = |size, offset| step(BPF_LD | size | BPF_IND, offset);
    let jump = |test, k, yes, no| instruction(BPF_JMP | test | BPF_K, yes, no, k);
    // The kernel has taken out the outer VLAN tag. X is 4 if there is an inner one. A jump counts
    // the lines to skip.
    let program = [
        step(
            BPF_LD | BPF_W | BPF_ABS,
            (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE) as u32,
        ),
        jump(BPF_JEQ, libc::PACKET_HOST.into(), 0, 21),
        step(BPF_LDX | BPF_IMM, 0),
        load(BPF_H, 12),
        jump(BPF_JEQ, VLAN, 0, 2),
        step(BPF_LDX | BPF_IMM, 4),
        load(BPF_H, 12),
        jump(BPF_JEQ, libc::ETH_P_IP as u32, 0, 8),
        // IPv4: no options, UDP, no fragment, then the port.
        load(BPF_B, 14),
        jump(BPF_JEQ, 0x45, 0, 13),
        load(BPF_B, 23),
        jump(BPF_JEQ, UDP, 0, 11),
        load(BPF_H, 20),
        jump(BPF_JSET, FRAGMENT_BITS, 9, 0),
        load(BPF_H, 36),
        step(BPF_JMP | BPF_JA, 4),
        // IPv6: UDP, then the port.
        jump(BPF_JEQ, libc::ETH_P_IPV6 as u32, 0, 6),
        load(BPF_B, 20),
        jump(BPF_JEQ, UDP, 0, 4),
        load(BPF_H, 56),
        jump(BPF_JGE, (*ports.start()).into(), 0, 2),
        jump(BPF_JGT, (*ports.end()).into(), 1, 0),
        step(BPF_RET | BPF_K, u32::MAX),
        step(BPF_RET | BPF_K, 0),
    ];
    attach(fd, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
}

/// One range test for each run of consecutive CPUs, so that `0-1151` costs what `0-1` does.
pub(crate) fn index_of_cpu(cpus: &[usize]) -> Vec<sock_filter> {
    let mut program = vec![instruction(
        BPF_LD | BPF_W | BPF_ABS,
        0,
        0,
        (libc::SKF_AD_OFF + libc::SKF_AD_CPU) as u32,
    )];
    let mut index = 0u32;
    for run in cpus.chunk_by(|a, b| a + 1 == *b) {
        let (first, last) = (run[0] as u32, run[run.len() - 1] as u32);
        program.extend([
            instruction(BPF_JMP | BPF_JGE | BPF_K, 0, 3, first),
            instruction(BPF_JMP | BPF_JGT | BPF_K, 2, 0, last),
            instruction(BPF_ALU | BPF_ADD | BPF_K, 0, 0, index.wrapping_sub(first)),
            instruction(BPF_RET | BPF_A, 0, 0, 0),
        ]);
        index += run.len() as u32;
    }
    // An index past the group makes the kernel fall back to the hash (net/core/sock_reuseport.c).
    program.push(instruction(BPF_RET | BPF_K, 0, 0, u32::MAX));
    program
}

/// For a fanout group, which takes the result modulo its size and has no fallback
/// (`fanout_demux_bpf`).
pub(crate) fn index_of_cpu_or_hash(cpus: &[usize]) -> Vec<sock_filter> {
    let mut program = index_of_cpu(cpus);
    program.pop();
    program.extend([
        instruction(
            BPF_LD | BPF_W | BPF_ABS,
            0,
            0,
            (libc::SKF_AD_OFF + libc::SKF_AD_RXHASH) as u32,
        ),
        instruction(BPF_RET | BPF_A, 0, 0, 0),
    ]);
    program
}

/// For a fanout group. It runs before the members' filters, at the IP header, and what it says of
/// other packets than ours doesn't matter.
pub(crate) fn index_of_port(first_ports: &[u16]) -> Vec<sock_filter> {
    let load = |size, offset: i32| {
        instruction(
            BPF_LD | size | BPF_ABS,
            0,
            0,
            (libc::SKF_NET_OFF + offset) as u32,
        )
    };
    let mut program = vec![
        load(BPF_B, 0),
        instruction(BPF_JMP | BPF_JEQ | BPF_K, 0, 2, 0x45),
        load(BPF_H, 22),
        instruction(BPF_JMP | BPF_JA, 0, 0, 1),
        load(BPF_H, 42),
    ];
    search_port(first_ports, 0, &mut program);
    program
}

/// A binary search for the port in the accumulator, among the members from `first_index` on.
fn search_port(first_ports: &[u16], first_index: usize, program: &mut Vec<sock_filter>) {
    if first_ports.len() == 1 {
        return program.push(instruction(BPF_RET | BPF_K, 0, 0, first_index as u32));
    }
    let (lower, upper) = first_ports.split_at(first_ports.len() / 2);
    program.push(instruction(
        BPF_JMP | BPF_JGE | BPF_K,
        0,
        1,
        upper[0].into(),
    ));
    let jump_at = program.len();
    program.push(instruction(BPF_JMP | BPF_JA, 0, 0, 0));
    search_port(lower, first_index, program);
    program[jump_at].k = (program.len() - jump_at - 1) as u32;
    search_port(upper, first_index + lower.len(), program);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(program: &[sock_filter], cpu: u32) -> u32 {
        let (mut a, mut next) = (cpu, 1);
        loop {
            let step = program[next];
            let jump = |taken| usize::from(if taken { step.jt } else { step.jf });
            next += 1;
            match u32::from(step.code) {
                code if code == BPF_JMP | BPF_JGE => next += jump(a >= step.k),
                code if code == BPF_JMP | BPF_JGT => next += jump(a > step.k),
                code if code == BPF_ALU | BPF_ADD => a = a.wrapping_add(step.k),
                code if code == BPF_RET | BPF_A => return a,
                _ => return step.k,
            }
        }
    }

    #[test]
    fn each_cpu_maps_to_its_place_in_the_list() {
        for cpus in [
            vec![2, 5],
            vec![1, 0],
            vec![8, 9, 10, 0, 1, 63, 64, 1151],
            (0..1152).collect(),
        ] {
            let program = index_of_cpu(&cpus);
            for cpu in 0..1200 {
                let place = cpus
                    .iter()
                    .position(|&listed| listed == cpu)
                    .map_or(u32::MAX, |at| at as u32);
                assert_eq!(run(&program, cpu as u32), place, "CPU {cpu} of {cpus:?}");
            }
        }
    }
}
