package spireagent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"github.com/spirelet/spirelet/internal/base/layout"
)

// ErrHung marks the faults of a running agent that only a restart ends.
var ErrHung = errors.New("the SPIRE agent runs")

// Ping returns nil if the agent answers at its socket. An error other than ErrHung means
// that it does not listen: it is stopped, starting, or has yet to attest.
func Ping(ctx context.Context, root layout.Root, patience time.Duration) error {
	path := root.Path(layout.WorkloadSocket)
	conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
	switch {
	case errors.Is(err, fs.ErrNotExist) && isBound(path):
		return fmt.Errorf("%w, but its socket was deleted", ErrHung)
	case errors.Is(err, syscall.EAGAIN):
		return fmt.Errorf("%w, but accepts no connections", ErrHung)
	case err != nil:
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	// A gRPC server speaks first, with its HTTP/2 settings. A call would cost it a workload attestation.
	_ = conn.SetReadDeadline(time.Now().Add(patience))
	_, err = conn.Read(make([]byte, 256))
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("%w, but has not answered in %s", ErrHung, patience)
	case err == nil && !root.Has(layout.AgentDir+"/"+configName):
		return fmt.Errorf("%w, but its folder was deleted, with its plugin's socket", ErrHung)
	}
	return err
}

// isBound reports whether a process holds a socket that it bound to path, even if that is gone.
func isBound(path string) bool {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return false
	}
	sockets, err := proc.NetUNIX()
	return err == nil && slices.ContainsFunc(sockets.Rows, func(socket *procfs.NetUNIXLine) bool { return socket.Path == path })
}
