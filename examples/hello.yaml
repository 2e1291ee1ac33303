# A web server, and a client that fetches a page from it. Run it with: sudo cleat run hello.yaml
#
# The server is a sidecar: the client starts once the server's probe passes, and the server stops once the client is done.
apiVersion: v1
kind: Pod
metadata:
  name: hello
spec:
  restartPolicy: Never
  volumes:
    - name: site
      emptyDir: {}
  initContainers:
    - name: author
      image: localhost/busybox:demo
      command: [sh, -c, 'echo "Hello from the pod at $POD_IP" | tee /site/index.html']
      env:
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
      volumeMounts:
        - {name: site, mountPath: /site}
    - name: server
      image: localhost/busybox:demo
      restartPolicy: Always
      command: [sh, -c, 'trap "exit 0" TERM; httpd -f -v -p 8080 -h /site & wait']
      startupProbe:
        httpGet: {port: 8080}
        periodSeconds: 1
        failureThreshold: 30
      volumeMounts:
        - {name: site, mountPath: /site, readOnly: true}
  containers:
    - name: client
      image: localhost/busybox:demo
      command: [wget, -qO-, 'http://127.0.0.1:8080/']
