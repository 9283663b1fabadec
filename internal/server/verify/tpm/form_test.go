package tpm

import (
	"bytes"
	"slices"
	"testing"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

func FuzzFormsAgreeWithGoTPM(f *testing.F) {
	forms := slices.Concat(ekForms, akForms)
	var templates []tpm2.TPMTPublic
	for _, known := range forms {
		templates = append(templates, known.template)
		encoded := tpm2.Marshal(known.template)
		f.Add(encoded)
		f.Add(encoded[:len(encoded)-1])
		f.Add(append(slices.Clone(encoded), 0))
	}
	seed := newForger(f, 1).evidence()
	f.Add(seed.EK)
	for at := range seed.AK[:32] {
		changed := slices.Clone(seed.AK)
		changed[at] ^= 2
		f.Add(changed)
	}
	f.Fuzz(func(t *testing.T, key []byte) {
		key = key[:min(len(key), 1024)] // below the limit of tpmwire.Parse
		var ours *tpm2.TPMTPublic
		known, taken := formOf(key, forms)
		if taken {
			ours, taken = known.parse(key)
		}
		theirs, err := tpmwire.Parse[tpm2.TPMTPublic](key)
		if taken != (err == nil && tpmwire.Fits(*theirs, templates...)) || taken && !bytes.Equal(tpm2.Marshal(*ours), key) {
			t.Errorf("%x: taken: %t; go-tpm: %v", key, taken, err)
		}
	})
}
