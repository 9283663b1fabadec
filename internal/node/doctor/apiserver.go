package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/process"
)

// shortestTokenCap is the lowest --service-account-max-token-expiration that Kubernetes accepts.
const shortestTokenCap = time.Hour

// checkAPIServerFlags checks the running API server's flags, or the manifest's if none runs.
func checkAPIServerFlags(_ context.Context, n *node) (string, error) {
	running, _ := controlplane.RunningAPIServer(n.root)
	args := running.Args
	if running.PID == 0 {
		args = controlplane.ReadManifest(n.root).Args()
	}
	if len(args) == 0 {
		return "", skipped(errors.New("this host has no API server"))
	}
	granted, _ := n.state() // a host that has not joined does not know the lifetime
	return judgeAPIServerFlags(args, granted.Lifetime(identity.KubeletClient))
}

func judgeAPIServerFlags(args []string, clientLifetime time.Duration) (string, error) {
	var faults findings
	if file, _ := process.Flag(args, "authorization-config"); file != layout.AuthorizationFile {
		faults = append(faults, errors.New("the API server lacks --authorization-config="+layout.AuthorizationFile+", so a revoked machine can read through it"))
	}

	value, _ := process.Flag(args, "service-account-max-token-expiration")
	switch limit, _ := time.ParseDuration(value); {
	case limit <= 0:
		faults = append(faults, errors.New("the API server lacks --service-account-max-token-expiration, so a node's certificate can be traded for a token that lasts for years"))
	case clientLifetime > 0 && limit > max(clientLifetime, shortestTokenCap):
		faults = append(faults, fmt.Errorf("the API server's --service-account-max-token-expiration is %s, which outlasts this node's certificate of %s", limit, clientLifetime))
	}
	value, _ = process.Flag(args, "service-account-extend-token-expiration")
	if extends, err := strconv.ParseBool(value); extends || err != nil {
		faults = append(faults, errors.New("the API server lacks --service-account-extend-token-expiration=false, so a node can get tokens that last for a year"))
	}

	lists := func(flag string) bool {
		return slices.Contains(strings.Split(strings.Join(process.FlagValues(args, flag), ","), ","), "NodeRestriction")
	}
	if !lists("enable-admission-plugins") && !lists("admission-control") {
		faults = append(faults, errors.New("the API server lacks the admission plugin NodeRestriction, so a node can change other Nodes and their pods"))
	}
	return "it has the deny list, a cap on tokens, and NodeRestriction", faults.orNil()
}
