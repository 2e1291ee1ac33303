// Actor is the program in every container of a twin scenario. It decides nothing: it tells the test what happens to it
// over a socket in a hostPath volume, and does what it is told. The connection's end is the time of its death.
//
//	actor run        a container's main process
//	actor ask WHAT   an exec probe or hook, which passes if the test says so
//	actor hog        a child that runs out of memory
package main

import (
	"bufio"
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"
)

func main() {
	switch os.Args[1] {
	case "run":
		run()
	case "ask":
		if !ask(os.Args[2]) {
			os.Exit(1)
		}
	case "hog":
		hog()
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func call(what string) net.Conn {
	conn := must(net.Dial("unix", "/m/twins.sock"))
	fmt.Fprintln(conn, os.Getenv("TWIN"), what)
	return conn
}

func ask(what string) bool {
	conn := call(what)
	defer conn.Close()
	answer, _ := bufio.NewReader(conn).ReadString('\n')
	return answer == "pass\n"
}

func run() {
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT)
	conn := call("run")
	go func() {
		for s := range signals {
			fmt.Fprintln(conn, "signal", s.(syscall.Signal).String())
		}
	}()
	earlier := len(read("/scratch/runs"))
	_ = os.WriteFile("/scratch/runs", bytes.Repeat([]byte("x"), earlier+1), 0o644) // not every pod has the volume
	fmt.Fprintln(conn, "sees", surroundings(earlier))

	listeners := map[string]net.Listener{}
	for orders := bufio.NewScanner(conn); orders.Scan(); {
		switch order, argument, _ := strings.Cut(orders.Text(), " "); order {
		case "print":
			fmt.Println(argument)
		case "will":
			_ = os.WriteFile("/dev/termination-log", []byte(argument), 0o644) // the status shows a failure
		case "listen":
			listeners[argument] = must(net.Listen("tcp", ":"+argument))
			go serve(listeners[argument])
		case "close":
			_ = listeners[argument].Close()
		case "watch":
			go watch(conn, earlier)
		case "hog":
			hog()
		case "hog-in-child":
			_ = exec.Command("/actor", "hog").Run() // it is meant to be killed
			time.Sleep(time.Second)                 // for the runtime to hear of that
		case "exit":
			os.Exit(must(strconv.Atoi(argument)))
		}
	}
}

func read(path string) string {
	content, _ := os.ReadFile(path)
	return strings.TrimSpace(string(content))
}

func surroundings(earlierRuns int) string {
	limit, _ := strconv.ParseInt(read("/sys/fs/cgroup/memory/memory.limit_in_bytes")+read("/sys/fs/cgroup/memory.max"), 10, 64)
	if limit > 1<<40 {
		limit = 0
	}
	return fmt.Sprintf("image=%s env=%s file=%s limit=%d scratch=%d",
		os.Getenv("IMAGE"), os.Getenv("SETTING"), read("/config/setting"), limit>>20, earlierRuns)
}

func watch(conn net.Conn, earlierRuns int) {
	for told := ""; ; time.Sleep(500 * time.Millisecond) {
		if now := surroundings(earlierRuns); now != told {
			told = now
			fmt.Fprintln(conn, "sees", now)
		}
	}
}

// serve answers GET /WHAT as the test says. A TCP probe sends nothing.
func serve(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			request := make([]byte, 4096)
			n, _ := conn.Read(request)
			if words := strings.Fields(string(request[:n])); len(words) > 1 {
				status := "500 Failing"
				if ask(strings.TrimPrefix(words[1], "/")) {
					status = "200 OK"
				}
				fmt.Fprintf(conn, "HTTP/1.1 %s\r\nContent-Length: 0\r\nConnection: close\r\n\r\n", status)
			}
		}()
	}
}

// hog takes more than any scenario's limit, and yet little enough to do no harm where a limit is not enforced.
func hog() {
	runtime.KeepAlive(bytes.Repeat([]byte{1}, 128<<20))
}
