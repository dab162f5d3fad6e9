// Compiled once for each way of multiplying integers. Everything but the table has internal linkage.
#include "attention.h"
#include "integer_attention.h"
#include "integer_product.h"
#include "rounding.h"

namespace lorakit {

extern const IntegerKernels LORAKIT_KERNELS = {
    round_row, multiply_integers, {store_integers, attend<IntegerAttention>}};

}  // namespace lorakit
