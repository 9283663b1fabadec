package yamlfile

import (
	"fmt"
	"strings"
)

// suggest names the known key that is nearest to a wrong one, or all of them
// when none is near.
func suggest(wrong string, known []string) string {
	const longestCompared = 64
	typed := strings.ToLower(wrong[:min(len(wrong), longestCompared)])
	best, bestDistance := "", len(typed)/2+1
	for _, key := range known {
		if d := editDistance(typed, strings.ToLower(key)); d < bestDistance {
			best, bestDistance = key, d
		}
	}
	if best == "" {
		return "the keys here are " + strings.Join(known, ", ")
	}
	return fmt.Sprintf("did you mean %q?", best)
}

func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
