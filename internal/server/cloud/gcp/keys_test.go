package gcp

import (
	"net/http"
	"sync"
	"testing"
	"time"

	fake "github.com/spirelet/spirelet/internal/lab/cloudfake/gcp"
	"github.com/spirelet/spirelet/internal/protocol/wire"
)

func TestKeysAreCachedAsTheirHeadersSay(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		for _, test := range []struct {
			header   http.Header
			lifetime time.Duration
		}{
			{http.Header{"Expires": {time.Now().Add(time.Hour).UTC().Format(http.TimeFormat)}}, time.Hour},
			{http.Header{"Cache-Control": {"public, max-age=600"}}, 10 * time.Minute},
			{http.Header{"Cache-Control": {"max-age=600"}, "Age": {"540"}}, time.Minute},
			{http.Header{"Cache-Control": {"max-age=99999999999999999999"}}, maxKeyLifetime},
			{http.Header{}, refetchInterval},
		} {
			w.restart()
			w.requests = nil
			w.edits[keysEndpoint] = func(r *http.Response) { r.Header = test.header }
			for _, step := range []struct {
				wait    time.Duration
				fetches int
			}{{0, 1}, {test.lifetime - time.Second, 1}, {time.Second, 2}} {
				time.Sleep(step.wait)
				check(t, w.attest(id))
				if got := w.count(keysEndpoint); got != step.fetches {
					t.Errorf("%v: %d fetches, want %d", test.header, got, step.fetches)
				}
			}
		}
	})
}

func TestNewKeyIsFetchedAndWithdrawnOneForgotten(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		old := w.token(id, binding, "full")
		check(t, w.verify(id, old))

		w.RotateKey()
		time.Sleep(time.Second)
		wantFault(t, w.attest(id), "fetched again within")
		time.Sleep(refetchInterval)
		check(t, w.attest(id))
		check(t, w.verify(id, old))

		w.RotateKey()
		time.Sleep(refetchInterval)
		check(t, w.attest(id))
		wantRefusal(t, w.verify(id, old), wire.CodeBadProof, "Google's keys")
	})
}

func TestUnknownKeysCauseFewFetches(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		forged := fake.New().Sign(part(t, w.token(id, binding, "full"), 1))
		var callers sync.WaitGroup
		for range 10 {
			callers.Go(func() {
				for range 60 {
					wantText(t, w.verify(id, forged), "Google's")
					time.Sleep(time.Second)
				}
			})
		}
		callers.Wait()
		if got := w.count(keysEndpoint); got != 6 {
			t.Errorf("%d fetches in a minute, want 6", got)
		}
	})
}

func TestKnownKeysOutlastAnOutageForAWhile(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		check(t, w.attest(id))
		w.edits[keysEndpoint] = answer(http.StatusServiceUnavailable, "")
		time.Sleep(7 * time.Hour)
		check(t, w.attest(id))
		check(t, w.attest(id))
		if got := w.count(keysEndpoint); got != 2 {
			t.Errorf("%d fetches, want 2", got)
		}
		time.Sleep(keyGrace)
		wantFault(t, w.attest(id), "503")
	})
}

func TestKeyOfAnUnknownTypeIsSkipped(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		w.edits[keysEndpoint] = replace(`"keys":[`, `"keys":[{"kty":"future","kid":"x"},null,`)
		check(t, w.attest(id))
	})
}
