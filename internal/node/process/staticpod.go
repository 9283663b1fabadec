package process

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
)

const defaultKubeletDir = "/var/lib/kubelet"

var (
	// kubeletMount matches what the kubelet mounts into every container from its pods folder:
	// the hosts file and the termination log. It gives the pod's UID and the container's name.
	kubeletMount = regexp.MustCompile(`^/([^/]+)/(?:etc-hosts|containers/([^/]+)/[^/]+)$`)
	// staticUID matches the hash that the kubelet gives a static pod. The API server gives every other pod a UUID, with dashes.
	staticUID = regexp.MustCompile(`^[0-9a-f]{32}$`)
)

type manifest struct {
	Metadata struct{ UID string }
	Spec     struct {
		Containers []struct {
			Name          string
			Command, Args []string
		}
	}
}

// staticPods is what the host's kubelet runs without the API server.
type staticPods struct {
	folder    hostFolder
	manifests []manifest
}

// readStaticPods reads the kubelet's manifests. While the kubelet is down its pods run on, so it then uses kubeadm's
// default paths, and also returns an error.
func readStaticPods(root layout.Root) (pods staticPods, err error) {
	kubelet, err := Kubelet(root)
	if kubelet.PID == 0 {
		kubelet.Args, err = []string{"--config=" + layout.KubeletConfigFile}, cmp.Or(err, errors.New("the kubelet does not run"))
	}
	dir, _ := Flag(kubelet.Args, "root-dir")
	pods.folder = newHostFolder(root, filepath.Join("/", cmp.Or(dir, defaultKubeletDir), "pods"))
	var settings struct {
		Path string `yaml:"staticPodPath"`
	}
	if _, configErr := ReadKubeletConfig(root, kubelet.Args, &settings); configErr != nil {
		settings.Path, err = layout.ManifestDir, cmp.Or(err, configErr)
	}
	path := KubeletConfigPath(kubelet.Args, settings.Path)
	if flag, set := Flag(kubelet.Args, "pod-manifest-path"); set {
		path = flag
	}
	if path != "" {
		pods.manifests = readManifests(root.Path(path))
	}
	return pods, err
}

// readManifests takes a folder or one file. Like the kubelet, it skips what it cannot read.
func readManifests(path string) (manifests []manifest) {
	files := []string{path}
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		files, _ = filepath.Glob(filepath.Join(path, "[^.]*"))
	}
	for _, file := range files {
		var m manifest
		if text, err := plainfile.Read(file); err == nil && yaml.Unmarshal(text, &m) == nil {
			manifests = append(manifests, m)
		}
	}
	return manifests
}

// argsOf reports whether p is in a static pod, and returns those of its arguments that the manifest has.
// The manifest's alone would not do: for a while after an edit, the former container still runs.
func (s staticPods) argsOf(p Process) (args []string, ok bool) {
	uid, name := s.containerOf(p)
	var words []string
	for _, m := range s.manifests {
		for _, c := range m.Spec.Containers {
			inPod := m.Metadata.UID == "" && staticUID.MatchString(uid) || uid != "" && m.Metadata.UID == uid
			if inPod && (name == "" || name == c.Name) {
				words, ok = slices.Concat(words, c.Command, c.Args), true
			}
		}
	}
	// A word may be a shell's script.
	words = append(words, strings.Fields(strings.NewReplacer(`"`, "", "'", "").Replace(strings.Join(words, " ")))...)
	return append(p.Args[:1:1], slices.DeleteFunc(slices.Clone(p.Args[1:]), func(arg string) bool {
		return !slices.ContainsFunc(words, func(word string) bool {
			fixed, _, variable := strings.Cut(word, "$")
			return word == arg || variable && fixed != "" && strings.HasPrefix(arg, fixed)
		})
	})...), ok
}

// containerOf returns the pod whose files the kubelet has mounted for p, and the container's name if that shows.
// It returns no pod for a process that has mounted the files of two.
func (s staticPods) containerOf(p Process) (uid, name string) {
	for _, m := range readMounts(p.dir) {
		for _, source := range s.folder.sources(m) {
			rest, ok := below(s.folder.path, source)
			match := kubeletMount.FindStringSubmatch(rest)
			if !ok || match == nil {
				continue
			}
			if uid != "" && uid != match[1] {
				return "", ""
			}
			uid, name = match[1], cmp.Or(match[2], name)
		}
	}
	return uid, name
}
