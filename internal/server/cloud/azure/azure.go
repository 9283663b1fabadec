// Package azure verifies the attested documents of Azure VMs, and asks
// Resource Manager about the VMs that they name.
package azure

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/protocol/azurewire"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/pkg/attest"
)

type provider struct {
	scopes    scopes
	domain    string
	issuers   *issuers
	api       *resourceManager
	confirmed *confirmed
}

// New returns the provider. It makes no request.
func New(config cloud.Config) (cloud.Provider, error) {
	partition, ok := partitions[config.Partition]
	if !ok {
		return nil, hint.Wrap(fmt.Errorf("there is no Azure partition %q", config.Partition),
			"write usgovernment or china, or leave it out for the public cloud")
	}
	if config.Client == nil {
		return nil, errors.New("the Azure provider needs an HTTP client")
	}
	issuers, err := newIssuers(config, partition)
	if err != nil {
		return nil, err
	}
	api, err := newResourceManager(config, partition)
	if err != nil {
		return nil, err
	}
	return &provider{config.Scopes, partition.signerDomain, issuers, api, newConfirmed()}, nil
}

// Limits: the tightest quota is Resource Manager's own, of 1,500 reads a minute
// for each principal and subscription. Of a quarter of that, Describe gets 250,
// at two for each VM, and Verify the rest.
func (*provider) Limits() cloud.Limits {
	return cloud.Limits{Batch: 1, Interval: 480 * time.Millisecond}
}

func (p *provider) Verify(ctx context.Context, evidence, proof json.RawMessage, binding attest.Binding) (cloud.ID, error) {
	var claim azurewire.Evidence
	if err := json.Unmarshal(evidence, &claim); err != nil {
		return "", refuse(wire.CodeBadEvidence, "the Azure evidence is malformed: %v", err)
	}
	resource, err := azurewire.ParseResource(claim.ResourceID)
	if err != nil {
		return "", refuse(wire.CodeBadEvidence, "%v", err)
	}
	if !p.scopes.mayHold(resource) {
		return "", noPool(resource)
	}
	var answer azurewire.Proof
	if err := json.Unmarshal(proof, &answer); err != nil {
		return "", refuse(wire.CodeBadProof, "the Azure proof is malformed: %v", err)
	}
	document, err := p.authenticate(ctx, answer.Document, azurewire.Nonce(binding), resource.Subscription)
	if err != nil {
		return "", err
	}
	vm := azurewire.VM{Resource: resource, UUID: document.VMID}
	if err := p.confirm(ctx, vm); err != nil {
		return "", err
	}
	return cloud.ID(vm.ID()), nil
}

// authenticate returns a document that Azure signed for nonce, in that subscription.
func (p *provider) authenticate(ctx context.Context, der []byte, nonce, subscription string) (document, error) {
	signed, err := parseDocument(der)
	if err == nil {
		err = signed.check(p.domain, nonce, subscription, time.Now())
	}
	if err != nil {
		return document{}, refuse(wire.CodeBadProof, "the attested document %v", err)
	}
	// The chain comes last, since it may cost requests.
	if err := p.issuers.verify(ctx, signed.signer); err != nil {
		return document{}, err
	}
	return signed, nil
}

// confirm checks that the resource ID which a VM sent is its own. Azure signs only the UUID.
func (p *provider) confirm(ctx context.Context, vm azurewire.VM) error {
	if p.confirmed.has(vm) {
		return nil
	}
	if err := p.confirmed.awaitQuota(ctx, vm); err != nil {
		return fmt.Errorf("too many VMs wait for Resource Manager: %w", err)
	}
	found, err := p.api.machine(ctx, vm.Resource)
	switch {
	case errors.Is(err, errNotFound):
		return fmt.Errorf("%s is not listed by Resource Manager yet", vm.Path())
	case err != nil:
		return err
	case !found.is(vm):
		return refuse(wire.CodeBadEvidence, "%s is not the VM %s, which made the proof", vm.Path(), vm.UUID)
	case !p.scopes.hold(found.describe(vm.Resource)):
		return noPool(vm.Resource)
	}
	p.confirmed.add(vm)
	return nil
}

// Remember implements cloud.Rememberer: an enrolled VM was found under its resource ID once.
func (p *provider) Remember(id cloud.ID) {
	if vm, err := azurewire.ParseID(string(id)); err == nil {
		p.confirmed.add(vm)
	}
}

func (p *provider) Describe(ctx context.Context, ids []cloud.ID) (map[cloud.ID]cloud.Instance, error) {
	instances := make(map[cloud.ID]cloud.Instance, len(ids))
	for _, id := range ids {
		vm, err := azurewire.ParseID(string(id))
		if err != nil {
			return nil, err
		}
		if !p.scopes.mayHold(vm.Resource) {
			continue
		}
		if instances[id], err = p.describe(ctx, vm); err != nil {
			return nil, err
		}
	}
	return instances, nil
}

func (p *provider) describe(ctx context.Context, vm azurewire.VM) (cloud.Instance, error) {
	found, err := p.api.machine(ctx, vm.Resource)
	// Azure keeps no record of a deleted VM. But Verify gives out an ID only
	// once the VM is listed, so one that is missing now is not merely new.
	if errors.Is(err, errNotFound) || err == nil && !found.is(vm) {
		return cloud.Instance{State: cloud.NotFound, Account: vm.Subscription}, nil
	}
	if err != nil {
		return cloud.Instance{}, err
	}
	instance := found.describe(vm.Resource)
	if p.scopes.hold(instance) {
		p.confirmed.add(vm)
	}
	if found.deleting() {
		return instance, nil // its interfaces may have gone first
	}
	primary, err := p.api.primaryInterface(ctx, vm.Resource, found)
	if err != nil {
		return cloud.Instance{}, err
	}
	instance.Addresses = primary.addresses()
	return instance, nil
}

// ParseID takes an ID, or a resource ID or provider ID, which stand for the VM that is there now.
func (p *provider) ParseID(ctx context.Context, text string) (cloud.ID, error) {
	if vm, err := azurewire.ParseID(strings.ToLower(text)); err == nil {
		return cloud.ID(vm.ID()), nil
	}
	// After "azure/" an operator may well leave out the second slash.
	resource, err := azurewire.ParseResource("/" + strings.TrimPrefix(strings.TrimPrefix(text, providerPrefix), "/"))
	if err != nil {
		return "", hint.Wrap(fmt.Errorf("%.300q does not name an Azure VM", text),
			"give its resource ID, or the instance that `spirelet identity` prints on it")
	}
	if !p.scopes.mayHold(resource) {
		return "", noPool(resource)
	}
	if err := p.confirmed.lookups.Wait(ctx); err != nil {
		return "", err
	}
	found, err := p.api.machine(ctx, resource)
	if err != nil {
		return "", err
	}
	vm := azurewire.VM{Resource: resource, UUID: strings.ToLower(found.Properties.VMID)}
	if !found.is(vm) {
		return "", hint.Wrap(fmt.Errorf("%s is another name for a VM", resource.Path()), "give the VM's own resource ID")
	}
	return cloud.ID(vm.ID()), nil
}

type scopes []cloud.Scope

func (s scopes) mayHold(r azurewire.Resource) bool {
	return slices.ContainsFunc(s, func(scope cloud.Scope) bool { return r.MayBeIn(scope.Account, scope.MemberOf) })
}

func (s scopes) hold(instance cloud.Instance) bool {
	return slices.ContainsFunc(s, func(scope cloud.Scope) bool {
		return strings.EqualFold(scope.Account, instance.Account) && strings.EqualFold(scope.Region, instance.Region) &&
			slices.Contains(instance.Groups, strings.ToLower(scope.MemberOf))
	})
}

func refuse(code, format string, args ...any) *attest.Refusal {
	return &attest.Refusal{Code: code, Message: fmt.Sprintf(format, args...)}
}

func noPool(r azurewire.Resource) error {
	refusal := refuse(wire.CodeNoPool, "%s is in no pool", r.Path())
	refusal.Hint = "if this VM should be a node, add a pool for its subscription, region, and scale set or resource group to the server's policy"
	return refusal
}
