// Package cluster holds the tests that need a real API server or etcd, and no
// node. They have the build tag lab, because the lab downloads those programs.
package cluster
