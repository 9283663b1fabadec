package output

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/sink"
)

// hungMount blocks until it is closed, whatever the context says.
type hungMount chan struct{}

func (d hungMount) put(context.Context, content, sink.Installed) (outcome, error) {
	<-d
	return unchanged, errors.New("gone")
}

func TestAWriteThatHangsIsReportedAndDoesNotDelayShutdown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := New(Config{Outputs: []config.Output{{Name: "app"}}, Log: slog.New(slog.DiscardHandler), Installed: func() sink.Installed { return sink.Installed{} }})
		mount := make(hungMount)
		defer close(mount)
		k.workers[0].target = mount
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		k.Run(ctx)
		k.Wake()
		k.Wake()
		if p := k.Status()[0].Problem; p == nil || !strings.Contains(p.Message, "output app: reading or writing its files hangs") {
			t.Errorf("the problem is %+v", p)
		}
	})
}
