package hostprep

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/kubelet"
)

const (
	// BackgroundUnit runs the join line again, with --wait.
	BackgroundUnit  = "spirelet-adopt.service"
	backgroundLimit = 24 * time.Hour

	othersPoll = 2 * time.Second
	// endpointPatience is for a load balancer to notice that this host's API server is back.
	endpointPatience = time.Minute
)

// Waiting means that this host's API server is ready, and others are not. Until they
// are, they would refuse the kubelet and kube-proxy whenever the endpoint led to them.
type Waiting struct {
	// Hosts are the names of their Nodes.
	Hosts []string
	node  string
}

func (w *Waiting) Error() string {
	return "the API server on " + strings.Join(w.Hosts, " and ") + " does not trust the SPIRE root yet"
}

func (h Host) checkOthers(ctx context.Context, node string, stored controlplane.StoredFlags) error {
	patient, cancel := context.WithTimeout(ctx, endpointPatience)
	defer cancel()
	var hosts []string
	err := retry.Poll(patient, retry.Every(othersPoll), func() (err error) {
		hosts, err = h.unprepared(ctx, node, stored)
		return err
	})
	if err != nil || len(hosts) == 0 {
		return err
	}
	return &Waiting{hosts, node}
}

// unprepared returns the other hosts whose API server does not trust the root, or may yet be rolled back.
func (h Host) unprepared(ctx context.Context, node string, stored controlplane.StoredFlags) (hosts []string, err error) {
	trust, err := controlplane.ReadTrust(h.Root, stored.ClusterCAFile)
	if err != nil {
		return nil, err
	}
	api, err := h.admin()
	if err != nil {
		return nil, err
	}
	defer api.Close()
	var pods struct{ Items []apiServerPod }
	query := url.Values{"labelSelector": {"component=kube-apiserver,tier=control-plane"}}
	if err := api.Get(ctx, "/api/v1/namespaces/kube-system/pods?"+query.Encode(), &pods); err != nil {
		return nil, fmt.Errorf("listing the API servers: %w", err)
	}
	// Any node can create a mirror pod, but none can give itself the label.
	var nodes struct {
		Items []struct{ Metadata struct{ Name string } }
	}
	if err := api.Get(ctx, "/api/v1/nodes?"+url.Values{"labelSelector": {layout.ControlPlaneLabel}}.Encode(), &nodes); err != nil {
		return nil, fmt.Errorf("listing the control-plane Nodes: %w", err)
	}
	isHost := map[string]bool{}
	for _, n := range nodes.Items {
		isHost[n.Metadata.Name] = true
	}
	for _, pod := range pods.Items {
		if isHost[pod.Spec.NodeName] && !pod.trusts(ctx, api, trust.Roots) {
			hosts = append(hosts, pod.Spec.NodeName)
		}
	}
	// Read the restart lock last. A host takes it before it changes its manifest, and keeps it until the change can no
	// longer be rolled back.
	holder, err := lockHolder(ctx, api)
	hosts = slices.DeleteFunc(append(hosts, holder), func(name string) bool { return name == node || name == "" })
	slices.Sort(hosts)
	return slices.Compact(hosts), err
}

// apiServerPod is the mirror of a static pod.
type apiServerPod struct {
	Metadata struct {
		Annotations struct {
			Address string `json:"kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint"`
		}
	}
	Spec struct {
		NodeName   string
		Containers []struct{ Command, Args []string }
	}
}

// trusts asks the API server itself, because its mirror pod may be a minute behind. For one that is down, the pod counts.
func (p apiServerPod) trusts(ctx context.Context, api *kubeapi.Client, roots certset.Set) bool {
	if address := p.Metadata.Annotations.Address; address != "" {
		if err := api.At(address).CheckListsRoot(ctx, roots); err == nil || errors.Is(err, kubeapi.ErrRootNotListed) {
			return err == nil
		}
	}
	return slices.ContainsFunc(p.Spec.Containers, func(c struct{ Command, Args []string }) bool {
		return slices.Contains(slices.Concat(c.Command, c.Args), "--client-ca-file="+layout.APIServerCAFile)
	})
}

func lockHolder(ctx context.Context, api *kubeapi.Client) (string, error) {
	var lock struct{ Data struct{ Holder string } }
	err := api.Get(ctx, controlplane.RestartLockPath, &lock)
	if kubeapi.Code(err) == http.StatusNotFound { // join says what is missing
		return "", nil
	}
	return lock.Data.Holder, err
}

// Await waits for the other hosts, and reports whether this one still has to be adopted.
func (h Host) Await(ctx context.Context, waiting *Waiting) (needed bool, err error) {
	h.step("wait", "%v: run the join line there", waiting)
	err = retry.Poll(ctx, retry.Every(othersPoll), func() error {
		if needed = !kubelet.Managed(h.Root); !needed {
			return nil
		}
		stored, err := h.readStored(ctx)
		if err != nil {
			return err
		}
		if !stored.TrustRoot {
			return retry.Permanent(errors.New("the adoption was given up: the cluster's kubeadm configuration no longer has spirelet's settings"))
		}
		if waiting.Hosts, err = h.unprepared(ctx, waiting.node, stored); err == nil && len(waiting.Hosts) > 0 {
			return waiting
		}
		return err
	})
	return needed, err
}

// AwaitInBackground leaves the rest to a unit that runs this command line with --wait. So the operator runs the line
// once on each host, in any order, and need not run them at the same time.
func (h Host) AwaitInBackground(ctx context.Context, waiting *Waiting, args []string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	units, err := systemd.Connect(ctx)
	if err != nil {
		return err
	}
	defer units.Close()
	err = units.StartBackground(ctx, systemd.Background{
		Unit: BackgroundUnit, Description: "spirelet: adopts this host once every API server trusts the SPIRE root",
		Command: slices.Concat([]string{self}, args, []string{"--wait"}), Limit: backgroundLimit,
		Environment: slices.DeleteFunc(os.Environ(), func(entry string) bool {
			name, _, _ := strings.Cut(strings.ToUpper(entry), "=")
			return name != "PATH" && !strings.HasPrefix(name, "SPIRELET_") && !strings.HasSuffix(name, "_PROXY")
		}),
	})
	if err != nil {
		return fmt.Errorf("%w, and nothing can wait for that here: %w", waiting, err)
	}
	h.step("pending", "%v. Run the join line there; if such a host is gone, delete its Node", waiting)
	h.step("pending", "%s then moves this host's kubelet to spirelet's certificates. It waits for a day, or until a reboot; `journalctl -u %[1]s` shows it", BackgroundUnit)
	return nil
}
