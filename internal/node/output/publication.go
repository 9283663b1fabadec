package output

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/output/safedir"
)

const (
	typeTLS      = "kubernetes.io/tls"
	typeOpaque   = "Opaque"
	stampVersion = 1
)

// publication is what one node wants a Secret to hold.
type publication struct {
	content
	identities []identity.Role
	node       string
}

// stamp is an annotation that lets nodes which publish the same set of keys agree: the
// set that expires last stays. Each node would otherwise undo the other's write.
type stamp struct {
	Version  int       `json:"version"`
	Node     string    `json:"node"`
	NotAfter time.Time `json:"notAfter,omitzero"`
	// Digest covers the set's keys, and so shows if anyone has touched them since.
	Digest string `json:"digest"`
}

// annotation is the same on all nodes that put the same identities under the same keys.
func (p publication) annotation() string {
	names := p.storedIn(&kubeapi.Secret{})
	return "spirelet/set-" + digest(fmt.Sprint(p.identities), names)[:12]
}

// storedIn returns what a Secret holds under the set's keys, sorted by key.
func (p publication) storedIn(s *kubeapi.Secret) []safedir.File {
	files := make([]safedir.File, len(p.files))
	for i, file := range p.files {
		files[i] = safedir.File{Name: file.Name, Data: s.Data[file.Name]}
	}
	slices.SortFunc(files, func(a, b safedir.File) int { return strings.Compare(a.Name, b.Name) })
	return files
}

func (p publication) secretType() string {
	has := func(key string) bool {
		return slices.ContainsFunc(p.files, func(file safedir.File) bool { return file.Name == key })
	}
	if has(config.TLSCert) && has(config.TLSKey) {
		return typeTLS
	}
	return typeOpaque
}

// decide says what to do about the Secret as it is.
func (p publication) decide(s *kubeapi.Secret) (outcome, error) {
	const replace = "delete the Secret, and it is made again; or name another"
	if !s.Exists() {
		return written, nil
	}
	// Any type can hold further keys, but Kubernetes gives a meaning to those of its own types.
	if want := p.secretType(); s.Type != want && (want == typeTLS || s.Type != typeTLS && strings.Contains(s.Type, "kubernetes.io/")) {
		return unchanged, hint.Wrap(fmt.Errorf("its type is %s, not %s, and a type cannot be changed", s.Type, want), replace)
	}
	if s.Immutable {
		return unchanged, hint.Wrap(errors.New("it is immutable"), replace)
	}
	if !slices.ContainsFunc(p.files, func(file safedir.File) bool { return !slices.Equal(file.Data, s.Data[file.Name]) }) {
		return unchanged, nil
	}
	var theirs stamp
	if json.Unmarshal([]byte(s.Annotations[p.annotation()]), &theirs) == nil && theirs.Version == stampVersion &&
		theirs.Node != p.node && theirs.Digest == digest("", p.storedIn(s)) && !p.notAfter.IsZero() && !theirs.NotAfter.Before(p.notAfter) {
		return yielded, nil
	}
	return written, nil
}

// apply changes the set's keys and its stamp, and nothing else.
func (p publication) apply(s *kubeapi.Secret) {
	if !s.Exists() {
		s.Type = p.secretType()
	}
	for _, file := range p.files {
		s.Data[file.Name] = file.Data
	}
	text, _ := json.Marshal(stamp{stampVersion, p.node, p.notAfter, digest("", p.storedIn(s))}) // fails only for a year past 9999
	s.Annotations[p.annotation()] = string(text)
}
