package azure

import (
	"context"
	"fmt"
	"regexp"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"

	"github.com/spirelet/spirelet/internal/base/hint"
)

var (
	// summary finds each credential's first line, a network error below it, the status and Entra's code.
	summary = regexp.MustCompile(`(?m)^\t?\w+Credential\b(?:.*server response error:\n)?.*|RESPONSE \d+|status code was \d+|AADSTS\d+`)
	jwt     = regexp.MustCompile(`eyJ[\w.-]*`)
)

// redactedCredential shortens a credential's errors. The SDK's errors quote the whole of a reply
// that it could not parse, which may hold a token.
type redactedCredential struct{ azcore.TokenCredential }

func (d redactedCredential) GetToken(ctx context.Context, options policy.TokenRequestOptions) (azcore.AccessToken, error) {
	token, err := d.TokenCredential.GetToken(ctx, options)
	if err == nil {
		return token, nil
	}
	if ctx.Err() != nil {
		return token, ctx.Err()
	}
	cause := strings.Join(strings.Fields(strings.Join(summary.FindAllString(err.Error(), -1), " ")), " ")
	return token, hint.Wrap(fmt.Errorf("signing in to Azure: %.1000q", redact(cause)),
		"give the server a managed identity, or set AZURE_TENANT_ID, AZURE_CLIENT_ID and a secret in /etc/spirelet/server.env")
}

func redact(text string) string { return jwt.ReplaceAllString(text, "[token]") }
