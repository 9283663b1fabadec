package main

import (
	"reflect"
	"testing"

	"github.com/spirelet/spirelet/internal/base/diagnosis"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
	"github.com/spirelet/spirelet/internal/testkit/promisetest"
)

func TestPromisedCommandsFlagsAndJSONFieldsStay(t *testing.T) {
	promisetest.Commands(t, rootCommand(), map[string]reflect.Type{
		"status --json":           reflect.TypeFor[status.Status](),
		"doctor --json":           reflect.TypeFor[diagnosis.Report](),
		"identity --json":         reflect.TypeFor[machine](),
		"identity --json (cloud)": reflect.TypeFor[hostkey.Identity](),
	})
}
