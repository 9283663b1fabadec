package kubeapi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
)

// GuardProbeCSR is a name under which the admission policy against CSRs refuses a CSR from any user.
const GuardProbeCSR = "spirelet-guard-probe"

// ErrNoGuard means that a node's certificate could be traded for one that lasts a year.
var ErrNoGuard = errors.New("the admission policy " + layout.NoCSRPolicy + " is not in force, so a stolen node certificate could be traded for one that lasts a year")

// CheckGuard sends CSRs as dry runs, and returns ErrNoGuard if the cluster would take them.
// The client may be a node on spirelet's certificate or on kubeadm's.
func (c *Client) CheckGuard(ctx context.Context, node string) error {
	// A site's own policy may refuse the serving CSR before ours does. The client CSR, which an attacker would send, then decides.
	for _, build := range []func(string) (Request, error){DryRunServingCSR, DryRunCSR} {
		request, err := build(node)
		var csr CSR
		if err = errors.Join(err, json.Unmarshal(request.Body, &csr)); err != nil {
			return err
		}
		if !c.showsSVID() { // the policy lets kubeadm's certificates send a CSR of any other name
			csr.Metadata.Name, csr.Metadata.GenerateName = GuardProbeCSR, ""
		}
		if request.Body, err = json.Marshal(csr); err != nil {
			return err
		}
		switch err := c.Do(ctx, request, nil); {
		case err == nil || Code(err) == http.StatusConflict:
			return hint.Wrap(ErrNoGuard, "on the server, run `spirelet-server cluster apply`")
		case strings.Contains(err.Error(), "'"+layout.NoCSRPolicy+"'"):
			return nil
		case Code(err) != http.StatusForbidden && Code(err) != http.StatusUnprocessableEntity && Code(err) != http.StatusBadRequest:
			return fmt.Errorf("testing the admission policy %s: %w", layout.NoCSRPolicy, err)
		}
	}
	return nil
}

func (c *Client) showsSVID() bool {
	get := c.transport.TLSClientConfig.GetClientCertificate
	if get == nil {
		return false
	}
	cert, err := get(nil)
	return err == nil && cert.Leaf != nil && slices.Contains(cert.Leaf.Subject.Organization, identity.NodesGroup)
}
