package host

import (
	"crypto/x509"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
)

func TestTheSyncsMetricsFollowTheServers(t *testing.T) {
	root := layout.Root(t.TempDir())
	if got := SyncMetricsAddress(root); got != "127.0.0.1:9812" {
		t.Errorf("with a site's own SPIRE: %q", got)
	}
	for given, want := range map[string]string{DefaultMetricsAddress: "127.0.0.1:9812", ":9900": ":9901", "[fd00::1]:9811": "[fd00::1]:9812", "": "", ":0": "", ":65535": ""} {
		text, err := renderConfig(root, Options{MetricsAddress: given}, authority{certificate: new(x509.Certificate)})
		if err == nil {
			_, err = atomicfile.Ensure(root.Path(layout.ServerConfigFile), text, 0o600, 0o700)
		}
		if got := SyncMetricsAddress(root); err != nil || got != want {
			t.Errorf("%q gives %q, %v", given, got, err)
		}
	}
	for text, want := range map[string]string{
		"plugin_args = [\n  \"plugin\", \"attestor\",\n  \"--metrics-address=\",\n]":          "",
		`plugin_args = ["plugin", "attestor", "--metrics-address", ""]`:                       "",
		`plugin_args = ["plugin", "attestor", "--metrics-address", ":9900"]`:                  ":9901",
		"# plugin_args = [\"--metrics-address=:1\"]\n// \"--metrics-address=:2\"\n":           "127.0.0.1:9812",
		`plugin_args = ["plugin", "attestor", "--metrics-address="] # "--metrics-address=:1"`: "",
	} {
		_, err := atomicfile.Ensure(root.Path(layout.ServerConfigFile), []byte(text), 0o600, 0o700)
		if got := SyncMetricsAddress(root); err != nil || got != want {
			t.Errorf("%s gives %q, %v", text, got, err)
		}
	}
}

func TestAConfigurationWithoutTheEntryCachesSettingsIsNoticed(t *testing.T) {
	root := layout.Root(t.TempDir())
	if got := EntryCacheWarning(root); got != "" {
		t.Errorf("with a site's own SPIRE: %s", got)
	}
	shipped, err := renderConfig(root, Options{}, authority{certificate: new(x509.Certificate)})
	if err != nil {
		t.Fatal(err)
	}
	for text, want := range map[string]string{
		string(shipped):                               "",
		"server {\n}":                                 "every 5 s",
		"  # events_based_cache = true":               "every 5 s",
		"experimental { events_based_cache = true }":  "for a day",
		"experimental { events_based_cache = false }": "",
	} {
		_, err := atomicfile.Ensure(root.Path(layout.ServerConfigFile), []byte(text), 0o600, 0o700)
		if got := EntryCacheWarning(root); err != nil || !strings.Contains(got, want) || (got == "") != (want == "") {
			t.Errorf("%.50q gives %q, %v", text, got, err)
		}
	}
}
