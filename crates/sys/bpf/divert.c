/* For `accelerate`: hands a socket's packets to one of its lanes, which are AF_XDP sockets. */

#include "kernel.h"

static u64 (*const ktime_get_ns)(void) = (void *)5;
static u64 (*const ktime_get_coarse_ns)(void) = (void *)160;
static long (*const redirect_map)(void *map, u64 key, u64 otherwise) = (void *)51;

enum { MAX_LANES = 256, NO_PREALLOC = 1, WANTS_STAMPS = 1, HAS_PEERS = 2 };

/* The loader fills these in: see src/divert.rs. */
struct settings {
	u32 queues, longest_packet;
	u16 mac[3], unused;
};

/* Addresses have IPv4 mapped into IPv6. The peer is zero, but for a connected socket. */
struct key {
	u32 local[4], peer[4];
	u16 port, peer_port;
};

/* Lane `i` is on queue `i % queues`. With no lanes, the kernel gets the packet. */
struct target {
	u16 count, flags;
	u16 lanes[MAX_LANES];
};

const volatile struct settings settings = {};

struct map targets SECTION("maps") = { MAP_HASH, sizeof(struct key), sizeof(struct target), 65536, NO_PREALLOC };
/* Until when the helper vouches that no firewall could apply. */
struct map lease SECTION("maps") = { MAP_ARRAY, 4, 8, 1, 0 };
struct map lanes SECTION("maps") = { MAP_XSKMAP, 4, 4, 1, 0 };

char object_license[] SECTION("license") = "MIT OR Apache-2.0";

/* Fills in both ends of a whole UDP datagram. All that is unusual is left to the kernel: a VLAN tag, a fragment,
 * IPv4 options, IPv6 extension headers, and a source that needs a scope. */
INLINE int read_ends(struct xdp_md *context, struct key *ends)
{
	void *start = (void *)(u64)context->data, *end = (void *)(u64)context->data_end;
	struct ethernet *ethernet = start;
	int is_to_group;

	if ((void *)(ethernet + 1) > end)
		return 0;
	if (ethernet->type == BE16(TYPE_IPV4)) {
		struct ipv4 *ip = (void *)(ethernet + 1);
		struct udp *udp = (void *)(ip + 1);

		if ((void *)(udp + 1) > end || ip->version_and_length != IPV4_WITHOUT_OPTIONS ||
		    ip->protocol != PROTOCOL_UDP || ip->fragment & BE16(FRAGMENT_BITS) || !udp->source)
			return 0;
		if (BE16(ip->length) > settings.longest_packet || !(ip->source & BE32(0xff000000)))
			return 0;
		*ends = (struct key){ { 0, 0, BE32(0xffff), ip->destination },
				      { 0, 0, BE32(0xffff), ip->source },
				      udp->destination,
				      udp->source };
		is_to_group = (ip->destination & BE32(0xf0000000)) == BE32(0xe0000000);
	} else if (ethernet->type == BE16(TYPE_IPV6)) {
		struct ipv6 *ip = (void *)(ethernet + 1);
		struct udp *udp = (void *)(ip + 1);

		if ((void *)(udp + 1) > end || ip->next_header != PROTOCOL_UDP || !udp->source)
			return 0;
		if (BE16(ip->payload_length) + sizeof(*ip) > settings.longest_packet)
			return 0;
		/* An address that starts with zeros could pass for a mapped one. */
		if (!ip->source[0] || !ip->destination[0] || (ip->source[0] & BE32(0xffc00000)) == BE32(0xfe800000))
			return 0;
		for (int i = 0; i < 4; i++) {
			ends->local[i] = ip->destination[i];
			ends->peer[i] = ip->source[i];
		}
		ends->port = udp->destination;
		ends->peer_port = udp->source;
		is_to_group = (ends->local[0] & BE32(0xff000000)) == BE32(0xff000000);
	} else {
		return 0;
	}
	if (is_to_group)
		return ethernet->destination[0] & 1;
	for (int i = 0; i < 3; i++)
		if (ethernet->destination[i] != settings.mac[i])
			return 0;
	return 1;
}

/* A flow stays with one socket of a reuseport group, as it does in the kernel. */
INLINE u32 flow_hash(const struct key *ends)
{
	u32 hash = ends->peer_port;

	for (int i = 0; i < 4; i++)
		hash = (hash ^ ends->peer[i]) * 0x9e3779b1 + (hash >> 15);
	return (hash * 0x9e3779b1) >> 16;
}

/* Puts 48 bits of the time of arrival in place of the destination's MAC address, which nobody reads again. Not every
 * driver and kernel has room for metadata. */
INLINE void stamp(struct xdp_md *context)
{
	u64 now = ktime_get_ns();
	struct ethernet *ethernet = (void *)(u64)context->data;

	if ((void *)(ethernet + 1) <= (void *)(u64)context->data_end)
		for (int i = 0; i < 3; i++)
			ethernet->destination[i] = now >> 16 * i;
}

SECTION("xdp") int divert(struct xdp_md *context)
{
	struct key ends = {}, listener = {};
	u32 queue = context->rx_queue_index, queues = settings.queues;

	if (queue >= queues || !read_ends(context, &ends))
		return XDP_PASS;
	for (int i = 0; i < 4; i++)
		listener.local[i] = ends.local[i];
	listener.port = ends.port;
	struct target *target = map_lookup_elem(&targets, &listener);

	if (!target)
		return XDP_PASS;
	if (target->flags & HAS_PEERS) {
		struct target *connected = map_lookup_elem(&targets, &ends);

		if (connected)
			target = connected;
	}
	u32 first = 0;
	u64 *lease_ns = map_lookup_elem(&lease, &first);

	if (queue >= target->count || !lease_ns || ktime_get_coarse_ns() > *lease_ns)
		return XDP_PASS;

	u32 on_this_queue = (target->count - queue + queues - 1) / queues;
	u32 place = queue + (on_this_queue > 1 ? flow_hash(&ends) % on_this_queue * queues : 0);
	int action = redirect_map(&lanes, target->lanes[place % MAX_LANES], XDP_PASS);

	if (action != XDP_PASS && target->flags & WANTS_STAMPS)
		stamp(context);
	return action;
}
