package attest

import (
	"bytes"
	"crypto"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
)

// Grant is what the server decided for a machine that proved itself.
type Grant struct {
	// Node is the machine's name in Kubernetes.
	Node string `json:"node"`
	// Addresses are those in the node's serving certificate, in the policy's order.
	Addresses []netip.Addr `json:"addresses"`
	// ProviderID names a cloud machine to the cloud's controller manager.
	ProviderID string `json:"providerID,omitempty"`
	// Roles are the certificates that the node gets.
	Roles []Role `json:"roles"`
	// APIServer is the URL of the cluster.
	APIServer string `json:"apiServer"`
	// ClusterCA is the PEM bundle that verifies the API server.
	ClusterCA string `json:"clusterCA"`
	// Warnings are the refusals that the policy only reports, such as that of a
	// report-only boot profile.
	Warnings []Refusal `json:"warnings,omitempty"`
	// Time is the server's clock at the grant.
	Time time.Time `json:"time,omitzero"`
	// MachineGroup is a further group of the node's client certificates, by which the cluster can deny this machine alone.
	MachineGroup string `json:"machineGroup,omitempty"`
	// PollSeconds is how often the server wants the node's SPIRE agent to poll. It grows with the fleet.
	PollSeconds int64 `json:"pollSeconds,omitempty"`
	// Taints are those with which the kubelet registers.
	Taints []Taint `json:"taints,omitempty"`
	// ControlPlane is set if the policy lets the machine be a control-plane host.
	ControlPlane bool `json:"controlPlane,omitempty"`
	// DenyList is the server's signed list of denied callers, if the request asked for it.
	// It is empty if the server has none that it can send.
	DenyList string `json:"denyList,omitempty"`
	// KeyVoucher is the server's signed statement that this attestation covered Request.TransferKey.
	KeyVoucher string `json:"keyVoucher,omitempty"`
}

// Taint is one of a Node's taints.
type Taint struct {
	Key    string `json:"key"`
	Value  string `json:"value,omitempty"`
	Effect string `json:"effect"`
}

// maxTaints is above what a policy allows.
const maxTaints = 64

// A taint ends up in the kubelet's flags, where a comma or a space would begin another.
var (
	taintKey   = regexp.MustCompile(`^([a-z0-9][-a-z0-9.]*/)?[A-Za-z0-9][-A-Za-z0-9_.]*$`)
	taintValue = regexp.MustCompile(`^[-A-Za-z0-9_.]*$`)
)

func (t Taint) check() error {
	const maxKey, maxValue = 253 + 1 + 63, 63
	if len(t.Key) > maxKey || !taintKey.MatchString(t.Key) || len(t.Value) > maxValue || !taintValue.MatchString(t.Value) ||
		!slices.Contains([]string{"NoSchedule", "PreferNoSchedule", "NoExecute"}, t.Effect) {
		return fmt.Errorf("%.200q is not a taint", t.Key+"="+t.Value+":"+t.Effect)
	}
	return nil
}

// Role is one certificate of a node.
type Role struct {
	Name            string `json:"name"`
	LifetimeSeconds int64  `json:"lifetimeSeconds"`
	// User and Groups are what an identity that the policy names is in
	// Kubernetes, besides the groups of all the node's client certificates.
	// The kubelet's and kube-proxy's roles have neither.
	User   string   `json:"user,omitempty"`
	Groups []string `json:"groups,omitempty"`
	// Direct is set if the certificate goes to a program that calls the Workload
	// API itself, and not to spirelet's daemon.
	Direct bool `json:"direct,omitempty"`
}

func (r Role) check() error {
	if identity.Role(r.Name).IsBuiltIn() {
		if r.User != "" || len(r.Groups) > 0 || r.Direct {
			return fmt.Errorf("the role %s cannot be given a user, groups or selectors", r.Name)
		}
		return nil
	}
	if _, err := identity.ParseNamed(r.Name); err != nil {
		return err
	}
	if err := identity.CheckAccount(r.User, r.Groups); err != nil {
		return fmt.Errorf("the identity %s: %w", r.Name, err)
	}
	return nil
}

// providerID allows the brackets and letters of an Azure resource group, and nothing that a unit
// file or a shell would interpret.
var providerID = regexp.MustCompile(`^[a-z]+://[\pL\pN/._:()-]+$`)

// maxProviderID is not in the pattern, which would then take a millisecond to compile at each start.
const maxProviderID = 1024

// check keeps a server's mistake out of the node's units and kubeconfigs.
func (g Grant) check() error {
	if err := identity.CheckName(g.Node); err != nil {
		return err
	}
	if g.ProviderID != "" && (len(g.ProviderID) > maxProviderID || !providerID.MatchString(g.ProviderID)) {
		return fmt.Errorf("the provider ID %q is not of the form CLOUD://PATH", g.ProviderID)
	}
	if server, err := url.Parse(g.APIServer); err != nil || server.Scheme != "https" || server.Host == "" {
		return fmt.Errorf("the API server %q is not an https URL", g.APIServer)
	}
	if !x509.NewCertPool().AppendCertsFromPEM([]byte(g.ClusterCA)) {
		return errors.New("the cluster CA holds no certificate")
	}
	if g.MachineGroup != "" {
		if err := identity.CheckMachineGroup(g.MachineGroup); err != nil {
			return err
		}
	}
	if len(g.Taints) > maxTaints {
		return fmt.Errorf("it has %d taints, and a node at most %d", len(g.Taints), maxTaints)
	}
	for _, taint := range g.Taints {
		if err := taint.check(); err != nil {
			return err
		}
	}
	if most := len(identity.Roles()) + identity.MaxNamed; len(g.Roles) > most {
		return fmt.Errorf("it has %d roles, and a node at most %d", len(g.Roles), most)
	}
	for i, role := range g.Roles {
		if err := role.check(); err != nil {
			return err
		}
		if slices.ContainsFunc(g.Roles[:i], func(earlier Role) bool { return earlier.Name == role.Name }) {
			return fmt.Errorf("it has the role %s twice", role.Name)
		}
	}
	return nil
}

// Refusal is the server's decision not to admit a machine.
type Refusal struct {
	// Code is stable across releases, such as "not-enrolled".
	Code string `json:"code"`
	// Message says what is wrong.
	Message string `json:"message"`
	// Hint says what the operator can do about it.
	Hint string `json:"hint,omitempty"`
}

func (r *Refusal) Error() string { return fmt.Sprintf("%s (%s)", r.Message, r.Code) }

// KeysHash returns the hash that stands for a set of keys in a Request and in
// the server's audit log: in hex, the SHA-256 of their DER
// SubjectPublicKeyInfos, sorted and joined.
func KeysHash(keys ...crypto.PublicKey) (string, error) {
	encoded := make([][]byte, len(keys))
	for i, key := range keys {
		var err error
		if encoded[i], err = x509.MarshalPKIXPublicKey(key); err != nil {
			return "", err
		}
	}
	slices.SortFunc(encoded, bytes.Compare)
	sum := sha256.Sum256(slices.Concat(encoded...))
	return hex.EncodeToString(sum[:]), nil
}
