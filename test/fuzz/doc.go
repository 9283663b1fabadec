// Package fuzz holds the fuzz targets that span several packages. Related
// parsers share a target, so that a run of all of them stays short.
package fuzz
