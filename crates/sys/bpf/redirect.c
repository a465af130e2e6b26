/* Hands our packets to the AF_XDP socket of the queue that they arrived on. */

#include "ours.h"

static long (*const redirect_map)(void *map, u64 key, u64 otherwise) = (void *)51;

struct map sockets SECTION("maps") = { MAP_XSKMAP, 4, 4, 1, 0 };

SECTION("xdp") int redirect(struct xdp_md *context)
{
	struct packet packet;

	return find_ours(context, &packet) ? redirect_map(&sockets, context->rx_queue_index, XDP_PASS) : XDP_PASS;
}
