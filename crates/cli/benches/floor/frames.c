/* AF_PACKET, AF_XDP and XDP on eth0. Both ends send one fixed frame, and read none of those that come. */

#include "floor.h"

#include <errno.h>
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/if_link.h>
#include <linux/if_packet.h>
#include <linux/if_xdp.h>
#include <net/if.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { HEADERS = 42, FRAME = 2048, RING = 512, MASK = RING - 1 };

#define LOAD(pointer) __atomic_load_n(pointer, __ATOMIC_ACQUIRE)
#define STORE(pointer, value) __atomic_store_n(pointer, value, __ATOMIC_RELEASE)

/* It is for another host's MAC address, so the kernel's own stack drops it at once. */
static const unsigned char request[FRAME] = { 2, 0, 0, 0, 0, 9, 2, 0, 0, 0, 0, 8, 0x08, 0x00, 0x45 };
static int fd;

static void *map(size_t len, int from, off_t offset)
{
	int flags = from < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
	void *start = mmap(NULL, len, PROT_READ | PROT_WRITE, flags | MAP_POPULATE, from, offset);

	must(start == MAP_FAILED ? -1 : 0, "mmap");
	return start;
}

/* AF_PACKET */

static char *rx_slots, *tx_slots;
static unsigned rx_head, tx_head;

static void open_packet(void)
{
	struct tpacket_req ring = { 1 << 16, RING * FRAME >> 16, FRAME, RING };
	struct sockaddr_ll address = { .sll_family = AF_PACKET, .sll_protocol = htons(ETH_P_IP) };
	int version = TPACKET_V2, on = 1;

	fd = must(socket(AF_PACKET, SOCK_RAW, 0), "socket");
	must(setsockopt(fd, SOL_PACKET, PACKET_VERSION, &version, sizeof(version)), "version");
	must(setsockopt(fd, SOL_PACKET, PACKET_QDISC_BYPASS, &on, sizeof(on)), "bypass");
	must(setsockopt(fd, SOL_PACKET, PACKET_RX_RING, &ring, sizeof(ring)), "ring");
	must(setsockopt(fd, SOL_PACKET, PACKET_TX_RING, &ring, sizeof(ring)), "ring");
	rx_slots = map(2 * RING * FRAME, fd, 0);
	tx_slots = rx_slots + RING * FRAME;
	address.sll_ifindex = if_nametoindex("eth0");
	must(bind(fd, (struct sockaddr *)&address, sizeof(address)), "bind");
}

static int send_packets(int count)
{
	int queued = 0;

	for (; queued < count; queued++, tx_head++) {
		struct tpacket2_hdr *slot = (void *)(tx_slots + (tx_head & MASK) * FRAME);

		if (LOAD(&slot->tp_status) != TP_STATUS_AVAILABLE)
			break;
		slot->tp_len = HEADERS + settings.size;
		memcpy((char *)slot + TPACKET_ALIGN(sizeof(*slot)), request, slot->tp_len);
		STORE(&slot->tp_status, TP_STATUS_SEND_REQUEST);
	}
	send(fd, NULL, 0, MSG_DONTWAIT);
	return queued;
}

static int receive_packets(void)
{
	int count = 0;

	for (; count < BATCH; count++, rx_head++) {
		struct tpacket2_hdr *slot = (void *)(rx_slots + (rx_head & MASK) * FRAME);

		if (!(LOAD(&slot->tp_status) & TP_STATUS_USER))
			break;
		STORE(&slot->tp_status, TP_STATUS_KERNEL);
	}
	return count;
}

static void serve_packets(void)
{
	for (;;)
		for (int owed = receive_packets(); owed;)
			owed -= send_packets(owed);
}

/* XDP */

static int bpf(int command, union bpf_attr attributes)
{
	int result;

	/* The verifier gives up if a signal comes, and a round stops us many times a second. */
	do
		result = syscall(SYS_bpf, command, &attributes, sizeof(attributes));
	while (result < 0 && errno == EAGAIN);
	return must(result, "bpf");
}

static void attach(const struct bpf_insn *program, int len, int mode)
{
	static union bpf_attr load, link;

	load.prog_type = BPF_PROG_TYPE_XDP;
	load.insns = (unsigned long)program;
	load.insn_cnt = len;
	load.license = (unsigned long)"MIT";
	link.link_create.prog_fd = bpf(BPF_PROG_LOAD, load);
	link.link_create.target_ifindex = if_nametoindex("eth0");
	link.link_create.attach_type = BPF_XDP;
	link.link_create.flags = mode;
	bpf(BPF_LINK_CREATE, link);
}

static void reflect(int mode)
{
	const struct bpf_insn program[] = {
		{ .code = BPF_ALU64 | BPF_MOV | BPF_K, .dst_reg = 0, .imm = XDP_TX },
		{ .code = BPF_JMP | BPF_EXIT },
	};

	attach(program, 2, mode);
}

static void redirect(int mode)
{
	static union bpf_attr create, update;
	int queue = 0;

	create.map_type = BPF_MAP_TYPE_XSKMAP;
	create.key_size = create.value_size = 4;
	create.max_entries = 1;
	update.map_fd = bpf(BPF_MAP_CREATE, create);
	update.key = (unsigned long)&queue;
	update.value = (unsigned long)&fd;
	bpf(BPF_MAP_UPDATE_ELEM, update);
	const struct bpf_insn program[] = {
		{ .code = BPF_LD | BPF_DW | BPF_IMM, .dst_reg = 1, .src_reg = BPF_PSEUDO_MAP_FD, .imm = update.map_fd },
		{ 0 },
		{ .code = BPF_ALU64 | BPF_MOV | BPF_K, .dst_reg = 2, .imm = queue },
		{ .code = BPF_ALU64 | BPF_MOV | BPF_K, .dst_reg = 3, .imm = XDP_PASS },
		{ .code = BPF_JMP | BPF_CALL, .imm = BPF_FUNC_redirect_map },
		{ .code = BPF_JMP | BPF_EXIT },
	};

	attach(program, 6, mode);
}

/* AF_XDP */

struct ring {
	unsigned *producer, *consumer;
	void *entries;
};

static struct ring rx, tx, fill, completion;

static struct ring map_ring(int option, const struct xdp_ring_offset *offsets, off_t page)
{
	int is_of_frames = option == XDP_RX_RING || option == XDP_TX_RING;
	char *start = map(offsets->desc + RING * (is_of_frames ? sizeof(struct xdp_desc) : sizeof(__u64)), fd, page);

	return (struct ring){ (void *)(start + offsets->producer), (void *)(start + offsets->consumer), start + offsets->desc };
}

/* The first frames are for receiving. The last holds the request, which every descriptor sends. */
static void open_xsk(int mode)
{
	char *frames = map((RING + 2) * FRAME, -1, 0);
	struct xdp_umem_reg memory = { .addr = (unsigned long)frames, .len = (RING + 2) * FRAME, .chunk_size = FRAME };
	struct sockaddr_xdp address = { .sxdp_family = AF_XDP, .sxdp_flags = XDP_COPY, .sxdp_ifindex = if_nametoindex("eth0") };
	struct xdp_mmap_offsets offsets;
	socklen_t offsets_len = sizeof(offsets);
	int options[] = { XDP_RX_RING, XDP_TX_RING, XDP_UMEM_FILL_RING, XDP_UMEM_COMPLETION_RING }, size = RING, room = 4 << 20;

	fd = must(socket(AF_XDP, SOCK_RAW, 0), "socket");
	must(setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &room, sizeof(room)), "buffer");
	must(setsockopt(fd, SOL_XDP, XDP_UMEM_REG, &memory, sizeof(memory)), "frames");
	for (int i = 0; i < 4; i++)
		must(setsockopt(fd, SOL_XDP, options[i], &size, sizeof(size)), "ring");
	must(getsockopt(fd, SOL_XDP, XDP_MMAP_OFFSETS, &offsets, &offsets_len), "offsets");
	rx = map_ring(XDP_RX_RING, &offsets.rx, XDP_PGOFF_RX_RING);
	tx = map_ring(XDP_TX_RING, &offsets.tx, XDP_PGOFF_TX_RING);
	fill = map_ring(XDP_UMEM_FILL_RING, &offsets.fr, XDP_UMEM_PGOFF_FILL_RING);
	completion = map_ring(XDP_UMEM_COMPLETION_RING, &offsets.cr, XDP_UMEM_PGOFF_COMPLETION_RING);
	memcpy(frames + RING * FRAME, request, FRAME);
	for (int i = 0; i < RING; i++) {
		((__u64 *)fill.entries)[i] = i * FRAME;
		((struct xdp_desc *)tx.entries)[i] = (struct xdp_desc){ RING * FRAME, HEADERS + settings.size, 0 };
	}
	STORE(fill.producer, RING);
	must(bind(fd, (struct sockaddr *)&address, sizeof(address)), "bind");
	redirect(mode);
}

static int send_frames(int count)
{
	STORE(tx.producer, *tx.producer + count);
	while (LOAD(tx.consumer) != *tx.producer) {
		STORE(completion.consumer, LOAD(completion.producer));
		sendto(fd, NULL, 0, MSG_DONTWAIT, NULL, 0);
	}
	return count;
}

static int receive_frames(void)
{
	unsigned first = *rx.consumer, count = LOAD(rx.producer) - first;

	if (!count)
		return 0;
	for (unsigned i = 0; i < count; i++) {
		struct xdp_desc *frame = (struct xdp_desc *)rx.entries + ((first + i) & MASK);

		((__u64 *)fill.entries)[(*fill.producer + i) & MASK] = frame->addr;
	}
	STORE(rx.consumer, first + count);
	STORE(fill.producer, *fill.producer + count);
	return count;
}

static void serve_frames(void)
{
	for (int count;;)
		if ((count = receive_frames()))
			send_frames(count);
}

static void open_generic_xsk(void)
{
	open_xsk(XDP_FLAGS_SKB_MODE);
}

static void open_native_xsk(void)
{
	open_xsk(XDP_FLAGS_DRV_MODE);
}

static void open_generic_xdp(void)
{
	reflect(XDP_FLAGS_SKB_MODE);
}

static void open_native_xdp(void)
{
	reflect(XDP_FLAGS_DRV_MODE);
}

static void rest(void)
{
	for (;;)
		pause();
}

const struct datapath af_packet = { "af-packet", open_packet, serve_packets, send_packets, receive_packets };
const struct datapath af_xdp = { "af-xdp", open_generic_xsk, serve_frames, send_frames, receive_frames };
const struct datapath af_xdp_native = { "af-xdp-native", open_native_xsk, serve_frames, send_frames, receive_frames };
const struct datapath xdp = { "xdp", open_generic_xdp, rest, NULL, NULL };
const struct datapath xdp_native = { "xdp-native", open_native_xdp, rest, NULL, NULL };
