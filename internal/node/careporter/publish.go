// Package careporter gathers this node's CA report, and publishes it on the Node.
package careporter

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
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
	lookEvery    = 5 * time.Second
	longestRetry = time.Minute
	// refreshEvery mends an annotation that someone removed.
	refreshEvery = time.Hour
)

// Publisher keeps the annotation of this node's Node true.
type Publisher struct {
	Root layout.Root
	Log  *slog.Logger
	// Granted returns the grant in force.
	Granted func() state.State
	// Connect returns a client of the API server, and the node's name.
	Connect func() (*kubeapi.Client, string, error)
	// Components are asked whether they have loaded the files.
	Components []*restart.Watcher
}

// Run publishes until ctx ends. While nothing changes, it only looks at files' times.
func (p *Publisher) Run(ctx context.Context) {
	var settled, published string
	var watched []string
	var refreshAt time.Time
	waits := retry.Backoff{First: lookEvery, Max: longestRetry, Factor: 1.25}
	for wait := waits.NextBackOff(); retry.Sleep(ctx, wait); {
		if !time.Now().Before(refreshAt) {
			settled, published, refreshAt = "", "", time.Now().Add(refreshEvery)
		}
		times := p.times(watched)
		if times == settled || !kubelet.Managed(p.Root) {
			continue
		}
		held := p.look(ctx)
		watched = held.read
		text, err := json.Marshal(held.Report)
		if err == nil && string(text) != published {
			err = p.publish(ctx, string(text))
		}
		if err != nil {
			p.Log.Debug("the Node's annotation is not up to date", "error", err)
			published, wait = "", waits.NextBackOff()
			continue
		}
		waits.Reset()
		settled, published, wait = "", string(text), waits.NextBackOff()
		if len(held.Pending) == 0 && (held.ControlPlane == nil || len(held.ControlPlane.Older) == 0) {
			settled = times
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
	return fmt.Sprint(times)
}

// look reads the files first, so that none is said to be loaded before it is.
func (p *Publisher) look(ctx context.Context) *gathering {
	g := gather(p.Root, p.Granted())
	for _, component := range p.Components {
		if component.Probe(ctx) != (restart.Need{}) {
			g.Pending = append(g.Pending, component.Name)
		}
	}
	return g
}

func (p *Publisher) publish(ctx context.Context, text string) error {
	var patch struct {
		Metadata struct {
			Annotations map[string]string `json:"annotations"`
		} `json:"metadata"`
	}
	patch.Metadata.Annotations = map[string]string{layout.CAReportAnnotation: text}
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	api, node, err := p.Connect()
	if err != nil {
		return err
	}
	defer api.Close()
	return api.Do(ctx, kubeapi.Request{Method: http.MethodPatch, Path: "/api/v1/nodes/" + node, ContentType: kubeapi.MergePatch, Body: body}, nil)
}
