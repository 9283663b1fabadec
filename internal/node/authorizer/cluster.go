package authorizer

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"time"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
)

// requestTimeout leaves time to ask this host's own API server too, within the ten seconds that a denial may take.
const requestTimeout = 3 * time.Second

// fetch reads the signed list through the cluster's endpoint, or else from this host's API server.
func (k *Keeper) fetch(ctx context.Context) (string, error) {
	api, _, err := k.Connect()
	if err != nil {
		return "", err
	}
	defer api.Close()
	text, err := readList(ctx, api)
	if err == nil || kubeapi.Code(err) == http.StatusNotFound {
		return text, err
	}
	own, ownErr := k.own(api)
	if ownErr != nil {
		return "", err
	}
	defer own.Close()
	return readList(ctx, own)
}

func readList(ctx context.Context, api *kubeapi.Client) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var object struct{ Data map[string]string }
	err := api.Get(ctx, denylist.APIPath, &object)
	return object.Data[denylist.Key], err
}

func (k *Keeper) own(api *kubeapi.Client) (*kubeapi.Client, error) {
	running, err := controlplane.RunningAPIServer(k.Root)
	if running.PID == 0 {
		return nil, cmp.Or(err, errors.New("this host's API server does not run"))
	}
	return controlplane.AtAPIServer(api, running), nil
}

// probe asks this host's API server whether the file with this group is in force. Every kubelet may ask that.
func (k *Keeper) probe(ctx context.Context, group string) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	api, _, err := k.Connect()
	if err != nil {
		return false, err
	}
	own, err := k.own(api)
	if err != nil {
		return false, err
	}
	defer own.Close()
	var review struct {
		Spec struct {
			User    string   `json:"user"`
			Groups  []string `json:"groups"`
			Request struct {
				Verb string `json:"verb"`
				Path string `json:"path"`
			} `json:"nonResourceAttributes"`
		} `json:"spec"`
		Status struct {
			Denied          bool   `json:"denied"`
			EvaluationError string `json:"evaluationError"`
		} `json:"status,omitzero"`
	}
	review.Spec.User, review.Spec.Groups = denylist.ProbeUser, []string{group}
	review.Spec.Request.Verb, review.Spec.Request.Path = "get", "/"
	body, err := json.Marshal(review)
	if err == nil {
		err = own.Do(ctx, kubeapi.Request{Method: http.MethodPost, Path: "/apis/authorization.k8s.io/v1/subjectaccessreviews", Body: body}, &review)
	}
	return denylist.Loaded(review.Status.Denied, review.Status.EvaluationError), err
}
