// Proxy stands in for the proxy mode of csi-driver-host-path, through which Kubernetes' DRA tests serve a node's
// plugin sockets from outside: it joins each connection to a unix socket with the next connection to a TCP port.
package main

import (
	"flag"
	"io"
	"log"
	"net"
	"os"
	"strings"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	socket, port := flag.String("endpoint", "", "the unix socket"), flag.String("proxy-endpoint", "", "tcp://:PORT")
	flag.Int("v", 0, "ignored")
	flag.Parse()
	outside := must(net.Listen("tcp", strings.TrimPrefix(*port, "tcp://")))
	_ = os.Remove(*socket)
	inside := must(net.Listen("unix", *socket))
	for {
		agent := must(inside.Accept())
		driver := must(outside.Accept())
		go relay(agent, driver)
		go relay(driver, agent)
	}
}

func relay(to, from net.Conn) {
	_, _ = io.Copy(to, from)
	_ = to.Close()
}
