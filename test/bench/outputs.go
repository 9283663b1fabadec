package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
)

const grantApp = `echo 'identities: [{name: app, user: app}]' >>` + layout.PolicyFile + `
	sed -i 's/namePattern:/identities: [app], &/' ` + layout.PolicyFile + `
	kubectl create role secrets --verb get,create,update --resource secrets
	kubectl create rolebinding secrets --role secrets --user app`

const outputs = `
outputs:
  app: {files: {folder: /srv/app}, owner: nobody, reload: {command: [/bin/true]}}
  kubeconfig: {identity: app, kubeconfig: /srv/app/kubeconfig}
  secret: {identity: app, secret: {namespace: default, name: %s, writer: app}}
`

// addOutputs gives each host a named identity that goes to files, with a reload, and to a Secret.
func addOutputs(ctx context.Context, vms, metal []lab.Host) error {
	script := grantApp
	for _, host := range metal {
		script += "\nspirelet-server enroll " + host.String() + " --identity app --replace"
	}
	if _, err := lab.ControlPlane.Shell(ctx, script+"\nspirelet-server policy apply"); err != nil {
		return err
	}
	return lab.Each(ctx, slices.Concat(vms, metal), func(ctx context.Context, host lab.Host) error {
		_, err := host.Pipe(ctx, strings.NewReader(fmt.Sprintf(outputs, host)), "sh", "-ec",
			"cat >>"+layout.ConfigFile+"; spirelet config apply --timeout 3m")
		return err
	})
}
