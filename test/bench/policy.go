package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/spirelet/spirelet/internal/server/policy"
)

// policyLoadGrowth runs `policy check`. What an empty policy takes is subtracted,
// or the program's start would hide the growth.
func policyLoadGrowth(ctx context.Context) (r result, err error) {
	dir, err := os.MkdirTemp("", "policy")
	if err != nil {
		return r, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	sizes := [...]int{0, largeFleet, policy.MaxNodes}
	for _, size := range sizes {
		if err := os.WriteFile(filepath.Join(dir, fmt.Sprint(size)), policyOf(size), 0o600); err != nil {
			return r, err
		}
	}
	took := result{name: "policy_load_growth", unit: "ms", limit: 12}
	held := result{name: took.name, unit: "MB", limit: took.limit}
	for range 3 * rounds { // they are short, and so noisy
		var ms, mb [len(sizes)]float64
		for i, size := range sizes {
			if ms[i], mb[i], err = checkPolicy(ctx, dir, size); err != nil {
				return r, err
			}
		}
		took.values, took.baselines = append(took.values, ms[2]-ms[0]), append(took.baselines, ms[1]-ms[0])
		held.values, held.baselines = append(held.values, mb[2]-mb[0]), append(held.baselines, mb[1]-mb[0])
	}
	for _, r := range []result{took, held} {
		progress("a policy of %d nodes takes %.0f %s, and one of %d %.0f", sizes[2], median(r.values), r.unit, sizes[1], median(r.baselines))
	}
	if median(held.values)/median(held.baselines) > median(took.values)/median(took.baselines) {
		return held, nil
	}
	return took, nil
}

func policyOf(nodes int) []byte {
	text := []byte("version: 1\ncluster:\n  apiServer: https://cp.example:6443\nnodes:\n")
	for i := range nodes {
		name := fmt.Sprintf("node-%05d", i)
		text = fmt.Appendf(text, "  - name: %s\n    ek: sha256:%x\n    addresses: [10.%d.%d.1]\n", name, sha256.Sum256([]byte(name)), i>>8, i&0xff)
	}
	return text
}

// checkPolicy samples the peak, because the one that wait4 reports starts at the parent's.
func checkPolicy(ctx context.Context, dir string, size int) (milliseconds, megabytes float64, err error) {
	var out bytes.Buffer
	cmd := exec.CommandContext(ctx, serverBinary, "policy", "check", filepath.Join(dir, fmt.Sprint(size)))
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), "SPIRELET_TEST_ROOT="+dir), &out, &out // where no server is
	began := time.Now()
	if err := cmd.Start(); err != nil {
		return 0, 0, err
	}
	for ; ; time.Sleep(time.Millisecond) {
		peak, err := peakMB(cmd.Process.Pid)
		if err != nil {
			break // one that has exited shows none
		}
		megabytes = max(megabytes, peak)
	}
	if err := cmd.Wait(); err != nil {
		return 0, 0, fmt.Errorf("%s: %w\n%s", cmd, err, &out)
	}
	return time.Since(began).Seconds() * 1000, megabytes, nil
}
