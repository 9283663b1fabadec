// Package demo tells, in a lab, how a machine becomes a node by its TPM and
// stays one only as long as it can attest. All that it shows, it observes.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
	"github.com/spirelet/spirelet/internal/node/status"
)

const rotations = 3

var cp, node = lab.ControlPlane, lab.Node(1)

type story struct {
	lab *lab.Lab
	out io.Writer
	// told counts the node's installs that have been shown.
	told   int
	joined time.Time
}

// Run tells the story on out, in a lab that has no hosts yet.
func Run(ctx context.Context, l *lab.Lab, out io.Writer) error {
	s := &story{lab: l, out: out}
	chapters := []struct {
		title string
		tell  func(context.Context) error
	}{
		{"A cluster with no join token, whose certificates last 60 seconds, and a blank machine", s.setUp},
		{"The machine is known by its TPM", s.enroll},
		{"It joins with a line that holds no secret", s.join},
		{"It runs a pod", s.pod},
		{"It attests again for every new certificate", s.rotate},
		{"Without its TPM, it gets no more", s.removeTPM},
		{"With its TPM back, it recovers by itself", s.restoreTPM},
	}
	for i, chapter := range chapters {
		fmt.Fprintf(out, "\n== %d/%d  %s\n\n", i+1, len(chapters), chapter.title)
		if err := chapter.tell(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (s *story) setUp(ctx context.Context) error {
	if err := s.lab.Up(ctx, lab.Cluster{TTL: time.Minute, ServingTTL: 90 * time.Second}); err != nil {
		return err
	}
	if err := s.lab.Boot(ctx, node); err != nil {
		return err
	}
	return s.lab.InstallProduct(ctx, node)
}

func (s *story) enroll(ctx context.Context) error {
	if err := s.show(ctx, node, "spirelet identity"); err != nil {
		return err
	}
	hash, err := node.EKHash(ctx)
	if err != nil {
		return err
	}
	return s.show(ctx, cp, fmt.Sprintf("spirelet-server enroll %s --ek %s --address %s", node, hash, node.Address()))
}

func (s *story) join(ctx context.Context) error {
	line, err := lab.JoinCommand(ctx)
	if err != nil {
		return err
	}
	if err := s.show(ctx, node, line); err != nil {
		return err
	}
	if err := node.WaitReady(ctx); err != nil {
		return err
	}
	s.joined = time.Now()
	if err := s.show(ctx, cp, "kubectl get nodes", "kubeadm token list", "kubectl get csr"); err != nil {
		return err
	}
	return s.show(ctx, node, "kubectl --kubeconfig "+layout.KubeletKubeconfig+" auth whoami")
}

func (s *story) pod(ctx context.Context) error {
	if err := node.RunPod(ctx, "web"); err != nil {
		return err
	}
	return s.show(ctx, cp, "kubectl get pods --all-namespaces", "kubectl logs web")
}

func (s *story) rotate(ctx context.Context) error {
	if err := s.follow(ctx, 1+rotations); err != nil {
		return err
	}
	refused, err := cp.Unauthorized(ctx, time.Time{})
	if err != nil {
		return err
	}
	notReady, err := node.NotReady(ctx, s.joined)
	if err != nil {
		return err
	}
	fmt.Fprintf(s.out, "\nRequests that the API server answered with 401: %d\nTimes that the node was not Ready: %d\n", len(refused), len(notReady))
	if faults := slices.Concat(refused, notReady); len(faults) > 0 {
		return fmt.Errorf("the rotations did not go unnoticed:\n%s", strings.Join(faults, "\n"))
	}
	return nil
}

func (s *story) removeTPM(ctx context.Context) error {
	if err := s.show(ctx, node, "systemctl stop swtpm"); err != nil {
		return err
	}
	fmt.Fprint(s.out, "Waiting for the next rotation to fall due...\n\n")
	err := s.awaitStatus(ctx, func(current status.Status) bool {
		return slices.ContainsFunc(current.Problems, func(p status.Problem) bool { return p.Code == status.CodeAttestationFailed })
	})
	if err != nil {
		return err
	}
	return s.show(ctx, node, `spirelet status || echo "exit status $?"`)
}

func (s *story) restoreTPM(ctx context.Context) error {
	if err := s.show(ctx, node, "systemctl start swtpm"); err != nil {
		return err
	}
	if err := s.follow(ctx, 1); err != nil {
		return err
	}
	if err := s.awaitStatus(ctx, func(current status.Status) bool { return current.Ready }); err != nil {
		return err
	}
	if err := node.WaitReady(ctx); err != nil {
		return err
	}
	fmt.Fprintln(s.out)
	if err := s.show(ctx, node, "spirelet status"); err != nil {
		return err
	}
	return s.show(ctx, cp, "kubectl get node "+node.String(), "kubectl get pod web")
}

// follow shows each certificate as the node installs it, until n were the kubelet's client certificate.
func (s *story) follow(ctx context.Context, n int) error {
	return lab.WaitFor(ctx, time.Duration(n+1)*time.Minute, func(ctx context.Context) error {
		installs, err := node.Installs(ctx, time.Time{})
		if err != nil {
			return err
		}
		verified, err := node.VerifiedKeys(ctx, time.Time{})
		if err != nil {
			return err
		}
		for _, install := range installs[s.told:] {
			if !verified[install.Keys] {
				return fmt.Errorf("the server's log has no attestation for certificate %s", install.Serial)
			}
			fmt.Fprintf(s.out, "%s  %-15s  serial %.12s  the server verified a TPM quote for keys %.8s\n",
				install.Time.Format(time.TimeOnly), install.Role, install.Serial, install.Keys)
			s.told++
			if install.Role == identity.KubeletClient {
				n--
			}
		}
		if n > 0 {
			return errors.New("the kubelet's certificate was not replaced")
		}
		return nil
	})
}

func (s *story) awaitStatus(ctx context.Context, reached func(status.Status) bool) error {
	return lab.WaitFor(ctx, 2*time.Minute, func(ctx context.Context) error {
		current, err := node.Status(ctx)
		if err == nil && !reached(current) {
			return fmt.Errorf("the node's status is still %+v", current)
		}
		return err
	})
}

// show runs commands on a host as if they were typed there.
func (s *story) show(ctx context.Context, host lab.Host, commands ...string) error {
	for _, command := range commands {
		fmt.Fprintf(s.out, "%s$ %s\n", host, command)
		out, err := host.Shell(ctx, "exec 2>&1; "+command)
		if err != nil {
			return err
		}
		for line := range strings.Lines(out) {
			fmt.Fprintln(s.out, strings.TrimRight("    "+line, " \n"))
		}
		fmt.Fprintln(s.out)
	}
	return nil
}
