# What runs in the cluster. n1 is in zone a, and n2 in zone b. The tests put their programs into these pods.
apiVersion: apps/v1
kind: Deployment
metadata: {namespace: shop, name: cart}
spec:
  selector: {matchLabels: {app: cart}}
  template:
    metadata: {labels: {app: cart}}
    spec:
      nodeSelector: {topology.kubernetes.io/zone: a}
      containers: [{name: main, image: "lab.invalid/busybox:1"}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {namespace: shop, name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      nodeSelector: {topology.kubernetes.io/zone: b}
      containers: [{name: main, image: "lab.invalid/busybox:1"}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {namespace: shop, name: db}
spec:
  serviceName: db
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      nodeSelector: {topology.kubernetes.io/zone: b}
      containers: [{name: main, image: "lab.invalid/busybox:1"}]
---
apiVersion: v1
kind: Pod
metadata: {namespace: shop, name: meshed}
spec:
  nodeName: n1
  containers: [{name: main, image: "lab.invalid/busybox:1"}, {name: proxy, image: "lab.invalid/busybox:1"}]
---
apiVersion: v1
kind: Pod
metadata: {namespace: shop, name: neighbour}
spec: {nodeName: n1, containers: [{name: main, image: "lab.invalid/busybox:1"}]}
---
apiVersion: v1
kind: Service
metadata: {namespace: shop, name: db}
spec: {clusterIP: None, selector: {app: db}, ports: [{port: 5432}]}
---
apiVersion: v1
kind: Service
metadata: {namespace: shop, name: deserted}
spec: {clusterIP: 10.96.0.99, selector: {app: nothing}, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {namespace: shop, name: alias}
spec: {type: ExternalName, externalName: stream.shop.svc.cluster.local}
