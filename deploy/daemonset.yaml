# Set the image and the destination, and create the secret first:
#   kubectl -n ebpfprof create secret generic ebpfprof --from-file=listen-token
apiVersion: v1
kind: Namespace
metadata:
  name: ebpfprof
  labels:
    pod-security.kubernetes.io/enforce: privileged  # the lower levels forbid hostPID
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ebpfprof
  namespace: ebpfprof
spec:
  selector:
    matchLabels: {app: ebpfprof}
  template:
    metadata:
      labels: {app: ebpfprof}
    spec:
      hostPID: true
      # Pods' names come from the node's log folders, so it needs no access to the API.
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: ebpfprof:0.1.0
          args:
            - agent
            - --all
            - --push=clickhouse://clickhouse.ebpfprof:8123
            - --listen=0.0.0.0:7070
          env:
            - name: EBPFPROF_NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: EBPFPROF_LISTEN_TOKEN
              valueFrom:
                secretKeyRef: {name: ebpfprof, key: listen-token}
            - {name: XDG_CACHE_HOME, value: /tmp}
          ports:
            - {name: http, containerPort: 7070}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 10
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 20m, memory: 150Mi}
            limits: {memory: 1Gi}  # with the kernel's buffers, which are 1 MiB for each CPU
          securityContext:
            runAsUser: 0  # Kubernetes gives capabilities to no other user
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            appArmorProfile: {type: Unconfined}  # the default hides processes outside the container
            capabilities:
              drop: [ALL]
              add:
                - BPF
                - PERFMON
                - SYSLOG
                - SYS_PTRACE
                - DAC_READ_SEARCH
                - CHECKPOINT_RESTORE
                - IPC_LOCK
                - SYS_RESOURCE  # for Linux 5.10, which counts BPF's maps as locked memory
                # For perf_event_open, under podman's and CRI-O's seccomp profiles and on Debian's and
                # Ubuntu's kernels. You may remove it with containerd and perf_event_paranoid <= 2.
                - SYS_ADMIN
          volumeMounts:
            - {name: state, mountPath: /var/lib/ebpfprof}
            - {name: temporary, mountPath: /tmp}  # for bcc, debuginfod and the cache
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: pods, mountPath: /var/log/pods, readOnly: true}
            - {name: containers, mountPath: /var/log/containers, readOnly: true}
      volumes:
        - name: state
          hostPath: {path: /var/lib/ebpfprof, type: DirectoryOrCreate}
        - name: temporary
          emptyDir: {sizeLimit: 10Gi}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: pods
          hostPath: {path: /var/log/pods, type: Directory}
        - name: containers
          hostPath: {path: /var/log/containers, type: Directory}
