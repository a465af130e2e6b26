/* A seeded script of socket calls that prints every result. It must print the same under accelerate.
 *
 * Usage: calls SEED STEPS PEER_NAMESPACE. It holds both ends, so that it knows what is queued. */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/udp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define MUST(call) ((call) < 0 ? (perror(#call), exit(1)) : (void)0)
#define PICK(...) ((int[]){ __VA_ARGS__ })[below(COUNT(((int[]){ __VA_ARGS__ })))]

enum { FIRST_PORT = 7000, FENCE_PORT = 6999, PEER_PORT = 8000, CLOSED_PORT = 9, BATCH = 4, MOST_QUEUED = 12 };

struct address {
	struct sockaddr_storage bytes;
	socklen_t len;
};

struct subject {
	/* As it is bound, as its peer sees it, its peer, and its peer as it sees that. */
	const char *bound, *seen, *peer_bound, *peer_seen;
	int is_connected;
	int fd, peer, port, queued, is_nonblocking;
	struct address to_it, to_peer;
};

static struct subject subjects[] = {
	{ "0.0.0.0", "198.18.1.2", "198.18.1.1", "198.18.1.1", 0 },
	{ "198.18.1.2", "198.18.1.2", "198.18.1.1", "198.18.1.1", 0 },
	{ "0.0.0.0", "198.18.1.2", "198.18.1.1", "198.18.1.1", 1 },
	{ "::", "2001:2:0:1::2", "2001:2:0:1::1", "2001:2:0:1::1", 0 },
	{ "2001:2:0:1::2", "2001:2:0:1::2", "2001:2:0:1::1", "2001:2:0:1::1", 1 },
	{ "::", "198.18.1.2", "198.18.1.1", "::ffff:198.18.1.1", 0 },
};

static unsigned long long state;
static int fence, stranger, level_set, edge_set;
static char payload[70000];

static int below(int limit)
{
	state = state * 6364136223846793005ULL + 1442695040888963407ULL;
	return (state >> 33) % limit;
}

static struct address address(const char *ip, int port)
{
	struct address made = { .len = sizeof(struct sockaddr_in) };
	struct sockaddr_in *v4 = (void *)&made.bytes;
	struct sockaddr_in6 *v6 = (void *)&made.bytes;

	v4->sin_port = htons(port);
	if (inet_pton(v4->sin_family = AF_INET, ip, &v4->sin_addr) != 1) {
		inet_pton(v6->sin6_family = AF_INET6, ip, &v6->sin6_addr);
		made.len = sizeof(*v6);
	}
	return made;
}

static void set(int fd, int level, int name, int value)
{
	printf(" set %d", setsockopt(fd, level, name, &value, sizeof(value)));
}

static void set_timeout(int fd, int micros)
{
	struct timeval time = { micros / 1000000, micros % 1000000 };

	MUST(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof(time)));
}

static int bound(const char *ip, int port)
{
	struct address at = address(ip, port);
	int fd = socket(at.bytes.ss_family, SOCK_DGRAM, 0);

	MUST(bind(fd, (void *)&at.bytes, at.len));
	return fd;
}

static long result(long value)
{
	printf(" = %ld %s", value, value < 0 ? strerror(errno) : "");
	return value;
}

static void show(const void *bytes, long len, long room)
{
	unsigned hash = 0;

	for (long i = 0; i < len && i < room; i++)
		hash = hash * 31 + ((const unsigned char *)bytes)[i];
	printf(" [%ld %x]", len, hash);
}

static void show_message(struct msghdr *message, long len, const char *data, long room)
{
	show(data, len, room);
	show(message->msg_name, message->msg_namelen, 28);
	printf(" flags %x control %zu", message->msg_flags, message->msg_controllen);
	for (struct cmsghdr *each = CMSG_FIRSTHDR(message); each; each = CMSG_NXTHDR(message, each)) {
		long size = each->cmsg_len - CMSG_LEN(0);

		printf(" %d/%d", each->cmsg_level, each->cmsg_type);
		if (each->cmsg_level != SOL_SOCKET)
			show(CMSG_DATA(each), size, size);
		else if (size == sizeof(struct timespec))
			printf(" recent %d", labs(time(NULL) - ((struct timespec *)CMSG_DATA(each))->tv_sec) < 20);
	}
}

/* What was sent before has arrived once this has, since there is one queue. */
static void await_arrival(void)
{
	struct address to = address("198.18.1.2", FENCE_PORT);

	for (int i = 0; i < 2; i++) {
		MUST(sendto(stranger, "", 0, 0, (void *)&to.bytes, to.len));
		MUST(recv(fence, NULL, 0, 0));
	}
}

static void arrive(struct subject *it, int len)
{
	MUST(sendto(it->peer, payload + below(100), len, 0, (void *)&it->to_it.bytes, it->to_it.len));
	await_arrival();
	it->queued++;
}

static void drain(struct subject *it)
{
	char data[4000];

	for (; it->queued > 0; it->queued--)
		show(data, recv(it->fd, data, sizeof(data), MSG_DONTWAIT), sizeof(data));
}

static void receive(struct subject *it)
{
	char data[BATCH][2048] = {}, control[BATCH][256] = {};
	struct sockaddr_storage names[BATCH] = {};
	struct iovec parts[BATCH][2];
	struct mmsghdr messages[BATCH];
	int flags = PICK(0, 0, 0, MSG_PEEK, MSG_TRUNC, MSG_PEEK | MSG_TRUNC) | PICK(0, MSG_DONTWAIT);
	int room = PICK(1, 30, 2000, 2000), call = below(6), count = 1 + below(BATCH);
	long got;

	for (int i = 0; i < BATCH; i++) {
		int first = below(room + 1);

		parts[i][0] = (struct iovec){ data[i], first };
		parts[i][1] = (struct iovec){ data[i] + first, room - first };
		messages[i].msg_hdr = (struct msghdr){ &names[i], PICK(4, 128, 128), parts[i], 2, control[i], PICK(0, 20, 40, 256, 256), 0 };
	}
	struct msghdr *message = &messages[0].msg_hdr;

	printf("receive %d flags %x", call, flags);
	set_timeout(it->fd, it->queued ? 0 : 1);
	if (call == 0) {
		show(data[0], got = result(recv(it->fd, data[0], room, flags)), room);
	} else if (call == 1) {
		show(data[0], got = result(recvfrom(it->fd, data[0], room, flags, (void *)names, &message->msg_namelen)), room);
		show(names, message->msg_namelen, 28);
	} else if (call == 2 || call == 3) {
		flags = 0;
		show(data[0], got = result(call == 2 ? read(it->fd, data[0], room) : readv(it->fd, parts[0], 2)), room);
	} else if (call == 4) {
		if ((got = result(recvmsg(it->fd, message, flags))) >= 0)
			show_message(message, got, data[0], room);
	} else {
		got = result(recvmmsg(it->fd, messages, count, flags | MSG_WAITFORONE, NULL));
		for (int i = 0; i < got; i++)
			show_message(&messages[i].msg_hdr, messages[i].msg_len, data[i], room);
	}
	if (got >= 0 && !(flags & MSG_PEEK))
		it->queued -= call == 5 ? got : 1;
	set_timeout(it->fd, 0);
}

static void show_at_peer(struct subject *it, int count)
{
	for (int i = 0; i < count; i++) {
		char data[4000], control[256] = {};
		struct sockaddr_storage name = {};
		struct iovec part = { data, sizeof(data) };
		struct msghdr message = { &name, sizeof(name), &part, 1, control, sizeof(control), 0 };

		show_message(&message, result(recvmsg(it->peer, &message, 0)), data, sizeof(data));
	}
}

/* Gives the message one control message, and returns the datagrams that it then makes. */
static int add_control(struct subject *it, struct msghdr *message, int len)
{
	struct in_pktinfo source = { .ipi_spec_dst = { inet_addr(PICK(0, 0, 1) ? "198.18.1.99" : "198.18.1.2") } };
	int is_v6 = it->to_it.bytes.ss_family == AF_INET6, level = is_v6 ? SOL_IPV6 : SOL_IP;
	int number = PICK(1, 40, 255, 300), kind = below(5);
	unsigned short segment = 100;
	struct { int level, type; void *data; size_t size; } choices[] = {
		{ level, is_v6 ? IPV6_TCLASS : IP_TOS, &number, sizeof(number) },
		{ level, is_v6 ? IPV6_HOPLIMIT : IP_TTL, &number, sizeof(number) },
		{ SOL_IP, IP_PKTINFO, &source, sizeof(source) },
		{ SOL_UDP, UDP_SEGMENT, &segment, sizeof(segment) },
	};
	struct cmsghdr *control = message->msg_control;

	if (kind == COUNT(choices))
		return 1;
	*control = (struct cmsghdr){ CMSG_LEN(choices[kind].size), choices[kind].level, choices[kind].type };
	memcpy(CMSG_DATA(control), choices[kind].data, choices[kind].size);
	message->msg_controllen = CMSG_SPACE(choices[kind].size);
	return kind == 3 && len > segment ? (len + segment - 1) / segment : 1;
}

static void transmit(struct subject *it)
{
	int len = PICK(0, 1, 33, 33, 500, 1232, 1233, 1472, 1473, 3000, 66000), call = below(6), datagrams = 1;
	char *data = payload + below(100);
	struct cmsghdr control[8] = {};
	struct iovec parts[2] = { { data, len / 3 }, { data + len / 3, len - len / 3 } };
	struct msghdr message = { &it->to_peer.bytes, it->to_peer.len, parts, 2, control, 0, 0 };
	struct mmsghdr messages[BATCH] = { { message }, { message }, { message }, { message } };
	long sent;

	printf("send %d of %d", call, len);
	if (call == 0) {
		sent = send(it->fd, data, len, 0);
	} else if (call == 1) {
		sent = write(it->fd, data, len);
	} else if (call == 2) {
		sent = writev(it->fd, parts, 2);
		datagrams = len > 0;
	} else if (call == 3) {
		sent = sendto(it->fd, data, len, PICK(0, MSG_DONTWAIT, MSG_CONFIRM), message.msg_name, message.msg_namelen);
	} else if (call == 4) {
		datagrams = add_control(it, &message, len);
		sent = sendmsg(it->fd, &message, 0);
	} else {
		sent = datagrams = sendmmsg(it->fd, messages, 1 + below(BATCH), 0);
	}
	if (result(sent) >= 0)
		show_at_peer(it, datagrams);
}

static void wait_for(struct subject *it)
{
	struct pollfd list[] = { { it->fd, PICK(POLLIN, POLLIN | POLLOUT, POLLRDNORM) }, { fence, POLLIN }, { -1, POLLIN } };
	struct epoll_event events[2 * COUNT(subjects)];
	struct timespec moment = { 0, 1000 };
	int call = below(7), count = 1 + below(3), ready = 0;
	fd_set readable, writable;

	FD_ZERO(&readable);
	FD_ZERO(&writable);
	FD_SET(it->fd, &readable), FD_SET(fence, &readable), FD_SET(below(2) ? it->fd : fence, &writable);
	printf("wait %d", call);
	if (call < 2) {
		result(call ? poll(list, count, 0) : ppoll(list, count, &moment, NULL));
		printf(" %x %x %x", list[0].revents, list[1].revents, list[2].revents);
	} else if (call < 4) {
		result(call == 2 ? select(64, &readable, &writable, NULL, &(struct timeval){}) : pselect(64, &readable, NULL, NULL, &moment, NULL));
		printf(" %d %d", FD_ISSET(it->fd, &readable), FD_ISSET(fence, &readable));
	} else if (call < 6) {
		for (int i = result(epoll_wait(call == 4 ? level_set : edge_set, events, COUNT(events), 0)); i-- > 0;)
			ready |= events[i].events << events[i].data.u32;
		printf(" %x", ready);
	} else {
		result(ioctl(it->fd, FIONREAD, &ready));
		printf(" %d", ready);
	}
}

static void watch(struct subject *it, int operation)
{
	struct epoll_event event = { EPOLLIN, { .u32 = it - subjects } };

	MUST(epoll_ctl(level_set, operation, it->fd, &event));
	event.events |= EPOLLET;
	MUST(epoll_ctl(edge_set, operation, it->fd, &event));
}

static void change_option(struct subject *it)
{
	const int options[][3] = {
		{ SOL_IP, IP_PKTINFO, 1 }, { SOL_IP, IP_RECVTOS, 1 }, { SOL_IP, IP_RECVTTL, 1 }, { SOL_IP, IP_TOS, 0x28 },
		{ SOL_IP, IP_TTL, 7 }, { SOL_IPV6, IPV6_RECVPKTINFO, 1 }, { SOL_IPV6, IPV6_RECVTCLASS, 1 },
		{ SOL_IPV6, IPV6_RECVHOPLIMIT, 1 }, { SOL_IPV6, IPV6_TCLASS, 0x28 }, { SOL_IPV6, IPV6_UNICAST_HOPS, 7 },
		{ SOL_SOCKET, SO_TIMESTAMP, 1 }, { SOL_SOCKET, SO_TIMESTAMPNS, 1 },
	};
	const int *option = options[below(COUNT(options))];

	/* The kernel prepares some control messages as a datagram arrives. */
	drain(it);
	set(it->fd, option[0], option[1], option[2] == 1 ? PICK(0, 1, 1) : option[2] + below(3));
	set(it->peer, SOL_IP, IP_TOS, below(256));
	set(it->peer, SOL_IPV6, IPV6_UNICAST_HOPS, 1 + below(255));
}

static void ignore(int signal)
{
}

static void interrupt_a_read(struct subject *it)
{
	struct itimerval often = { { 0, 1000 }, { 0, 1000 } };

	drain(it);
	setitimer(ITIMER_REAL, &often, NULL);
	long got = recv(it->fd, payload, 1, 0);
	int error = errno;

	setitimer(ITIMER_REAL, &(struct itimerval){}, NULL);
	printf("interrupted %ld %s", got, strerror(error));
}

static void do_rare_thing(struct subject *it)
{
	int kind = below(7), copy;

	printf("rare %d ", kind);
	if (kind == 0) {
		watch(it, EPOLL_CTL_DEL);
		printf("%d", copy = dup(it->fd));
		close(it->fd);
		it->fd = copy;
		watch(it, EPOLL_CTL_ADD);
	} else if (kind == 1) {
		fflush(stdout);
		if (fork() == 0)
			drain(it), transmit(it), exit(0);
		wait(NULL);
		it->queued = 0;
	} else if (kind == 2) {
		it->is_nonblocking = !it->is_nonblocking;
		result(below(2) ? ioctl(it->fd, FIONBIO, &it->is_nonblocking) : fcntl(it->fd, F_SETFL, it->is_nonblocking * O_NONBLOCK));
	} else if (kind == 3) {
		interrupt_a_read(it);
	} else if (kind == 4) {
		result(close_range(64, ~0u, 0));
	} else if (kind == 5) {
		/* Fragments come by the kernel, and may overtake. */
		drain(it), arrive(it, 3000), drain(it);
	} else if (it->to_it.bytes.ss_family == AF_INET) {
		MUST(sendto(stranger, "stranger", 8, 0, (void *)&it->to_it.bytes, it->to_it.len));
		await_arrival();
		it->queued += !it->is_connected;
	}
}

static void step(void)
{
	struct subject *it = &subjects[below(COUNT(subjects))];
	int kind = below(20);

	printf("\n%d: ", it->port);
	if (kind < 6 && it->queued < MOST_QUEUED)
		arrive(it, PICK(0, 1, 31, 31, 200, 1400));
	else if (kind < 11)
		receive(it);
	else if (kind < 15)
		transmit(it);
	else if (kind < 18)
		wait_for(it);
	else if (kind < 19)
		change_option(it);
	else
		do_rare_thing(it);
}

static void open_peers(const char *namespace)
{
	int home = open("/proc/self/ns/net", O_RDONLY);

	MUST(setns(open(namespace, O_RDONLY), CLONE_NEWNET));
	stranger = bound("198.18.1.1", PEER_PORT - 1);
	for (unsigned i = 0; i < COUNT(subjects); i++) {
		int peer = subjects[i].peer = bound(subjects[i].peer_bound, PEER_PORT + i);

		set(peer, SOL_IP, IP_RECVTOS, 1), set(peer, SOL_IP, IP_RECVTTL, 1);
		set(peer, SOL_IPV6, IPV6_RECVTCLASS, 1), set(peer, SOL_IPV6, IPV6_RECVHOPLIMIT, 1);
		set_timeout(peer, 3000000);
	}
	MUST(setns(home, CLONE_NEWNET));
}

static void open_subjects(void)
{
	level_set = epoll_create1(0), edge_set = epoll_create1(0);
	for (unsigned i = 0; i < COUNT(subjects); i++) {
		struct subject *it = &subjects[i];

		it->fd = bound(it->bound, it->port = FIRST_PORT + i);
		it->to_it = address(it->seen, it->port);
		it->to_peer = address(it->peer_seen, PEER_PORT + i);
		if (it->is_connected)
			MUST(connect(it->fd, (void *)&it->to_peer.bytes, it->to_peer.len));
		watch(it, EPOLL_CTL_ADD);
		/* Once the neighbour is known, and the socket has been read. */
		MUST(sendto(it->fd, "", 0, 0, (void *)&it->to_peer.bytes, it->to_peer.len));
		show_at_peer(it, 1);
		arrive(it, 1), drain(it);
	}
}

/* Only a connected socket hears of a closed port. */
static void meet_closed_port(struct subject *it)
{
	struct address closed = address(it->peer_seen, CLOSED_PORT);

	drain(it);
	MUST(connect(it->fd, (void *)&closed.bytes, closed.len));
	result(send(it->fd, "", 0, 0));
	result(poll(&(struct pollfd){ it->fd, POLLIN }, 1, 3000));
	result(below(2) ? recv(it->fd, payload, 1, MSG_DONTWAIT) : send(it->fd, "", 0, 0));
}

int main(int count, char **arguments)
{
	state = atoi(arguments[1]);
	for (unsigned i = 0; i < sizeof(payload); i++)
		payload[i] = below(256);
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL);
	open_peers(arguments[3]);
	fence = bound("198.18.1.2", FENCE_PORT);
	open_subjects();
	usleep(200000);
	for (int steps = atoi(arguments[2]); steps > 0; steps--)
		step();
	meet_closed_port(&subjects[2]), meet_closed_port(&subjects[4]);
	puts("\ndone");
}
