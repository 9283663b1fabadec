package attestor

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/lifetime"
	"github.com/spirelet/spirelet/internal/protocol/signed"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/audit"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	voucherLifetime = 5 * time.Minute
	// grantOverhead covers the Reply around a grant, and the name of the list's field.
	grantOverhead = 1 << 10
)

func (a *attestor) encodeGrant(ctx context.Context, p *policy.Policy, hello wire.Hello, machine identity.Machine, d admit.Decision) (json.RawMessage, error) {
	clusterCA, err := host.ClusterCA(a.root, p.Cluster.CAFile)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errClusterCA, err)
	}
	grant := attest.Grant{
		Node:         d.Node,
		Addresses:    d.Addresses,
		Roles:        d.Roles,
		Warnings:     d.Warnings,
		ProviderID:   d.ProviderID,
		APIServer:    p.Cluster.APIServer,
		ClusterCA:    string(clusterCA.PEM()),
		Taints:       d.Placement.Taints,
		ControlPlane: d.Placement.ControlPlane,
		// Cloud VMs are not in the policy.
		PollSeconds: int64(lifetime.FleetPoll(max(len(p.Nodes), a.activity.MostNodes())).Seconds()),
	}
	if hello.MachineGroup {
		grant.MachineGroup = identity.MachineGroupPrefix + d.Enrolment
	}
	if len(hello.TransferKey) > 0 {
		if grant.KeyVoucher, err = a.vouch(ctx, machine, d, hello.TransferKey); err != nil {
			return nil, err
		}
	}
	var list string
	if hello.DenyList {
		list = a.signedList(ctx)
	}
	grant.Time = time.Now().UTC()
	text, err := json.Marshal(grant)
	// A list that does not fit still reaches the host through the cluster.
	if err != nil || list == "" || len(text)+len(list)+grantOverhead > wire.MaxMessage {
		return text, err
	}
	grant.DenyList = list
	return json.Marshal(grant)
}

// vouch signs that this attestation covered key, which the hello held.
func (a *attestor) vouch(ctx context.Context, machine identity.Machine, d admit.Decision, key []byte) (string, error) {
	switch {
	case machine.HostKey != "" && d.Pool == "":
		return "", errCloud
	case !d.Placement.ControlPlane:
		return "", admit.NotControlPlane(d)
	}
	signer, err := a.registry.MintID(ctx, signed.SignerID(a.domain), voucherLifetime)
	if err != nil {
		return "", err
	}
	voucher, err := signed.Sign(signer, signed.KeyVoucher{Node: d.Node, Machine: machine.String(), Key: key, Expiry: time.Now().Add(voucherLifetime).UTC()})
	if err == nil {
		reason := fmt.Sprintf("for the transfer key sha256:%x", sha256.Sum256(key))
		audit.Write(a.root, audit.Event{Action: "key-voucher", Node: d.Node, Machine: machine, By: "the machine " + machine.String(), Reason: reason})
		a.log.Info("vouched for a control-plane host, which may now receive the cluster's keys", "node", d.Node, "machine", machine.ID, "reason", reason)
	}
	return voucher, err
}
