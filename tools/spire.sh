#!/usr/bin/env bash
# Builds the pinned spire-agent and spire-server for ARCH (default: this
# machine's), unless they are cached, and prints the folder that holds them
# and their licence.
set -euo pipefail
cd "$(dirname "$0")"

arch=${1:-$(go env GOHOSTARCH)}
module=github.com/spiffe/spire
version=$(go list -m -f '{{.Version}}' $module)
# A new compiler may carry security fixes, so it builds SPIRE again.
pins=$({ cat go.sum spire.sh; go env GOVERSION; gcc --version; } | sha256sum | cut -c1-12)
out=${XDG_CACHE_HOME:-$HOME/.cache}/spirelet/spire-$version-$arch-$pins

mkdir -p "$(dirname "$out")"
exec 9>"$out.lock"
flock 9

if [ ! -d "$out" ]; then
	echo "building SPIRE $version for $arch (once; about 10 minutes on two cores)" >&2
	if [ "$arch" != "$(go env GOHOSTARCH)" ]; then
		case $arch in
		amd64) export CC=x86_64-linux-gnu-gcc ;;
		arm64) export CC=aarch64-linux-gnu-gcc ;;
		esac
	fi
	mkdir -p "$out.partial"
	# SQLite needs cgo. Linking statically lets one package serve every distribution.
	CGO_ENABLED=1 GOARCH=$arch go build -trimpath -o "$out.partial/" \
		-tags netgo,osusergo,sqlite_omit_load_extension -gcflags all=-dwarf=false \
		-ldflags "-s -w -linkmode external -extldflags -static -X $module/pkg/common/version.gittag=${version#v}" \
		$module/cmd/spire-agent $module/cmd/spire-server >&2
	install -m 0644 "$(go list -m -f '{{.Dir}}' $module)/LICENSE" "$out.partial/LICENSE"
	mv "$out.partial" "$out"
fi
echo "$out"
