package systemd

import (
	"bytes"
	"os"
	"path"
	"regexp"
	"strconv"
	"strings"

	"github.com/spirelet/spirelet/deploy"
	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
)

const packagedUnitDir = "/usr/lib/systemd/system"

var (
	packagedBinary = regexp.MustCompile(`(?m)^(Exec\w+=)/usr/bin/spirelet(-server)?\b`)
	plainWord      = regexp.MustCompile(`^[\w./:=,@+-]+$`)
)

// InstallUnit writes one of the units in deploy/, set to run binary. If a
// package has installed the same unit it writes nothing, so that the package's
// upgrades take effect. The caller reloads systemd.
func InstallUnit(root layout.Root, unit, binary string) error {
	text, err := deploy.Units.ReadFile(path.Join("systemd", unit))
	if err != nil {
		return err
	}
	text = packagedBinary.ReplaceAllFunc(text, func(line []byte) []byte {
		setting, _, _ := strings.Cut(string(line), "=")
		return []byte(setting + "=" + Quote(binary))
	})
	if packaged, err := os.ReadFile(root.Path(path.Join(packagedUnitDir, unit))); err == nil && bytes.Equal(packaged, text) {
		return RemoveUnit(root, unit)
	}
	_, err = atomicfile.Ensure(root.Path(path.Join(layout.UnitDir, unit)), text, 0o644, 0o755)
	return err
}

// RemoveUnit deletes what InstallUnit wrote, if anything.
func RemoveUnit(root layout.Root, unit string) error {
	return atomicfile.Remove(root.Path(path.Join(layout.UnitDir, unit)))
}

// RemoveDropIn deletes a drop-in, if it is there, and then its folder, if that is empty.
func RemoveDropIn(root layout.Root, dropIn string) error {
	if err := atomicfile.Remove(root.Path(dropIn)); err != nil {
		return err
	}
	_ = os.Remove(root.Path(path.Dir(dropIn))) // it may hold the operator's own drop-ins
	return nil
}

// Quote makes text one word in a unit file, with no specifier expanded in it.
func Quote(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	return strings.ReplaceAll(strconv.Quote(text), "%", "%%")
}
