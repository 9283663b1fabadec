package reload

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestOnlyTheProgramThatNamesTheFileIsSignalled(t *testing.T) {
	proc := t.TempDir()
	for pid, line := range map[string]string{
		"1": "/usr/bin/etcd --cert-file=/srv/a", "2": "etcd --cert-file /srv/a", "self": "etcd /srv/a",
		"3": "etcd --cert-file=/srv/a2", "4": "vi /srv/a", "5": "",
	} {
		if err := os.Mkdir(filepath.Join(proc, pid), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(filepath.Join(proc, pid, "cmdline"), []byte(strings.ReplaceAll(line, " ", "\x00")), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if got, err := readers(proc, "etcd", []string{"/srv/a"}); err != nil || !slices.Equal(got, []string{"1", "2"}) {
		t.Errorf("got %v, %v", got, err)
	}
}
