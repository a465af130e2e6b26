/* The probes of `doctor`: every drop in a namespace with what was dropped, and a sample of its UDP flows.
 * src/trace/drops.rs reads the maps. */

#include "kernel.h"

/* In the order of FIELDS in src/trace/drops.rs. */
struct offsets {
	u32 skb_head, skb_data, skb_tail, skb_end, skb_network_header, skb_protocol, skb_dev, skb_sk, skb_iif, skb_type;
	u32 shared_segments, dev_net, net_inode, sk_net;
};

const volatile struct {
	struct offsets at;
	/* The outer one is the host's, around a container. */
	u32 namespace, outer_namespace;
	/* The kernel's codes for some reasons. */
	u32 by_firewall, no_socket, neighbour_failed, neighbour_queue_full;
	/* Whether kfree_skb is given the receiving socket. */
	u32 has_receiver;
} settings SECTION(".rodata");

#include "tracing.h"

enum traffic { CONTROL, UDP, UDP_REPLY, UDP_MULTICAST, TCP_OPENING, TCP_DATA, TCP_EMPTY, OTHER_IP };
enum sighting { RECEIVED, SENT, NO_NEIGHBOUR, UNREACHABLE };
enum { OURS = 1, ROUTABLE = 2 };
enum { PROTOCOL_ICMP = 1, PROTOCOL_ICMP6 = 58 };
enum { ICMP_UNREACHABLE = 3, ICMP6_UNREACHABLE = 1, ICMP_HEADER = 8, PACKET_BROADCAST = 1, PACKET_MULTICAST = 2 };

/* The sample ends at either limit. The map has room for more, so that drops can still add their flows. */
enum { SAMPLED_PACKETS = 50000, SAMPLED_FLOWS = 4096 };

struct drop {
	u64 place;
	u32 reason;
	u8 traffic, is_incoming, is_ours, is_outer;
};

/* IPv4 addresses are mapped into IPv6. */
struct flow {
	u32 source[4], destination[4];
	u16 source_port, destination_port;
	u32 sighting;
};

struct packet {
	struct flow flow;
	enum traffic traffic;
	/* Where an ICMP "unreachable" quotes the packet that it is about. */
	const char *quoted;
};

struct map addresses SECTION("maps") = { MAP_HASH, 16, 4, 1 << 12, 0 };
struct map drops SECTION("maps") = { MAP_HASH, sizeof(struct drop), 8, 1 << 12, 0 };
struct map flows SECTION("maps") = { MAP_HASH, sizeof(struct flow), 8, 2 * SAMPLED_FLOWS, 0 };
/* Indexed by whether the firewall dropped it, whether it is TCP, and the port. No scan can fill an array. */
struct map ports SECTION("maps") = { MAP_ARRAY, 4, 8, 4 << 16, MAPPABLE };

volatile struct {
	u64 packets, flows;
} sampled SECTION(".bss");

/* Returns whether the key is new. */
INLINE int add(struct map *map, const void *key, u64 amount)
{
	u64 *count = map_lookup_elem(map, key), zero = 0;
	int is_new = !count;

	if (is_new) {
		map_update_elem(map, key, &zero, ONLY_IF_NEW);
		count = map_lookup_elem(map, key);
	}
	if (count)
		__sync_fetch_and_add(count, amount);
	return is_new;
}

INLINE enum traffic udp_traffic(const struct flow *flow)
{
	/* From a well-known port to one that the kernel picks for clients. */
	return flow->source_port < 1024 && flow->destination_port >= 32768 ? UDP_REPLY : UDP;
}

/* Leaves `packet` as CONTROL unless `start` holds IP that carries someone's data. */
INLINE void parse(void *skb, const char *start, struct packet *packet)
{
	union {
		struct ipv4 v4;
		struct ipv6 v6;
	} ip __attribute__((aligned(8)));
	struct flow *flow = &packet->flow;
	struct transport transport;
	u32 header, length, protocol, is_multicast;

	*packet = (struct packet){};
	if (probe_read_kernel(&ip, sizeof(ip), start))
		return;
	if (ip.v4.version_and_length >> 4 == 4) {
		header = (ip.v4.version_and_length & 15) * 4;
		length = BE16(ip.v4.length);
		/* Only the first fragment has ports. */
		protocol = ip.v4.fragment & BE16(0x1fff) ? IPV6_FRAGMENT : ip.v4.protocol;
		is_multicast = (u8)ip.v4.destination >= 224;
		flow->source[2] = flow->destination[2] = BE32(0xffff);
		flow->source[3] = ip.v4.source, flow->destination[3] = ip.v4.destination;
	} else if (ip.v4.version_and_length >> 4 == 6) {
		header = sizeof(struct ipv6);
		length = header + BE16(ip.v6.payload_length);
		protocol = ip.v6.next_header;
		is_multicast = (u8)ip.v6.destination[0] == 0xff;
		__builtin_memcpy(flow->source, ip.v6.source, 16);
		__builtin_memcpy(flow->destination, ip.v6.destination, 16);
	} else {
		packet->traffic = OTHER_IP;
		return;
	}

	u8 type = FIELD(u8, skb, skb_type) & 7;
	const char *linear_end = FIELD(const char *, skb, skb_head) + FIELD(u32, skb, skb_tail);

	is_multicast |= type == PACKET_BROADCAST || type == PACKET_MULTICAST;
	if (start + header + sizeof(struct udp) > linear_end || probe_read_kernel(&transport, sizeof(transport), start + header)) {
		packet->traffic = is_multicast ? CONTROL : OTHER_IP;
		return;
	}
	flow->source_port = BE16(transport.source), flow->destination_port = BE16(transport.destination);
	if (protocol == PROTOCOL_UDP)
		packet->traffic = is_multicast ? UDP_MULTICAST : udp_traffic(flow);
	else if (protocol == PROTOCOL_TCP && (transport.flags & 0x17) == TCP_SYN)
		packet->traffic = TCP_OPENING;
	else if (protocol == PROTOCOL_TCP)
		packet->traffic = length > header + (transport.header_words >> 4) * 4 ? TCP_DATA : TCP_EMPTY;
	else if (protocol != PROTOCOL_ICMP && protocol != PROTOCOL_ICMP6 && !is_multicast)
		packet->traffic = OTHER_IP;
	else if ((u8)transport.source == (protocol == PROTOCOL_ICMP ? ICMP_UNREACHABLE : ICMP6_UNREACHABLE) && !is_multicast)
		packet->quoted = start + header + ICMP_HEADER;
}

INLINE int is_ip(void *skb)
{
	u16 type = BE16(FIELD(u16, skb, skb_protocol));

	return type == TYPE_IPV4 || type == TYPE_IPV6;
}

INLINE int is_unicast_udp(const struct packet *packet)
{
	return packet->traffic == UDP || packet->traffic == UDP_REPLY;
}

INLINE u32 address_flags(const u32 *address)
{
	u32 *flags = map_lookup_elem(&addresses, address);

	return flags ? *flags : 0;
}

INLINE void count_port(const struct drop *drop, const struct packet *packet, u64 amount)
{
	u32 by_firewall = drop->reason == settings.by_firewall, is_tcp = drop->traffic == TCP_OPENING;
	int is_request = drop->traffic == UDP_MULTICAST ? by_firewall : drop->is_ours && (drop->traffic == UDP || is_tcp);
	u32 index = by_firewall << 17 | is_tcp << 16 | packet->flow.destination_port;

	if (!is_request || !drop->is_incoming || drop->is_outer || (!by_firewall && drop->reason != settings.no_socket))
		return;

	u64 *count = map_lookup_elem(&ports, &index);

	if (count)
		__sync_fetch_and_add(count, amount);
}

SECTION("tp_btf/kfree_skb") int kfree_skb(u64 *arguments)
{
	void *skb = (void *)arguments[0];
	struct packet packet = {};

	if (!skb)
		return 0;

	/* A packet that has reached TCP or a socket's queue no longer has its device. */
	u32 namespace = settings.has_receiver ? namespace_of_socket((void *)arguments[3]) : 0;

	namespace = namespace ?: namespace_of_packet(skb);
	if (!namespace || (namespace != settings.namespace && namespace != settings.outer_namespace))
		return 0;
	if (is_ip(skb))
		parse(skb, network_header(skb), &packet);

	u32 destination = address_flags(packet.flow.destination);
	struct drop drop = {
		.place = arguments[1],
		.reason = arguments[2],
		.traffic = packet.traffic,
		.is_incoming = FIELD(u32, skb, skb_iif) != 0,
		.is_ours = destination & OURS,
		.is_outer = namespace != settings.namespace,
	};

	/* Around a container, only its own packets count. */
	if (drop.is_outer && !((destination | address_flags(packet.flow.source)) & ROUTABLE))
		return 0;

	u64 amount = is_unicast_udp(&packet) || packet.traffic == UDP_MULTICAST ? segments_in(skb) : 1;

	add(&drops, &drop, amount);
	count_port(&drop, &packet, amount);
	if (is_unicast_udp(&packet) && (drop.reason == settings.neighbour_failed || drop.reason == settings.neighbour_queue_full)) {
		packet.flow.sighting = NO_NEIGHBOUR;
		add(&flows, &packet.flow, amount);
	}
	return 0;
}

INLINE int is_sampled(void *skb)
{
	if (!skb || sampled.packets >= SAMPLED_PACKETS || sampled.flows >= SAMPLED_FLOWS)
		return 0;
	return namespace_of_device(FIELD(void *, skb, skb_dev)) == settings.namespace;
}

INLINE void sample(void *skb, const char *start, enum sighting sighting)
{
	struct packet packet;

	__sync_fetch_and_add(&sampled.packets, 1);
	parse(skb, start, &packet);
	if (packet.quoted) {
		parse(skb, packet.quoted, &packet);
		sighting = UNREACHABLE;
	}
	packet.flow.sighting = sighting;
	if (is_unicast_udp(&packet) && add(&flows, &packet.flow, segments_in(skb)))
		__sync_fetch_and_add(&sampled.flows, 1);
}

SECTION("tp_btf/netif_receive_skb") int netif_receive_skb(void **arguments)
{
	void *skb = arguments[0];
	const char *start = is_sampled(skb) ? received_header(skb) : 0;

	if (start)
		sample(skb, start, RECEIVED);
	return 0;
}

SECTION("tp_btf/net_dev_queue") int net_dev_queue(void **arguments)
{
	void *skb = arguments[0];
	u8 first_byte = 0;

	if (!is_sampled(skb) || !is_ip(skb))
		return 0;

	/* Only the Ethernet address tells a subnet's broadcast from any other packet. */
	const char *start = network_header(skb), *frame = FIELD(const char *, skb, skb_data);

	if (start - frame == sizeof(struct ethernet))
		probe_read_kernel(&first_byte, 1, frame);
	if (!(first_byte & 1))
		sample(skb, start, SENT);
	return 0;
}
