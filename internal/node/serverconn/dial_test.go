package serverconn_test

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

// resolveTo gives every name these addresses, in this order, until the test ends.
func resolveTo(t *testing.T, addresses ...string) {
	answer := func(conn net.Conn) {
		defer conn.Close()
		var size uint16
		var m dnsmessage.Message
		_ = binary.Read(conn, binary.BigEndian, &size)
		query, _ := io.ReadAll(io.LimitReader(conn, int64(size)))
		if m.Unpack(query) != nil {
			return
		}
		m.Response, m.Authoritative = true, true
		for _, address := range addresses {
			if q := m.Questions[0]; q.Type == dnsmessage.TypeA {
				m.Answers = append(m.Answers, dnsmessage.Resource{
					Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}, Body: &dnsmessage.AResource{A: netip.MustParseAddr(address).As4()},
				})
			}
		}
		reply, _ := m.Pack()
		_, _ = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
	}
	usual := net.DefaultResolver
	t.Cleanup(func() { net.DefaultResolver = usual })
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go answer(server)
		return client, nil
	}}
}

func TestANodeSkipsTheSilentServersOfAName(t *testing.T) {
	ca := svidtest.NewCA(t)
	working := startFake(t, ca.Issue(identity.ServerID(svidtest.Domain), time.Hour), nil, ca.Root)
	_, port, _ := net.SplitHostPort(working.address)
	// Its kernel accepts, as that of a frozen server does.
	silent, err := net.Listen("tcp", "127.0.0.2:"+port)
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	resolveTo(t, "127.0.0.2", "127.0.0.1")

	// One wait for the silent server would use all of this.
	ctx, cancel := context.WithTimeout(t.Context(), 14*time.Second)
	defer cancel()
	server, err := serverconn.Discover(ctx, "spire.test:"+port, svidtest.Domain, []identity.Digest{identity.CertDigest(ca.Root)})
	if err != nil {
		t.Fatal(err)
	}
	const checks = 4
	for range checks {
		_, err = server.Check(ctx, emptyProver{}, "")
	}
	// The server's own fault, unlike its death, is not tried again.
	if working.hellos.Load() != checks {
		t.Errorf("%d checks sent %d hellos, and the last ended with: %v", checks, working.hellos.Load(), err)
	}
}
