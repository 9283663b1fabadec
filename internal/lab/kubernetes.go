package lab

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
)

const kubernetesReleases = "https://dl.k8s.io/release"

var (
	kubernetesPrograms = []string{
		"kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy", "kubeadm", "kubectl",
	}
	versionPattern = regexp.MustCompile(`^1\.\d+\.\d+$`)
)

func checkVersion(version string) error {
	if !versionPattern.MatchString(version) {
		return fmt.Errorf("%q is not a Kubernetes version such as %s", version, DefaultKubernetes)
	}
	return nil
}

// fetchKubernetes fills layer's usr/bin from the first of these that has every
// program: PATH, the versions that tools/kubernetes pins, conda-forge, and the official release.
func (l *Lab) fetchKubernetes(ctx context.Context, version, layer string) error {
	bin := filepath.Join(layer, "usr/bin")
	if err := os.MkdirAll(bin, 0o755); err != nil {
		return err
	}
	if paths, ok := kubernetesOnPath(ctx, version); ok {
		l.say("Kubernetes %s: copying from PATH", version)
		return copyPrograms(ctx, paths, bin)
	}
	built, err := l.build(ctx, "Kubernetes "+version, "kubernetes.sh", version)
	if err != nil {
		return err
	}
	if built != "" {
		return copyPrograms(ctx, programsIn(built), bin)
	}
	var condaErr error
	if _, err := exec.LookPath("micromamba"); err == nil {
		l.say("Kubernetes %s: fetching from conda-forge (once)", version)
		if condaErr = kubernetesFromConda(ctx, version, filepath.Join(layer, "conda"), bin); condaErr == nil {
			return nil
		}
	}
	for _, program := range kubernetesPrograms {
		l.say("Kubernetes %s: downloading %s (once)", version, program)
		url := fmt.Sprintf("%s/v%s/bin/linux/%s/%s", kubernetesReleases, version, runtime.GOARCH, program)
		if err := downloadProgram(ctx, url, filepath.Join(bin, program)); err != nil {
			return errors.Join(condaErr, err)
		}
	}
	return nil
}

func kubernetesOnPath(ctx context.Context, version string) (paths []string, ok bool) {
	for _, program := range kubernetesPrograms {
		path, err := exec.LookPath(program)
		if err != nil {
			return nil, false
		}
		args := []string{"--version"}
		switch program {
		case "kubeadm":
			args = []string{"version", "--output=short"}
		case "kubectl":
			args = []string{"version", "--client"}
		}
		if out, err := run(ctx, path, args...); err != nil || !slices.Contains(strings.Fields(out), "v"+version) {
			return nil, false
		}
		paths = append(paths, path)
	}
	return paths, true
}

func kubernetesFromConda(ctx context.Context, version, prefix, bin string) (err error) {
	defer func() { err = errors.Join(err, os.RemoveAll(prefix)) }()
	_, err = run(ctx, "micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "--channel", "conda-forge",
		"kubernetes-server="+version, "kubernetes-node="+version, "kubernetes-client="+version)
	if err != nil {
		return err
	}
	return copyPrograms(ctx, programsIn(filepath.Join(prefix, "bin")), bin)
}

func programsIn(dir string) (paths []string) {
	for _, program := range kubernetesPrograms {
		paths = append(paths, filepath.Join(dir, program))
	}
	return paths
}

func copyPrograms(ctx context.Context, paths []string, dir string) error {
	_, err := run(ctx, "install", append([]string{"--target-directory", dir}, paths...)...)
	return err
}

// downloadProgram writes url to path if it matches the checksum at url.sha256.
func downloadProgram(ctx context.Context, url, path string) error {
	checksum, err := download(ctx, url+".sha256")
	if err != nil {
		return err
	}
	program, err := download(ctx, url)
	if err != nil {
		return err
	}
	if fmt.Sprintf("%x", sha256.Sum256(program)) != strings.TrimSpace(string(checksum)) {
		return fmt.Errorf("%s does not match its checksum", url)
	}
	return os.WriteFile(path, program, 0o755)
}

func download(ctx context.Context, url string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s", url, response.Status)
	}
	return io.ReadAll(response.Body)
}
