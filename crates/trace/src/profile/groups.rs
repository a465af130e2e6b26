//! Sorts a kernel stack into something that an operator can act on.

pub struct Group {
    pub name: &'static str,
    pub fix: Option<&'static str>,
    /// For the flame graph.
    pub colour: [u8; 3],
    /// Parts of function names. `^` and `$` tie one to the start and the end.
    marks: &'static [&'static str],
}

const fn group(
    name: &'static str,
    colour: [u8; 3],
    fix: &'static str,
    marks: &'static [&'static str],
) -> Group {
    Group {
        name,
        colour,
        fix: if fix.is_empty() { None } else { Some(fix) },
        marks,
    }
}

/// These two count only where the CPU is in a lock that one of their functions takes.
static LOCKS: [Group; 2] = [
    group(
        "socket_lock",
        [235, 90, 90],
        "Many CPUs feed one socket: use SO_REUSEPORT, with a socket for each CPU.",
        &[
            "udp_enqueue_schedule_skb",
            "^__skb_recv_udp",
            "^udp_rmem_release",
            "^udp_queue_rcv",
            "^udpv6_queue_rcv",
            "^busylock",
            "lock_sock",
            "release_sock",
            "^tcp_v4_rcv",
            "^tcp_v6_rcv",
            "^first_packet_length",
        ],
    ),
    group(
        "qdisc_lock",
        [235, 120, 160],
        "Many CPUs share a TX queue: give each its own, with XPS.",
        &[
            "dev_queue_xmit",
            "^__dev_xmit_skb",
            "^sch_direct_xmit",
            "qdisc_run",
            "^net_tx_action",
            "^pfifo_fast",
        ],
    ),
];
const LOCKING: &[&str] = &[
    "_spin_lock",
    "_spin_trylock",
    "^pv_wait",
    "^kvm_wait",
    "_safe_halt$",
    "^__lock_sock$",
];

pub static APPLICATION: Group = group("application", [140, 205, 140], "", &[]);
pub static IDLE: Group = group(
    "idle",
    [225, 225, 225],
    "",
    &[
        "^do_idle",
        "^cpuidle_",
        "default_idle",
        "^intel_idle",
        "^acpi_idle",
        "^poll_idle",
    ],
);
static OTHER: Group = group("other_kernel", [205, 200, 190], "", &[]);
/// It counts only where the CPU is in one of its functions itself, since every system call has them
/// on its stack.
static SYSCALL: Group = group(
    "syscall_entry",
    [190, 170, 230],
    "Make fewer calls: recvmmsg and sendmmsg, or GSO.",
    &[
        "^entry_SYSCALL",
        "^do_syscall",
        "^syscall_",
        "^x64_sys_call",
        "^el0",
        "^invoke_syscall",
        "exit_to_user_mode",
        "^__x64_sys_",
        "^__arm64_sys_",
        "seccomp",
        "^srso_",
        "^clear_bhb",
        "^fdget",
        "^__fdget",
        "^__fget",
        "^fput$",
        "^fpregs_",
    ],
);

/// The first of these that a function belongs to is its group.
static GROUPS: [&Group; 14] = [
    &group(
        "netfilter",
        [245, 140, 60],
        "Use fewer rules, or sets and maps, and `notrack` for this port.",
        &[
            "^nf_",
            "^__nf_",
            "^nft_",
            "^__nft_",
            "^ipt_",
            "^ip6t_",
            "^iptable_",
            "^ip6table_",
            "^xt_",
            "conntrack",
            "^ip_set_",
            "^ip_vs_",
            "^br_nf_",
        ],
    ),
    &group(
        "audit",
        [200, 140, 90],
        "If your security policy allows it, `auditctl -a task,never` stops it for new processes.",
        &["audit"],
    ),
    &group(
        "ip_id",
        [220, 200, 80],
        "Send with IP_PMTUDISC_DO, which skips the shared IP ID counter.",
        &["ip_select_ident", "^ip_idents_reserve", "ipv6_select_ident"],
    ),
    &group(
        "route_lookup",
        [240, 215, 110],
        "Set rp_filter=0 if that is safe here, use fewer policy rules, or connect the socket.",
        &[
            "^fib_",
            "^__fib_",
            "^fib4_",
            "^fib6_",
            "^ip_route_",
            "^__ip_route_",
            "^ip6_route_",
            "^ip6_pol_route",
            "mkroute_",
            "^rt_dst_",
            "^xfrm_lookup",
            "^ip6_dst_lookup",
        ],
    ),
    &group(
        "gro",
        [120, 200, 200],
        "GRO joins nothing for small requests from many clients: try `ethtool -K IF gro off`.",
        &["gro_receive", "gro_complete", "gro_flush"],
    ),
    &group(
        "allocation",
        [230, 170, 130],
        "Keep a packet on one CPU from arrival to reply, so that its buffer is freed where it was \
         made.",
        &[
            "^kmem_cache_",
            "kmalloc",
            "kfree",
            "alloc_skb",
            "^skb_release_",
            "slab_",
            "consume_skb",
            "build_skb",
            "alloc_pages",
            "free_pages",
            "^page_pool_",
            "defer_free",
            "^skb_free_head",
            "memcg_",
            "^mem_cgroup_",
        ],
    ),
    &group(
        "copy",
        [150, 190, 240],
        "",
        &[
            "copy_to_iter",
            "copy_from_iter",
            "copy_to_user",
            "copy_from_user",
            "copy_user",
            "^rep_movs",
            "^skb_copy",
            "^csum_partial",
            "^check_object_size",
            "^__check_object_size",
        ],
    ),
    &group(
        "scheduler",
        [130, 160, 220],
        "Threads sleep between requests: busy-poll or spin, or let them take batches.",
        &[
            "^schedule",
            "^__schedule",
            "try_to_wake_up",
            "^finish_task_switch",
            "^ttwu_",
            "^sched_",
            "^pick_next_task",
            "^__wake_up",
            "^sock_def_readable",
            "^switch_mm",
            "^__switch_to",
        ],
    ),
    &group(
        "bpf",
        [210, 160, 210],
        "",
        &["^bpf_", "^__bpf_", "^do_xdp_generic", "^xdp_do_"],
    ),
    &group(
        "qdisc",
        [240, 175, 190],
        "",
        &[
            "qdisc",
            "_dequeue$",
            "^fq_",
            "^htb_",
            "^tbf_",
            "^pfifo_",
            "^tcf_",
            "^sch_handle",
        ],
    ),
    // Whatever runs right under these two is a driver's own code.
    &group(
        "driver",
        [170, 210, 110],
        "Fewer, larger batches cost less: raise rx-usecs if latency allows.",
        &[
            "^dev_hard_start_xmit",
            "^__napi_poll",
            "^napi_poll$",
            "^veth_",
            "^virtnet_",
            "^virtqueue_",
            "^loopback_xmit",
        ],
    ),
    &group(
        "interrupt",
        [200, 185, 150],
        "",
        &[
            "sysvec_",
            "common_interrupt",
            "^handle_softirqs",
            "do_softirq",
            "^handle_irq_event",
            "^gic_handle_irq",
        ],
    ),
    &IDLE,
    &group(
        "network_stack",
        [250, 225, 170],
        "",
        &[
            "udp",
            "^tcp_",
            "^__tcp_",
            "^ip_",
            "^__ip_",
            "^ip6_",
            "^ipv6_",
            "^inet",
            "^__inet",
            "^sock_",
            "^__sock_",
            "^sk_",
            "^__sk_",
            "netif_",
            "dev_queue_xmit",
            "^net_rx_action",
            "^net_tx_action",
            "^process_backlog",
            "^neigh_",
            "^packet_",
            "^tpacket_",
            "^xsk_",
            "^br_",
            "sys_send",
            "sys_recv",
            "^do_recvmmsg",
            "^ep_",
            "^do_epoll",
            "^do_sys_poll",
        ],
    ),
];

fn has_mark(function: &str, marks: &[&str]) -> bool {
    marks.iter().any(|mark| {
        let text = mark.trim_start_matches('^').trim_end_matches('$');
        match (mark.starts_with('^'), mark.ends_with('$')) {
            (true, true) => function == text,
            (true, false) => function.starts_with(text),
            (false, true) => function.ends_with(text),
            (false, false) => function.contains(text),
        }
    })
}

/// `stack` has the innermost function first. The innermost one that belongs to a group decides.
pub fn classify(stack: &[&str]) -> &'static Group {
    let Some(innermost) = stack.first() else {
        return &APPLICATION;
    };
    if has_mark(innermost, LOCKING)
        && let Some(caller) = stack.iter().find(|function| !has_mark(function, LOCKING))
        && let Some(lock) = LOCKS.iter().find(|lock| has_mark(caller, lock.marks))
    {
        return lock;
    }
    if has_mark(innermost, SYSCALL.marks) {
        return &SYSCALL;
    }
    for function in stack {
        for group in GROUPS {
            if has_mark(function, group.marks) {
                return group;
            }
        }
    }
    &OTHER
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_nearest_telling_function_decides() {
        for (stack, group) in [
            ("", "application"),
            (
                "native_queued_spin_lock_slowpath _raw_spin_lock __udp_enqueue_schedule_skb \
                 udp_rcv",
                "socket_lock",
            ),
            ("__udp_enqueue_schedule_skb udp_rcv", "network_stack"),
            (
                "queued_spin_lock_slowpath __dev_queue_xmit ip_output",
                "qdisc_lock",
            ),
            (
                "_raw_spin_unlock_irqrestore try_to_wake_up sock_def_readable",
                "scheduler",
            ),
            (
                "memcmp nft_do_chain nf_hook_slow ip_local_deliver __napi_poll do_syscall_64",
                "netfilter",
            ),
            (
                "ixgbe_clean_rx_irq ixgbe_poll __napi_poll net_rx_action do_idle",
                "driver",
            ),
            (
                "ip_rcv napi_complete_done ixgbe_poll __napi_poll",
                "network_stack",
            ),
            ("dev_gro_receive napi_gro_receive ixgbe_poll", "gro"),
            ("siphash_3u32 __ip_select_ident __ip_make_skb", "ip_id"),
            ("fib_table_lookup fib_validate_source", "route_lookup"),
            ("__audit_syscall_exit do_syscall_64", "audit"),
            (
                "do_syscall_64 entry_SYSCALL_64_after_hwframe",
                "syscall_entry",
            ),
            (
                "ext4_read_folio __x64_sys_read do_syscall_64",
                "other_kernel",
            ),
            ("pv_native_safe_halt default_idle do_idle", "idle"),
        ] {
            assert_eq!(
                super::classify(&stack.split_whitespace().collect::<Vec<_>>()).name,
                group,
                "{stack}"
            );
        }
    }
}
