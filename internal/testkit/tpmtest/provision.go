package tpmtest

import (
	"crypto"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/google/go-tpm/tpm2"
)

// LocalCAIssuer is the file in Options.LocalCA with the certificates' issuer.
const LocalCAIssuer = "issuer.pem"

// localCAConfig returns a configuration for swtpm_setup that keeps its CA in dir.
func (s *TPM) localCAConfig(dir string) string {
	s.t.Helper()
	Need(s.t, "swtpm_localca")
	for name, content := range map[string]string{
		"setup.conf": "create_certs_tool = swtpm_localca\ncreate_certs_tool_config = %[1]s/ca.conf\ncreate_certs_tool_options = %[1]s/ca.options\n",
		"ca.conf":    "statedir = %[1]s\nsigningkey = %[1]s/key.pem\nissuercert = %[1]s/" + LocalCAIssuer + "\ncertserial = %[1]s/serial\n",
	} {
		s.check(os.WriteFile(filepath.Join(dir, name), fmt.Appendf(nil, content, dir), 0o600))
	}
	s.check(os.WriteFile(filepath.Join(dir, "ca.options"), []byte("--platform-manufacturer test\n--platform-version 1\n--platform-model test\n"), 0o600))
	return filepath.Join(dir, "setup.conf")
}

// EK returns the key that the endorsement hierarchy derives from template.
func (s *TPM) EK(template tpm2.TPMTPublic) crypto.PublicKey {
	s.t.Helper()
	return s.Store(0, tpm2.TPMRHEndorsement, template)
}

// Store derives a key, and keeps it at a persistent handle unless that is zero.
func (s *TPM) Store(handle, hierarchy tpm2.TPMHandle, template tpm2.TPMTPublic) crypto.PublicKey {
	s.t.Helper()
	created, err := tpm2.CreatePrimary{PrimaryHandle: hierarchy, InPublic: tpm2.New2B(template)}.Execute(s)
	s.check(err)
	if handle != 0 {
		object := tpm2.NamedHandle{Handle: created.ObjectHandle, Name: created.Name}
		_, err = tpm2.EvictControl{Auth: tpm2.TPMRHOwner, ObjectHandle: object, PersistentHandle: handle}.Execute(s)
		s.check(err)
	}
	_, err = tpm2.FlushContext{FlushHandle: created.ObjectHandle}.Execute(s)
	s.check(err)
	public, err := created.OutPublic.Contents()
	s.check(err)
	key, err := tpm2.Pub(*public)
	s.check(err)
	return key
}

// WriteNV defines an index anew as a manufacturer would, unless an edit changes
// that, and writes data to it. With no data, it stays unwritten.
func (s *TPM) WriteNV(index tpm2.TPMHandle, data []byte, edits ...func(*tpm2.NVDefineSpace, *tpm2.TPMANV)) {
	s.t.Helper()
	if old, err := (tpm2.NVReadPublic{NVIndex: index}).Execute(s); err == nil {
		_, err = tpm2.NVUndefineSpace{AuthHandle: tpm2.TPMRHPlatform, NVIndex: tpm2.NamedHandle{Handle: index, Name: old.NVName}}.Execute(s)
		s.check(err)
	}
	public := tpm2.TPMSNVPublic{
		NVIndex: index, NameAlg: tpm2.TPMAlgSHA256, DataSize: uint16(max(len(data), 1)),
		Attributes: tpm2.TPMANV{PlatformCreate: true, PPWrite: true, PPRead: true, OwnerRead: true, AuthRead: true, NoDA: true},
	}
	define := tpm2.NVDefineSpace{AuthHandle: tpm2.TPMRHPlatform}
	for _, edit := range edits {
		edit(&define, &public.Attributes)
	}
	define.PublicInfo = tpm2.New2B(public)
	_, err := define.Execute(s)
	s.check(err)
	name, err := tpm2.NVName(&public) // a password session does not look at it
	s.check(err)
	offset := 0
	for part := range slices.Chunk(data, 512) {
		_, err = tpm2.NVWrite{
			AuthHandle: tpm2.TPMRHPlatform, NVIndex: tpm2.NamedHandle{Handle: index, Name: *name},
			Data: tpm2.TPM2BMaxNVBuffer{Buffer: part}, Offset: uint16(offset),
		}.Execute(s)
		s.check(err)
		offset += len(part)
	}
}
