package inspect

import (
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

// pcrValues are values that someone read from a TPM.
type pcrValues map[tpmwire.Bank]map[int][]byte

func readPCRs(path string) (pcrValues, error) {
	data, err := readFile(path, maxSize)
	if err != nil {
		return nil, err
	}
	values, err := parsePCRs(path, data)
	return values, hint.Wrap(err, `--pcrs takes the output of tpm2_pcrread, or JSON such as {"sha256": {"7": "65caf8…"}}`)
}

// parsePCRs reads the output of tpm2_pcrread, which is YAML, and so JSON of the same shape too.
func parsePCRs(name string, data []byte) (pcrValues, error) {
	_, root, err := yamlfile.ParseOne(name, data)
	if err != nil {
		return nil, err
	}
	values := pcrValues{}
	err = root.Pairs(func(key, pcrs yamlfile.Value) error {
		name, err := key.Text()
		if err != nil {
			return err
		}
		return pcrs.Pairs(func(index, value yamlfile.Value) error { return values.add(tpmwire.Bank(name), index, value) })
	})
	if err == nil && len(values) == 0 {
		err = fmt.Errorf("%s holds no value of a SHA-256, SHA-384 or SHA-1 PCR", name)
	}
	return values, err
}

func (values pcrValues) add(bank tpmwire.Bank, key, value yamlfile.Value) error {
	_, size := bank.Algorithm()
	if size == 0 {
		return nil // tpm2_pcrread lists every bank of the chip
	}
	var index int
	var raw []byte
	err := errors.Join(yamlfile.Scalar(&index, strconv.Atoi)(key), yamlfile.Scalar(&raw, parseHex)(value))
	if err != nil || len(raw) != size {
		return fmt.Errorf("expected the number of a PCR, and %d hex digits", 2*size)
	}
	if values[bank] == nil {
		values[bank] = map[int][]byte{}
	}
	values[bank][index] = raw
	return nil
}

func parseHex(text string) ([]byte, error) { return hex.DecodeString(strings.TrimPrefix(text, "0x")) }
