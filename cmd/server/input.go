package main

import (
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"
)

// openInput opens a file, or standard input for "-".
func openInput(cmd *cobra.Command, path string) (io.ReadCloser, error) {
	if path == "-" {
		return io.NopCloser(cmd.InOrStdin()), nil
	}
	return os.Open(path)
}

// readSecret reads a small file, or standard input for "-". what names the secret in an error.
func readSecret(cmd *cobra.Command, path, what string) ([]byte, error) {
	const maxSize = 64 << 10
	input, err := openInput(cmd, path)
	if err != nil {
		return nil, err
	}
	defer input.Close()
	secret, err := io.ReadAll(io.LimitReader(input, maxSize+1))
	if len(secret) > maxSize {
		return nil, fmt.Errorf("%s is larger than %d KB, so it is not %s", path, maxSize>>10, what)
	}
	return secret, err
}
