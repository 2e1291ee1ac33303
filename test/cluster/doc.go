// Package cluster drives boxes from Go. Start one cluster, and run parallel subtests on it:
//
//	c := cluster.Start(t, cluster.Options{Config: "maxPods: 42"})
//	c.Run(t, cluster.Pod("job", cluster.Gate("go")+"; echo ran >>/m/job", cluster.Never)) // waits until it is Ready
//	c.Mark(t, "go")
//	c.Pods.Wait(t, "job", "has succeeded", cluster.Succeeded)
//	c.Pods.Always(t, "job", "ran once", func(p *v1.Pod) bool { return cluster.Main(p).RestartCount == 0 })
//
// Pods and Nodes record every version, so a test can say what never happened. Pods share the folder /m with the test, which
// shows what really ran, whatever the status says. Live asks the runtime, and Requests lists what the node asked of the API
// server. Each node's recording is replayed when its test ends.
//
// Tests assert order, not speed: a wait lasts two minutes. CLEAT_PATIENCE=20s shows a failure sooner.
package cluster
