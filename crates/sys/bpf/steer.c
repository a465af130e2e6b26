/* Gives each packet to the SO_REUSEPORT socket of the CPU that it arrived on. */

#include "kernel.h"

static u32 (*const get_smp_processor_id)(void) = (void *)8;
static long (*const sk_select_reuseport)(void *context, void *map, void *key, u64 flags) = (void *)82;

enum { MAP_REUSEPORT_SOCKARRAY = 20, SK_PASS = 1 };

struct map sockets SECTION("maps") = { MAP_REUSEPORT_SOCKARRAY, 4, 8, 1, 0 };
struct map socket_of_cpu SECTION("maps") = { MAP_HASH, 4, 4, 1, 0 };

char object_license[] SECTION("license") = "MIT OR Apache-2.0";

/* If it selects none, as when that socket has been closed, the kernel goes by the hash. */
SECTION("xdp") int steer(void *context)
{
	u32 cpu = get_smp_processor_id(), *index = map_lookup_elem(&socket_of_cpu, &cpu);

	if (index)
		sk_select_reuseport(context, &sockets, index, 0);
	return SK_PASS;
}
