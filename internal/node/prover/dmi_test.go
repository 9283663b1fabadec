package prover

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
)

type dmi map[string]string

func (values dmi) root(t *testing.T) layout.Root {
	t.Helper()
	t.Setenv(DMIEnv, "")
	root := layout.Root(t.TempDir())
	for name, value := range values {
		if err := os.MkdirAll(root.Path(layout.DMIDir), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(filepath.Join(root.Path(layout.DMIDir), name), []byte(value+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return root
}

func TestTheFirmwareDecidesTheProver(t *testing.T) {
	for name, c := range map[string]struct {
		values dmi
		want   string
	}{
		"no DMI":         {nil, "tpm"},
		"a server":       {dmi{"sys_vendor": "Dell Inc.", "product_name": "PowerEdge R650", "product_uuid": "ec2e1916-9099-7caf-fd21-012345abcdef"}, "tpm"},
		"Hyper-V":        {dmi{"sys_vendor": "Microsoft Corporation", "product_name": "Virtual Machine", "chassis_asset_tag": "4517-8062-1130-7754-2209-6381-05"}, "tpm"},
		"Xen":            {dmi{"sys_vendor": "Xen", "bios_version": "4.17"}, "tpm"},
		"a Chromebook":   {dmi{"sys_vendor": "Google", "product_name": "Eve"}, "tpm"},
		"EC2 on Nitro":   {dmi{"sys_vendor": "Amazon EC2", "product_name": "m7g.large"}, "aws"},
		"EC2 on Xen":     {dmi{"sys_vendor": "Xen", "bios_version": "4.11.amazon"}, "aws"},
		"Compute Engine": {dmi{"sys_vendor": "Google", "product_name": "Google Compute Engine"}, "gcp"},
		"Azure":          {dmi{"sys_vendor": "Microsoft Corporation", "chassis_asset_tag": "7783-7084-3265-9085-8269-3286-77"}, "azure"},
	} {
		prover, err := Prover(config.Default(), c.values.root(t))
		if err != nil || prover.Kind() != c.want {
			t.Errorf("%s: got %v, %v; want %s", name, prover, err, c.want)
		}
	}
}

func TestTheConfigurationOutranksTheFirmware(t *testing.T) {
	cfg := config.Default()
	cfg.Evidence = "tpm"
	if got := Kind(cfg, dmi{"sys_vendor": "Amazon EC2"}.root(t)); got != "tpm" {
		t.Errorf("got %s", got)
	}
}

func TestTheEnvironmentNamesAnotherDMIFolder(t *testing.T) {
	own, other := dmi{"sys_vendor": "Amazon EC2"}.root(t), dmi{"product_name": "Google Compute Engine"}.root(t)
	t.Setenv(DMIEnv, other.Path(layout.DMIDir))
	if got := Kind(config.Default(), own); got != "gcp" {
		t.Errorf("got %s", got)
	}
}
