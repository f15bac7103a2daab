// The CPU's kernels, as cpu.py calls them. Each returns whether it found memory to work in.
//
// Run as separate layers, each pass sends the whole batch through memory. Here the steps between
// two batch norms stay in the cache. Tensors are channels-last. The command line defines `real`.
// A gradient whose pointer is null is not wanted, and not computed.

#include "dense.h"
#include "separable.h"
#include "weightless.h"

extern "C" int block_forward(const BlockArguments* arguments) {
  return had_memory([&] {
    const Block u(*arguments);
    if (u.is_dense) dense::convolve(dense::Layout(u));
    else separable::convolve(separable::Layout(u));
    normalise(u);
  });
}

extern "C" int block_backward(const BlockArguments* arguments) {
  return had_memory([&] {
    const Block u(*arguments);
    norm_gradients(u);
    if (!(u.x_gradient || u.depthwise_gradient || u.weight_gradient)) return;
    if (u.is_dense) dense::backward(dense::Layout(u));
    else separable::backward(separable::Layout(u));
  });
}

extern "C" int weightless_forward(const weightless::Arguments* arguments) {
  return had_memory([&] { weightless::forward(weightless::Layout(*arguments)); });
}

extern "C" int weightless_backward(const weightless::Arguments* arguments) {
  return had_memory([&] { weightless::backward(weightless::Layout(*arguments)); });
}
