package cphost

import (
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
)

const recordVersion = 1

// record lets leave undo a join that got no further than the keys, or than the etcd member.
// It is written before either.
type record struct {
	Version int `json:"version"`
	// Files are those that came from another host.
	Files           []string `json:"files"`
	CertificatesDir string   `json:"certificatesDir"`
	// PeerURL is that of the host's etcd member, unless etcd is external.
	PeerURL string `json:"peerURL,omitempty"`
	// Ended is set once this join is over. Any journal then belongs to a later join, such as a repair.
	Ended bool `json:"ended,omitempty"`
}

func readRecord(root layout.Root) (record, error) {
	return versioned.ReadOrZero[record](root.Path(layout.ControlPlaneRecordFile), recordVersion)
}

// NoteEnded records that the join as a control-plane host is over. Call it before writing a new journal, or that join
// would seem unfinished again.
func NoteEnded(root layout.Root) error {
	r, _ := readRecord(root) // one that cannot be read does not count as unfinished
	if r.CertificatesDir == "" || root.Has(layout.JournalFile) {
		return nil
	}
	r.Ended = true
	return versioned.Write(root.Path(layout.ControlPlaneRecordFile), r)
}

// Unfinished reports whether a join as a control-plane host has brought the keys here, and has not ended.
func Unfinished(root layout.Root) bool {
	r, _ := readRecord(root)
	return root.Has(layout.JournalFile) && !r.Ended && r.CertificatesDir != "" && (root.Has(r.CertificatesDir+"/sa.key") || root.Has(layout.APIServerManifest))
}
