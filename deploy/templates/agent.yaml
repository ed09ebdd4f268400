{{- $agent := .Values.agent }}
{{- $usual := ternary "/run/containerd/containerd.sock" "/run/crio/crio.sock" (empty (include "podwire.isOpenShift" .)) }}
{{- $runtime := $agent.runtimeSocket | default $usual | trimPrefix "unix://" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "podwire.metadata" (list . "agent") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "podwire.selector" "agent" | nindent 6 }}
  # Two agents cannot share a node's history, so the old one stops first.
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson $agent.maxUnavailable }}}
  template:
    metadata:
      labels:
        {{- include "podwire.selector" "agent" | nindent 8 }}
      annotations: {{ include "podwire.texts" $agent.podAnnotations }}
    spec:
      {{- include "podwire.placement" (list . $agent true) | nindent 6 }}
      serviceAccountName: podwire-agent
      # Conntrack and pids are the node's.
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: agent
          {{- include "podwire.container" (list . $agent) | nindent 10 }}
          args:
            - agent
            - --node-name=$(NODE_NAME)
            - --hub=https://{{ include "podwire.hubName" . }}:7443
            - --hub-ca=/run/hub/ca.crt
            - {{ printf "--cri=/run/runtime/%s" (base $runtime) | quote }}
            - --conntrack-settings=/run/netfilter
            {{- with include "podwire.clickhouse" .Values.clickhouse.url }}
            - {{ printf "--export=clickhouse+%s" . | quote }}
            {{- end }}
            {{- with (.Values.bucket).url }}
            - {{ printf "--export=%s" . | quote }}
            {{- with $.Values.bucket.retention }}
            - {{ printf "--bucket-retention=%v" . | quote }}
            {{- end }}
            {{- end }}
            {{- if .Values.metrics.enabled }}
            - --metrics-listen={{ .Values.metrics.address }}:{{ .Values.metrics.port }}
            - --metrics-token-file=/run/metrics/token
            {{- end }}
            {{- include "podwire.flags" $agent.settings | trim | nindent 12 }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- include "podwire.bucketEnv" (list . "secret") | trim | nindent 12 }}
            {{- include "podwire.env" (list .Values.clickhouse.passwordSecret $agent) | trim | nindent 12 }}
          readinessProbe:
            exec: {command: [podwire, status]}
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # Linux 5.10 charges eBPF maps to the limit on locked memory, which only SYS_RESOURCE can raise.
              add: [BPF, PERFMON, NET_ADMIN, NET_RAW, SYS_RESOURCE{{ if $agent.findOlderSockets }}, SYS_ADMIN, SYS_PTRACE, DAC_READ_SEARCH{{ end }}{{ if index $agent.settings "ident-listen" }}, NET_BIND_SERVICE{{ end }}]
            seccompProfile: {type: RuntimeDefault}
            # The runtime's own profiles forbid looking at other containers, and at its socket.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: history, mountPath: /var/lib/podwire}
            - {name: socket, mountPath: /run/podwire}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            # Containers' roots are mounted below it, and must not be held after they have gone.
            - {name: runtime, mountPath: /run/runtime, readOnly: true, mountPropagation: HostToContainer}
            # Cilium may mount this, and pin its maps, after the agent has started.
            - {name: bpffs, mountPath: /sys/fs/bpf, readOnly: true, mountPropagation: HostToContainer}
            - {name: netfilter, mountPath: /run/netfilter}
            - {name: hub-ca, mountPath: /run/hub, readOnly: true}
            {{- if .Values.metrics.enabled }}
            - {name: metrics-token, mountPath: /run/metrics, readOnly: true}
            {{- end }}
            {{- include "podwire.secretMounts" . | trim | nindent 12 }}
      volumes:
        - name: history
          hostPath: {path: {{ $agent.dataDir | quote }}, type: DirectoryOrCreate}
        - name: socket
          hostPath: {path: /run/podwire, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        # The folder, since a runtime that restarts makes a new socket.
        - name: runtime
          hostPath: {path: {{ dir $runtime | quote }}, type: Directory}
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: netfilter
          hostPath: {path: /proc/sys/net/netfilter, type: Directory}
        # With the key named, the kubelet waits for the first hub to write it.
        - name: hub-ca
          configMap: {name: podwire-hub, items: [{key: ca.crt, path: ca.crt}]}
        {{- if .Values.metrics.enabled }}
        - name: metrics-token
          secret: {secretName: {{ include "podwire.metricsSecret" . | quote }}, items: [{key: token, path: token}]}
        {{- end }}
        {{- include "podwire.secretVolumes" . | trim | nindent 8 }}
