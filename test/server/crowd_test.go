//go:build e2e

package server

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/testkit/loadgen"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// It is not parallel, since it takes the whole machine.
func TestACrowdAfterAPowerCutRestartsNothing(t *testing.T) {
	server := spiretest.Start(t)
	nodes, err := loadgen.Enroll(t.Context(), server.Host, 5000)
	must(t, err)
	server.Stop()
	systemd := watch(t, server)
	server.Start()
	systemd.await("READY=1")

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Minute)
	defer cancel()
	back := make(chan error, 1)
	go func() {
		_, powerOff, err := loadgen.PowerOn(ctx, nodes, time.Second)
		powerOff()
		back <- err
	}()
	var longest time.Duration
	for fed := time.Now(); len(back) == 0; fed = time.Now() {
		if message := systemd.next(); strings.HasPrefix(message, "STATUS=restarting") {
			t.Fatalf("systemd heard %q", message)
		}
		longest = max(longest, time.Since(fed))
	}
	must(t, <-back)
	t.Logf("the watchdog waited at most %v, counting this test's own delays", longest)
}
