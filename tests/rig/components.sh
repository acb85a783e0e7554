# shellcheck shell=bash
# The real etcd, control plane, containerd and kubelet. Command lines are in cmd/, logs in log/.

GATES=--feature-gates=${RIG_FEATURE_GATES:-}

# await NAME CMD...: polls CMD for up to two minutes, then shows NAME's log and fails.
await() {
  local name=$1 deadline=$((SECONDS + 120))
  shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || die "$name did not become ready: $(tail -n 20 "$RIG_DIR/log/$name.log")"
    sleep 0.3
  done
}

start() {
  { printf 'exec'; printf ' %q' "$@"; echo; } >"$RIG_DIR/cmd/${1##*/}"
  restart "${1##*/}"
}

stop() {
  [[ -e $RIG_DIR/cmd/$1 ]] || die "no component named $1"
  # shellcheck disable=SC2016
  run bash -c 'cd "$0"
    if [[ -e cmd/$1.pid ]] && pid=$(<"cmd/$1.pid") && kill -KILL "$pid" 2>/dev/null; then
      while [[ -e /proc/$pid ]]; do sleep 0.05; done
    fi
    rm -f "cmd/$1.pid"' "$RIG_DIR" "$1"
}

restart() {
  stop "$1"
  # shellcheck disable=SC2016
  run bash -c 'cd "$0"
    setsid bash "cmd/$1" </dev/null >>"log/$1.log" 2>&1 &
    echo $! >"cmd/$1.pid"' "$RIG_DIR" "$1"
}

write_credentials() (
  cd "$PKI" || exit
  local req=(openssl req -x509 -days 30 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256)
  local leaf=(-CA ca.crt -CAkey ca.key -addext 'basicConstraints=critical,CA:FALSE')
  {
    "${req[@]}" -subj /CN=rig-ca -keyout ca.key -out ca.crt
    "${req[@]}" "${leaf[@]}" -subj /O=system:masters/CN=admin -keyout admin.key -out admin.crt
    "${req[@]}" "${leaf[@]}" -subj /CN=rig -keyout server.key -out server.crt -addext \
      "subjectAltName=IP:127.0.0.1,IP:$NODE_IP,IP:$API_IP,IP:$KUBELETS_API_IP,DNS:localhost,DNS:kubernetes.default.svc"
    openssl genrsa -out accounts.key 2048
  } 2>"$RIG_DIR/log/openssl.log"
  cat >"$RIG_DIR/kubeconfig" <<END
apiVersion: v1
kind: Config
current-context: rig
contexts: [{name: rig, context: {cluster: rig, user: admin}}]
clusters: [{name: rig, cluster: {server: "https://127.0.0.1:443", certificate-authority: "$PKI/ca.crt"}}]
users: [{name: admin, user: {client-certificate: "$PKI/admin.crt", client-key: "$PKI/admin.key"}}]
END
)

start_control_plane() {
  local api=() controllers='*'
  # With no kubelet, Node objects stay Ready and untainted, and endpoints stay as they are written.
  if [[ $1 != node ]]; then
    api=(--disable-admission-plugins=TaintNodesByCondition) controllers='*,-nodelifecycle,-endpoint'
  fi
  cat >"$RIG_DIR/audit.yaml" <<END
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules: [{level: Metadata, userGroups: ["system:serviceaccounts:aliquot"], verbs: [get, create, update, patch, delete]}]
END
  start etcd --data-dir "$RIG_DIR/etcd" --unsafe-no-fsync
  start kube-apiserver "$GATES" "${api[@]}" --etcd-servers=http://127.0.0.1:2379 \
    --secure-port=443 --advertise-address="$NODE_IP" --service-cluster-ip-range="$SERVICE_RANGE" \
    --tls-cert-file="$PKI/server.crt" --tls-private-key-file="$PKI/server.key" \
    --client-ca-file="$PKI/ca.crt" --authorization-mode=Node,RBAC --allow-privileged \
    --kubelet-client-certificate="$PKI/admin.crt" --kubelet-client-key="$PKI/admin.key" \
    --kubelet-preferred-address-types=InternalIP --enable-aggregator-routing \
    --audit-policy-file="$RIG_DIR/audit.yaml" --audit-log-path="$RIG_DIR/log/calls.log" \
    --service-account-issuer=https://kubernetes.default.svc \
    --service-account-{key-file,signing-key-file}="$PKI/accounts.key"
  await kube-apiserver run kubectl get --raw /readyz

  local client=("$GATES" --kubeconfig="$RIG_DIR/kubeconfig" --secure-port=0 --leader-elect=false)
  # With no kubelet, the only kube-scheduler worth running is the one from Aliquot's chart.
  if [[ $1 == node ]]; then start kube-scheduler "${client[@]}"; fi
  start kube-controller-manager "${client[@]}" --controllers="$controllers" \
    --kube-api-qps=500 --kube-api-burst=500 --flex-volume-plugin-dir="$RIG_DIR/volume-plugins" \
    --root-ca-file="$PKI/ca.crt" --service-account-private-key-file="$PKI/accounts.key"
}

start_node() {
  local image
  mkdir -p "$RIG_DIR/cni"
  cat >"$RIG_DIR/cni/10-rig.conflist" <<END
{"cniVersion": "1.0.0", "name": "rig", "plugins": [{"type": "ptp",
 "ipam": {"type": "host-local", "subnet": "$POD_RANGE", "routes": [{"dst": "$ANYWHERE"}]}}]}
END
  cat >"$RIG_DIR/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "$RIG_CNI", conf_dir = "$RIG_DIR/cni"}
$RIG_CRI
END
  cat >"$RIG_DIR/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: "$PKI/ca.crt"}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
makeIPTablesUtilChains: false
oomScoreAdj: $(</proc/self/oom_score_adj)
maxOpenFiles: $(ulimit -Hn)
resolvConf: ""
clusterDNS: [10.96.0.10]
volumePluginDir: "$RIG_DIR/volume-plugins"
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
nodeStatusUpdateFrequency: 2s
END
  run mkdir -p /run/cdi
  start containerd --config "$RIG_DIR/containerd.toml"
  await containerd run ctr version
  for image in "$RIG_IMAGES"/*.tar; do run ctr images import "$image" >/dev/null; done
  sed "s/127.0.0.1/$KUBELETS_API_HOST/" "$RIG_DIR/kubeconfig" >"$RIG_DIR/kubelet.kubeconfig"
  start kubelet --config="$RIG_DIR/kubelet.yaml" --kubeconfig="$RIG_DIR/kubelet.kubeconfig" \
    --hostname-override="$NODE" --node-ip="$NODE_IP" --root-dir="$RIG_KUBELET_ROOT" "$GATES" -v=2
  await kubelet node_is_schedulable
}

node_is_schedulable() {
  [[ $(run kubectl get node "$NODE" \
    -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}{.spec.taints}') == True ]]
}
