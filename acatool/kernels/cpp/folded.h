// A pretrained backbone's layer, once its batch norm is folded in: a depthwise or a pointwise
// convolution, a bias and an activation. See folded.py. Here `of_a` is the gradient of a.
#pragma once

#include "loops.h"
#include "winograd.h"

namespace folded {

enum Activation : long { NONE, RELU, HARDSWISH };  // as in folded.py

struct Arguments : Batch {  // field for field as in cpu.py
  long height, width, inputs, outputs, kernel, stride, activation, x_pitch, y_pitch;
  const real *x, *weight, *bias, *y_gradient;
  real *y, *sums;  // the sums are what the activation reads. They are null where none are kept.
  real *x_gradient, *weight_gradient, *bias_gradient;
};

// The bias and the activation, for one vector of the outputs from some pixel on.
class Ending {
 public:
  Ending(const Arguments& u, long pixel, long v)
      : activation(u.activation), keeps(u.sums),
        bias(Column<const real>(u.bias, 0, u.outputs, 0, v)[0]),
        y(u.y, u.outputs, u.outputs, pixel, v), sums(u.sums, u.outputs, u.outputs, pixel, v),
        of_y(u.y_gradient, u.y_pitch, u.outputs, pixel, v) {}

  void write(long p, vec product) const {
    const vec sum = product + bias, zero = {};
    if (keeps) sums.store(p, sum);
    if (activation == NONE) y.store(p, sum);
    else if (activation == RELU) y.store(p, sum < 0 ? zero : sum);
    else y.store(p, sum >= 3 ? sum : sum <= -3 ? zero : sum * (sum * SIXTH + HALF));
  }

  vec of_product(long p) const {
    const vec gradient = of_y[p], zero = {};
    if (activation == NONE) return gradient;
    const vec sum = sums[p];
    if (activation == RELU) return sum <= 0 ? zero : gradient;
    return sum >= 3 ? gradient : sum <= -3 ? zero : gradient * (sum * (2 * SIXTH) + HALF);
  }

 private:
  static constexpr real HALF = 0.5, SIXTH = 1. / 6;
  long activation;
  bool keeps;
  vec bias;
  Column<real> y, sums;
  Column<const real> of_y;
};

// One vector of one image's channels stays in the cache at a time.
namespace depthwise {

struct Layout : Arguments {
  long depth = vectors(inputs), taps = kernel * kernel, padding = kernel / 2;
  long out_height = (height + stride - 1) / stride, out_width = (width + stride - 1) / stride;
  long x_pixels = height * width, y_pixels = out_height * out_width;
  long pitch = rounded_up(out_width, STRIP) * stride + 2 * padding;  // of a canvas
  long canvas_size = (height + 2 * padding) * pitch + STRIP, corner = padding * pitch + padding;
  Sweep sweep = {{kernel, stride, 1}, out_width, pitch, padding, padding + height};
  Planes filters = Planes(depth, taps);

  explicit Layout(const Arguments& arguments) : Arguments(arguments) {
    for (long c = 0; c < inputs; c++)
      for (long t = 0; t < taps; t++) filters[c / LANES][t][c % LANES] = weight[c * taps + t];
  }

  void paint(long image, long v, Vectors& canvas) const {
    const Column<const real> column(x, x_pitch, inputs, image * x_pixels, v);
    for (long row = 0; row < height; row++)
      for (long p = 0; p < width; p++) canvas[corner + row * pitch + p] = column[row * width + p];
  }

  void want(long image, Prefetcher& ahead) const {
    ahead.forget();
    ahead.want(x, x_pitch, inputs, image * x_pixels, x_pixels);
    ahead.want(y_gradient, y_pitch, outputs, image * y_pixels, y_pixels);
    ahead.want(sums, outputs, outputs, image * y_pixels, y_pixels);
  }
};

struct Memory {
  Vectors canvas, of_product, result, of_bias;
  Planes of_filters;
  Prefetcher ahead;

  explicit Memory(const Layout& u)
      : canvas(u.canvas_size), of_product(u.canvas_size), result(u.canvas_size), of_bias(u.depth),
        of_filters(u.depth, u.taps) {}
};

static void forward(const Layout& u) {
  auto memories = for_each_thread<Memory>(u);
  u.each_image(false, [&](long thread, long n) {
    Memory& own = memories[thread];
    u.want(n + 1, own.ahead);
    for (long v = 0; v < u.depth; v++) {
      u.paint(n, v, own.canvas);
      filter(u.sweep, u.filters[v], &own.canvas[0], 0, u.out_height, &own.result[0], own.ahead);
      const Ending ending(u, n * u.y_pixels, v);
      for (long p = 0; p < u.y_pixels; p++) ending.write(p, own.result[p]);
    }
  });
}

static void write_x_gradient(const Layout& u, const vec* flipped, long n, long v, Memory& own) {
  const vec* values = &own.result[0];
  long pitch = u.width;
  if (u.stride == 1) {
    filter(u.sweep, flipped, &own.of_product[0], 0, u.height, &own.result[0], own.ahead);
  } else {
    std::fill(own.result.begin(), own.result.end(), vec{});
    scatter(u.sweep, u.filters[v], &own.of_product[u.corner], u.out_height, u.pitch, &own.result[0]);
    values += u.corner;
    pitch = u.pitch;
  }
  const Column<real> of_x(u.x_gradient, u.inputs, u.inputs, n * u.x_pixels, v);
  for (long row = 0; row < u.height; row++)
    for (long p = 0; p < u.width; p++) of_x.store(row * u.width + p, values[row * pitch + p]);
}

static void backward(const Layout& u) {
  Planes flipped = u.filters;
  for (long v = 0; v < u.depth; v++) std::reverse(flipped[v], flipped[v] + u.taps);
  auto memories = for_each_thread<Memory>(u);
  u.each_image(false, [&](long thread, long n) {
    Memory& own = memories[thread];
    u.want(n + 1, own.ahead);
    for (long v = 0; v < u.depth; v++) {
      const Ending ending(u, n * u.y_pixels, v);
      vec *of_product = &own.of_product[u.corner], total = {};
      for (long row = 0; row < u.out_height; row++)
        for (long p = 0; p < u.out_width; p++)
          total += of_product[row * u.pitch + p] = ending.of_product(row * u.out_width + p);
      own.of_bias[v] += total;
      u.paint(n, v, own.canvas);
      add_filter_gradient(u.sweep, &own.canvas[0], of_product, u.out_height, u.pitch,
                          own.of_filters[v], own.ahead);
      if (u.x_gradient) write_x_gradient(u, flipped[v], n, v, own);
    }
  });
  for (Memory& own : memories)
    for (long c = 0; c < u.outputs; c++) {
      u.bias_gradient[c] += own.of_bias[c / LANES][c % LANES];
      for (long t = 0; t < u.taps; t++)
        u.weight_gradient[c * u.taps + t] += own.of_filters[c / LANES][t][c % LANES];
    }
}

}  // namespace depthwise

// A product of matrices that have a row for each pixel. A group of rows stays in the cache.
namespace pointwise {

constexpr long GROUP = 48;

struct Layout : Arguments {
  long depth = vectors(inputs), out_depth = vectors(outputs);

  explicit Layout(const Arguments& arguments) : Arguments(arguments) {}

  // Calls visit(thread, first pixel, pixels).
  template <class Visit> void each_group(Visit visit) const {
    each_thread([&](long thread) {
      const long end = first_image(thread + 1) * height * width;
      for (long first = first_image(thread) * height * width; first < end; first += GROUP)
        visit(thread, first, std::min(GROUP, end - first));
    });
  }

  // Copies a matrix of `inputs` columns into rows of whole vectors.
  void read_rows(const real* matrix, long pitch, long first, long count, vec* rows) const {
    for (long v = 0; v < depth; v++) {
      const Column<const real> column(matrix, pitch, inputs, first, v);
      for (long p = 0; p < count; p++) rows[p * depth + v] = column[p];
    }
  }
};

struct Memory {
  Vectors like_x, like_y, of_bias, of_weight;

  explicit Memory(const Layout& u)
      : like_x(GROUP * u.depth), like_y(GROUP * u.out_depth), of_bias(u.out_depth),
        of_weight(u.weight_gradient ? rounded_up(u.outputs, SUM_ROWS) * u.depth : 0) {}
};

static void forward(const Layout& u) {
  Vectors by_input(u.inputs * u.out_depth);
  for (long i = 0; i < u.inputs; i++)
    for (long o = 0; o < u.outputs; o++)
      scalars(&by_input[i * u.out_depth])[o] = u.weight[o * u.inputs + i];
  auto memories = for_each_thread<Memory>(u);
  u.each_group([&](long thread, long first, long count) {
    vec *x = &memories[thread].like_x[0], *product = &memories[thread].like_y[0];
    u.read_rows(u.x, u.x_pitch, first, count, x);
    multiply({scalars(x), u.depth * LANES, 1}, &by_input[0], count, u.inputs, u.out_depth, false,
             product);
    for (long v = 0; v < u.out_depth; v++) {
      const Ending ending(u, first, v);
      for (long p = 0; p < count; p++) ending.write(p, product[p * u.out_depth + v]);
    }
  });
}

static void backward(const Layout& u) {
  Vectors by_output(u.outputs * u.depth);
  u.read_rows(u.weight, u.inputs, 0, u.outputs, &by_output[0]);
  auto memories = for_each_thread<Memory>(u);
  const long pitch = u.out_depth * LANES;
  u.each_group([&](long thread, long first, long count) {
    Memory& own = memories[thread];
    vec *rows = &own.like_x[0], *of_product = &own.like_y[0];  // `rows` holds x, then its gradient
    for (long v = 0; v < u.out_depth; v++) {
      const Ending ending(u, first, v);
      own.of_bias[v] += sum_over(
          count, [&](long p) { return of_product[p * u.out_depth + v] = ending.of_product(p); });
    }
    u.read_rows(u.x, u.x_pitch, first, count, rows);
    multiply({scalars(of_product), 1, pitch}, rows, u.outputs, count, u.depth, true,
             &own.of_weight[0]);
    if (!u.x_gradient) return;
    multiply({scalars(of_product), pitch, 1}, &by_output[0], count, u.outputs, u.depth, false, rows);
    for (long v = 0; v < u.depth; v++) {
      const Column<real> of_x(u.x_gradient, u.inputs, u.inputs, first, v);
      for (long p = 0; p < count; p++) of_x.store(p, rows[p * u.depth + v]);
    }
  });
  for (Memory& own : memories)
    for (long o = 0; o < u.outputs; o++) {
      u.bias_gradient[o] += own.of_bias[o / LANES][o % LANES];
      for (long v = 0; v < u.depth; v++) {
        const Column<real> total(u.weight_gradient, u.inputs, u.inputs, o, v);
        total.store(0, total[0] + own.of_weight[o * u.depth + v]);
      }
    }
}

}  // namespace pointwise

static void forward(const Arguments& u) {
  if (u.kernel == 1) pointwise::forward(pointwise::Layout(u));
  else depthwise::forward(depthwise::Layout(u));
}

// It adds to the gradients of the weight and the bias, thread by thread, so a run repeats exactly.
static void backward(const Arguments& u) {
  if (u.kernel == 1) pointwise::backward(pointwise::Layout(u));
  else depthwise::backward(depthwise::Layout(u));
}

}  // namespace folded
