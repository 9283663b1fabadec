package join

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestKubeadmsOutputLosesItsColours(t *testing.T) {
	dir := t.TempDir()
	// As kubeadm's system verification prints a kernel that it does not support.
	must(t, os.WriteFile(filepath.Join(dir, "kubeadm"), []byte("#!/bin/sh\nprintf '\\033[0;37mKERNEL_VERSION\\033[0m: \\033[0;31m3.10\\033[0m\\n'; exit 1\n"), 0o700))
	t.Setenv("PATH", dir)
	if _, err := runKubeadm(t.Context(), nil, "join"); err == nil || !strings.Contains(err.Error(), "\nKERNEL_VERSION: 3.10\n") {
		t.Errorf("got %q", err)
	}
}
