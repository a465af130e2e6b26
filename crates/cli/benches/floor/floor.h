/* The least that a program can do on each datapath: no accounting, no checks and no timeouts. */

#pragma once
#define _GNU_SOURCE

#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH = 64, MAX_SIZE = 1400 };

struct settings {
	int is_server, spins, size, flows, window;
	struct sockaddr_in server;
};

struct datapath {
	const char *name;
	void (*open)(void);
	/* Answers for ever. */
	void (*serve)(void);
	/* Sends up to `count` requests, and returns how many. */
	int (*send)(int count);
	/* Returns the number of replies that it took. */
	int (*receive)(void);
};

extern struct settings settings;
extern const struct datapath udp, udp_trains, tcp, af_packet, af_xdp, af_xdp_native, xdp, xdp_native;

static inline long must(long result, const char *what)
{
	if (result < 0) {
		perror(what);
		exit(1);
	}
	return result;
}
