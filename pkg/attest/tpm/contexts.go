package tpm

import (
	"bytes"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

const contextVersion = 1

// savedContext avoids deriving a key again, which takes up to 15 s. The TPM
// encrypts it, and only the same TPM can load it, until its next reset.
type savedContext struct {
	Version int `json:"version"`
	// Context is a TPMS_CONTEXT.
	Context []byte `json:"context,omitempty"`
	// Handle and Name are set instead for a key that the TPM itself stores.
	Handle tpm2.TPMHandle `json:"handle,omitempty"`
	Name   []byte         `json:"name,omitempty"`
}

func (c *chip) contextFile(name string) string { return filepath.Join(c.runDir, name+".json") }

// restore loads a saved key that fits one of the templates. Why that fails does
// not matter: the caller derives the key, and meets any lasting fault there.
func (c *chip) restore(name string, templates []tpm2.TPMTPublic) (key, bool) {
	var saved savedContext
	data, err := os.ReadFile(c.contextFile(name))
	if err != nil || json.Unmarshal(data, &saved) != nil || saved.Version != contextVersion {
		return key{}, false
	}
	if saved.Handle != 0 {
		stored, err := c.readKey(saved.Handle)
		return stored, err == nil && bytes.Equal(stored.name.Buffer, saved.Name) && tpmwire.Fits(stored.public, templates...)
	}
	context, err := tpm2.Unmarshal[tpm2.TPMSContext](saved.Context)
	if err != nil {
		return key{}, false
	}
	loaded, err := tpm2.ContextLoad{Context: *context}.Execute(c)
	if err != nil {
		return key{}, false
	}
	restored, err := c.readKey(loaded.LoadedHandle)
	if err != nil || !tpmwire.Fits(restored.public, templates...) {
		_ = c.flush(loaded.LoadedHandle) // at once, since the derived key needs the slot
		return key{}, false
	}
	c.loaded = append(c.loaded, restored.handle)
	return restored, true
}

// save only warns of a failure: a full /run must slow a node, not stop it.
func (c *chip) save(name string, k key) {
	if err := c.writeContext(c.contextFile(name), k); err != nil {
		slog.Warn("cannot save a TPM key's context, so the next attestation derives the key again", "key", name, "error", err)
	}
}

func (c *chip) writeContext(path string, k key) error {
	saved := savedContext{Version: contextVersion}
	if tpm2.TPMHT(k.handle>>24) == tpm2.TPMHTPersistent {
		saved.Handle, saved.Name = k.handle, k.name.Buffer
	} else {
		response, err := tpm2.ContextSave{SaveHandle: k.handle}.Execute(c)
		if err != nil {
			return err
		}
		saved.Context = tpm2.Marshal(response.Context)
	}
	data, err := json.Marshal(saved)
	if err != nil {
		return err
	}
	return errors.Join(atomicfile.RemoveLeftovers(path), atomicfile.Write(path, data, 0o600))
}
