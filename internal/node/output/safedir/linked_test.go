package safedir

import (
	"os"
	"slices"
	"testing"
)

func (tr tree) writePair(text string) (changed bool) {
	tr.Helper()
	changed, err := tr.dir.WriteLinked("set", []File{{"crt", []byte(text)}, {"key", []byte(text)}}, ownAccess)
	tr.must(err)
	return changed
}

func (tr tree) target(name string) string {
	tr.Helper()
	target, err := os.Readlink(tr.path(name))
	tr.must(err)
	return target
}

func TestOneRelativeLinkSwitchesAllFilesAndTheOldOnesStayUntilRemoved(t *testing.T) {
	tr := newTree(t)
	tr.writePair("old")
	old := tr.target("..set")
	if tr.writePair("old") || !tr.writePair("new") {
		t.Error("changed is wrong")
	}
	for _, name := range []string{"crt", "key"} {
		if got := tr.target(name); got != "..set/"+name {
			t.Errorf("%s leads to %s", name, got)
		}
		tr.wantText(name, "new")
		tr.wantText(old+"/"+name, "old")
	}

	tr.write("..set.backup/key", "")
	tr.dir.RemoveOldGenerations("set")
	if got := tr.names(); !slices.Equal(got, []string{"..set", tr.target("..set"), "..set.backup", "crt", "key"}) {
		t.Errorf("/srv holds %v", got)
	}
}

func TestAFailedWriteOfOneFileSwitchesNone(t *testing.T) {
	tr := newTree(t)
	tr.writePair("old")
	before := tr.names()
	if changed, err := tr.dir.WriteLinked("set", []File{{"crt", []byte("new")}, {"no-folder/key", nil}}, ownAccess); changed || err == nil {
		t.Errorf("got %v, %v", changed, err)
	}
	tr.wantText("crt", "old")
	if got := tr.names(); !slices.Equal(got, before) {
		t.Errorf("/srv holds %v", got)
	}
}

func TestAGenerationThatSomebodyElseSuppliedIsNotUsed(t *testing.T) {
	for name, target := range map[string]string{"a folder with another name": "theirs", "a link with a generation's name": "..set.1"} {
		t.Run(name, func(t *testing.T) {
			tr := newTree(t)
			tr.write("theirs/crt", "text")
			tr.write("theirs/key", "text")
			tr.link("..set.1", "theirs")
			tr.link("..set", target)
			if tr.writePair("text"); tr.target("..set") == target {
				t.Error("the set still leads there")
			}
			tr.dir.RemoveOldGenerations("set")
			tr.wantText("theirs/key", "text")
		})
	}
}
