# Beside NVIDIA's GPU Operator, which must have devicePlugin.enabled=false. It goes on managing the
# driver, the toolkit, MIG and NVIDIA's labels. The agent finds its driver by itself.
agent:
  nodeSelector: {nvidia.com/gpu.present: "true"}
gpus:
  vendorLabels: false
  # Keep it equal to the Operator's mig.strategy, so that its labels name what is offered.
  migStrategy: single
nvidia:
  gpuOperator: true
  # With NRI the Operator has no such class, and pods need none.
  runtimeClassName: nvidia
  # The last is the Operator's namespace on OpenShift.
  monitorNamespaces: [kube-system, gpu-operator, nvidia-gpu-operator]
