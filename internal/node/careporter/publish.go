// Package careporter gathers this node's CA report, and publishes it on the Node.
package careporter

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/node/state"
)

const (
	checkEvery   = 5 * time.Second
	longestRetry = time.Minute
	// refreshEvery restores an annotation that someone removed.
	refreshEvery = time.Hour
)

// Publisher keeps the CA report in the Node's annotation up to date.
type Publisher struct {
	Root layout.Root
	Log  *slog.Logger
	// Granted returns the current grant.
	Granted func() state.State
	// Connect returns a client of the API server, and the node's name.
	Connect func() (*kubeapi.Client, string, error)
	// Components are asked whether they have loaded the files.
	Components []*restart.Watcher
	// Closed returns the value of careport.ControlPlane.Closed. It may be nil.
	Closed func() uint64
}

// Run publishes until ctx ends. While nothing changes, it only looks at files' times.
func (p *Publisher) Run(ctx context.Context) {
	var reportedTimes, published string
	var watched []string
	var refreshAt time.Time
	waits := retry.Backoff{First: checkEvery, Max: longestRetry, Factor: 1.25}
	for wait := waits.NextBackOff(); retry.Sleep(ctx, wait); {
		if !time.Now().Before(refreshAt) {
			reportedTimes, published, refreshAt = "", "", time.Now().Add(refreshEvery)
		}
		times := p.times(watched)
		if times == reportedTimes || !kubelet.Managed(p.Root) {
			continue
		}
		g := p.collect(ctx)
		watched = g.read
		text, err := json.Marshal(g.Report)
		if err == nil && string(text) != published {
			err = p.publish(ctx, string(text))
		}
		if err != nil {
			p.Log.Debug("the Node's annotation is not up to date", "error", err)
			published, wait = "", waits.NextBackOff()
			continue
		}
		waits.Reset()
		reportedTimes, published, wait = "", string(text), waits.NextBackOff()
		if len(g.Pending) == 0 && (g.ControlPlane == nil || len(g.ControlPlane.Older) == 0) {
			reportedTimes = times
		}
	}
}

func (p *Publisher) times(paths []string) string {
	var times []int64
	for _, path := range paths {
		if info, err := os.Stat(p.Root.Path(path)); err == nil {
			times = append(times, info.ModTime().UnixNano())
		}
	}
	return fmt.Sprint(times, p.closed())
}

func (p *Publisher) closed() uint64 {
	if p.Closed == nil {
		return 0
	}
	return p.Closed()
}

// collect reads the files before it asks the components, so that a file that
// changes in between is never reported as loaded.
func (p *Publisher) collect(ctx context.Context) *reportBuilder {
	g := gather(p.Root, p.Granted())
	for _, component := range p.Components {
		if component.Probe(ctx) != (restart.Need{}) {
			g.Pending = append(g.Pending, component.Name)
		}
	}
	if g.ControlPlane != nil {
		g.ControlPlane.Closed = p.closed()
	}
	return g
}

func (p *Publisher) publish(ctx context.Context, text string) error {
	api, node, err := p.Connect()
	if err != nil {
		return err
	}
	defer api.Close()
	var patch struct {
		Metadata struct {
			Annotations map[string]string `json:"annotations"`
		} `json:"metadata"`
	}
	patch.Metadata.Annotations = map[string]string{layout.CAReportAnnotation: text}
	return api.Patch(ctx, "/api/v1/nodes/"+node, patch)
}
