//go:build e2e

package tpm

func init() { endurance = 10_000 }
