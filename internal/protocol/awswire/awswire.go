// Package awswire holds what the AWS prover and verifier must agree on: their
// messages, and the STS request that one signs and the other sends.
package awswire

import (
	"context"
	"encoding/hex"
	"errors"
	"net/http"
	"regexp"
	"strings"

	"github.com/spirelet/spirelet/pkg/attest"
)

// Evidence is the instance that a machine claims to be.
type Evidence struct {
	Account  string `json:"account"`
	Region   string `json:"region"`
	Instance string `json:"instance"`
}

// String returns the instance's cloud.ID.
func (e Evidence) String() string { return e.Account + "/" + e.Region + "/" + e.Instance }

// Check makes sure that each part is fit for a host name, an ARN and a SPIFFE ID.
func (e Evidence) Check() error {
	if err := CheckPlace(e.Account, e.Region); err != nil {
		return err
	}
	if !matches(`^i-([0-9a-f]{8}|[0-9a-f]{17})$`, e.Instance) {
		return errors.New("the instance ID is not i- and 8 or 17 hex digits")
	}
	return nil
}

// CheckPlace checks the form of an account and a region.
func CheckPlace(account, region string) error {
	if !matches(`^[0-9]{12}$`, account) {
		return errors.New("the account is not 12 digits")
	}
	if !matches(`^([a-z]{2}|us-gov)-[a-z]{1,16}-[0-9][0-9]?$`, region) {
		return errors.New("the region is not a name such as eu-west-1")
	}
	return nil
}

// matches compiles on use, so that the node's short commands do not pay for it.
func matches(pattern, text string) bool { return regexp.MustCompile(pattern).MatchString(text) }

// Partition returns the partition of a region, as ARNs name it.
func Partition(region string) string {
	switch {
	case strings.HasPrefix(region, "cn-"):
		return "aws-cn"
	case strings.HasPrefix(region, "us-gov-"):
		return "aws-us-gov"
	}
	return "aws"
}

// Host returns the public name of a service in a region.
func Host(service, region string) string {
	host := service + "." + region + ".amazonaws.com"
	if Partition(region) == "aws-cn" {
		host += ".cn"
	}
	return host
}

// Proof is the headers that signing adds to Request. The node chooses nothing else of it.
type Proof struct {
	Date          string `json:"date"`
	Token         string `json:"token"`
	Authorization string `json:"authorization"`
}

const (
	// Body is that of Request.
	Body = "Action=GetCallerIdentity&Version=2011-06-15"
	// SignedHeaders are those that a proof's signature covers.
	SignedHeaders = "content-length;content-type;host;x-amz-date;x-amz-security-token;x-spirelet-binding"
)

// Request returns the unsigned GetCallerIdentity call for a binding.
func Request(ctx context.Context, region string, binding attest.Binding) (*http.Request, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+Host("sts", region)+"/", strings.NewReader(Body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	request.Header.Set("X-Spirelet-Binding", hex.EncodeToString(binding[:]))
	return request, nil
}

// ProofOf takes the proof from a signed Request.
func ProofOf(header http.Header) Proof {
	return Proof{header.Get("X-Amz-Date"), header.Get("X-Amz-Security-Token"), header.Get("Authorization")}
}

// AddTo makes a Request the signed one again.
func (p Proof) AddTo(header http.Header) {
	header.Set("X-Amz-Date", p.Date)
	header.Set("X-Amz-Security-Token", p.Token)
	header.Set("Authorization", p.Authorization)
}
