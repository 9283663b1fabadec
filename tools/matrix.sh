#!/usr/bin/env bash
# Usage: tools/matrix.sh [CELL...]
# Runs scenarios on other versions of Kubernetes and SPIRE, and prints a table.
# A CELL is a name below, or a pattern such as '*-1.32'. The default is all.
set -euo pipefail
cd "$(dirname "$0")/.."

# `make e2e` runs the newest Kubernetes on the pinned SPIRE, so here it shares its
# labs with the newest SPIRE. An api cell uses what the lab before it downloaded.
cells='
main-1.32   1.32.3  tools
adopt-1.32  1.32.3  tools
api-1.32    1.32.3  tools
main-1.33   1.33.4  tools
adopt-1.33  1.33.4  tools
api-1.33    1.33.4  tools
upgrade     1.33.4  tools
main-1.34   1.34.3  tools/spire-next
adopt-1.34  1.34.3  tools/spire-next
api-1.34    1.34.3  tools/spire-next
server      -       tools/spire-next'

scenario() {
	local as_root=(go test -exec "$PWD/tools/as-root.sh" -p 1 -count 1 -v -timeout 1h)
	case $1 in
	main-*) "${as_root[@]}" -tags lab,e2e -run '^TestRotation$' ./test/e2e ;;
	adopt-*) "${as_root[@]}" -tags lab,e2e -run '^TestAdoption$' ./test/e2e ;;
	upgrade) "${as_root[@]}" -tags lab,e2e -run '^TestUpgrade$' ./test/e2e ;;
	api-*) "${as_root[@]}" -tags lab -run '^TestTheCluster' ./test/server && "${as_root[@]}" -parallel 4 -tags lab ./test/cluster ;;
	server) go test -count 1 -v -timeout 1h -parallel 4 ./test/server ;;
	esac
}

[ $# -gt 0 ] || set -- '*'
chosen=()
for pattern; do
	before=${#chosen[@]}
	while read -r name versions; do
		# shellcheck disable=SC2053 # it is a pattern
		if [[ -n $name && $name == $pattern ]]; then chosen+=("$name $versions"); fi
	done <<<"$cells"
	if [ ${#chosen[@]} = "$before" ]; then
		echo "no cell matches $pattern" >&2
		echo "hint: the cells are $(cut -d' ' -f1 <<<"$cells" | xargs)" >&2
		exit 2
	fi
done

row() { printf '%-11s %-11s %-8s %-7s %s\n' "$@"; }
table=$(row cell kubernetes spire time result)
trap 'printf "\n%s\n" "$table"' EXIT
trap 'exit 130' INT
mkdir -p build/matrix
status=0
for cell in "${chosen[@]}"; do
	read -r name kubernetes module <<<"$cell"
	log=build/matrix/$name.log
	echo "$name: running, with its output in $log"
	export SPIRELET_LAB_KUBERNETES=${kubernetes#-} SPIRELET_LAB_SPIRE=$module
	SECONDS=0
	# SPIRE is built first: as the user, and outside the tests' deadlines.
	if ! { "$module/spire.sh" && scenario "$name"; } >"$log" 2>&1; then
		result="FAILED, see $log"
	elif grep -Eq '^ *--- SKIP' "$log" || ! grep -q '^--- PASS' "$log"; then
		result="SKIPPED, see $log"
	else
		result=passed
	fi
	[ "$result" = passed ] || status=1
	echo "$name: $result"
	spire=$(awk '$1 == "github.com/spiffe/spire" {print substr($2, 2)}' "$module/go.mod")
	table+=$'\n'$(row "$name" "$kubernetes" "$spire" "$((SECONDS / 60))m$((SECONDS % 60))s" "$result")
done
exit $status
