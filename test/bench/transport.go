package main

import (
	"context"
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/keyutil"

	"github.com/spirelet/spirelet/pkg/kubeconfig"
)

// The difference is smaller than that between two connections or two moments. So
// the rounds alternate in short batches, each on new connections.
const (
	batchesPerRound  = 30
	requestsPerBatch = 400
	warmUpRequests   = 40
)

// transportOverhead times GETs at a server in this process that does no work, so
// that nothing hides the client's share. It reports the worse kind of credential.
func transportOverhead(ctx context.Context) (result, error) {
	object := []byte(strings.Repeat("x", 1<<10))
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(object) }))
	server.EnableHTTP2, server.TLS = true, &tls.Config{ClientAuth: tls.RequestClientCert}
	server.StartTLS()
	defer server.Close()

	// The server's own certificate will do for the client too.
	pair := server.TLS.Certificates[0]
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: pair.Certificate[0]})
	key, err := keyutil.MarshalPrivateKeyToPEM(pair.PrivateKey)
	if err != nil {
		return result{}, err
	}
	token := strings.Repeat("t", 900) // as long as a service account's
	withCertificate, err := compareTransports(ctx, kubeconfig.Credential{Certificate: &pair},
		&rest.Config{Host: server.URL, TLSClientConfig: rest.TLSClientConfig{CAData: certificate, CertData: certificate, KeyData: key}})
	if err != nil {
		return result{}, err
	}
	withToken, err := compareTransports(ctx, kubeconfig.Credential{Token: token},
		&rest.Config{Host: server.URL, TLSClientConfig: rest.TLSClientConfig{CAData: certificate}, BearerToken: token})
	if err == nil && median(withToken.values)/median(withToken.baselines) < median(withCertificate.values)/median(withCertificate.baselines) {
		return withCertificate, nil
	}
	return withToken, err
}

func compareTransports(ctx context.Context, credential kubeconfig.Credential, static *rest.Config) (result, error) {
	r := result{name: "transport_overhead", unit: "µs", limit: 1.05}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	renewing, err := kubeconfig.RESTConfig(ctx, static, func(context.Context) (kubeconfig.Credential, error) { return credential, nil }, kubeconfig.Options{})
	if err != nil {
		return r, err
	}
	var clients [2]*http.Client
	for i, config := range []*rest.Config{renewing, static} {
		if clients[i], err = rest.HTTPClientFor(config); err != nil {
			return r, err
		}
	}
	var samples [rounds][len(clients)][]float64
	for batch := range batchesPerRound * rounds {
		for _, client := range clients {
			utilnet.CloseIdleConnectionsFor(client.Transport)
		}
		for n := range requestsPerBatch {
			i := rand.N(len(clients))
			microseconds, err := timeGet(ctx, clients[i], static.Host+"/api/v1/namespaces/default/configmaps/c")
			if err != nil {
				return r, err
			}
			if n >= warmUpRequests {
				samples[batch%rounds][i] = append(samples[batch%rounds][i], microseconds)
			}
		}
	}
	for _, round := range samples {
		r.values, r.baselines = append(r.values, median(round[0])), append(r.baselines, median(round[1]))
	}
	progress("transport_overhead with a %s: %.3f", credential, median(r.values)/median(r.baselines))
	return r, nil
}

func timeGet(ctx context.Context, client *http.Client, url string) (microseconds float64, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return 0, err
	}
	start := time.Now()
	response, err := client.Do(request)
	if err != nil {
		return 0, err
	}
	defer func() { microseconds = time.Since(start).Seconds() * 1e6 }()
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return 0, fmt.Errorf("%s answered %s", url, response.Status)
	}
	_, err = io.Copy(io.Discard, response.Body)
	return 0, err
}
