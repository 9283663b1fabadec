package tpm

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/server/verify"
	verifier "github.com/spirelet/spirelet/internal/server/verify/tpm"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
	"github.com/spirelet/spirelet/pkg/attest"
)

func proverAt(t *testing.T, device string) *Prover {
	t.Helper()
	p := New(Config{Device: device, RunDir: filepath.Join(t.TempDir(), "tpm")})
	p.sysfs = t.TempDir()
	return p
}

// exchange runs the prover against the real verifier.
func exchange(ctx context.Context, p *Prover) (verify.Facts, error) {
	return exchangeWith(ctx, p, verify.Request{})
}

func exchangeWith(ctx context.Context, p *Prover, request verify.Request) (verify.Facts, error) {
	evidence, err := p.Identify(ctx)
	if err != nil {
		return verify.Facts{}, err
	}
	request.Evidence = evidence
	challenge, check, err := verifier.Verifier{}.Challenge(request)
	if err != nil {
		return verify.Facts{}, err
	}
	binding := attest.Binding{1, 2, 3}
	proof, err := p.Prove(ctx, challenge, binding)
	if err != nil {
		return verify.Facts{}, err
	}
	return check(ctx, proof, binding)
}

func mustAttest(t *testing.T, p *Prover) verify.Facts {
	t.Helper()
	facts, err := exchange(t.Context(), p)
	check(t, err)
	return facts
}

func mustIdentity(t *testing.T, p *Prover) Identity {
	t.Helper()
	id, err := p.Describe(t.Context())
	check(t, err)
	return id
}

// wantFault attests, and expects an error of the node's own.
func wantFault(t *testing.T, p *Prover, message, remedy string, causes ...error) {
	t.Helper()
	_, err := exchange(t.Context(), p)
	if err == nil || !strings.Contains(err.Error(), message) || !strings.Contains(hint.Of(err), remedy) {
		t.Fatalf("got %v (hint %q), want %q (hint %q)", err, hint.Of(err), message, remedy)
	}
	if _, refused := errors.AsType[*attest.Refusal](err); refused {
		t.Fatalf("a fault of the TPM became a refusal: %v", err)
	}
	for _, cause := range causes {
		if !errors.Is(err, cause) {
			t.Fatalf("got %v, want it to wrap %v", err, cause)
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func handles(t *testing.T, sw *tpmtest.TPM, kinds ...tpm2.TPMHT) []tpm2.TPMHandle {
	t.Helper()
	var all []tpm2.TPMHandle
	for _, kind := range kinds {
		got, err := tpm2.GetCapability{Capability: tpm2.TPMCapHandles, Property: uint32(kind) << 24, PropertyCount: 64}.Execute(sw)
		check(t, err)
		list, err := got.CapabilityData.Data.Handles()
		check(t, err)
		all = append(all, list.Handle...)
	}
	return all
}

func wantNothingLoaded(t *testing.T, sw *tpmtest.TPM) {
	t.Helper()
	if left := handles(t, sw, tpm2.TPMHTTransient, tpm2.TPMHTHMACSession, tpm2.TPMHTPolicySession); len(left) > 0 {
		t.Fatalf("still loaded: %#x", left)
	}
}

// A fault sees each command before the TPM does. It returns the response to
// give instead, nil to pass the command on, or hangUp.
type fault func(code tpm2.TPMCC, command []byte) []byte

var hangUp = []byte{}

func failure(code tpm2.TPMRC) []byte {
	return binary.BigEndian.AppendUint32([]byte{0x80, 0x01, 0, 0, 0, headerSize}, uint32(code))
}

// relay stands before a real swtpm, for the faults that swtpm cannot produce.
type relay struct {
	socket string

	mu    sync.Mutex
	fault fault
	seen  map[tpm2.TPMCC]int
}

func newRelay(t *testing.T, sw *tpmtest.TPM) *relay {
	t.Helper()
	r := &relay{socket: sw.Socket + ".relay", seen: map[tpm2.TPMCC]int{}}
	listener, err := net.Listen("unix", r.socket)
	check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			r.serve(conn, sw)
		}
	}()
	return r
}

func (r *relay) serve(conn io.ReadWriteCloser, sw *tpmtest.TPM) {
	defer func() { _ = conn.Close() }()
	for {
		command := make([]byte, maxMessage)
		n, err := io.ReadAtLeast(conn, command, headerSize)
		if err != nil {
			return
		}
		response := r.intercept(command[:n])
		if response == nil {
			response, _ = sw.Send(command[:n])
		}
		if len(response) == 0 {
			return
		}
		// In two parts, as a stream may deliver it.
		cut := min(len(response), headerSize+1)
		_, _ = conn.Write(response[:cut])
		_, _ = conn.Write(response[cut:])
	}
}

func (r *relay) intercept(command []byte) []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	code := tpm2.TPMCC(binary.BigEndian.Uint32(command[6:]))
	r.seen[code]++
	if r.fault == nil {
		return nil
	}
	return r.fault(code, command)
}

func (r *relay) inject(f fault) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fault = f
}

// take returns the count of each command since the last call.
func (r *relay) take() map[tpm2.TPMCC]int {
	r.mu.Lock()
	defer r.mu.Unlock()
	seen := r.seen
	r.seen = map[tpm2.TPMCC]int{}
	return seen
}

func writeFile(t *testing.T, path, content string) string {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o700))
	check(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}
