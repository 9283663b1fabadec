package policy

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func node(name, ek, addresses string) Node {
	parsed, err := ParseAddresses(addresses)
	if err != nil {
		panic(err)
	}
	return Node{Name: name, EK: digest(ek), Addresses: parsed}
}

func read(t rapid.TB, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func write(t rapid.TB, path, text string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
}

func example(t *testing.T) (path, text string) {
	t.Helper()
	path, text = filepath.Join(t.TempDir(), "policy.yaml"), read(t, "../../../deploy/examples/policy.yaml")
	write(t, path, text)
	return path, text
}

func mustEdit(t rapid.TB, path string, change func(*Editor) error) *Policy {
	t.Helper()
	p, err := Edit(path, change)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestCreateWritesTheSettingsOnce(t *testing.T) {
	path := filepath.Join(t.TempDir(), "etc", "policy.yaml")
	cluster, lifetimes := Cluster{APIServer: "https://cp:6443", CAFile: "/ca.crt", ReservedNames: []string{"007"}}, Lifetimes{time.Minute, 36 * time.Hour}
	if err := Create(path, cluster, lifetimes); err != nil {
		t.Fatal(err)
	}
	if err := Create(path, cluster, DefaultLifetimes()); !errors.Is(err, fs.ErrExist) {
		t.Errorf("the second time: %v", err)
	}
	if p := mustParse(t, read(t, path)); !reflect.DeepEqual(p.Cluster, cluster) || p.Lifetimes != lifetimes {
		t.Errorf("got %+v and %+v", p.Cluster, p.Lifetimes)
	}
}

func TestEnrollingAddsOnlyTheNewLines(t *testing.T) {
	path, before := example(t)
	for range 2 {
		mustEdit(t, path, func(e *Editor) error { return e.Add(node("007", "new", "10.0.2.1")) })
	}
	want := before + "  - name: \"007\"\n    ek: " + digest("new").String() + "\n    addresses: [10.0.2.1]\n"
	if got := read(t, path); got != want {
		t.Errorf("got\n%s", got)
	}
}

func TestANameMovesToANewTPMOnlyWhenAsked(t *testing.T) {
	path, before := example(t)
	old, _ := mustParse(t, before).NodeByName("rack1-07")
	moved := old
	moved.EK = digest("new board")
	if _, err := Edit(path, func(e *Editor) error { return e.Add(moved) }); !errors.Is(err, ErrEnrolled) {
		t.Errorf("Add: got %v", err)
	}
	p := mustEdit(t, path, func(e *Editor) error { return e.Put(moved) })
	if _, ok := p.NodeByEK(old.EK); ok {
		t.Error("the old TPM is still enrolled")
	}
	if got := read(t, path); got != strings.Replace(before, old.EK.String(), moved.EK.String(), 1) {
		t.Errorf("got\n%s", got)
	}
}

func TestARefusedEditChangesNothing(t *testing.T) {
	path, before := example(t)
	good, profiled := node("good", "good", "10.0.2.1"), node("x", "x", "10.0.2.2")
	profiled.BootProfile = "unknown"
	for want, bad := range map[string]Node{
		"nodes rack1-08 and x have the same address": node("x", "x", "10.0.1.8"),
		"nodes good and x have the same EK":          node("x", "good", "10.0.2.2"),
		"reservedNames":                              node("legacy-1", "x", "10.0.2.2"),
		"not in the policy's bootProfiles":           profiled,
		"is not a node name":                         node("x\nversion: 2", "x", "10.0.2.2"),
	} {
		if _, err := Edit(path, func(e *Editor) error { return e.Put(good, bad) }); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if read(t, path) != before {
			t.Fatalf("%s: the file changed", want)
		}
	}
}

func TestConcurrentEditsAllLand(t *testing.T) {
	path, before := example(t)
	var editors sync.WaitGroup
	for i := range 20 {
		editors.Go(func() {
			name := fmt.Sprint("n", i)
			if _, err := Edit(path, func(e *Editor) error { return e.Add(node(name, name, "10.9.0.0/16")) }); err != nil {
				t.Error(err)
			}
		})
	}
	editors.Wait()
	if after := read(t, path); !strings.HasPrefix(after, before) || len(mustParse(t, after).Nodes) != 23 {
		t.Errorf("got\n%s", after)
	}
}

func TestAcceptBootKeepsTheOldValuesToo(t *testing.T) {
	path, _ := example(t)
	updated := PCRSet{7: pcr("after the update")}
	p := mustEdit(t, path, func(e *Editor) error {
		accept := func(profile string) error { return e.ChangeBoot(BootChange{Profile: profile, Set: updated}) }
		return errors.Join(accept("rack-server"), accept("rack-server"), accept("1e3"))
	})
	for profile, sets := range map[string]int{"rack-server": 3, "1e3": 1} {
		if b := p.BootProfiles[profile]; len(b.Sets) != sets || !maps.Equal(b.Sets[sets-1], updated) {
			t.Errorf("%s: got %v", profile, b.Sets)
		}
	}
}

func TestAnySeriesOfEditsKeepsTheNodesAndTheComments(t *testing.T) {
	path, original := example(t)
	names := []string{"rack1-07", "rack1-08", "edge-01", "007", "no", "1e3", "db--1", "null"}
	rapid.Check(t, func(t *rapid.T) {
		write(t, path, original)
		p, err := Load(path)
		if err != nil {
			t.Fatal(err)
		}
		want := p.Nodes
		for step := range rapid.IntRange(1, 6).Draw(t, "steps") {
			n := node(rapid.SampledFrom(names).Draw(t, "name"), fmt.Sprint("ek", step), fmt.Sprint("10.8.0.0/16 fd00::", step+1))
			at := slices.IndexFunc(want, func(old Node) bool { return old.Name == n.Name })
			if at < 0 {
				want = append(want, n)
			} else {
				want[at] = n
			}
			p = mustEdit(t, path, func(e *Editor) error { return e.Put(n) })
		}
		text := read(t, path)
		if !slices.EqualFunc(p.Nodes, want, Node.Equal) {
			t.Fatalf("want %v, got\n%s", want, text)
		}
		for line := range strings.Lines(original) {
			if _, comment, ok := strings.Cut(line, "#"); ok && !strings.Contains(text, comment) {
				t.Fatalf("lost the comment %q:\n%s", comment, text)
			}
		}
	})
}

func BenchmarkEdit(b *testing.B) {
	for _, count := range []int{MaxNodes / 10, MaxNodes - 1} {
		path, text := filepath.Join(b.TempDir(), "policy.yaml"), string(manyNodes(count))
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			for b.Loop() {
				write(b, path, text)
				mustEdit(b, path, func(e *Editor) error { return e.Add(node("new", "new", "10.1.0.1")) })
			}
		})
	}
}
