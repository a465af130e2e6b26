// An echo server on port 7000.
package main

import "syscall"

func main() {
	fd, _ := syscall.Socket(syscall.AF_INET, syscall.SOCK_DGRAM, 0)
	if err := syscall.Bind(fd, &syscall.SockaddrInet4{Port: 7000}); err != nil {
		panic(err)
	}
	data := make([]byte, 2000)
	for {
		if size, peer, err := syscall.Recvfrom(fd, data, 0); err == nil {
			syscall.Sendto(fd, data[:size], 0, peer)
		}
	}
}
