/* The kernel's UDP and TCP sockets. */

#include "floor.h"

#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <sys/socket.h>

enum { MAX_FLOWS = 1000, MAX_TRAIN = 65536 };

static int sockets[MAX_FLOWS];
static char buffers[BATCH][MAX_SIZE], train[MAX_TRAIN];

static void set(int fd, int level, int name, int value)
{
	must(setsockopt(fd, level, name, &value, sizeof(value)), "setsockopt");
}

static int wait_flag(void)
{
	return settings.spins ? MSG_DONTWAIT : 0;
}

static void open_sockets(int type)
{
	struct sockaddr *server = (struct sockaddr *)&settings.server;

	for (int flow = 0; flow < settings.flows; flow++) {
		int fd = sockets[flow] = must(socket(AF_INET, type, 0), "socket");

		set(fd, SOL_SOCKET, SO_RCVBUFFORCE, 4 << 20);
		/* This spares an unconnected socket the shared counter of IP ids. */
		set(fd, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
		if (type == SOCK_STREAM) {
			set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
			must(setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4), "reno");
		}
		must((settings.is_server ? bind : connect)(fd, server, sizeof(settings.server)), "bind or connect");
	}
}

static void open_udp(void)
{
	open_sockets(SOCK_DGRAM);
}

static void open_trains(void)
{
	open_udp();
	set(sockets[0], IPPROTO_UDP, UDP_SEGMENT, settings.size);
}

static void open_tcp(void)
{
	open_sockets(SOCK_STREAM);
	if (settings.is_server)
		must(listen(sockets[0], 1), "listen");
}

static struct sockaddr_in peers[BATCH];
static struct iovec parts[BATCH];
static struct mmsghdr messages[BATCH];

static int receive_batch(void)
{
	if (!parts[0].iov_base)
		for (int i = 0; i < BATCH; i++) {
			parts[i] = (struct iovec){ buffers[i], settings.size };
			messages[i].msg_hdr = (struct msghdr){
				.msg_name = &peers[i], .msg_namelen = sizeof(*peers), .msg_iov = &parts[i], .msg_iovlen = 1
			};
		}
	int count = recvmmsg(sockets[0], messages, BATCH, MSG_WAITFORONE | wait_flag(), NULL);

	return count < 0 ? 0 : count;
}

/* Small messages are those of a round trip, which come one at a time. */
static void serve_udp(void)
{
	struct sockaddr *peer = (struct sockaddr *)peers;
	socklen_t peer_len = sizeof(*peers);

	while (settings.size < 100)
		if (recvfrom(sockets[0], train, settings.size, wait_flag(), peer, &peer_len) > 0)
			sendto(sockets[0], train, settings.size, 0, peer, peer_len);
	for (int count;;)
		if ((count = receive_batch()))
			sendmmsg(sockets[0], messages, count, 0);
}

static void serve_trains(void)
{
	for (int count;;)
		if ((count = receive_batch()))
			sendto(sockets[0], train, count * settings.size, 0, (struct sockaddr *)peers, sizeof(*peers));
}

static void serve_tcp(void)
{
	int fd = must(accept(sockets[0], NULL, NULL), "accept");

	for (long len; (len = recv(fd, train, settings.size, wait_flag()));)
		if (len > 0)
			send(fd, train, len, 0);
	exit(0);
}

/* The flows take turns, and so their replies come in turn. */
static int send_one(int count)
{
	static int flow;

	(void)count;
	must(send(sockets[flow], train, settings.size, 0), "send");
	flow = (flow + 1) % settings.flows;
	return 1;
}

static int receive_one(void)
{
	static int flow;

	if (recv(sockets[flow], train, settings.size, wait_flag()) <= 0)
		return 0;
	flow = (flow + 1) % settings.flows;
	return 1;
}

static int send_train(int count)
{
	must(send(sockets[0], train, count * settings.size, 0), "send");
	return count;
}

const struct datapath udp = { "udp", open_udp, serve_udp, send_one, receive_one };
const struct datapath udp_trains = { "udp-trains", open_trains, serve_trains, send_train, receive_batch };
const struct datapath tcp = { "tcp", open_tcp, serve_tcp, send_one, receive_one };
