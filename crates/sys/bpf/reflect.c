/* Answers the native, echo and sockperf protocols in place, with the refusals of the user-space server.
 *
 * The UDP checksum is updated for the words that change, so a damaged request gives a reply that its client
 * rejects. Only a reply of another length, or a request whose checksum was never finished, is summed in full. */

#include "ours.h"

static long long (*const csum_diff)(void *from, u32 from_size, void *to, u32 to_size, u32 seed) = (void *)28;
static long (*const adjust_tail)(struct xdp_md *context, int delta) = (void *)65;
static u64 (*const frame_length)(struct xdp_md *context) = (void *)188;
static long (*const load_bytes)(struct xdp_md *context, u32 offset, void *to, u32 length) = (void *)189;
static long (*const store_bytes)(struct xdp_md *context, u32 offset, void *from, u32 length) = (void *)190;

enum protocol { NATIVE, ECHO, SOCKPERF };

/* In the order of COUNTERS in src/xdp/mod.rs. A function that returns one of these gives REPLIES for "go on". */
enum counter {
	REQUESTS, REQUEST_BYTES, REPLIES, BAD_FRAME, BAD_CHECKSUM, BAD_SOURCE, MALFORMED, TRUNCATED, OVERSIZE,
	IS_REPLY, NO_REPLY_WANTED, OWN_SOURCE_PORT, WELL_KNOWN_SOURCE_PORT, TOO_LARGE, FROM_ECHO_SERVER, COUNTERS
};

struct map counters SECTION("maps") = { MAP_PERCPU_ARRAY, 4, COUNTERS * sizeof(u64), 1, 0 };

enum { TTL = 64, DONT_FRAGMENT = 0x4000, FIRST_UNPRIVILEGED_PORT = 1024, CHUNK = 128, MAX_CHUNKS = 32 };
enum { DSCP = 0xfc };
/* echo_loop.rs in the datapath crate explains these. */
enum { ECHO_TTL = 192, LOWEST_ECHO_TTL = 129 };
#define VERSION_AND_DSCP 0xffc00000u

/* docs/library.md defines this. */
struct native {
	u16 magic;
	u8 version, flags;
	u32 length, session_or_epoch, size_or_time, id[2];
};

enum { NATIVE_MAGIC = 0xf557, NATIVE_VERSION = 1, NATIVE_PREFIX = 8 };
enum { REPLY = 0x01, CENSUS = 0x08, SHORTENED = 0x10, ONE_WAY = 0x20 };

struct sockperf {
	u16 sequence[4], flags, length[2];
};

enum { FROM_CLIENT = 1, WANTS_REPLY = 2, WARM_UP = 4 };

/* The reply that a protocol has written over its request. */
struct reply {
	u32 length;
	/* What the rewriting added to the sum of the payload. */
	u64 added;
};

INLINE u16 fold(u64 sum)
{
	sum = (sum & 0xffffffff) + (sum >> 32);
	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return sum + (sum >> 16);
}

INLINE u64 sum_words(const void *start, int count)
{
	u64 sum = 0;

#pragma unroll
	for (int i = 0; i < count; i++)
		sum += ((const u32 *)start)[i];
	return sum;
}

/* Sums the datagram at `offset`. One that can't be read in full gives a sum that is of no use. */
INLINE u32 sum_datagram(struct xdp_md *context, u32 offset, u32 length)
{
	u32 sum = 0;

	for (u32 done = 0; done < CHUNK * MAX_CHUNKS && done < length; done += CHUNK) {
		u64 chunk[CHUNK / 8] = {};
		u64 last = length - done - 1;

		if (last > CHUNK - 1)
			last = CHUNK - 1;
		/* Keeps the compiler from folding the bounds away, which the verifier needs to see. */
		asm volatile("" : "+r"(last));
		load_bytes(context, offset + done, chunk, (last & (CHUNK - 1)) + 1);
		sum = csum_diff(0, 0, chunk, CHUNK, sum);
	}
	return sum;
}

INLINE enum counter compare_lengths(u32 length, u32 declared)
{
	return length < declared ? TRUNCATED : length > declared ? OVERSIZE : REPLIES;
}

INLINE enum counter answer_native(struct packet *packet, int can_grow, struct reply *reply)
{
	struct native *message = (void *)(packet->udp + 1);
	u32 length = reply->length;

	if (length < 2 || (void *)message + 2 > packet->end || message->magic != BE16(NATIVE_MAGIC))
		return MALFORMED;
	if (length < NATIVE_PREFIX || (void *)message + NATIVE_PREFIX > packet->end)
		return TRUNCATED;
	if (message->version != NATIVE_VERSION) {
		if (message->flags & REPLY)
			return IS_REPLY;
		reply->added = (u16)~fold(sum_words(message, 2));
		message->version = NATIVE_VERSION;
		message->flags = REPLY;
		message->length = BE32(NATIVE_PREFIX);
		reply->added += sum_words(message, 2);
		reply->length = NATIVE_PREFIX;
		return REPLIES;
	}
	if (BE32(message->length) != length)
		return compare_lengths(length, BE32(message->length));
	if (length < sizeof(*message) || (void *)(message + 1) > packet->end)
		return TRUNCATED;
	if (message->flags & REPLY)
		return IS_REPLY;
	u32 wanted = BE32(message->size_or_time);

	if (wanted < sizeof(*message))
		return MALFORMED;
	if (message->flags & ONE_WAY)
		return NO_REPLY_WANTED;

	reply->added = (u16)~fold(sum_words(message, 6));
	if (message->flags & CENSUS) {
		message->flags = REPLY | CENSUS;
		message->id[0] = message->id[1] = 0;
		reply->length = sizeof(*message);
	} else if (wanted > length && !can_grow) {
		message->flags = REPLY | SHORTENED;
	} else {
		message->flags = REPLY;
		reply->length = wanted;
	}
	/* No sessions are kept here and no time is taken, and these zeros say so. */
	message->length = BE32(reply->length);
	message->session_or_epoch = message->size_or_time = 0;
	reply->added += sum_words(message, 6);
	return REPLIES;
}

INLINE enum counter answer_echo(struct packet *packet)
{
	if (packet->udp->source == packet->udp->destination)
		return OWN_SOURCE_PORT;
	return BE16(packet->udp->source) < FIRST_UNPRIVILEGED_PORT ? WELL_KNOWN_SOURCE_PORT : REPLIES;
}

INLINE enum counter answer_sockperf(struct packet *packet, struct reply *reply)
{
	struct sockperf *message = (void *)(packet->udp + 1);

	if (reply->length < sizeof(*message) || (void *)(message + 1) > packet->end)
		return TRUNCATED;
	u32 declared = (u32)BE16(message->length[0]) << 16 | BE16(message->length[1]);
	u16 flags = BE16(message->flags);

	if (declared != reply->length)
		return compare_lengths(reply->length, declared);
	if (!(flags & FROM_CLIENT))
		return IS_REPLY;
	if ((flags & (WANTS_REPLY | WARM_UP)) != WANTS_REPLY)
		return NO_REPLY_WANTED;
	message->flags = BE16(flags & ~FROM_CLIENT);
	reply->added = (u16)~BE16(FROM_CLIENT);
	return REPLIES;
}

/* The checks of `parse` in the datapath crate, but for the UDP checksum. */
INLINE enum counter check_headers(struct xdp_md *context, struct packet *packet)
{
	u32 length = BE16(packet->udp->length), in_ip;
	/* Subtracting the two pointers would need CAP_PERFMON. */
	u32 in_frame = frame_length(context) - packet->udp_offset;
	int is_bad_source = (packet->ethernet->source[0] & 1) || !packet->udp->source;

	if (packet->is_ipv6) {
		const u32 *source = packet->ipv6->source;

		in_ip = BE16(packet->ipv6->payload_length);
		if (*(u8 *)packet->ipv6 >> 4 != 6)
			return BAD_FRAME;
		is_bad_source |= (u8)source[0] == 0xff ||
				 (!(source[0] | source[1]) && (source[2] == BE32(0xffff) || !(source[2] | (source[3] & ~BE32(1)))));
	} else {
		u8 first_byte = packet->ipv4->source;

		in_ip = BE16(packet->ipv4->length) - sizeof(struct ipv4);
		is_bad_source |= first_byte == 0 || first_byte == 127 || (first_byte & 0xf0) == 0xe0 || packet->ipv4->source == ~0u;
	}
	if (length < sizeof(struct udp) || length > in_ip || in_ip > in_frame)
		return BAD_FRAME;
	if (packet->is_ipv6 ? !packet->udp->checksum : fold(sum_words(packet->ipv4, 5)) != 0xffff)
		return BAD_CHECKSUM;
	return is_bad_source ? BAD_SOURCE : REPLIES;
}

#define SWAP(a, b) ({ typeof(a) kept = a; a = b; b = kept; })

/* Swapping addresses and ports changes no checksum. */
INLINE void turn_around(struct packet *packet, u32 udp_length)
{
	u8 ttl = settings.protocol == ECHO ? ECHO_TTL : TTL;

	for (int i = 0; i < 3; i++)
		SWAP(packet->ethernet->source[i], packet->ethernet->destination[i]);
	SWAP(packet->udp->source, packet->udp->destination);
	packet->udp->length = BE16(udp_length);
	if (packet->is_ipv6) {
		for (int i = 0; i < 4; i++)
			SWAP(packet->ipv6->source[i], packet->ipv6->destination[i]);
		packet->ipv6->version_class_label &= BE32(VERSION_AND_DSCP);
		packet->ipv6->payload_length = BE16(udp_length);
		packet->ipv6->hop_limit = ttl;
	} else {
		struct ipv4 *ip = packet->ipv4;

		*ip = (struct ipv4){
			.version_and_length = IPV4_WITHOUT_OPTIONS,
			.tos = ip->tos & DSCP,
			.length = BE16(sizeof(*ip) + udp_length),
			.fragment = BE16(DONT_FRAGMENT),
			.ttl = ttl,
			.protocol = PROTOCOL_UDP,
			.source = ip->destination,
			.destination = ip->source,
		};
		ip->checksum = ~fold(sum_words(ip, 5));
	}
}

/* Zero means "no checksum", so it is sent as its other form. */
INLINE u16 finish(u64 sum)
{
	return (u16)~fold(sum) ?: 0xffff;
}

INLINE enum counter answer(struct xdp_md *context, struct packet *packet, int can_grow, u64 *counts)
{
	enum counter outcome = check_headers(context, packet);

	if (outcome != REPLIES)
		return outcome;
	u8 ttl = packet->is_ipv6 ? packet->ipv6->hop_limit : packet->ipv4->ttl;

	if (settings.protocol == ECHO && ttl >= LOWEST_ECHO_TTL && ttl <= ECHO_TTL)
		return FROM_ECHO_SERVER;
	u32 offset = packet->udp_offset, old_length = BE16(packet->udp->length);
	u16 checksum = packet->udp->checksum;
	u64 addresses = (packet->is_ipv6 ? sum_words(packet->ipv6->source, 8) : sum_words(&packet->ipv4->source, 2)) + BE16(PROTOCOL_UDP);
	int is_unfinished = settings.finishes_checksums && checksum == fold(addresses + BE16(old_length));
	struct reply reply = { .length = old_length - sizeof(struct udp) };

	counts[REQUESTS]++;
	counts[REQUEST_BYTES] += reply.length;
	outcome = settings.protocol == NATIVE ? answer_native(packet, can_grow, &reply) :
		  settings.protocol == ECHO   ? answer_echo(packet) :
						answer_sockperf(packet, &reply);
	if (outcome != REPLIES)
		return outcome;

	u32 length = sizeof(struct udp) + reply.length;
	u16 updated = checksum ? finish((u16)~checksum + reply.added) : 0;

	turn_around(packet, length);
	packet->udp->checksum = updated;
	if (length == old_length && !is_unfinished)
		return REPLIES;

	if (length > CHUNK * MAX_CHUNKS || old_length > CHUNK * MAX_CHUNKS)
		return TOO_LARGE;
	if (checksum && !is_unfinished) {
		/* A new checksum would hide damage, so the old one is checked. The header has the new length already. */
		u64 lengths = 2 * (u64)BE16(old_length) + (u16)~BE16(length);

		if (fold(addresses + lengths + sum_datagram(context, offset, old_length)) != 0xffff)
			return BAD_CHECKSUM;
	}
	/* Any padding goes first, so that what is added is all zeros. */
	int padding = frame_length(context) - offset - old_length;
	u16 blank = 0;

	if (adjust_tail(context, -padding) || adjust_tail(context, length - old_length))
		return TOO_LARGE;
	store_bytes(context, offset + 6, &blank, 2);
	updated = finish(addresses + BE16(length) + sum_datagram(context, offset, length));
	store_bytes(context, offset + 6, &updated, 2);
	return REPLIES;
}

/* The length that a native request's frame must grow to for a reply that we may send, or 0. */
INLINE u32 longer_frame_wanted(struct packet *packet)
{
	struct native *message = (void *)(packet->udp + 1);

	if (settings.protocol != NATIVE || !settings.max_reply || (void *)(message + 1) > packet->end)
		return 0;
	u32 wanted = BE32(message->size_or_time);
	u32 fits = settings.mtu - sizeof(struct udp) - (packet->is_ipv6 ? sizeof(struct ipv6) : sizeof(struct ipv4));

	if (wanted <= BE32(message->length) || wanted > settings.max_reply || wanted > fits)
		return 0;
	return packet->udp_offset + sizeof(struct udp) + wanted;
}

/* Only trying shows whether a frame has the room, and in generic mode it seldom has much. */
INLINE int has_room_for(struct xdp_md *context, u32 length)
{
	int growth = length - frame_length(context);

	return growth <= 0 || (!adjust_tail(context, growth) && !adjust_tail(context, -growth));
}

SECTION("xdp") int reflect(struct xdp_md *context)
{
	struct packet packet;
	u32 first = 0;

	if (!find_ours(context, &packet))
		return XDP_PASS;
	u32 longer = longer_frame_wanted(&packet);
	int can_grow = 0;

	if (longer) {
		can_grow = has_room_for(context, longer);
		/* Changing the length makes every pointer into the frame invalid. */
		if (!find_ours(context, &packet))
			return XDP_PASS;
	}
	u64 *counts = map_lookup_elem(&counters, &first);

	if (!counts)
		return XDP_PASS;
	u64 outcome = answer(context, &packet, can_grow, counts);

	if (outcome < COUNTERS)
		counts[outcome]++;
	return outcome == REPLIES ? XDP_TX : XDP_DROP;
}
