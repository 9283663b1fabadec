package process

import (
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
)

// ReadKubeletConfig reads the files of a kubelet with this command line into settings, and returns when
// the last was written. As for the kubelet, the files in --config-dir beat --config.
func ReadKubeletConfig[T any](root layout.Root, args []string, settings *T) (changed time.Time, err error) {
	merge := func(path string) error {
		data, err := plainfile.Read(path)
		if err != nil {
			return err
		}
		if info, err := os.Stat(path); err == nil && info.ModTime().After(changed) {
			changed = info.ModTime()
		}
		return yaml.Unmarshal(data, settings)
	}
	if file, _ := Flag(args, "config"); file != "" {
		err = merge(root.Path(file))
	}
	if dir, _ := Flag(args, "config-dir"); dir != "" && err == nil {
		err = filepath.WalkDir(root.Path(dir), func(path string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() || filepath.Ext(path) != ".conf" {
				return err
			}
			return merge(path)
		})
	}
	return changed, err
}

// KubeletConfigPath resolves a path from those files, as the kubelet does.
func KubeletConfigPath(args []string, path string) string {
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	file, _ := Flag(args, "config")
	return filepath.Join(filepath.Dir(file), path)
}
