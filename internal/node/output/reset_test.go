package output_test

import (
	"os"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
)

func TestNothingIsWrittenBetweenKubeadmResetAndTheNextJoin(t *testing.T) {
	const file = layout.PKIDir + "/spirelet/app.pem"
	simulate(t, func(w *world) {
		expect := func(when string, written bool) {
			t.Helper()
			w.rotate(app)
			time.Sleep(time.Minute + time.Second)
			if w.root.Has(file) != written {
				t.Errorf("%s, written is not %t", when, written)
			}
			w.must(os.RemoveAll(w.root.Path(layout.PKIDir)))
		}
		w.write(layout.KubeletDropIn, "")
		w.write(layout.KubeletConfigFile, "")
		w.start("app: {pem: " + file + "}")
		expect("with only kubelet.conf gone", true)
		w.must(os.Remove(w.root.Path(layout.KubeletConfigFile)))
		expect("after the reset", false)
		w.write(layout.JournalFile, "")
		expect("in the next join", true)
	})
}
