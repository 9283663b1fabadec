package main

import (
	"reflect"
	"testing"

	"github.com/spirelet/spirelet/internal/doctor"
	"github.com/spirelet/spirelet/internal/hostkey"
	"github.com/spirelet/spirelet/internal/promisetest"
	"github.com/spirelet/spirelet/internal/status"
)

func TestPromisedCommandsFlagsAndJSONFieldsStay(t *testing.T) {
	promisetest.Commands(t, rootCommand(), map[string]reflect.Type{
		"status --json":           reflect.TypeFor[status.Status](),
		"doctor --json":           reflect.TypeFor[doctor.Report](),
		"identity --json":         reflect.TypeFor[machine](),
		"identity --json (cloud)": reflect.TypeFor[hostkey.Identity](),
	})
}
