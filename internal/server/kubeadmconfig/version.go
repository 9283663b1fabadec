package kubeadmconfig

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

const (
	group   = "kubeadm.k8s.io/"
	v1beta3 = group + "v1beta3"
	v1beta4 = group + "v1beta4"
)

type retiredVersion struct{ name, migratedBy string }

// retired lists, in order, the versions that kubeadm no longer reads, each with
// the release that turns it into the next.
var retired = []retiredVersion{{"v1alpha1", "1.11"}, {"v1alpha2", "1.12"}, {"v1alpha3", "1.14"}, {"v1beta1", "1.15"}, {"v1beta2", "1.22"}}

// checkNotRetired looks at every document, because the oldest versions have other kinds.
func checkNotRetired(doc yamlfile.Value) error {
	version := doc.Get("apiVersion").String()
	i := slices.IndexFunc(retired, func(r retiredVersion) bool { return group+r.name == version })
	if i < 0 {
		return nil
	}
	var releases []string
	for _, r := range retired[i:] {
		releases = append(releases, r.migratedBy)
	}
	return hint.Wrap(doc.Wrap(fmt.Errorf("apiVersion %s is too old to read: spirelet needs v1beta3 or v1beta4, and kubeadm 1.37 and later only take v1beta4", version)),
		"run `kubeadm config migrate --old-config FILE --new-config NEW` with kubeadm %s; or start again from `kubeadm config print init-defaults`",
		strings.Join(releases, ", then "))
}
