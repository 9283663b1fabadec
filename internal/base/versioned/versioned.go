// Package versioned reads and writes our stored JSON. It distinguishes a file that a later release wrote from
// a damaged one.
package versioned

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/hint"
)

// ErrNewer marks a file that a later release wrote. Unlike a damaged file, it must not be
// overwritten.
var ErrNewer = errors.New("written by a newer spirelet")

// Newer returns the error for something of a version above the known one.
func Newer(name string, version int) error {
	return hint.Wrap(fmt.Errorf("%s has version %d: %w", name, version, ErrNewer), "install that release again")
}

// Decode parses an object whose "version" is at most known. It reads that
// first, since a later format need not fit T.
func Decode[T any](name string, data []byte, known int) (T, error) {
	var head struct {
		Version int `json:"version"`
	}
	var value, none T
	if json.Unmarshal(data, &head) == nil && head.Version > known {
		return none, Newer(name, head.Version)
	}
	if err := json.Unmarshal(data, &value); err != nil {
		return none, fmt.Errorf("%s is damaged: %w", name, err)
	}
	return value, nil
}

// Read is Decode for a file. An error from reading it is an *fs.PathError.
func Read[T any](path string, known int) (value T, err error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return value, err
	}
	return Decode[T](path, data, known)
}

// ReadOrZero is Read for a file that can be made again. It takes one that is
// missing or damaged for an empty one, so its only error is ErrNewer.
func ReadOrZero[T any](path string, known int) (T, error) {
	value, err := Read[T](path, known)
	if !errors.Is(err, ErrNewer) {
		err = nil
	}
	return value, err
}

// Write makes path hold value, for its owner alone. It leaves an equal file as it is.
func Write[T any](path string, value T) error {
	data, err := json.MarshalIndent(value, "", "  ")
	if err == nil {
		_, err = atomicfile.Ensure(path, append(data, '\n'), 0o600, 0o700)
	}
	return err
}
