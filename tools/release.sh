#!/usr/bin/env bash
# Builds a signed release into build/release. `make release` runs it, and
# docs/develop/release.md describes the result.
set -euo pipefail
key=$1 version=$2 ldflags=$3
shift 3
cd "$(dirname "$0")/.."
umask 022

fail() {
	printf 'release: %s\nhint: %s\n' "$1" "$2" >&2
	exit 1
}

passphrase=${SIGNING_PASSPHRASE_FILE:-/dev/null}
[ -n "$key" ] || fail "there is no signing key" "run: make release SIGNING_KEY=FILE"
# The values are not printed: a caller may have passed the secret in place of its file.
[ -r "$key" ] || fail "cannot read SIGNING_KEY" "it must name a file"
[[ -r $passphrase && ! -p $passphrase ]] || fail "cannot read SIGNING_PASSPHRASE_FILE" "it must name a regular file"
[[ $version =~ ^v?[0-9][0-9A-Za-z.+-]*$ ]] || fail "'$version' is not a version" "use the form v1.2.3 or v1.2.3-rc1"
[[ "$* " =~ ^((amd64|arm64) )+$ ]] || fail "cannot build for '$*'" "ARCHES takes amd64, arm64 or both"
changes=$(git status --porcelain --untracked-files=normal) || fail "this is not a Git checkout" "release from a clone"
[ -z "$changes" ] || fail "the checkout has uncommitted changes:"$'\n'"$changes" "commit or remove them"

tools/system-packages.sh gcc libc6-dev gpg gpg-agent gpgv apt-utils rpm createrepo-c

# The secret key stays in $private, outside the checkout.
private=$(mktemp -d) work=
export GNUPGHOME=$private
trap 'gpgconf --kill gpg-agent || true; rm -rf "$private" "$work"' EXIT
# rpmsign runs gpg too, so the options are in a file.
cat >"$GNUPGHOME/gpg.conf" <<EOF
batch
quiet
disable-dirmngr
digest-algo SHA256
pinentry-mode loopback
passphrase-file $(realpath "$passphrase")
EOF

export_hint="write it with: gpg --armor --export-secret-keys FINGERPRINT"
gpg --import <"$key" || fail "SIGNING_KEY is not an OpenPGP key" "$export_hint"
fingerprint=$(gpg --list-secret-keys --with-colons | awk -F: 'last == "sec" { print $10 } { last = $1 }')
[[ $fingerprint =~ ^[0-9A-F]+$ ]] || fail "SIGNING_KEY must hold exactly one secret key" "$export_hint"
sign() { gpg --local-user "$fingerprint" --armor "$@"; }
sign --detach-sign <<<trial >/dev/null ||
	fail "key $fingerprint cannot sign" "it must be an unexpired signing key; if it has a passphrase, set SIGNING_PASSPHRASE_FILE"
gpg --armor --export "$fingerprint" >"$private/public.asc"
gpg --export "$fingerprint" >"$private/public.gpg"
rpmkeys --dbpath "$private/rpmdb" --import "$private/public.asc" || fail "rpm cannot use key $fingerprint" "use an RSA key"

# The release is made beside build/release, and replaces it only when it is whole.
mkdir -p build
work=$(mktemp -d "$PWD/build/release.XXXXXX")
for arch in "$@"; do
	PACKAGES_DIR=$work/packages tools/package.sh "$arch" "$version" "$ldflags" deb rpm sbom
done
mkdir -p "$work"/release/{apt/pool,yum,sbom}
cd "$work/release"
mv ../packages/*.deb apt/pool
mv ../packages/*.rpm yum
mv ../packages/*.cdx.json sbom
cp "$private/public.asc" spirelet.asc

cd apt
for arch in "$@"; do
	index=dists/stable/main/binary-$arch/Packages
	mkdir -p "${index%/*}"
	apt-ftparchive --arch "$arch" packages pool >"$index"
	gzip --no-name --keep "$index"
done
fields=(Origin=spirelet Label=spirelet Suite=stable Codename=stable Components=main "Architectures=$*")
apt-ftparchive "${fields[@]/#/-oAPT::FTPArchive::Release::}" release dists/stable >"$work/Release"
sign --output dists/stable/InRelease --clearsign "$work/Release"
cd ..

# rpmsign warns if GPG_TTY is unset and there is no terminal.
GPG_TTY=/dev/null rpmsign --define "__gpg $(command -v gpg)" --define "_gpg_name $fingerprint" --addsign yum/*.rpm >/dev/null
createrepo_c --quiet --no-database --general-compress-type gz yum
sign --detach-sign yum/repodata/repomd.xml

sha256sum apt/pool/* yum/*.rpm sbom/* >SHA256SUMS
sign --detach-sign SHA256SUMS

# Check each signature as a host would, with only the public key.
verify() { gpgv --keyring "$private/public.gpg" "$@" 2>"$private/log" || fail "$1 does not verify" "$(<"$private/log")"; }
verify apt/dists/stable/InRelease
verify yum/repodata/repomd.xml{.asc,}
verify SHA256SUMS{.asc,}
rpmkeys --dbpath "$private/rpmdb" --define '_pkgverify_level all' --checksig yum/*.rpm

cd "$work/.."
[ ! -e release ] || mv release "$work/previous"
mv -T "$work/release" release
echo "build/release holds $version, signed by $fingerprint"
