package tpm

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/pkg/attest"
)

const quoteAttempts = 5

// quote returns a proof without its secret. A quote holds only a digest of the
// PCRs, so it tries again if one was extended after they were read.
func (c *chip) quote(ak key, bank tpmwire.Bank, selection tpm2.TPMLPCRSelection, binding attest.Binding) (tpmwire.Proof, error) {
	for range quoteAttempts {
		values, err := c.readPCRs(bank, tpmwire.Indices(selection.PCRSelections[0]))
		if err != nil {
			return tpmwire.Proof{}, err
		}
		quoted, err := tpm2.Quote{
			SignHandle:     ak.with(tpm2.PasswordAuth(nil)),
			QualifyingData: tpm2.TPM2BData{Buffer: binding[:]},
			InScheme:       tpm2.TPMTSigScheme{Scheme: tpm2.TPMAlgNull},
			PCRSelect:      selection,
		}.Execute(c)
		if err != nil {
			return tpmwire.Proof{}, fmt.Errorf("quoting the PCRs: %w", err)
		}
		digest, err := quotedDigest(quoted.Quoted)
		if err != nil {
			return tpmwire.Proof{}, fmt.Errorf("reading the quote: %w", err)
		}
		if bytes.Equal(digest, tpmwire.PCRDigest(values)) {
			return tpmwire.Proof{Quote: quoted.Quoted.Bytes(), Signature: tpm2.Marshal(quoted.Signature), PCRs: values}, nil
		}
	}
	return tpmwire.Proof{}, fmt.Errorf("the PCRs changed during each of %d quotes", quoteAttempts)
}

func quotedDigest(quoted tpm2.TPM2BAttest) ([]byte, error) {
	attested, err := quoted.Contents()
	if err != nil {
		return nil, err
	}
	info, err := attested.Attested.Quote()
	if err != nil {
		return nil, err
	}
	return info.PCRDigest.Buffer, nil
}

// readPCRs loops, because a TPM returns at most eight values at a time.
func (c *chip) readPCRs(bank tpmwire.Bank, pcrs []int) (map[int][]byte, error) {
	values := map[int][]byte{}
	for missing := slices.Clone(pcrs); len(missing) > 0; {
		selection, err := tpmwire.Select(bank, missing)
		if err != nil {
			return nil, err
		}
		read, err := tpm2.PCRRead{PCRSelectionIn: selection}.Execute(c)
		if err != nil {
			return nil, fmt.Errorf("reading the PCRs: %w", err)
		}
		var returned []int
		for _, part := range read.PCRSelectionOut.PCRSelections {
			returned = append(returned, tpmwire.Indices(part)...)
		}
		if !slices.Contains(returned, missing[0]) || len(returned) != len(read.PCRValues.Digests) {
			return nil, fmt.Errorf("the %s bank has no PCR %d", bank, missing[0])
		}
		for i, pcr := range returned {
			values[pcr] = read.PCRValues.Digests[i].Buffer
		}
		missing = slices.DeleteFunc(missing, func(pcr int) bool { return slices.Contains(returned, pcr) })
	}
	return values, nil
}
