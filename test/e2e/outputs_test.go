//go:build lab && e2e

package e2e

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
)

// outputReaders starts two programs that note each signal and reload, and a
// third that has the same name as one of them and other files.
const outputReaders = `
	useradd --system app
	echo 'trap "echo signal >>$1" HUP USR1; while :; do sleep 1 & wait; done' >/root/reader.sh
	systemd-run --unit reader --property 'ExecReload=/bin/sh -c "echo reload >>/root/unit"' /bin/bash /root/reader.sh /root/unit
	systemd-run /bin/bash /root/reader.sh /root/process --cert=/srv/pod/app.pem
	systemd-run /bin/bash /root/reader.sh /root/bystander --cert=/srv/pod/other.pem`

const outputsAtJoin = `outputs:
  app:
    files: {folder: '/run/odd "100%" $HOME\/app'}
    owner: app
    group: app
    mode: "0640"
    reload: {unit: reader}
`

const moreOutputs = `
  signalled: {identity: app, kubeconfig: /srv/kube/config, owner: app, reload: {unit: reader, signal: HUP}}
  pod: {identity: app, pem: /srv/pod/app.pem, reload: {process: bash, signal: USR1}}
  commanded:
    identity: app
    pem: /srv/pod/commanded.pem
    reload: {command: [/bin/sh, -c, 'echo "$1" $(grep -c /spirelet.service /proc/self/cgroup) >>/root/command', sh, '${HOME} %n']}
  secret: {identity: app, secret: {namespace: default, name: app, writer: app}}
`

const badOutputs = `
  hangs: {identity: app, pem: /srv/pod/hangs.pem, reload: {command: [/bin/sleep, "1000"], timeout: 3s}}
  fails: {identity: app, pem: /srv/pod/fails.pem, reload: {command: [/bin/sh, -c, exit 3]}}
  closed: {identity: app, pem: /srv/closed/app.pem}
  unknown: {pem: /srv/pod/unknown.pem}
  misspelt: {identity: app, pem: /srv/pod/misspelt.pem, onwer: app}
  forbidden: {identity: app, secret: {namespace: kube-system, name: app, writer: app}}
`

// TestOutputs shows what takes a real systemd: the sandbox, owners and reloads.
func TestOutputs(t *testing.T) {
	ctx, l, node := t.Context(), newLab(t), lab.Node(1)
	must(t, l.Up(ctx, lab.Cluster{Nodes: 1, TTL: time.Minute, NoJoin: true}))
	sh(t, cp, "echo 'identities: [{name: app, user: app}]' >>"+layout.PolicyFile+`
		spirelet-server enroll node1 --identity app --replace
		kubectl create role secrets --verb get,create,update --resource secrets
		kubectl create rolebinding secrets --role secrets --user app`)
	sh(t, node, outputReaders)
	must(t, node.WriteFile(ctx, layout.ConfigFile, outputsAtJoin, 0o644))
	must(t, l.Join(ctx, node))

	const oddFolder = `'/run/odd "100%" $HOME\/app'`
	shows := func(t *testing.T, script string, want ...string) {
		t.Helper()
		eventually(t, time.Minute, script, func(ctx context.Context) error {
			out, _ := node.Shell(ctx, "exec 2>&1\n"+script)
			return holds(out, want...)
		})
	}
	addOutputs := func(t *testing.T, text string) {
		t.Helper()
		must(t, node.WriteFile(ctx, "/root/more", text, 0o644))
		sh(t, node, "sed -i '/^outputs:/r /root/more' "+layout.ConfigFile)
	}

	inTurn(t, "join opens the sandbox for one folder, and the files have their owner", func(t *testing.T) {
		shows(t, "stat -L -c '%U %G %a' "+oddFolder+"/tls.key; cat /root/unit", "app app 640", "reload")
		sh(t, node, "runuser -u app -- cat "+oddFolder+"/tls.key >/dev/null")
		shFails(t, node, "runuser -u nobody -- cat "+oddFolder+"/tls.key", "Permission denied")
		shFails(t, node, "nsenter --mount --target $(systemctl show --value -p MainPID spirelet) touch /srv/x", "Read-only")
	})

	inTurn(t, "config apply writes new outputs, and each kind of reload runs", func(t *testing.T) {
		addOutputs(t, moreOutputs)
		sh(t, node, "spirelet config check; spirelet config apply")
		shows(t, "cat /root/unit", "signal")
		shows(t, "cat /root/process", "signal")
		shows(t, "cat /root/command", "${HOME} %n 0")
		sh(t, node, "test ! -e /root/bystander")
		must(t, holds(sh(t, node, "cd /; runuser -u app -- kubectl --kubeconfig /srv/kube/config get secret app"), "kubernetes.io/tls"))
	})

	inTurn(t, "bad outputs are named, and everything else rotates", func(t *testing.T) {
		addOutputs(t, badOutputs)
		shFails(t, node, "spirelet config check", "output unknown: ", "output misspelt: ", "output forbidden: ")
		shFails(t, node, "spirelet config apply", "output misspelt: ")
		sh(t, node, "systemctl restart spirelet")
		since, before := time.Now(), sh(t, node, "cat /srv/pod/hangs.pem /srv/pod/app.pem 2>&1 | sha256sum")
		shows(t, "spirelet status", "node1: ready", "output hangs: reloading: /bin/sleep did not end within 3s", "output fails: reloading: /bin/sh exited with status 3",
			"output closed: cannot write /srv/closed", "spirelet config apply", "output unknown: ", "output misspelt: ", "output forbidden: ")
		shFails(t, node, "spirelet doctor", "failed   outputs", "output hangs: ", "output forbidden: ")
		awaitRotations(t, node, identity.KubeletClient, since, 1)
		awaitRotations(t, node, "app", since, 1)
		shows(t, "cmp /srv/pod/hangs.pem "+layout.CredentialFile("app")+" && echo same", "same")
		if sh(t, node, "cat /srv/pod/hangs.pem /srv/pod/app.pem | sha256sum") == before {
			t.Error("the files did not change")
		}
		t.Log(sh(t, node, "grep VmRSS /proc/$(systemctl show --value -p MainPID spirelet)/status"))
	})

	inTurn(t, "a deleted folder comes back", func(t *testing.T) {
		sh(t, node, "rm -r "+oddFolder)
		shows(t, "stat -L -c '%U %G %a' "+oddFolder+"/tls.key", "app app 640")
		eventually(t, time.Minute, "the output is healthy", func(ctx context.Context) error { return outputHealthy(ctx, node, "app") })
	})

	inTurn(t, "leave closes the sandbox, and keeps the files", func(t *testing.T) {
		must(t, holds(sh(t, node, "spirelet leave --yes"), "Output pod is no longer renewed"))
		sh(t, node, "test ! -e "+layout.OutputsDropIn+"; test -s /srv/pod/app.pem")
	})
}

func outputHealthy(ctx context.Context, node lab.Host, name string) error {
	current, err := node.Status(ctx)
	for _, output := range current.Outputs {
		if output.Name == name && output.Problem == nil && !output.Pending {
			return nil
		}
	}
	return fmt.Errorf("%+v, %w", current.Warnings, err)
}
