/* What the probes of trace.c share with src/trace/, and how they tell our packets and sockets from others. */

#pragma once

#include "kernel.h"

/* Where this kernel keeps each field, from its BTF. In the order of FIELDS in src/trace/settings.rs. */
struct offsets {
	u32 skb_head, skb_data, skb_tail, skb_end, skb_len, skb_network_header, skb_protocol, skb_dev, skb_sk, skb_iif;
	u32 shared_segments, dev_ifindex, dev_lower_level, dev_net, net_inode;
	u32 sk_port, sk_peer_port, sk_peer_address, sk_family, sk_net, sk_protocol, sk_queue, sk_socket;
	u32 udp_reader_queue, socket_file, file_inode, inode_number;
	u32 task_thread, task_process, task_name, task_sleeps, task_state, task_job_control;
	u32 tcp_copied, tcp_segments_in, tcp_segments_out;
	/* These are 0 where the kernel lacks them. */
	u32 sk_peer_address6, task_is_throttled, task_run_queue, run_queue_throttles;
};

enum id_place { ID_AT_START, ID_RADIUS, ID_NTP };

/* The verifier treats these as constants, so it checks each field's access as it would with a fixed offset. */
const volatile struct {
	struct offsets at;
	/* The server's address, as IPv6. It counts only if the client is watched. */
	u32 address[4];
	u32 namespaces[2];
	u32 salt;
	u16 port;
	u8 protocol, id_place;
	u8 watches_client, watches_server, keeps_store_order, unused;
	u8 is_sending_call[512];
} settings SECTION(".rodata");

volatile struct {
	/* Zero until the client has a port. */
	u32 client_port;
	/* Set when the ring fills up. Only the counters go on until user space clears it. */
	u32 is_paused;
} control SECTION(".bss");

#include "tracing.h"

enum point {
	LOCAL_OUT, QUEUE, TRANSMIT, TRANSMITTED, INTERRUPT, ARRIVE, LOCAL_IN, ENQUEUE, RUN, READ, RETURN, DROP,
	/* These are few, and go on while the others are paused. */
	HELD, SPAN, STALL,
};
enum flag { AT_SERVER = 1, PEEKED = 2, SLEPT = 4, KNOWN_ID = 8, BALANCED = 16, IN_HAND = 32 };

/* src/trace/event.rs says what each field means at each point. */
struct event {
	u64 ns, buffer, socket, since_ns;
	u32 thread, process, flow, id, digest, number, sleeps;
	u16 cpu;
	u8 point, flags;
	char name[16];
};

enum { FAMILY_IPV6 = 10, NATIVE_MAGIC = 0x57f5 };

struct packet {
	u32 source[4], destination[4];
	struct transport transport;
	const char *payload;
	u32 is_request;
};

INLINE u64 mix(u64 hash, u64 word)
{
	hash = (hash ^ word) * 0x9e3779b97f4a7c15;
	return hash ^ hash >> 29;
}

INLINE int is_server_address(const u32 *address)
{
	return !((address[0] ^ settings.address[0]) | (address[1] ^ settings.address[1]) |
		 (address[2] ^ settings.address[2]) | (address[3] ^ settings.address[3]));
}

INLINE int is_watched_namespace(u32 inode)
{
	return inode == settings.namespaces[0] || inode == settings.namespaces[1];
}

INLINE int goes_between(u16 client_port, const u32 *server, u16 server_port)
{
	if (BE16(server_port) != settings.port)
		return 0;
	if (!settings.watches_client)
		return 1;
	return is_server_address(server) && (!control.client_port || BE16(client_port) == control.client_port);
}

/* Reads the IP header at `start`. `likely_request` settles a packet with our port at both ends. */
INLINE int parse(void *skb, const char *start, int likely_request, int follows_nat, struct packet *packet)
{
	union {
		struct {
			struct ipv4 v4;
			struct transport after_v4;
		};
		struct {
			struct ipv6 v6;
			u8 after_fragment, unused;
			u16 fragment;
		};
	} ip __attribute__((aligned(8)));
	u32 header, protocol;

	/* gve and mlx4 leave even the headers in pages (napi_gro_frags). What lies here then is some earlier packet's. */
	long linear = FIELD(const char *, skb, skb_head) + FIELD(u32, skb, skb_tail) - start;

	if (probe_read_kernel(&ip, sizeof(ip), start))
		return 0;
	if (ip.v4.version_and_length >> 4 == 4 && !(ip.v4.fragment & BE16(0x1fff))) {
		header = (ip.v4.version_and_length & 15) * 4;
		protocol = ip.v4.protocol;
		*packet = (struct packet){ .source = { 0, 0, BE32(0xffff), ip.v4.source },
					   .destination = { 0, 0, BE32(0xffff), ip.v4.destination } };
	} else if (ip.v4.version_and_length >> 4 == 6) {
		int is_first_fragment = ip.v6.next_header == IPV6_FRAGMENT && !(ip.fragment & BE16(0xfff8));

		header = is_first_fragment ? 48 : 40;
		protocol = is_first_fragment ? ip.after_fragment : ip.v6.next_header;
		__builtin_memcpy(packet->source, ip.v6.source, 16);
		__builtin_memcpy(packet->destination, ip.v6.destination, 16);
	} else {
		return 0;
	}
	if (protocol != settings.protocol || linear < (long)(header + sizeof(struct udp)))
		return 0;
	if (header == sizeof(struct ipv4))
		packet->transport = ip.after_v4;
	else if (probe_read_kernel(&packet->transport, sizeof(struct transport), start + header))
		return 0;

	struct transport *ports = &packet->transport;
	int is_request = goes_between(ports->source, packet->destination, ports->destination);
	int is_reply = goes_between(ports->destination, packet->source, ports->source);

	/* Behind a NAT, the client's port is all that stays the same. */
	if (follows_nat && control.client_port) {
		is_request |= BE16(ports->source) == control.client_port;
		is_reply |= BE16(ports->destination) == control.client_port;
	}
	packet->is_request = is_request && (likely_request || !is_reply);
	packet->payload = start + header + (protocol == PROTOCOL_TCP ? (ports->header_words >> 4) * 4 : sizeof(struct udp));
	if (!is_request && !is_reply)
		return 0;
	/* A bare ACK is no message. */
	return protocol != PROTOCOL_TCP || FIELD(const char *, skb, skb_data) + FIELD(u32, skb, skb_len) > packet->payload;
}

/* Only the end of the address, so that a connected socket gives the same as its packets. */
INLINE u32 connection(u32 address_end, u16 port)
{
	return mix(settings.salt, (u64)address_end << 16 | port);
}

/* A DNS header has the id, a bit that marks a reply, and then the numbers of questions and of answers. */
INLINE int looks_like_dns(u64 header, u64 size, int is_request)
{
	u32 is_reply = header >> 23 & 1, counts = header >> 32;

	if (is_request)
		return size > 16 && !is_reply && counts == BE16(1);
	return size >= 12 && is_reply && BE16((u16)counts) <= 1;
}

/* Fills in what pairs a reply with its request. Of the payload, only two bytes and salted hashes leave the kernel. */
INLINE void identify(void *skb, const struct packet *packet, struct event *event)
{
	const u32 *client = packet->is_request ? packet->source : packet->destination;
	u16 port = packet->is_request ? packet->transport.source : packet->transport.destination;

	if (settings.protocol == PROTOCOL_TCP) {
		event->flow = connection(client[3], port);
		event->id = BE32(packet->transport.sequence);
		long length = FIELD(const char *, skb, skb_data) + FIELD(u32, skb, skb_len) - packet->payload;

		/* The compiler would do that in 32 bits, which the verifier refuses for pointers. */
		__asm__ volatile("" : "+r"(length));
		event->process = length;
		return;
	}
	if (settings.watches_client)
		return;
	event->flow = mix(mix(connection(client[3], port), client[2]), (u64)client[0] << 32 | client[1]);

	u64 words[8] = {}, id, digest = settings.salt;
	long linear = FIELD(const char *, skb, skb_head) + FIELD(u32, skb, skb_tail) - packet->payload;
	/* The UDP length, since a short frame may have been padded. */
	u64 size = (u16)(BE16((u16)packet->transport.sequence) - sizeof(struct udp));

	if (size > sizeof(words))
		size = sizeof(words);
	/* A payload that lies in pages, as after GSO, can't be read from here. */
	if (linear < (long)size)
		return;
	__asm__ volatile("" : "+r"(size));
	if (size > sizeof(words) || probe_read_kernel(words, size, packet->payload))
		return;
	if ((u16)words[0] == NATIVE_MAGIC)
		id = words[2];
	else if (settings.id_place == ID_NTP)
		id = packet->is_request ? words[5] : words[3];
	else
		id = words[0] & (settings.id_place == ID_RADIUS ? 0xff00 : 0xffff);
	if ((u16)words[0] == NATIVE_MAGIC || settings.id_place != ID_AT_START || looks_like_dns(words[0], size, packet->is_request))
		event->flags |= KNOWN_ID;
	event->process |= (u16)words[0];
	/* Two sides that each count their packets there would otherwise seem to echo each other. */
	words[0] &= ~0xffffull;
	for (int word = 0; word < 8; word++)
		digest = mix(digest, words[word]);
	event->id = mix(settings.salt, id) | 1;
	event->digest = digest | 1;
}

/* Returns whether the socket is watched, and then sets its side and flow. */
INLINE int match_socket(void *sk, struct event *event)
{
	if (!sk || FIELD(u16, sk, sk_protocol) != settings.protocol)
		return 0;

	u16 port = FIELD(u16, sk, sk_port), peer_port = FIELD(u16, sk, sk_peer_port);

	if (settings.watches_client && port == control.client_port && BE16(peer_port) == settings.port)
		event->flags = 0;
	else if (settings.watches_server && port == settings.port && (peer_port || settings.protocol != PROTOCOL_TCP))
		event->flags = AT_SERVER;
	else
		return 0;
	if (settings.protocol == PROTOCOL_TCP) {
		u32 address_end = FIELD(u32, sk, sk_peer_address);

		if (settings.at.sk_peer_address6 && FIELD(u16, sk, sk_family) == FAMILY_IPV6)
			probe_read_kernel(&address_end, 4, (char *)sk + settings.at.sk_peer_address6 + 12);
		event->flow = connection(address_end, peer_port);
	}
	return is_watched_namespace(namespace_of_socket(sk));
}
