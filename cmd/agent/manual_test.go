package main

import (
	"testing"

	"github.com/spirelet/spirelet/internal/testkit/doctest"
)

func TestTheManualsCommandLinesAreAccepted(t *testing.T) { doctest.CheckCalls(t, rootCommand) }
