package yamlfile

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"syscall"
	"unicode"
	"unicode/utf8"

	encoding "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// ReadText returns a regular file of any format, such as PEM, without its byte-order mark. Errors name the file.
func ReadText(path string) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // opening a pipe would wait for a writer
	if err != nil {
		return nil, err
	}
	defer file.Close()
	switch info, err := file.Stat(); {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s: not a regular file", path)
	case info.Size() > MaxBytes:
		return nil, fmt.Errorf("%s: %w", path, errTooLarge)
	}
	text, err := readText(file)
	return text, named(path, err)
}

func readText(r io.Reader) ([]byte, error) {
	saved, err := io.ReadAll(io.LimitReader(r, MaxBytes+1))
	if err != nil {
		return nil, err
	}
	if len(saved) > MaxBytes {
		return nil, errTooLarge
	}
	text, _, err := transform.Bytes(encoding.BOMOverride(transform.Nop), saved)
	return text, err
}

// checkCharacters gives the line of a character that YAML forbids, which the parser does not.
func checkCharacters(text []byte) error {
	for at := 0; at < len(text); {
		c, size := utf8.DecodeRune(text[at:])
		switch {
		case c == '\t', c == '\n', c == '\r', c == '\u0085':
		case c == utf8.RuneError && size == 1, c == 0:
			return fmt.Errorf("line %d: this is not UTF-8 text; save the file as UTF-8", lineAt(text, at))
		case unicode.IsControl(c), c == 0xfffe, c == 0xffff:
			return fmt.Errorf("line %d: remove the control character %U", lineAt(text, at), c)
		}
		at += size
	}
	return nil
}

func lineAt(text []byte, offset int) int {
	return 1 + max(bytes.Count(text[:offset], []byte("\n")), bytes.Count(text[:offset], []byte("\r")))
}
