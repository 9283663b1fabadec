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
	imagesRevision = "2"

	registryDir = "/usr/share/registry/v2"
)

var libraryPath = regexp.MustCompile(`/\S+`)

// pause stays until it is killed. With an argument it ends at once, as the health check of `kubeadm upgrade` expects.
var pause = []string{"sh", "-c", "[ $# != 0 ] || exec sleep infinity", "pause"}

// image is a container image of one layer.
type image struct {
	name                string
	tags                []string
	entrypoint, command []string
	root                string
}

// imageSources are the layers whose programs go into the images.
type imageSources struct{ debian, kubernetes, etcd string }

// buildImages writes the files that the hosts' registry serves into layer: busybox, and those that kubeadm asks for.
func (l *Lab) buildImages(ctx context.Context, version, layer string, from imageSources) error {
	l.say("images: putting together those of Kubernetes %s (once)", version)
	wanted, err := run(ctx, filepath.Join(from.kubernetes, "usr/bin/kubeadm"), "config", "images", "list", "--kubernetes-version", version)
	if err != nil {
		return err
	}
	scratch := filepath.Join(layer, "scratch")
	busybox := filepath.Join(scratch, "busybox")
	if err := busyboxRoot(ctx, busybox, from.debian); err != nil {
		return err
	}
	images := []image{{name: "busybox", tags: []string{"latest"}, command: []string{"sh"}, root: busybox}}
	for _, reference := range strings.Fields(wanted) {
		name, tag, _ := strings.Cut(filepath.Base(reference), ":")
		i := image{name: name, tags: []string{tag}, command: []string{name}, root: filepath.Join(scratch, name)}
		switch name {
		case "coredns":
			continue
		case "pause":
			i = image{name: name, tags: []string{tag, "latest"}, entrypoint: pause, root: busybox}
		case "etcd": // the pinned one, whatever version the tag names
			err = programRoot(ctx, i.root, from.debian, filepath.Join(from.etcd, "usr/bin", name))
		default:
			err = programRoot(ctx, i.root, from.debian, filepath.Join(from.kubernetes, "usr/bin", name))
		}
		if err != nil {
			return err
		}
		images = append(images, i)
	}
	for _, i := range images {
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

// programRoot gathers a program, nft and their libraries. kube-proxy runs nft, whose
// libraries include the C library, which is all that a dynamically linked Kubernetes needs.
func programRoot(ctx context.Context, root, debian, program string) error {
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
	return copyInto(ctx, root, "/usr/local/bin/"+filepath.Base(program), program)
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
			Env        []string
			Entrypoint []string
			Cmd        []string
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
	config.Process.Env, config.Process.Entrypoint, config.Process.Cmd = []string{hostPath}, i.entrypoint, i.command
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
	errs := []error{
		write([]byte(archive), "blobs", layer.Digest),
		write(configJSON, "blobs", manifest.Config.Digest),
		write(manifestJSON, "manifests", digest(manifestJSON)),
	}
	for _, tag := range i.tags {
		errs = append(errs, write(manifestJSON, "manifests", tag))
	}
	return errors.Join(errs...)
}

func describe(mediaType string, data []byte) ociDescriptor {
	return ociDescriptor{mediaType, digest(data), len(data)}
}

func digest(data []byte) string {
	return fmt.Sprintf("sha256:%x", sha256.Sum256(data))
}
