// Package config is a node's configuration file.
package config

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/netip"
	"net/url"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

// The environment variables that override tpm.device and metadata.endpoint.
const (
	TPMEnv      = "SPIRELET_TPM"
	MetadataEnv = "SPIRELET_METADATA"
)

// AutoEvidence leaves the kind of evidence to the machine's firmware.
const AutoEvidence = "auto"

// Config is a node's settings.
type Config struct {
	TrustDomain spiffeid.TrustDomain
	// Server is the SPIRE server's HOST:PORT.
	Server string
	// CAHashes pin the roots, for a node that has lost its own copy of them.
	CAHashes []identity.Digest
	// Evidence is the kind of proof that the node gives.
	Evidence       string
	TPM            TPM
	Metadata       Metadata
	CredentialMode CredentialMode
	Kubelet        Kubelet
	APIServer      APIServer
	// RestartSpread is the time over which nodes spread the restarts that a CA change needs.
	RestartSpread time.Duration
	// Listen is the HOST:PORT of the health and metrics endpoints, or empty if they are off.
	Listen  string
	Log     Log
	Outputs []Output
}

// TPM says how to reach the TPM.
type TPM struct {
	// Device is a character device, or the socket of a software TPM.
	Device string
	// EndorsementPasswordFile is empty if the endorsement hierarchy has no password.
	EndorsementPasswordFile string
	// EventLogFile is empty for the log that Linux keeps for Device.
	EventLogFile string
	// EKType is empty if the chip's certificates choose it.
	EKType string
	// EKCertificateFile is empty if the certificate is the one in the chip.
	EKCertificateFile string
}

// Metadata says how to reach a cloud's metadata service.
type Metadata struct {
	// Endpoint is a URL, or empty for the cloud's own address.
	Endpoint string
}

// CredentialMode is how kubeconfigs name their credential.
type CredentialMode string

// The credential modes.
const (
	ModeExec CredentialMode = "exec"
	ModeFile CredentialMode = "file"
)

// Kubelet is what the daemon may do to the kubelet.
type Kubelet struct {
	// Restart allows a restart when the kubelet serves a stale certificate.
	Restart bool
}

// APIServer is what the daemon may do to an API server on this host.
type APIServer struct {
	// Restart allows a restart when the CAs with which it verifies kubelets have changed.
	Restart bool
}

// Log is what the daemon logs, and how.
type Log struct {
	Level  slog.Level
	Format LogFormat
}

// LogFormat is the form of a log line.
type LogFormat string

// The log formats.
const (
	LogText LogFormat = "text"
	LogJSON LogFormat = "json"
)

// Default returns the settings of a node that has no file.
func Default() Config {
	return Config{
		Evidence:       AutoEvidence,
		TPM:            TPM{Device: "/dev/tpmrm0"},
		CredentialMode: ModeExec,
		Kubelet:        Kubelet{Restart: true},
		APIServer:      APIServer{Restart: true},
		RestartSpread:  5 * time.Minute,
		Listen:         "127.0.0.1:9810",
		Log:            Log{Level: slog.LevelInfo, Format: LogText},
	}
}

// Load reads the configuration of a node that has joined, so trustDomain and
// server must be set. A mistake in the file is a *yamlfile.Error.
func Load(path string) (Config, error) {
	data, err := yamlfile.ReadBytes(path)
	if err != nil {
		return Config{}, err
	}
	return withEnvironment(parse(path, data, "trustDomain", "server"))
}

// LoadPartial is Load for a node that may not have joined: the file may be
// absent, and every setting is optional.
func LoadPartial(path string) (Config, error) {
	data, err := yamlfile.ReadBytes(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return Config{}, err
	}
	return withEnvironment(parse(path, data))
}

func withEnvironment(c Config, err error) (Config, error) {
	if device := os.Getenv(TPMEnv); device != "" && err == nil {
		if c.TPM.Device, err = yamlfile.ParsePath(device); err != nil {
			return Config{}, fmt.Errorf("%s: %w", TPMEnv, err)
		}
	}
	if endpoint := os.Getenv(MetadataEnv); endpoint != "" && err == nil {
		if c.Metadata.Endpoint, err = parseEndpoint(endpoint); err != nil {
			return Config{}, fmt.Errorf("%s: %w", MetadataEnv, err)
		}
	}
	return c, err
}

func parse(name string, data []byte, required ...string) (Config, error) {
	c := Default()
	_, root, err := yamlfile.ParseOne(name, data)
	if errors.Is(err, yamlfile.ErrEmpty) && len(required) == 0 {
		return c, nil
	}
	if err != nil {
		return Config{}, err
	}
	if err := yamlfile.CheckVersion(root); err != nil {
		return Config{}, err
	}
	err = root.Read(yamlfile.Fields{
		"version":     yamlfile.Skip,
		"trustDomain": yamlfile.Scalar(&c.TrustDomain, ParseTrustDomain),
		"server":      yamlfile.Scalar(&c.Server, ParseServer),
		"caHashes":    yamlfile.List(&c.CAHashes, identity.ParseDigest),
		"evidence":    yamlfile.Scalar(&c.Evidence, ParseEvidence),
		"tpm": yamlfile.Mapping(yamlfile.Fields{
			"device":                  yamlfile.Scalar(&c.TPM.Device, yamlfile.ParsePath),
			"endorsementPasswordFile": yamlfile.Scalar(&c.TPM.EndorsementPasswordFile, yamlfile.ParsePath),
			"eventLogFile":            yamlfile.Scalar(&c.TPM.EventLogFile, yamlfile.ParsePath),
			"ekType":                  yamlfile.Scalar(&c.TPM.EKType, yamlfile.OneOf(tpmwire.EKTypeNames()...)),
			"ekCertificateFile":       yamlfile.Scalar(&c.TPM.EKCertificateFile, yamlfile.ParsePath),
		}),
		"metadata": yamlfile.Mapping(yamlfile.Fields{
			"endpoint": yamlfile.Scalar(&c.Metadata.Endpoint, parseEndpoint),
		}),
		"credentialMode": yamlfile.Scalar(&c.CredentialMode, yamlfile.OneOf(ModeExec, ModeFile)),
		"kubelet": yamlfile.Mapping(yamlfile.Fields{
			"restart": yamlfile.Scalar(&c.Kubelet.Restart, yamlfile.ParseBool),
		}),
		"outputs": readOutputs(&c.Outputs),
		"apiServer": yamlfile.Mapping(yamlfile.Fields{
			"restart": yamlfile.Scalar(&c.APIServer.Restart, yamlfile.ParseBool),
		}),
		"restartSpread": yamlfile.Scalar(&c.RestartSpread, parseSpread),
		"listen":        yamlfile.Scalar(&c.Listen, parseListen),
		"log": yamlfile.Mapping(yamlfile.Fields{
			"level":  yamlfile.Scalar(&c.Log.Level, parseLevel),
			"format": yamlfile.Scalar(&c.Log.Format, yamlfile.OneOf(LogText, LogJSON)),
		}),
	}, required...)
	if err != nil {
		return Config{}, err
	}
	return c, nil
}

// ParseTrustDomain reads a trust domain, with or without spiffe:// before it.
func ParseTrustDomain(s string) (spiffeid.TrustDomain, error) {
	name := strings.TrimPrefix(s, "spiffe://")
	td, err := spiffeid.TrustDomainFromString(name)
	if err != nil || td.Name() != name {
		return spiffeid.TrustDomain{}, fmt.Errorf("%q is not a trust domain such as prod.example: use small letters, digits, dots, dashes and underscores", s)
	}
	return td, nil
}

// ParseEvidence reads a kind of evidence.
func ParseEvidence(s string) (string, error) {
	return yamlfile.OneOf(AutoEvidence, "tpm", "aws", "gcp", "azure")(s)
}

func parseEndpoint(s string) (string, error) {
	endpoint := strings.TrimSuffix(s, "/")
	if u, err := url.Parse(endpoint); err != nil || u.Hostname() == "" || endpoint != "http://"+u.Host {
		return "", fmt.Errorf("%q is not a URL with no path, such as http://[fd00:ec2::254]", s)
	}
	return endpoint, nil
}

var hostName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9._-]*$`)

// ParseServer reads the HOST:PORT of a server.
func ParseServer(s string) (string, error) {
	if host, ok := splitHostPort(s); !ok || host == "" {
		return "", fmt.Errorf("%q is not a host and port such as spire.example:8081 or [fd00::1]:8081", s)
	}
	return s, nil
}

func parseSpread(s string) (time.Duration, error) {
	spread, err := yamlfile.ParseDuration(s)
	if err == nil && time.Duration(spread) > 24*time.Hour {
		err = fmt.Errorf("%q is more than a day", s)
	}
	return time.Duration(spread), err
}

func parseListen(s string) (string, error) {
	// A YAML 1.1 tool rewrites an unquoted off as false.
	if on, err := yamlfile.ParseBool(s); err == nil && !on {
		return "", nil
	}
	if _, ok := splitHostPort(s); !ok {
		return "", fmt.Errorf("%q is neither off nor an address and port such as 127.0.0.1:9810", s)
	}
	return s, nil
}

func splitHostPort(s string) (host string, ok bool) {
	host, port, err := net.SplitHostPort(s)
	if err != nil {
		return "", false
	}
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 {
		return "", false
	}
	ip, err := netip.ParseAddr(host)
	return host, host == "" || (len(host) <= 253 && hostName.MatchString(host)) || (err == nil && ip.Zone() == "")
}

func parseLevel(s string) (slog.Level, error) {
	word, err := yamlfile.OneOf("debug", "info", "warn", "error")(s)
	if err != nil {
		return 0, err
	}
	var level slog.Level
	err = level.UnmarshalText([]byte(word))
	return level, err
}
