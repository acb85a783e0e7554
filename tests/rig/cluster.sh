#!/usr/bin/env bash
# A throwaway one-node Kubernetes in namespaces of its own. `cargo xtask` and the cluster tests
# drive it, and fetch its programs.
#
#   cluster.sh DIR up MODE       start in the empty directory DIR; MODE is node or control-plane
#   cluster.sh DIR run CMD...    run CMD inside, with KUBECONFIG and the programs on PATH
#   cluster.sh DIR start CMD...  run CMD inside as a component, named after its program
#   cluster.sh DIR stop NAME     kill -9 a component, such as kubelet
#   cluster.sh DIR restart NAME  the same, and start it again
#   cluster.sh DIR graft ROOT    add a simulated machine's files to the node
#   cluster.sh DIR down          stop everything, and remove DIR
#
# `up` reads RIG_PATH (where the programs are), and for a node RIG_CNI (the CNI plugins),
# RIG_IMAGES (a directory of image archives), RIG_CRI (TOML for containerd's CRI plugin),
# RIG_KUBELET_ROOT, RIG_FEATURE_GATES and RIG_IPV6 (not empty for a cluster with no IPv4).
set -euo pipefail

SELF=$(readlink -f "$0")
RIG_DIR=$(readlink -m "${1:?usage: cluster.sh DIR COMMAND}")
shift
PKI=$RIG_DIR/pki
NODE=ash NODE_IP=10.200.0.1 API_IP=10.96.0.1
SERVICE_RANGE=10.96.0.0/16 POD_RANGE=10.244.0.0/22 ANYWHERE=0.0.0.0/0
# The kubelet alone reaches the API server here, so that a test can cut it off.
KUBELETS_API_IP=10.200.0.2
KUBELETS_API_HOST=$KUBELETS_API_IP
if [[ ${RIG_IPV6:-} ]]; then
  NODE_IP=fd00:200::1 API_IP=fd00:96::1 KUBELETS_API_IP=fd00:200::2 KUBELETS_API_HOST='[fd00:200::2]'
  SERVICE_RANGE=fd00:96::/112 POD_RANGE=fd00:244::/64 ANYWHERE=::/0
fi
if [[ -e $RIG_DIR/path ]]; then RIG_PATH=$(<"$RIG_DIR/path"); fi
export PATH=$RIG_DIR/bin:${RIG_PATH:-}${RIG_PATH:+:}$PATH:/usr/sbin:/sbin

die() { echo "$*" >&2; exit 1; }

# shellcheck source=tests/rig/namespaces.sh
source "${SELF%/*}/namespaces.sh"
# shellcheck source=tests/rig/components.sh
source "${SELF%/*}/components.sh"

up() {
  [[ -z $(ls -A "$RIG_DIR") ]] || die "$RIG_DIR is not empty"
  mkdir "$RIG_DIR"/{bin,log,cmd,pki}
  echo "$RIG_PATH" >"$RIG_DIR/path"
  echo "$1" >"$RIG_DIR/mode"
  for tool in unshare nsenter findmnt ip; do
    command -v "$tool" >/dev/null || die "$tool is missing; install util-linux and iproute2"
  done
  if [[ $1 == node ]]; then
    ((EUID == 0)) || die "a kubelet needs root"
    [[ ! ":$RIG_DIR/:$RIG_PATH" =~ :/(run|var/lib|var/log)/ ]] ||
      die "the node hides /run, /var/lib and /var/log; keep TMPDIR and XDG_CACHE_HOME elsewhere"
    make_cgroups
  fi
  write_credentials
  start_init
  start_control_plane "$1"
  if [[ $1 == node ]]; then start_node; fi
  await kube-controller-manager run kubectl get serviceaccount default
}

down() {
  local pid
  [[ -e $RIG_DIR ]] || return 0
  [[ -e $RIG_DIR/path || -z $(ls -A "$RIG_DIR") ]] || die "$RIG_DIR holds no cluster; leaving it alone"
  if pid=$(init_pid); then
    kill -KILL "$pid"
    while init_pid >/dev/null; do sleep 0.05; done
  fi
  remove_cgroups
  rm -rf --one-file-system "$RIG_DIR"
}

case ${1:-}:$# in
  up:2) up "$2" ;;
  run:*) run "${@:2}" ;;
  start:*) start "${@:2}" ;;
  stop:2) stop "$2" ;;
  restart:2) restart "$2" ;;
  graft:2) graft "$2" ;;
  down:1) down ;;
  _init:1) init ;;
  *) sed -n '2,/^set /s/^# \?//p' "$SELF" >&2; exit 2 ;;
esac
