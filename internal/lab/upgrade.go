package lab

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
)

// InstallKubernetes puts programs of another version on the host, as their
// packages would. It restarts nothing.
func (l *Lab) InstallKubernetes(ctx context.Context, version string, h Host, programs ...string) error {
	kubernetes, err := l.cachedKubernetes(ctx, version)
	if err != nil {
		return err
	}
	l.say("%s: installing %v %s", h, programs, version)
	for _, program := range programs {
		path := filepath.Join("/usr/bin", program)
		if err := h.CopyFile(ctx, filepath.Join(kubernetes, path), path); err != nil {
			return err
		}
	}
	return nil
}

// PublishImages lets the hosts pull the images of another version.
func (l *Lab) PublishImages(ctx context.Context, version string, hosts ...Host) (err error) {
	from := l.sources
	if from.kubernetes, err = l.cachedKubernetes(ctx, version); err != nil {
		return err
	}
	images, err := l.cachedImages(ctx, version, from)
	if err != nil {
		return err
	}
	return Each(ctx, hosts, func(ctx context.Context, h Host) error {
		return fs.WalkDir(os.DirFS(images), ".", func(name string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() {
				return err
			}
			return h.CopyFile(ctx, filepath.Join(images, name), "/"+name)
		})
	})
}
