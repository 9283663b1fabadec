package kubeadmconfig

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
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

func TestAVariableWithAnotherValueIsRefused(t *testing.T) {
	const (
		small, large = "{name: GOMEMLIMIT, value: 2GiB}", "{name: GOMEMLIMIT, value: 8GiB}"
		reference    = "{name: GOMEMLIMIT, valueFrom: {resourceFieldRef: {resource: limits.memory}}}"
		proxy        = "{name: HTTPS_PROXY, value: 'http://u:hunter2@proxy.test'}"
	)
	patchWith := func(env string) string { return "spec: {containers: [{name: kube-apiserver, env: [" + env + "]}]}" }
	for name, c := range map[string]struct {
		configured, patch, manifest string
		refused                     bool
	}{
		"the same value":                  {small, "", small, false},
		"another value":                   {small, "", large, true},
		"the same reference":              {reference, "", reference, false},
		"a value for a reference":         {reference, "", large, true},
		"a reference for a value":         {small, "", reference, true},
		"the last configured counts":      {large + "," + small, "", large, true},
		"the last in the manifest too":    {small, "", large + "," + small, false},
		"a patched value":                 {small, patchWith(large), large, false},
		"a patched reference":             {small, patchWith(reference), reference, false},
		"patched by position":             {small, "[{op: replace, path: /spec/containers/0/env/0/value, value: 8GiB}]", large, false},
		"not the patch's value":           {"", patchWith(small), large, true},
		"a proxy from the shell":          {"", "", proxy, false},
		"a configured proxy":              {proxy, "", proxy, false},
		"another proxy than configured":   {"{name: HTTPS_PROXY, value: 'http://other.test'}", "", proxy, true},
		"our record, from before an edit": {"{name: " + recordVariable + ", value: '{}'}", "", "{name: " + recordVariable + ", value: '{\"v\": {}}'}", false},
	} {
		lost := lostEdits(t, "apiServer: {extraEnvs: ["+c.configured+"]}\n", c.patch, "{command: [kube-apiserver], env: ["+c.manifest+"]}")
		if strings.Contains(lost, "the variable") != c.refused || strings.Contains(lost, "GiB") || strings.Contains(lost, "hunter2") {
			t.Errorf("%s: got %q", name, slices.DeleteFunc(strings.Split(lost, "\n"), func(line string) bool { return strings.Contains(line, "runs without") }))
		}
	}
}

func TestOnlyTheMessageShortensTheLostEdits(t *testing.T) {
	c := &fakeCluster{config: cluster4}
	for i := range 8 { // each lacks three mirror pods
		c.nodes = append(c.nodes, fmt.Sprintf(`{"metadata": {"name": "cp%d", "labels": {"node-role.kubernetes.io/control-plane": ""}}}`, i))
	}
	err := c.read(t).CarryOver(t.Context(), Options{}, nil)
	lost, ok := errors.AsType[*EditsLostError](err)
	if !ok || !errors.Is(err, ErrEditsLost) || !strings.HasSuffix(err.Error(), "\nand 4 more") || len(lost.Edits) != 24 {
		t.Errorf("got %v", err)
	}
}
