package azure

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

// Anyone can send a certificate that names an issuer, so fetching is bounded in every way.
const (
	maxHops       = 4
	maxIssuer     = 16 << 10
	fetchTimeout  = 10 * time.Second
	fetchInterval = 10 * time.Second
	fetchBurst    = 2 * maxHops
	// refetchAfter is how long a fetched file is reused. A failure is remembered for fetchInterval.
	refetchAfter = time.Minute
)

var issuerFile = regexp.MustCompile(`^\w[\w .-]{0,127}\.(crt|cer)$`)

// issuers builds the chains of signers. A document holds no intermediate, and
// Azure changes them without notice.
type issuers struct {
	roots        *x509.CertPool
	repositories []string
	mirror       string
	client       *http.Client
	// proven holds the intermediates that led to a root. They serve until they
	// expire, so neither an outage nor a forger takes them away.
	proven atomic.Pointer[x509.CertPool]

	fetching chan struct{} // held while fetching, and guards what follows
	limiter  *rate.Limiter
	recent   map[string]fetched
}

type fetched struct {
	issuer *x509.Certificate
	err    error
	until  time.Time
}

func newIssuers(config cloud.Config, partition partition) (*issuers, error) {
	roots, err := x509.SystemCertPool()
	if err != nil {
		return nil, fmt.Errorf("reading the system's roots: %w", err)
	}
	if config.SignerCAFile != "" {
		bundle, err := plainfile.Read(config.SignerCAFile)
		if err != nil {
			return nil, fmt.Errorf("reading signerCAFile: %w", err)
		}
		if !roots.AppendCertsFromPEM(bundle) {
			return nil, fmt.Errorf("signerCAFile %s holds no PEM certificate", config.SignerCAFile)
		}
	}
	i := &issuers{
		roots:        roots,
		repositories: partition.repositories,
		mirror:       strings.TrimSuffix(config.ProofEndpoint, "/"),
		client:       config.Client,
		fetching:     make(chan struct{}, 1),
		limiter:      rate.NewLimiter(rate.Every(fetchInterval), fetchBurst),
		recent:       map[string]fetched{},
	}
	i.proven.Store(x509.NewCertPool())
	return i, nil
}

// verify checks that signer chains to a root.
func (i *issuers) verify(ctx context.Context, signer *x509.Certificate) error {
	options := x509.VerifyOptions{Roots: i.roots, Intermediates: i.proven.Load()}
	if _, err := signer.Verify(options); err == nil {
		return nil
	}
	select {
	case i.fetching <- struct{}{}:
		defer func() { <-i.fetching }()
	case <-ctx.Done():
		return ctx.Err()
	}
	options.Intermediates = i.proven.Load().Clone()
	for last, hops := signer, 0; ; hops++ {
		chains, err := signer.Verify(options)
		if err == nil {
			i.keep(chains[0][1:])
			return nil
		}
		source := i.source(last)
		if hops == maxHops || source == "" {
			return untrusted(err)
		}
		issuer, fetchErr := i.fetch(ctx, source)
		if fetchErr != nil {
			return hint.Wrap(fmt.Errorf("fetching the issuer of Azure's signer from %s: %w", source, fetchErr),
				"let the server reach it, or add that certificate to clouds.azure.signerCAFile")
		}
		if last.CheckSignatureFrom(issuer) != nil {
			return untrusted(err)
		}
		options.Intermediates.AddCert(issuer)
		last = issuer
	}
}

func (i *issuers) keep(chain []*x509.Certificate) {
	proven := i.proven.Load().Clone()
	for _, certificate := range chain {
		proven.AddCert(certificate)
	}
	i.proven.Store(proven)
}

func untrusted(err error) error {
	refusal := refuse(wire.CodeBadProof, "the attested document's signer is not trusted: %.300q", err)
	refusal.Hint = "check the server's clock and its ca-certificates package, or add Azure's root to clouds.azure.signerCAFile"
	return refusal
}

// source returns the URL of a certificate's issuer, or "" if it names none in
// an allowed repository. Only the file's name is taken from the certificate.
func (i *issuers) source(certificate *x509.Certificate) string {
	for _, text := range certificate.IssuingCertificateURL {
		named, err := url.Parse(text)
		if err != nil {
			continue
		}
		folder, file := path.Split(named.Path)
		repository := named.Host + strings.TrimSuffix(folder, "/")
		if slices.Contains(i.repositories, repository) && issuerFile.MatchString(file) {
			return cmp.Or(i.mirror, "https://"+repository) + "/" + url.PathEscape(file)
		}
	}
	return ""
}

func (i *issuers) fetch(ctx context.Context, source string) (*x509.Certificate, error) {
	maps.DeleteFunc(i.recent, func(_ string, f fetched) bool { return !time.Now().Before(f.until) })
	if f, ok := i.recent[source]; ok {
		return f.issuer, f.err
	}
	if !i.limiter.Allow() {
		return nil, errors.New("too many issuers were fetched lately")
	}
	// Others share the result, so a caller that hangs up must not spoil it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), fetchTimeout)
	defer cancel()
	issuer, err := i.download(ctx, source)
	reuseFor := refetchAfter
	if err != nil {
		reuseFor = fetchInterval
	}
	i.recent[source] = fetched{issuer, err, time.Now().Add(reuseFor)}
	return issuer, err
}

func (i *issuers) download(ctx context.Context, source string) (*x509.Certificate, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, source, nil)
	if err != nil {
		return nil, err
	}
	response, der, err := cloud.Fetch(i.client, request, maxIssuer)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("status %d", response.StatusCode)
	}
	return x509.ParseCertificate(der)
}
