package kubeadmconfig

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/server/cluster"
)

// lostEdits compares an API server's container, given as YAML, with a configuration and a patch.
func lostEdits(t *testing.T, config, patch, container string) string {
	t.Helper()
	c, err := Parse("stored", []byte(cluster4+config))
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	if patch != "" {
		if err := os.WriteFile(filepath.Join(dir, "kube-apiserver.yaml"), []byte(patch), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	patches, err := ReadPatches(dir)
	if err != nil {
		t.Fatal(err)
	}
	var pod cluster.StaticPod
	if err := yaml.Unmarshal([]byte("["+container+"]"), &pod.Spec.Containers); err != nil {
		t.Fatal(err)
	}
	hosts := []host{{"cp1", map[string]cluster.StaticPod{cluster.APIServerPod: pod}}}
	return strings.Join(append(c.carryOver(hosts, Options{Patches: patches}, nil), c.notes...), "\n")
}

func TestAWrapperIsRefusedUnlessAPatchPutsItThere(t *testing.T) {
	for patch, refused := range map[string]bool{
		"": true,
		"[{op: add, path: /spec/containers/0/command/-, value: --v=2}]":                                true,
		"[{op: add, path: /spec/containers/0/command/1, value: --v=2}]":                                true,
		"[{op: replace, path: /spec/containers/0/command/2, value: --v=2}]":                            true,
		"[{op: test, path: /spec/containers/0/command/0, value: /go-runner}]":                          true,
		"[{op: add, path: /spec/containers/0/command/0, value: /another}]":                             true,
		"[{op: add, path: /spec/containers/-, value: {name: kms, command: [/go-runner]}}]":             true,
		"spec: {containers: [{name: kms, command: [/go-runner]}]}":                                     true,
		"spec: {containers: [{name: kube-apiserver, command: [kube-apiserver]}]}":                      true,
		"spec: {containers: [{name: kube-apiserver, livenessProbe: {exec: {command: [/go-runner]}}}]}": true,

		"[{op: add, path: /spec/containers/0/command/0, value: /go-runner}]":                              false,
		"[{op: replace, path: /spec/containers/0/command/0, value: /go-runner}]":                          false,
		"[{op: replace, path: /spec/containers/0/command, value: [/go-runner, kube-apiserver]}]":          false,
		"[{op: replace, path: /spec/containers/0, value: {name: kube-apiserver, command: [/go-runner]}}]": false,
		"spec: {containers: [{name: kube-apiserver, command: [/go-runner, kube-apiserver]}]}":             false,
	} {
		lost := lostEdits(t, "", patch, "{command: [/go-runner, kube-apiserver, --audit-log-path=/a]}")
		if strings.Contains(lost, "started by another command") != refused {
			t.Errorf("with the patch %q, got:\n%s", patch, lost)
		}
	}
}

func TestAMissingCommandIsRefusedUnlessAPatchRemovesIt(t *testing.T) {
	for patch, refused := range map[string]bool{
		"spec: {containers: [{name: kube-apiserver, args: [command]}]}": true,
		"spec: {containers: [{name: kube-apiserver, command: null}]}":   false,
		"[{op: remove, path: /spec/containers/0/command}]":              false,
	} {
		if lost := lostEdits(t, "", patch, "{args: [--v=2]}"); strings.Contains(lost, "started by another command") != refused {
			t.Errorf("with the patch %q, got:\n%s", patch, lost)
		}
	}
}
