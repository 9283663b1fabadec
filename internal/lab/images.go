package lab

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
)

const (
	// BusyboxImage is the image for pods in the lab.
	BusyboxImage = "lab.local/busybox"

	// imagesRevision is part of the cache's key: raise it when an image changes.
	imagesRevision = "1"

	registryDir = "/usr/share/registry/v2"
)

var libraryPath = regexp.MustCompile(`/\S+`)

// image is a container image of one layer.
type image struct {
	name, tag string
	command   []string
	root      string
}

// buildImages writes the files that the hosts' registry serves into layer.
func (l *Lab) buildImages(ctx context.Context, version, layer, debian, kubernetes string) error {
	l.say("images: putting together busybox, pause and kube-proxy (once)")
	scratch := filepath.Join(layer, "scratch")
	busybox, proxy := filepath.Join(scratch, "busybox"), filepath.Join(scratch, "kube-proxy")
	if err := busyboxRoot(ctx, busybox, debian); err != nil {
		return err
	}
	if err := kubeProxyRoot(ctx, proxy, debian, kubernetes); err != nil {
		return err
	}
	for _, i := range []image{
		{"busybox", "latest", []string{"sh"}, busybox},
		{"pause", "latest", []string{"sleep", "infinity"}, busybox},
		{"kube-proxy", "v" + version, []string{"kube-proxy"}, proxy},
	} {
		if err := i.publish(ctx, filepath.Join(layer, registryDir, i.name)); err != nil {
			return fmt.Errorf("image %s: %w", i.name, err)
		}
	}
	return os.RemoveAll(scratch)
}

func busyboxRoot(ctx context.Context, root, debian string) error {
	if err := copyInto(ctx, root, "/bin/busybox", filepath.Join(debian, "bin/busybox")); err != nil {
		return err
	}
	if _, err := run(ctx, "chroot", root, "/bin/busybox", "--install", "-s", "/bin"); err != nil {
		return err
	}
	_, err := run(ctx, "install", "--directory", "--mode=1777", filepath.Join(root, "tmp"))
	return err
}

// kubeProxyRoot gathers kube-proxy, nft and their libraries. nft's include the
// C library, which is all that a dynamically linked kube-proxy needs.
func kubeProxyRoot(ctx context.Context, root, debian, kubernetes string) error {
	const nft = "/usr/sbin/nft"
	libraries, err := run(ctx, "chroot", debian, "ldd", nft)
	if err != nil {
		return err
	}
	paths := libraryPath.FindAllString(libraries, -1)
	for _, path := range paths {
		// Programs built against an older C library ask for its parts by name.
		if filepath.Base(path) == "libc.so.6" {
			for _, part := range []string{"libpthread.so.0", "libdl.so.2", "libresolv.so.2"} {
				paths = append(paths, filepath.Join(filepath.Dir(path), part))
			}
		}
	}
	for _, path := range append(paths, nft) {
		// A link may be absolute, so it is followed inside the root filesystem.
		target, err := run(ctx, "chroot", debian, "realpath", path)
		if err != nil {
			return err
		}
		if err := copyInto(ctx, root, path, filepath.Join(debian, target)); err != nil {
			return err
		}
	}
	return copyInto(ctx, root, "/usr/local/bin/kube-proxy", filepath.Join(kubernetes, "usr/bin/kube-proxy"))
}

func copyInto(ctx context.Context, root, path, source string) error {
	_, err := run(ctx, "install", "-D", source, filepath.Join(root, path))
	return err
}

// The parts of the OCI image format that containerd needs.
type (
	ociDescriptor struct {
		MediaType string `json:"mediaType"`
		Digest    string `json:"digest"`
		Size      int    `json:"size"`
	}
	ociManifest struct {
		SchemaVersion int             `json:"schemaVersion"`
		Config        ociDescriptor   `json:"config"`
		Layers        []ociDescriptor `json:"layers"`
	}
	ociConfig struct {
		Architecture string `json:"architecture"`
		OS           string `json:"os"`
		Process      struct {
			Env []string
			Cmd []string
		} `json:"config"`
		RootFS struct {
			Type    string   `json:"type"`
			DiffIDs []string `json:"diff_ids"`
		} `json:"rootfs"`
	}
)

// publish writes the image into dir under the paths that a pull asks for.
func (i image) publish(ctx context.Context, dir string) error {
	archive, err := run(ctx, "tar", "--create", "--directory", i.root, ".")
	if err != nil {
		return err
	}
	layer := describe("application/vnd.oci.image.layer.v1.tar", []byte(archive))

	config := ociConfig{Architecture: runtime.GOARCH, OS: "linux"}
	config.Process.Env, config.Process.Cmd = []string{hostPath}, i.command
	config.RootFS.Type, config.RootFS.DiffIDs = "layers", []string{layer.Digest}
	configJSON, err := json.Marshal(config)
	if err != nil {
		return err
	}
	manifest := ociManifest{2, describe("application/vnd.oci.image.config.v1+json", configJSON), []ociDescriptor{layer}}
	manifestJSON, err := json.Marshal(manifest)
	if err != nil {
		return err
	}
	write := func(data []byte, path ...string) error {
		return writeFile(filepath.Join(dir, strings.Join(path, "/")), data, 0o644)
	}
	return errors.Join(
		write([]byte(archive), "blobs", layer.Digest),
		write(configJSON, "blobs", manifest.Config.Digest),
		write(manifestJSON, "manifests", digest(manifestJSON)),
		write(manifestJSON, "manifests", i.tag),
	)
}

func describe(mediaType string, data []byte) ociDescriptor {
	return ociDescriptor{mediaType, digest(data), len(data)}
}

func digest(data []byte) string {
	return fmt.Sprintf("sha256:%x", sha256.Sum256(data))
}
