package serverplugin

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/spirelet/spirelet/internal/wire"
)

func TestEveryFailureLeavesOneAuditLineAndTellsTheCallerNoDetail(t *testing.T) {
	for name, c := range map[string]struct {
		messages       []string
		hangUp, drop   bool
		host           string
		result, reason string
	}{
		"no hello":           {result: failed, reason: "took too long"},
		"no proof":           {messages: []string{hello("x")}, result: failed, reason: "took too long"},
		"dropped":            {messages: []string{hello("x")}, drop: true, result: failed, reason: "dropped the oldest"},
		"hung up":            {messages: []string{hello("x")}, hangUp: true, result: failed, reason: "canceled"},
		"malformed hello":    {messages: []string{"\x1b[2J\n"}, result: refused, reason: wire.CodeBadMessage},
		"long hello":         {messages: []string{hello(strings.Repeat("x", wire.MaxHello))}, result: refused, reason: "the limit is"},
		"long proof":         {messages: []string{hello("x"), proof(strings.Repeat("x", wire.MaxMessage))}, result: refused, reason: "the limit is"},
		"long host":          {messages: []string{hello("x")}, host: strings.Repeat("h", maxHost+1), result: refused, reason: "name is longer"},
		"a second try":       {messages: []string{hello("x"), proof("bad"), proof("good")}, result: refused, reason: wire.CodeBadProof},
		"panic at a hello":   {messages: []string{hello("panic")}, result: failed, reason: "panic: inner detail"},
		"panic at a proof":   {messages: []string{hello("x"), proof("panic")}, result: failed, reason: "panic: inner detail"},
		"a verifier's fault": {messages: []string{hello("x"), proof("fault")}, result: failed, reason: "inner detail"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				a, log := testAttestor(t)
				a.gate.limit = 1
				stream := call(metadata.NewIncomingContext(t.Context(), metadata.Pairs(forwardedHost, c.host)), a, c.messages...)
				synctest.Wait()
				if c.hangUp {
					stream.hangUp()
				}
				if c.drop {
					a.gate.enter(nil).leave()
				}
				err := <-stream.result
				if line := log.only(t); line["result"] != c.result || !strings.Contains(line["reason"], c.reason) || line["node"]+line["machine"] != "" {
					t.Errorf("the line is %q", line)
				}
				want := map[string]codes.Code{failed: codes.Unavailable, refused: codes.PermissionDenied}[c.result]
				if status.Code(err) != want || strings.Contains(fmt.Sprint(err, stream.replies), "inner detail") || a.gate.size() != 0 {
					t.Errorf("the caller got %v and %v, and %d streams are counted", stream.replies, err, a.gate.size())
				}
			})
		})
	}
}

func TestAStalledLogHoldsABoundedNumberOfStrangers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, log := testAttestor(t)
		log.stalled = make(chan struct{})
		for range maxUnlogged + 1 {
			call(t.Context(), a, "[", "{}")
			synctest.Wait()
		}
		if err := <-call(t.Context(), a, "[", "{}").result; status.Code(err) != codes.PermissionDenied {
			t.Errorf("got %v", err)
		}
		close(log.stalled)
		synctest.Wait()
		if len(log.lines) != maxUnlogged+1 {
			t.Errorf("%d lines were written", len(log.lines))
		}
	})
}
