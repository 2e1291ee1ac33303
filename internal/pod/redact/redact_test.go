package redact

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"pgregory.net/rapid"
)

var pod = &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Name: "main", Image: "postgres:16"}}}}

func secret(version int, value string) *v1.Secret {
	return &v1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "db", ResourceVersion: fmt.Sprint(version)}, Data: map[string][]byte{"key": []byte(value)}}
}

func TestApply(t *testing.T) {
	const long = "0123456789abcdefghijklmnopqrstuvwxyz"
	for _, c := range []struct{ value, text, want string }{
		{"hunter2", `exec: "--password=hunter2": hunter2 not found`, `exec: "--password=[secret]": [secret] not found`},
		{"hunter2\n", "said hunter2.", "said [secret]."},
		{`hun"ter2`, `exec: "hun\"ter2", "\"hun\\\"ter2\""`, `exec: "[secret]", "\"[secret]\""`},
		{"hun ter/2", "GET /hun%20ter%2F2?a=hun+ter%2F2", "GET /[secret]?a=[secret]"},
		{"hunter2", "Basic aHVudGVyMg==", "Basic [secret]=="},
		{long, "cut short: " + long[:20], "cut short: [secret]"},
		{"user: a\nkey: " + long + "\n", "bad key=" + long + "!", "bad key=[secret]!"},
		{strings.Repeat("a", 1<<20), "<" + strings.Repeat("a", 10<<10) + ">", "<[secret]>"},
		{"root", "image will run as root", "image will run as root"},
		{"postgres", `Failed to pull image "postgres:16"`, `Failed to pull image "postgres:16"`},
		{"main-password", "main-password", "[secret]"},
	} {
		if got := (Mask{}).With(secret(1, c.value)).Apply(pod, c.text); got != c.want {
			t.Errorf("got %.100q, want %q", got, c.want)
		}
	}
}

func TestEarlierVersionsStayHiddenWithinABound(t *testing.T) {
	first := Mask{}.With(secret(0, "value-0."))
	mask := first
	for version := range 100 {
		mask = mask.With(secret(version, fmt.Sprintf("value-%d.", version))).With(nil)
	}
	if got := mask.Apply(pod, "value-0. value-98. value-99."); got != "[secret] [secret] [secret]" || len(mask.secrets) != versionsKept {
		t.Errorf("got %q from %d versions", got, len(mask.secrets))
	}
	if got := first.Apply(pod, "value-0. value-1."); got != "[secret] value-1." {
		t.Errorf("With changed its receiver: %q", got)
	}
}

func TestAValueGoesAndTheRestStays(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		value := rapid.StringMatching(`[a-c"\\/é]{6,40}`).Draw(t, "value")
		before, after := rapid.StringMatching(`[#: ]{0,20}`).Draw(t, "before"), rapid.StringMatching(`[#: ]{0,20}`).Draw(t, "after")
		mask := Mask{}.With(secret(1, value))
		if got, want := mask.Apply(pod, before+value+after), before+Hidden+after; got != want {
			t.Fatalf("got %q, want %q", got, want)
		}
	})
}
