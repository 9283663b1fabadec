package main

import (
	"testing"

	"github.com/spirelet/spirelet/internal/testkit/deptest"
)

func TestTheNodesBinaryLinksNoServerCodeAndNoHeavyClient(t *testing.T) {
	const module = "github.com/spirelet/spirelet/"
	deptest.Check(t, module+"pkg/attest/tpm",
		module+"internal/server", module+"internal/lab", module+"internal/testkit", module+"pkg/kubeconfig",
		"go-attestation", "k8s.io/", "aws-sdk-go-v2/service/ec2", "cloud.google.com/go/compute/apiv1", "azure-sdk-for-go/sdk/resourcemanager")
}
