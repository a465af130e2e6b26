/* The rings that carry events to src/trace/rings.rs. Include it after defining `settings`, `control` and RING_SLOTS. */

#pragma once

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

/* CPUs share a ring only where there are more than this many, so that its lines seldom move between them.
 * Each CPU that is between the test for room and its claim may overshoot by one, hence the spare slots.
 * Messages leave room for what threads and CPUs do, and that leaves room for stalls. */
enum { RINGS = 8, SLOTS = RING_SLOTS, SPARE_SLOTS = SLOTS / 32, STALL_SLOTS = SLOTS / 64, ACTIVITY_SLOTS = 3 * SLOTS / 16 };

struct ring {
	u64 written, read;
	char apart[112];
};

struct map rings SECTION("maps") = { MAP_ARRAY, 4, sizeof(struct ring), RINGS, MAPPABLE };
struct map events SECTION("maps") = { MAP_ARRAY, 4, sizeof(struct event), RINGS * SLOTS, MAPPABLE };

INLINE void emit(enum point point, struct event *event)
{
	u64 ns = event->ns ?: ktime_get_ns();
	u32 cpu = get_smp_processor_id(), index = cpu % RINGS;
	u32 room = SLOTS - SPARE_SLOTS - (point < STALL ? STALL_SLOTS : 0) - (point < HELD ? ACTIVITY_SLOTS : 0);
	struct ring *ring = map_lookup_elem(&rings, &index);

	if (!ring || ring->written - ring->read >= room) {
		control.is_paused = 1;
		return;
	}
	index = index * SLOTS + __sync_fetch_and_add(&ring->written, 1) % SLOTS;

	struct event *slot = map_lookup_elem(&events, &index);

	if (!slot)
		return;
	event->point = point, event->cpu = cpu, event->ns = 0;
	*slot = *event;
	/* The time tells the reader that the rest is there. */
	__asm__ volatile("" ::: "memory");
	if (settings.keeps_store_order)
		slot->ns = ns;
	else
		__sync_lock_test_and_set(&slot->ns, ns);
}

/* A call costs more than these loads, and the kernel inlines this one. */
INLINE u32 current_thread(void)
{
	return FIELD(u32, get_current_task_btf(), task_thread);
}

INLINE void describe_task(void *task, struct event *event)
{
	event->process = FIELD(u32, task, task_process);
	probe_read_kernel(event->name, sizeof(event->name), (char *)task + settings.at.task_name);
}
