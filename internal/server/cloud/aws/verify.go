package aws

import (
	"context"
	"encoding/json"
	"encoding/xml"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/awswire"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	maxToken    = 8 << 10
	maxSTSReply = 64 << 10
	stsTimeout  = 15 * time.Second
)

var (
	dateForm          = regexp.MustCompile(`^[0-9]{8}T[0-9]{6}Z$`)
	tokenForm         = regexp.MustCompile(`^[!-~]+$`)
	authorizationForm = regexp.MustCompile(`^AWS4-HMAC-SHA256 Credential=\w{16,128}/[0-9]{8}/([a-z0-9-]{1,32})/([a-z0-9-]{1,32})/aws4_request, ` +
		`SignedHeaders=([a-z0-9;-]{1,256}), Signature=[0-9a-f]{64}$`)
)

// Verify shows that the caller lately held the keys of the instance's identity
// role. It does not show the region, which Describe does by finding the instance there.
func (p *provider) Verify(ctx context.Context, evidence, rawProof json.RawMessage, binding attest.Binding) (cloud.ID, error) {
	var claim awswire.Evidence
	if json.Unmarshal(evidence, &claim) != nil {
		return "", &attest.Refusal{Code: wire.CodeBadEvidence, Message: "the evidence is not that of an EC2 instance"}
	}
	s, err := p.siteOf(claim)
	if err != nil {
		return "", err
	}
	var proof awswire.Proof
	if json.Unmarshal(rawProof, &proof) != nil {
		return "", badProof("the proof is not that of an EC2 instance")
	}
	if err := checkProof(proof, claim.Region); err != nil {
		return "", err
	}
	signer, err := s.whoSigned(ctx, proof, binding)
	if err != nil {
		return "", err
	}
	if err := checkSigner(signer, claim); err != nil {
		return "", err
	}
	return cloud.ID(claim.String()), nil
}

func badProof(format string, args ...any) *attest.Refusal {
	return &attest.Refusal{Code: wire.CodeBadProof, Message: fmt.Sprintf(format, args...)}
}

func checkProof(proof awswire.Proof, region string) error {
	parts := authorizationForm.FindStringSubmatch(proof.Authorization)
	switch {
	case !dateForm.MatchString(proof.Date):
		return badProof("the proof has no valid date")
	case len(proof.Token) > maxToken || !tokenForm.MatchString(proof.Token):
		return badProof("the proof has no valid session token of at most %d bytes", maxToken)
	case parts == nil:
		return badProof("the proof has no valid SigV4 signature")
	case parts[1] != region || parts[2] != "sts":
		return badProof("the proof is not signed for STS in %s", region)
	case parts[3] != awswire.SignedHeaders:
		// STS ignores a header that is not signed, so any old signature would pass.
		return badProof("the proof does not sign exactly these headers: %s", awswire.SignedHeaders)
	}
	return nil
}

// caller is STS's answer to who signed a request.
type caller struct {
	XMLName xml.Name `xml:"GetCallerIdentityResponse"`
	ARN     []string `xml:"GetCallerIdentityResult>Arn"`
	Account []string `xml:"GetCallerIdentityResult>Account"`
}

// checkSigner accepts the identity role alone. Whoever may assume another role
// picks the session's name, but no other role can have a colon in its own.
func checkSigner(signer caller, claim awswire.Evidence) error {
	// AWS's manual writes iam where STS answers sts.
	for _, service := range []string{"sts", "iam"} {
		want := fmt.Sprintf("arn:%s:%s::%s:assumed-role/aws:ec2-instance/%s", awswire.Partition(claim.Region), service, claim.Account, claim.Instance)
		if signer.ARN[0] == want && signer.Account[0] == claim.Account {
			return nil
		}
	}
	return badProof("the proof is signed by %.200q, not by the identity role of %s", signer.ARN[0], claim)
}

// whoSigned calls STS once. After a fault the node attests again, with its own backoff.
func (s *site) whoSigned(ctx context.Context, proof awswire.Proof, binding attest.Binding) (caller, error) {
	ctx, cancel := context.WithTimeout(ctx, stsTimeout)
	defer cancel()
	request, err := awswire.Request(ctx, s.region, binding)
	if err != nil {
		return caller{}, err
	}
	proof.AddTo(request.Header)
	// A private endpoint is dialled by its own name. The Host header stays the one that was signed.
	request.URL.Host = s.stsURL.Host
	reply, body, err := cloud.Fetch(s.client, request, maxSTSReply)
	if err != nil {
		return caller{}, fmt.Errorf("asking STS: %w", err)
	}
	if reply.StatusCode != http.StatusOK {
		return caller{}, stsFailure(reply.StatusCode, body)
	}
	var signer caller
	if xml.Unmarshal(body, &signer) != nil || len(signer.ARN) != 1 || len(signer.Account) != 1 {
		return caller{}, errors.New("asking STS: the reply is not a valid GetCallerIdentityResponse")
	}
	return signer, nil
}

// stsFailure blames the node only when STS does: a 403 may also be a proxy's
// or an endpoint policy's. It never quotes STS's message, which may repeat the token.
func stsFailure(status int, body []byte) error {
	var failure struct {
		Code    string `xml:"Error>Code"`
		Message string `xml:"Error>Message"`
	}
	if xml.Unmarshal(body, &failure) != nil {
		return fmt.Errorf("asking STS: status %d", status)
	}
	if status == http.StatusForbidden || status == http.StatusBadRequest {
		switch failure.Code {
		case "SignatureDoesNotMatch", "IncompleteSignature", "InvalidClientTokenId", "ExpiredToken", "RequestExpired":
			refusal := badProof("STS rejects the proof: %s", failure.Code)
			if failure.Code == "RequestExpired" || strings.HasPrefix(failure.Message, "Signature expired") || strings.HasPrefix(failure.Message, "Signature not yet current") {
				refusal.Hint = "set the node's clock: it is more than 15 minutes off"
			}
			return refusal
		}
	}
	return fmt.Errorf("asking STS: status %d, %s", status, errorCode(failure.Code))
}
