// Compiled once for each instruction level. Everything but the table has internal linkage.
#include "../recurrent/level_scan.h"
#include "attention.h"
#include "exact_widening.h"
#include "float_attention.h"
#include "product.h"
#include "rowwise.h"

namespace lorakit {

extern const Kernels LORAKIT_KERNELS = {
    multiply,        widen_exactly, add,      rescale,
    normalize,       layer_norm,    activate, {store_floats, attend<FloatAttention>},
    {convolve, scan}};

}  // namespace lorakit
