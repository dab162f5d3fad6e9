// FlashInfer's planner as a library for ctypes. It is host code, and needs of a GPU only the answers below.

#include <cuda_runtime.h>

static int card_multiprocessors;

static cudaError_t absent_device(int* index) {
  *index = 0;
  return cudaSuccess;
}

static cudaError_t absent_attribute(int* value, cudaDeviceAttr which, int) {
  *value = which == cudaDevAttrMultiProcessorCount            ? card_multiprocessors
           : which == cudaDevAttrComputeCapabilityMajor       ? 8
           : which == cudaDevAttrMaxSharedMemoryPerBlockOptin ? 99 * 1024  // the least of any GPU since Ampere
                                                              : 0;
  return cudaSuccess;
}

#define cudaGetDevice absent_device
#define cudaDeviceGetAttribute absent_attribute
#include <flashinfer/attention/scheduler.cuh>

// Later versions take one more flag before the stream.
template <typename... Arguments>
static cudaError_t measure(Arguments&&... arguments) {
  using flashinfer::PrefillPlanImpl;
  if constexpr (requires { PrefillPlanImpl<false>(arguments..., false, cudaStream_t{}); }) {
    return PrefillPlanImpl<false>(arguments..., false, cudaStream_t{});
  } else {
    return PrefillPlanImpl<false>(arguments..., cudaStream_t{});
  }
}

// Writes the bytes of workspace, and then the figures that a run hands to the kernel.
extern "C" int plan(int multiprocessors, int* row_starts, int* page_starts, int64_t* out, int rows, int readers,
                    int query_heads, int kv_heads, int head_size, int is_graph, int window_left) try {
  card_multiprocessors = multiprocessors;
  size_t float_bytes = 0, integer_bytes = 0;
  flashinfer::PrefillPlanInfo info;
  cudaError_t status =
      measure(float_bytes, integer_bytes, nullptr, 0, nullptr, nullptr, 0, info, row_starts, page_starts, rows, readers,
              query_heads, kv_heads, head_size, head_size, 16, is_graph != 0, 2, window_left, -1, false, 0, 0);
  *out++ = float_bytes;
  for (int64_t figure : info.ToVector()) *out++ = figure;
  return status;
} catch (const std::exception& error) {
  std::cerr << error.what() << std::endl;
  return -1;
}
