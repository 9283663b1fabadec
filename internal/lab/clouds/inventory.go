package clouds

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"path/filepath"
	"sync"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

// instance is what tools/cloudmanager reads of a VM.
type instance struct {
	Kind, Name, PrivateDNSName, ProviderID, Region string
	Stopped, Gone                                  bool
	// No host has Secondary or Public, and no server grants them.
	Primary, Secondary, Public netip.Addr

	number int
}

// ManagerFlags are those of tools/cloudmanager, for the clouds that were opened with a Dir that matches dirs.
func ManagerFlags(kubeconfig, dirs string) []string {
	return []string{
		"--cloud-provider=lab", "--cloud-config=" + filepath.Join(dirs, "vm-*.json"), "--kubeconfig=" + kubeconfig,
		"--secure-port=0", "--configure-cloud-routes=false", "--controllers=cloud-node-controller,cloud-node-lifecycle-controller",
		// A vendor's takes up to five minutes to see a new address.
		"--node-status-update-frequency=3s",
		// With the default lease, it would exit whenever the machine is busy.
		"--leader-elect-lease-duration=25s", "--leader-elect-renew-deadline=20s",
	}
}

// inventory keeps a file for each VM, in the folder with which its cloud was opened.
type inventory struct {
	mu        sync.Mutex
	dirs      map[string]string
	instances map[cloud.ID]*instance
}

func (v *inventory) open(kind, dir string) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.dirs[kind] = dir
	for _, i := range v.instances {
		if err := v.save(i); err != nil {
			return err
		}
	}
	return nil
}

func (v *inventory) add(vm VM) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if len(vm.Instance.Addresses) == 0 {
		return nil
	}
	n := len(v.instances) + 1
	i := &instance{
		Kind: vm.Kind, Name: vm.Instance.Name, PrivateDNSName: vm.Instance.PrivateDNSName, ProviderID: vm.Instance.ProviderID, Region: vm.Instance.Region,
		// Both ranges are reserved for documentation.
		Primary: vm.Instance.Addresses[0], Secondary: netip.AddrFrom4([4]byte{198, 51, 100, byte(n)}), Public: netip.AddrFrom4([4]byte{203, 0, 113, byte(n)}),
		number: n,
	}
	v.instances[vm.ID] = i
	return v.save(i)
}

func (v *inventory) change(c Change) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	i := v.instances[c.ID]
	if i == nil {
		return nil
	}
	i.Primary, i.Stopped, i.Gone = c.Address, c.State == cloud.Stopped, c.State != cloud.Stopped && c.State != cloud.Running
	return v.save(i)
}

func (v *inventory) save(i *instance) error {
	dir, opened := v.dirs[i.Kind]
	if !opened {
		return nil
	}
	text, err := json.Marshal(i)
	if err != nil {
		return err
	}
	return atomicfile.Write(filepath.Join(dir, fmt.Sprintf("vm-%d.json", i.number)), text, 0o644)
}
