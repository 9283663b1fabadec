package tpm

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
)

const (
	workerEnv = "SPIRELET_TEST_TPM_WORKER"
	// A worker attests this often, with about 35 commands each time.
	workerAttestations = 10
	workerCommands     = 35 * workerAttestations
)

// endurance is the number of attestations. The tag e2e raises it.
var endurance = 100

// TestMain lets the test binary be a process that attests, and can be killed.
func TestMain(m *testing.M) {
	var config Config
	if json.Unmarshal([]byte(os.Getenv(workerEnv)), &config) != nil {
		os.Exit(m.Run())
	}
	for range workerAttestations {
		facts, err := exchangeWith(context.Background(), New(config), verify.Request{EKCertificate: true})
		if err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		fmt.Println(facts.Machine.ID)
	}
}

// stored returns the name of each persistent key, and the content of each NV index.
func stored(t *testing.T, sw *tpmtest.TPM) map[tpm2.TPMHandle]string {
	t.Helper()
	keys, indices := handles(t, sw, tpm2.TPMHTPersistent), handles(t, sw, tpm2.TPMHTNVIndex)
	all, err := withChip(t.Context(), proverAt(t, sw.Socket), func(c *chip) (all map[tpm2.TPMHandle]string, failed error) {
		all = map[tpm2.TPMHandle]string{}
		for _, handle := range keys {
			found, err := c.readKey(handle)
			all[handle], failed = string(found.name.Buffer), errors.Join(failed, err)
		}
		for _, handle := range indices {
			data, err := c.readNV(handle)
			all[handle], failed = string(data), errors.Join(failed, err)
		}
		return all, failed
	})
	check(t, err)
	return all
}

func TestManyAttestationsSomeKilledMidwayLeakAndChangeNothing(t *testing.T) {
	sw := tpmtest.Start(t)
	ca, ekTypes, eks := tpmtest.NewCA(t, "maker"), tpmwire.EKTypes(), map[string]string{}
	for _, ekType := range ekTypes {
		handle := ekType.Handle
		if ekType.Template.Type == tpm2.TPMAlgECC { // which are quick to derive
			handle = 0
		}
		key := sw.Store(handle, tpm2.TPMRHEndorsement, ekType.Template)
		sw.WriteNV(ekType.CertificateIndex, ca.Certify(key))
		eks[ekType.Name] = hashOf(t, key)
	}
	sw.WriteNV(firstChainIndex, ca.Certificate.Raw)
	before := stored(t, sw)
	r := newRelay(t, sw)
	config := proverAt(t, r.socket).config

	random := rand.New(rand.NewPCG(1, 2))
	attested, killed := 0, 0
	for finished := false; attested < endurance || !finished; {
		config.EKType = ekTypes[random.IntN(len(ekTypes))].Name
		if random.IntN(4) == 0 {
			check(t, os.RemoveAll(config.RunDir))
		}
		var ids []string
		// About half of the workers finish first.
		ids, finished = runWorker(t, r, config, 1+random.IntN(2*workerCommands))
		if slices.ContainsFunc(ids, func(id string) bool { return id != eks[config.EKType] }) {
			t.Fatalf("%s attested as %v", config.EKType, ids)
		}
		if attested += len(ids); finished {
			wantNothingLoaded(t, sw)
		} else {
			killed++
		}
	}
	if killed == 0 {
		t.Error("no worker was killed")
	}
	if !maps.Equal(before, stored(t, sw)) {
		t.Error("a persistent key or an NV index changed")
	}
	sent := r.take()
	wantOnlyReads(t, sent)
	t.Logf("%d attestations, %d processes killed, %d quotes", attested, killed, sent[tpm2.TPMCCQuote])
}

// runWorker kills the worker after it sent the nth command, which the TPM still runs.
func runWorker(t *testing.T, r *relay, config Config, nth int) (ids []string, finished bool) {
	t.Helper()
	settings, err := json.Marshal(config)
	check(t, err)
	var stdout, stderr bytes.Buffer
	worker := exec.Command(os.Args[0])
	worker.Env, worker.Stdout, worker.Stderr = append(os.Environ(), workerEnv+"="+string(settings)), &stdout, &stderr
	started := make(chan struct{})
	r.inject(func(tpm2.TPMCC, []byte) []byte {
		if nth--; nth == 0 {
			<-started
			_ = worker.Process.Kill()
		}
		return nil
	})
	err = worker.Start()
	close(started)
	check(t, err)
	err = worker.Wait()
	if worker.ProcessState.Exited() && err != nil || stderr.Len() > 0 {
		t.Fatalf("%v: %s", err, &stderr)
	}
	return strings.Fields(stdout.String()), err == nil
}
