// Package host sets up, backs up and starts the SPIRE server on this host, and keeps its CA files.
package host

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"regexp"
	"strconv"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
)

const formatVersion = 1

// Settings are what the other commands must know of init's flags.
type Settings struct {
	TrustDomain spiffeid.TrustDomain `json:"trustDomain"`
	// Address is the HOST:PORT that nodes dial.
	Address string `json:"address"`
	// Database is PostgreSQL's URL, with no password. It is empty for SQLite.
	Database string `json:"database,omitempty"`
	// ExistingSPIRE says that the operator runs SPIRE, with our plugins in it.
	ExistingSPIRE bool `json:"existingSPIRE,omitempty"`
}

type settingsFile struct {
	Version int `json:"version"`
	Settings
}

// Load reads the settings. Before init, the error is fs.ErrNotExist.
func Load(root layout.Root) (Settings, error) {
	path := root.Path(layout.ServerSettingsFile)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return Settings{}, hint.Wrap(fmt.Errorf("this host is not a spirelet server: %w", err), "run this on the server host, after `spirelet-server init`")
	} else if err != nil {
		return Settings{}, hint.Wrap(err, "run this as root")
	}
	stored, err := versioned.Decode[settingsFile](path, data, formatVersion)
	if errors.Is(err, versioned.ErrNewer) {
		return Settings{}, err
	}
	if err == nil && (stored.TrustDomain.IsZero() || stored.Address == "") {
		err = fmt.Errorf("%s is damaged: it lacks the trust domain or the address", path)
	}
	if err != nil {
		return Settings{}, hint.Wrap(err, "delete it, and run `spirelet-server init` with the same flags as before")
	}
	return stored.Settings, nil
}

func (s Settings) save(root layout.Root) error {
	return versioned.Write(root.Path(layout.ServerSettingsFile), settingsFile{formatVersion, s})
}

var hostName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)

// parsePort checks a HOST:PORT, which ends up in a shell line, and returns its port.
func parsePort(address string) (uint16, error) {
	host, digits, splitErr := net.SplitHostPort(address)
	port, portErr := strconv.ParseUint(digits, 10, 16)
	ip, ipErr := netip.ParseAddr(host)
	validHost := hostName.MatchString(host)
	if ipErr == nil {
		validHost = ip.Zone() == "" && !ip.IsUnspecified()
	}
	if splitErr != nil || portErr != nil || port == 0 || !validHost {
		return 0, fmt.Errorf("%q is not an address that nodes can dial, such as spire.example:8081", address)
	}
	return uint16(port), nil
}
