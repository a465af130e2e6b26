/* What the probes of watch.c share with src/trace/watch.rs, and how they tell a watched socket. */

#pragma once

#include "offsets.h"

enum { MOST_PORTS = 16, NO_PORT = MOST_PORTS };

const volatile struct {
	struct offsets at;
	u32 salt, port_count;
	/* The protocol in the upper half, and the number in the lower. Unused ones are 0. */
	u32 ports[MOST_PORTS];
	u8 id_places[MOST_PORTS];
	/* `has_receiver` says whether kfree_skb is given the receiving socket. */
	u8 keeps_store_order, has_receiver, unused[2];
} settings SECTION(".rodata");

volatile struct {
	/* It changes when a container is started again. */
	u32 namespace;
	/* Set when an event found its ring full. */
	u32 is_paused;
	/* When user space last read the drops. */
	u64 looked_ns;
} control SECTION(".bss");

enum { RING_SLOTS = 1 << 13, REPEATS_STALL_AT_READ = 1 };

#include "packet.h"
#include "stalls.h"

static long (*const map_delete_elem)(void *map, const void *key) = (void *)3;
static long (*const get_stack)(void *context, void *to, u32 size, u64 flags) = (void *)67;

enum { USER_STACK = 1 << 8, TCP_ESTABLISHED = 1, LOOPBACK_INDEX = 1, SMALLEST_MTU = 552 };
enum { BUCKETS = 128, MOST_FRAMES = 15, TAGS = 1 << 13, COUNTERS = 1 << 12 };
enum {
	/* Each time that a CPU has taken this many samples since they were last read, it takes half as many. */
	SAMPLES_PER_HALVING = 512,
	MOST_HALVINGS = 14,
	/* A request with no reply after this long has none. */
	LONGEST_REPLY_S = 30,
	/* A thread that is woken later than this after an arrival was not woken by it. */
	PROMPT_WAKING_NS = 1000000,
};

/* model/src/tally.rs has the edges of the buckets. */
struct histogram {
	u64 sum_ns, max_ns, counts[BUCKETS];
};

/* What one CPU has seen of one port. Its size is a multiple of a cache line. */
struct tally {
	u64 requests, reads, replies;
	/* The pairs of a request and a reply for which there was evidence, and the others. */
	u64 evident, guessed;
	/* The last reader's process in the upper half, and its thread in the lower. */
	u64 reader;
	/* User space sets these: one in 2^halvings arrivals is a sample, and `samples` begins again at 0. */
	u64 halvings, samples;
	/* From arrival to read, from read to reply, and both. */
	struct histogram wait, reply, total;
	/* The counter of the socket that was read last. */
	u64 counter, unused;
};

/* A datagram that is timed. It stands for `weight` others. */
struct sample {
	u64 arrived_ns, read_ns;
	/* What its reply has too: the client, and the id if there is a known one. */
	u64 mark;
	u32 weight, thread, sleeps;
	u16 tag;
	u8 has_id, was_left_waiting;
};

struct tags {
	u64 total;
	u8 counts[TAGS];
};

struct stack {
	u64 activity, frames[MOST_FRAMES];
};

/* A thread's stack from when it last left its CPU, and from when it was last stuck for long. */
enum stack_kind { LEFT, STUCK };

enum traffic { UDP = 1, TCP_OPENING = 4, TCP_DATA = 5 };

struct drop {
	u64 place;
	u32 reason;
	u8 port, traffic, is_incoming, unused;
};

struct drops {
	u64 count;
	/* The first drop since the last look, and the last. */
	u64 first_ns, last_ns;
};

/* Indexed by CPU and then port. The loader sets its size. */
struct map tallies SECTION("maps") = { MAP_ARRAY, 4, sizeof(struct tally), 1, MAPPABLE };
/* By socket and by the number of the read that will take it, and after that read by its mark. */
struct map waiting SECTION("maps") = { MAP_LRU_HASH, 8, sizeof(struct sample), 1 << 14, 0 };
struct map in_hand SECTION("maps") = { MAP_LRU_HASH, 8, sizeof(struct sample), 1 << 13, 0 };
/* The reads of each UDP socket, where the shortcut reaches them without a look-up. Each has a cache line. The first counts
 * the sockets. */
struct map counters SECTION("maps") = { MAP_ARRAY, 4, 64, COUNTERS, 0 };
/* How many samples in hand have each tag, so that most replies need no look-up. User space clears it now and then, since
 * some never get a reply. */
struct map tags SECTION("maps") = { MAP_ARRAY, 4, sizeof(struct tags), 1, 0 };
/* By kind and thread, and by the time at which a stall ended. */
struct map stacks SECTION("maps") = { MAP_LRU_HASH, 8, sizeof(struct stack), 1 << 13, 0 };
struct map stall_stacks SECTION("maps") = { MAP_LRU_HASH, 8, sizeof(struct stack), 1 << 12, 0 };
struct map drops SECTION("maps") = { MAP_HASH, sizeof(struct drop), sizeof(struct drops), 1 << 10, 0 };

/* The verifier knows the settings, so it keeps only as many comparisons as there are ports. */
INLINE u32 find_port(u32 protocol, u16 number)
{
#pragma unroll
	for (u32 port = 0; port < MOST_PORTS; port++) {
		if (port >= settings.port_count)
			break;
		if (settings.ports[port] == (protocol << 16 | number))
			return port;
	}
	return NO_PORT;
}

/* A socket of a watched port, as a probe finds it. */
struct watched {
	u32 port, is_tcp;
	struct tally *tally;
};

INLINE int is_watched(void *sk, struct watched *socket)
{
	if (!sk)
		return 0;

	u32 protocol = FIELD(u16, sk, sk_protocol), port = find_port(protocol, FIELD(u16, sk, sk_port));

	/* This keeps the compiler from making a copy of all that follows for each port. */
	__asm__ volatile("" : "+r"(port));
	if (port >= NO_PORT || namespace_of_socket(sk) != control.namespace)
		return 0;

	u32 index = get_smp_processor_id() * settings.port_count + port;

	*socket = (struct watched){ port, protocol == PROTOCOL_TCP, map_lookup_elem(&tallies, &index) };
	return socket->tally != 0;
}

/* A connection has no inode until it is accepted. Its address is unique until tcp_destroy_sock. */
INLINE u64 key_of(void *sk, int is_tcp)
{
	return is_tcp ? (u64)sk : inode_of_socket(sk);
}
