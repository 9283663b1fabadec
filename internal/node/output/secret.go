package output

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/sink"
)

const (
	// secretPoll is how often an unchanged Secret is read.
	secretPoll    = 30 * time.Second
	secretTimeout = 30 * time.Second
	// conflictTries is how often one round starts over because somebody else wrote first.
	conflictTries = 8
	conflictPause = 200 * time.Millisecond
	// maxRepairs stops the daemon and another program from overwriting each other for ever.
	maxRepairs = 3
)

// secret is the target of an output that is a Secret.
type secret struct {
	root   layout.Root
	output config.Output

	// content is the digest of what the last round had to publish. The rest is about that content.
	content string
	// published is set once the Secret has held the content. repairs counts the writes since, except those after a deletion.
	published bool
	repairs   int
	// next is when to ask the API server again, until when put repeats last and lastErr.
	next    time.Time
	last    outcome
	lastErr error
	backoff retry.Backoff
}

func (s *secret) put(ctx context.Context, c content, installed sink.Installed) (outcome, error) {
	if current := digest("", c.files); current != s.content {
		*s = secret{root: s.root, output: s.output, content: current, backoff: retry.Backoff{First: time.Second, Max: secretPoll, Jitter: 0.25}}
	}
	if time.Now().Before(s.next) {
		return s.last, s.lastErr
	}
	result, err := s.publish(ctx, c, installed)
	s.last, s.lastErr, s.next = result, err, time.Now().Add(secretPoll)
	if result == written {
		s.last = unchanged
	}
	if err != nil {
		s.next = time.Now().Add(s.backoff.NextBackOff())
	} else {
		s.backoff.Reset()
	}
	return result, err
}

// publish reads, decides and writes, and starts over if the Secret changed in between.
func (s *secret) publish(ctx context.Context, c content, installed sink.Installed) (result outcome, err error) {
	if c.expired() {
		return unchanged, hint.Wrap(errors.New("a certificate of the set has expired, so none is published"), seeStatus)
	}
	ctx, cancel := context.WithTimeout(ctx, secretTimeout)
	defer cancel()
	api, err := s.connect(installed)
	if err != nil {
		return unchanged, err
	}
	defer api.Close()
	for range conflictTries {
		var raced bool
		if result, raced, err = s.attempt(ctx, api, c, installed.State.Node); !raced {
			break
		}
		retry.Sleep(ctx, rand.N(conflictPause)) // if ctx has ended, the next attempt says so
	}
	if err != nil {
		err = fmt.Errorf("%s: %w", s.output.Target(), err)
	}
	if kubeapi.Code(err) == http.StatusForbidden {
		err = s.lacksRights(err)
	}
	return result, err
}

func (s *secret) attempt(ctx context.Context, api *kubeapi.Client, c content, node string) (_ outcome, raced bool, _ error) {
	object, err := api.GetSecret(ctx, s.output.Secret.Namespace, s.output.Secret.Name)
	if err != nil {
		return unchanged, false, err
	}
	set := publication{c, s.output.Identities(), node}
	result, err := set.decide(object)
	if err != nil || result != written {
		s.published = s.published || err == nil && result == unchanged
		return result, false, err
	}
	repair := s.published && object.Exists()
	if repair && s.repairs >= maxRepairs {
		return unchanged, false, hint.Wrap(errors.New("another writer keeps changing its keys, so it is left alone until the next certificate"),
			"stop the other writer, or give this output other keys; then run `spirelet config apply`")
	}
	set.apply(object)
	if err := api.PutSecret(ctx, object); err != nil {
		// For a new Secret, 404 means that there is no such namespace.
		code := kubeapi.Code(err)
		return unchanged, code == http.StatusConflict || code == http.StatusNotFound && object.Exists(), err
	}
	if s.published = true; repair {
		s.repairs++
	}
	return written, false, nil
}

// connect reads another cluster's kubeconfig again each time, as its own credential may rotate.
func (s *secret) connect(installed sink.Installed) (*kubeapi.Client, error) {
	if path := s.output.Secret.Cluster; path != "" {
		file, err := kubeconfigfile.Read(s.root.Path(path))
		if err != nil {
			return nil, err
		}
		api, err := kubeapi.FromKubeconfig(file)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		return api, nil
	}
	writer, err := grantedCredential(installed, s.output.Secret.Writer)
	if err != nil {
		return nil, err
	}
	return kubeapi.New(installed.State.APIServer, []byte(installed.State.ClusterCA), writer.TLS())
}

func (s *secret) checkRights(ctx context.Context, installed sink.Installed) error {
	api, err := s.connect(installed)
	if err != nil {
		return err
	}
	defer api.Close()
	for _, verb := range []string{"get", "create", "update"} {
		if allowed, err := api.MayUseSecret(ctx, verb, s.output.Secret.Namespace, s.output.Secret.Name); err != nil {
			return fmt.Errorf("asking for the rights to the %s: %w", s.output.Target(), err)
		} else if !allowed {
			return s.lacksRights(fmt.Errorf("its writer may not %s the %s", verb, s.output.Target()))
		}
	}
	return nil
}

func (s *secret) lacksRights(err error) error {
	return hint.Wrap(err, "bind the writer's user to a Role in %s that has create on secrets, and get and update on %s: see docs/how-to/identities.md",
		s.output.Secret.Namespace, s.output.Secret.Name)
}
