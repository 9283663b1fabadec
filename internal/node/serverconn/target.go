package serverconn

import (
	"strings"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/identity"
)

// Target is the server that a join line names.
type Target struct {
	Address     string
	TrustDomain spiffeid.TrustDomain
	Pins        []identity.Digest
}

// Args returns the target as the arguments of `spirelet join` or `spirelet control-plane prepare`.
func (t Target) Args() []string {
	args := []string{t.Address, "--trust-domain", t.TrustDomain.Name()}
	for _, pin := range t.Pins {
		args = append(args, "--ca-hash", pin.String())
	}
	return args
}

// JoinLine returns the join line, for a shell.
func (t Target) JoinLine() string {
	args := t.Args()
	if strings.HasPrefix(t.Address, "[") { // a shell would take an IPv6 address for a pattern
		args[0] = "'" + t.Address + "'"
	}
	return "spirelet join " + strings.Join(args, " ")
}
