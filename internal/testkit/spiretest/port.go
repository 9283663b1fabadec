package spiretest

import (
	"fmt"
	"net"
	"syscall"
	"testing"
)

// The kernel gives outgoing connections ports from 32768 on, so none takes one of these while its server is down.
const firstPort, lastPort = 21000, 29999

// FreeAddress returns a port on loopback that no other test gets while this process lives.
func FreeAddress(t testing.TB) string {
	t.Helper()
	address, err := freeAddress()
	if err != nil {
		t.Fatal(err)
	}
	return address
}

func freeAddress() (string, error) {
	// An abstract socket that is never closed is the lock, across test processes.
	lock, err := syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return "", err
	}
	for port := firstPort; port <= lastPort; port++ {
		address := fmt.Sprint("127.0.0.1:", port)
		if syscall.Bind(lock, &syscall.SockaddrUnix{Name: "@spirelet-test-" + address}) != nil {
			continue
		}
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return freeAddress() // another program has it, and the lock keeps us from trying it again
		}
		return address, listener.Close()
	}
	return "", fmt.Errorf("no port from %d to %d is free", firstPort, lastPort)
}
