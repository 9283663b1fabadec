package fuzz

import (
	"encoding/json"
	"os"
	"strings"
	"testing"
	"unicode"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func encode[T any](t testing.TB, value T) []byte {
	t.Helper()
	text, err := json.Marshal(value)
	must(t, err)
	return text
}

func decode[T any](t testing.TB, text []byte) (value T) {
	t.Helper()
	must(t, json.Unmarshal(text, &value))
	return value
}

func readFile(t testing.TB, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

// wantLine fails unless text can be shown on a terminal as it is.
func wantLine(t *testing.T, text string) {
	t.Helper()
	if len(text) > 4000 || strings.ContainsFunc(text, unicode.IsControl) {
		t.Fatalf("not one short line of text: %.4000q", text)
	}
}
