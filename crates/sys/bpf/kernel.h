/* The few kernel and protocol definitions that our programs need.
 * It includes no system header, so the objects depend on nothing but the compiler. Little-endian only. */

#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define BE16(value) __builtin_bswap16(value)
#define BE32(value) __builtin_bswap32(value)

/* From include/uapi/linux/bpf.h. */
enum xdp_action { XDP_DROP = 1, XDP_PASS = 2, XDP_TX = 3 };
enum map_type { MAP_HASH = 1, MAP_ARRAY = 2, MAP_PERCPU_ARRAY = 6, MAP_LRU_HASH = 9, MAP_XSKMAP = 17 };

struct xdp_md {
	u32 data, data_end, data_meta, ingress_ifindex, rx_queue_index;
};

struct map {
	u32 type, key_size, value_size, max_entries, flags;
};

static void *(*const map_lookup_elem)(void *map, const void *key) = (void *)1;

struct ethernet {
	u16 destination[3], source[3], type;
};

struct ipv4 {
	u8 version_and_length, tos;
	u16 length, id, fragment;
	u8 ttl, protocol;
	u16 checksum;
	u32 source, destination;
};

struct ipv6 {
	u32 version_class_label;
	u16 payload_length;
	u8 next_header, hop_limit;
	u32 source[4], destination[4];
};

struct udp {
	u16 source, destination, length, checksum;
};

enum {
	TYPE_IPV4 = 0x0800,
	TYPE_IPV6 = 0x86dd,
	TYPE_VLAN = 0x8100,
	TYPE_OUTER_VLAN = 0x88a8,
	PROTOCOL_UDP = 17,
	IPV4_WITHOUT_OPTIONS = 0x45,
	/* "More fragments", and the offset. */
	FRAGMENT_BITS = 0x3fff,
	MAX_TAGS = 2,
};
