package kubeconfig_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
	"github.com/spirelet/spirelet/pkg/kubeconfig"
)

func TestConcurrentRefusalsShareOneFetchAndAreRepeatedOnNewConnections(t *testing.T) {
	eachKind(t, func(t *testing.T, a *api, base *rest.Config, issue func(string) kubeconfig.Credential) {
		s := offering(issue("old"))
		config := s.config(t, base)
		newClient(t, config).get("200 old")
		a.refuse("old")
		s.offer(issue("new"), nil)
		var callers sync.WaitGroup
		for i := range 20 {
			c := newClient(t, rest.CopyConfig(config))
			callers.Go(func() { c.expect(http.MethodPost, "/", strings.NewReader(fmt.Sprint(i)), fmt.Sprint("200 new", i)) })
		}
		callers.Wait()
		if fetches := len(s.fetched()); fetches != 2 || !s.reported("refused") {
			t.Errorf("%d fetches, and the reports %q", fetches, s.reports)
		}
	})
}

func TestACredentialThatStaysBadGivesTheCallerThe401(t *testing.T) {
	eachKind(t, func(t *testing.T, a *api, base *rest.Config, issue func(string) kubeconfig.Credential) {
		s := offering(issue("bad"))
		c := newClient(t, s.config(t, base))
		a.refuse("bad")
		c.get("401 refused")
		s.offer(kubeconfig.Credential{}, errors.New("the vault is sealed"))
		c.get("401 refused")
		if a.requests.Load() != 2 || !s.reported("the vault is sealed") {
			t.Errorf("%d requests with nothing new to try, and the reports %q", a.requests.Load(), s.reports)
		}
		a.refuse("as-bad")
		s.offer(issue("as-bad"), nil)
		c.get("401 refused")
		if a.requests.Load() != 4 {
			t.Errorf("%d requests, want one repeat", a.requests.Load())
		}
		s.offer(issue("good"), nil)
		c.get("200 good")
		fetches := s.fetched()
		if len(fetches) != 5 || fetches[4].Sub(fetches[1]) < 350*time.Millisecond {
			t.Errorf("the fetches did not back off: %v", fetches)
		}
	})
}

func TestARequestIsNotRepeatedIfThatIsUnsafeButTheNextOneWorks(t *testing.T) {
	t.Parallel()
	for path, body := range map[string]io.Reader{
		"/a/stream":                             io.MultiReader(strings.NewReader("once")),
		"/api/v1/namespaces/n/pods/p/proxy/pay": strings.NewReader("again"),
	} {
		a, s := newAPI(t), offering(token("old"))
		c := newClient(t, s.config(t, a.base()))
		a.refuse("old")
		s.offer(token("new"), nil)
		c.expect(http.MethodPost, path, body, "401 refused")
		c.get("200 new")
		if a.requests.Load() != 2 {
			t.Errorf("%s: %d requests", path, a.requests.Load())
		}
	}
}

func TestACallerWhoGivesUpDoesNotCancelTheFetchOfOthers(t *testing.T) {
	t.Parallel()
	a, s := newAPI(t), offering(token("old"))
	c := newClient(t, s.config(t, a.base()))
	a.refuse("old")
	impatient, giveUp := context.WithCancel(t.Context())
	release := make(chan struct{})
	s.answerWith(func(ctx context.Context) (kubeconfig.Credential, error) {
		giveUp()
		<-release
		return token("new"), ctx.Err()
	})
	if got := c.do(impatient, http.MethodGet, "/", nil); got != "401 refused" {
		t.Error(got)
	}
	var patient sync.WaitGroup
	patient.Go(func() { c.get("200 new") })
	spiretest.Eventually(t, "the second refusal", func() bool { return a.requests.Load() == 2 })
	close(release)
	patient.Wait()
	if len(s.fetched()) != 2 {
		t.Errorf("%d fetches", len(s.fetched()))
	}
}

func TestAWorkingCredentialOutlastsWhateverElseTheSourceOffers(t *testing.T) {
	t.Parallel()
	a := newAPI(t)
	mismatched := a.certificate("other")
	mismatched.Certificate.PrivateKey = a.certificate("other").Certificate.PrivateKey
	a.refuse("untrusted")
	a.handle = func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusUnauthorized) }
	for want, offer := range map[string]struct {
		kubeconfig.Credential
		error
	}{
		"the vault is sealed": {error: errors.New("the vault is sealed")},
		"neither":             {},
		"does not match":      {Credential: mismatched},
		"line break":          {Credential: token("hunter2\r\nX: y")},
		"keeping the current": {Credential: token(jwt(time.Now().Add(-time.Hour), time.Now().Add(-time.Minute)))},
		"refused the":         {Credential: a.certificate("untrusted")},
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			s := offering(a.certificate("good"))
			c := newClient(t, s.config(t, a.base()))
			s.offer(offer.Credential, offer.error)
			// A pod's 401 causes a fetch, and does not count against the credential.
			c.expect(http.MethodPost, "/pods/p/proxy", nil, "401 ")
			c.get("200 good")
			if !s.reported(want) || s.reported("hunter2") {
				t.Errorf("the reports are %q", s.reports)
			}
		})
	}
}

func TestAWorkingCredentialOutlastsASourceThatMintsRefusedOnes(t *testing.T) {
	t.Parallel()
	a, s := newAPI(t), offering(token("good"))
	a.handle = func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusUnauthorized) }
	c := newClient(t, s.config(t, a.base()))
	c.get("200 good")
	s.answerWith(func(context.Context) (kubeconfig.Credential, error) {
		name := fmt.Sprint("minted-", len(s.fetched()))
		a.refuse(name)
		return token(name), nil
	})
	c.expect(http.MethodPost, "/pods/p/proxy", nil, "401 ") // to cause a fetch
	c.get("200 good")
}

func TestAWriteInANamespaceNamedProxyIsRepeated(t *testing.T) {
	t.Parallel()
	a, s := newAPI(t), offering(token("old"))
	c := newClient(t, s.config(t, a.base()))
	a.refuse("old")
	s.offer(token("new"), nil)
	c.expect(http.MethodPost, "/api/v1/namespaces/proxy/configmaps", strings.NewReader("!"), "200 new!")
}

func TestOldConnectionsFinishTheirRequestsAndEndTheirWatchesCleanly(t *testing.T) {
	eachKind(t, func(t *testing.T, a *api, base *rest.Config, issue func(string) kubeconfig.Credential) {
		finish := make(chan struct{})
		a.handle = func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, "begun")
			w.(http.Flusher).Flush()
			select {
			case <-finish:
				fmt.Fprint(w, " and finished")
			case <-r.Context().Done():
			}
		}
		s := offering(issue("old"))
		c := newClient(t, s.config(t, base))
		var watch, logs sync.WaitGroup
		watch.Go(func() { c.expect(http.MethodGet, "/pods?watch=true", nil, "200 begun") })
		logs.Go(func() { c.expect(http.MethodGet, "/log?follow=true", nil, "200 begun and finished") })
		spiretest.Eventually(t, "both streams", func() bool { return a.requests.Load() == 2 })
		a.refuse("old")
		s.offer(issue("new"), nil)
		c.get("200 new")
		watch.Wait()
		close(finish)
		logs.Wait()
		a.awaitConnections(1)
	})
}

func TestAfterItsContextEndsTheLastCredentialWorksAndNoConnectionStays(t *testing.T) {
	eachKind(t, func(t *testing.T, a *api, base *rest.Config, issue func(string) kubeconfig.Credential) {
		ctx, stop := context.WithCancel(t.Context())
		s := offering(issue("last"))
		config, err := kubeconfig.RESTConfig(ctx, base, s.fetch, kubeconfig.Options{})
		must(t, err)
		c := newClient(t, config)
		c.get("200 last")
		stop()
		a.awaitConnections(0)
		c.get("200 last")
		a.refuse("last")
		c.get("401 refused")
		a.awaitConnections(0)
		if len(s.fetched()) != 1 {
			t.Errorf("%d fetches", len(s.fetched()))
		}
	})
}

func TestTheCredentialGoesToNoOtherServer(t *testing.T) {
	eachKind(t, func(t *testing.T, a *api, base *rest.Config, issue func(string) kubeconfig.Credential) {
		other := newAPI(t)
		other.serving.Store(a.serving.Load())
		a.handle = func(w http.ResponseWriter, r *http.Request) {
			http.Redirect(w, r, r.URL.Query().Get("to"), http.StatusTemporaryRedirect)
		}
		c := newClient(t, offering(issue("me")).config(t, base))
		c.expect(http.MethodGet, "/go?to="+a.URL+"/", nil, "200 me")
		c.expect(http.MethodGet, "/go?to="+other.URL, nil, "200 ")
		for _, c.host = range []string{other.URL, strings.Replace(a.URL, "https", "http", 1)} {
			if got := c.do(t.Context(), http.MethodGet, "/", nil); !strings.Contains(got, "is for "+a.URL+" alone") {
				t.Errorf("%s: %s", c.host, got)
			}
		}
	})
}

func TestTheBasesCredentialsAreDroppedAndACopysAreRespected(t *testing.T) {
	eachKind(t, func(t *testing.T, a *api, base *rest.Config, issue func(string) kubeconfig.Credential) {
		own := a.ca.Issue(time.Hour, "own")
		base = offering(token("wrapped")).config(t, base)
		base.BearerToken, base.CertData, base.KeyData, base.Impersonate.UserName = "base", own, own, "-as-guest"
		config := offering(issue("me")).config(t, base)
		newClient(t, config).get("200 me-as-guest")

		config.Impersonate.UserName = ""
		withToken, withCertificate := rest.CopyConfig(config), rest.CopyConfig(config)
		withToken.BearerToken, withCertificate.CertData, withCertificate.KeyData = "visitor", own, own
		newClient(t, withToken).get("200 visitor")
		newClient(t, withCertificate).get("200 own")
		newClient(t, rest.AnonymousClientConfig(config)).get("200 ")
	})
}

func TestAChangedCAFileIsFollowedAndABrokenOneIsNot(t *testing.T) {
	t.Parallel()
	a, s, next := newAPI(t), offering(token("me")), kubetest.NewCA(t)
	base := &rest.Config{Host: a.URL, TLSClientConfig: rest.TLSClientConfig{CAFile: filepath.Join(t.TempDir(), "ca.crt")}}
	must(t, os.WriteFile(base.CAFile, a.ca.PEM, 0o600))
	c := newClient(t, s.config(t, base))
	a.serving.Store(pair(t, next.Issue(time.Hour, "api")))

	must(t, os.WriteFile(base.CAFile, nil, 0o600))
	if got := c.do(t.Context(), http.MethodGet, "/", nil); !strings.Contains(got, "unknown authority") || !s.reported("holds no certificate") {
		t.Errorf("%s, and the reports %q", got, s.reports)
	}
	must(t, os.WriteFile(base.CAFile, next.PEM, 0o600))
	c.expect(http.MethodPost, "/", strings.NewReader("!"), "200 me!")
}

func TestEveryCredentialGoesThroughTheBasesProxy(t *testing.T) {
	t.Parallel()
	a := newAPI(t)
	var tunnels atomic.Int64
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		tunnels.Add(1)
		server, err := net.Dial("tcp", a.Listener.Addr().String())
		if err != nil {
			t.Error(err)
			return
		}
		defer server.Close()
		conn, _, _ := w.(http.Hijacker).Hijack()
		fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(conn, server); _ = conn.Close() }()
		_, _ = io.Copy(server, conn)
	}))
	defer proxy.Close()
	base, s := a.base(), offering(a.certificate("old"))
	base.Proxy = func(*http.Request) (*url.URL, error) { return url.Parse(proxy.URL) }
	c := newClient(t, s.config(t, base))
	a.refuse("old")
	s.offer(a.certificate("new"), nil)
	c.get("200 new")
	if tunnels.Load() != 2 {
		t.Errorf("%d tunnels", tunnels.Load())
	}
}

func TestBadSettingsAreRefusedAtOnce(t *testing.T) {
	const host = "https://127.0.0.1:1"
	good := offering(token("t")).fetch
	for want, c := range map[string]struct {
		base    *rest.Config
		source  kubeconfig.Source
		renewAt float64
	}{
		"both needed":       {nil, good, 0},
		"not an https":      {&rest.Config{Host: "http://127.0.0.1:1"}, good, 0},
		"its own Transport": {&rest.Config{Host: host, Transport: http.DefaultTransport}, good, 0},
		"between 0 and 1":   {&rest.Config{Host: host}, good, 80},
		"no such file":      {&rest.Config{Host: host}, kubeconfig.FromTokenFile(filepath.Join(t.TempDir(), "absent")), 0},
	} {
		if _, err := kubeconfig.RESTConfig(t.Context(), c.base, c.source, kubeconfig.Options{RenewAt: c.renewAt}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
