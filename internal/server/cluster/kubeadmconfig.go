package cluster

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/protocol/verifyrequest"
)

const (
	kubeadmConfigMap = "kubeadm-config"
	kubeadmConfigKey = "ClusterConfiguration"

	// A daemon looks for a request twice a minute. Its change, with a rollback, ends within ten minutes.
	silenceTimeout = 90 * time.Second
	answerTimeout  = 12 * time.Minute
)

// ReplaceKubeadmConfig changes the stored ClusterConfiguration, and fails if its text is no longer old.
func (c *Client) ReplaceKubeadmConfig(ctx context.Context, old, next string) error {
	err := retryOnConflict(ctx, func() error {
		var stored configMap
		if _, err := find(ctx, c.system(configMaps), kubeadmConfigMap, &stored); err != nil {
			return err
		}
		if stored.Data[kubeadmConfigKey] != old {
			return hint.Wrap(errors.New("it was changed meanwhile"), "run the same command again")
		}
		return patchField(ctx, c.system(configMaps), kubeadmConfigMap, stored.Metadata.ResourceVersion, next, "data", kubeadmConfigKey)
	})
	if err != nil {
		return fmt.Errorf("writing the ConfigMap kube-system/%s: %w", kubeadmConfigMap, err)
	}
	return nil
}

// VerifyKubelets has the daemons on these control-plane hosts make their API servers verify
// kubelets, and waits for them. If it is interrupted they go on, and the next call waits again.
func (c *Client) VerifyKubelets(ctx context.Context, hosts []string, report Report) error {
	var stored configMap
	if _, err := find(ctx, c.system(configMaps), kubeadmConfigMap, &stored); err != nil {
		return err
	}
	request := stored.Metadata.Annotations[verifyrequest.Annotation]
	if request == "" {
		request = rand.Text()
		if err := annotate(ctx, c.system(configMaps), kubeadmConfigMap, verifyrequest.Annotation, &request); err != nil {
			return fmt.Errorf("asking the control-plane hosts: %w", err)
		}
	}
	failure := c.awaitAnswers(ctx, request, slices.Clone(hosts), report)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	// The request goes first: a daemon that found it without its own answer would try again.
	err := eventually(ctx, func() (string, error) {
		err := annotate(ctx, c.system(configMaps), kubeadmConfigMap, verifyrequest.Annotation, nil)
		for _, name := range hosts {
			if err == nil {
				err = ignoreNotFound(annotate(ctx, c.api.Resource(nodes), name, verifyrequest.Annotation, nil))
			}
		}
		if err != nil {
			return "the request could not be withdrawn: " + err.Error(), nil //nolint:nilerr // an API server may be restarting
		}
		return "", nil
	})
	return errors.Join(failure, err)
}

// awaitAnswers counts an API server that does not answer, and a lock that is held, as work in progress.
func (c *Client) awaitAnswers(ctx context.Context, request string, waiting []string, report Report) error {
	answered, busy := time.Now(), time.Now()
	return retry.Poll(ctx, retry.Every(time.Second), func() error {
		items, err := c.nodeMetadata(ctx, layout.ControlPlaneLabel)
		for _, node := range items {
			answer := verifyrequest.ParseAnswer(node.Annotations[verifyrequest.Annotation])
			if answer.Request != request || !slices.Contains(waiting, node.Name) {
				continue
			}
			if answer.Error != "" {
				return retry.Permanent(hint.Wrap(fmt.Errorf("%s: %.1000s", node.Name, answer.Error), "fix that, and run the same command again; `journalctl -u %s` there has more", layout.DaemonUnit))
			}
			report("the API server on %s verifies kubelets", node.Name)
			waiting, answered, busy = slices.DeleteFunc(waiting, func(name string) bool { return name == node.Name }), time.Now(), time.Now()
		}
		if len(waiting) == 0 {
			return nil
		}
		var lock configMap
		if err == nil {
			_, err = find(ctx, c.system(configMaps), layout.RestartLock, &lock)
		}
		silent := fmt.Errorf("no answer has come from %s", strings.Join(waiting, ", "))
		if holder := lock.Data[lockHolderKey]; holder != "" {
			err = fmt.Errorf("%.253s holds the restart lock", holder)
		}
		if err != nil {
			busy = time.Now()
		}
		if time.Since(busy) < silenceTimeout && time.Since(answered) < answerTimeout {
			return silent
		}
		return retry.Permanent(hint.Wrap(errors.Join(silent, err), "see `spirelet status` there; the join line there applies the setting too, and --except NAME goes ahead without a host"))
	})
}
