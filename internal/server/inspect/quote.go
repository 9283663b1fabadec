package inspect

import (
	"bytes"
	"crypto"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

const generatedByTPM = "\xffTCG"

// Quote is the signed part of a TPM's quote.
type Quote struct {
	// Signer is the TPM's qualified name of the attestation key.
	Signer     string      `json:"signer"`
	Nonce      string      `json:"nonce"`
	Selections []Selection `json:"selections"`
	Digest     string      `json:"digest"`
}

// Selection is some PCRs of one bank.
type Selection struct {
	Bank tpmwire.Bank `json:"bank"`
	PCRs []int        `json:"pcrs"`
}

// quote reads a TPMS_ATTEST, bare or after its size.
func (in *inspection) quote() error {
	data := in.data
	if sized, err := tpmwire.Parse[tpm2.TPM2BData](data); err == nil {
		data = sized.Buffer
	}
	if !bytes.HasPrefix(data, []byte(generatedByTPM)) {
		return errOtherKind
	}
	attest, err := tpmwire.Parse[tpm2.TPMSAttest](data)
	if err != nil {
		return fmt.Errorf("the quote is damaged or cut short: %.200s", err.Error())
	}
	info, err := attest.Attested.Quote()
	if err != nil {
		return fmt.Errorf("it is a TPM's statement of the type %#04x, not a quote", uint16(attest.Type))
	}
	quote := &Quote{
		Signer: hex.EncodeToString(attest.QualifiedSigner.Buffer), Nonce: hex.EncodeToString(attest.ExtraData.Buffer),
		Selections: []Selection{}, Digest: hex.EncodeToString(info.PCRDigest.Buffer),
	}
	for _, selection := range info.PCRSelect.PCRSelections {
		quote.Selections = append(quote.Selections, Selection{bankOf(selection.Hash), append([]int{}, tpmwire.Indices(selection)...)})
	}
	in.Kind, in.Quote = KindQuote, quote
	if n := len(quote.Selections); n != 1 {
		note(&in.Problems, "the quote covers %d PCR banks; the server asks for one, and refuses any other selection", n)
	} else if len(quote.Selections[0].PCRs) == 0 {
		note(&in.Problems, "the quote covers no PCR, as happens with a bank that is not active")
	}
	note(&in.NotVerified, "its signature, its nonce, and that a TPM made it")
	if in.pcrs == nil {
		note(&in.NotVerified, "which values have this digest: pass them with --pcrs")
	} else if err := in.pcrs.checkDigest(quote.Selections, info.PCRDigest.Buffer); err != nil {
		note(&in.Problems, "%v", err)
	} else {
		note(&in.Verified, "the given PCR values have the quote's digest")
	}
	return nil
}

func bankOf(id tpm2.TPMIAlgHash) tpmwire.Bank {
	for _, bank := range tpmwire.Banks() {
		if known, _ := bank.Algorithm(); known == id {
			return bank
		}
	}
	return tpmwire.Bank(fmt.Sprintf("%#04x", uint16(id)))
}

// checkDigest infers the hash from the digest's size. The attestation key names it, but we do not have that key.
func (values pcrValues) checkDigest(selections []Selection, digest []byte) error {
	hashes := []crypto.Hash{crypto.SHA256, crypto.SHA384, crypto.SHA512, crypto.SHA1}
	i := slices.IndexFunc(hashes, func(h crypto.Hash) bool { return h.Size() == len(digest) })
	if i < 0 {
		return fmt.Errorf("the quote's digest has %d bytes, as no known hash does", len(digest))
	}
	hash := hashes[i].New()
	for _, selection := range selections {
		for _, pcr := range selection.PCRs {
			value, ok := values[selection.Bank][pcr]
			if !ok {
				return fmt.Errorf("the quote covers %s PCR %d, of which no value was given", selection.Bank, pcr)
			}
			hash.Write(value)
		}
	}
	if !bytes.Equal(hash.Sum(nil), digest) {
		return errors.New("the given PCR values do not have the quote's digest")
	}
	return nil
}

// companion names the files that are saved beside a quote, and mean nothing alone.
func (in *inspection) companion() error {
	if signature, err := tpmwire.Parse[tpm2.TPMTSignature](in.data); err == nil && signature.SigAlg != tpm2.TPMAlgNull {
		return hint.Wrap(errors.New("it is a TPM's signature, which says nothing by itself"), "inspect the message that it signs, which `tpm2_quote --message` writes")
	}
	if _, err := parsePCRs("", in.data); err == nil {
		return hint.Wrap(errors.New("it is a list of PCR values"), "pass it with --pcrs, beside an event log or a quote")
	}
	return errOtherKind
}

func (q *Quote) print(put row) {
	put("signer", "%s", q.Signer)
	put("nonce", "%s", q.Nonce)
	for _, selection := range q.Selections {
		put(fmt.Sprintf("%s PCRs", selection.Bank), "%v", selection.PCRs)
	}
	put("digest", "%s", q.Digest)
}
