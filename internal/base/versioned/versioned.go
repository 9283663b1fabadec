// Package versioned reads our stored JSON. It distinguishes a file that a later release wrote from
// a damaged one.
package versioned

import (
	"encoding/json"
	"errors"
	"fmt"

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
