#!/usr/bin/env bash
# Usage: tools/kubernetes.sh VERSION
# Builds the Kubernetes that a folder under tools/kubernetes pins, unless it is
# cached, and prints the folder that holds its programs. For a version that is
# not pinned, it prints nothing.
set -euo pipefail
cd "$(dirname "$0")"

version=$1
series=${version%.*}
module=kubernetes/$series
grep -qsE "k8s.io/kubernetes v$version( |\$)" "$module/go.mod" || exit 0
out=${XDG_CACHE_HOME:-$HOME/.cache}/spirelet/kubernetes-$version-$(go env GOHOSTARCH)

mkdir -p "$(dirname "$out")"
exec 9>"$out.lock"
flock 9

if [ ! -d "$out" ]; then
	echo "building Kubernetes $version (once; about 15 minutes on two cores)" >&2
	flags="-s -w"
	for package in k8s.io/component-base/version k8s.io/client-go/pkg/version; do
		flags+=" -X $package.gitVersion=v$version -X $package.gitMajor=${series%.*} -X $package.gitMinor=${series#*.}"
	done
	mkdir -p "$out.partial"
	CGO_ENABLED=0 go -C "$module" build -buildvcs=false -trimpath -gcflags all=-dwarf=false -ldflags "$flags" -o "$out.partial/" tool >&2
	mv "$out.partial" "$out"
fi
echo "$out"
