package yamlfile

import (
	"bytes"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/text/encoding/unicode"
	v1 "k8s.io/api/core/v1"
)

func TestEveryWayOfSavingReadsTheSame(t *testing.T) {
	const clean = "a: |\n  x\n  y\nmode: 0644\nok: yes\nurl: http://h/😀\nwhen: 2024-01-02\n"
	const want = `{"a":"x\ny\n","mode":420,"ok":true,"url":"http://h/😀","when":"2024-01-02"}`
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{
		"clean":           clean,
		"CRLF":            strings.ReplaceAll(clean, "\n", "\r\n"),
		"byte-order mark": "\ufeff" + clean,
		"UTF-16":          utf16,
		"markers":         "# title\n---\n" + clean + "...\n---\n# nothing\n",
		"merge":           "<<: {ok: no, mode: 1}\n" + clean,
		"JSON":            "\ufeff\t{\r\n\t" + `"a": "x\ny\n", "mode": 420, "ok": true, "url": "http:\/\/h/\ud83d\ude00", "when": "2024-01-02"}`,
	} {
		got, err := Read("f", strings.NewReader(text))
		if err != nil || len(got) != 1 || string(got[0]) != want {
			t.Errorf("%s: got %s, %v", name, got, err)
		}
	}
}

func TestSeveralDocuments(t *testing.T) {
	got, err := Read("f", strings.NewReader("a: &x 'yes'\nb: *x\n---\n---\nc: 2\n"))
	if joined := string(bytes.Join(got, nil)); err != nil || joined != `{"a":"yes","b":"yes"}{"c":2}` {
		t.Errorf("got %s, %v", joined, err)
	}
}

func TestRefusals(t *testing.T) {
	var bomb strings.Builder
	bomb.WriteString("k0: &k0 [x]\n")
	for i := range 20 {
		fmt.Fprintf(&bomb, "k%d: &k%[1]d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*k%d,", i), 9))
	}
	long := "a: &a " + strings.Repeat("x", 1<<20)
	for name, c := range map[string]struct{ text, want string }{
		"too large":       {strings.Repeat("#", MaxBytes+1), "10 MiB"},
		"alias bomb":      {bomb.String(), "aliases"},
		"one long alias":  {long + "\nb: [" + strings.Repeat("*a,", 20) + "]", "aliases"},
		"aliased key":     {long + "\nb: [" + strings.Repeat("{*a : 1},", 20) + "]", "aliases"},
		"alias of itself": {"a: &a [*a]", "nested deeper"},
		"deep":            {strings.Repeat("[", 200) + strings.Repeat("]", 200), "nested deeper"},
		"many values":     {"[" + strings.Repeat("a,", MaxValues) + "]", "values"},
		"duplicate":       {"a: 1\nb: 2\na: 3\n", `line 3: "a" is already set on line 1`},
		"JSON duplicate":  {"{\"a\": 1,\n\"a\": 3}", `line 2: "a" is already set`},
		"tab":             {"a:\n\tb: 1\n", "line 2: found character that cannot start any token, such as a tab"},
		"Latin-1":         {"a: 1\r\n# caf\xe9 x\r\n", "line 2: this is not UTF-8"},
		"bare UTF-16":     {"a\x00:\x00", "line 1: this is not UTF-8"},
		"escape":          {"a: 1\n\n\x1b[0mb: 2\n", "line 3: remove the control character U+001B"},
		"no anchor":       {"a: 1\ntoken: *s3cret\n", "line 2: * begins an alias"},
		"no-break space":  {"a:\u00a01\nb: 2\n", "line 1 has a no-break space"},
		"C comment":       {"// note\n{\n\"a\": 1\n}\n", "line 1 is no comment"},
		"infinity":        {"a: .inf", "line 1"},
	} {
		_, err := Read("f.yaml", strings.NewReader(c.text))
		if err == nil || !strings.HasPrefix(err.Error(), "f.yaml: ") || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", name, err, c.want)
		}
	}
}

func TestPipeIsRefusedWithoutWaiting(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pipe")
	if err := syscall.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := ReadFile(path); err == nil || !strings.Contains(err.Error(), "not a regular file") {
		t.Errorf("got %v", err)
	}
}

func TestDecodeNamesTheField(t *testing.T) {
	for text, want := range map[string]string{
		`{"spec":{"containers":[{},{"resources":{"limits":{"cpu":"lots"}}}]}}`: "spec.containers[1].resources.limits.cpu: quantities",
		`{"spec":{"containers":[{"env":[{"value":1}]}]}}`:                      "spec.containers[0].env[0].value: want text",
		`{"spec":{"containers":{"name":"a"}}}`:                                 "spec.containers: want a list, got object",
		`{"spec":{"volumes":[{"emptyDir":{"sizeLimit":"1e-999999999"}}]}}`:     "spec.volumes[0].emptyDir.sizeLimit: the amount is out of range",
		`{"status":{"allocatedResources":{"cpu":"1e-999999999"}}}`:             "status.allocatedResources.cpu: the amount is out of range",
		`[1]`: "want a mapping, got array",
	} {
		if _, err := Decode([]byte(text), &v1.Pod{}); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", text, err, want)
		}
	}
	unknown, err := Decode([]byte(`{"spec":{"HostPID":true}}`), &v1.Pod{})
	if err != nil || !slices.Equal(unknown, []string{"spec.HostPID"}) {
		t.Errorf("got %v, %v", unknown, err)
	}
}

func FuzzRead(f *testing.F) {
	f.Add("a: &a [1, {b: c}]\n<<: {d: *a}\n---\n{}")
	f.Add(`{"spec": {"containers": ["\u00e9"]}}`)
	f.Fuzz(func(t *testing.T, text string) {
		documents, _ := Read("f", strings.NewReader(text))
		for _, document := range documents {
			if !json.Valid(document) {
				t.Fatalf("not JSON: %s", document)
			}
			_, _ = Decode(document, &v1.Pod{})
		}
	})
}
