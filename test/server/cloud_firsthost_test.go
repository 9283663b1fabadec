package server

import (
	"crypto/tls"
	"net"
	"net/http"
	"net/http/httptest"
	"regexp"
	"testing"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// startFirstHostServer has control-plane pools for the names cp-*, beside the workers' pools.
func startFirstHostServer(t *testing.T) *cloudServer {
	s := startCloudServer(t)
	pools := regexp.MustCompile(`(?m)^  - \{name: (.*)namePattern: "w-\*"(.*)$`)
	writePolicy(t, s.Server, pools.ReplaceAllString(readPolicy(t, s.Server), "$0\n"+`  - {name: cp-${1}controlPlane: true, privileged: true, namePattern: "cp-*"$2`))
	return s
}

func (s *cloudServer) moveAPIServer(t *testing.T, address string) {
	s.editPolicy(t, regexp.MustCompile(`apiServer: .*`).FindString(readPolicy(t, s.Server)), "apiServer: https://"+address)
}

// listenWithoutAnswer is a load balancer with no API server behind it.
func listenWithoutAnswer(t *testing.T, serve func(net.Conn)) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			serve(conn)
		}
	}()
	return listener.Addr().String()
}

func TestOnlyAnApprovedControlPlaneVMIsAdmittedBeforeThereIsAnAPIServer(t *testing.T) {
	s := startFirstHostServer(t)
	s.moveAPIServer(t, spiretest.FreeAddress(t))
	s.each(t, func(t *testing.T, c cloudfake.Cloud) {
		first := s.launch(t, c, cloudfake.Machine{Name: "cp-1"})
		contains(t, first.delayed().Error(), "no API server answers") // young, but not approved
		first.approve()
		contains(t, first.pod().delayed().Error(), "no API server answers")

		worker := s.launch(t, c, cloudfake.Machine{Name: "w-1"})
		worker.approve()
		contains(t, worker.delayed().Error(), "no API server answers")

		if a := first.granted(); a.Node != first.name || !a.ControlPlane {
			t.Errorf("got %+v", a.Grant)
		}
		rival := s.launch(t, c, cloudfake.Machine{Name: "cp-1"})
		rival.approve()
		rival.refused(wire.CodeNameTaken)
	})
}

func TestTheFirstHostIsAdmittedBehindALoadBalancerWithNoAPIServer(t *testing.T) {
	s := startFirstHostServer(t)
	for name, serve := range map[string]func(net.Conn){
		"cp-closes": func(conn net.Conn) { _ = conn.Close() },
		"cp-holds":  func(conn net.Conn) { t.Cleanup(func() { _ = conn.Close() }) },
	} {
		s.moveAPIServer(t, listenWithoutAnswer(t, serve))
		v := s.launch(t, s.clouds[0], cloudfake.Machine{Name: name})
		v.approve()
		v.granted()
	}
}

func TestAnApprovedControlPlaneVMIsCheckedByAnAPIServerThatAnswersAtAll(t *testing.T) {
	s := startFirstHostServer(t)
	v := s.launch(t, s.clouds[0], cloudfake.Machine{Name: "cp-1"})
	v.approve()
	s.nodes.Store(v.name, `{"status": {"addresses": [{"address": "10.0.0.9"}]}}`)
	v.refused(wire.CodeNameTaken)

	s.clusterDown.Store(true)
	contains(t, v.delayed().Error(), "trust the SPIRE root")

	distrustful := httptest.NewUnstartedServer(http.NotFoundHandler())
	distrustful.TLS = &tls.Config{ClientAuth: tls.RequireAndVerifyClientCert}
	distrustful.StartTLS()
	defer distrustful.Close()
	s.moveAPIServer(t, distrustful.Listener.Addr().String())
	contains(t, v.delayed().Error(), "trust the SPIRE root")
}
