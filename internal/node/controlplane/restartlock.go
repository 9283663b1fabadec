package controlplane

import (
	"context"
	"fmt"
	"net/http"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
)

// The restart lock is a ConfigMap because a node may write no Lease but its own. It
// never expires: while one API server fails to start, no other may be restarted.
const lockPath = "/api/v1/namespaces/kube-system/configmaps/" + layout.RestartLock

type lockObject struct {
	Metadata struct {
		// ResourceVersion makes a write fail if another came since the read.
		ResourceVersion string `json:"resourceVersion"`
	} `json:"metadata"`
	Data struct {
		Holder string `json:"holder"`
	} `json:"data"`
}

func lock(ctx context.Context, api *kubeapi.Client, node string) error {
	var current lockObject
	err := api.Get(ctx, lockPath, &current)
	switch holder := current.Data.Holder; {
	case missing(err):
		return fmt.Errorf("the ConfigMap kube-system/%s is missing or closed to this node: run `spirelet-server cluster apply`", layout.RestartLock)
	case err != nil || holder == node:
		return err
	case holder != "":
		return fmt.Errorf("the API server on %.253q is restarting; if that host is gone, delete the ConfigMap kube-system/%s and run `spirelet-server cluster apply`", holder, layout.RestartLock)
	}
	return current.setHolder(ctx, api, node)
}

func unlock(ctx context.Context, api *kubeapi.Client, node string) error {
	var current lockObject
	if err := api.Get(ctx, lockPath, &current); err != nil && !missing(err) {
		return err
	}
	if current.Data.Holder != node {
		return nil
	}
	return current.setHolder(ctx, api, "")
}

func (o lockObject) setHolder(ctx context.Context, api *kubeapi.Client, holder string) error {
	o.Data.Holder = holder
	return api.Patch(ctx, lockPath, o)
}

func missing(err error) bool {
	return kubeapi.Code(err) == http.StatusNotFound || kubeapi.Code(err) == http.StatusForbidden
}
