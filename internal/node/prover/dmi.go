package prover

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/pkg/attest/aws"
	"github.com/spirelet/spirelet/pkg/attest/azure"
	"github.com/spirelet/spirelet/pkg/attest/gcp"
	"github.com/spirelet/spirelet/pkg/attest/tpm"
)

// DMIEnv is the environment variable that names another folder than layout.DMIDir.
const DMIEnv = "SPIRELET_DMI"

// azureAssetTag is all that tells an Azure VM from one on any other Hyper-V.
const azureAssetTag = "7783-7084-3265-9085-8269-3286-77"

// Kind returns the configured kind of evidence or, for "auto", the one that the
// firmware suggests. It never asks the network: outside a cloud, anyone may
// answer at a metadata address.
func Kind(cfg config.Config, root layout.Root) string {
	if cfg.Evidence != config.AutoEvidence {
		return cfg.Evidence
	}
	dir := cmp.Or(os.Getenv(DMIEnv), root.Path(layout.DMIDir))
	dmi := func(name string) string {
		value, _ := os.ReadFile(filepath.Join(dir, name)) // many boards have no DMI
		return strings.TrimSpace(string(value))
	}
	switch {
	// EC2's older instance types name Xen as their vendor.
	case dmi("sys_vendor") == "Amazon EC2", dmi("sys_vendor") == "Xen" && strings.HasSuffix(dmi("bios_version"), ".amazon"):
		return aws.Kind
	case dmi("product_name") == "Google Compute Engine":
		return gcp.Kind
	case dmi("chassis_asset_tag") == azureAssetTag:
		return azure.Kind
	}
	return tpm.Kind
}

// IsCloud reports whether the node's Kind is a cloud's.
func IsCloud(cfg config.Config, root layout.Root) bool { return Kind(cfg, root) != tpm.Kind }
