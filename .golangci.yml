version: "2"

run:
  build-tags: [lab, e2e, vm]

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gocheckcompilerdirectives
    - misspell
    - nilnesserr
    - nolintlint
    - nosprintfhostport
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    # docs/design/architecture.md explains these. depguard sees direct imports only;
    # each binary's deps_test.go checks all that it links.
    depguard:
      rules:
        product:
          files: ["**/cmd/agent/**", "**/cmd/server/**", "**/pkg/**", "**/internal/node/**", "**/internal/server/**",
                  "**/internal/protocol/**", "**/internal/base/**", "!$test"]
          deny:
            - {pkg: github.com/spirelet/spirelet/internal/lab, desc: only for tests}
            - {pkg: github.com/spirelet/spirelet/internal/testkit, desc: only for tests}
        node:
          files: ["**/cmd/agent/**", "**/internal/node/**", "!$test"]
          deny:
            - {pkg: github.com/spirelet/spirelet/internal/server, desc: share it through protocol}
            - {pkg: github.com/spirelet/spirelet/pkg/kubeconfig, desc: it links client-go}
            - {pkg: k8s.io/, desc: costs memory on every node; use base/kubeapi}
            - {pkg: github.com/google/go-attestation, desc: a node verifies nothing}
        server:
          files: ["**/cmd/server/**", "**/internal/server/**", "!$test"]
          deny:
            - {pkg: github.com/spirelet/spirelet/internal/node, desc: share it through protocol}
            - {pkg: github.com/spirelet/spirelet/pkg/attest/, desc: the server proves nothing}
        shared:
          files: ["**/pkg/**", "**/internal/protocol/**", "**/internal/base/**", "!$test"]
          deny:
            - {pkg: github.com/spirelet/spirelet/internal/node, desc: shared code knows neither side}
            - {pkg: github.com/spirelet/spirelet/internal/server, desc: shared code knows neither side}
        base:
          files: ["**/internal/base/**", "!$test"]
          deny:
            - {pkg: github.com/spirelet/spirelet/internal/protocol, desc: base is the lowest layer}
            - {pkg: github.com/spirelet/spirelet/pkg, desc: base is the lowest layer}
        verifiers:
          files: ["**/internal/server/verify/**", "**/internal/server/cloud/**", "!$test"]
          deny:
            - {pkg: github.com/spirelet/spirelet/internal/server/policy, desc: verifiers return facts}
            - {pkg: github.com/spirelet/spirelet/internal/server/admit, desc: verifiers return facts}
            - {pkg: github.com/spirelet/spirelet/internal/server/registry, desc: verifiers return facts}
        decisions:
          files: ["**/internal/server/admit/**", "!$test"]
          deny:
            - {pkg: os, desc: admit does no I/O}
            - {pkg: net/http, desc: admit does no I/O}
            - {pkg: context, desc: admit does no I/O}
    errcheck:
      exclude-functions:
        # Output to a terminal has nowhere else to report.
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
    nolintlint:
      require-explanation: true
      require-specific: true
    staticcheck:
      # The QF checks are an editor's refactorings, not findings.
      checks: [all, -QF*, -ST1000, -ST1003, -ST1016, -ST1020, -ST1021, -ST1022]
  exclusions:
    rules:
      # A file that was written is closed and checked; a deferred Close only releases.
      - linters: [errcheck]
        source: '^\s*defer [\w.]+\.Close\(\)'
      # These tests build functions that edit in-memory responses, which bodyclose takes for requests.
      - linters: [bodyclose]
        path: '(cloud|attest)/(azure|gcp)/.*_test\.go'

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
