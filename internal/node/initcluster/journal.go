package initcluster

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
)

const (
	// journalFile lies where `kubeadm reset` deletes it, together with the cluster that it describes.
	journalFile    = layout.PKIDir + "/spirelet/init.json"
	journalVersion = 1
)

// stage is how far the cluster has come. Every step before the next stage can be run again.
type stage string

const (
	// While preparing, only files have been made, so any setting may still change.
	preparing stage = ""
	// From starting on, `kubeadm init` has begun, and etcd may have data.
	starting stage = "starting"
	// From running on, there is a control plane, which kubeadm must not write again.
	running  stage = "running"
	finished stage = "finished"
)

// journal is what tells init's own unfinished cluster from any other on this host.
type journal struct {
	Version int   `json:"version"`
	Stage   stage `json:"stage,omitempty"`
	// Unconfirmed are the keys and certificates that kubeadm was about to make. It may have
	// been killed halfway through one, and would then fail on that file for ever.
	Unconfirmed []string `json:"unconfirmed,omitempty"`
	// KubeProxy is set if the server grants kube-proxy's certificate.
	KubeProxy bool `json:"kubeProxy,omitempty"`
	// Cluster is set from the stage starting on.
	Cluster fixedSettings `json:"cluster,omitzero"`
}

// fixedSettings holds the settings that cannot change, because the cluster's certificates and its etcd member contain them.
type fixedSettings struct {
	CA            identity.Digest `json:"ca,omitzero"`
	CAFile        string          `json:"caFile"`
	Node          string          `json:"node"`
	Address       string          `json:"address"`
	Port          int             `json:"port"`
	Endpoint      string          `json:"endpoint"`
	ServiceSubnet string          `json:"serviceSubnet"`
	DNSDomain     string          `json:"dnsDomain"`
	ExtraSANs     []string        `json:"extraSANs,omitempty"`
}

// checkSame returns an error that names a setting which differs.
func (f fixedSettings) checkSame(now fixedSettings) error {
	for _, setting := range [][3]string{
		{"--cert-dir", filepath.Dir(f.CAFile), filepath.Dir(now.CAFile)},
		{"--node-name", f.Node, now.Node},
		{"--apiserver-advertise-address", f.Address, now.Address},
		{"--apiserver-bind-port", strconv.Itoa(f.Port), strconv.Itoa(now.Port)},
		{"--control-plane-endpoint", f.Endpoint, now.Endpoint},
		{"--service-cidr", f.ServiceSubnet, now.ServiceSubnet},
		{"--service-dns-domain", f.DNSDomain, now.DNSDomain},
		{"--apiserver-cert-extra-sans", strings.Join(f.ExtraSANs, ","), strings.Join(now.ExtraSANs, ",")},
	} {
		if flag, before, after := setting[0], setting[1], setting[2]; before != after {
			return hint.Wrap(fmt.Errorf("the cluster on this host was made with %s %q, and its certificates cannot change to %q", flag, before, after),
				"give the same settings as before; or, if the cluster holds nothing of yours, run `kubeadm reset` and `spirelet leave` to start over")
		}
	}
	return nil
}

// readJournal returns an empty journal if there is none, or if it is about another cluster than the host has now.
func readJournal(root layout.Root) (journal, error) {
	j, err := versioned.Read[journal](root.Path(journalFile), journalVersion)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return journal{}, nil
	case errors.Is(err, fs.ErrPermission):
		return j, hint.Wrap(err, "run this as root")
	case errors.Is(err, versioned.ErrNewer):
		return j, err
	case err == nil && !slices.Contains([]stage{preparing, starting, running, finished}, j.Stage):
		err = fmt.Errorf("%s has the unknown stage %q", journalFile, j.Stage)
	}
	if err != nil {
		return j, hint.Wrap(err, "delete the file; init can then not finish a cluster that it has started")
	}
	if ca, _ := certset.Read(root.Path(j.Cluster.CAFile)); j.Stage != preparing && !ca.HasAny(j.Cluster.CA) {
		return journal{}, nil
	}
	return j, nil
}

func (m *maker) saveJournal() error {
	path := m.root.Path(journalFile)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	m.journal.Version = journalVersion
	return errors.Join(atomicfile.RemoveLeftovers(path), versioned.Write(path, m.journal))
}

func (m *maker) reach(s stage) error {
	m.journal.Stage = s
	return m.saveJournal()
}

// makeFiles runs create, which makes those of the files that are absent. They stay unconfirmed.
// A file that was there before, such as the operator's own CA, is never deleted.
func (m *maker) makeFiles(files []string, create func() error) error {
	m.journal.Unconfirmed = slices.DeleteFunc(files, m.root.Has)
	if err := m.saveJournal(); err != nil {
		return err
	}
	if err := create(); err != nil {
		return errors.Join(err, m.dropUnconfirmed())
	}
	return m.syncUnconfirmed()
}

// syncUnconfirmed keeps a power cut from emptying a key that the journal has confirmed.
func (m *maker) syncUnconfirmed() error {
	for _, path := range m.journal.Unconfirmed {
		for _, path := range []string{path, filepath.Dir(path)} {
			file, err := os.Open(m.root.Path(path))
			if err == nil {
				err = errors.Join(file.Sync(), file.Close())
			}
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	return nil
}

func (m *maker) dropUnconfirmed() error {
	if len(m.journal.Unconfirmed) == 0 {
		return nil
	}
	for _, path := range m.journal.Unconfirmed {
		if err := atomicfile.Remove(m.root.Path(path)); err != nil {
			return err
		}
	}
	m.journal.Unconfirmed = nil
	return m.saveJournal()
}
