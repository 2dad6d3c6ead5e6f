self-hosted-runner:
  labels: [gpu-1, gpu-2, gpu-8]
