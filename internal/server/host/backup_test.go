package host

import (
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"
)

func TestAFailedReadAtTheEndOfABackupIsNamed(t *testing.T) {
	cause := errors.New("input/output error")
	if _, err := ReadBackup(io.MultiReader(strings.NewReader("{}"+strings.Repeat("\n", 8192)), iotest.ErrReader(cause)), nil, t.Logf); !errors.Is(err, cause) {
		t.Errorf("got %v", err)
	}
}
