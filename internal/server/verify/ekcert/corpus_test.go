package ekcert

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func corpus(t testing.TB, name string) []byte {
	t.Helper()
	dir := os.Getenv("SPIRELET_CORPUS")
	if dir == "" {
		t.Skip("SPIRELET_CORPUS does not name the folder of real evidence")
	}
	data, err := os.ReadFile(filepath.Join(dir, "tpm", name))
	check(t, err)
	return data
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func trusting(t testing.TB, files ...[]byte) *Authorities {
	t.Helper()
	a := new(Authorities)
	for _, data := range files {
		check(t, a.Add(data))
	}
	return a
}

func TestRealCertificatesYieldTheirKeysAndChainToTheirMakersAlone(t *testing.T) {
	roots, intermediates := corpus(t, "ca/bundle-roots.pem"), corpus(t, "ca/bundle-intermediates.pem")
	bundle := trusting(t, roots, intermediates)
	intel := trusting(t, corpus(t, "ca/INTEL_RT.pem"), corpus(t, "ca/INTEL_I.pem"))
	for file, want := range map[string]struct {
		hash, ekType string
		tpm          TPM
		maker, other *Authorities
	}{
		"infineon-slb9665-rsa.der": {"b9fdc5891694bbbdfdd2e2160d26a7617479edb84b9cd574e95e2fb85a9b87ab", "rsa-2048", TPM{"IFX", "SLB 9665", "id:053E"}, bundle, intel},
		"stm-rsa-padded.bin":       {"de6a6ba0564fc32ed137b2e2c97b39c741e87a3fbbb80bc9092b75b6dc8a2aab", "rsa-2048", TPM{"STM", "ST33HTPHAHB4", "id:00490004"}, bundle, intel},
		"stm-ecc.der":              {"da87f7c33d64091ea39f83a22a4ea25549f6e91b2e448251bd57fa3dfcf39560", "ecc-p256", TPM{"STM", "ST33HTPHAHB4", "id:00490004"}, bundle, intel},
		"intel-ptt.der":            {"2b7edbeb5a48e18a9f8e37625949f76847efe7f7157ec469af6964bcb8a4094a", "rsa-2048", TPM{"INTC", "SPT", "id:00020000"}, intel, bundle},
	} {
		t.Run(file, func(t *testing.T) {
			data := corpus(t, "ek/"+file)
			ek, err := Parse(data)
			check(t, err)
			if ek.Hash.Hex() != want.hash || ek.Type != want.ekType || ek.TPM != want.tpm {
				t.Errorf("got %s %s %+v", ek.Hash, ek.Type, ek.TPM)
			}
			check(t, want.maker.Verify(ek.Hash, data, nil))
			if err := want.other.Verify(ek.Hash, data, nil); !errors.Is(err, ErrUntrusted) {
				t.Errorf("under other makers' CAs: %v", err)
			}
		})
	}
}

func TestARealIntermediateFromTheNodeCompletesAChainButEndsNone(t *testing.T) {
	leaf, root, intermediate := corpus(t, "ek/intel-ptt.der"), corpus(t, "ca/INTEL_RT.pem"), corpus(t, "ca/INTEL_I.pem")
	ek, err := Parse(leaf)
	check(t, err)
	check(t, trusting(t, root).Verify(ek.Hash, leaf, intermediate))
	if err := trusting(t, root).Verify(ek.Hash, leaf, nil); !errors.Is(err, ErrUntrusted) {
		t.Errorf("without the intermediate: %v", err)
	}
	if err := trusting(t, corpus(t, "ca/bundle-roots.pem")).Verify(ek.Hash, leaf, append(intermediate, root...)); !errors.Is(err, ErrUntrusted) {
		t.Errorf("with a root that only the node names: %v", err)
	}
}

func TestARealTPM12CertificateIsRefusedAsSuch(t *testing.T) {
	if _, err := Parse(corpus(t, "ek/tpm12-nuvoton-oaep-padded.bin")); !errors.Is(err, ErrTPM12) {
		t.Errorf("got %v", err)
	}
}
