# A small shop: two web servers that take their page from a ConfigMap, a stock keeper with a claim and a Secret, and a
# customer who comes once. It needs no registry: cleat makes the image from this machine's busybox.
#
#   sudo cleat run -p 8080:80 shop.yaml
#   curl localhost:8080
#
# Then change the greeting or the number of replicas, and save.
apiVersion: v1
kind: ConfigMap
metadata: {name: site}
data:
  index.html: |
    Welcome to the shop.
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - name: server
          image: localhost/busybox:demo
          command: [sh, -c, 'trap "exit 0" TERM; httpd -f -p 8080 -h /site & wait']
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {port: http}
            periodSeconds: 1
          volumeMounts:
            - {name: site, mountPath: /site}
      volumes:
        - name: site
          configMap: {name: site}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  selector: {app: web}
  ports:
    - {port: 80, targetPort: http}
---
apiVersion: v1
kind: Secret
metadata: {name: stock}
stringData:
  password: open-sesame
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: stock}
spec:
  serviceName: stock
  selector:
    matchLabels: {app: stock}
  template:
    metadata:
      labels: {app: stock}
    spec:
      securityContext: {runAsUser: 1000}
      containers:
        - name: keeper
          image: localhost/busybox:demo
          command:
            - sh
            - -c
            - |
              echo "12 anchors, delivered to $HOSTNAME" >>/data/index.html
              echo "/:clerk:$PASSWORD" >/tmp/httpd.conf
              trap "exit 0" TERM
              httpd -f -p 9000 -h /data -c /tmp/httpd.conf & wait
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: stock, key: password}
          readinessProbe:
            tcpSocket: {port: 9000}
            periodSeconds: 1
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata: {name: stock}
spec:
  clusterIP: None
  selector: {app: stock}
  ports:
    - {port: 9000}
---
apiVersion: batch/v1
kind: Job
metadata: {name: customer}
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: visit
          image: localhost/busybox:demo
          command:
            - sh
            - -c
            - |
              until wget -qO- http://web/ 2>/dev/null; do sleep 1; done
              until wget -qO- "http://clerk:$(cat /keys/password)@stock-0.stock:9000/" 2>/dev/null; do sleep 1; done
          volumeMounts:
            - {name: keys, mountPath: /keys}
      volumes:
        - name: keys
          secret: {secretName: stock}
