package tpm

import (
	"errors"
	"fmt"

	"github.com/google/go-tpm/tpm2"
)

// safeNVChunk is what a chip that names no limit can read at once.
const safeNVChunk = 512

// nvIndex is a written index of the TPM's non-volatile memory.
type nvIndex struct {
	tpm2.TPMSNVPublic
	name tpm2.TPM2BName
}

// findNV returns nil if the index is not defined, or was never written.
func (c *chip) findNV(handle tpm2.TPMHandle) (*nvIndex, error) {
	read, err := tpm2.NVReadPublic{NVIndex: handle}.Execute(c)
	if errors.Is(err, tpm2.TPMRCHandle) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("looking for NV index %#x: %w", handle, err)
	}
	public, err := read.NVPublic.Contents()
	if err != nil || !public.Attributes.Written {
		return nil, err
	}
	return &nvIndex{*public, read.NVName}, nil
}

// readNV returns nil if the index is absent, or not ours to read.
func (c *chip) readNV(handle tpm2.TPMHandle) ([]byte, error) {
	index, err := c.findNV(handle)
	if index == nil {
		return nil, err
	}
	// The index's own empty password needs no owner. But without noDA, each
	// wrong guess and each power cut would bring the chip nearer to a lockout.
	if index.Attributes.AuthRead && index.Attributes.NoDA {
		if data, err := c.readNVAs(handle, index); data != nil || err != nil {
			return data, err
		}
	}
	return c.readNVAs(tpm2.TPMRHOwner, index)
}

// readNVAs returns nil if the reader's empty password does not open the index.
func (c *chip) readNVAs(reader tpm2.TPMHandle, index *nvIndex) ([]byte, error) {
	handle := index.NVIndex
	auth := tpm2.AuthHandle{Handle: reader, Auth: tpm2.PasswordAuth(nil)}
	if reader == handle {
		auth.Name = index.name
	}
	chunk, err := c.nvChunk()
	if err != nil {
		return nil, err
	}
	var data []byte
	for len(data) < int(index.DataSize) {
		size := min(chunk, int(index.DataSize)-len(data))
		read, err := tpm2.NVRead{
			AuthHandle: auth,
			NVIndex:    tpm2.NamedHandle{Handle: handle, Name: index.name},
			Size:       uint16(size),
			Offset:     uint16(len(data)),
		}.Execute(c)
		switch {
		case isAny(err, tpm2.TPMRCBadAuth, tpm2.TPMRCNVAuthorization, tpm2.TPMRCNVLocked, tpm2.TPMRCHierarchy):
			return nil, nil
		case err != nil:
			return nil, fmt.Errorf("reading NV index %#x: %w", handle, err)
		case len(read.Data.Buffer) != size:
			return nil, fmt.Errorf("reading NV index %#x: got %d bytes for %d", handle, len(read.Data.Buffer), size)
		}
		data = append(data, read.Data.Buffer...)
	}
	return data, nil
}

func (c *chip) nvChunk() (int, error) {
	values, err := c.properties(tpm2.TPMPTNVBufferMax, tpm2.TPMPTNVBufferMax)
	if limit := int(values[tpm2.TPMPTNVBufferMax]); limit > 0 {
		return min(limit, maxMessage/2), nil
	}
	return safeNVChunk, err
}
