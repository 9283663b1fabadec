package clustersync

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/activity"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/testkit/promisetest"
	"github.com/spirelet/spirelet/pkg/attest"
)

const checkout = "../../../"

// oneOfEach returns a scrape with a sample of every metric.
func oneOfEach() string {
	m, counts := newMetrics("d"), newFleetCounts()
	m.lastRepair.WithLabelValues("o").Set(1)
	m.taskHealthy.WithLabelValues("t").Set(1)
	m.showGuards(denylist.List{}, map[string]driftCause{"o": contested})
	counts.add(fleet.Node{Name: "n", State: fleet.Refused, LastRefusal: &activity.Refusal{Refusal: attest.Refusal{Code: "c"}}}, fleet.RenewalOverdue)
	m.showFleet(counts, nodePlan{}, nil)
	m.showRevocations(nil)
	page := httptest.NewRecorder()
	promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{}).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	return page.Body.String()
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(checkout + path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestPromisedMetricsOfTheSyncStay(t *testing.T) {
	promisetest.Metrics(t, "spirelet-sync", oneOfEach())
}

func dashboardQueries(t *testing.T) (queries []string) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	if err := json.Unmarshal([]byte(readFile(t, "deploy/monitoring/dashboard.json")), &dashboard); err != nil {
		t.Fatal(err)
	}
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, target.Expr)
		}
	}
	if len(queries) == 0 {
		t.Fatal("the dashboard has no query")
	}
	return queries
}

// The lists of promised metrics are those that the programs serve: other tests hold them to that.
func TestTheDashboardAndTheAlertsUseOnlyOurMetricsAndTheirLabels(t *testing.T) {
	labels := map[string][]string{}
	promised := readFile(t, "test/promises/testdata/spirelet-server.metrics.txt") + readFile(t, "test/promises/testdata/spirelet-sync.metrics.txt")
	for _, match := range regexp.MustCompile(`(\w+)\{(.*)\}: (\w+)`).FindAllStringSubmatch(promised, -1) {
		if labels[match[1]] = append(strings.Split(match[2], ","), "job", "instance"); match[3] == "histogram" {
			labels[match[1]+"_bucket"] = append(labels[match[1]], "le")
		}
	}
	queries := dashboardQueries(t)
	for _, match := range regexp.MustCompile(`(?s)expr: (.*?)\n +(for|labels|keep_firing_for):`).FindAllStringSubmatch(readFile(t, "deploy/alerts/server.yaml"), -1) {
		queries = append(queries, match[1])
	}
	scrape := oneOfEach()
	for _, query := range queries {
		var inQuery []string
		for _, use := range regexp.MustCompile(`(spirelet_\w+)(\{[^}]*\})?`).FindAllStringSubmatch(query, -1) {
			has, served := labels[use[1]]
			if inQuery = append(inQuery, has...); !served {
				t.Errorf("there is no metric %s, in %s", use[1], query)
			}
			for _, matcher := range regexp.MustCompile(`(\w+)[=!~]+"([^"]*)"`).FindAllStringSubmatch(use[2], -1) {
				if !slices.Contains(has, matcher[1]) {
					t.Errorf("%s has no label %s, in %s", use[1], matcher[1], query)
				}
				for value := range strings.SplitSeq(matcher[2], "|") {
					if (matcher[1] == "state" || matcher[1] == "status") && !regexp.MustCompile(use[1]+`\{.*`+matcher[1]+`="`+value+`"`).MatchString(scrape) {
						t.Errorf("%s has no %s %s, in %s", use[1], matcher[1], value, query)
					}
				}
			}
		}
		for _, grouping := range regexp.MustCompile(`by \(([^)]*)\)`).FindAllStringSubmatch(query, -1) {
			for label := range strings.SplitSeq(grouping[1], ", ") {
				if !slices.Contains(inQuery, label) {
					t.Errorf("no metric has the label %s, in %s", label, query)
				}
			}
		}
	}
}

func TestPrometheusReadsTheScrapeConfigurationAndTheDashboardsQueries(t *testing.T) {
	cache, _ := os.UserCacheDir() // without one, promtool may still be on PATH
	promtool, err := exec.LookPath("promtool")
	if err != nil {
		promtool, err = exec.LookPath(filepath.Join(cache, "spirelet", "promtool"))
	}
	if err != nil {
		t.Skip("needs promtool: run tools/promtool.sh")
	}
	rules := "groups:\n- name: dashboard\n  rules:\n"
	for _, query := range dashboardQueries(t) {
		rules += "  - record: panel\n    expr: >-\n      " + strings.ReplaceAll(query, "$__rate_interval", "5m") + "\n"
	}
	file := filepath.Join(t.TempDir(), "rules.yaml")
	if err := os.WriteFile(file, []byte(rules), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, args := range [][]string{{"check", "rules", "--lint=none", file}, {"check", "config", checkout + "deploy/monitoring/prometheus.yaml"}} {
		if output, err := exec.Command(promtool, args...).CombinedOutput(); err != nil {
			t.Errorf("promtool %v: %v\n%s", args, err, output)
		}
	}
}
