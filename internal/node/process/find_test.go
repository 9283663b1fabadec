package process_test

import (
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/testkit/processtest"
)

func TestAProcessWithOnlyTheRightNameIsNotFound(t *testing.T) {
	root := layout.Root(t.TempDir())
	for name, tc := range map[string]struct {
		processtest.Process
		found bool
	}{
		"a unit":                {found: true},
		"a static pod":          {processtest.Process{InnerPID: 1}, true},
		"a user's process":      {Process: processtest.Process{UID: 1000}},
		"an ordinary pod":       {Process: processtest.Process{InnerPID: 1, OwnNetwork: true}},
		"a command in some pod": {Process: processtest.Process{InnerPID: 7}},
	} {
		tc.Args = []string{"etcd"}
		end := processtest.Start(t, root, tc.Process)
		if found := process.Find(root, "etcd"); (len(found) == 1) != tc.found {
			t.Errorf("%s: found %+v", name, found)
		}
		end()
	}
}

func TestAProgramIsKnownByMoreThanTheKernelKeepsOfItsName(t *testing.T) {
	root := layout.Root(t.TempDir())
	for _, program := range []string{"/usr/bin/kube-controllers", "/usr/bin/kube-controller-manager"} {
		processtest.Start(t, root, processtest.Process{Args: []string{program}})
	}
	if found := process.Find(root, "kube-controller-manager"); len(found) != 1 || found[0].Args[0] != "/usr/bin/kube-controller-manager" {
		t.Errorf("found %+v", found)
	}
}

func TestAnEmptyLastArgumentIsKept(t *testing.T) {
	root := layout.Root(t.TempDir())
	processtest.Start(t, root, processtest.Process{Args: []string{"kubelet", "--bootstrap-kubeconfig", ""}})
	if found := process.Find(root, "kubelet"); len(found) != 1 || len(found[0].Args) != 3 {
		t.Errorf("found %+v", found)
	}
}
