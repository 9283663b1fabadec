package kubeconfig_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/rest"

	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/pkg/kubeconfig"
)

// simulate lets a day pass with no request.
func (s *source) simulate(t *testing.T, renewAt float64) {
	_, err := kubeconfig.RESTConfig(t.Context(), &rest.Config{Host: "https://127.0.0.1:1"}, s.fetch, kubeconfig.Options{RenewAt: renewAt, OnError: s.report})
	must(t, err)
	time.Sleep(24 * time.Hour)
}

func TestTheSourceIsAskedAtTheSetFractionOfTheLifetime(t *testing.T) {
	hourJWT := func(*testing.T) kubeconfig.Credential { return token(jwt(time.Now(), time.Now().Add(time.Hour))) }
	for name, c := range map[string]struct {
		mint    func(*testing.T) kubeconfig.Credential
		renewAt float64
		latest  time.Duration
	}{
		"a certificate": {func(t *testing.T) kubeconfig.Credential {
			return kubeconfig.Credential{Certificate: pair(t, kubetest.NewCA(t).Issue(time.Hour, "me"))}
		}, 0, 48 * time.Minute},
		"a JWT":            {hourJWT, 0, 48 * time.Minute},
		"another fraction": {hourJWT, 0.5, 30 * time.Minute},
		"a stated expiry": {func(*testing.T) kubeconfig.Credential {
			return kubeconfig.Credential{Token: "opaque", Expires: time.Now().Add(10 * time.Minute)}
		}, 0, 8 * time.Minute},
		"no expiry": {func(*testing.T) kubeconfig.Credential { return token("opaque") }, 0, time.Minute},
		"a file, whatever its lifetime": {func(t *testing.T) kubeconfig.Credential {
			path := filepath.Join(t.TempDir(), "token")
			must(t, os.WriteFile(path, []byte(hourJWT(t).Token), 0o600))
			credential, err := kubeconfig.FromTokenFile(path)(t.Context())
			must(t, err)
			return credential
		}, 0, time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := new(source)
				s.answerWith(func(context.Context) (kubeconfig.Credential, error) { return c.mint(t), nil })
				s.simulate(t, c.renewAt)
				fetches := append(s.fetched(), time.Now())
				for i := range len(fetches) - 1 {
					if gap := fetches[i+1].Sub(fetches[i]); gap > c.latest || gap < c.latest*9/10 && i < len(fetches)-2 {
						t.Fatalf("fetch %d came after %s, want a little under %s", i+1, gap, c.latest)
					}
				}
			})
		})
	}
}

func TestASourceWithNothingNewIsAskedOftenOnlyAroundTheExpiry(t *testing.T) {
	for want, fault := range map[string]error{"expired at": nil, "away": errors.New("away")} {
		synctest.Test(t, func(t *testing.T) {
			expiry := time.Now().Add(time.Hour)
			stale := token(jwt(time.Now(), expiry))
			s := offering(stale)
			time.AfterFunc(time.Minute, func() { s.offer(stale, fault) })
			s.simulate(t, 0)
			lastSecond := 0
			for _, fetch := range s.fetched() {
				if left := expiry.Sub(fetch); left > 0 && left <= time.Second {
					lastSecond++
				}
			}
			if total := len(s.fetched()); lastSecond == 0 || total < 23*60 || total > 24*60+30 || !s.reported(want) {
				t.Errorf("%d fetches, %d of them in the last second", total, lastSecond)
			}
		})
	}
}

func TestASourceThatHangsIsGivenUpAndAskedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := offering(token("opaque"))
		time.AfterFunc(time.Second, func() {
			s.answerWith(func(ctx context.Context) (kubeconfig.Credential, error) {
				<-ctx.Done()
				return kubeconfig.Credential{}, ctx.Err()
			})
		})
		s.simulate(t, 0)
		if len(s.fetched()) < 1000 || !s.reported("deadline exceeded") {
			t.Errorf("%d fetches", len(s.fetched()))
		}
	})
}
