package lab

import (
	"context"
	"fmt"
	"strings"

	"github.com/spirelet/spirelet/internal/base/layout"
)

// The ports of [ControlPlane] that [Host.CutOff] can take away.
const (
	SPIREPort     = 8081
	APIServerPort = 6443
)

// CutOff drops the host's packets to and from a port of other hosts, until
// [Host.Reconnect] or a power cut. Nothing tells either end.
func (h Host) CutOff(ctx context.Context, port int) error {
	_, err := h.Run(ctx, "nft", fmt.Sprintf(`table inet cut%d {
		chain in { type filter hook input priority 0; tcp sport %[1]d drop; }
		chain out { type filter hook output priority 0; tcp dport %[1]d drop; }
	}`, port))
	return err
}

// Reconnect ends a [Host.CutOff].
func (h Host) Reconnect(ctx context.Context, port int) error {
	_, err := h.Run(ctx, "nft", fmt.Sprintf("delete table inet cut%d", port))
	return err
}

// Freeze stops every process of a unit until [Host.Thaw]. Its sockets stay open, and silent.
func (h Host) Freeze(ctx context.Context, unit string) error {
	_, err := h.Run(ctx, "systemctl", "kill", "--signal=STOP", unit)
	return err
}

// Thaw ends a [Host.Freeze].
func (h Host) Thaw(ctx context.Context, unit string) error {
	_, err := h.Run(ctx, "systemctl", "kill", "--signal=CONT", unit)
	return err
}

// TPMHandles returns the handles of the host's TPM, between two attestations:
// the objects and sessions that are loaded, and the persistent objects and NV indices.
func (h Host) TPMHandles(ctx context.Context) (loaded, stored []string, err error) {
	list := func(kinds string) ([]string, error) {
		out, err := h.Run(ctx, "flock", "--wait=5", layout.TPMDir+"/lock", "timeout", "5", "bash", "-ec",
			"for kind in "+kinds+"; do tpm2_getcap "+tcti+" handles-$kind; done")
		return strings.Fields(strings.ReplaceAll(out, "-", "")), err
	}
	if loaded, err = list("transient loaded-session saved-session"); err != nil {
		return nil, nil, err
	}
	stored, err = list("persistent nv-index")
	return loaded, stored, err
}

// Processes returns the machine's numbers for the host's processes.
func (h Host) Processes() (pids []int) {
	cgroups, _ := h.cgroups() // without them the host is off
	for _, root := range cgroups[:min(1, len(cgroups))] {
		for _, cgroup := range cgroupTree(root) {
			pids = append(pids, cgroupProcesses(cgroup)...)
		}
	}
	return pids
}
