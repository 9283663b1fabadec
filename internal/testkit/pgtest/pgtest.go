// Package pgtest runs a real PostgreSQL on loopback for a test. It takes only
// TLS connections with a password, and needs no root.
package pgtest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// Password has the characters that a URL, a shell and a .pgpass file each treat specially.
const Password = `s3cret: \ $HOME "@/#`

// nobody runs the server when the test is root, which PostgreSQL refuses to be.
const nobody = 65534

// Server is a PostgreSQL with the database "spire", which the user "spire" owns.
type Server struct {
	URL, PasswordFile, CAFile string

	t              testing.TB
	bin, dir, port string
	process        *exec.Cmd
}

// Start runs a server until the test ends. It skips the test if PostgreSQL is not installed.
func Start(t testing.TB) *Server {
	t.Helper()
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb")
	if onPath, err := exec.LookPath("initdb"); err == nil {
		found = append(found, onPath)
	}
	if len(found) == 0 {
		t.Skip("needs PostgreSQL: run `make setup`")
	}
	s := &Server{t: t, bin: filepath.Dir(found[0])}
	var err error
	s.dir, err = os.MkdirTemp("", "pg") // t.TempDir is closed to other users
	s.check(err)
	t.Cleanup(func() {
		s.Stop()
		s.check(os.RemoveAll(s.dir))
	})
	s.own(s.dir)
	address := spiretest.FreeAddress(t)
	_, s.port, _ = net.SplitHostPort(address)
	s.URL, s.PasswordFile = "postgres://spire@"+address+"/spire", s.write("password", []byte(Password+"\n"))

	s.run("", "initdb", "--no-sync", "--no-locale", "--username=postgres", "data")
	s.write("data/pg_hba.conf", []byte("local all all trust\nhostssl all spire 127.0.0.1/32 scram-sha-256\n"))
	s.writeCertificate()
	s.Start()
	s.run("CREATE ROLE spire LOGIN PASSWORD '"+Password+"'; CREATE DATABASE spire OWNER spire", "psql", "--dbname=postgres")
	return s
}

// InitFlags are the flags of `spirelet-server init` for this database.
func (s *Server) InitFlags() []string {
	return []string{"--database", s.URL, "--database-password-file", s.PasswordFile, "--database-ca", s.CAFile}
}

// Start starts a stopped server, and waits until it answers.
func (s *Server) Start() {
	s.t.Helper()
	s.process = s.command("postgres", "-D", "data", "-h", "127.0.0.1", "-k", s.dir, "-c", "ssl=on", "-c", "fsync=off")
	s.check(s.process.Start())
	spiretest.Eventually(s.t, "PostgreSQL to answer", func() bool { return s.command("pg_isready", "--dbname=postgres").Run() == nil })
}

// Stop ends the server as a crash would, if it runs.
func (s *Server) Stop() {
	if s.process != nil {
		_ = s.process.Process.Signal(syscall.SIGQUIT) // it may have died
		_ = s.process.Wait()
		s.process = nil
	}
}

// SQL runs statements in the database as its administrator, and returns the rows.
func (s *Server) SQL(statements string) string {
	s.t.Helper()
	return s.run(statements, "psql", "--no-psqlrc", "--tuples-only", "--no-align", "--set=ON_ERROR_STOP=1")
}

// Hold runs a statement in a transaction that keeps its locks until release.
func (s *Server) Hold(statement string) (release func()) {
	s.t.Helper()
	cmd := s.command("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1")
	cmd.Env = append(cmd.Env, "PGAPPNAME=hold")
	input, err := cmd.StdinPipe()
	s.check(err)
	s.check(cmd.Start())
	_, err = io.WriteString(input, "BEGIN; "+statement+"; SELECT 'held';\n")
	s.check(err)
	spiretest.Eventually(s.t, "the locks", func() bool {
		return s.SQL("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'hold' AND query = 'SELECT ''held'';'") == "1"
	})
	return func() { s.check(errors.Join(input.Close(), cmd.Wait())) }
}

// Waiting returns how many statements wait for a lock.
func (s *Server) Waiting() int {
	s.t.Helper()
	n, err := strconv.Atoi(s.SQL("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"))
	s.check(err)
	return n
}

// Dump returns SQL that puts the database back to what it is now.
func (s *Server) Dump() string {
	s.t.Helper()
	return s.run("", "pg_dump", "--clean", "--if-exists") + "\n"
}

func (s *Server) command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(s.bin, program), args...)
	cmd.Dir, cmd.Env = s.dir, []string{"PGHOST=" + s.dir, "PGPORT=" + s.port, "PGUSER=postgres", "PGDATABASE=spire"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGQUIT}
	if os.Geteuid() == 0 {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	return cmd
}

func (s *Server) run(input, program string, args ...string) string {
	s.t.Helper()
	var stderr strings.Builder
	cmd := s.command(program, args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	stdout, err := cmd.Output()
	if err != nil {
		s.t.Fatalf("%s: %v\n%s", program, err, &stderr)
	}
	return strings.TrimSpace(string(stdout))
}

func (s *Server) writeCertificate() {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	s.check(err)
	template := &x509.Certificate{NotAfter: time.Now().AddDate(0, 0, 1), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	s.check(err)
	der, err := x509.MarshalPKCS8PrivateKey(key)
	s.check(err)
	s.write("data/server.key", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
	s.CAFile = s.write("data/server.crt", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}))
}

func (s *Server) write(name string, data []byte) string {
	path := filepath.Join(s.dir, name)
	s.check(os.WriteFile(path, data, 0o600))
	s.own(path)
	return path
}

func (s *Server) own(path string) {
	if os.Geteuid() == 0 {
		s.check(os.Chown(path, nobody, nobody))
	}
}

func (s *Server) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}
