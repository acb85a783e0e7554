# shellcheck shell=bash
# Keeps the cluster apart from the machine: its own processes, network, mounts and cgroups.

started_at() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}'; }

# Prints the PID of the cluster's init. The start time guards against a recycled PID.
init_pid() {
  local pid since
  [[ -s $RIG_DIR/init.pid ]] && read -r pid since <"$RIG_DIR/init.pid" &&
    [[ $since && $(started_at "$pid") == "$since" ]] && echo "$pid"
}

has_cgroup_v2_only() { [[ $(stat -fc %T /sys/fs/cgroup) == cgroup2fs ]]; }

# Lists each hierarchy's mount and the cluster's directory in it, in the file `cgroups`.
make_cgroups() {
  local name mount type opts controllers path dir file
  name=aliquot-rig-$(cksum <<<"$RIG_DIR" | cut -d' ' -f1)
  if has_cgroup_v2_only; then
    # A v2 cgroup with processes passes on no controllers, so this one is not below the caller's.
    echo "/sys/fs/cgroup /sys/fs/cgroup/$name" >"$RIG_DIR/cgroups"
    mkdir "/sys/fs/cgroup/$name"
    pass_on_controllers /sys/fs/cgroup
    return
  fi
  # Below the caller's own, so that the caller's limits still apply.
  while read -r mount type opts; do
    while IFS=: read -r _ controllers path; do
      if [[ $type == cgroup2 ]]; then [[ -z $controllers ]]; else [[ ,$opts, == *,$controllers,* ]]; fi || continue
      dir=$mount${path%/}/$name
      echo "$mount $dir" >>"$RIG_DIR/cgroups"
      mkdir -p "$dir"
      if [[ $controllers == cpuset ]]; then
        for file in cpuset.cpus cpuset.mems; do cat "$dir/../$file" >"$dir/$file"; done
      fi
    done </proc/self/cgroup
  done < <(findmnt -rn -R -o TARGET,FSTYPE,FS-OPTIONS /sys/fs/cgroup | awk '$2 ~ /^cgroup/')
}

pass_on_controllers() { sed 's/[^ ][^ ]*/+&/g' "$1/cgroup.controllers" >"$1/cgroup.subtree_control"; }

join_cgroups() {
  local dir
  [[ -e $RIG_DIR/cgroups ]] || return 0
  while read -r _ dir; do
    if [[ -d $dir/init ]]; then dir=$dir/init; fi
    echo "$BASHPID" >"$dir/cgroup.procs"
  done <"$RIG_DIR/cgroups"
}

remove_cgroup() { [[ ! -d $1 ]] || find "$1" -depth -type d -exec rmdir {} +; }

remove_cgroups() {
  local dir
  [[ -e $RIG_DIR/cgroups ]] || return 0
  while read -r _ dir; do await init remove_cgroup "$dir"; done <"$RIG_DIR/cgroups"
}

# Runs outside, once the cluster's cgroup has become the root of its namespace.
vacate_cgroup_v2_root() {
  local dir pid pids
  read -r _ dir <"$RIG_DIR/cgroups"
  mkdir "$dir/init"
  while pids=$(<"$dir/cgroup.procs") && [[ $pids ]]; do
    for pid in $pids; do echo "$pid" >"$dir/init/cgroup.procs" || true; done
  done
  pass_on_controllers "$dir"
}

# A /sys with only what the kubelet reads, so that a simulated machine can be added to it. Only
# the cluster's own cgroups are in it, and they look like the root.
replace_sys() {
  local mount dir kept
  mkdir /run/sys
  mount -t tmpfs -o mode=755 tmpfs /run/sys
  for kept in kernel devices/system devices/virtual class/net; do
    mkdir -p "/run/sys/$kept"
    mount --bind -o ro "/sys/$kept" "/run/sys/$kept"
  done
  mkdir -p /run/sys/{block,fs/cgroup}
  if ! has_cgroup_v2_only; then
    mount -t tmpfs -o mode=755 tmpfs /run/sys/fs/cgroup
    find /sys/fs/cgroup -maxdepth 1 -type l -exec cp -P -t /run/sys/fs/cgroup {} +
  fi
  while read -r mount dir; do
    mkdir -p "/run$mount"
    mount --bind "$dir" "/run$mount"
  done <"$RIG_DIR/cgroups"
  umount -R -l /sys
  mount --move /run/sys /sys
}

# Changes to DIR stay in memory, and end with the cluster.
overlay() {
  mkdir -p "/run/overlay$1"/{upper,work,merged}
  mount -t overlay -o "lowerdir=$1,upperdir=/run/overlay$1/upper,workdir=/run/overlay$1/work" \
    overlay "/run/overlay$1/merged"
  local below
  for below in "${@:2}"; do mount --rbind "$1/$below" "/run/overlay$1/merged/$below"; done
  mount --move "/run/overlay$1/merged" "$1"
}

# Gives the kubelet and containerd a private view of everything they write to.
isolate_node() {
  local dir setting
  mount -n -t tmpfs -o mode=755 tmpfs /run
  for dir in /var/lib /var/log; do
    mkdir -p "$RIG_DIR/root$dir"
    mount --bind "$RIG_DIR/root$dir" "$dir"
  done
  replace_sys
  mount -t tmpfs -o mode=755 tmpfs /proc/driver
  # With the major number that a simulated machine's MIG instances have.
  { grep -v nvidia /proc/devices | sed '1a 511 nvidia-caps'; } >/run/devices
  mount --bind /run/devices /proc/devices
  overlay /usr
  overlay /dev pts shm
  # A developer's own GPUs and driver stay out of it.
  rm -rf /dev/{nvidia*,kfd,dri} /usr/lib*/{,*/}libnvidia-ml.so* /usr/{,local/}bin/nvidia-ctk
  if [[ -d /etc/cdi ]]; then mount -t tmpfs tmpfs /etc/cdi; fi

  # The kubelet would set these machine-wide. It is shown plain files that hold what it wants.
  mkdir /run/sysctl
  for dir in /proc/sys/{kernel,vm,fs}; do mount --bind -o ro "$dir" "$dir"; done
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    echo "${setting#*=}" >"/run/sysctl/${setting//\//.}"
    mount --bind "/run/sysctl/${setting//\//.}" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared /
}

# Copies ROOT over the node's root. Only the directories that are private may be in it.
graft() {
  local stray
  stray=$(cd "$1" && find . ! -type d | grep -Ev '^\./(dev|sys|usr|run|var/lib|proc/driver)/' || true)
  [[ -z $stray && $(<"$RIG_DIR/mode") == node ]] || die "this would write to the real machine: $stray"
  tar -C "$1" -c . | run tar -C / -x --no-overwrite-dir --keep-directory-symlink
}

# PID 1 of the cluster. When it ends, the kernel removes every process, mount and interface in it.
init() {
  local pid
  [[ $$ == 1 ]] || die "only the first process of a new namespace may do this"
  # /proc is still the machine's, and gives the PID by which the machine knows this process.
  read -r pid _ </proc/self/stat
  echo "$pid $(started_at "$pid")" >"$RIG_DIR/init.pid"
  mount -t proc proc /proc
  ip link set lo up
  ip addr add "$NODE_IP" dev lo
  ip addr add "$KUBELETS_API_IP" dev lo
  ip addr add "$API_IP" dev lo # stands in for kube-proxy, so that in-cluster clients work
  if [[ $(<"$RIG_DIR/mode") == node ]]; then isolate_node; fi
  touch "$RIG_DIR/init.ready"
  while :; do sleep 3600 & wait; done
}

start_init() {
  local flags=(--mount --net --pid --uts --ipc --fork --kill-child) parent
  if ((EUID == 0)); then flags+=(--cgroup); else flags+=(--map-root-user); fi
  (join_cgroups && exec setsid unshare "${flags[@]}" bash "$SELF" "$RIG_DIR" _init) \
    </dev/null >"$RIG_DIR/log/init.log" 2>&1 &
  parent=$!
  until [[ -e $RIG_DIR/init.ready ]]; do
    kill -0 "$parent" 2>/dev/null || die "no namespaces: $(<"$RIG_DIR/log/init.log")"
    sleep 0.05
  done
  if [[ -e $RIG_DIR/cgroups ]] && has_cgroup_v2_only; then vacate_cgroup_v2_root; fi
}

run() (
  local pid flags=(--mount --net --pid --uts --ipc)
  pid=$(init_pid) || die "no cluster runs in $RIG_DIR"
  if ((EUID == 0)); then flags+=(--cgroup); else flags+=(--user --preserve-credentials); fi
  join_cgroups
  export KUBECONFIG=$RIG_DIR/kubeconfig KUBECACHEDIR=$RIG_DIR/kubecache CONTAINERD_NAMESPACE=k8s.io
  # A test's time goes on starting Go programs. The benchmarks have no node, and keep Go's default.
  if [[ $(<"$RIG_DIR/mode") == node ]]; then export GOGC=500; fi
  unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY KUBERNETES_SERVICE_HOST
  exec nsenter --target "$pid" "${flags[@]}" env -C "$PWD" "$@"
)
