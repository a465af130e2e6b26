/* Finds a server's stalls over the whole time, and reports enough of what its threads and the CPUs did to explain them.
 * src/trace/stalls.rs has the same structures. */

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

/* A UDP socket or a TCP connection. */
struct queue {
	/* The first arrival since the last read, if it is later than that read. */
	u64 ready_ns;
	u64 read_ns, sent_ns;
	/* The last reader, and whether it left data behind. */
	u32 thread, process, has_more;
	/* Reads that no send has followed. */
	u32 in_hand;
};

struct map threads SECTION("maps") = { MAP_LRU_HASH, 4, sizeof(struct thread), 1 << 14, 0 };
struct map queues SECTION("maps") = { MAP_LRU_HASH, 8, sizeof(struct queue), 1 << 16, 0 };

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

INLINE struct queue *watch_queue(u64 key)
{
	struct queue *queue = map_lookup_elem(&queues, &key), blank = {};

	if (queue)
		return queue;
	map_update_elem(&queues, &key, &blank, ONLY_IF_NEW);
	return map_lookup_elem(&queues, &key);
}

/* Something has waited since `since_ns`, and the current thread, `id`, deals with it now. It is a stall if the thread did
 * nothing else for the port meanwhile. */
INLINE void note_progress(u32 id, struct thread *thread, struct queue *queue, u64 since_ns, u64 now, u8 flags)
{
	if (thread) {
		since_ns = since_ns > thread->progress_ns ? since_ns : thread->progress_ns;
		thread->progress_ns = now;
	}
	if (now < since_ns + SHORTEST_STALL_NS)
		return;

	/* A thread that is new has no past, and takes over from the last reader. */
	struct event event = { .ns = now, .since_ns = since_ns, .flags = flags, .thread = thread ? id : queue->thread };

	event.buffer = thread ? thread->since_ns : now;
	describe_task(get_current_task_btf(), &event);
	emit(STALL, &event);
}

/* `now` was taken before `has_more` was looked at. So data that came later has a later `ready_ns`. */
INLINE void note_read(struct queue *queue, int has_more, u64 now)
{
	u64 ready_ns = queue->ready_ns > queue->read_ns ? queue->ready_ns : now;
	u32 id = current_thread();

	note_progress(id, watch_thread(id), queue, queue->has_more ? queue->read_ns : ready_ns, now, 0);
	queue->read_ns = now, queue->has_more = has_more;
	queue->thread = id, queue->process = FIELD(u32, get_current_task_btf(), task_process);
	queue->in_hand = settings.protocol == PROTOCOL_TCP ? 1 : queue->in_hand + 1;
}

INLINE void note_send(u64 key, u32 replies)
{
	struct queue *queue = map_lookup_elem(&queues, &key);

	if (!queue || !queue->in_hand)
		return;

	u64 now = ktime_get_ns(), last_ns = queue->read_ns > queue->sent_ns ? queue->read_ns : queue->sent_ns;
	u32 id = current_thread();

	/* A timer or an ACK sends in the name of whichever task it interrupts. */
	if (FIELD(u32, get_current_task_btf(), task_process) == queue->process)
		note_progress(id, map_lookup_elem(&threads, &id), queue, last_ns, now, IN_HAND);
	queue->sent_ns = now;
	queue->in_hand -= replies < queue->in_hand ? replies : queue->in_hand;
}
