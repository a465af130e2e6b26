/* What every tracing program needs. Include it after defining `settings`, whose `at` has the offsets of kernel fields. */

#pragma once

#include "kernel.h"

/* The kernel keeps its tracing helpers for programs that may be used under the GPL. */
char licence[] SECTION("license") = "Dual MIT/GPL";

static long (*const map_update_elem)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static u64 (*const ktime_get_ns)(void) = (void *)5;
static u32 (*const get_smp_processor_id)(void) = (void *)8;
static long (*const probe_read_kernel)(void *to, u32 size, const void *from) = (void *)113;
static void *(*const get_current_task_btf)(void) = (void *)158;

enum { ONLY_IF_NEW = 1, MAPPABLE = 1 << 10 };
enum { MSG_PEEK = 2, MSG_ERRQUEUE = 0x2000 };
enum { PROTOCOL_TCP = 6, IPV6_FRAGMENT = 44, TCP_SYN = 2 };

#define FIELD(type, object, name) (*(type *)((char *)(object) + settings.at.name))

/* The start of a TCP header. A UDP header has the ports in the same place, and then its length. */
struct transport {
	u16 source, destination;
	u32 sequence, acknowledged;
	u8 header_words, flags;
};

INLINE u32 namespace_of_device(void *device)
{
	return device ? FIELD(u32, FIELD(void *, device, dev_net), net_inode) : 0;
}

INLINE u32 namespace_of_socket(void *sk)
{
	return sk ? FIELD(u32, FIELD(void *, sk, sk_net), net_inode) : 0;
}

INLINE u32 namespace_of_packet(void *skb)
{
	return namespace_of_device(FIELD(void *, skb, skb_dev)) ?: namespace_of_socket(FIELD(void *, skb, skb_sk));
}

INLINE const char *network_header(void *skb)
{
	return FIELD(const char *, skb, skb_head) + FIELD(u16, skb, skb_network_header);
}

/* A received packet has no network header yet, and may still have its VLAN tag. */
INLINE const char *received_header(void *skb)
{
	u16 type = BE16(FIELD(u16, skb, skb_protocol));

	if (type != TYPE_IPV4 && type != TYPE_IPV6 && type != TYPE_VLAN)
		return 0;
	return FIELD(const char *, skb, skb_data) + (type == TYPE_VLAN ? 4 : 0);
}

/* With GSO or GRO, one buffer holds a train of packets. */
INLINE u16 segments_in(void *skb)
{
	const char *shared = FIELD(char *, skb, skb_head) + FIELD(u32, skb, skb_end);
	u16 segments = 0;

	probe_read_kernel(&segments, 2, shared + settings.at.shared_segments);
	return segments ?: 1;
}
