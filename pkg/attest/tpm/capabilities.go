package tpm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

func (c *chip) capability(capability tpm2.TPMCap, first, count uint32) (*tpm2.TPMUCapabilities, error) {
	got, err := tpm2.GetCapability{Capability: capability, Property: first, PropertyCount: count}.Execute(c)
	if err != nil {
		return nil, err
	}
	return &got.CapabilityData.Data, nil
}

// bestBank returns the first bank that has every boot PCR. A TPM also lists
// the banks that are turned off, as empty.
func (c *chip) bestBank() (tpmwire.Bank, error) {
	data, err := c.capability(tpm2.TPMCapPCRs, 0, 1)
	if err != nil {
		return "", err
	}
	assigned, err := data.AssignedPCR()
	if err != nil {
		return "", err
	}
	for _, bank := range tpmwire.Banks() {
		id, _ := bank.Algorithm()
		for _, selection := range assigned.PCRSelections {
			active := tpmwire.Indices(selection)
			inactive := func(pcr int) bool { return !slices.Contains(active, pcr) }
			if selection.Hash == id && !slices.ContainsFunc(tpmwire.BootPCRs(), inactive) {
				return bank, nil
			}
		}
	}
	return "", hint.Wrap(errors.New("no SHA-256, SHA-384 or SHA-1 PCR bank is active"),
		"turn the SHA-256 PCR bank on in the firmware's TPM settings")
}

// handles lists up to 64 handles of first's kind, from first on.
func (c *chip) handles(first tpm2.TPMHandle) ([]tpm2.TPMHandle, error) {
	data, err := c.capability(tpm2.TPMCapHandles, uint32(first), 64)
	if err != nil {
		return nil, err
	}
	list, err := data.Handles()
	if err != nil {
		return nil, err
	}
	return list.Handle, nil
}

func (c *chip) properties(first, last tpm2.TPMPT) (map[tpm2.TPMPT]uint32, error) {
	data, err := c.capability(tpm2.TPMCapTPMProperties, uint32(first), uint32(last-first+1))
	if err != nil {
		return nil, err
	}
	properties, err := data.TPMProperties()
	if err != nil {
		return nil, err
	}
	values := map[tpm2.TPMPT]uint32{}
	for _, property := range properties.TPMProperty {
		values[property.Property] = property.Value
	}
	return values, nil
}

func (c *chip) vendor() (manufacturer, firmware string, err error) {
	values, err := c.properties(tpm2.TPMPTManufacturer, tpm2.TPMPTFirmwareVersion2)
	if err != nil {
		return "", "", err
	}
	manufacturer = tpmwire.Manufacturer(binary.BigEndian.AppendUint32(nil, values[tpm2.TPMPTManufacturer]))
	high, low := values[tpm2.TPMPTFirmwareVersion1], values[tpm2.TPMPTFirmwareVersion2]
	return manufacturer, fmt.Sprintf("%d.%d.%d.%d", high>>16, high&0xffff, low>>16, low&0xffff), nil
}
