package tpmwire

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"

	"github.com/google/go-tpm/tpm2"
)

// Bank names a set of PCRs by its hash.
type Bank string

// The banks that can be quoted.
const (
	SHA256 Bank = "sha256"
	SHA384 Bank = "sha384"
	SHA1   Bank = "sha1"
)

// Banks lists the banks, best first.
func Banks() []Bank { return []Bank{SHA256, SHA384, SHA1} }

// Algorithm returns the TPM's name for the bank and the size of its values,
// which is zero for an unknown bank.
func (b Bank) Algorithm() (id tpm2.TPMAlgID, size int) {
	switch b {
	case SHA256:
		return tpm2.TPMAlgSHA256, 32
	case SHA384:
		return tpm2.TPMAlgSHA384, 48
	case SHA1:
		return tpm2.TPMAlgSHA1, 20
	}
	return tpm2.TPMAlgNull, 0
}

// BootPCRs are the registers that every machine quotes. PCR 10 (IMA) changes all the time, and
// those above 15 can be reset without a reboot.
func BootPCRs() []int { return []int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14, 15} }

const pcrCount = 24

// Select returns the TPM's form of some PCRs of one bank.
func Select(bank Bank, pcrs []int) (tpm2.TPMLPCRSelection, error) {
	id, size := bank.Algorithm()
	if size == 0 {
		return tpm2.TPMLPCRSelection{}, fmt.Errorf("%.32q is not a PCR bank", bank)
	}
	bitmap := make([]byte, pcrCount/8)
	for _, pcr := range pcrs {
		if pcr < 0 || pcr >= pcrCount {
			return tpm2.TPMLPCRSelection{}, fmt.Errorf("there is no PCR %d", pcr)
		}
		bitmap[pcr/8] |= 1 << (pcr % 8)
	}
	return tpm2.TPMLPCRSelection{PCRSelections: []tpm2.TPMSPCRSelection{{Hash: id, PCRSelect: bitmap}}}, nil
}

// Indices returns the PCRs of a selection, ascending.
func Indices(selection tpm2.TPMSPCRSelection) []int {
	var pcrs []int
	for pcr := range 8 * len(selection.PCRSelect) {
		if selection.PCRSelect[pcr/8]&(1<<(pcr%8)) != 0 {
			pcrs = append(pcrs, pcr)
		}
	}
	return pcrs
}

// PCRDigest returns what a quote by our AK holds for these values. The hash is
// that of the AK's signing scheme, whatever the bank. It says nothing of where
// one value ends, nor of the indices: check those first.
func PCRDigest(values map[int][]byte) []byte {
	digest := sha256.New()
	for _, pcr := range slices.Sorted(maps.Keys(values)) {
		digest.Write(values[pcr])
	}
	return digest.Sum(nil)
}
