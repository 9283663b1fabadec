package health

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"time"
)

const (
	// KubeProxyURL is where kube-proxy reports by default. Its /healthz also fails on a node that is being deleted.
	KubeProxyURL     = "http://127.0.0.1:10256/livez"
	kubeProxyTimeout = 3 * time.Second
)

// ErrNoKubeProxy means that no process of our kube-proxy runs.
var ErrNoKubeProxy = errors.New("kube-proxy's pod is on this node, and does not run")

// AskKubeProxy returns an error if kube-proxy hangs, or cannot write the rules for the family of one of the
// node's addresses. One that does not listen at url passes: its port may have been moved.
func AskKubeProxy(ctx context.Context, url string, addresses []netip.Addr) error {
	ctx, cancel := context.WithTimeout(ctx, kubeProxyTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("kube-proxy has not answered in %s", kubeProxyTimeout)
	} else if err != nil {
		return nil //nolint:nilerr // it may listen on another port
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusServiceUnavailable {
		return nil
	}
	var report struct {
		Status map[string]struct{ Healthy bool }
	}
	_ = json.NewDecoder(io.LimitReader(response.Body, 4<<10)).Decode(&report) // older versions do not tell the families apart
	if len(report.Status) == 0 || slices.ContainsFunc(addresses, func(address netip.Addr) bool {
		family := "IPv6"
		if address.Is4() {
			family = "IPv4"
		}
		proxier, runs := report.Status[family]
		return runs && !proxier.Healthy
	}) {
		return errors.New("kube-proxy says that it cannot bring its rules up to date")
	}
	return nil
}
