/* What `steer` must know of a server and can't ask it: whose program its sockets have, and which thread reads which.
 * src/trace/inspect.rs runs these. */

#include "kernel.h"

/* In the order of FIELDS in src/trace/inspect.rs. */
struct offsets {
	u32 task_files, files_table, table_files, file_inode, inode_in_socket, inode_number, socket_sk, sk_socket;
	u32 sk_group, group_program, program_aux, aux_name;
};

const volatile struct {
	struct offsets at;
	/* Our PID namespace, or zeros for the kernel's own. */
	u32 pid_device, pid_inode;
} settings SECTION(".rodata");

char licence[] SECTION("license") = "Dual MIT/GPL";

static long (*const map_update_elem)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static u64 (*const get_current_pid_tgid)(void) = (void *)14;
static const char *(*const get_current_task)(void) = (void *)35;
static long (*const probe_read_kernel)(void *to, u32 size, const void *from) = (void *)113;
static long (*const get_ns_current_pid_tgid)(u64 device, u64 inode, void *ids, u32 size) = (void *)120;

enum owner { UNREADABLE, NOBODY, SHORTWIRE, OTHER };

struct reader {
	u32 inode, thread;
};

/* The inodes of the sockets to watch. */
struct map watched SECTION("maps") = { MAP_HASH, 4, 1, 1, 0 };
struct map readers SECTION("maps") = { MAP_HASH, sizeof(struct reader), 1, 1 << 14, 0 };

/* Null if it can't be read. */
INLINE const char *pointer_at(const char *object, u32 offset)
{
	const char *pointer = 0;

	if (object)
		probe_read_kernel(&pointer, sizeof(pointer), object + offset);
	return pointer;
}

/* Run by hand, with a descriptor of the calling process that leads to a socket. */
SECTION("raw_tp/program_owner") int program_owner(u64 *arguments)
{
	const char *table = pointer_at(pointer_at(get_current_task(), settings.at.task_files), settings.at.files_table);
	const char *file = pointer_at(pointer_at(table, settings.at.table_files), arguments[0] * sizeof(void *));
	const char *inode = pointer_at(file, settings.at.file_inode);
	const char *sk = inode ? pointer_at(inode - settings.at.inode_in_socket, settings.at.socket_sk) : 0;

	if (!sk)
		return UNREADABLE;

	const char *program = pointer_at(pointer_at(sk, settings.at.sk_group), settings.at.group_program);
	u64 name[2];

	if (!program)
		return NOBODY;
	if (probe_read_kernel(name, sizeof(name), pointer_at(program, settings.at.program_aux) + settings.at.aux_name))
		return UNREADABLE;
	/* "shortwire", which is the name of every program that any release has loaded. */
	return name[0] == 0x72697774726f6873 && name[1] == 'e' ? SHORTWIRE : OTHER;
}

SECTION("tp_btf/sock_recv_length") int sock_recv_length(u64 *arguments)
{
	const char *socket = pointer_at((const char *)arguments[0], settings.at.sk_socket);
	struct reader reader = {};
	u32 ids[2] = {};
	u8 seen = 1;

	if (!socket)
		return 0;
	probe_read_kernel(&reader.inode, 4, socket + settings.at.inode_in_socket + settings.at.inode_number);
	if (!map_lookup_elem(&watched, &reader.inode))
		return 0;
	if (settings.pid_inode)
		get_ns_current_pid_tgid(settings.pid_device, settings.pid_inode, ids, sizeof(ids));
	else
		ids[0] = get_current_pid_tgid();
	reader.thread = ids[0];
	if (reader.thread && !map_lookup_elem(&readers, &reader))
		map_update_elem(&readers, &reader, &seen, 0);
	return 0;
}
