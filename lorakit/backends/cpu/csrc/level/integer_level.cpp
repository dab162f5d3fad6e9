// Compiled once for each way of multiplying integers. Everything but the table has internal linkage.
#include "integer_product.h"
#include "rounding.h"

namespace lorakit {

extern const IntegerKernels LORAKIT_KERNELS = {round_row, multiply_integers};

}  // namespace lorakit
