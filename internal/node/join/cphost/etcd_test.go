//go:build lab

package cphost

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/etcdmember"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
	"github.com/spirelet/spirelet/pkg/attest"
)

// stacked is a real etcd with kubeadm's ports, each member on a loopback address of its own.
type stacked struct {
	t         *testing.T
	ca        *kubetest.CA
	pem       []byte
	addresses []string
	hosts     []Newcomer
	stop      []func()
}

func startStacked(t *testing.T, members int) *stacked {
	s := &stacked{t: t, ca: kubetest.NewCA(t)}
	ips, network := []net.IP{net.IPv4(127, 0, 0, 1)}, fmt.Sprintf("127.%d.%d.", 1+rand.N(250), rand.N(250))
	var initial []string
	for i := range 6 {
		s.addresses = append(s.addresses, fmt.Sprint(network, i+1))
		ips = append(ips, net.ParseIP(s.addresses[i]))
		initial = append(initial, fmt.Sprintf("cp%d=%s", i, etcdmember.PeerURL(s.addresses[i])))
	}
	s.pem = s.ca.IssueAt("etcd", ips...)
	for i := range members {
		n := s.blank(fmt.Sprint("cp", i), i)
		client, peer, pem, ca := etcdmember.ClientURL(s.addresses[i]), n.peerURL(), n.Root.Path(n.Dir+"/etcd/healthcheck-client.crt"), n.Root.Path(n.Dir+"/etcd/ca.crt")
		flags := []string{"--name=" + n.Node, "--advertise-client-urls=" + client, "--initial-advertise-peer-urls=" + peer}
		write(t, n.Root, controlplane.EtcdManifest, `spec:
  containers: [{command: [etcd, --data-dir=/data, "`+strings.Join(flags, `", "`)+`"], volumeMounts: [{name: data, mountPath: /data}]}]
  volumes: [{name: data, hostPath: {path: /var/lib/etcd}}]`)
		write(t, n.Root, layout.APIServerManifest, `spec: {containers: [{command: [kube-apiserver, --advertise-address=`+s.addresses[i]+`]}]}`)
		s.hosts, s.stop = append(s.hosts, n), append(s.stop, kubetest.Run(t, "etcd", append(flags,
			"--data-dir", n.Root.Path(n.DataDir), "--unsafe-no-fsync", "--listen-client-urls", client, "--listen-peer-urls", peer, "--enable-grpc-gateway=false",
			"--initial-cluster", strings.Join(initial[:members], ","), "--cert-file", pem, "--key-file", pem, "--trusted-ca-file", ca, "--client-cert-auth",
			"--peer-cert-file", pem, "--peer-key-file", pem, "--peer-trusted-ca-file", ca)...))
	}
	for _, n := range s.hosts {
		spiretest.Eventually(t, "etcd", func() bool { return n.CheckMember(t.Context()) == nil })
	}
	return s
}

// blank is a host at the ith address, with certificates and no member.
func (s *stacked) blank(name string, i int) Newcomer {
	n := newcomer(s.t, name, s.addresses[i], "")
	write(s.t, n.Root, n.Dir+"/etcd/ca.crt", s.ca.PEM)
	write(s.t, n.Root, n.Dir+"/etcd/healthcheck-client.crt", s.pem)
	write(s.t, n.Root, n.Dir+"/etcd/healthcheck-client.key", s.pem)
	return n
}

func (s *stacked) apiServers() (all []string) {
	for _, n := range s.hosts {
		all = append(all, n.Address.String())
	}
	return all
}

func (s *stacked) members() etcdmember.Members {
	n := s.blank("observer", 5)
	client, err := connectEtcd(n.Root, n.Dir, s.apiServers())
	must(s.t, err)
	var members etcdmember.Members
	spiretest.Eventually(s.t, "a quorum", func() bool { members, err = client.Members(s.t.Context()); return err == nil })
	return members
}

func (s *stacked) expect(names ...string) {
	s.t.Helper()
	var got []string
	for _, m := range s.members() {
		got = append(got, m.Name)
	}
	if slices.Sort(got); !slices.Equal(got, names) {
		s.t.Fatalf("the members are %q, want %q", got, names)
	}
}

// addLearner does what a kubeadm has done that is killed before it writes the manifest.
func (s *stacked) addLearner(i int) {
	pair, err := tls.X509KeyPair(s.pem, s.pem)
	must(s.t, err)
	conn, err := grpc.NewClient(s.addresses[0]+":2379", grpc.WithNoProxy(),
		grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{RootCAs: s.ca.Pool(), Certificates: []tls.Certificate{pair}})))
	must(s.t, err)
	defer conn.Close()
	var request emptypb.Empty
	request.ProtoReflect().SetUnknown(append(protowire.AppendString([]byte{0x0a}, etcdmember.PeerURL(s.addresses[i])), 0x10, 1))
	spiretest.Eventually(s.t, "etcd to take a learner", func() bool {
		return conn.Invoke(s.t.Context(), "/etcdserverpb.Cluster/MemberAdd", &request, new(emptypb.Empty)) == nil
	})
}

func (s *stacked) prepare(n Newcomer) (removed int, err error) {
	_, err = n.PrepareEtcd(s.t.Context(), s.apiServers(), func(etcdmember.Member) { removed++ })
	return removed, err
}

func TestAJoinRemovesOnlyTheMembersThatItReplaces(t *testing.T) {
	t.Parallel()
	s := startStacked(t, 4)
	room := func(name string, i int) error {
		_, err := s.members().MakeRoom(name, etcdmember.PeerURL(s.addresses[i]))
		return err
	}
	fails(t, room("cp1", 4), "cp1 runs")
	if votes, err := s.hosts[1].PrepareEtcd(t.Context(), nil, nil); !votes || err != nil {
		t.Fatalf("a member that an earlier run started: votes is %v, %v", votes, err)
	}

	s.addLearner(4)
	if err := room("cp5", 5); !errors.Is(err, etcdmember.ErrBusy) {
		t.Errorf("during another host's join: %v", err)
	}
	if removed, err := s.prepare(s.blank("cp4", 4)); removed != 1 || err != nil {
		t.Fatalf("after an interrupted join it removed %d, %v", removed, err)
	}
	s.expect("cp0", "cp1", "cp2", "cp3")

	s.stop[3]()
	fails(t, room("cp4", 4), "cp3 does not answer", "remove-member cp3")
	if removed, err := s.prepare(s.blank("other", 3)); removed != 1 || err != nil {
		t.Fatalf("at a destroyed host's address it removed %d, %v", removed, err)
	}
	_, err := s.hosts[3].PrepareEtcd(t.Context(), s.apiServers(), nil)
	fails(t, err, "has been removed", "spirelet leave")
	s.stop[2]()
	if removed, err := s.prepare(s.blank("cp2", 4)); removed != 1 || err != nil {
		t.Fatalf("under a destroyed host's name it removed %d, %v", removed, err)
	}
	s.expect("cp0", "cp1")
}

func TestHostsLeaveDownToTheLastOne(t *testing.T) {
	t.Parallel()
	s, cluster := startStacked(t, 3), kubetest.Start(t, kubetest.Options{})
	api, err := kubeapi.New(cluster.URL, cluster.ServerCA.PEM, nil)
	must(t, err)
	// The one real API server stands for that of another host.
	servers := append(s.apiServers(), strings.TrimPrefix(cluster.URL, "https://"))
	plan := func(n Newcomer, endpoint string, servers []string) (*Departure, error) {
		granted := state.State{Grant: attest.Grant{Node: n.Node, APIServer: endpoint, Addresses: []netip.Addr{n.Address.Addr()}}}
		return PlanDeparture(t.Context(), n.Root, granted, func(context.Context) (*kubeapi.Client, []string, error) { return api, servers, nil })
	}
	leaver := s.hosts[1]
	// Its successor has its name, and another address.
	replaced := s.blank("cp2", 4)
	write(t, replaced.Root, layout.APIServerManifest, "spec: {containers: [{command: [kube-apiserver]}]}")
	write(t, replaced.Root, controlplane.EtcdManifest, fmt.Sprintf(`spec: {containers: [{command: [etcd, "--initial-advertise-peer-urls=%s", "--advertise-client-urls=%s"]}]}`,
		replaced.peerURL(), etcdmember.ClientURL(s.addresses[4])))
	_, err = plan(replaced, cluster.URL, servers)
	fails(t, err, "another host has taken its place")
	// A member whose peer URL was changed in etcd alone is still this host's.
	write(t, replaced.Root, controlplane.EtcdManifest, fmt.Sprintf(`spec: {containers: [{command: [etcd, "--initial-advertise-peer-urls=%s", "--advertise-client-urls=%s"]}]}`,
		replaced.peerURL(), etcdmember.ClientURL(s.addresses[2])))
	moved, err := plan(replaced, cluster.URL, servers)
	must(t, err)
	if own, _ := moved.ownMember(s.members()); own.Name != "cp2" {
		t.Errorf("it takes %q for its member", own.Name)
	}

	_, err = plan(leaver, cluster.URL, s.apiServers())
	fails(t, err, "last control-plane host")
	_, err = plan(leaver, "https://"+leaver.Address.String(), servers)
	fails(t, err, "leads only to this")

	yes := func(etcdmember.Member) error { return nil }
	fails(t, RemoveMember(t.Context(), leaver.Root, "cp2", yes), "cp2 runs")
	fails(t, RemoveMember(t.Context(), leaver.Root, "cp9", yes), "no member", "cp2")
	s.stop[2]()
	s.members()
	_, err = plan(leaver, cluster.URL, servers)
	fails(t, err, "no quorum", "remove-member cp2")
	fails(t, RemoveMember(t.Context(), leaver.Root, "cp2", func(etcdmember.Member) error { return errors.New("declined") }), "declined")
	s.expect("cp0", "cp1", "cp2")
	must(t, RemoveMember(t.Context(), leaver.Root, "cp2", yes))

	cluster.Kubectl(`{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "cp1"}}`, "create -f -")
	cluster.Kubectl("", "create configmap --namespace=kube-system --from-literal=holder=cp1 "+layout.RestartLock)
	write(t, leaver.Root, layout.AdminKubeconfig, cluster.Kubeconfig(kubetest.Admin))
	write(t, leaver.Root, layout.ClusterCAKeyFile, "")
	// Each run is cut short one step later than the last.
	for steps := 1; steps <= 4; steps++ {
		d, err := plan(leaver, cluster.URL, servers)
		must(t, err)
		must(t, d.LeaveEtcd(t.Context(), nil))
		s.expect("cp0")
		s.stop[1]()
		if steps > 1 {
			must(t, d.DeleteNode(t.Context()))
		}
		if steps > 2 {
			must(t, d.Erase())
		}
	}
	for _, path := range []string{layout.ClusterCAKeyFile, layout.AdminKubeconfig, "/var/lib/etcd/member"} {
		if leaver.Root.Has(path) {
			t.Errorf("%s is left", path)
		}
	}
	if left := cluster.Kubectl("", "get nodes --output=name") + cluster.Kubectl("", "get configmap --namespace=kube-system --output=jsonpath={.data.holder} "+layout.RestartLock); left != "" {
		t.Errorf("the cluster still has %q", left)
	}
	_, err = plan(s.hosts[0], cluster.URL, servers)
	fails(t, err, "last member of etcd")
}
