package azure

import (
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/spirelet/spirelet/internal/protocol/azurewire"
)

const (
	// Together, at most 125 lookups in any minute: see Limits.
	lookupInterval = time.Minute / 100
	lookupBurst    = 25
	// One VM, or a pod on it, cannot use them all up.
	vmLookupInterval = time.Minute / 12
	vmLookupBurst    = 12
	// maxRemembered is ten times the largest cluster. Forgetting only costs lookups.
	maxRemembered = 50_000
)

// confirmed remembers which VMs were found where they claim to be, so that a
// rotation needs no request, and paces the lookups of the others.
type confirmed struct {
	lookups *rate.Limiter

	mu        sync.Mutex
	resources map[string]azurewire.Resource // by UUID
	limiters  map[string]*rate.Limiter      // by UUID
}

func newConfirmed() *confirmed {
	return &confirmed{
		lookups:   rate.NewLimiter(rate.Every(lookupInterval), lookupBurst),
		resources: map[string]azurewire.Resource{},
		limiters:  map[string]*rate.Limiter{},
	}
}

func (c *confirmed) has(vm azurewire.VM) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.resources[vm.UUID] == vm.Resource
}

func (c *confirmed) add(vm azurewire.VM) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.resources) >= maxRemembered {
		clear(c.resources)
	}
	c.resources[vm.UUID] = vm.Resource
}

// awaitQuota fails at once if the wait would end after ctx's deadline.
func (c *confirmed) awaitQuota(ctx context.Context, vm azurewire.VM) error {
	c.mu.Lock()
	if len(c.limiters) >= maxRemembered {
		clear(c.limiters)
	}
	own := c.limiters[vm.UUID]
	if own == nil {
		own = rate.NewLimiter(rate.Every(vmLookupInterval), vmLookupBurst)
		c.limiters[vm.UUID] = own
	}
	c.mu.Unlock()
	if err := own.Wait(ctx); err != nil {
		return err
	}
	return c.lookups.Wait(ctx)
}
