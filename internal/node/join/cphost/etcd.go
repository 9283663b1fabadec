package cphost

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/etcdmember"
)

const (
	// etcdPatience outlasts an election, and the five seconds after one in which etcd changes no member.
	etcdPatience = 15 * time.Second
	// joinPatience is how long another host's join is waited for.
	joinPatience = 3 * time.Minute
)

// connectEtcd takes the HOST:PORTs of the API servers, beside each of which kubeadm runs a member.
func connectEtcd(root layout.Root, certificatesDir string, apiServers []string) (*etcdmember.Client, error) {
	var endpoints []string
	for _, address := range apiServers {
		host, _, _ := net.SplitHostPort(address)
		endpoints = append(endpoints, etcdmember.ClientURL(host))
	}
	if own, err := controlplane.ReadComponent(root, controlplane.EtcdManifest); err == nil {
		endpoints = append(endpoints, own.URLs("advertise-client-urls")...)
	}
	client, err := etcdmember.New(root.Path(certificatesDir), endpoints...)
	if err != nil {
		return nil, fmt.Errorf("reading the certificates for etcd: %w", err)
	}
	return client, nil
}

// retryWithMembers calls try with the current members until it succeeds, or waiting has not helped.
func retryWithMembers(ctx context.Context, client *etcdmember.Client, try func(etcdmember.Members) error) error {
	start, lastBusy := time.Now(), time.Now()
	return retry.Poll(ctx, retry.Every(500*time.Millisecond), func() error {
		members, err := client.Members(ctx)
		if err == nil {
			err = try(members)
		}
		if errors.Is(err, etcdmember.ErrBusy) {
			lastBusy = time.Now()
		}
		if time.Since(lastBusy) > etcdPatience || time.Since(start) > joinPatience {
			return retry.Permanent(err)
		}
		return err
	})
}

// PrepareEtcd leaves etcd ready for kubeadm to add this host's member, and reports each member that it
// removes for that. If an earlier run has started the member, it returns whether that one votes already.
func (n Newcomer) PrepareEtcd(ctx context.Context, apiServers []string, removed func(etcdmember.Member)) (votes bool, err error) {
	if n.External != nil {
		return false, nil
	}
	client, err := connectEtcd(n.Root, n.Dir, apiServers)
	if err != nil {
		return false, err
	}
	err = retryWithMembers(ctx, client, func(members etcdmember.Members) error {
		if n.Root.Has(controlplane.EtcdManifest) { // kubeadm writes it once it has added the member
			own, found := members.At(n.peerURL())
			if votes = found && !own.Learner; !found {
				return retry.Permanent(hint.Wrap(errors.New("the etcd member that this join added has been removed"), "run `spirelet leave`, and then join again"))
			}
			return nil
		}
		stale, err := members.MakeRoom(n.Node, n.peerURL())
		if err != nil {
			return err
		}
		for _, m := range stale {
			if err := client.Remove(ctx, members, m); err != nil {
				return err
			}
			removed(m)
		}
		return nil
	})
	return votes, err
}

// CheckMember returns an error unless this host's member, if it has one, runs and votes.
func (n Newcomer) CheckMember(ctx context.Context) error {
	if n.External != nil {
		return nil
	}
	client, err := connectEtcd(n.Root, n.Dir, nil)
	if err != nil {
		return err
	}
	members, err := client.Members(ctx)
	if own, _ := members.At(n.peerURL()); err == nil && (own.Learner || !own.Answers) {
		err = errors.New("this host's etcd member does not vote yet")
	}
	return err
}

// RemoveMember removes the member of a host that is gone, from a host that has one itself. It calls confirm first.
func RemoveMember(ctx context.Context, root layout.Root, name string, confirm func(etcdmember.Member) error) error {
	apiServer, err := controlplane.ReadComponent(root, layout.APIServerManifest)
	if err != nil || !root.Has(controlplane.EtcdManifest) {
		return hint.Wrap(errors.Join(errors.New("this host has no etcd member of kubeadm's"), err), "run this as root on a control-plane host; an external etcd needs no change")
	}
	client, err := connectEtcd(root, apiServer.CertificatesDir(), nil)
	if err != nil {
		return err
	}
	members, err := client.Members(ctx)
	if err != nil {
		return hint.Wrap(err, "without a quorum, start the other members or restore etcd from a snapshot")
	}
	gone, found := members.Named(name)
	if !found {
		return hint.Wrap(fmt.Errorf("etcd has no member %.253q", name), "its members are %v", members)
	}
	if err := checkGone(members, gone); err != nil {
		return err
	}
	if err := confirm(gone); err != nil {
		return err
	}
	return retryWithMembers(ctx, client, func(members etcdmember.Members) error {
		current, found := members.Named(fmt.Sprintf("%x", gone.ID))
		if !found {
			return nil
		}
		if err := checkGone(members, current); err != nil { // it may have returned while confirm waited
			return retry.Permanent(err)
		}
		return client.Remove(ctx, members, current)
	})
}

func checkGone(members etcdmember.Members, m etcdmember.Member) error {
	if m.Answers && !m.Learner {
		return hint.Wrap(fmt.Errorf("the etcd member %s runs", m), "run `spirelet leave` on its host, which also deletes the keys there")
	}
	return members.CheckRemoval(m)
}
