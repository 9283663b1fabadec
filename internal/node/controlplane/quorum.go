package controlplane

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/node/process"
)

const (
	etcdTimeout = 3 * time.Second
	maxMembers  = 64
)

// member is an entry of etcd's list at /members on a peer URL. etcd's metrics would need
// no key, but they do not tell a learner from a voter.
type member struct {
	ID        uint64   `json:"id"`
	Name      string   `json:"name"`
	PeerURLs  []string `json:"peerURLs"`
	IsLearner bool     `json:"isLearner"`
}

// quorum is how etcd's cluster looks from this host's member.
type quorum struct {
	// rank is the member's index in the order of IDs, on which every host agrees.
	rank, members int
	// voters is 0 if the member is a learner. down names the other voters that do not answer.
	voters int
	down   []string
}

// check returns an error if the quorum stands, and would not without this host's member.
// One or two members cannot keep it through any restart.
func (q quorum) check() error {
	if q.voters > 2 && q.voters-len(q.down) == q.voters/2+1 {
		return fmt.Errorf("etcd would lose its quorum, since %.253q does not answer; start that member, or remove it from etcd", strings.Join(q.down, ", "))
	}
	return nil
}

// readQuorum asks the members as the one with these arguments would, with its peer certificate.
// If the arguments do not tell how, it takes the member to be alone.
func readQuorum(ctx context.Context, root layout.Root, args []string) (quorum, error) {
	own := firstURL(args, "initial-advertise-peer-urls")
	config := peerTLS(root, args)
	if own == "" || config == nil && strings.HasPrefix(own, "https:") {
		return quorum{members: 1}, nil
	}
	var members []member
	text, err := askEtcd(ctx, config, own+"/members")
	if err == nil {
		err = json.Unmarshal(text, &members)
	}
	if err != nil {
		return quorum{}, fmt.Errorf("asking etcd for its members: %w", err)
	}
	slices.SortFunc(members, func(a, b member) int { return cmp.Compare(a.ID, b.ID) })
	name, _ := process.Flag(args, "name")
	q := quorum{members: len(members), rank: slices.IndexFunc(members, func(m member) bool { return slices.Contains(m.PeerURLs, own) })}
	if q.rank < 0 {
		q.rank = slices.IndexFunc(members, func(m member) bool { return m.Name == name })
	}
	if q.rank < 0 || q.members > maxMembers {
		return quorum{}, fmt.Errorf("etcd lists %d members: this host's must be one of at most %d", q.members, maxMembers)
	}
	if members[q.rank].IsLearner {
		return q, nil
	}
	answers := make([]bool, len(members))
	var asking sync.WaitGroup
	for i, m := range members {
		asking.Go(func() {
			answers[i] = i == q.rank || slices.ContainsFunc(m.PeerURLs, func(url string) bool {
				_, err := askEtcd(ctx, config, url+"/members")
				return err == nil
			})
		})
	}
	asking.Wait()
	for i, m := range members {
		if m.IsLearner {
			continue
		}
		if q.voters++; !answers[i] {
			q.down = append(q.down, cmp.Or(m.Name, fmt.Sprintf("%x", m.ID)))
		}
	}
	return q, nil
}

// memberReady reports whether the member reads through the quorum. One that has no plain
// metrics URL cannot be asked, and the API server's readiness then stands for it.
func memberReady(ctx context.Context, args []string) bool {
	url := firstURL(args, "listen-metrics-urls")
	if !strings.HasPrefix(url, "http:") {
		return true
	}
	// /readyz is missing before etcd 3.5.11. A full database is no reason to hold up other hosts.
	_, err := askEtcd(ctx, nil, url+"/health?exclude=NOSPACE")
	return err == nil
}

func firstURL(args []string, flag string) string {
	urls, _ := process.Flag(args, flag)
	first, _, _ := strings.Cut(urls, ",")
	return first
}

// peerTLS returns nil unless the arguments name a usable certificate, key and CA.
func peerTLS(root layout.Root, args []string) *tls.Config {
	read := func(flags ...string) []byte {
		for _, flag := range flags {
			if path, set := process.Flag(args, flag); set {
				data, _ := plainfile.Read(root.Path(path))
				return data
			}
		}
		return nil
	}
	cas := x509.NewCertPool()
	pair, err := tls.X509KeyPair(read("peer-client-cert-file", "peer-cert-file"), read("peer-client-key-file", "peer-key-file"))
	if err != nil || !cas.AppendCertsFromPEM(read("peer-trusted-ca-file")) {
		return nil
	}
	return &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: cas, MinVersion: tls.VersionTLS12}
}

func askEtcd(ctx context.Context, config *tls.Config, url string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	// No http.Client: it would follow a redirect with the member's certificate.
	response, err := (&http.Transport{TLSClientConfig: config, DisableKeepAlives: true, TLSHandshakeTimeout: etcdTimeout}).RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s answered %d", url, response.StatusCode)
	}
	return io.ReadAll(io.LimitReader(response.Body, plainfile.MaxSize))
}
