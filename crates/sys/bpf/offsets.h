/* For trace.c and watch.c. */

#pragma once

#include "kernel.h"

/* Where this kernel keeps each field, from its BTF. In the order of FIELDS in src/trace/settings.rs. */
struct offsets {
	u32 skb_head, skb_data, skb_tail, skb_end, skb_len, skb_data_len, skb_network_header, skb_protocol;
	u32 skb_dev, skb_sk, skb_iif, skb_route, route_dev;
	u32 shared_segments, dev_ifindex, dev_lower_level, dev_net, net_inode;
	u32 sk_port, sk_peer_port, sk_peer_address, sk_family, sk_state, sk_net, sk_protocol, sk_queue, sk_socket;
	u32 udp_reader_queue, socket_file, file_inode, inode_number;
	u32 task_thread, task_process, task_name, task_sleeps, task_state, task_job_control;
	u32 tcp_copied, tcp_segments_in, tcp_segments_out;
	/* These are 0 where the kernel lacks them. */
	u32 sk_peer_address6, task_is_throttled, task_run_queue, run_queue_throttles;
};
