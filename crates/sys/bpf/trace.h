/* What the probes of trace.c share with src/trace/, and how they tell our packets and sockets from others. */

#pragma once

#include "offsets.h"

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

enum { FAMILY_IPV6 = 10, RING_SLOTS = 1 << 16 };

#include "emit.h"
#include "packet.h"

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
	if (read_headers(skb, start, settings.protocol, packet) != settings.protocol)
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
	if (!is_request && !is_reply)
		return 0;
	return settings.protocol != PROTOCOL_TCP || has_payload(skb, packet);
}

/* Fills in what pairs a reply with its request. Of the payload, only two bytes and salted hashes leave the kernel. */
INLINE void identify(void *skb, const struct packet *packet, struct event *event)
{
	if (settings.protocol == PROTOCOL_TCP) {
		event->flow = packet->is_request ? connection(packet->source[3], packet->transport.source)
						 : connection(packet->destination[3], packet->transport.destination);
		event->id = BE32(packet->transport.sequence);
		long length = FIELD(const char *, skb, skb_data) + FIELD(u32, skb, skb_len) - packet->payload;

		/* The compiler would do that in 32 bits, which the verifier refuses for pointers. */
		__asm__ volatile("" : "+r"(length));
		event->process = length;
		return;
	}
	if (settings.watches_client)
		return;
	event->flow = client_of(packet);

	u64 words[8] = {}, id, digest = settings.salt;
	u64 size = read_payload(skb, packet, words);

	if (size == UNREADABLE)
		return;
	if (find_id(words, size, settings.id_place, packet->is_request, &id))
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
