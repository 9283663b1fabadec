package main

import (
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/cloud/aws"
	"github.com/spirelet/spirelet/internal/server/cloud/azure"
	"github.com/spirelet/spirelet/internal/server/cloud/gcp"
	"github.com/spirelet/spirelet/internal/server/verify/instance"
)

func newClouds() *instance.Clouds {
	return &instance.Clouds{Providers: map[string]func(cloud.Config) (cloud.Provider, error){
		cloud.AWS:   aws.New,
		cloud.GCP:   gcp.New,
		cloud.Azure: azure.New,
	}}
}
