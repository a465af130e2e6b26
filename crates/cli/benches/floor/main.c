/* floor DATAPATH ADDRESS PORT spin|block SIZE [SECONDS FLOWS WINDOW]
 *
 * With the last three it is the client. */

#include "floor.h"

#include <arpa/inet.h>
#include <time.h>
#include <unistd.h>

enum { WARM_UP_NS = 400000000, STEP_NS = 10, STEPS = 100000 };

struct settings settings;
static unsigned round_trips[STEPS];

static long now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000L + now.tv_nsec;
}

static long median_ns(long count)
{
	long step = 0;

	for (long seen = 0; step < STEPS - 1 && (seen += round_trips[step]) < count / 2;)
		step++;
	return step * STEP_NS + STEP_NS / 2;
}

static long ping(const struct datapath *path, long end_ns)
{
	long count = 0, sent_ns;

	memset(round_trips, 0, sizeof(round_trips));
	for (; (sent_ns = now_ns()) < end_ns; count++) {
		path->send(1);
		while (!path->receive()) {
		}
		long step = (now_ns() - sent_ns) / STEP_NS;

		round_trips[step < STEPS ? step : STEPS - 1]++;
	}
	return count;
}

static long load(const struct datapath *path, long end_ns)
{
	static int in_flight;
	long count = 0;

	for (int turn = 0; turn % 16 || now_ns() < end_ns; turn++) {
		int room = settings.window - in_flight;

		if (room)
			in_flight += path->send(room < BATCH ? room : BATCH);
		int replies = path->receive();

		in_flight -= replies;
		count += replies;
	}
	return count;
}

static void measure(const struct datapath *path, int seconds)
{
	long (*run)(const struct datapath *, long) = settings.window == 1 ? ping : load;

	/* A lost packet would hold it up for ever. */
	alarm(seconds + 10);
	run(path, now_ns() + WARM_UP_NS);
	long start_ns = now_ns();
	long count = run(path, start_ns + seconds * 1000000000L);

	printf("p50_ns %ld per_s %.0f received %ld\n", median_ns(count), 1e9 * count / (now_ns() - start_ns), count);
}

int main(int count, char **words)
{
	const struct datapath *all[] = { &udp, &udp_trains, &tcp, &af_packet, &af_xdp, &af_xdp_native, &xdp, &xdp_native };
	const struct datapath *path = NULL;

	for (unsigned i = 0; count > 5 && i < sizeof(all) / sizeof(*all); i++)
		if (!strcmp(all[i]->name, words[1]))
			path = all[i];
	if (!path || (count != 6 && count != 9))
		return 2;
	settings = (struct settings){
		.is_server = count == 6,
		.server = { AF_INET, htons(atoi(words[3])), { inet_addr(words[2]) }, { 0 } },
		.spins = !strcmp(words[4], "spin"),
		.size = atoi(words[5]),
		.flows = count == 9 ? atoi(words[7]) : 1,
		.window = count == 9 ? atoi(words[8]) : 0,
	};
	path->open();
	if (settings.is_server) {
		printf("listening on %s\n", words[2]);
		fflush(stdout);
		path->serve();
	}
	measure(path, atoi(words[6]));
	return 0;
}
