/* Finds a server's stalls over the whole time, and reports enough of what its threads and the CPUs did to explain them.
 * This is all that `explain --port` and `watch` do for every message. src/trace/stalls.rs has the same structures. */

#pragma once

#include "emit.h"

enum {
	SHORTEST_STALL_NS = 20000000,
	/* What lasts this long is an event of its own, so that no thread or CPU makes more than 1,000 a second. */
	SHORTEST_SPAN_NS = 1000000,
	/* Shorter spans are added up, and reported as whichever kind took most of this time. */
	BRIEF_SPANS_NS = 4000000,
	/* While messages are followed, shorter holds of a CPU count too. */
	SHORTEST_HOLD_NS = 100000,
	/* A thread that keeps serving one socket is looked up only this often. */
	PROGRESS_STEP_NS = 500000,
	/* A thread that comes back this soon may take a shortcut, for this many reads or sends. */
	BRISK_NS = 250000,
	MOST_SKIPPED = 31,
	/* Unless another thread has read the socket within this time. */
	SOLE_READER_NS = 1000000000,
};

enum activity { RUNNING, SLEEPING, STOPPED, PREEMPTED, THROTTLED, ACTIVITIES };

/* From include/linux/sched.h and sched/jobctl.h. */
enum { TASK_ASLEEP = 1 | 2 | 0x80, TASK_HALTED = 4 | 8 | 0x8000, JOB_CONTROL_FREEZE = 1 << 23 };

/* A thread that has used a watched socket. */
struct thread {
	/* Keeps what one CPU writes out of the cache line that all CPUs read to find the entry. */
	char apart[72];
	/* What it is doing and since when, and the CPU that it last left. */
	u32 activity, left_cpu;
	u64 since_ns;
	/* Its last read or send on the port. */
	u64 progress_ns;
	u64 off_cpu_ns, waking_ns, woken_ns, sending_call_ns;
	u64 brief_since_ns;
	u32 brief_ns[ACTIVITIES + 1];
};

enum { LISTED_SAMPLES = 8 };

/* What watch.c keeps of a queue to time its messages. */
struct sampling {
	/* Where its reads are counted, or 0 until that is first needed. */
	u64 counter;
	/* The reads that will take the latest samples. Any up to `unlisted` may take an earlier one. */
	u32 due[LISTED_SAMPLES], count, unlisted;
	/* The last read that left the socket empty. */
	u64 emptied_ns;
	/* How often the reader had slept at its last read. */
	u64 sleeps;
	/* Over TCP: when the request in hand arrived, or 0, and whether its reader was asleep meanwhile. */
	u64 arrived_ns, was_left_waiting;
};

/* A UDP socket or a TCP connection. */
struct queue {
	/* The first arrival since the last read, if it is later than that read. */
	u64 ready_ns;
	u64 read_ns, sent_ns;
	/* The last reader, and whether it left data behind. */
	u32 thread, process, has_more;
	/* Reads that no send has followed. */
	u32 in_hand;
	/* Which of the watched ports it belongs to, and when the reader's `progress_ns` was last set from here. */
	u64 port, progress_ns;
	/* When its reader last changed. */
	u64 shared_ns;
	struct sampling sampling;
};

/* A saturated server reads a backlog and sends a batch. Nothing can stall between two of those messages unless the kernel's
 * tick passes or the thread leaves its CPU. So most need only be counted, which takes no call and no look-up. */
struct shortcut {
	u64 socket, jiffies;
	/* How many more may be skipped. */
	u32 reads, sends;
	u32 skipped_reads, skipped_sends;
};

/* What has a CPU, and since when. */
struct holder {
	u64 since_ns, thread;
};

struct map threads SECTION("maps") = { MAP_LRU_HASH, 4, sizeof(struct thread), 1 << 14, 0 };
struct map holders SECTION("maps") = { MAP_PERCPU_ARRAY, 4, sizeof(struct holder), 1, 0 };
struct map shortcuts SECTION("maps") = { MAP_PERCPU_ARRAY, 4, sizeof(struct shortcut), 1, 0 };
struct map queues SECTION("maps") = { MAP_LRU_HASH, 8, sizeof(struct queue), 1 << 16, 0 };

static u64 (*const jiffies64)(void) = (void *)118;

INLINE struct shortcut *this_shortcut(void)
{
	u32 zero = 0;

	return map_lookup_elem(&shortcuts, &zero);
}

INLINE int skips_read(void *sk)
{
	struct shortcut *shortcut = this_shortcut();

	if (!shortcut || shortcut->socket != (u64)sk || !shortcut->reads || shortcut->jiffies != jiffies64())
		return 0;
	shortcut->reads--, shortcut->skipped_reads++;
	return 1;
}

INLINE int skips_send(void *sk, u32 datagrams)
{
	struct shortcut *shortcut = this_shortcut();

	if (!shortcut || shortcut->socket != (u64)sk || !shortcut->sends || shortcut->jiffies != jiffies64())
		return 0;
	shortcut->sends--, shortcut->skipped_sends += datagrams;
	return 1;
}

INLINE void answer(struct queue *queue, u64 replies)
{
	queue->in_hand -= replies < queue->in_hand ? replies : queue->in_hand;
}

/* Ends the last shortcut, and begins one for this socket. */
INLINE void grant_shortcut(void *sk, struct queue *queue, u32 reads, u32 sends)
{
	struct shortcut *shortcut = this_shortcut();

	if (!shortcut)
		return;
	if (shortcut->socket == (u64)sk) {
		queue->in_hand += shortcut->skipped_reads;
		answer(queue, shortcut->skipped_sends);
	}
	*shortcut = (struct shortcut){ (u64)sk, jiffies64(), reads, sends, 0, 0 };
}

/* `id` is the current thread. The result is NULL the first time. */
INLINE struct thread *watch_thread(u32 id)
{
	struct thread *thread = map_lookup_elem(&threads, &id);

	/* Every CPU's idle task has id 0. */
	if (!thread && id) {
		struct thread fresh = { .since_ns = ktime_get_ns() };

		map_update_elem(&threads, &id, &fresh, ONLY_IF_NEW);
	}
	return thread;
}

INLINE int is_throttled(void *task)
{
	char *run_queue = 0;
	u32 throttles = 0;

	/* Linux 6.18 began to throttle each task by itself, and before that it throttled its run queue. */
	if (settings.at.task_is_throttled)
		return FIELD(u8, task, task_is_throttled);
	if (settings.at.run_queue_throttles) {
		probe_read_kernel(&run_queue, 8, (char *)task + settings.at.task_run_queue);
		probe_read_kernel(&throttles, 4, run_queue + settings.at.run_queue_throttles);
	}
	return throttles != 0;
}

INLINE enum activity activity_off_cpu(void *task, int is_preempted)
{
	u32 state = is_preempted ? 0 : FIELD(u32, task, task_state);

	if (state & TASK_HALTED || (state && FIELD(u64, task, task_job_control) & JOB_CONTROL_FREEZE))
		return STOPPED;
	if (state & TASK_ASLEEP)
		return SLEEPING;
	return is_throttled(task) ? THROTTLED : PREEMPTED;
}

INLINE void report_span(u32 id, struct thread *thread, u32 activity, u64 since_ns, u64 until_ns)
{
	emit(SPAN, &(struct event){ .ns = until_ns, .since_ns = since_ns, .thread = id, .number = activity, .id = thread->left_cpu });
}

INLINE void report_brief_spans(u32 id, struct thread *thread, u64 until_ns)
{
	u32 most = RUNNING, most_ns = 0;

#pragma unroll
	for (u32 activity = RUNNING; activity < ACTIVITIES; activity++) {
		if (thread->brief_ns[activity] > most_ns)
			most = activity, most_ns = thread->brief_ns[activity];
		thread->brief_ns[activity] = 0;
	}
	if (until_ns - thread->brief_since_ns >= SHORTEST_SPAN_NS)
		report_span(id, thread, most, thread->brief_since_ns, until_ns);
	thread->brief_since_ns = 0;
}

/* Ends what the thread was doing. */
INLINE void change_activity(u32 id, struct thread *thread, enum activity next, u64 now)
{
	u64 since_ns = thread->since_ns, ended = thread->activity;

	thread->activity = next, thread->since_ns = now;
	if (now <= since_ns || ended >= ACTIVITIES)
		return;

	int is_long = now - since_ns >= SHORTEST_SPAN_NS;

	if (!is_long) {
		thread->brief_since_ns = thread->brief_since_ns ?: since_ns;
		thread->brief_ns[ended] += now - since_ns;
	}
	if (thread->brief_since_ns && (is_long || now - thread->brief_since_ns >= BRIEF_SPANS_NS))
		report_brief_spans(id, thread, is_long ? since_ns : now);
	if (is_long)
		report_span(id, thread, ended, since_ns, now);
}

INLINE void note_waking(u32 id, struct thread *thread, void *task)
{
	if (thread->activity != SLEEPING && thread->activity != STOPPED)
		return;
	/* A task that sleeps is frozen where it lies. */
	if (FIELD(u32, task, task_state) & TASK_HALTED)
		thread->activity = STOPPED;
	change_activity(id, thread, is_throttled(task) ? THROTTLED : PREEMPTED, thread->waking_ns);
}

INLINE void note_off_cpu(u32 id, struct thread *thread, void *task, int is_preempted, u64 now)
{
	thread->activity = RUNNING, thread->left_cpu = get_smp_processor_id();
	change_activity(id, thread, activity_off_cpu(task, is_preempted), now);
}

INLINE void note_on_cpu(u32 id, struct thread *thread, u64 now)
{
	/* It was woken on its way out, before it was marked as asleep. */
	if (thread->activity == SLEEPING || thread->activity == RUNNING)
		thread->activity = PREEMPTED;
	change_activity(id, thread, RUNNING, now);
}

/* Reports how long `previous` had this CPU, unless that was under `shortest_ns`, and returns when it got it. */
INLINE u64 note_holder(void *previous, u32 next_id, u64 shortest_ns, u64 now)
{
	u32 zero = 0, previous_id = FIELD(u32, previous, task_thread);
	struct holder *holder = map_lookup_elem(&holders, &zero);
	struct shortcut *shortcut = this_shortcut();

	if (!holder || !shortcut)
		return 0;
	shortcut->reads = shortcut->sends = 0;

	u64 since_ns = holder->since_ns;

	*holder = (struct holder){ now, next_id };
	if (previous_id && since_ns && now - since_ns >= shortest_ns) {
		struct event held = { .ns = now, .since_ns = since_ns, .thread = previous_id };

		describe_task(previous, &held);
		emit(HELD, &held);
	}
	return since_ns;
}

/* The number that `ss -e` shows. */
INLINE u64 inode_of_socket(void *sk)
{
	return FIELD(u64, FIELD(void *, FIELD(void *, FIELD(void *, sk, sk_socket), socket_file), file_inode), inode_number);
}

/* A UDP socket has two queues. Arrivals join the fresh one, and now and then its reader moves them all to the older
 * one (net/ipv4/udp.c). Each has its length after its two ends. */
INLINE u32 fresh_length(void *sk)
{
	return *(volatile u32 *)((char *)sk + settings.at.sk_queue + 16);
}

INLINE u32 older_length(void *sk)
{
	u32 length = 0;

	probe_read_kernel(&length, 4, (char *)sk + settings.at.udp_reader_queue + 16);
	return length;
}

/* What a read has left in its socket. */
struct left {
	u32 older, has_more;
};

/* A busy reader finds its own queue filled, and so leaves alone the cache line that arrivals write. */
INLINE struct left look_after_read(void *sk, int is_tcp)
{
	u32 older = is_tcp ? 0 : older_length(sk);

	return (struct left){ older, older || fresh_length(sk) };
}

/* Only the first to wait can start a stall, so a busy UDP socket's other arrivals need not touch its reader's cache line.
 * Some do, since several CPUs may add theirs at once. */
INLINE int may_start_wait(void *sk, int is_tcp)
{
	u32 length = fresh_length(sk);

	return is_tcp || length <= 2 || length % 32 == 0;
}

INLINE struct queue *watch_queue(u64 key, u32 port)
{
	struct queue *queue = map_lookup_elem(&queues, &key);

	if (queue)
		return queue;
	map_update_elem(&queues, &key, &(struct queue){ .port = port }, ONLY_IF_NEW);
	return map_lookup_elem(&queues, &key);
}

INLINE void note_arrival(struct queue *queue, void *sk, int is_tcp)
{
	/* The kernel discards a datagram with a bad checksum inside a read that we don't see. Nothing waits then after all. */
	if ((queue->ready_ns > queue->read_ns || queue->has_more) && (is_tcp || fresh_length(sk) != 1 || older_length(sk)))
		return;

	/* A spinning reader may have taken the data already. The time is taken first, so that its read is later. */
	u64 now = ktime_get_ns();

	if (fresh_length(sk) || (!is_tcp && older_length(sk)))
		queue->ready_ns = now, queue->has_more = 0;
}

/* Something has waited since `since_ns`, and the current thread, `id`, deals with it now. It is a stall if the thread did
 * nothing else for the port meanwhile. Returns whether it was. */
INLINE int note_progress(u32 id, struct queue *queue, u64 since_ns, u64 now, u8 flags)
{
	if (id == queue->thread && now - queue->progress_ns < PROGRESS_STEP_NS)
		return 0;
	queue->progress_ns = now;

	struct thread *thread = flags & IN_HAND ? map_lookup_elem(&threads, &id) : watch_thread(id);

	if (thread && thread->progress_ns > since_ns)
		since_ns = thread->progress_ns;

	int is_stall = now >= since_ns + SHORTEST_STALL_NS;

	/* Where a late reply is no stall by itself, the next read must still show that others waited. */
	if (thread && !(is_stall && flags & IN_HAND && REPEATS_STALL_AT_READ))
		thread->progress_ns = now;
	else
		queue->progress_ns = 0;
	if (!is_stall)
		return 0;

	/* A thread that is new has no past, and takes over from the last reader. */
	struct event event = { .ns = now, .since_ns = since_ns, .flags = flags, .thread = thread ? id : queue->thread };

	event.flow = queue->port;
	event.buffer = thread ? thread->since_ns : now;
	describe_task(get_current_task_btf(), &event);
	emit(STALL, &event);
	return 1;
}

/* `now` was taken before `left` was looked at. So data that came later has a later `ready_ns`. Up to `skippable` of the next
 * reads may take the shortcut. */
INLINE int note_read(struct queue *queue, void *sk, int is_tcp, struct left left, u32 skippable, u64 now)
{
	u64 ready_ns = queue->ready_ns > queue->read_ns ? queue->ready_ns : now;
	u32 id = current_thread();
	int was_stall = note_progress(id, queue, queue->has_more ? queue->read_ns : ready_ns, now, 0);

	if (queue->thread && id != queue->thread)
		queue->shared_ns = now;
	if (!is_tcp) {
		/* A skipped read must leave data behind, as this one has. */
		u32 skips = left.older > skippable ? skippable : left.older - (left.older != 0);

		if (now - queue->read_ns >= BRISK_NS || now - queue->shared_ns < SOLE_READER_NS)
			skips = 0;
		grant_shortcut(sk, queue, skips, 0);
	}
	queue->read_ns = now, queue->has_more = left.has_more;
	queue->thread = id, queue->process = FIELD(u32, get_current_task_btf(), task_process);
	queue->in_hand = is_tcp ? 1 : queue->in_hand + 1;
	return was_stall;
}

INLINE int note_send(struct queue *queue, void *sk, int is_tcp, u32 replies, u64 now)
{
	u64 last_ns = queue->read_ns > queue->sent_ns ? queue->read_ns : queue->sent_ns;
	int was_stall = 0;

	if (!is_tcp)
		grant_shortcut(sk, queue, 0, queue->in_hand > 2 && now - last_ns < BRISK_NS ? MOST_SKIPPED : 0);
	if (!queue->in_hand)
		return 0;
	/* A timer or an ACK sends in the name of whichever task it interrupts. */
	if (FIELD(u32, get_current_task_btf(), task_process) == queue->process)
		was_stall = note_progress(current_thread(), queue, last_ns, now, IN_HAND);
	queue->sent_ns = now;
	answer(queue, replies);
	return was_stall;
}
