/* The probes of `watch`. They count every message of some ports, time a fair sample, and find stalls. No message makes an
 * event. src/trace/watch.rs reads the maps. */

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

/* Four buckets to each power of two, from 256 ns. */
INLINE void record(struct histogram *histogram, u64 since_ns, u64 until_ns, u64 weight)
{
	u64 ns = until_ns > since_ns ? until_ns - since_ns : 0, rest = ns >> 6, octaves = 0;

	/* Without branches, which the verifier would have to follow one by one. */
#pragma unroll
	for (u64 step = 32; step; step /= 2) {
		u64 above = rest >> (step + 2), is_above = -above;

		__asm__ volatile("" : "+r"(is_above));
		u64 shift = (is_above >> 63) * step;

		rest >>= shift, octaves += shift;
	}

	u64 bucket = 4 * octaves + rest;

	__asm__ volatile("" : "+r"(bucket));
	if (bucket >= BUCKETS)
		bucket = BUCKETS - 1;
	__sync_fetch_and_add(&histogram->counts[bucket], weight);
	__sync_fetch_and_add(&histogram->sum_ns, ns * weight);
	if (ns > histogram->max_ns)
		histogram->max_ns = ns;
}

/* Only a buffer with pages can be a train. */
INLINE u32 datagrams_in(void *skb)
{
	return FIELD(u32, skb, skb_data_len) ? segments_in(skb) : 1;
}

INLINE u32 current_sleeps(void)
{
	return FIELD(u64, get_current_task_btf(), task_sleeps);
}

/* Whether the current thread slept on while a request waited, as one that works on a tick does. */
INLINE int was_left_waiting(u64 arrived_ns)
{
	u32 id = current_thread();
	struct thread *thread = map_lookup_elem(&threads, &id);

	return thread && thread->waking_ns > arrived_ns + PROMPT_WAKING_NS;
}

INLINE u64 stack_key(enum stack_kind kind, u32 thread)
{
	return (u64)kind << 32 | thread;
}

INLINE void keep_stack_of_stall(u64 end_ns)
{
	u64 key = stack_key(STUCK, current_thread());
	struct stack *stuck = map_lookup_elem(&stacks, &key);

	if (stuck)
		map_update_elem(&stall_stacks, &end_ns, stuck, 0);
}

/* A tag comes from the headers alone: the client's port, and for DNS the id that follows them. */
INLINE u16 tag_of(const struct packet *packet, int is_dns)
{
	u16 port = packet->is_request ? packet->transport.source : packet->transport.destination;

	return (port * 40503 + (is_dns ? (u16)packet->transport.acknowledged : 0)) % TAGS;
}

INLINE struct tags *all_tags(void)
{
	u32 zero = 0;

	return map_lookup_elem(&tags, &zero);
}

INLINE void mark_sample(void *skb, const struct packet *packet, u32 port, struct sample *sample)
{
	u64 words[8] = {}, id, size = read_payload(skb, packet, words);

	sample->has_id = size != UNREADABLE && find_id(words, size, settings.id_places[port % MOST_PORTS], packet->is_request, &id);
	sample->mark = mix(mix(client_of(packet), port), sample->has_id ? id : 0);
	sample->tag = tag_of(packet, sample->has_id && id == (u16)words[0] && !settings.id_places[port % MOST_PORTS] &&
					     (u16)words[0] != NATIVE_MAGIC);
}

/* The chance of each arrival is known, and its sample weighs as much more. Returns that weight, or 0. */
INLINE u32 draw_sample(struct tally *tally)
{
	u64 halvings = tally->halvings + tally->samples / SAMPLES_PER_HALVING;
	u32 weight = 1 << (halvings < MOST_HALVINGS ? halvings : MOST_HALVINGS);

	if (mix(mix(settings.salt, tally->requests), 0) >> 32 & (weight - 1))
		return 0;
	tally->samples++;
	return weight;
}

INLINE u32 *counter_at(u32 index)
{
	return map_lookup_elem(&counters, &index);
}

INLINE u32 *reads_of(struct sampling *sampling)
{
	u32 *sockets = sampling->counter ? 0 : counter_at(0);

	if (sockets)
		__sync_val_compare_and_swap(&sampling->counter, 0, 1 + __sync_fetch_and_add(sockets, 1) % (COUNTERS - 1));
	return counter_at(sampling->counter);
}

/* A read doesn't say which datagram it took, but they leave in the order in which they came. */
INLINE void begin_sample(void *sk, void *skb, const struct watched *socket, u64 key, struct queue *queue, u32 weight)
{
	struct sample sample = { .arrived_ns = ktime_get_ns(), .weight = weight };
	struct sampling *sampling = &queue->sampling;
	volatile u32 *reads = reads_of(sampling);
	struct packet packet;

	if (!reads)
		return;
	if (read_headers(skb, network_header(skb), PROTOCOL_UDP, &packet)) {
		packet.is_request = 1;
		mark_sample(skb, &packet, socket->port, &sample);
	}

	/* In this order, a reader that is at work meanwhile can't make a datagram count twice. */
	u32 position = *reads;

	position += older_length(sk);
	position += fresh_length(sk);
	key = key << 32 | position;
	map_update_elem(&waiting, &key, &sample, 0);

	u32 *due = &sampling->due[__sync_fetch_and_add(&sampling->count, 1) % LISTED_SAMPLES];

	sampling->unlisted = *due, *due = position;
	/* A spinning reader has it already. */
	if ((int)(*reads - position) >= 0 && !map_delete_elem(&waiting, &key))
		record(&socket->tally->wait, sample.arrived_ns, ktime_get_ns(), weight);
}

SECTION("tp_btf/sk_data_ready") int sk_data_ready(void **arguments)
{
	void *sk = arguments[0];
	struct watched socket;

	/* A listener and the end of a connection are reported here too. */
	if (!is_watched(sk, &socket) || (socket.is_tcp && FIELD(u8, sk, sk_state) != TCP_ESTABLISHED))
		return 0;

	void *last = *(void **)((char *)sk + settings.at.sk_queue + 8);
	u32 datagrams = socket.is_tcp || !fresh_length(sk) ? 1 : datagrams_in(last);

	socket.tally->requests += datagrams;

	u32 weight = socket.is_tcp ? 0 : draw_sample(socket.tally);

	if (!weight && !may_start_wait(sk, socket.is_tcp))
		return 0;

	u64 key = key_of(sk, socket.is_tcp);
	struct queue *queue = watch_queue(key, socket.port);

	if (!queue)
		return 0;
	note_arrival(queue, sk, socket.is_tcp);
	if (weight)
		begin_sample(sk, last, &socket, key, queue, weight * datagrams);
	return 0;
}

/* The number of reads from this one to the next that may take a sample, up to MOST_SKIPPED + 1. */
INLINE u32 reads_to_sample(const struct sampling *sampling, u32 position)
{
	u64 nearest = (int)(sampling->unlisted - position) >= 0 ? 0 : MOST_SKIPPED + 1;

#pragma unroll
	for (int index = 0; index < LISTED_SAMPLES; index++) {
		u64 excess = (u64)(u32)(sampling->due[index] - position) - nearest;

		/* Without a branch, as in `record`. */
		__asm__ volatile("" : "+r"(excess));
		nearest += excess & (u64)((long long)excess >> 63);
	}
	return nearest;
}

INLINE void time_datagram(struct tally *tally, u64 key, const struct sampling *sampling, u32 position, u64 now)
{
	key = key << 32 | position;

	struct sample *found = map_lookup_elem(&waiting, &key);

	if (!found)
		return;

	struct sample sample = *found;

	/* If the socket has been empty since, the kernel discarded a datagram that was counted, and this is a later one. */
	if (map_delete_elem(&waiting, &key) || sample.arrived_ns < sampling->emptied_ns)
		return;
	record(&tally->wait, sample.arrived_ns, now, sample.weight);
	if (!sample.mark)
		return;
	sample.read_ns = now, sample.thread = current_thread(), sample.sleeps = current_sleeps();
	sample.was_left_waiting = !sample.has_id && was_left_waiting(sample.arrived_ns);
	map_update_elem(&in_hand, &sample.mark, &sample, 0);

	struct tags *awaited = all_tags();

	if (awaited && awaited->counts[sample.tag % TAGS] < 255) {
		awaited->counts[sample.tag % TAGS]++;
		__sync_fetch_and_add(&awaited->total, 1);
	}
}

/* Each read is timed from the arrival of its first byte. That isn't known of what an earlier read left behind. */
INLINE void time_stream(struct tally *tally, struct queue *queue, u64 now)
{
	if (queue->has_more || queue->ready_ns <= queue->read_ns)
		return;
	record(&tally->wait, queue->ready_ns, now, 1);
	queue->sampling.arrived_ns = queue->ready_ns;
	queue->sampling.was_left_waiting = was_left_waiting(queue->ready_ns);
}

SECTION("tp_btf/sock_recv_length") int sock_recv_length(u64 *arguments)
{
	void *sk = (void *)arguments[0];
	int length = arguments[1], flags = arguments[2];
	struct watched socket;

	if (length < 0 || flags & (MSG_ERRQUEUE | MSG_PEEK) || !is_watched(sk, &socket) || (socket.is_tcp && !length))
		return 0;
	socket.tally->reads++;
	if (skips_read(sk)) {
		u32 *reads = counter_at(socket.tally->counter);

		if (reads)
			++*reads;
		return 0;
	}

	u64 key = key_of(sk, socket.is_tcp), now = ktime_get_ns();
	struct queue *queue = watch_queue(key, socket.port);

	if (!queue)
		return 0;

	struct sampling *sampling = &queue->sampling;
	struct left left = look_after_read(sk, socket.is_tcp);
	u32 sleeps = current_sleeps(), skippable = 0, *reads = socket.is_tcp ? 0 : reads_of(sampling);

	if (socket.is_tcp) {
		time_stream(socket.tally, queue, now);
	} else if (reads) {
		u32 position = __sync_fetch_and_add(reads, 1) + 1;

		socket.tally->counter = sampling->counter;
		if (!reads_to_sample(sampling, position))
			time_datagram(socket.tally, key, sampling, position, now);
		skippable = reads_to_sample(sampling, position + 1);
	}
	if (!left.has_more)
		sampling->emptied_ns = now;
	/* What the reader left unanswered when it went to sleep may never get a reply. */
	if (sleeps != sampling->sleeps)
		sampling->sleeps = sleeps, queue->in_hand = 0;
	if (note_read(queue, sk, socket.is_tcp, left, skippable, now))
		keep_stack_of_stall(now);
	socket.tally->reader = (u64)queue->process << 32 | queue->thread;
	return 0;
}

INLINE void record_pair(struct tally *tally, u64 arrived_ns, u64 read_ns, u64 now, u32 weight, int is_evident)
{
	record(&tally->reply, read_ns, now, weight);
	record(&tally->total, arrived_ns, now, weight);
	if (is_evident)
		tally->evident++;
	else
		tally->guessed++;
}

/* Without an id, the evidence is that one thread went straight from its only request to this reply. */
INLINE void pair_datagram(void *skb, const struct packet *packet, const struct watched *socket, struct queue *queue,
			  struct tags *awaited, u64 now)
{
	struct sample reply;

	mark_sample(skb, packet, socket->port, &reply);

	struct sample *found = map_lookup_elem(&in_hand, &reply.mark);

	if (!found)
		return;

	struct sample request = *found;

	if (map_delete_elem(&in_hand, &reply.mark))
		return;
	if (awaited->counts[request.tag % TAGS]) {
		awaited->counts[request.tag % TAGS]--;
		__sync_fetch_and_add(&awaited->total, -1);
	}
	if (now > request.read_ns + LONGEST_REPLY_S * 1000000000ull)
		return;

	int follows_at_once = request.thread == current_thread() && request.sleeps == current_sleeps() &&
			      !request.was_left_waiting && queue->in_hand == 1;

	record_pair(socket->tally, request.arrived_ns, request.read_ns, now, request.weight, request.has_id || follows_at_once);
}

/* A reply comes to net_dev_queue again on the device under a VLAN, a bond, a bridge or a macvlan, which may be outside its
 * container. Past a veth it comes again too, but as a packet that was received. */
INLINE int is_last_device(void *skb)
{
	return FIELD(u8, FIELD(void *, skb, skb_dev), dev_lower_level) <= 1 && !FIELD(u32, skb, skb_iif);
}

SECTION("tp_btf/net_dev_queue") int net_dev_queue(void **arguments)
{
	void *skb = arguments[0], *sk = skb ? FIELD(void *, skb, skb_sk) : 0;
	struct watched socket;
	struct packet packet = {};

	if (!sk || FIELD(u16, sk, sk_protocol) != PROTOCOL_UDP || !is_watched(sk, &socket))
		return 0;

	struct tags *awaited = all_tags();

	if (!awaited || !is_last_device(skb))
		return 0;

	u32 datagrams = datagrams_in(skb);
	int is_small = FIELD(u32, skb, skb_len) < SMALLEST_MTU, may_be_sample = 0;
	int is_skipped = is_small && !awaited->total && skips_send(sk, datagrams);

	if (!is_skipped) {
		if (!read_headers(skb, network_header(skb), PROTOCOL_UDP, &packet))
			return 0;
		packet.is_request = 0;
		may_be_sample = awaited->counts[tag_of(&packet, 0) % TAGS] | awaited->counts[tag_of(&packet, 1) % TAGS];
		is_skipped = is_small && !may_be_sample && skips_send(sk, datagrams);
	}
	socket.tally->replies += datagrams;
	if (is_skipped)
		return 0;

	u64 key = inode_of_socket(sk), now = ktime_get_ns();
	struct queue *queue = map_lookup_elem(&queues, &key);

	if (!queue)
		return 0;
	if (may_be_sample)
		pair_datagram(skb, &packet, &socket, queue, awaited, now);
	if (note_send(queue, sk, 0, datagrams, now))
		keep_stack_of_stall(now);
	/* Only its header would show that the next packet is this one's last fragment. */
	if (!is_small)
		grant_shortcut(sk, queue, 0, 0);
	return 0;
}

SECTION("tp_btf/sock_send_length") int sock_send_length(u64 *arguments)
{
	void *sk = (void *)arguments[0];
	struct watched socket;

	if ((int)arguments[1] <= 0 || !sk || FIELD(u16, sk, sk_protocol) != PROTOCOL_TCP || !is_watched(sk, &socket))
		return 0;

	u64 key = (u64)sk, now = ktime_get_ns();
	struct queue *queue = map_lookup_elem(&queues, &key);

	socket.tally->replies++;
	if (!queue || !queue->in_hand)
		return 0;

	struct sampling *sampling = &queue->sampling;
	int follows_at_once = queue->thread == current_thread() && sampling->sleeps == current_sleeps() && !sampling->was_left_waiting;

	if (sampling->arrived_ns && now <= queue->read_ns + LONGEST_REPLY_S * 1000000000ull)
		record_pair(socket.tally, sampling->arrived_ns, queue->read_ns, now, 1, follows_at_once);
	sampling->arrived_ns = 0;
	if (note_send(queue, sk, 1, 1, now))
		keep_stack_of_stall(now);
	return 0;
}

SECTION("tp_btf/tcp_destroy_sock") int tcp_destroy_sock(u64 *arguments)
{
	u64 key = arguments[0];

	/* It has given up its port by now. */
	if (map_lookup_elem(&queues, &key))
		map_delete_elem(&queues, &key);
	return 0;
}

INLINE void take_stack(void *context, enum stack_kind kind, u32 thread, enum activity activity)
{
	u64 key = stack_key(kind, thread);
	struct stack *stack = map_lookup_elem(&stacks, &key);

	if (!stack) {
		map_update_elem(&stacks, &key, &(struct stack){}, ONLY_IF_NEW);
		stack = map_lookup_elem(&stacks, &key);
	}
	if (stack) {
		stack->activity = activity;
		get_stack(context, stack->frames, sizeof(stack->frames), USER_STACK);
	}
}

SECTION("tp_btf/sched_waking") int sched_waking(void **arguments)
{
	void *task = arguments[0];
	u32 id = task ? FIELD(u32, task, task_thread) : 0;
	struct thread *thread = id ? map_lookup_elem(&threads, &id) : 0;

	if (thread) {
		thread->waking_ns = ktime_get_ns();
		note_waking(id, thread, task);
	}
	return 0;
}

SECTION("tp_btf/sched_switch") int sched_switch(void **arguments)
{
	void *previous = arguments[1], *next = arguments[2];

	if (!previous || !next)
		return 0;

	u32 previous_id = FIELD(u32, previous, task_thread), next_id = FIELD(u32, next, task_thread);
	u64 now = ktime_get_ns();
	struct thread *thread = previous_id ? map_lookup_elem(&threads, &previous_id) : 0;

	note_holder(previous, next_id, SHORTEST_SPAN_NS, now);
	if (thread) {
		thread->off_cpu_ns = now;
		note_off_cpu(previous_id, thread, previous, arguments[0] != 0, now);
		/* Only the current thread's stack can be read, and we can't know yet whether it will be away for long. */
		take_stack(arguments, LEFT, previous_id, thread->activity);
	}
	thread = next_id ? map_lookup_elem(&threads, &next_id) : 0;
	if (!thread)
		return 0;
	note_on_cpu(next_id, thread, now);
	if (now - thread->off_cpu_ns >= SHORTEST_STALL_NS / 2) {
		u64 left_key = stack_key(LEFT, next_id), stuck_key = stack_key(STUCK, next_id);
		struct stack *left = map_lookup_elem(&stacks, &left_key);

		if (left)
			map_update_elem(&stacks, &stuck_key, left, 0);
	}
	return 0;
}

/* The kernel's own tick shows where a thread is that runs without serving. */
SECTION("tp_btf/hrtimer_expire_entry") int hrtimer_expire_entry(void *context)
{
	u32 id = current_thread();
	struct thread *thread = id ? map_lookup_elem(&threads, &id) : 0;

	if (!thread)
		return 0;

	u64 since_ns = thread->progress_ns > thread->since_ns ? thread->progress_ns : thread->since_ns;

	if (ktime_get_ns() > since_ns + SHORTEST_STALL_NS / 2)
		take_stack(context, STUCK, id, RUNNING);
	return 0;
}

/* The route of a packet for this host has the loopback device. Before it is routed, we can't tell. */
INLINE int is_forwarded(void *skb)
{
	char *route = (char *)(FIELD(u64, skb, skb_route) & ~1ull), *device = 0;
	u32 index = LOOPBACK_INDEX;

	if (route && !probe_read_kernel(&device, 8, route + settings.at.route_dev) && device)
		probe_read_kernel(&index, 4, device + settings.at.dev_ifindex);
	return index != LOOPBACK_INDEX;
}

SECTION("tp_btf/kfree_skb") int kfree_skb(u64 *arguments)
{
	void *skb = (void *)arguments[0];
	struct packet packet;

	if (!skb)
		return 0;

	/* A packet that has reached TCP or a socket's queue no longer has its device. */
	u32 namespace = settings.has_receiver ? namespace_of_socket((void *)arguments[3]) : 0;
	u16 type = BE16(FIELD(u16, skb, skb_protocol));

	if ((namespace ?: namespace_of_packet(skb)) != control.namespace || (type != TYPE_IPV4 && type != TYPE_IPV6))
		return 0;

	u32 protocol = read_headers(skb, network_header(skb), 0, &packet), is_incoming = FIELD(u32, skb, skb_iif) != 0;

	if (!protocol)
		return 0;

	struct drop drop = {
		.place = arguments[1],
		.reason = arguments[2],
		.port = find_port(protocol, BE16(is_incoming ? packet.transport.destination : packet.transport.source)),
		.traffic = protocol == PROTOCOL_UDP ? UDP : packet.transport.flags & TCP_SYN ? TCP_OPENING : TCP_DATA,
		.is_incoming = is_incoming,
	};

	if (drop.port == NO_PORT || (drop.traffic == TCP_DATA && !has_payload(skb, &packet)))
		return 0;
	if (is_incoming && !namespace && is_forwarded(skb))
		return 0;

	struct drops *found = map_lookup_elem(&drops, &drop);

	if (!found) {
		map_update_elem(&drops, &drop, &(struct drops){}, ONLY_IF_NEW);
		found = map_lookup_elem(&drops, &drop);
	}
	if (!found)
		return 0;

	u64 now = ktime_get_ns();

	if (found->first_ns <= control.looked_ns)
		found->first_ns = now;
	found->last_ns = now;
	__sync_fetch_and_add(&found->count, protocol == PROTOCOL_UDP ? segments_in(skb) : 1);
	return 0;
}
