image:
  # The name that `make image` gives. Set yours after pushing it to a registry.
  repository: localhost/podwire
  # Empty for the chart's own version.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
  # Those that the image was built for. Pods keep off other nodes.
  architectures: [amd64]

# Found out by `helm install`. With `helm template`, set it there.
openshift: false

agent:
  # Empty for /run/containerd/containerd.sock, or on OpenShift /run/crio/crio.sock.
  # k3s has /run/k3s/containerd/containerd.sock.
  runtimeSocket: ""
  # On the node. Uninstalling leaves it there.
  dataDir: /var/lib/podwire
  # Adds SYS_ADMIN, SYS_PTRACE and DAC_READ_SEARCH. Without them, a connection that is older than the agent
  # has no process, and its record does not carry on across an upgrade. A mesh proxy's connection into a pod
  # that has made none of its own has an unconfirmed owner.
  findOlderSockets: true
  # Flags of `podwire agent`, such as {retention: 30d, range: [10.20.0.0/16=orders-db]}.
  settings: {}
  env: []
  maxUnavailable: 10%
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    # settings.max-memory, 256MiB by default, and 128Mi for queries and the history's files. Raise both together.
    limits: {memory: 448Mi}
  priorityClassName: ""
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  # Whatever this says, DaemonSets keep off Fargate and virtual nodes.
  affinity: {}
  podAnnotations: {}
  # For its ServiceAccount, such as eks.amazonaws.com/role-arn.
  accountAnnotations: {}

hub:
  replicas: 2
  # In an upgrade, the time for agents to find a new replica before the next one stops.
  minReadySeconds: 20
  # Flags of `podwire hub`.
  settings: {}
  env: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  priorityClassName: ""
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  accountAnnotations: {}

# By default the hub makes a certificate that lasts ten years.
tls:
  # A kubernetes.io/tls Secret for podwire-hub.NAMESPACE.svc, and its CA as PEM.
  secretName: ""
  ca: ""

kubectl:
  # Whoever RBAC lets view flows may reach the hub by a port-forward. So may these groups, such as those that get
  # their rights from a cloud's own authorizer.
  groups: []

metrics:
  # Opens this port on every node. Without the token, it gives only the agent's health.
  enabled: false
  # A Secret with the key `token`. If empty, the chart makes podwire-metrics.
  tokenSecret: ""
  # 0.0.0.0 where the kernel has no IPv6. The hub then needs settings.listen too.
  address: "[::]"
  port: 9474
  # A ServiceMonitor and alert rules for the Prometheus operator, with the labels that it selects by.
  serviceMonitor: false
  labels: {}

clickhouse:
  # Such as https://agent@clickhouse.example:8443/podwire. Agents write there.
  url: ""
  # A Secret with the key `password`.
  passwordSecret: ""
  # The same for the hub, which answers from there. It needs a user of its own, as the agents' must not read records.
  readerUrl: ""
  readerPasswordSecret: ""

bucket:
  # Such as s3://flows/prod. Agents copy their history there, and the hub answers from it for nodes that have left.
  url: ""
  region: ""
  # For another server than Amazon's, such as https://storage.googleapis.com.
  endpoint: ""
  # Empty for the agents' own retention.
  retention: ""
  # Secrets with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY: the agents', which need not read, and the hub's.
  # Leave them empty for a role, which agent.accountAnnotations and hub.accountAnnotations can name.
  secret: ""
  readerSecret: ""

# Agents for a Konnectivity server, which runs beside the API server.
tunnel:
  # The server's host. Its certificate must come from the cluster's CA, or give settings.ca-cert.
  server: ""
  port: 8091
  audience: system:konnectivity-server
  # Flags of `podwire tunnel agent`. They may use $(NODE_NAME) and $(NODE_IP).
  settings: {}
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  priorityClassName: ""
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  affinity: {}
  podAnnotations: {}

# For agents and the hub: Secrets to mount at /etc/podwire/NAME, for settings that name a file.
mountedSecrets: []
