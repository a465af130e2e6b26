/* The probes of `watch`. They count every message of some ports, time a fair sample, and find stalls. No message makes an
 * event. */

#include "samples.h"
#include "watch.h"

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

	/* Not since it got the CPU, which it may have to share. */
	u64 since_ns = thread->progress_ns > thread->waking_ns ? thread->progress_ns : thread->waking_ns;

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
