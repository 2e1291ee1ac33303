package credential

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// world is the API server.
type world struct {
	secrets map[string]string
}

func (w *world) Secret(_ context.Context, _, name string) (*v1.Secret, error) {
	content, ok := w.secrets[name]
	if !ok {
		return nil, errors.New("not found")
	}
	return &v1.Secret{Type: v1.SecretTypeDockerConfigJson, Data: map[string][]byte{v1.DockerConfigJsonKey: []byte(content)}}, nil
}

func (*world) ServiceAccount(_ context.Context, _, name string) (*v1.ServiceAccount, error) {
	account := &v1.ServiceAccount{}
	account.Name, account.UID, account.Annotations = name, types.UID(name), map[string]string{"role": name + "-role", "other": "private"}
	return account, nil
}

func (*world) Token(_ context.Context, pod *v1.Pod, audience string, _ *int64) (string, time.Time, error) {
	return "token-for-" + audience + "-" + pod.Name, time.Time{}, nil
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func users(credentials []Credential) string {
	var names []string
	for _, c := range credentials {
		names = append(names, c.Username)
	}
	return strings.Join(names, " ")
}

func TestACredentialGoesOnlyToItsOwnRegistry(t *testing.T) {
	var ring keyring
	for _, address := range []string{"r.example", "https://r.example/v2/team", "*.r.example", "r.example:5000", "https://index.docker.io/v1/", "[fd00::1]:5000"} {
		ring.add(address, Credential{Login: Login{Username: address}})
	}
	for repository, want := range map[string]string{
		"r.example/team/app":        "https://r.example/v2/team r.example",
		"r.example/other":           "r.example",
		"r.example:5000/team/app":   "r.example:5000",
		"eu.r.example/app":          "*.r.example",
		"[fd00::1]:5000/app":        "[fd00::1]:5000",
		"docker.io/library/busybox": "https://index.docker.io/v1/",
		"a.eu.r.example/app":        "",
		"r.example.other/app":       "",
		"other.example/r.example":   "",
	} {
		if got := users(ring.match(repository)); got != want {
			t.Errorf("%s: got %q, want %q", repository, got, want)
		}
	}
}

func TestSecretsComeBeforeTheNodeAndBadOnesAreReportedWithoutTheirContent(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	options := Options{Root: t.TempDir(), ServiceAccountTokens: true}
	must(t, os.WriteFile(filepath.Join(options.Root, ".dockercfg"), []byte(`{"r.example": {"username": "node"}}`), 0o600))
	w := &world{secrets: map[string]string{
		"windows": "\ufeff{\r\n\"auths\": {\"r.example\": {\"auth\": \"YW5uOnA6dw==\"}}}\r\n",
		"broken":  `{"auths": {"r.example": {"password": *s3cret}}}`,
		"no-pair": `{"auths": {"r.example": {"auth": "s3cret"}}}`,
	}}
	finder, err := NewFinder(options, w)
	must(t, err)
	pod := &v1.Pod{Spec: v1.PodSpec{ImagePullSecrets: []v1.LocalObjectReference{{Name: "broken"}, {Name: "missing"}, {Name: "no-pair"}, {Name: "windows"}}}}
	outcome := finder.Find(t.Context(), pod, "r.example/app")
	found := outcome.Credentials
	if users(found) != "ann node" || found[0].Password != "p:w" || !found[0].Restricted() || found[1].Restricted() {
		t.Errorf("got %+v", found)
	}
	if told := fmt.Sprint(outcome.Failures); len(outcome.Failures) != 3 || strings.Contains(told, "s3cret") || !strings.Contains(told, ".dockerconfigjson: line 1") {
		t.Errorf("got the failures %s", told)
	}
}

// withProvider installs a plugin that appends each request to the returned file, and then runs the script.
func withProvider(t *testing.T, fields, script string) (Options, string) {
	t.Helper()
	dir := t.TempDir()
	t.Setenv("HOME", dir)
	options := Options{Root: dir, ServiceAccountTokens: true}
	options.CredentialProviderConfig, options.CredentialProviderBinDir = filepath.Join(dir, "providers.yaml"), dir
	must(t, os.WriteFile(filepath.Join(dir, "plugin"), []byte("#!/bin/sh\ncat >>\"$0.log\"\n"+script), 0o700))
	must(t, os.WriteFile(options.CredentialProviderConfig, []byte(`{apiVersion: kubelet.config.k8s.io/v1, kind: CredentialProviderConfig, providers: [{
  apiVersion: credentialprovider.kubelet.k8s.io/v1, matchImages: ["*.example"], defaultCacheDuration: 1h, `+fields+`}]}`), 0o600))
	return options, filepath.Join(dir, "plugin.log")
}

const answerScript = `echo '{"apiVersion": "credentialprovider.kubelet.k8s.io/v1", "kind": "CredentialProviderResponse",
	"cacheKeyType": "Registry", "auth": {"*.example": {"username": "'"$1$WHO"'", "password": "p"}}}'`

const tokenFields = `name: plugin, tokenAttributes: {serviceAccountTokenAudience: r, cacheType: ServiceAccount,
  requireServiceAccount: true, requiredServiceAccountAnnotationKeys: [role]}`

func TestAProvidersAnswerIsKeptForItsScope(t *testing.T) {
	options, log := withProvider(t, `name: plugin, args: ["a;b"], env: [{name: WHO, value: c}]`, answerScript)
	finder, err := NewFinder(options, &world{})
	must(t, err)
	for repository, want := range map[string]string{"a.example/x": "a;bc", "a.example/y": "a;bc", "b.example/x": "a;bc", "other.test/x": ""} {
		if got := users(finder.Find(t.Context(), &v1.Pod{}, repository).Credentials); got != want {
			t.Errorf("%s: got %q, want %q", repository, got, want)
		}
	}
	if requests, _ := os.ReadFile(log); bytes.Count(requests, []byte("\n")) != 2 {
		t.Errorf("want one run for each registry, got:\n%s", requests)
	}
}

func TestAnAnswerForOneServiceAccountIsNotGivenToAnother(t *testing.T) {
	options, log := withProvider(t, tokenFields, answerScript)
	finder, err := NewFinder(options, &world{})
	must(t, err)
	for i, account := range []string{"ann", "ann", "bob", ""} {
		pod := &v1.Pod{Spec: v1.PodSpec{ServiceAccountName: account}}
		pod.Name = fmt.Sprint(i)
		owner := ""
		for _, c := range finder.Find(t.Context(), pod, "a.example/x").Credentials {
			owner = c.Account.Name
		}
		if owner != account {
			t.Errorf("%q got the credentials of %q", account, owner)
		}
	}
	requests, _ := os.ReadFile(log)
	if got := string(requests); strings.Count(got, "\n") != 2 || strings.Contains(got, "private") ||
		!strings.Contains(got, `"serviceAccountToken":"token-for-r-2","serviceAccountAnnotations":{"role":"bob-role"}`) {
		t.Errorf("got the requests:\n%s", got)
	}
}

func TestAProviderThatIsNotForAPodHasNotFailed(t *testing.T) {
	options, log := withProvider(t, strings.Replace(tokenFields, "[role]", "[opt-in]", 1), answerScript)
	finder, err := NewFinder(options, &world{})
	must(t, err)
	warnings := captureWarnings(t)
	found := finder.Find(t.Context(), &v1.Pod{Spec: v1.PodSpec{ServiceAccountName: "ann"}}, "a.example/x")
	if _, err := os.Stat(log); err == nil || len(found.Credentials)+len(found.Failures)+warnings.Len() > 0 {
		t.Errorf("got %+v, the warnings %q, and for the plugin's log %v", found, warnings, err)
	}
}

func TestABadFileOfTheNodeIsPassedOverAndReportedOnce(t *testing.T) {
	home, root := t.TempDir(), t.TempDir()
	t.Setenv("HOME", home)
	must(t, syscall.Mkfifo(filepath.Join(root, "config.json"), 0o600))
	must(t, os.WriteFile(filepath.Join(root, ".dockercfg"), []byte("{\n\"r.example\": \x1b}"), 0o600))
	must(t, os.WriteFile(filepath.Join(home, ".dockercfg"), []byte(`{"r.example": {"username": "old"}, "r.example": {"username": "node"}}`), 0o600))
	finder, err := NewFinder(Options{Root: root}, &world{})
	must(t, err)
	warnings := captureWarnings(t)
	for range 3 {
		if got := users(finder.Find(t.Context(), &v1.Pod{}, "r.example/app").Credentials); got != "node" {
			t.Errorf("got %q", got)
		}
	}
	for _, want := range []string{root + "/config.json: not a regular file", root + "/.dockercfg: line 2"} {
		if strings.Count(warnings.String(), want) != 1 {
			t.Errorf("want %q once in %s", want, warnings)
		}
	}
}

func captureWarnings(t *testing.T) *bytes.Buffer {
	warnings, before := &bytes.Buffer{}, slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(warnings, &slog.HandlerOptions{Level: slog.LevelWarn})))
	t.Cleanup(func() { slog.SetDefault(before) })
	return warnings
}

func TestAFailingProviderLeaksNothing(t *testing.T) {
	for script, want := range map[string]string{
		`cat "$0.log" >&2; exit 3`: "exit status 3",
		`echo token-for-r-`:        "not a CredentialProviderResponse",
		`yes token-for-r-`:         "",
	} {
		options, _ := withProvider(t, tokenFields, script)
		providers, err := readProviders(options)
		must(t, err)
		_, err = providers[0].provide(t.Context(), &world{}, &v1.Pod{Spec: v1.PodSpec{ServiceAccountName: "ann"}}, "a.example/x")
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "token-for") {
			t.Errorf("%s: got %v", script, err)
		}
	}
}

func TestABadProviderIsRefusedAtStart(t *testing.T) {
	for fields, want := range map[string]string{
		"name: ../plugin":                   "providers.yaml: providers[0].name: \"../plugin\" is not",
		"name: absent":                      "no such file",
		"name: plugin, tokenAttributes: {}": "providers[0].tokenAttributes: needs",
	} {
		options, _ := withProvider(t, fields, "")
		if _, err := readProviders(options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", fields, err)
		}
	}
}

func FuzzDockerFile(f *testing.F) {
	f.Add(`{"auths": {"https://*.a:1/v1/b": {"auth": "YTpi"}}}`, "c.a:1/b")
	f.Fuzz(func(t *testing.T, content, repository string) {
		var ring keyring
		if err := ring.addDockerFile("f", []byte(content), false, nil); err != nil && !errors.Is(err, errMalformed) {
			t.Errorf("this error may quote a secret: %v", err)
		}
		ring.match(repository)
	})
}
