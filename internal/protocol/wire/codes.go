package wire

// The codes of refusals. They are stable, and docs/reference/errors.md explains each.
const (
	CodeBadMessage         = "bad-message"
	CodeUnsupportedVersion = "unsupported-version"
	CodeUnsupportedKind    = "unsupported-kind"
	CodeBadEvidence        = "bad-evidence"
	CodeBadProof           = "bad-proof"
	CodeNotEnrolled        = "not-enrolled"
	CodeRevoked            = "revoked"
	CodeNameTaken          = "name-taken"
	CodeNoAddress          = "no-address"
	CodeBootProfile        = "boot-profile"
	CodeEKCertificate      = "ek-certificate"
	CodeNoPool             = "no-pool"
	CodeNeedsApproval      = "needs-approval"
	CodeInstanceGone       = "instance-gone"
)

// Busy begins the text of each fault that passes once a crowd has. SPIRE carries no code for a fault.
const Busy = "the server is busy"
