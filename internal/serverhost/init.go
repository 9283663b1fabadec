package serverhost

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"time"

	"github.com/spirelet/spirelet/internal/atomicfile"
	"github.com/spirelet/spirelet/internal/hint"
	"github.com/spirelet/spirelet/internal/layout"
	"github.com/spirelet/spirelet/internal/policy"
	"github.com/spirelet/spirelet/internal/systemd"
)

// DefaultMetricsAddress is on loopback, because the metrics have no authentication.
const DefaultMetricsAddress = "127.0.0.1:9811"

// Options are the flags of init.
type Options struct {
	Settings
	// Listen is zero for every interface, at the port of Address.
	Listen         netip.AddrPort
	MetricsAddress string
	Cluster        policy.Cluster
	Lifetimes      policy.Lifetimes
	// CACertFile and CAKeyFile name the operator's CA. Without them a root is made.
	CACertFile, CAKeyFile string
}

// Init writes those of the server's files that are absent, and the unit. It
// calls report for the root, the policy and SPIRE's configuration.
func Init(root layout.Root, o Options, report func(path string, written bool)) error {
	port, err := parsePort(o.Address)
	if err != nil {
		return err
	}
	if !o.Listen.IsValid() {
		o.Listen = netip.AddrPortFrom(netip.IPv4Unspecified(), port) // Go takes IPv6 callers there too
	}
	if old, err := Load(root); err == nil && old.TrustDomain != o.TrustDomain {
		return hint.Wrap(fmt.Errorf("this host serves the trust domain %s already", old.TrustDomain),
			"a trust domain cannot be renamed; to start over, stop %s and move away %s, %s and %s",
			layout.ServerUnit, layout.ServerStateDir, layout.ServerConfigFile, layout.PolicyFile)
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	ca, isNew, err := chooseAuthority(root, o)
	if err != nil {
		return err
	}
	config, err := renderConfig(root, o, ca)
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}

	if err := o.save(root); err != nil {
		return hint.Wrap(err, "run this as root")
	}
	if isNew {
		if err := ca.save(root.Path(layout.RootCertFile), root.Path(layout.RootKeyFile)); err != nil {
			return err
		}
	}
	report(root.Path(layout.RootCertFile), isNew)

	path := root.Path(layout.PolicyFile)
	if err = policy.Create(path, o.Cluster, o.Lifetimes); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	report(path, err == nil)

	path = root.Path(layout.ServerConfigFile)
	absent := !exists(path)
	if absent {
		// Not for all to read: it may come to hold a database password.
		if err := atomicfile.Write(path, config, 0o600); err != nil {
			return err
		}
	}
	report(path, absent)
	return systemd.InstallUnit(root, layout.ServerUnit, self)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// chooseAuthority never replaces a root: every node and API server trusts it.
func chooseAuthority(root layout.Root, o Options) (ca authority, isNew bool, err error) {
	if o.CACertFile != "" {
		if ca, err = readAuthority(o.CACertFile, o.CAKeyFile); err != nil {
			return ca, false, err
		}
	}
	certFile := root.Path(layout.RootCertFile)
	switch {
	case exists(certFile):
		stored, err := ReadRoot(root)
		if err == nil && ca.certificate != nil && !stored.Equal(ca.certificate) {
			err = hint.Wrap(fmt.Errorf("%s is not the root that this server has, %s", o.CACertFile, certFile), "init replaces no root: leave out --ca-cert and --ca-key, or see `spirelet-server root add --help`")
		}
		return authority{certificate: stored}, false, err
	case ca.certificate != nil:
		clusterCAs, _ := ReadCertificates(o.Cluster.CAFile) // a new cluster has none yet
		if err := ca.check(time.Now(), clusterCAs); err != nil {
			return ca, false, hint.Wrap(fmt.Errorf("%s cannot be SPIRE's root: %w", o.CACertFile, err), "give a CA made for this cluster alone, or none to have one made")
		}
		return ca, true, nil
	case exists(dataDir(root)):
		return ca, false, hint.Wrap(fmt.Errorf("%s is missing, but SPIRE has run here, and nodes may trust it", certFile),
			"restore it and its key from a backup; or, to start over, move away %s", root.Path(layout.ServerStateDir))
	}
	ca, err = newAuthority(o.TrustDomain, time.Now())
	return ca, true, err
}

// Start enables the unit, and returns once SPIRE answers.
func Start(ctx context.Context) error {
	conn, err := systemd.Connect(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.Enable(ctx, layout.ServerUnit); err != nil {
		return err
	}
	return conn.Start(ctx, layout.ServerUnit)
}
