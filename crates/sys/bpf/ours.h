/* What both XDP programs share: their settings, and the test for "is this ours?". */

#pragma once

#include "kernel.h"

/* The loader fills this in: see `settings` in src/xdp.rs. */
struct settings {
	/* The first address of each family, which is found without a look-up. */
	u32 ipv6[4], ipv4;
	u32 max_reply, mtu;
	u16 first_port, last_port;
	u16 mac[3];
	u8 protocol, finishes_checksums;
};

const volatile struct settings settings = {};

/* Every address of ours, with IPv4 mapped into IPv6. */
struct map addresses SECTION("maps") = { MAP_HASH, 16, 1, 1, 0 };

char object_license[] SECTION("license") = "MIT OR Apache-2.0";

struct packet {
	struct ethernet *ethernet;
	union {
		struct ipv4 *ipv4;
		struct ipv6 *ipv6;
	};
	int is_ipv6;
	struct udp *udp;
	void *end;
	u32 udp_offset;
};

/* Without CAP_PERFMON only constants may be added to a packet's pointer. This keeps the compiler from merging two
 * paths by adding a variable. */
INLINE void *opaque(void *pointer)
{
	__asm__ volatile("" : "+r"(pointer));
	return pointer;
}

INLINE int is_our_address(const struct packet *packet)
{
	u32 key[4] = { 0, 0, BE32(0xffff), 0 };

	if (packet->is_ipv6) {
		u32 difference = 0;

		for (int i = 0; i < 4; i++) {
			key[i] = packet->ipv6->destination[i];
			difference |= key[i] ^ settings.ipv6[i];
		}
		if (!difference && key[0] != ~0u)
			return 1;
	} else {
		key[3] = packet->ipv4->destination;
		if (key[3] == settings.ipv4 && key[3] != ~0u)
			return 1;
	}
	return map_lookup_elem(&addresses, key) != 0;
}

/* True for a whole UDP datagram to our MAC address, IP address and port. A fragment, or a packet with IPv4 options
 * or IPv6 extension headers, is left to the kernel. */
INLINE int find_ours(struct xdp_md *context, struct packet *packet)
{
	void *start = (void *)(u64)context->data, *end = (void *)(u64)context->data_end;
	struct ethernet *ethernet = start;
	u32 offset = sizeof(*ethernet);
	void *header = ethernet + 1;

	if (header > end)
		return 0;
	for (int i = 0; i < 3; i++)
		if (ethernet->destination[i] != settings.mac[i])
			return 0;
	u16 type = ethernet->type;

#pragma unroll
	for (int i = 0; i < MAX_TAGS; i++) {
		if (type != BE16(TYPE_VLAN) && type != BE16(TYPE_OUTER_VLAN))
			break;
		if (header + 4 > end)
			return 0;
		type = *(u16 *)(header + 2);
		header = opaque(header + 4), offset += 4;
	}

	*packet = (struct packet){ .ethernet = ethernet, .end = end };
	if (type == BE16(TYPE_IPV4)) {
		struct ipv4 *ip = header;

		packet->udp = opaque(ip + 1);
		if ((void *)(packet->udp + 1) > end || ip->version_and_length != IPV4_WITHOUT_OPTIONS ||
		    ip->protocol != PROTOCOL_UDP || ip->fragment & BE16(FRAGMENT_BITS))
			return 0;
		packet->ipv4 = ip;
		packet->udp_offset = offset + sizeof(*ip);
	} else if (type == BE16(TYPE_IPV6)) {
		struct ipv6 *ip = header;

		packet->udp = opaque(ip + 1);
		if ((void *)(packet->udp + 1) > end || ip->next_header != PROTOCOL_UDP)
			return 0;
		packet->ipv6 = ip;
		packet->is_ipv6 = 1;
		packet->udp_offset = offset + sizeof(*ip);
	} else {
		return 0;
	}
	u16 port = BE16(packet->udp->destination);

	return port >= settings.first_port && port <= settings.last_port && is_our_address(packet);
}
