//go:build lab && e2e

package e2e

import (
	"context"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/lab"
	"github.com/spirelet/spirelet/internal/testkit/doctest"
)

// TestRepository runs `make release` on a copy of the checkout, and has a host
// install from the result with the commands of docs/start/install.md.
func TestRepository(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("the lab needs root; run `make e2e`")
	}
	r := newReleaser(t)
	inTurn(t, "a bad key or a dirty checkout stops before the build", r.testRefusals)
	r.sh(t, `cd checkout
		git tag v1.0.0
		make release SIGNING_KEY=../ours.key SIGNING_PASSPHRASE_FILE=../passphrase
		cp -r build/release ../first
		git commit --quiet --allow-empty --message next
		git tag v1.0.1
		make release SIGNING_KEY=../ours.key SIGNING_PASSPHRASE_FILE=../passphrase
		mv build/release ../second`)
	r.sh(t, `umask 077
		git clone --quiet checkout elsewhere
		TZ=Asia/Tokyo unshare --uts sh -c 'hostname elsewhere; make -C elsewhere release SIGNING_KEY=../theirs.key'
		mv elsewhere/build/release foreign`)

	t.Run("another checkout and key give the same packages", func(t *testing.T) {
		r.sh(t, `diff -r {second,foreign}/apt/pool; diff -r {second,foreign}/sbom`)
		const digests = `rpm -qp --nosignature --qf '%{NEVRA} %{SHA256HEADER} %{PAYLOADDIGEST}\n' `
		expectSame(t, "the rpms", r.sh(t, digests+"second/yum/*.rpm"), r.sh(t, digests+"foreign/yum/*.rpm"))
	})
	t.Run("the checksums hold, and the SBOM has the programs' hashes", func(t *testing.T) {
		r.sh(t, `cd second; gpg --verify SHA256SUMS.asc SHA256SUMS; sha256sum --check SHA256SUMS`)
		expectSame(t, "the hashes",
			r.sh(t, `dpkg-deb --extract second/apt/pool/spirelet_*.deb files
				sha256sum files/usr/{bin,lib/spirelet}/* | cut -d ' ' -f 1`),
			r.sh(t, `jq -r '.components[] | select(.type == "application") | .hashes[].content' second/sbom/spirelet_*`))
	})

	host := lab.Node(1)
	must(t, newLab(t).Boot(t.Context(), host))
	// The host has no route to Debian's mirror.
	sh(t, host, "rm /etc/apt/sources.list")
	sh(t, host, "systemd-run busybox httpd -f -p 127.0.0.1:8080 -h /srv")
	eventually(t, time.Minute, "the web server answers", func(ctx context.Context) error {
		_, err := host.Run(ctx, "curl", "--silent", "127.0.0.1:8080")
		return err
	})
	const upgrade = "apt update --error-on=any; apt install spirelet"

	inTurn(t, "a host installs as the manual says", func(t *testing.T) {
		r.publish(t, host, "first")
		commands := doctest.Read(t, "docs/start/install.md").Under(t, "with-apt")[0].Text
		sh(t, host, `sudo() { "$@"; }; `+strings.ReplaceAll(commands, "https://packages.example.com/spirelet", "http://127.0.0.1:8080/spirelet"))
		expectRelease(t, host, "v1.0.0")
	})
	// The file keeps its size, so only its hash can give it away.
	const overwrite = `overwrite() { printf changed | dd of="$1" bs=1 seek=300 conv=notrunc; }; `
	for _, bad := range []struct{ name, release, change, want string }{
		{"another key", "foreign", "", "NO_PUBKEY"},
		{"no signature", "second", "cd dists/stable; sed '1,/^$/d; /BEGIN PGP SIGNATURE/,$d' InRelease >Release; rm InRelease", "no longer signed"},
		{"a changed InRelease", "second", "sed -i 's/^Label: .*/&2/' dists/stable/InRelease", "BADSIG"},
		{"a changed index", "second", "overwrite dists/stable/main/*/Packages.gz", "Hash Sum mismatch"},
		{"a changed package", "second", "overwrite pool/spirelet_*", "Hash Sum mismatch"},
	} {
		inTurn(t, "a repository with "+bad.name+" is refused", func(t *testing.T) {
			r.publish(t, host, bad.release)
			sh(t, host, overwrite+"cd "+servedAt+"/apt; "+bad.change)
			shFails(t, host, upgrade, bad.want)
			expectRelease(t, host, "v1.0.0")
		})
	}
	inTurn(t, "the host upgrades", func(t *testing.T) {
		r.publish(t, host, "second")
		sh(t, host, upgrade)
		expectRelease(t, host, "v1.0.1")
	})
}

// servedAt is where the host's web server finds the release.
const servedAt = "/srv/spirelet"

// A releaser is a folder on this machine with a committed copy of the checkout
// and two new keys. ours.key has a passphrase, and theirs.key has none.
type releaser struct{ dir string }

func newReleaser(t *testing.T) releaser {
	r := releaser{t.TempDir()}
	source, err := filepath.Abs("../..")
	must(t, err)
	r.sh(t, `source=$1
		"$source/tools/system-packages.sh" gpg gpg-agent
		mkdir -m 700 gnupg checkout
		git -C "$source" ls-files -z --cached --others --exclude-standard |
			tar -C "$source" --create --null --ignore-failed-read --files-from - | tar -C checkout --extract --no-same-owner
		git -C checkout init --quiet
		git -C checkout add --all
		git -C checkout commit --quiet --message first

		trap 'gpgconf --kill gpg-agent' EXIT
		key() {
			gpg=(gpg --batch --pinentry-mode loopback --passphrase "$2")
			"${gpg[@]}" --quick-generate-key "$1@example.com" rsa3072 sign
			"${gpg[@]}" --armor --export-secret-keys "$1@example.com" >"$1.key"
		}
		head -c 16 /dev/urandom | base64 >passphrase
		key ours "$(<passphrase)"
		key theirs ''
		gpg --armor --export theirs@example.com >public.key
		cat ours.key theirs.key >both.key`, source)
	return r
}

func (r releaser) command(t *testing.T, script string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), "bash", append([]string{"-euo", "pipefail", "-c", script, "bash"}, args...)...)
	cmd.Dir = r.dir
	// The make that runs this test must not pass its variables on.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool {
		return strings.HasPrefix(v, "MAKE") || strings.HasPrefix(v, "VERSION=") || strings.HasPrefix(v, "SIGNING_")
	})
	cmd.Env = append(cmd.Env, "ARCHES="+runtime.GOARCH, "GNUPGHOME="+filepath.Join(r.dir, "gnupg"), "GIT_CONFIG_GLOBAL=/dev/null",
		"GIT_AUTHOR_NAME=test", "GIT_COMMITTER_NAME=test", "EMAIL=test@example.com")
	return cmd
}

func (r releaser) sh(t *testing.T, script string, args ...string) string {
	t.Helper()
	out, err := r.command(t, script, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("$ %s\n%v:\n%s", script, err, out)
	}
	return string(out)
}

func (r releaser) testRefusals(t *testing.T) {
	refusals := map[string]string{
		"make release":                           "there is no signing key",
		"make release SIGNING_KEY=../missing":    "cannot read SIGNING_KEY",
		"make release SIGNING_KEY=LICENSE":       "not an OpenPGP key",
		"make release SIGNING_KEY=../public.key": "exactly one secret key",
		"make release SIGNING_KEY=../both.key":   "exactly one secret key",
		"make release SIGNING_KEY=../ours.key":   "set SIGNING_PASSPHRASE_FILE",

		"make release SIGNING_KEY=../ours.key SIGNING_PASSPHRASE_FILE=LICENSE":  "cannot sign",
		"trap 'rm new' EXIT; touch new; make release SIGNING_KEY=../theirs.key": "uncommitted changes",
	}
	for _, script := range slices.Sorted(maps.Keys(refusals)) {
		out, err := r.command(t, "cd checkout; "+script).CombinedOutput()
		if err == nil {
			t.Fatalf("$ %s\nsucceeded", script)
		}
		must(t, holds(string(out), refusals[script]))
		r.sh(t, "test ! -e checkout/bin -a ! -e checkout/build")
	}
}

// publish replaces the release that the host sees.
func (r releaser) publish(t *testing.T, host lab.Host, release string) {
	t.Helper()
	r.sh(t, `tar -C "$1" --create --file release.tar spirelet.asc apt`, release)
	must(t, host.CopyFile(t.Context(), filepath.Join(r.dir, "release.tar"), "/root/release.tar"))
	sh(t, host, "rm -rf "+servedAt+"; mkdir "+servedAt+"; tar -C "+servedAt+" --extract --touch --file release.tar")
	// BusyBox ignores If-Range, so apt would append to what it kept of a refused download.
	sh(t, host, "rm -f /var/lib/apt/lists/partial/* /var/cache/apt/archives/partial/*")
}

func expectRelease(t *testing.T, host lab.Host, version string) {
	t.Helper()
	must(t, holds(sh(t, host, "spirelet version"), version))
}
