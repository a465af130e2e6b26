/* An echo server on port 7000, to be linked statically. */

#include <arpa/inet.h>
#include <sys/socket.h>

int main(void)
{
	struct sockaddr_in address = { AF_INET, htons(7000) };
	socklen_t len = sizeof(address);
	int fd = socket(AF_INET, SOCK_DGRAM, 0);
	char data[2000];

	if (bind(fd, (void *)&address, len))
		return 1;
	for (;;) {
		long size = recvfrom(fd, data, sizeof(data), 0, (void *)&address, &len);

		sendto(fd, data, size, 0, (void *)&address, len);
	}
}
