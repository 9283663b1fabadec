package tpmwire

import "strings"

// Manufacturer returns a vendor's four-byte identifier as text, such as "IFX".
// It is padded with NULs or spaces, and ends up on a terminal.
func Manufacturer(id []byte) string {
	return strings.Map(func(r rune) rune {
		if r <= ' ' || r > '~' {
			return -1
		}
		return r
	}, string(id))
}
