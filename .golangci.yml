version: "2"

run:
  build-tags: [lab, e2e]

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bodyclose
    - copyloopvar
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
