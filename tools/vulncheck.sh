#!/usr/bin/env bash
# Usage: tools/vulncheck.sh [DATABASE]
# Runs govulncheck on the packages that the four shipped programs link. DATABASE
# is a URL. The default is the copy of Go's vulnerability database that tools/vuln pins.
set -euo pipefail
cd "$(dirname "$0")/.."
command -v jq >/dev/null || tools/system-packages.sh jq

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
database=${1:-file://$work/index}
if [ -z "${1:-}" ]; then
	go -C tools/vuln tool indexdb -out "$work/index" -vulns "$(go -C tools/vuln list -m -f '{{.Dir}}' golang.org/x/vulndb)/data/osv"
fi
govulncheck=$(go -C tools/vuln tool -n govulncheck)
scan() { "$govulncheck" -C "$1" -db "$database" -scan package -format json "${@:2}"; }
{
	scan . ./cmd/agent ./cmd/server
	scan tools github.com/spiffe/spire/cmd/spire-{agent,server}
} >"$work/report"
jq -r '.finding // empty | select(.trace[0].package) | [.osv, .trace[0].module, "fixed in", .fixed_version // "no version"] | join(" ")' "$work/report" |
	sort -u >"$work/found"

# The checkout does not choose the Go that builds it, so these do not fail.
if grep ' stdlib ' "$work/found" >&2; then
	echo "warning: $(go env GOVERSION) has the known vulnerabilities above; build a release with a newer Go" >&2
fi
if grep -v ' stdlib ' "$work/found" | grep -vwFf <(grep -o '^GO-[0-9-]*' tools/vuln/accepted.txt) >&2; then
	echo "hint: upgrade those modules, or give the reason why they cannot be reached in tools/vuln/accepted.txt" >&2
	exit 1
fi
echo "no pinned module has a known vulnerability, beyond those in tools/vuln/accepted.txt"
