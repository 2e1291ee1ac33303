package server

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// The limits of a query of the journal.
const (
	maxJournalUnits = 4
	maxJournalLines = 100_000
)

// systemLog serves the files under /var/log and, if that is enabled, queries of the journal.
func (s *Server) systemLog(w http.ResponseWriter, r *http.Request) error {
	w.Header().Set("Content-Security-Policy", "sandbox") // Pods decide what is in their logs.
	query := r.URL.Query()
	if !query.Has("query") {
		http.StripPrefix("/logs", http.FileServerFS(confined(s.systemLogs))).ServeHTTP(w, r)
		return nil
	}
	if !s.options.EnableSystemLogQuery {
		return refuse(http.StatusMethodNotAllowed, "queries are disabled by enableSystemLogQuery")
	}
	if file := query.Get("query"); strings.Contains(file, "/") {
		if len(query) > 1 || len(query["query"]) > 1 {
			return refuse(http.StatusBadRequest, "a query for a file takes no other parameter")
		}
		http.ServeFileFS(w, r, confined(s.systemLogs), strings.TrimPrefix(filepath.Clean("/"+file), "/"))
		return nil
	}
	arguments, err := journalArguments(query)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(r.Context(), requestTimeout)
	defer cancel()
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	out := &flushWriter{w: w}
	journal := exec.CommandContext(ctx, "journalctl", arguments...)
	journal.Stdout, journal.Stderr = out, out
	if err := journal.Run(); err != nil && !out.began {
		return err
	}
	return nil
}

// journalArguments joins each value to its option, so that none can be taken for another option.
func journalArguments(query url.Values) ([]string, error) {
	invalid := func(name, want string) ([]string, error) {
		return nil, refuse(http.StatusBadRequest, "%s must be %s", name, want)
	}
	units := query["query"]
	if len(units) == 0 || len(units) > maxJournalUnits || slices.ContainsFunc(units, notUnitName) {
		return invalid("query", "one file, or up to "+strconv.Itoa(maxJournalUnits)+" names of services")
	}
	lines, err := strconv.Atoi(cmp.Or(query.Get("tailLines"), strconv.Itoa(maxJournalLines)))
	if err != nil || lines < 0 || lines > maxJournalLines {
		return invalid("tailLines", "between 0 and "+strconv.Itoa(maxJournalLines))
	}
	arguments := []string{"--utc", "--no-pager", "--output=short-precise", "--lines=" + strconv.Itoa(lines)}
	for _, unit := range units {
		arguments = append(arguments, "--unit="+unit)
	}
	for _, end := range []string{"since", "until"} {
		if given := query.Get(end + "Time"); given != "" {
			at, err := time.Parse(time.RFC3339, given)
			if err != nil {
				return invalid(end+"Time", "an RFC 3339 time")
			}
			arguments = append(arguments, "--"+end+"=@"+strconv.FormatInt(at.Unix(), 10))
		}
	}
	if given := query.Get("boot"); given != "" {
		boot, err := strconv.Atoi(given)
		if err != nil || boot > 0 {
			return invalid("boot", "0 for this boot, or negative for an earlier one")
		}
		arguments = append(arguments, "--boot="+strconv.Itoa(boot))
	}
	if pattern := query.Get("pattern"); pattern != "" {
		arguments = append(arguments, "--grep="+pattern)
	}
	return arguments, nil
}

func notUnitName(name string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.:@"
	return name == "" || len(name) > 255 || strings.Trim(name, allowed) != ""
}

// confined is a folder in which links work only if they stay inside it. A pod that mounts part of /var/log
// could otherwise read any file of the node.
type confined string

func (dir confined) Open(name string) (fs.File, error) {
	root, err := filepath.EvalSymlinks(string(dir))
	if err != nil {
		return nil, err
	}
	// os.Root alone would refuse absolute links, which is what those in /var/log/containers are.
	target, err := filepath.EvalSymlinks(filepath.Join(root, name))
	if err != nil {
		return nil, fs.ErrNotExist
	}
	inside, err := filepath.Rel(root, target)
	if err != nil || !filepath.IsLocal(inside) {
		return nil, fs.ErrNotExist
	}
	beneath, err := os.OpenRoot(root)
	if err != nil {
		return nil, err
	}
	defer beneath.Close()
	if info, err := beneath.Stat(inside); err != nil || !info.IsDir() && !info.Mode().IsRegular() {
		return nil, errors.Join(err, fs.ErrPermission)
	}
	return beneath.OpenFile(inside, os.O_RDONLY|unix.O_NONBLOCK, 0)
}
