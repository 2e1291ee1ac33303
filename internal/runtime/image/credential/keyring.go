package credential

import (
	"cmp"
	"path"
	"slices"
	"strings"
)

// keyring holds credentials under the patterns of Docker's configuration, such as *.example.com:5000/team.
type keyring []entry

type entry struct {
	pattern string
	Credential
}

func (k *keyring) add(address string, credential Credential) {
	address = strings.TrimPrefix(strings.TrimPrefix(address, "https://"), "http://")
	host, rest, _ := strings.Cut(address, "/")
	if strings.HasPrefix(rest, "v1/") || strings.HasPrefix(rest, "v2/") {
		rest = rest[len("v1/"):]
	}
	if rest != "" {
		host += "/" + rest
	}
	*k = append(*k, entry{host, credential})
}

// match puts the most specific pattern first. Equal patterns keep their order.
func (k keyring) match(repository string) []Credential {
	matching := slices.DeleteFunc(slices.Clone(k), func(e entry) bool { return !matches(e.pattern, repository) })
	slices.SortStableFunc(matching, func(a, b entry) int { return cmp.Compare(b.pattern, a.pattern) })
	if len(matching) == 0 && strings.HasPrefix(repository, "docker.io/") {
		// This is the name that `docker login` files Docker Hub under.
		matching = slices.DeleteFunc(slices.Clone(k), func(e entry) bool { return e.pattern != "index.docker.io" })
	}
	credentials := make([]Credential, len(matching))
	for i, e := range matching {
		credentials[i] = e.Credential
	}
	return credentials
}

// matches wants the same port, a prefix of the path, and a host whose labels each match their glob.
func matches(pattern, repository string) bool {
	wantLabels, wantPort, wantPath := split(pattern)
	labels, port, rest := split(repository)
	return port == wantPort && strings.HasPrefix(rest, wantPath) && slices.EqualFunc(wantLabels, labels, func(glob, label string) bool {
		matched, _ := path.Match(glob, label) // a malformed glob matches nothing
		return matched
	})
}

func split(address string) (labels []string, port, rest string) {
	host, rest, _ := strings.Cut(address, "/")
	if colon := strings.LastIndex(host, ":"); colon > strings.LastIndex(host, "]") {
		host, port = host[:colon], host[colon+1:]
	}
	return strings.Split(strings.Trim(host, "[]"), "."), port, rest
}
