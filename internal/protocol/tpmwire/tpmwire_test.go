package tpmwire

import (
	"encoding/hex"
	"encoding/json"
	"slices"
	"testing"

	"github.com/google/go-tpm/tpm2"
)

// Nodes and servers of different releases must go on understanding each other.
func TestTheMessagesKeepTheirForm(t *testing.T) {
	got, err := json.Marshal(struct {
		E Evidence
		C Challenge
		P Proof
	}{
		Evidence{EK: []byte{1}, AK: []byte{2}, Bank: SHA256},
		Challenge{Credential: []byte{1}, Seed: []byte{2}, Bank: SHA384, PCRs: []int{0, 7}},
		Proof{Secret: []byte{1}, Quote: []byte{2}, Signature: []byte{3}, PCRs: map[int][]byte{7: {4}}},
	})
	want := `{"E":{"ek":"AQ==","ak":"Ag==","bank":"sha256"},` +
		`"C":{"credential":"AQ==","seed":"Ag==","bank":"sha384","pcrs":[0,7]},` +
		`"P":{"secret":"AQ==","quote":"Ag==","signature":"Aw==","pcrs":{"7":"BA=="}}}`
	if err != nil || string(got) != want {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestTheAKTemplateKeepsItsForm(t *testing.T) {
	const want = "0023" + "000b" + "00050472" + "0000" + "0010" + "0018000b" + "0003" + "0010" + "00000000"
	if got := hex.EncodeToString(tpm2.Marshal(AKTemplate())); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

// Another order would give enrolled machines another hash.
func TestEKTypesKeepTheirOrder(t *testing.T) {
	var names []string
	for _, ekType := range EKTypes() {
		found, _ := TypeOfEK(ekType.Template)
		names = append(names, found.Name)
	}
	if want := []string{"rsa-2048", "ecc-p256", "ecc-p384", "rsa-3072"}; !slices.Equal(names, want) {
		t.Errorf("got %v, want %v", names, want)
	}
}
