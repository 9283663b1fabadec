package policy

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

const (
	bootLoaderPCR   = 4
	secureBootPCR   = 7
	lastFirmwarePCR = 7
	imaPCR          = 10
	lastBootPCR     = 15
)

// PCRValue is the value of a PCR in the SHA-256 bank.
type PCRValue [sha256.Size]byte

func (v PCRValue) String() string { return hex.EncodeToString(v[:]) }

// PCRSet is one accepted way to have booted: all of its PCRs must match.
type PCRSet map[int]PCRValue

// Pairs returns the set as INDEX=VALUE words in order, as ParsePCRSet reads them.
func (s PCRSet) Pairs() []string {
	var pairs []string
	for _, i := range slices.Sorted(maps.Keys(s)) {
		pairs = append(pairs, fmt.Sprintf("%d=%s", i, s[i]))
	}
	return pairs
}

// Measured reports whether every PCR of the set was extended.
func (s PCRSet) Measured() bool {
	return !slices.Contains(slices.Collect(maps.Values(s)), PCRValue{})
}

// Unanchored returns the PCRs of the set that any boot loader could fill with
// the accepted values, because the set does not say which boot loader ran.
func (s PCRSet) Unanchored() []int {
	_, loader := s[bootLoaderPCR]
	_, signer := s[secureBootPCR]
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s)), func(i int) bool { return loader || signer || i <= lastFirmwarePCR })
}

// ParsePCRSet reads INDEX=VALUE words from a command line.
func ParsePCRSet(pairs []string) (PCRSet, error) {
	set := PCRSet{}
	for _, pair := range pairs {
		index, value, ok := strings.Cut(pair, "=")
		if !ok {
			return nil, fmt.Errorf("%q is not a PCR and its value, such as 7=65caf8…", pair)
		}
		if err := set.add(index, value); err != nil {
			return nil, err
		}
	}
	return set, nil
}

func (s PCRSet) add(index, value string) error {
	i, err := strconv.Atoi(index)
	_, doubled := s[i]
	switch {
	case err != nil || i < 0:
		return fmt.Errorf("%q is not the number of a PCR", index)
	case i == imaPCR:
		return errors.New("PCR 10 changes while the machine runs, so it cannot be in a boot profile")
	case i > lastBootPCR:
		return fmt.Errorf("PCR %d can be reset without a reboot, so it proves nothing: use 0 to %d", i, lastBootPCR)
	case doubled:
		return fmt.Errorf("PCR %d is given twice", i)
	}
	digits := strings.TrimPrefix(strings.TrimPrefix(strings.ToLower(value), "sha256:"), "0x")
	raw, err := hex.DecodeString(digits)
	if err != nil || len(raw) != sha256.Size {
		return fmt.Errorf("the value of PCR %d must be the 64 hex digits of the SHA-256 bank, not %.80q", i, value)
	}
	if PCRValue(raw) == (PCRValue{}) {
		return fmt.Errorf("PCR %d is all zero, so nothing was measured into it and it proves nothing", i)
	}
	s[i] = PCRValue(raw)
	return nil
}
