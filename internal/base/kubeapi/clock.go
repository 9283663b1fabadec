package kubeapi

import (
	"context"
	"crypto/tls"
	"net/http"
	"time"
)

// Clock returns the API server's time, to about a second. It does not verify
// the server, which a wrong clock would prevent, so the result is only advice.
func Clock(ctx context.Context, server string) (time.Time, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, server+"/livez/ping", nil)
	if err != nil {
		return time.Time{}, err
	}
	transport := &http.Transport{
		Proxy:             http.ProxyFromEnvironment,
		DisableKeepAlives: true,
		TLSClientConfig:   &tls.Config{InsecureSkipVerify: true, MinVersion: tls.VersionTLS12}, // see above; nothing is sent
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return time.Time{}, err
	}
	defer response.Body.Close()
	return http.ParseTime(response.Header.Get("Date"))
}
