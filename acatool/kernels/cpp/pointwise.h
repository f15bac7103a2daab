// The pointwise convolution of a band of pixels: a product with a block-diagonal matrix.
#pragma once

#include "lanes.h"
#include "prefetch.h"

class Matrix {
 public:
  Matrix(long inputs, long outputs, long groups)
      : group_inputs(inputs / groups), group_outputs(outputs / groups),
        is_packed(group_inputs == group_outputs && group_inputs < LANES &&
                  LANES % group_inputs == 0),
        values(vectors(outputs), is_packed ? group_inputs : rounded_up(inputs, LANES)) {
    for (long first = 0; first < outputs; first += LANES) {
      const long last = std::min(first + LANES, outputs) - 1;
      reaches.push_back({first / group_outputs * group_inputs,
                         (last / group_outputs + 1) * group_inputs});
    }
    for (long lane = 0; lane < LANES; lane++) group_starts[lane] = lane - lane % group_inputs;
  }

  real& at(long input, long output) {
    const long row = is_packed ? input % group_inputs : input;
    return scalars(values[output / LANES] + row)[output % LANES];
  }

  // It goes on to the end of the last strip.
  void multiply(const Planes& band, long pixels, Planes& result, Prefetcher& ahead) const {
    for (size_t v = 0; v < reaches.size(); v++)
      if (is_packed) multiply_packed(values[v], band[v], pixels, result[v], ahead);
      else multiply_dense(values[v], reaches[v], band, pixels, result[v], ahead);
  }

  void add_gradient(const Planes& band, const Planes& of_result, long pixels, Prefetcher& ahead) {
    for (size_t v = 0; v < reaches.size(); v++)
      if (is_packed) add_packed_gradient(band[v], of_result[v], pixels, values[v], ahead);
      else add_dense_gradient(reaches[v], band, of_result[v], pixels, values[v], ahead);
  }

 private:
  struct Reach {  // the inputs that reach a vector of outputs
    long first, end;
  };

  // Channel i of pixel p; the next pixel's is a vector further on.
  static const real* channel(const Planes& band, size_t i, long p) {
    return scalars(band[i / LANES] + p) + i % LANES;
  }

  static void multiply_dense(const vec* weights, Reach reach, const Planes& band, long pixels,
                             vec* result, Prefetcher& ahead) {
    for (long p = 0; p < pixels; p += STRIP) {
      vec sums[STRIP] = {};
      for (long i = reach.first; i < reach.end;) {
        ahead.step();
        const real* input = channel(band, i, p);
        for (const long end = std::min(rounded_up(i + 1, LANES), reach.end); i < end; i++, input++)
          for (long j = 0; j < STRIP; j++) sums[j] += input[j * LANES] * weights[i];
      }
      for (long j = 0; j < STRIP; j++) result[p + j] = sums[j];
    }
  }

  static void add_dense_gradient(Reach reach, const Planes& band, const vec* gradient, long pixels,
                                 vec* of_weights, Prefetcher& ahead) {
    constexpr long ABREAST = std::min(STRIP, LANES);  // inputs that are summed at once
    for (long i = reach.first - reach.first % ABREAST; i < reach.end; i += ABREAST) {
      const real* inputs = channel(band, i, 0);
      vec sums[ABREAST] = {};
      for (long p = 0; p < pixels; p++) {
        if (p % (2 * STRIP) == 0) ahead.step();
        for (long j = 0; j < ABREAST; j++) sums[j] += inputs[p * LANES + j] * gradient[p];
      }
      for (long j = 0; j < ABREAST; j++) of_weights[i + j] += sums[j];
    }
  }

  // Several groups share a vector, as narrow stacked edges do. Row k then holds each group's k-th
  // input, and a permutation brings that to the group's lanes, so no zeros are multiplied.
  void multiply_packed(const vec* weights, const vec* band, long pixels, vec* result,
                       Prefetcher& ahead) const {
    for (long p = 0; p < pixels; p += STRIP) {
      ahead.step();
      vec sums[STRIP] = {};
      for (whole k = 0; k < group_inputs; k++)
        for (long j = 0; j < STRIP; j++)
          sums[j] += permuted(band[p + j], group_starts + k) * weights[k];
      for (long j = 0; j < STRIP; j++) result[p + j] = sums[j];
    }
  }

  void add_packed_gradient(const vec* band, const vec* gradient, long pixels, vec* of_weights,
                           Prefetcher& ahead) const {
    for (whole k = 0; k < group_inputs; k++) {
      ahead.step();
      const places from = group_starts + k;
      of_weights[k] +=
          sum_over(pixels, [=](long p) { return permuted(band[p], from) * gradient[p]; });
    }
  }

  long group_inputs, group_outputs;
  bool is_packed;
  Planes values;  // a plane for each vector of outputs, with a row for each input
  std::vector<Reach> reaches;
  places group_starts;
};
