package kubeadmconfig

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
)

var (
	everything = Options{VerifyKubelets: true, KubeProxy: true}
	unverified = Options{KubeProxy: true}
	undo       = Options{KubeProxy: true, Undo: true}
)

const (
	cluster3 = "apiVersion: " + v1beta3 + "\nkind: ClusterConfiguration\n"
	cluster4 = "apiVersion: " + v1beta4 + "\nkind: ClusterConfiguration\n"
)

func edit(text string, o Options) (string, error) {
	c, err := Parse("kubeadm.yaml", []byte(text))
	if err != nil {
		return "", err
	}
	data, _, err := c.Edit(o)
	return string(data), err
}

func mustEdit(t *testing.T, text string, o Options) string {
	t.Helper()
	out, err := edit(text, o)
	if err != nil {
		t.Fatal(err)
	}
	return out
}

func withArg(name, value string) string {
	return cluster4 + "apiServer:\n  extraArgs:\n    - name: " + name + "\n      value: " + value + "\n"
}

// samples calls test with each testdata/NAME.yaml and its NAME.edited.yaml.
func samples(t *testing.T, test func(t *testing.T, original, edited string)) {
	paths, err := filepath.Glob("testdata/*.edited.yaml")
	if err != nil || len(paths) == 0 {
		t.Fatal("no samples", err)
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			var texts []string
			for _, name := range []string{strings.Replace(path, ".edited", "", 1), path} {
				data, err := os.ReadFile(name)
				if err != nil {
					t.Fatal(err)
				}
				texts = append(texts, string(data))
			}
			test(t, texts[0], texts[1])
		})
	}
}

func TestAnEditAddsOurSettingsOnceAndKeepsTheRest(t *testing.T) {
	samples(t, func(t *testing.T, original, edited string) {
		for _, from := range []string{original, edited, mustEdit(t, original, unverified)} {
			if got := mustEdit(t, from, everything); got != edited {
				t.Errorf("got\n%s", got)
			}
		}
	})
}

func TestUndoGivesTheOriginalBack(t *testing.T) {
	samples(t, func(t *testing.T, original, edited string) {
		for _, from := range []string{original, edited} {
			if got := mustEdit(t, from, undo); got != original {
				t.Errorf("got\n%s", got)
			}
		}
	})
}

func TestVerificationCanBeLeftOffOrTurnedOff(t *testing.T) {
	samples(t, func(t *testing.T, original, edited string) {
		for _, from := range []string{original, edited} {
			if got := mustEdit(t, from, unverified); strings.Contains(got, kubeletCAFlag) || !strings.Contains(got, clientCAFlag) {
				t.Errorf("got\n%s", got)
			}
		}
	})
}

func TestAMissingDocumentIsAdded(t *testing.T) {
	init4 := "apiVersion: " + v1beta4 + "\nkind: InitConfiguration\n"
	if got := mustEdit(t, init4, everything); got != init4+"---\n"+mustEdit(t, cluster4, everything) {
		t.Errorf("got\n%s", got)
	}
	if got := mustEdit(t, cluster3, everything); !strings.HasSuffix(got, "kind: InitConfiguration\nskipPhases:\n  - addon/kube-proxy\n") {
		t.Errorf("got\n%s", got)
	}
}

func TestAClusterWithoutKubeProxyKeepsItsOwnSetting(t *testing.T) {
	for _, original := range []string{cluster4, cluster4 + "proxy:\n  disabled: true\n"} {
		edited := mustEdit(t, original, Options{VerifyKubelets: true})
		if strings.Contains(edited, "proxy") != strings.Contains(original, "proxy") || mustEdit(t, edited, Options{Undo: true}) != original {
			t.Errorf("got\n%s", edited)
		}
	}
}

func TestOnlyTheClusterCAIsReplaced(t *testing.T) {
	for _, flag := range []string{clientCAFlag, kubeletCAFlag} {
		if got := mustEdit(t, withArg(flag, layout.ClusterCAFile), everything); strings.Contains(got, layout.ClusterCAFile) {
			t.Errorf("got\n%s", got)
		}
		own := withArg(flag, "/etc/corp/ca.crt")
		if _, err := edit(own, everything); err == nil || !strings.HasPrefix(err.Error(), "kubeadm.yaml:6: ") {
			t.Errorf("%s: got %v", flag, err)
		}
		if got := mustEdit(t, own, undo); got != own {
			t.Errorf("undo gave\n%s", got)
		}
	}
}

func TestAnOperatorsOwnVerificationIsNotTurnedOff(t *testing.T) {
	if _, err := edit(withArg(kubeletCAFlag, layout.ClusterCAFile), unverified); err == nil || !strings.Contains(err.Error(), "verifies kubelets") {
		t.Errorf("got %v", err)
	}
}

func TestFlagsSharedByAnAliasReachOnlyTheAPIServer(t *testing.T) {
	got := mustEdit(t, cluster3+"apiServer:\n  extraArgs: &common\n    v: \"2\"\nscheduler:\n  extraArgs: *common\n", everything)
	if !strings.Contains(got, "scheduler:\n  extraArgs:\n    v: \"2\"\n---") {
		t.Errorf("got\n%s", got)
	}
}

func TestAFileThatCannotBeEditedSaysWhy(t *testing.T) {
	for text, want := range map[string]string{
		"":                          " has no ClusterConfiguration",
		"kind: JoinConfiguration\n": " has no ClusterConfiguration",
		"just words\n":              `:1: expected "key: value" lines`,
		strings.Replace(cluster3, "beta3", "beta9", 1):                 `:1: ClusterConfiguration has apiVersion "kubeadm.k8s.io/v1beta9"`,
		cluster4 + "---\n" + cluster4:                                  ":4: a second ClusterConfiguration",
		cluster4 + "apiServer: {}\napiServer: {}\n":                    `:4: "apiServer" is given twice`,
		cluster4 + "apiServer:\n  extraArgs:\n    v: \"2\"\n":          ":5: extraArgs: expected a list",
		cluster3 + "apiServer:\n  extraArgs:\n    - name: v\n":         `:5: extraArgs: expected "key: value" lines`,
		withArg(clientCAFlag, "/a") + "    - {name: client-ca-file}\n": ":7: extraArgs: client-ca-file is given twice",
	} {
		if _, err := edit(text, everything); err == nil || !strings.HasPrefix(err.Error(), "kubeadm.yaml"+want) {
			t.Errorf("%q:\n got %v\nwant %s", text, err, want)
		}
	}
}
