apiVersion: v2
name: aliquot
description: Places pods on whole or fractional NVIDIA and AMD GPUs, and hands the cards to containers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
