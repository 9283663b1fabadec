package hostkey

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/versioned"
)

const formatVersion = 1

type stored struct {
	Version int `json:"version"`
	// Machine is who made the key. A copy of the disk must not share it.
	Machine string `json:"machine"`
	Key     []byte `json:"key"`
}

var errNoKey = errors.New("this machine has no host key")

// load returns the machine's key, and makes one if it has none.
func load(ctx context.Context, path, machine string) (*ecdsa.PrivateKey, error) {
	if path == "" {
		return nil, errors.New("the prover's configuration needs a HostKeyFile")
	}
	if key, err := read(path, machine); !errors.Is(err, errNoKey) {
		return key, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, hint.Wrap(err, "run this as root")
	}
	// Two processes may get here at once, and the server pins the first key that it sees.
	lock := flock.New(path + ".lock")
	if _, err := lock.TryLockContext(ctx, 10*time.Millisecond); err != nil {
		// The SPIRE agent's unit cannot write here, and waits for the daemon.
		return nil, hint.Wrap(fmt.Errorf("making the host key: %w", err), "as root, `spirelet identity` makes it, and shows how to approve it")
	}
	defer lock.Close()
	if key, err := read(path, machine); !errors.Is(err, errNoKey) {
		return key, err
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	der, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return nil, err
	}
	data, err := json.Marshal(stored{formatVersion, machine, der})
	if err != nil {
		return nil, err
	}
	return key, atomicfile.Write(path, data, 0o600)
}

func read(path, machine string) (*ecdsa.PrivateKey, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, errNoKey
	}
	if err != nil {
		return nil, hint.Wrap(err, "run this as root")
	}
	s, err := versioned.Decode[stored](path, data, formatVersion)
	if errors.Is(err, versioned.ErrNewer) {
		return nil, err
	}
	if err != nil || s.Machine != machine {
		return nil, errNoKey
	}
	key, err := x509.ParseECPrivateKey(s.Key)
	if err != nil {
		return nil, errNoKey
	}
	return key, nil
}
