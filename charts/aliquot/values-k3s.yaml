# k3s keeps its own containerd. Where it finds NVIDIA's toolkit, it adds the RuntimeClass `nvidia`
# and leaves runc the default.
agent:
  runtimeSocket: /run/k3s/containerd/containerd.sock
nvidia:
  runtimeClassName: nvidia
