package main

import (
	"reflect"
	"testing"

	"github.com/spirelet/spirelet/internal/fleet"
	"github.com/spirelet/spirelet/internal/inspect"
	"github.com/spirelet/spirelet/internal/promisetest"
	"github.com/spirelet/spirelet/internal/rollover"
)

func TestPromisedCommandsFlagsAndJSONFieldsStay(t *testing.T) {
	promisetest.Commands(t, rootCommand(), map[string]reflect.Type{
		"nodes --json":           reflect.TypeFor[[]fleet.Node](),
		"nodes --json --pending": reflect.TypeFor[[]fleet.Stranger](),
		"ca status --json":       reflect.TypeFor[rollover.Status](),
		"inspect --json":         reflect.TypeFor[inspect.Report](),
	})
}
