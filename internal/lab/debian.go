package lab

import (
	"context"
	"os"
	"path/filepath"
	"strings"
)

const debianSuite = "bookworm"

var debianPackages = []string{
	"systemd", "dbus", "procps", "curl", "iproute2", "nftables",
	"containerd", "runc", "containernetworking-plugins", "busybox-static", "haproxy",
	"swtpm", "tpm2-tools", "libtss2-tcti-swtpm0",
}

func debianRecipe() string {
	return shortHash(debianSuite, strings.Join(debianPackages, ","))
}

func (l *Lab) bootstrapDebian(ctx context.Context, dir string) error {
	l.say("Debian %s: installing the hosts' root filesystem (once; about 2 minutes)", debianSuite)
	// debootstrap mounts /proc in dir. In namespaces of its own, an interrupted
	// run leaves neither that mount nor a process.
	_, err := run(ctx, "unshare", "--mount", "--pid", "--fork", "--kill-child",
		"debootstrap", "--variant=minbase", "--include="+strings.Join(debianPackages, ","), debianSuite, dir)
	if err != nil {
		return err
	}
	l.say("Debian %s: done", debianSuite)
	return os.RemoveAll(filepath.Join(dir, "var/cache/apt"))
}
