package host

import (
	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/layout"
)

// servingChainFile lets commands see the chain that SPIRE shows to nodes. SPIRE tells only its plugins.
const servingChainFile = layout.ServerRunDir + "/serving-chain.crt"

// PublishServingChain stores the chain for ServingChain. An empty one says that it is not known.
func PublishServingChain(root layout.Root, chain certset.Set) error {
	_, err := atomicfile.Ensure(root.Path(servingChainFile), chain.PEM(), 0o600, 0o700)
	return err
}

// ServingChain returns what the attestor last published, or nothing.
func ServingChain(root layout.Root) certset.Set {
	chain, _ := certset.ReadSmall(root.Path(servingChainFile)) // absent while SPIRE is stopped
	return chain
}
