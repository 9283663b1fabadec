// Package diskowner records which cloud machine a node's files belong to. A VM made
// from a node's disk has that node's certificates, and must never use them.
package diskowner

import (
	"errors"
	"io/fs"
	"os"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
)

const formatVersion = 1

// hiddenFile is where HideCredential moves the kubelet's client certificate.
// Without it the kubelet learns of no pod, so kube-proxy's needs no hiding.
const hiddenFile = layout.KubeletClientFile + ".held"

// Record says which machine the files belong to. The zero Record is that of files that nobody has claimed.
type Record struct {
	Version int `json:"version"`
	// Machine is a hostkey.Machine.
	Machine string `json:"machine"`
}

// Load returns the record. Its only error is versioned.ErrNewer: a lost or
// damaged record must not cost a node its certificates.
func Load(root layout.Root) (Record, error) {
	return versioned.ReadOrZero[Record](root.Path(layout.OwnerFile), formatVersion)
}

// IsOther reports whether the files belong to another machine than this one.
func (r Record) IsOther(machine string) bool { return r.Machine != "" && r.Machine != machine }

// Confirmed reports whether Claim has been called since the machine booted.
func (r Record) Confirmed(root layout.Root) bool {
	machine, err := os.ReadFile(root.Path(layout.OwnerConfirmedFile))
	return err == nil && string(machine) == r.Machine
}

// Claim records that the files belong to machine.
func Claim(root layout.Root, machine string) error {
	if err := versioned.Write(root.Path(layout.OwnerFile), Record{formatVersion, machine}); err != nil {
		return err
	}
	_, err := atomicfile.Ensure(root.Path(layout.OwnerConfirmedFile), []byte(machine), 0o600, 0o755)
	return err
}

// HideCredential stops the kubelet from reaching the API server until RestoreCredential. Its static pods still run.
func HideCredential(root layout.Root) error { return move(root, layout.KubeletClientFile, hiddenFile) }

// RestoreCredential undoes HideCredential.
func RestoreCredential(root layout.Root) error {
	return move(root, hiddenFile, layout.KubeletClientFile)
}

func move(root layout.Root, from, to string) error {
	if err := os.Rename(root.Path(from), root.Path(to)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Discard deletes the other machine's certificates and grant, so the kubelet
// cannot start. The record stays, and tells join that the kubelet's settings
// belong to that machine too.
func Discard(root layout.Root) error {
	var err error
	for _, path := range []string{layout.KubeletDir, layout.KubeProxyDir, layout.IdentityDir, layout.StateFile} {
		err = errors.Join(err, os.RemoveAll(root.Path(path)))
	}
	return err
}
