package main

import (
	"reflect"
	"testing"

	"github.com/spirelet/spirelet/internal/base/diagnosis"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/inspect"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/rollover"
	"github.com/spirelet/spirelet/internal/testkit/promisetest"
)

func TestPromisedCommandsFlagsAndJSONFieldsStay(t *testing.T) {
	promisetest.Commands(t, rootCommand(), map[string]reflect.Type{
		"nodes --json":           reflect.TypeFor[[]fleet.Node](),
		"nodes --json --pending": reflect.TypeFor[[]fleet.UnenrolledCaller](),
		"doctor --json":          reflect.TypeFor[diagnosis.Report](),
		"ca status --json":       reflect.TypeFor[rollover.Status](),
		"policy diff --json":     reflect.TypeFor[policy.Diff](),
		"inspect --json":         reflect.TypeFor[inspect.Report](),
	})
}
