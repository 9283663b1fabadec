package azure

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/runtime"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/protocol/azurewire"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

const (
	computeVersion = "2024-07-01"
	networkVersion = "2024-05-01"
	// The interfaces of a uniform scale set have an API version of their own.
	scaleSetNetworkVersion = "2018-10-01"

	maxReply = 2 << 20
	maxPages = 32
)

var (
	errNotFound = errors.New("there is no such resource")
	// Any other 404, such as a proxy's or SubscriptionNotFound, says nothing about a VM.
	notFoundCodes = []string{"NotFound", "ResourceNotFound", "ParentResourceNotFound", "ResourceGroupNotFound"}
	interfaceID   = regexp.MustCompile(`(?i)^/subscriptions/[^/]+/resourceGroups/[^/]+/providers/Microsoft\.Network/networkInterfaces/\w[^/]*$`)
)

// resourceManager reads single VMs, and never lists them: lists have the tightest quotas.
type resourceManager struct {
	endpoint *url.URL
	pipeline runtime.Pipeline
}

func newResourceManager(config cloud.Config, partition partition) (*resourceManager, error) {
	endpoint, err := url.Parse(strings.TrimSuffix(cmp.Or(config.APIEndpoint, partition.api), "/"))
	if err != nil || endpoint.Scheme != "https" || endpoint.Host == "" {
		return nil, fmt.Errorf("the apiEndpoint %q is not an https URL", config.APIEndpoint)
	}
	options := policy.ClientOptions{
		Transport: cloud.BoundedClient{Client: config.Client, Limit: maxReply},
		// A node is waiting, and will ask again. After a longer Retry-After the SDK gives up at once.
		Retry: policy.RetryOptions{MaxRetries: 2, RetryDelay: 200 * time.Millisecond, MaxRetryDelay: 5 * time.Second, TryTimeout: 15 * time.Second},
	}
	options.Cloud.ActiveDirectoryAuthorityHost = cmp.Or(config.LoginEndpoint, partition.login)
	credential, err := azidentity.NewDefaultAzureCredential(&azidentity.DefaultAzureCredentialOptions{
		ClientOptions: options,
		// Discovery would ask the public cloud about a private endpoint.
		DisableInstanceDiscovery: config.LoginEndpoint != "",
	})
	if err != nil {
		return nil, fmt.Errorf("choosing Azure credentials: %w", err)
	}
	bearer := runtime.NewBearerTokenPolicy(redactedCredential{credential}, []string{partition.audience + "/.default"}, nil)
	return &resourceManager{endpoint, runtime.NewPipeline("spirelet", "v1", runtime.PipelineOptions{PerRetry: []policy.Policy{bearer}}, &options)}, nil
}

func (m *resourceManager) machine(ctx context.Context, r azurewire.Resource) (machine, error) {
	var found machine
	if err := m.get(ctx, r.Path(), "$expand=instanceView&api-version="+computeVersion, &found); err != nil {
		return machine{}, err
	}
	if err := found.check(); err != nil {
		return machine{}, fmt.Errorf("reading %s from Resource Manager: %w", r.Path(), err)
	}
	return found, nil
}

func (m *resourceManager) primaryInterface(ctx context.Context, r azurewire.Resource, vm machine) (networkInterface, error) {
	if r.ScaleSet != "" {
		all, err := m.scaleSetInterfaces(ctx, r)
		if err != nil {
			return networkInterface{}, err
		}
		return primary(all, r)
	}
	found, err := primary(vm.Properties.NetworkProfile.NetworkInterfaces, r)
	if err != nil {
		return networkInterface{}, err
	}
	if !interfaceID.MatchString(found.ID) {
		return networkInterface{}, fmt.Errorf("%s has the malformed interface ID %.300q", r.Path(), found.ID)
	}
	var whole networkInterface
	if err := m.get(ctx, found.ID, "api-version="+networkVersion, &whole); err != nil {
		return networkInterface{}, err
	}
	return primary([]networkInterface{whole}, r)
}

func (m *resourceManager) scaleSetInterfaces(ctx context.Context, r azurewire.Resource) ([]networkInterface, error) {
	var all []networkInterface
	path, query := r.Path()+"/networkInterfaces", "api-version="+scaleSetNetworkVersion
	for range maxPages {
		var page struct {
			Value    []networkInterface `json:"value"`
			NextLink string             `json:"nextLink"`
		}
		if err := m.get(ctx, path, query, &page); err != nil {
			return nil, err
		}
		all = append(all, page.Value...)
		if page.NextLink == "" {
			return all, nil
		}
		// Only the query is taken. Behind a private endpoint the link names the
		// public host, and the token must go to no other host anyway.
		next, err := url.Parse(page.NextLink)
		if err != nil {
			return nil, fmt.Errorf("reading %s from Resource Manager: the link to the next page is malformed", path)
		}
		query = next.RawQuery
	}
	return nil, fmt.Errorf("reading %s from Resource Manager: there are more than %d pages", path, maxPages)
}

func (m *resourceManager) get(ctx context.Context, path, query string, reply any) error {
	target := *m.endpoint
	target.Path, target.RawQuery = target.Path+path, query
	request, err := runtime.NewRequest(ctx, http.MethodGet, target.String())
	if err == nil {
		err = m.do(request, reply)
	}
	if err != nil {
		return fmt.Errorf("reading %s from Resource Manager: %w", path, err)
	}
	return nil
}

func (m *resourceManager) do(request *policy.Request, reply any) error {
	request.Raw().Header.Set("Accept", "application/json")
	response, err := m.pipeline.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return failure(response)
	}
	if err := json.NewDecoder(response.Body).Decode(reply); err != nil {
		return fmt.Errorf("the reply is malformed: %.100q", redact(err.Error()))
	}
	return nil
}

func failure(response *http.Response) error {
	var reply struct {
		Error struct{ Code, Message string }
	}
	_ = json.NewDecoder(response.Body).Decode(&reply) // without it there is still the status
	if response.StatusCode == http.StatusNotFound && slices.Contains(notFoundCodes, reply.Error.Code) {
		return errNotFound
	}
	err := fmt.Errorf("status %d: %.400q", response.StatusCode, redact(strings.TrimSpace(reply.Error.Code+" "+reply.Error.Message)))
	if response.StatusCode == http.StatusForbidden {
		return hint.Wrap(err, "give the server's identity the role in docs/start/azure.md on that resource group")
	}
	return err
}
