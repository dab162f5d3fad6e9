// Rounds a matrix to the integer formats of integers.h, and reads it back.
#pragma once

#include <functional>
#include <vector>

#include "../check.h"
#include "../integers.h"

namespace lorakit {

// One output's weights in the caller's memory.
struct SourceRow {
  const void* data;
  Format format;
};

// Calls pack(output) for each, on all threads.
void for_each_output(Index outputs, Index inputs, const std::function<void(Index output)>& pack);

// What a rounded matrix has beside its panels.
class IntegerWeights {
 public:
  IntegerWeights(Format format, Index inputs);

  Index panel_bytes() const;
  Index bytes() const { return input_factors_.size() * sizeof(float) + outliers_.size() * sizeof(Outlier); }
  IntegerParts parts() const;

  // `panels` must hold zeros.
  void pack(const std::vector<SourceRow>& rows, char* panels);
  void read_row(const char* panels, Index output, float* target) const;

 private:
  void balance_inputs(const std::vector<SourceRow>& rows);
  Index run_bytes(Index inputs) const;
  Index first_word(Index output, Index first_input) const;

  Format format_;
  Index inputs_;
  Index run_inputs_;
  std::vector<float> input_factors_;
  std::vector<Outlier> outliers_;
};

}  // namespace lorakit
