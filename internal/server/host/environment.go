package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/spirelet/spirelet/internal/base/layout"
)

// LoadEnvironment gives a command the server's environment. The file overrides
// the shell, whose credentials may be for another account. Each line is
// NAME=VALUE, and as in systemd nothing is expanded.
func LoadEnvironment(root layout.Root) error {
	text, err := os.ReadFile(root.Path(layout.ServerEnvironmentFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	for i, line := range strings.Split(string(text), "\n") {
		if line = strings.TrimSpace(line); line == "" || line[0] == '#' || line[0] == ';' {
			continue
		}
		name, value, ok := strings.Cut(line, "=")
		name, value = strings.TrimSpace(name), strings.TrimSpace(value)
		if len(value) > 1 && (value[0] == '"' || value[0] == '\'') && value[len(value)-1] == value[0] {
			value = value[1 : len(value)-1]
		}
		if !ok || strings.Contains(name, " ") || os.Setenv(name, value) != nil {
			return fmt.Errorf("%s:%d: the line is not NAME=VALUE", root.Path(layout.ServerEnvironmentFile), i+1)
		}
	}
	return nil
}
