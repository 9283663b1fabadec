PREFIX ?= /usr/local
DESTDIR ?=
ARCHES ?= amd64 arm64
FORMATS ?= deb rpm
# Extra flags for `go test`, such as -v or -run=Join.
TESTFLAGS ?=
# For `make fuzz`: the time for each target, a pattern for their names, and how many run at once.
FUZZTIME ?= 5m
FUZZ ?= .
JOBS ?= 1
SOAK_TIME ?= 30m
SCHEDULES ?= 10000
# For `make release`: a file with the OpenPGP secret key that signs it.
SIGNING_KEY ?=
# For `make vuln`: the URL of a vulnerability database, in place of the pinned copy.
VULNDB ?=
# With zero, `make soak` picks one and `make simulate` runs all.
SEED ?= 0

# The Kubernetes of `make e2e`, and where its upgrade starts. The other targets run a packaged one, which needs no compiling.
E2E_KUBERNETES := 1.37.2
UPGRADE_FROM := 1.36.3

ifndef VERSION
VERSION := $(shell tools/version.sh)
endif

# Every target compiles with the same settings, so they share Go's cache.
export CGO_ENABLED := 0
export GOFLAGS := -buildvcs=false -trimpath
LDFLAGS := -s -w -X github.com/spirelet/spirelet/internal/base/version.Version=$(VERSION)

# Go compiles as the user. Only what needs namespaces runs as root.
AS_ROOT := $(CURDIR)/tools/as-root.sh
LAB_TEST := go test -exec '$(AS_ROOT)' -p 1 -count 1 -v $(TESTFLAGS)
# These have tests that run the lab's API server, etcd or kubeadm on loopback.
API_SERVER_TESTS := ./test/cluster ./internal/node/controlplane ./internal/node/initcluster ./internal/node/join ./internal/node/join/cphost ./internal/server/cluster
# The short tests of test/server with an API server, which `make test` runs. `make e2e` runs all.
CLUSTER_TESTS := ^Test(TheCluster|ANameThatPassesOn|OnlyAFreshlyAttested|RevokeSays)

.PHONY: build product spire etcd setup test unit e2e vm matrix demo bench soak simulate fuzz promises lint vuln install packages release debs clean help
.NOTPARALLEL:

build: product ## Build the three programs into bin/
	go build -ldflags '$(LDFLAGS)' -o bin/spirelet-lab ./cmd/lab

product:
	tools/programs.sh bin '$(LDFLAGS)'

# SPIRE's SQLite needs a C compiler.
spire:
	@command -v gcc >/dev/null || tools/system-packages.sh gcc libc6-dev
	@tools/spire.sh >/dev/null

etcd:
	@tools/etcd.sh >/dev/null

setup: spire ## Build SPIRE, and install the packages that the unit tests need
	@tools/system-packages.sh swtpm swtpm-tools tpm2-tools git openssh-client gpg gpg-agent
	@command -v initdb >/dev/null || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || tools/system-packages.sh postgresql

unit: setup ## Run the tests that need no root
	go test -parallel 4 $(TESTFLAGS) ./...
	"$$(tools/promtool.sh)" test rules deploy/alerts/spirelet.test.yaml deploy/alerts/server.test.yaml

# test/server and test/cluster come last: they run the API server and etcd that the lab has downloaded.
test: unit etcd build debs ## Run the unit tests and the main scenarios in the lab
	$(LAB_TEST) -timeout 45m -tags lab ./test/e2e
	$(LAB_TEST) -parallel 4 -timeout 20m -tags lab -run '$(CLUSTER_TESTS)' ./test/server
	$(LAB_TEST) -parallel 4 -tags lab $(API_SERVER_TESTS)

e2e: export SPIRELET_LAB_KUBERNETES ?= $(E2E_KUBERNETES)
e2e: setup etcd build debs ## Run every scenario in the lab
	@tools/previous-release.sh >/dev/null
	@for version in $(UPGRADE_FROM) $(E2E_KUBERNETES); do tools/kubernetes.sh $$version >/dev/null || exit; done
	@tools/cloudmanager.sh >/dev/null
	$(LAB_TEST) -timeout 4h -tags lab,e2e ./test/e2e
	go -C tools/clusterapi test -count 1 $(TESTFLAGS) ./...
	$(LAB_TEST) -tags lab,e2e -run TestTheLabsCloudManager ./test/cluster
	go test -count 1 -timeout 1h -tags e2e $(TESTFLAGS) ./pkg/attest/tpm
	$(LAB_TEST) -parallel 4 -timeout 1h -tags lab,e2e ./test/server
	$(LAB_TEST) -parallel 4 -tags lab $(API_SERVER_TESTS)
	$(LAB_TEST) -tags lab,leaderelection -run TestControllersHeal ./test/cluster

vm: setup etcd build debs ## Join a QEMU guest with Secure Boot and a TPM to the lab
	$(LAB_TEST) -timeout 1h -tags lab,vm -run '^TestVM$$' ./test/e2e

matrix: setup etcd build ## Run scenarios on other versions of Kubernetes: all, or only CELLS
	@set -f; tools/matrix.sh $(CELLS)

demo: spire etcd build ## Show a node joining by its TPM, and its certificate rotating
	$(AS_ROOT) bin/spirelet-lab demo

bench: spire etcd build ## Measure all, or only ROWS, and write build/bench.json
	go run -exec '$(AS_ROOT)' ./test/bench $(ROWS)

# It counts goroutines by the programs' symbols, so they are not stripped.
soak: LDFLAGS := $(filter-out -s -w,$(LDFLAGS))
soak: spire etcd product ## Run three nodes under faults for SOAK_TIME, by the schedule of SEED
	go run -exec '$(AS_ROOT)' ./test/soak --time '$(SOAK_TIME)' --seed '$(SEED)'

simulate: ## Run the rotation loop through SCHEDULES seeded schedules, or that of SEED
	go test -count 1 -timeout 0 -v -run UnderSeededSchedules ./internal/node/rotate -args -schedules '$(SCHEDULES)' -seed '$(SEED)'

fuzz: ## Run each fuzz target for FUZZTIME
	@tools/fuzz.sh '$(FUZZTIME)' '$(FUZZ)' '$(JOBS)'

promises: spire ## Record additions to what is promised, and write the tables of commands and metrics
	SPIRELET_RECORD=1 go test -count 1 -p 1 -run ^TestPromised ./cmd/agent ./cmd/server ./internal/server/clustersync ./test/docs ./test/promises ./test/server

lint: ## Run golangci-lint, go vet and ShellCheck
	"$$(go -C tools/lint tool -n golangci-lint)" run
	go vet -tags lab,e2e,vm ./...
	go vet -tags lab,leaderelection ./test/cluster
	@command -v shellcheck >/dev/null || tools/system-packages.sh shellcheck
	shellcheck .ci/run tools/*.sh deploy/packaging/*install deploy/packaging/*remove

vuln: ## Look for known vulnerabilities in our programs and SPIRE's
	@tools/vulncheck.sh '$(VULNDB)'

install: product spire ## Install spirelet, spirelet-server and SPIRE under PREFIX
	@tools/install.sh '$(DESTDIR)$(PREFIX)'

packages: product spire ## Build deb and rpm packages for ARCHES into build/packages
	@for arch in $(ARCHES); do tools/package.sh $$arch '$(VERSION)' '$(LDFLAGS)' $(FORMATS) || exit; done

release: ## Build signed apt and yum repositories for ARCHES into build/release
	@tools/release.sh '$(SIGNING_KEY)' '$(VERSION)' '$(LDFLAGS)' $(ARCHES)

# The scenarios install these.
debs:
	$(MAKE) packages ARCHES=$$(go env GOHOSTARCH) FORMATS=deb

clean: ## Remove bin/ and build/
	rm -rf bin build

help: ## List the targets
	@sed -n 's/^\([a-z0-9]*\):.*## /\1\t/p' Makefile | expand -t 10
