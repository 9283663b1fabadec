// Package etcdmember lists and removes the members of a stacked etcd, and decides when that is safe.
// kubeadm adds them. It also looks for a key in an external etcd.
package etcdmember

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/layout"
)

const (
	callTimeout = 3 * time.Second
	maxMembers  = 64
)

// Client calls etcd's gRPC API. etcd's own client would cost memory in every node's daemon, and the JSON gateway is off
// where etcd trusts SPIRE. Each request is encoded as a well-known protobuf type with the same wire form.
type Client struct {
	transport credentials.TransportCredentials
	// endpoints are client URLs. Any one that answers is enough.
	endpoints []string
}

// New returns a client with kubeadm's certificate for health checks, from its certificatesDir.
func New(certificatesDir string, endpoints ...string) (*Client, error) {
	ca, err := certset.Read(filepath.Join(certificatesDir, layout.EtcdCAName))
	if err != nil {
		return nil, err
	}
	name := filepath.Join(certificatesDir, "etcd", "healthcheck-client")
	pair, err := tls.LoadX509KeyPair(name+".crt", name+".key")
	if err != nil {
		return nil, err
	}
	return &Client{credentials.NewTLS(&tls.Config{RootCAs: ca.Pool(), Certificates: []tls.Certificate{pair}, MinVersion: tls.VersionTLS12}), endpoints}, nil
}

// HasKey reports whether the etcd at a URL has a key. It uses config unless the URL's scheme has no TLS.
func HasKey(ctx context.Context, config *tls.Config, endpoint, key string) (bool, error) {
	c := Client{transport: credentials.NewTLS(config)}
	if strings.HasPrefix(endpoint, "http://") || strings.HasPrefix(endpoint, "unix://") {
		c.transport = insecure.NewCredentials()
	}
	response, err := c.call(ctx, endpoint, "KV/Range", wrapperspb.Bytes([]byte(key)))
	return slices.ContainsFunc(fields(response), func(f field) bool { return f.number == 2 }), err
}

// call returns the encoded response.
func (c *Client) call(ctx context.Context, endpoint, method string, request proto.Message) ([]byte, error) {
	address, err := url.Parse(endpoint)
	if err != nil {
		return nil, err
	}
	target := "passthrough:///" + address.Host
	if address.Scheme == "unix" {
		target = "unix:" + address.Host + address.Path
	}
	conn, err := grpc.NewClient(target, grpc.WithTransportCredentials(c.transport), grpc.WithNoProxy())
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var response emptypb.Empty
	if err := conn.Invoke(ctx, "/etcdserverpb."+method, request, &response); err != nil {
		return nil, fmt.Errorf("%s: %w", endpoint, err)
	}
	return response.ProtoReflect().GetUnknown(), nil
}

// Members returns the members on which a quorum agrees, and asks each whether it runs.
func (c *Client) Members(ctx context.Context) (Members, error) {
	members, err := c.list(ctx)
	if err != nil {
		return nil, fmt.Errorf("etcd has no quorum, or cannot be reached: %w", err)
	}
	var asking sync.WaitGroup
	for i, m := range members {
		asking.Go(func() {
			members[i].Answers = slices.ContainsFunc(m.ClientURLs, func(endpoint string) bool {
				response, _ := c.call(ctx, endpoint, "Maintenance/Status", new(emptypb.Empty))
				return responder(response) == m.ID // another member may have its address by now
			})
		})
	}
	asking.Wait()
	return members, nil
}

// list takes the first answer, so that a host that is off costs no time.
func (c *Client) list(ctx context.Context) (Members, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type result struct {
		response []byte
		err      error
	}
	results := make(chan result, len(c.endpoints))
	for _, endpoint := range c.endpoints {
		go func() {
			response, err := c.call(ctx, endpoint, "Cluster/MemberList", wrapperspb.Bool(true)) // linearizable
			results <- result{response, err}
		}()
	}
	failures := errors.New("no member has answered")
	for range c.endpoints {
		r := <-results
		if r.err == nil {
			return parseMembers(r.response)
		}
		failures = errors.Join(failures, r.err)
	}
	return nil, failures
}

// Remove removes a member, through one of the others. A member that is gone already is no error.
func (c *Client) Remove(ctx context.Context, all Members, gone Member) error {
	failures := fmt.Errorf("the etcd member %s was not removed", gone)
	for _, m := range all {
		if m.ID == gone.ID || !m.Answers || m.Learner {
			continue
		}
		for _, endpoint := range m.ClientURLs {
			_, err := c.call(ctx, endpoint, "Cluster/MemberRemove", wrapperspb.UInt64(gone.ID))
			if err == nil || status.Code(err) == codes.NotFound {
				return nil
			}
			failures = errors.Join(failures, err)
		}
	}
	return failures
}

// parseMembers reads a MemberListResponse.
func parseMembers(response []byte) (members Members, err error) {
	for _, entry := range fields(response) {
		if entry.number != 2 {
			continue
		}
		var m Member
		for _, f := range fields(entry.bytes) {
			switch f.number {
			case 1:
				m.ID = f.integer
			case 2:
				m.Name = string(f.bytes)
			case 3:
				m.PeerURLs = append(m.PeerURLs, string(f.bytes))
			case 4:
				m.ClientURLs = append(m.ClientURLs, string(f.bytes))
			case 5:
				m.Learner = f.integer != 0
			}
		}
		members = append(members, m)
	}
	if len(members) == 0 || len(members) > maxMembers || slices.ContainsFunc(members, func(m Member) bool { return m.ID == 0 }) {
		return nil, fmt.Errorf("its list is damaged, or does not have from 1 to %d members", maxMembers)
	}
	return members, nil
}

// responder returns the member ID in the header of a response, or 0.
func responder(response []byte) uint64 {
	for _, header := range fields(response) {
		for _, f := range fields(header.bytes) {
			if header.number == 1 && f.number == 2 {
				return f.integer
			}
		}
	}
	return 0
}

type field struct {
	number  protowire.Number
	integer uint64
	bytes   []byte
}

// fields returns those of an encoded message, and none if it is damaged.
func fields(message []byte) (all []field) {
	for len(message) > 0 {
		number, kind, length := protowire.ConsumeField(message)
		if length < 0 {
			return nil
		}
		_, _, tag := protowire.ConsumeTag(message)
		f := field{number: number}
		switch kind {
		case protowire.VarintType:
			f.integer, _ = protowire.ConsumeVarint(message[tag:])
		case protowire.BytesType:
			f.bytes, _ = protowire.ConsumeBytes(message[tag:])
		}
		all, message = append(all, f), message[length:]
	}
	return all
}
