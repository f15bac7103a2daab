// The CPU's kernels, as cpu.py calls them. Each returns whether it found memory to work in.
//
// Run as separate layers, each pass sends the whole batch through memory. Here the steps between
// two batch norms stay in the cache. Tensors are channels-last. The command line defines `real`.
// A gradient whose pointer is null is not wanted, and not computed.

#include "folded.h"
#include "sum.h"
#include "weightless.h"

extern "C" int sum_forward(const sum::Arguments* arguments) {
  return had_memory([&] { sum::forward(sum::Layout(*arguments)); });
}

extern "C" int sum_backward(const sum::Arguments* arguments) {
  return had_memory([&] { sum::backward(sum::Layout(*arguments)); });
}

extern "C" int weightless_forward(const weightless::Arguments* arguments) {
  return had_memory([&] { weightless::forward(weightless::Layout(*arguments)); });
}

extern "C" int weightless_backward(const weightless::Arguments* arguments) {
  return had_memory([&] { weightless::backward(weightless::Layout(*arguments)); });
}

extern "C" int folded_forward(const folded::Arguments* arguments) {
  return had_memory([&] { folded::forward(*arguments); });
}

extern "C" int folded_backward(const folded::Arguments* arguments) {
  return had_memory([&] { folded::backward(*arguments); });
}
