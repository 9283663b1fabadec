package server

import (
	"fmt"

	"github.com/spirelet/spirelet/pkg/attest"
)

// lifetimes returns each role's name and seconds.
func lifetimes(roles []attest.Role) (listed []string) {
	for _, role := range roles {
		listed = append(listed, fmt.Sprintf("{%s %d}", role.Name, role.LifetimeSeconds))
	}
	return listed
}
