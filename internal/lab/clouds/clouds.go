// Package clouds is the process behind the lab's fake clouds. It runs beside
// the hosts, so that it outlives their power cuts, and listens only on Unix
// sockets, which the hosts forward from their own loopback addresses.
package clouds

import (
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/rpc"
	"os"
	"path/filepath"
	"time"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	"github.com/spirelet/spirelet/internal/lab/cloudfake/aws"
	"github.com/spirelet/spirelet/internal/lab/cloudfake/azure"
	"github.com/spirelet/spirelet/internal/lab/cloudfake/gcp"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

// Serve answers a [Client] at socket, until ctx ends.
func Serve(ctx context.Context, socket string) error {
	s := &service{fakes: map[string]cloudfake.Cloud{}, inventory: inventory{dirs: map[string]string{}, instances: map[cloud.ID]*instance{}}}
	for _, fake := range []cloudfake.Cloud{aws.New(), gcp.New(), azure.New()} {
		s.fakes[fake.Kind()] = fake
	}
	server := rpc.NewServer()
	if err := server.RegisterName(serviceName, s); err != nil {
		return err
	}
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	server.Accept(listener)
	return nil
}

const serviceName = "Clouds"

type service struct {
	fakes     map[string]cloudfake.Cloud
	inventory inventory
}

func (s *service) fake(kind string) (cloudfake.Cloud, error) {
	if fake, ok := s.fakes[kind]; ok {
		return fake, nil
	}
	return nil, fmt.Errorf("there is no cloud %q", kind)
}

// Opening asks for a cloud's API at Socket, which its caller reaches as URL.
// The files that the caller needs are written to Dir.
type Opening struct{ Kind, Socket, URL, Dir string }

// Account is what a server needs to use a cloud.
type Account struct {
	Scope    cloud.Scope
	Settings cloud.Settings
	Env      []string
}

func (s *service) Open(o Opening, account *Account) error {
	fake, err := s.fake(o.Kind)
	if err != nil {
		return err
	}
	listener, err := net.Listen("unix", o.Socket)
	if err != nil {
		return err
	}
	// For its certificate, which is good for 127.0.0.1.
	api := &httptest.Server{Listener: listener, Config: newServer(fake.API())}
	api.StartTLS()
	if err := s.inventory.open(o.Kind, o.Dir); err != nil {
		return err
	}
	account.Scope = fake.Scope()
	account.Settings, account.Env, err = fake.Access(o.URL, o.Dir)
	account.Settings.TLSCAFile = filepath.Join(o.Dir, "tls.crt")
	root := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: api.Certificate().Raw})
	return errors.Join(err, os.WriteFile(account.Settings.TLSCAFile, root, 0o600))
}

func newServer(handler http.Handler) *http.Server {
	return &http.Server{Handler: handler, ReadHeaderTimeout: time.Minute}
}

// Order asks for a machine, with its metadata service at Socket.
type Order struct {
	Kind, Socket string
	Machine      cloudfake.Machine
}

// VM is a machine as it was launched.
type VM struct {
	Kind     string
	ID       cloud.ID
	Instance cloud.Instance
	DMI      map[string]string
}

func (s *service) Launch(o Order, vm *VM) error {
	fake, err := s.fake(o.Kind)
	if err != nil {
		return err
	}
	listener, err := net.Listen("unix", o.Socket)
	if err != nil {
		return err
	}
	vm.Kind, vm.DMI = o.Kind, fake.DMI()
	vm.ID, vm.Instance = fake.Launch(o.Machine)
	server := newServer(fake.Metadata(vm.ID))
	go func() { _ = server.Serve(listener) }() // for as long as the process lives
	return s.inventory.add(*vm)
}

// Change is a machine's new state and address.
type Change struct {
	Kind    string
	ID      cloud.ID
	State   cloud.State
	Address netip.Addr
}

func (s *service) Change(c Change, _ *struct{}) error {
	fake, err := s.fake(c.Kind)
	if err != nil {
		return err
	}
	fake.SetAddresses(c.ID, c.Address)
	fake.SetState(c.ID, c.State)
	return s.inventory.change(c)
}

func (s *service) SetFault(fault cloudfake.Fault, _ *struct{}) error {
	for _, fake := range s.fakes {
		fake.SetFault(fault)
	}
	return nil
}

// Client is the socket at which [Serve] answers.
type Client string

// Open starts a cloud's API.
func (c Client) Open(o Opening) (Account, error) { return call[Account](c, "Open", o) }

// Launch starts a machine.
func (c Client) Launch(o Order) (VM, error) { return call[VM](c, "Launch", o) }

// Change changes what the API says of a machine.
func (c Client) Change(change Change) error {
	_, err := call[struct{}](c, "Change", change)
	return err
}

// SetFault makes every cloud's API misbehave, or behave again.
func (c Client) SetFault(fault cloudfake.Fault) error {
	_, err := call[struct{}](c, "SetFault", fault)
	return err
}

func call[Reply, Request any](c Client, method string, request Request) (reply Reply, err error) {
	client, err := rpc.Dial("unix", string(c))
	if err != nil {
		return reply, fmt.Errorf("reaching the lab's clouds: %w", err)
	}
	defer client.Close()
	err = client.Call(serviceName+"."+method, request, &reply)
	return reply, err
}
