package aws

import (
	"encoding/xml"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"

	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/smithy-go"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

// checkedClient hands the SDK only whole replies of a bounded size.
type checkedClient struct {
	client *http.Client
	limit  int
	// root is the XML element of a successful reply. Without this
	// check an empty reply could be read as "there are no such instances".
	root string
}

func (c checkedClient) Do(request *http.Request) (*http.Response, error) {
	reply, body, err := cloud.Fetch(c.client, request, c.limit)
	if err != nil {
		return nil, err
	}
	if reply.StatusCode < http.StatusBadRequest {
		var document struct{ XMLName xml.Name }
		if reply.StatusCode != http.StatusOK || xml.Unmarshal(body, &document) != nil || document.XMLName.Local != c.root {
			return nil, fmt.Errorf("the reply, with status %d, is not a valid %s", reply.StatusCode, c.root)
		}
	}
	return &reply, nil
}

var codeForm = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9.]{0,63}$`)

func errorCode(code string) string {
	if !codeForm.MatchString(code) {
		return "no valid error code"
	}
	return code
}

// brief reduces the SDK's error to one line, and an API's to its code: the
// message for a bad signature may repeat the request, session token included.
func brief(err error) error {
	if failure, ok := errors.AsType[smithy.APIError](err); ok {
		return errors.New("AWS answered " + errorCode(failure.ErrorCode()))
	}
	if failure, ok := errors.AsType[*awshttp.ResponseError](err); ok && failure.HTTPStatusCode() == http.StatusOK {
		cause, _, _ := strings.Cut(failure.Err.Error(), "\n")
		return fmt.Errorf("the reply has a value that is not valid: %.200s", cause)
	}
	return err
}
