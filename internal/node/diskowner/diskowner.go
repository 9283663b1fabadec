// Package diskowner records which machine a node's files belong to. A machine made
// from a node's disk has that node's certificates, and must never use them.
package diskowner

import (
	"errors"
	"io/fs"
	"os"
	"strings"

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
	// EK is the hash of a TPM's endorsement key, on a machine that is in no cloud.
	EK string `json:"ek,omitempty"`
	// Board is that machine's UUID by its firmware, if it has one.
	Board string `json:"board,omitempty"`
}

// Load returns the record. Its only error is versioned.ErrNewer: a lost or
// damaged record must not cost a node its certificates.
func Load(root layout.Root) (Record, error) {
	return versioned.ReadOrZero[Record](root.Path(layout.OwnerFile), formatVersion)
}

// IsOther reports whether the files belong to another machine than this one.
func (r Record) IsOther(machine string) bool { return r.Machine != "" && r.Machine != machine }

// Confirmed reports whether Claim or Confirm has been called since the machine booted.
func (r Record) Confirmed(root layout.Root) bool {
	machine, err := os.ReadFile(root.Path(layout.OwnerConfirmedFile))
	return err == nil && string(machine) == r.Machine+r.EK
}

// Claim records that the files belong to a cloud machine.
func Claim(root layout.Root, machine string) error { return Record{Machine: machine}.save(root) }

// ClaimForTPM records that the files belong to the machine with this endorsement key.
func ClaimForTPM(root layout.Root, ek string) error {
	return Record{EK: ek, Board: board(root)}.save(root)
}

// SameBoard reports whether the firmware's UUID is the one that ClaimForTPM recorded. Both may be empty.
func (r Record) SameBoard(root layout.Root) bool { return r.Board == board(root) }

func board(root layout.Root) string {
	uuid, _ := os.ReadFile(root.Path(layout.DMIDir + "/product_uuid")) // many boards have no DMI
	return strings.TrimSpace(string(uuid))
}

func (r Record) save(root layout.Root) error {
	r.Version = formatVersion
	if err := versioned.Write(root.Path(layout.OwnerFile), r); err != nil {
		return err
	}
	return r.Confirm(root)
}

// Confirm settles, until the next boot, that the files are this machine's.
func (r Record) Confirm(root layout.Root) error {
	_, err := atomicfile.Ensure(root.Path(layout.OwnerConfirmedFile), []byte(r.Machine+r.EK), 0o600, 0o755)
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
	return remove(root, layout.KubeletDir, layout.KubeProxyDir, layout.IdentityDir, layout.StateFile)
}

// DiscardCertificates keeps the grant, so the node gets new certificates if the server gives this machine the same name.
func DiscardCertificates(root layout.Root) error {
	return remove(root, hiddenFile, layout.KubeletClientFile, layout.KubeletServingFile, layout.KubeProxyClientFile, layout.IdentityDir)
}

func remove(root layout.Root, paths ...string) (err error) {
	for _, path := range paths {
		err = errors.Join(err, os.RemoveAll(root.Path(path)))
	}
	return err
}
