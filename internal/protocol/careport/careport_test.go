package careport_test

import (
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/protocol/careport"
)

func TestAnAnnotationOfAnotherVersionOrTooLongIsRefused(t *testing.T) {
	for text, want := range map[string]string{`{"version": 2}`: "version 2", strings.Repeat(" ", 1<<16): "longer than", `{"version": 1, "uses": [{"ca": "x"}]}`: "SHA-256"} {
		if _, err := careport.Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
