"""The backend for NVIDIA GPUs: FlashInfer's attention, Triton kernels and CUDA graphs."""
