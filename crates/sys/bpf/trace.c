/* The probes of `explain`. Each reports one point on the path of a watched message, and user space joins them up.
 * A program's section names its tracepoint. */

#include "trace.h"

enum { REPEATS_STALL_AT_READ = 0 };

#include "stalls.h"

struct sighting {
	u64 buffer;
	u32 device, mark;
};

struct cpu {
	struct sighting arrived, queued;
	u64 transmitting;
	/* The packet that was queued last, and whether it is ours. Most go to the driver at once. */
	u64 just_queued;
	/* The packet that a VLAN, a bond or a bridge is passing on to the device under it. */
	u64 passed_down;
	u32 reader;
	u8 just_queued_is_ours, just_queued_flags, reader_flags, transmitting_flags;
};

enum counter { COUNT_ARRIVED, COUNT_READ, COUNT_SENT, COUNTERS };

struct key {
	u64 socket_or_place;
	u32 cpu_or_reason, is_request;
};

/* The first sockets that a CPU meets are counted without a hash or a locked instruction. */
enum { FIRST_SOCKETS = 4 };

struct first_counts {
	struct {
		u64 socket, counters[COUNTERS];
	} of[FIRST_SOCKETS];
};

struct map first_counts SECTION("maps") = { MAP_PERCPU_ARRAY, 4, sizeof(struct first_counts), 1, 0 };
struct map cpus SECTION("maps") = { MAP_PERCPU_ARRAY, 4, sizeof(struct cpu), 1, 0 };
struct map counts SECTION("maps") = { MAP_HASH, sizeof(struct key), 8 * COUNTERS, 1 << 16, 0 };
struct map drops SECTION("maps") = { MAP_HASH, sizeof(struct key), 8 * COUNTERS, 1 << 10, 0 };

#define IS_TCP (settings.protocol == PROTOCOL_TCP)

INLINE struct cpu *this_cpu(void)
{
	u32 zero = 0;

	return map_lookup_elem(&cpus, &zero);
}

/* These go on while the events are paused. */
INLINE void count(struct map *map, struct key key, enum counter counter, u64 amount)
{
	u64 *counters = map_lookup_elem(map, &key), blank[COUNTERS] = {};

	if (!counters) {
		map_update_elem(map, &key, blank, ONLY_IF_NEW);
		counters = map_lookup_elem(map, &key);
	}
	if (counters)
		__sync_fetch_and_add(&counters[counter], amount);
}

INLINE void count_here(u64 socket, enum counter counter, u64 amount)
{
	u32 zero = 0;
	struct first_counts *first = map_lookup_elem(&first_counts, &zero);
	/* Arrivals have no socket, and get the first place. */
	u32 place = socket ? 1 + socket % (FIRST_SOCKETS - 1) : 0;

	__asm__ volatile("" : "+r"(place));
	if (first && place < FIRST_SOCKETS) {
		first->of[place].socket = first->of[place].socket ?: socket;
		if (first->of[place].socket == socket) {
			first->of[place].counters[counter] += amount;
			return;
		}
	}
	count(&counts, (struct key){ socket, get_smp_processor_id(), 0 }, counter, amount);
}

/* TCP has a socket for each connection, so those are counted as one. */
INLINE u64 inode_of(void *sk)
{
	if (!sk || settings.watches_client || IS_TCP)
		return 0;
	return inode_of_socket(sk);
}

INLINE u16 datagrams_in(void *skb)
{
	return IS_TCP ? 1 : segments_in(skb);
}

INLINE int match_packet(enum point point, void *skb, struct packet *packet, struct event *event)
{
	int is_received = point >= INTERRUPT;

	if (!skb)
		return 0;

	void *device = FIELD(void *, skb, skb_dev);
	/* Before it is routed, a packet has only its socket. */
	u32 namespace = device ? namespace_of_device(device) : namespace_of_socket(FIELD(void *, skb, skb_sk));

	if (!is_watched_namespace(namespace))
		return 0;

	const char *start = is_received && point != LOCAL_IN ? received_header(skb) : network_header(skb);

	if (!start || !parse(skb, start, is_received, 0, packet))
		return 0;
	event->flags = packet->is_request == (u32)is_received ? AT_SERVER : 0;
	event->buffer = (u64)skb;
	event->number = device ? FIELD(u32, device, dev_ifindex) : 0;
	return event->flags ? settings.watches_server : settings.watches_client;
}

/* With a VLAN, a bond or a bridge, a packet passes the same point again at once, on another device. */
INLINE int is_repeat(struct sighting *last, const struct packet *packet, const struct event *event)
{
	const struct transport *header = &packet->transport;
	u32 mark = header->source + header->destination + header->sequence + header->acknowledged;

	if (last->buffer == event->buffer && last->mark == mark && last->device != event->number)
		return 1;
	*last = (struct sighting){ event->buffer, event->number, mark };
	return 0;
}

INLINE void packet_point(enum point point, void *skb)
{
	struct event event = {};
	struct packet packet;

	if (!control.is_paused && match_packet(point, skb, &packet, &event))
		emit(point, &event);
}

/* The first or last buffer of a UDP socket's two queues, or 0 if both are empty (net/ipv4/udp.c). */
INLINE u64 queue_end(void *sk, int is_last)
{
	char *fresh = (char *)sk + settings.at.sk_queue, *older = (char *)sk + settings.at.udp_reader_queue;
	char *near = is_last ? fresh : older, *far = is_last ? older : fresh, *end;

	if (settings.watches_client || IS_TCP)
		return 0;
	if (!probe_read_kernel(&end, 8, near + 8 * is_last) && end != near)
		return (u64)end;
	if (!probe_read_kernel(&end, 8, far + 8 * is_last) && end != far)
		return (u64)end;
	return 0;
}

/* Says which bytes a read took, and whether the connection has had one segment more than it has sent. */
INLINE void describe_stream(void *sk, u32 length, int is_peek, struct event *event)
{
	u32 copied = 0, segments_in = 0, segments_out = 0;

	probe_read_kernel(&copied, 4, (char *)sk + settings.at.tcp_copied);
	probe_read_kernel(&segments_in, 4, (char *)sk + settings.at.tcp_segments_in);
	probe_read_kernel(&segments_out, 4, (char *)sk + settings.at.tcp_segments_out);
	event->id = is_peek ? copied : copied - length;
	event->digest = length;
	event->flags |= segments_in == segments_out + 1 ? BALANCED : 0;
}

SECTION("tp_btf/sys_enter") int sys_enter(u64 *arguments)
{
	u64 call = arguments[1];

	if (call >= sizeof(settings.is_sending_call) || !settings.is_sending_call[call] || control.is_paused)
		return 0;

	u32 id = current_thread();
	struct thread *thread = map_lookup_elem(&threads, &id);

	if (thread)
		thread->sending_call_ns = ktime_get_ns();
	return 0;
}

SECTION("tp_btf/net_dev_queue") int net_dev_queue(void **arguments)
{
	void *skb = arguments[0];
	struct event event = {};
	struct packet packet;
	struct cpu *cpu = this_cpu();

	if (!cpu)
		return 0;

	int is_ours = match_packet(QUEUE, skb, &packet, &event);

	int is_passed_down = cpu->passed_down == (u64)skb;

	cpu->passed_down = 0;
	cpu->just_queued = (u64)skb, cpu->just_queued_is_ours = is_ours, cpu->just_queued_flags = event.flags;
	if (!is_ours)
		return 0;
	if (!settings.watches_client) {
		u16 datagrams = datagrams_in(skb);

		if (is_passed_down || is_repeat(&cpu->queued, &packet, &event))
			return 0;

		void *sk = FIELD(void *, skb, skb_sk);

		event.socket = inode_of(sk);
		count_here(event.socket, COUNT_SENT, datagrams);
		if (control.is_paused && !IS_TCP && skips_send(sk, datagrams))
			return 0;

		u64 key = event.socket ?: connection(packet.destination[3], packet.transport.destination);
		struct queue *queue = map_lookup_elem(&queues, &key);

		if (queue)
			note_send(queue, sk, IS_TCP, datagrams, ktime_get_ns());
		event.process = datagrams << 16;
	}
	if (control.is_paused)
		return 0;
	identify(skb, &packet, &event);
	event.thread = current_thread();
	event.sleeps = FIELD(u64, get_current_task_btf(), task_sleeps);

	struct thread *thread = watch_thread(event.thread);

	event.since_ns = thread ? thread->sending_call_ns : 0;
	emit(QUEUE, &event);
	return 0;
}

SECTION("tp_btf/net_dev_start_xmit") int net_dev_start_xmit(void **arguments)
{
	struct cpu *cpu = this_cpu();
	struct event event = { .buffer = (u64)arguments[0] };
	struct packet packet;

	if (!cpu)
		return 0;

	int is_known = cpu->just_queued == event.buffer;

	cpu->just_queued = 0;
	/* It may have waited in the upper device's qdisc, so it need not be the one that was queued last. */
	cpu->passed_down = arguments[1] && FIELD(u8, arguments[1], dev_lower_level) > 1 ? event.buffer : 0;
	event.flags = cpu->just_queued_flags;
	if (control.is_paused || !(is_known ? cpu->just_queued_is_ours : match_packet(TRANSMIT, arguments[0], &packet, &event)))
		return 0;
	cpu->transmitting = event.buffer, cpu->transmitting_flags = event.flags;
	emit(TRANSMIT, &event);
	return 0;
}

/* The buffer may have been freed by now, so only its address is used. */
SECTION("tp_btf/net_dev_xmit") int net_dev_xmit(u64 *arguments)
{
	struct cpu *cpu = this_cpu();

	if (cpu && cpu->transmitting == arguments[0]) {
		cpu->transmitting = 0;
		emit(TRANSMITTED, &(struct event){ .flags = cpu->transmitting_flags });
	}
	return 0;
}

SECTION("tp_btf/netif_rx") int netif_rx(void **arguments)
{
	packet_point(INTERRUPT, arguments[0]);
	return 0;
}

SECTION("tp_btf/napi_gro_receive_entry") int napi_gro_receive_entry(void **arguments)
{
	packet_point(INTERRUPT, arguments[0]);
	return 0;
}

SECTION("tp_btf/netif_receive_skb") int netif_receive_skb(void **arguments)
{
	void *skb = arguments[0];
	struct event event = {};
	struct packet packet;

	if (!match_packet(ARRIVE, skb, &packet, &event))
		return 0;
	if (!settings.watches_client) {
		struct cpu *cpu = this_cpu();
		u16 datagrams = datagrams_in(skb);

		if (!cpu || is_repeat(&cpu->arrived, &packet, &event))
			return 0;
		count_here(0, COUNT_ARRIVED, datagrams);
		event.process = datagrams << 16;
	}
	if (!control.is_paused) {
		identify(skb, &packet, &event);
		emit(ARRIVE, &event);
	}
	return 0;
}

SECTION("tp_btf/sk_data_ready") int sk_data_ready(void **arguments)
{
	struct event event = {};
	void *sk = arguments[0];

	if ((control.is_paused && settings.watches_client) || !match_socket(sk, &event))
		return 0;

	int may_be_first = !settings.watches_client && may_start_wait(sk, IS_TCP);

	if (control.is_paused && !may_be_first)
		return 0;
	event.socket = inode_of(sk);
	if (!control.is_paused)
		event.ns = ktime_get_ns();

	struct queue *queue = may_be_first ? watch_queue(event.socket ?: event.flow, 0) : 0;

	if (queue)
		note_arrival(queue, sk, IS_TCP);
	if (control.is_paused)
		return 0;
	event.thread = current_thread();
	event.buffer = queue_end(sk, 1);
	emit(ENQUEUE, &event);
	return 0;
}

SECTION("tp_btf/sched_waking") int sched_waking(void **arguments)
{
	void *task = arguments[0];

	if (!task)
		return 0;

	u32 id = FIELD(u32, task, task_thread);
	struct thread *thread = map_lookup_elem(&threads, &id);

	if (!thread)
		return 0;
	thread->waking_ns = ktime_get_ns();
	if (!settings.watches_client)
		note_waking(id, thread, task);
	return 0;
}

SECTION("tp_btf/sched_wakeup") int sched_wakeup(void **arguments)
{
	if (!arguments[0])
		return 0;

	u32 id = FIELD(u32, arguments[0], task_thread);
	struct thread *thread = map_lookup_elem(&threads, &id);

	if (thread)
		thread->woken_ns = ktime_get_ns();
	return 0;
}

SECTION("tp_btf/sched_switch") int sched_switch(void **arguments)
{
	void *previous = arguments[1], *next = arguments[2];

	if (!previous || !next)
		return 0;

	u32 previous_id = FIELD(u32, previous, task_thread), next_id = FIELD(u32, next, task_thread);
	u64 now = ktime_get_ns();
	u64 held_since = note_holder(previous, next_id, control.is_paused ? SHORTEST_SPAN_NS : SHORTEST_HOLD_NS, now);
	struct thread *thread = previous_id ? map_lookup_elem(&threads, &previous_id) : 0;

	if (thread) {
		thread->off_cpu_ns = now;
		if (!settings.watches_client)
			note_off_cpu(previous_id, thread, previous, arguments[0] != 0, now);
	}
	thread = next_id ? map_lookup_elem(&threads, &next_id) : 0;
	if (!thread)
		return 0;
	if (!settings.watches_client)
		note_on_cpu(next_id, thread, now);
	if (control.is_paused)
		return 0;

	/* With no wake-up since it left, the thread was preempted, or woken on its way out. */
	int slept = thread->waking_ns > thread->off_cpu_ns;
	struct event event = {
		.ns = now,
		.thread = next_id,
		.flags = slept ? SLEPT : 0,
		.since_ns = slept ? thread->waking_ns : thread->off_cpu_ns,
		.buffer = thread->woken_ns,
		.socket = held_since,
		.number = previous_id,
	};

	if (previous_id)
		describe_task(previous, &event);
	emit(RUN, &event);
	return 0;
}

SECTION("tp_btf/sock_recv_length") int sock_recv_length(u64 *arguments)
{
	int length = arguments[1], flags = arguments[2];

	if (length < IS_TCP || flags & MSG_ERRQUEUE)
		return 0;
	if (flags & MSG_PEEK && !IS_TCP)
		return 0;

	struct event event = {};
	void *sk = (void *)arguments[0];

	if (!match_socket(sk, &event))
		return 0;
	event.socket = inode_of(sk);
	if (!settings.watches_client && !(flags & MSG_PEEK))
		count_here(event.socket, COUNT_READ, 1);
	if (control.is_paused && !settings.watches_client && skips_read(sk))
		return 0;
	/* The time is taken first, so that whatever was queued before it shows in the queue. */
	event.ns = ktime_get_ns();
	if (!settings.watches_client) {
		struct queue *queue = watch_queue(event.socket ?: event.flow, 0);

		if (queue)
			note_read(queue, sk, IS_TCP, look_after_read(sk, IS_TCP), MOST_SKIPPED, event.ns);
	}
	if (control.is_paused)
		return 0;
	event.thread = current_thread();
	if (settings.watches_client) {
		struct cpu *cpu = this_cpu();

		if (cpu)
			cpu->reader = event.thread, cpu->reader_flags = event.flags;
	} else {
		void *task = get_current_task_btf();

		if (IS_TCP)
			describe_stream(sk, length, flags & MSG_PEEK, &event);
		event.buffer = queue_end(sk, 0);
		event.sleeps = FIELD(u64, task, task_sleeps);
		describe_task(task, &event);
	}
	event.flags |= flags & MSG_PEEK ? PEEKED : 0;
	emit(READ, &event);
	return 0;
}

SECTION("tp_btf/sys_exit") int sys_exit(void)
{
	struct cpu *cpu = this_cpu();

	if (cpu && cpu->reader && cpu->reader == current_thread()) {
		cpu->reader = 0;
		emit(RETURN, &(struct event){ .flags = cpu->reader_flags });
	}
	return 0;
}

SECTION("tp_btf/kfree_skb") int kfree_skb(u64 *arguments)
{
	void *skb = (void *)arguments[0];
	struct packet packet = {};

	if (!skb)
		return 0;
	if (!parse(skb, network_header(skb), FIELD(u32, skb, skb_iif), settings.watches_client, &packet) &&
	    !(packet.is_request && packet.transport.flags & TCP_SYN))
		return 0;

	struct event event = {
		.buffer = (u64)skb,
		.socket = arguments[1],
		.number = arguments[2],
		.flags = packet.is_request ? AT_SERVER : 0,
	};

	/* The client's flow is followed into every namespace. A packet that no longer says which
	 * namespace it is in is the server's only if it has just arrived there. */
	if (!settings.watches_client) {
		u32 namespace = namespace_of_packet(skb);
		struct cpu *cpu = this_cpu();

		if (namespace ? !is_watched_namespace(namespace) : !cpu || cpu->arrived.buffer != event.buffer)
			return 0;
		/* This host may also be a client of that port elsewhere. */
		if (packet.is_request != !!FIELD(u32, skb, skb_iif))
			return 0;
		count(&drops, (struct key){ event.socket, event.number, packet.is_request }, 0, datagrams_in(skb));
	}
	if (!control.is_paused)
		emit(DROP, &event);
	return 0;
}

/* These two are netfilter programs, whose context is the hook's state and the packet. They accept every packet. */
SECTION("tp_btf/local_out") int local_out(void **context)
{
	packet_point(LOCAL_OUT, context[1]);
	return 1;
}

SECTION("tp_btf/local_in") int local_in(void **context)
{
	packet_point(LOCAL_IN, context[1]);
	return 1;
}
