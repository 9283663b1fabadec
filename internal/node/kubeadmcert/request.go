package kubeadmcert

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/retry"
)

const (
	pollInterval = 100 * time.Millisecond
	// EnforceHint names the usual reason why a kubelet gets no certificate.
	EnforceHint = "if `spirelet-server enforce` is on, run `spirelet-server enforce --undo` first, or add to its --except the node's name and, for a token, system:bootstrap:ID"
)

// Connect returns a client for a kubeconfig that holds a certificate or a token.
func Connect(path string) (*kubeapi.Client, error) {
	current, err := kubeconfigfile.Read(path)
	if err != nil {
		return nil, err
	}
	current.Args = nil // our own exec plugin is of no use: its certificates may not send a CSR
	api, err := kubeapi.FromKubeconfig(current)
	if err != nil {
		return nil, hint.Wrap(fmt.Errorf("%s: %w", path, err), "use admin.conf, or a token from `kubeadm token create`")
	}
	return api, nil
}

// Request sends the CSR that a bootstrapping kubelet would, and waits for the
// certificate until ctx ends. It calls sent with the CSR's name.
func Request(ctx context.Context, api *kubeapi.Client, node string, sent func(name string)) (PEM, error) {
	key, err := identity.NewKey()
	if err != nil {
		return nil, err
	}
	request, err := kubeapi.KubeletCSR(node, key)
	if err != nil {
		return nil, err
	}
	var csr kubeapi.CSR
	if err := api.Do(ctx, request, &csr); err != nil {
		err = fmt.Errorf("asking for a kubelet certificate: %w", err)
		switch kubeapi.Code(err) {
		case http.StatusUnauthorized:
			return nil, hint.Wrap(err, "the token or kubeconfig is wrong or has expired; `kubeadm token create` makes a new token")
		case http.StatusForbidden:
			return nil, hint.Wrap(err, EnforceHint)
		}
		return nil, err
	}
	name := csr.Metadata.Name
	sent(name)
	for len(csr.Status.Certificate) == 0 {
		for _, condition := range csr.Status.Conditions {
			if condition.Type == "Denied" || condition.Type == "Failed" {
				return nil, fmt.Errorf("the CSR %s: %s: %s", name, condition.Type, condition.Message)
			}
		}
		if !retry.Sleep(ctx, pollInterval) {
			return nil, hint.Wrap(fmt.Errorf("the CSR %s was not signed: %w", name, context.Cause(ctx)),
				"check that the controller-manager runs; if this cluster does not approve kubelets by itself, run this again and use `kubectl certificate approve`")
		}
		// Only a 4xx ends the wait: any other error may be temporary.
		if err := api.Get(ctx, kubeapi.CSRPath+"/"+name, &csr); kubeapi.Code(err)/100 == 4 {
			return nil, fmt.Errorf("reading the CSR %s: %w", name, err)
		}
	}
	return withKey(csr.Status.Certificate, key)
}
