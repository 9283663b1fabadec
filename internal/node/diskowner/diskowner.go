// Package diskowner records which cloud machine a node's files belong to. A VM made
// from a node's disk has that node's certificates, and must never use them.
package diskowner

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
)

const formatVersion = 1

// heldFile is the kubelet's client certificate, out of the kubelet's sight.
// Without it the kubelet learns of no pod, so kube-proxy's needs no hiding.
const heldFile = layout.KubeletClientFile + ".held"

// Record says whose the files are. The zero Record is that of files that nobody has claimed.
type Record struct {
	Version int `json:"version"`
	// Machine is a hostkey.Machine.
	Machine string `json:"machine"`
}

// Load returns the record. Its only error is versioned.ErrNewer: a lost or
// damaged record must not cost a node its certificates.
func Load(root layout.Root) (Record, error) {
	path := root.Path(layout.OwnerFile)
	data, _ := os.ReadFile(path)
	record, err := versioned.Decode[Record](path, data, formatVersion)
	if errors.Is(err, versioned.ErrNewer) {
		return Record{}, err
	}
	return record, nil
}

// IsOther reports whether the files belong to another machine than this one.
func (r Record) IsOther(machine string) bool { return r.Machine != "" && r.Machine != machine }

// Confirmed reports whether Claim has been called since the machine booted.
func (r Record) Confirmed(root layout.Root) bool {
	machine, err := os.ReadFile(root.Path(layout.OwnerConfirmedFile))
	return err == nil && string(machine) == r.Machine
}

// Claim records that the files are machine's.
func Claim(root layout.Root, machine string) error {
	data, err := json.Marshal(Record{formatVersion, machine})
	if err != nil {
		return err
	}
	if _, err := atomicfile.Ensure(root.Path(layout.OwnerFile), data, 0o600, 0o700); err != nil {
		return err
	}
	_, err = atomicfile.Ensure(root.Path(layout.OwnerConfirmedFile), []byte(machine), 0o600, 0o755)
	return err
}

// HideCredential keeps the kubelet from the cluster until RestoreCredential. Its static pods run meanwhile.
func HideCredential(root layout.Root) error { return move(root, layout.KubeletClientFile, heldFile) }

// RestoreCredential undoes HideCredential.
func RestoreCredential(root layout.Root) error { return move(root, heldFile, layout.KubeletClientFile) }

func move(root layout.Root, from, to string) error {
	if err := os.Rename(root.Path(from), root.Path(to)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Discard deletes the other machine's certificates and grant, and a kubelet
// cannot start without them. The record stays, and tells join that the
// kubelet's settings are that machine's too.
func Discard(root layout.Root) error {
	var err error
	for _, path := range []string{layout.KubeletDir, layout.KubeProxyDir, layout.IdentityDir, layout.StateFile} {
		err = errors.Join(err, os.RemoveAll(root.Path(path)))
	}
	return err
}
