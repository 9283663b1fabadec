package process_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/testkit/processtest"
)

const (
	static   = processtest.StaticPodUID
	ordinary = "01234567-89ab-cdef-0123-456789abcdef"
	hosts    = "/var/lib/kubelet/pods/" + static + "/etc-hosts /etc/hosts"
)

func write(t *testing.T, root layout.Root, path, text string) {
	t.Helper()
	if _, err := atomicfile.Ensure(root.Path(path), []byte(text), 0o600, 0o700); err != nil {
		t.Fatal(err)
	}
}

func newHost(t *testing.T, manifest string, kubeletFlags ...string) layout.Root {
	root := layout.Root(t.TempDir())
	write(t, root, layout.KubeletConfigFile, "staticPodPath: manifests")
	write(t, root, "/var/lib/kubelet/manifests/etcd.yaml", manifest)
	processtest.Start(t, root, processtest.Process{Args: append([]string{"kubelet", "--config=" + layout.KubeletConfigFile}, kubeletFlags...)})
	return root
}

func find(t *testing.T, root layout.Root, program string) []process.Process {
	t.Helper()
	found, err := process.Find(root, program)
	if err != nil {
		t.Fatal(err)
	}
	return found
}

func TestOnlyAUnitOrAStaticPodIsFound(t *testing.T) {
	type p = processtest.Process
	own, other := processtest.PodMounts(static, "etcd"), processtest.PodMounts(ordinary, "etcd")
	for name, tc := range map[string]struct {
		p
		found bool
	}{
		"a unit":                                {found: true},
		"a unit with a script":                  {p{Wrapped: true}, true},
		"a static pod, with systemd's cgroups":  {p{InnerPID: 1, Mounts: own, Cgroup: "/kubepods.slice/cri-containerd-1.scope"}, true},
		"a static pod with no cgroup":           {p{InnerPID: 1, Mounts: own, Cgroup: "/system.slice/containerd.service"}, true},
		"a static pod of another user":          {p{InnerPID: 1, Mounts: own, UID: 1000}, true},
		"a static pod with no termination log":  {p{InnerPID: 1, Mounts: own[:1]}, true},
		"a user's unit":                         {p: p{UID: 1000}},
		"a process in another service":          {p: p{Cgroup: "/system.slice/cron.service"}},
		"a pod on the host's network":           {p: p{InnerPID: 1, Mounts: other}},
		"a pod with hostPID":                    {p: p{Mounts: other, Cgroup: "/system.slice/containerd.service"}},
		"another static pod":                    {p: p{InnerPID: 1, Mounts: processtest.PodMounts(static, "haproxy")}},
		"a pod with that path in an emptyDir":   {p: p{InnerPID: 1, Mounts: []string{"/var/lib/kubelet/pods/" + ordinary + "/volumes/v" + hosts}}},
		"a pod with that path in memory":        {p: p{InnerPID: 1, Mounts: []string{"0:77 " + hosts}}},
		"a pod with a hostPath to a static pod": {p: p{InnerPID: 1, Mounts: []string{other[1], hosts}}},
	} {
		root := newHost(t, "spec: {containers: [{name: etcd}]}")
		tc.Args = []string{"etcd"}
		processtest.Start(t, root, tc.p)
		if found := find(t, root, "etcd"); (len(found) == 1) != tc.found {
			t.Errorf("%s: found %+v", name, found)
		}
	}
}

func TestAStaticPodHasOnlyTheArgumentsOfItsManifest(t *testing.T) {
	for _, container := range []string{
		`command: [etcd, --a=1, --ip=$(IP), --next=1]`, `args: [--a=1, --ip=$(IP)]`, `command: [sh, -c, 'exec etcd --a="1" --ip=$IP']`,
	} {
		root := newHost(t, "spec: {containers: [{name: etcd, "+container+"}]}")
		processtest.Start(t, root, processtest.Process{Args: strings.Fields("etcd --a=1 --ip=::1 --a=/chosen"), InnerPID: 1, Mounts: []string{hosts}})
		if found := find(t, root, "etcd"); len(found) != 1 || !slices.Equal(found[0].Args, []string{"etcd", "--a=1", "--ip=::1"}) || !found[0].Contained {
			t.Errorf("%s: found %+v", container, found)
		}
	}
}

func TestAStaticPodIsFoundWhereverTheKubeletKeepsItsFiles(t *testing.T) {
	root := newHost(t, "", "--root-dir=/data disk/k", "--pod-manifest-path=/etc/etcd.json")
	write(t, root, "/etc/etcd.json", `{"metadata": {"uid": "own"}, "spec": {"containers": [{"name": "etcd"}]}}`)
	write(t, root, "/proc/self/mountinfo", "1 0 8:1 / / rw - ext4 a rw\n"+`2 1 8:17 /@data /data\040disk rw - btrfs b rw`+"\n")
	processtest.Start(t, root, processtest.Process{Args: []string{"etcd"}, InnerPID: 1, Mounts: []string{"8:17 /@data/k/pods/own/etc-hosts /etc/hosts"}})
	if found := find(t, root, "etcd"); len(found) != 1 {
		t.Errorf("found %+v", found)
	}
}

func TestKubeadmsStaticPodIsFoundWhileTheKubeletIsDown(t *testing.T) {
	root := layout.Root(t.TempDir())
	processtest.Start(t, root, processtest.StaticPod(t, root, processtest.Process{Args: []string{"etcd"}}))
	if found := find(t, root, "etcd"); len(found) != 1 {
		t.Errorf("found %+v", found)
	}
}

func TestAComponentIsNotTakenForStoppedWhileSystemdDoesNotAnswer(t *testing.T) {
	root := newHost(t, "")
	processtest.Start(t, root, processtest.Process{Args: []string{"etcd"}})
	processtest.BreakSystemd(t, root, "etcd.service")
	if _, err := process.Find(root, "etcd"); err == nil {
		t.Error("there is no error")
	}
}

func TestAProgramIsKnownByMoreThanTheKernelKeepsOfItsName(t *testing.T) {
	root := layout.Root(t.TempDir())
	for _, program := range []string{"/usr/bin/kube-controllers", "/usr/bin/kube-controller-manager"} {
		processtest.Start(t, root, processtest.Process{Args: []string{program}})
	}
	if found := find(t, root, "kube-controller-manager"); len(found) != 1 || found[0].Args[0] != "/usr/bin/kube-controller-manager" {
		t.Errorf("found %+v", found)
	}
}

func TestAnEmptyLastArgumentIsKept(t *testing.T) {
	root := layout.Root(t.TempDir())
	processtest.Start(t, root, processtest.Process{Args: []string{"kubelet", "--bootstrap-kubeconfig", ""}})
	if found, err := process.Kubelet(root); err != nil || len(found.Args) != 3 {
		t.Errorf("found %+v, %v", found, err)
	}
}

func TestAUnitIsFoundOnCgroupV1(t *testing.T) {
	root := layout.Root(t.TempDir())
	processtest.Start(t, root, processtest.Process{Args: []string{"etcd"}})
	write(t, root, fmt.Sprint("/proc/", find(t, root, "etcd")[0].PID, "/cgroup"), "4:cpu,cpuacct:/outer.service\n1:name=systemd:/outer.service/system.slice/etcd.service/main\n0::/\n")
	if found := find(t, root, "etcd"); len(found) != 1 {
		t.Errorf("found %+v", found)
	}
}

func TestAChildOfTheProgramItselfIsNotTheProgram(t *testing.T) {
	root := newHost(t, "")
	processtest.Start(t, root, processtest.Process{Args: []string{"etcd"}, Wrapped: true})
	main, _ := process.MainPID(root, "etcd.service")
	write(t, root, fmt.Sprint("/proc/", main, "/comm"), "etcd\n")
	if found := find(t, root, "etcd"); len(found) != 0 {
		t.Errorf("found %+v", found)
	}
}

func TestAnotherUsersProcessIsNotTheKubelet(t *testing.T) {
	root := layout.Root(t.TempDir())
	processtest.Start(t, root, processtest.Process{Args: []string{"kubelet"}, Wrapped: true, UID: 1000})
	if found, err := process.Kubelet(root); err != nil || found.PID != 0 {
		t.Errorf("found %+v, %v", found, err)
	}
}

func TestOnlyRootsContainerOnTheHostsNetworkCountsAsMountingAFolder(t *testing.T) {
	for name, tc := range map[string]struct {
		processtest.Process
		found bool
	}{
		"root's container":       {processtest.Process{InnerPID: 1}, true},
		"another user's":         {Process: processtest.Process{InnerPID: 1, UID: 1000}},
		"one with a pod network": {Process: processtest.Process{InnerPID: 1, OwnNetwork: true}},
		"a later process of one": {Process: processtest.Process{InnerPID: 7}},
	} {
		root := newHost(t, "")
		tc.Args, tc.Mounts = []string{"kube-proxy"}, []string{layout.KubeProxyDir + " " + layout.KubeProxyDir}
		processtest.Start(t, root, tc.Process)
		if found, _ := process.Mounting(root, "kube-proxy", layout.KubeProxyDir); (len(found) == 1) != tc.found {
			t.Errorf("%s: found %+v", name, found)
		}
	}
}
