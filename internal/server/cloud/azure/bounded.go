package azure

import (
	"net/http"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

// boundedClient caps replies, which the SDK would read whatever their size.
type boundedClient struct {
	client *http.Client
	limit  int
}

func (c boundedClient) Do(request *http.Request) (*http.Response, error) {
	reply, _, err := cloud.Fetch(c.client, request, c.limit)
	if err != nil {
		return nil, err
	}
	return &reply, nil
}
