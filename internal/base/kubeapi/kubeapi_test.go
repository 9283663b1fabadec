package kubeapi_test

import (
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

func serve(t *testing.T, code int, body string) (*httptest.Server, []byte) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Location", "/elsewhere")
		w.WriteHeader(code)
		fmt.Fprint(w, body)
	}))
	t.Cleanup(server.Close)
	return server, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
}

func TestOnlyAClearNoCountsAsARefusal(t *testing.T) {
	review := func(user string) string { return fmt.Sprintf(`{"status":{"userInfo":{"username":%q}}}`, user) }
	for name, tc := range map[string]struct {
		code        int
		body        string
		ok, refused bool
	}{
		"the right user":    {201, review("system:node:node1"), true, false},
		"another user":      {201, review("load-balancer"), false, true},
		"unauthorized":      {401, `{"message":"Unauthorized"}`, false, true},
		"anonymous":         {403, `{"message":"User \"system:anonymous\" cannot create"}`, false, true},
		"no right to ask":   {403, `{"message":"User \"system:node:node1\" cannot create"}`, false, false},
		"a balancer's page": {503, `<html>`, false, false},
		"a redirect":        {307, ``, false, false},
	} {
		server, ca := serve(t, tc.code, tc.body)
		client, err := kubeapi.New(server.URL, ca, nil)
		if err != nil {
			t.Fatal(err)
		}
		err = client.Confirm(t.Context(), "system:node:node1")
		if (err == nil) != tc.ok || errors.Is(err, kubeapi.ErrRefused) != tc.refused {
			t.Errorf("%s: %v", name, err)
		}
		if tc.code == http.StatusUnauthorized && !strings.Contains(hint.Of(err), layout.APIServerCAFile) {
			t.Errorf("%s: the hint does not name the client CA file: %s", name, hint.Of(err))
		}
	}
}

func TestAServerOfAnotherCAIsNotBelievedButTellsTheTime(t *testing.T) {
	server, _ := serve(t, 200, `{}`)
	client, err := kubeapi.New(server.URL, []byte(svidtest.NewCA(t).PEM()), nil)
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []*kubeapi.Client{client, client.At(server.Listener.Addr().String())} {
		if err := c.Get(t.Context(), "/version", nil); err == nil {
			t.Error("the request went through")
		}
	}
	if theirs, err := kubeapi.Clock(t.Context(), server.URL); err != nil || time.Since(theirs).Abs() > time.Hour {
		t.Errorf("got %v, %v", theirs, err)
	}
}
