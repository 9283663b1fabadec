package policy

import (
	"slices"

	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

// EKCertificates asks more of enrolled TPMs: that a manufacturer vouches for
// them. It admits no machine that is not enrolled.
type EKCertificates struct {
	// TrustedCAs is a file or a folder, or empty if no certificate is asked for.
	TrustedCAs string
	// ReportOnly admits the nodes that fail.
	ReportOnly bool
	// Except names nodes that need no certificate.
	Except []string
}

// Applies reports whether the node's certificate is judged.
func (c EKCertificates) Applies(node Node) bool {
	return c.TrustedCAs != "" && !slices.Contains(c.Except, node.Name)
}

func (c *EKCertificates) read(v yamlfile.Value) error {
	return v.Read(yamlfile.Fields{
		"trustedCAs": yamlfile.Scalar(&c.TrustedCAs, yamlfile.ParsePath),
		"reportOnly": yamlfile.Scalar(&c.ReportOnly, yamlfile.ParseBool),
		"except":     yamlfile.List(&c.Except, ParseName),
	}, "trustedCAs")
}
