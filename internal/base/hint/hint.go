// Package hint attaches to an error the sentence that tells an operator what to do.
package hint

import (
	"errors"
	"fmt"
)

type hinted struct {
	error
	hint string
}

func (h hinted) Unwrap() error { return h.error }

// Wrap adds a hint to err, and leaves its message as it is. A nil err stays nil.
func Wrap(err error, format string, args ...any) error {
	if err == nil {
		return nil
	}
	return hinted{err, fmt.Sprintf(format, args...)}
}

// Of returns the outermost hint on err, or "".
func Of(err error) string {
	h, _ := errors.AsType[hinted](err)
	return h.hint
}
