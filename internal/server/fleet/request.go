package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleetapi"
)

const (
	followEvery = time.Second
	// The sync has pickupTimeout to begin, which outlasts a change of the leader.
	pickupTimeout = 45 * time.Second
	followTimeout = 20 * time.Minute
)

// RequestRevocation is Revoke for someone who has only a kubeconfig. It creates a
// MachineRevocation, or returns the existing one if that is unfinished or its machine is still revoked.
func (c Console) RequestRevocation(ctx context.Context, client *cluster.Client, name, reason string) (created fleetapi.Meta, err error) {
	machine, found, err := cluster.AttestedMachines.Get(ctx, client, name)
	if err != nil {
		return created, explainView(client, err)
	}
	request, exists, err := cluster.MachineRevocations.Get(ctx, client, name)
	if err != nil {
		return created, explainView(client, err)
	}
	// A finished MachineRevocation counts only while its machine is still revoked.
	stillRevoked := request.Status.Outcome().Reason == fleetapi.Revoked && (!found || machine.Status.State == string(Revoked) && machine.Status.Machine == request.Status.Machine)
	if exists && (stillRevoked || !request.Status.Ended()) {
		c.Report("%s has asked for this already", request.Spec.RequestedBy)
		return request.Metadata, nil
	}
	if !found || name == fleetapi.ViewRow {
		return created, hint.Wrap(fmt.Errorf("the cluster at %s has no AttestedMachine %s", client.Server, name), "`spirelet-server nodes` lists them")
	}
	if err := c.Confirm(fmt.Sprintf("Revoke %s (%s) in the cluster at %s, and delete its Node and pods?", name, machine.Status.Machine, client.Server)); err != nil {
		return created, err
	}
	if exists {
		if err := cluster.MachineRevocations.Delete(ctx, client, name, request.Metadata.UID); err != nil {
			return created, explainView(client, err)
		}
	}
	request, err = client.RequestRevocation(ctx, fleetapi.MachineRevocation{
		Metadata: fleetapi.Meta{Name: name}, Spec: fleetapi.RevocationSpec{Reason: cmp.Or(reason, "none given"), Machine: machine.Status.Machine},
	})
	if err != nil {
		return created, explainView(client, err)
	}
	c.Report("created the MachineRevocation %s as %s", name, request.Spec.RequestedBy)
	return request.Metadata, nil
}

// FollowRevocation reports its steps until it ends. It outlasts errors of the API server, since a revocation restarts it.
func (c Console) FollowRevocation(ctx context.Context, client *cluster.Client, request fleetapi.Meta) error {
	var said []string
	report := func(line string) {
		if !slices.Contains(said, line) {
			said = append(said, line)
			c.Report("%s: %s", request.Name, line)
		}
	}
	var outcome metav1.Condition
	for began := time.Now(); time.Since(began) < followTimeout; {
		r, found, err := cluster.MachineRevocations.Get(ctx, client, request.Name)
		if err == nil && (!found || r.Metadata.UID != request.UID) {
			return errors.New("someone has deleted the MachineRevocation; what it has done stays done")
		}
		if err == nil {
			outcome = r.Status.Outcome()
			reportProgress(r.Status, report)
		}
		switch outcome.Reason {
		case fleetapi.Revoked:
			report(outcome.Message)
			return nil
		case fleetapi.Rejected, fleetapi.Readmitted, fleetapi.AwaitingConfirmation:
			return fmt.Errorf("%s is not revoked: %s", request.Name, outcome.Message)
		case fleetapi.Incomplete:
			return hint.Wrap(fmt.Errorf("%s is only partly revoked: %s", request.Name, outcome.Message), "the sync keeps trying; run this again before you rotate a Secret")
		}
		if err == nil && outcome.Reason == "" && time.Since(began) > pickupTimeout {
			return hint.Wrap(fmt.Errorf("%s is not revoked yet: no sync has taken up the MachineRevocation", request.Name),
				"it stays, and is carried out when a sync runs; or run this command as root on a server host")
		}
		if !retry.Sleep(ctx, followEvery) {
			break
		}
	}
	return hint.Wrap(fmt.Errorf("the revocation of %s has not ended yet", request.Name), "it goes on; run this again to follow it")
}

func reportProgress(status fleetapi.RevocationStatus, report func(string)) {
	for _, step := range status.Conditions {
		if step.Type != fleetapi.Complete && step.Status == metav1.ConditionTrue {
			report(step.Message)
		}
	}
	for _, secret := range status.Secrets {
		report("its pods had the Secret " + secret)
	}
	for _, account := range status.ServiceAccounts {
		report("its pods had the service account " + account)
	}
}
