package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/spiffe/go-spiffe/v2/proto/spiffe/workload"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/sink"
)

const (
	// latencyRounds are more than usual, because each is a single event.
	latencyRounds = 15
	// spareRounds are for the rotations that are not counted.
	spareRounds = 10
	// settle lets the daemon finish its other files before the floor is timed.
	settle = time.Second
)

// timeRotations follows each rotation of the kubelet's client certificate with one floor.
func timeRotations(ctx context.Context) (s samples, err error) {
	f, err := newFloor()
	if err != nil {
		return s, err
	}
	written, err := watchClientFile(ctx)
	if err != nil {
		return s, err
	}
	var p pushes
	go p.follow(ctx)
	for round := 0; len(s.Values) < latencyRounds; round++ {
		onDisk, ok := <-written
		if !ok || round == latencyRounds+spareRounds {
			return s, errors.New("the client certificate does not rotate steadily")
		}
		credential, err := sink.Read("", identity.KubeletClient)
		if err != nil {
			return s, err
		}
		time.Sleep(settle)
		baseline, err := f.run(ctx, credential)
		if err != nil {
			return s, err
		}
		// The first round warms the floor up.
		if pushed, ok := p.first(credential.Leaf().Raw); ok && round > 0 {
			s.Values, s.Baselines = append(s.Values, milliseconds(onDisk.Sub(pushed))), append(s.Baselines, milliseconds(baseline))
		}
	}
	return s, nil
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// pushes are what the agent sent to the daemon's unit, unparsed so that the times are early.
type pushes struct {
	mu   sync.Mutex
	seen []push
}

type push struct {
	at time.Time
	// opening is set for a stream's first message, which the daemon got at another time.
	opening bool
	svids   []*workload.X509SVID
}

func (p *pushes) follow(ctx context.Context) {
	for ; ctx.Err() == nil; retry.Sleep(ctx, 100*time.Millisecond) {
		_ = p.receive(ctx) // a new lifetime restarts the agent
	}
}

func (p *pushes) receive(ctx context.Context) error {
	conn, err := grpc.NewClient("unix://"+layout.WorkloadSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx = metadata.AppendToOutgoingContext(ctx, "workload.spiffe.io", "true")
	stream, err := workload.NewSpiffeWorkloadAPIClient(conn).FetchX509SVID(ctx, &workload.X509SVIDRequest{})
	for opening := true; err == nil; opening = false {
		var response *workload.X509SVIDResponse
		response, err = stream.Recv()
		p.mu.Lock()
		p.seen = append(p.seen, push{time.Now(), opening, response.GetSvids()})
		p.mu.Unlock()
	}
	return err
}

// first returns when a certificate was pushed, if that is known.
func (p *pushes) first(leaf []byte) (time.Time, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, push := range p.seen {
		for _, svid := range push.svids {
			if bytes.HasPrefix(svid.GetX509Svid(), leaf) {
				return push.at, !push.opening
			}
		}
	}
	return time.Time{}, false
}

// watchClientFile sends the time at which each new client certificate is on
// disk, with its folder synced. It closes the channel if none comes for two minutes.
func watchClientFile(ctx context.Context) (<-chan time.Time, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, err
	}
	events := os.NewFile(uintptr(fd), "inotify")
	context.AfterFunc(ctx, func() { _ = events.Close() })
	if _, err := unix.InotifyAddWatch(fd, layout.KubeletDir, unix.IN_MOVED_TO); err != nil {
		return nil, fmt.Errorf("watching %s: %w", layout.KubeletDir, err)
	}
	folder, err := os.Open(layout.KubeletDir)
	if err != nil {
		return nil, err
	}
	written := make(chan time.Time, 64)
	go func() {
		defer close(written)
		defer folder.Close()
		name := []byte("\x00" + filepath.Base(layout.KubeletClientFile) + "\x00")
		for buffer := make([]byte, 4096); events.SetReadDeadline(time.Now().Add(2*time.Minute)) == nil; {
			n, err := events.Read(buffer)
			if err != nil {
				return
			}
			if bytes.Contains(buffer[:n], name) && folder.Sync() == nil {
				written <- time.Now()
			}
		}
	}()
	return written, nil
}
