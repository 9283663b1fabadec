package lab

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

const (
	// SharedSPIREAddress is where the nodes of a lab with two servers dial. Its name has the addresses of both.
	SharedSPIREAddress = sharedName + ":8081"
	sharedName         = "spire"

	databaseURL = "postgres://spire@db/spire"
)

// Servers are the hosts that can run a SPIRE server.
var Servers = []Host{ControlPlane, SecondServer}

// installPostgreSQL runs in namespaces of its own, which take its mounts and
// processes with them. $1 is the Debian layer, $2 the new one, and $3 a spare folder.
const installPostgreSQL = `set -e
mkdir "$3/root" "$3/work"
mount -t overlay overlay -o "lowerdir=$1,upperdir=$2,workdir=$3/work" "$3/root"
mount -t proc proc "$3/root/proc"
mount --rbind /dev "$3/root/dev"
for file in /etc/resolv.conf /etc/hosts; do touch "$3/root$file"; mount --bind $file "$3/root$file"; done
chroot "$3/root" env DEBIAN_FRONTEND=noninteractive LC_ALL=C.UTF-8 sh -ec '
	printf "#!/bin/sh\nexit 101\n" >/usr/sbin/policy-rc.d
	chmod +x /usr/sbin/policy-rc.d
	apt-get update
	apt-get install --yes --no-install-recommends postgresql
	rm -r /usr/sbin/policy-rc.d /var/cache/apt /var/lib/apt/lists'
`

// postgreSQLLayer is Debian's package, over the layer of every host. Few labs need it.
func (l *Lab) postgreSQLLayer(ctx context.Context, debian string) (string, error) {
	return cached("postgresql-"+shortHash(debianRecipe(), installPostgreSQL), func(dir string) error {
		l.say("PostgreSQL: installing Debian's package (once; about a minute)")
		spare, err := os.MkdirTemp(filepath.Dir(dir), "spare")
		if err != nil {
			return err
		}
		defer func() { _ = os.RemoveAll(spare) }()
		_, err = run(ctx, "unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-c", installPostgreSQL, "sh", debian, dir, spare)
		return err
	})
}

// startDatabase boots [Database], and returns the flags with which init on [ControlPlane] uses it.
func (l *Lab) startDatabase(ctx context.Context) (initFlags []string, err error) {
	layer, err := l.postgreSQLLayer(ctx, l.sources.debian)
	if err != nil {
		return nil, err
	}
	l.say("%s: starting PostgreSQL", Database)
	if err := Database.createDisk(append([]string{layer}, l.layers...)); err != nil {
		return nil, err
	}
	if err := Database.Start(ctx); err != nil {
		return nil, err
	}
	ca, err := Database.Shell(ctx, `systemctl disable --now kubelet >&2
		cd /etc/postgresql/*/main
		openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj /CN=db -addext subjectAltName=DNS:db -keyout db.key -out db.crt
		chown postgres db.key db.crt
		printf '%s\n' "listen_addresses = '*'" "ssl = on" "ssl_cert_file = '$PWD/db.crt'" "ssl_key_file = '$PWD/db.key'" >conf.d/lab.conf
		echo 'hostssl spire spire samenet scram-sha-256' >>pg_hba.conf
		systemctl restart "postgresql@$(basename "$(dirname "$PWD")")-main"
		cat db.crt`)
	if err != nil {
		return nil, err
	}
	password := rand.Text()
	create := fmt.Sprintf("CREATE ROLE spire LOGIN PASSWORD '%s'; CREATE DATABASE spire OWNER spire", password)
	if _, err := Database.Pipe(ctx, strings.NewReader(create), PSQL("postgres")...); err != nil {
		return nil, err
	}
	const passwordFile, caFile = "/root/db-password", "/root/db-ca.crt"
	if err := ControlPlane.WriteFile(ctx, passwordFile, password, 0o600); err != nil {
		return nil, err
	}
	return []string{"--database", databaseURL, "--database-password-file", passwordFile, "--database-ca", caFile}, ControlPlane.WriteFile(ctx, caFile, ca+"\n", 0o644)
}

// PSQL is the command that, on [Database], runs its standard input in a database and prints the rows.
func PSQL(database string) []string {
	return []string{"env", "--chdir=/", "runuser", "--user=postgres", "--", "psql", "--quiet", "--tuples-only", "--no-align", "--set=ON_ERROR_STOP=1", database}
}

// addServer makes [SecondServer] a server like the one on [ControlPlane].
func (l *Lab) addServer(ctx context.Context) error {
	l.say("%s: spirelet-server init --from", SecondServer)
	if _, err := SecondServer.Run(ctx, "systemctl", "disable", "--now", "kubelet"); err != nil {
		return err
	}
	backup, err := ControlPlane.Run(ctx, "spirelet-server", "backup", "-")
	if err != nil {
		return err
	}
	_, err = SecondServer.Pipe(ctx, strings.NewReader(backup), "spirelet-server", "init", "--from", "-")
	return err
}
