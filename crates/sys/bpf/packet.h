/* Reads a packet's headers, and what pairs a reply with its request. Include it after defining `settings`. */

#pragma once

#include "tracing.h"

enum id_place { ID_AT_START, ID_RADIUS, ID_NTP };
enum { NATIVE_MAGIC = 0x57f5, UNREADABLE = 255 };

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

/* Reads the IP header at `start` and the one after it, and returns the latter's protocol. It returns 0 for what is not
 * `wanted`, unless that is 0, and for a fragment other than the first. */
INLINE u32 read_headers(void *skb, const char *start, u32 wanted, struct packet *packet)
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
	if ((wanted && protocol != wanted) || linear < (long)(header + sizeof(struct udp)))
		return 0;
	if (header == sizeof(struct ipv4))
		packet->transport = ip.after_v4;
	else if (probe_read_kernel(&packet->transport, sizeof(struct transport), start + header))
		return 0;

	packet->payload = start + header + (protocol == PROTOCOL_TCP ? (packet->transport.header_words >> 4) * 4 : sizeof(struct udp));
	return protocol;
}

/* A bare ACK is no message. */
INLINE int has_payload(void *skb, const struct packet *packet)
{
	return FIELD(const char *, skb, skb_data) + FIELD(u32, skb, skb_len) > packet->payload;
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

/* A salted hash of the client's address and port. */
INLINE u32 client_of(const struct packet *packet)
{
	const u32 *client = packet->is_request ? packet->source : packet->destination;
	u16 port = packet->is_request ? packet->transport.source : packet->transport.destination;

	return mix(mix(connection(client[3], port), client[2]), (u64)client[0] << 32 | client[1]);
}

/* Copies the start of a datagram's payload, and returns how many bytes that was, or UNREADABLE. */
INLINE u64 read_payload(void *skb, const struct packet *packet, u64 words[static 8])
{
	long linear = FIELD(const char *, skb, skb_head) + FIELD(u32, skb, skb_tail) - packet->payload;
	/* The UDP length, since a short frame may have been padded. */
	u64 size = (u16)(BE16((u16)packet->transport.sequence) - sizeof(struct udp));

	if (size > 64)
		size = 64;
	/* A payload that lies in pages, as after GSO, can't be read from here. */
	if (linear < (long)size)
		return UNREADABLE;
	__asm__ volatile("" : "+r"(size));
	if (size > 64 || probe_read_kernel(words, size, packet->payload))
		return UNREADABLE;
	return size;
}

/* Returns whether the payload is of a protocol whose id we know. If not, `id` is where many have theirs. */
INLINE int find_id(const u64 *words, u64 size, enum id_place place, int is_request, u64 *id)
{
	if ((u16)words[0] == NATIVE_MAGIC)
		*id = words[2];
	else if (place == ID_NTP)
		*id = is_request ? words[5] : words[3];
	else
		*id = words[0] & (place == ID_RADIUS ? 0xff00 : 0xffff);
	return (u16)words[0] == NATIVE_MAGIC || place != ID_AT_START || looks_like_dns(words[0], size, is_request);
}
