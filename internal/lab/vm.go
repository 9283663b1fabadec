package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	"github.com/spirelet/spirelet/internal/lab/clouds"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/prover"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

// A host's machineDir holds what is not on its disk: its DMI values, and the
// sockets behind its loopback ports. The host sees it at machineMount.
const (
	machineDir   = "machine"
	machineMount = "/mnt/machine"
	metadataPort = 8169
)

// machineEnv keeps spirelet from the real machine's DMI, which a host can see,
// and from any real metadata address.
var machineEnv = []string{
	prover.DMIEnv + "=" + machineMount + "/dmi",
	fmt.Sprintf("%s=http://127.0.0.1:%d", config.MetadataEnv, metadataPort),
}

var bareMetalDMI = map[string]string{"sys_vendor": "spirelet", "product_name": "lab host"}

func (h Host) socket(port int) string { return h.path(machineDir, fmt.Sprintf("%d.sock", port)) }

// forwarder returns the unit that leads a loopback port to the host's socket for it.
func forwarder(port int) string { return fmt.Sprintf("lab-forward@%d.socket", port) }

func (h Host) setDMI(values map[string]string) error {
	errs := []error{os.RemoveAll(h.path(machineDir, "dmi"))}
	for name, value := range values {
		errs = append(errs, writeLines(h.path(machineDir, "dmi", name), []string{value}))
	}
	return errors.Join(errs...)
}

// Launch is [Lab.Boot] for VMs of an age in the pool that [Lab.OpenClouds] adds for
// that cloud. They have a TPM too, as many real ones do.
func (l *Lab) Launch(ctx context.Context, kind string, age time.Duration, hosts ...Host) error {
	l.say("launching %v in %s", hosts, kind)
	if err := l.startFakes(ctx); err != nil {
		return err
	}
	return Each(ctx, hosts, func(ctx context.Context, h Host) error {
		if err := h.createDisk(l.layers); err != nil {
			return err
		}
		return h.launch(ctx, kind, age)
	})
}

// LaunchCopy launches h from an image of the disk of a VM that is powered off.
func (l *Lab) LaunchCopy(ctx context.Context, h, original Host) error {
	l.say("launching %s from an image of %s", h, original)
	if err := h.createDisk(l.layers); err != nil {
		return err
	}
	// Left out is what cloud-init and a network plugin would write anew, and the TPM.
	const script = `tar --create --xattrs --xattrs-include='*' --directory="$1" --warning=no-file-ignored \
		--exclude=./etc/{hostname,machine-id,cni} --exclude=./var/lib/swtpm . |
		tar --extract --xattrs --xattrs-include='*' --directory="$2"`
	if _, err := run(ctx, "bash", "-o", "pipefail", "-c", script, "bash", original.path("disk"), h.path("disk")); err != nil {
		return err
	}
	return h.launch(ctx, original.VM().Kind, 0)
}

func (h Host) launch(ctx context.Context, kind string, age time.Duration) error {
	machine := cloudfake.Machine{Name: h.name, Addresses: []netip.Addr{netip.MustParseAddr(h.Address())}, Age: age}
	vm, err := fakes.Launch(clouds.Order{Kind: kind, Socket: h.socket(metadataPort), Machine: machine})
	if err != nil {
		return err
	}
	record, err := json.Marshal(vm)
	if err := errors.Join(err, writeFile(h.path("vm.json"), record, 0o644), h.setDMI(vm.DMI)); err != nil {
		return err
	}
	return h.Start(ctx)
}

// VM returns the host as its cloud launched it, or the zero VM if it is in none.
func (h Host) VM() (vm clouds.VM) {
	if record, err := os.ReadFile(h.path("vm.json")); err == nil {
		_ = json.Unmarshal(record, &vm) // launch wrote it
	}
	return vm
}

// NodeName returns the name of the host's Node.
func (h Host) NodeName() string {
	if name := h.VM().Instance.Name; name != "" {
		return name
	}
	return h.name
}

// SetCloudState changes what the cloud's API says of a VM, and not its power.
func (h Host) SetCloudState(state cloud.State) error {
	vm := h.VM()
	return fakes.Change(clouds.Change{Kind: vm.Kind, ID: vm.ID, State: state, Address: netip.MustParseAddr(h.Address())})
}

// StartAtNewAddress starts a stopped VM at its second address.
func (h Host) StartAtNewAddress(ctx context.Context) error {
	if err := os.WriteFile(h.path(movedFile), nil, 0o600); err != nil {
		return err
	}
	if _, err := run(ctx, "nsenter", "--net="+switchNamespace, "ip", "route", "replace", h.podSubnet(), "via", h.Address()); err != nil {
		return err
	}
	if err := h.SetCloudState(cloud.Running); err != nil {
		return err
	}
	return h.Start(ctx)
}
