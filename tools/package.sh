#!/usr/bin/env bash
# Builds the packages for one architecture into PACKAGES_DIR, or build/packages.
# The formats are deb, rpm and sbom. `make packages` and `make release` run it.
set -euo pipefail
arch=$1 version=$2 ldflags=$3
shift 3
cd "$(dirname "$0")/.."

if [ "$arch" != "$(go env GOHOSTARCH)" ]; then
	tools/system-packages.sh "crossbuild-essential-$arch"
fi
spire=$(tools/spire.sh "$arch")
nfpm=$(go -C tools/nfpm tool -n nfpm)
if [[ " $* " = *" sbom "* ]]; then
	tools/system-packages.sh jq
	cyclonedx=$(go -C tools/sbom tool -n cyclonedx-gomod)
fi

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
out=$(realpath -m "${PACKAGES_DIR:-build/packages}")
mkdir -p "$out"

GOARCH=$arch tools/programs.sh "$stage" "$ldflags"
cp -r LICENSE deploy/{systemd,examples,packaging} tools/sbom/merge.jq "$stage"
cp -r "$spire" "$stage/spire"
for shell in bash zsh fish; do
	if [ "$arch" = "$(go env GOHOSTARCH)" ]; then
		"$stage/spirelet" completion $shell >"$stage/spirelet.$shell"
		"$stage/spirelet-server" completion $shell >"$stage/spirelet-server.$shell"
	else
		go run ./cmd/agent completion $shell >"$stage/spirelet.$shell"
		go run ./cmd/server completion $shell >"$stage/spirelet-server.$shell"
	fi
done
chmod -R u=rwX,go=rX "$stage"

# For both dpkg and rpm, 1.0.0~rc1 sorts before 1.0.0, and 1.0.0+3.gabc after it.
VERSION=$(sed -E 's/^v//; s/-([0-9]+)-g/+\1.g/; s/-dirty$/+dirty/; s/-/~/g' <<<"$version")
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export VERSION SOURCE_DATE_EPOCH ARCH=$arch
cd "$stage"

# sbom PACKAGE prints one SBOM for the package's two programs.
sbom() {
	local -A bundled=([spirelet]=spire-agent [spirelet-server]=spire-server)
	# A long package URL would name the architecture of this machine, not the program's.
	local scan=("$cyclonedx" bin -json -std -short-purls)
	{
		"${scan[@]}" -version "$version" "$1"
		"${scan[@]}" "spire/${bundled[$1]}"
	} | jq --slurp --arg package "$1" --from-file merge.jq
}

for package in spirelet spirelet-server; do
	for format in "$@"; do
		if [ "$format" = sbom ]; then
			sbom $package >"$out/${package}_${VERSION}_$arch.cdx.json"
		else
			"$nfpm" package --config "packaging/$package.yaml" --packager "$format" --target "$out"
		fi
	done
done
