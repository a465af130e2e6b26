/* Times a fair sample of the requests for watch.c: from arrival to read, and from there to the reply. */

#pragma once

#include "watch.h"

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
