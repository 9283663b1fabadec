package status

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/state"
)

const socketTimeout = 5 * time.Second

// Serve writes the current status to everyone who connects, until the listener is closed.
func Serve(listener net.Listener, current func() Status) error {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return nil
		}
		if err != nil {
			return err
		}
		// Errors here only mean that the client went away.
		_ = conn.SetDeadline(time.Now().Add(socketTimeout))
		_ = json.NewEncoder(conn).Encode(current())
		_ = conn.Close()
	}
}

// Read asks the daemon for the status. If the daemon does not answer, it reports what is on disk.
func Read(ctx context.Context, root layout.Root) Status {
	status, askErr := ask(ctx, root)
	if askErr == nil {
		return status
	}
	granted, err := state.Load(root)
	problem := NewProblem(CodeDaemonDown, fmt.Sprintf("the daemon does not answer: %v", askErr))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		problem = NewProblem(CodeNotJoined, "this machine has not joined")
	case errors.Is(err, fs.ErrPermission):
		problem.Remedy = "run this as root"
	default:
		return Assess(root, Report{State: granted, Problems: []Problem{problem}}, time.Now())
	}
	return Status{Credentials: []Credential{}, Outputs: []Output{}, Problems: []Problem{problem}, Warnings: []Problem{}}
}

func ask(ctx context.Context, root layout.Root) (Status, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", root.Path(layout.StatusSocket))
	if err != nil {
		return Status{}, err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(socketTimeout)); err != nil {
		return Status{}, err
	}
	var status Status
	err = json.NewDecoder(conn).Decode(&status)
	return status, err
}
