/* An echo server on port 7000 that gets stuck in a function of its own after 20 requests. */

#include <netinet/in.h>
#include <time.h>

void rebuild_index(void)
{
	for (time_t end = time(0) + 60; time(0) < end;)
		for (volatile int step = 0; step < 100000000; step++)
			;
}

int main(void)
{
	struct sockaddr_in address = { AF_INET, htons(7000) };
	socklen_t length = sizeof(address);
	int fd = socket(AF_INET, SOCK_DGRAM, 0);
	char message[999];

	if (bind(fd, (void *)&address, length))
		return 1;
	for (int count = 0; count < 20; count++)
		sendto(fd, message, recvfrom(fd, message, sizeof(message), 0, (void *)&address, &length), 0, (void *)&address, length);
	rebuild_index();
}
