package server

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"filippo.io/age"
	"filippo.io/age/armor"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// ageKeygen is an X25519 key in the format of `age-keygen`. It opens nothing outside this test.
const ageKeygen = "# public key: age10tqlxr26r8eaxel25rg3pswf76mcru6cxjzt7ep9z4cqd3m08dlqd3s98x\nAGE-SECRET-KEY-1L2X8DTNE6Z6EJSQLXWRTTAKLZ843P3CPY03SHUZ3ULXJ4C77YTMSF5DFXX\n"

func TestAnEncryptedBackupOpensOnlyWholeAndWithItsKey(t *testing.T) {
	t.Parallel()
	server, dir := spiretest.Start(t), t.TempDir()
	file := func(name, text string) string {
		path := filepath.Join(dir, name)
		must(t, os.WriteFile(path, []byte(text), 0o600))
		return path
	}
	revoked := enrolled(t, server, "n1", "10.0.0.1")
	revoke(server, "n1")
	key, err := age.GenerateHybridIdentity()
	must(t, err)
	second, err := age.GenerateHybridIdentity()
	must(t, err)
	keyFile, classicFile := file("key", key.String()+"\n"), file("classic", ageKeygen)

	forKeys := server.Must("backup", "-", "--recipient", second.Recipient().String(), "--recipient", key.Recipient().String())
	forClassic := server.Must("backup", "-", "--recipient", strings.Fields(ageKeygen)[3])
	forPassphrase := server.Must("backup", "-", "--passphrase-file", file("windows", "\ufefftwo words\r\n"))
	for _, text := range []string{forKeys, forClassic, forPassphrase} {
		if !strings.HasPrefix(text, "age-encryption.org/v1\n") || strings.Contains(text, spiretest.TrustDomain) {
			t.Fatalf("not encrypted: %.80q", text)
		}
	}
	var armored bytes.Buffer
	w := armor.NewWriter(&armored)
	_, err = w.Write([]byte(forClassic))
	must(t, err)
	must(t, w.Close())

	for _, flags := range [][]string{
		{file("a", forPassphrase), "--passphrase-file", file("unix", "two words")},
		{file("b", armored.String()), "--identity-file", classicFile},
		{backUp(t, server), "--identity-file", keyFile},
	} {
		if restored := spiretest.Init(t, append([]string{"--from"}, flags...)...); restored.CAHash != server.CAHash {
			t.Errorf("%v gave another root", flags)
		}
	}
	backup := file("backup", forKeys)
	revoked.at(another(t, server, backup, "--identity-file", keyFile)).refused(wire.CodeRevoked)

	changed := []byte(forKeys)
	changed[len(changed)-40] ^= 1
	empty := layout.Root(t.TempDir())
	for _, c := range []struct {
		want string
		args []string
	}{
		{"the backup is encrypted", []string{backup}},
		{"another key or passphrase", []string{backup, "--identity-file", classicFile}},
		{"another key or passphrase", []string{backup, "--passphrase-file", file("wrong", "other")}},
		{"not a complete backup", []string{file("short", forKeys[:len(forKeys)-1]), "--identity-file", keyFile}},
		{"not a complete backup", []string{file("changed", string(changed)), "--identity-file", keyFile}},
		{"work factor too large", []string{file("costly", strings.Replace(forPassphrase, " 18\n", " 21\n", 1)), "--passphrase-file", file("unix", "two words")}},
		{"cannot both be standard input", []string{"-", "--identity-file", "-"}},
	} {
		cmd := server.Command(slices.Concat(words("init --no-start --from"), c.args)...)
		cmd.Env = append(cmd.Env, "SPIRELET_TEST_ROOT="+string(empty))
		output, err := cmd.CombinedOutput()
		if written, _ := os.ReadDir(string(empty)); err == nil || !strings.Contains(string(output), c.want) || len(written) > 0 {
			t.Errorf("%v wrote %v, and said: %s", c.args, written, output)
		}
	}

	for _, flags := range [][]string{
		{"--recipient", ""}, {"--recipient", key.String()}, {"--passphrase-file", ""},
		{"--passphrase-file", file("blank", "\n")}, {"--passphrase-file", classicFile},
	} {
		output, err := server.Command(append([]string{"backup", backup}, flags...)...).CombinedOutput()
		if kept, _ := os.ReadFile(backup); err == nil || string(kept) != forKeys || !strings.Contains(string(output), flags[0]+":") || strings.Contains(string(output), key.String()) {
			t.Errorf("backup %s: %v: %s", flags[0], err, output)
		}
	}
}
