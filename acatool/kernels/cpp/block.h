// A block of ReLU, convolution and batch norm: its arguments, and its batch norm both ways.
#pragma once

#include "parallel.h"

constexpr long BAND = 64;  // pixels, as far as whole rows allow

struct BlockArguments : Batch {  // field for field as in cpu.py
  long height, width, inputs, copies, outputs, groups, kernel, stride, dilation;
  long is_dense, rectifies, pool, follows;
  long x_pitch;  // a pitch is the distance between pixels
  double epsilon;
  const real *x, *depthwise, *weight, *scale, *shift;
  real *product, *moments;  // moments: each output's mean, then its variance
  uint8_t* winners;         // which pixel of its window each pooled value came from
  real *depthwise_gradient, *weight_gradient, *scale_gradient, *shift_gradient;
};

// A batch norm, for one vector of channels. As it is made, it changes nothing.
struct Affine {
  vec mean = {}, gain = vec{} + 1, shift = {};

  vec operator()(vec value) const { return (value - mean) * gain + shift; }
};

struct Band {  // of one image's output
  long first_row, end_row, pixels;
  long start;  // its first pixel, counted over the batch
};

struct Block : BlockArguments {
  long channels = inputs * copies, depth = vectors(channels), out_depth = vectors(outputs);
  long shrink = stride * pool;
  long out_height = (height + shrink - 1) / shrink, out_width = (width + shrink - 1) / shrink;
  long pixels = out_height * out_width, band_rows = std::max(BAND / out_width, 1L);

  // Its place in a sum, which sum.h gives it.
  const Block* before = nullptr;  // if it follows one, x is that one's product, not yet normalised
  const real *keep = nullptr, *y_gradient = nullptr;
  long y_pitch = 0;
  real* x_gradient = nullptr;
  bool adds = false;  // to x's gradient, which another block has begun

  explicit Block(const BlockArguments& arguments) : BlockArguments(arguments) {}

  template <class Visit> void each_band(long image, Visit visit) const {
    for (long row = 0; row < out_height; row += band_rows) {
      const long end = std::min(row + band_rows, out_height);
      visit(Band{row, end, (end - row) * out_width, image * pixels + row * out_width});
    }
  }

  template <class Real> Column<Real> column(Real* tensor, long pitch, Band band, long v) const {
    return {tensor, pitch, outputs, band.start, v};
  }

  real kept(long image) const { return keep ? keep[image] : 1; }
  real inverse_deviation(long o) const { return 1 / std::sqrt(moments[outputs + o] + epsilon); }

  // For each vector of the outputs.
  std::vector<Affine> norms() const {
    std::vector<Affine> result(out_depth);
    for (long o = 0; o < outputs; o++) {
      Affine& norm = result[o / LANES];
      norm.mean[o % LANES] = moments[o];
      norm.gain[o % LANES] = (scale ? scale[o] : 1) * inverse_deviation(o);
      norm.shift[o % LANES] = shift ? shift[o] : 0;
    }
    return result;
  }
};

// The gradients of batch norm's scale and shift, which are sums over the whole batch.
class NormSums {
 public:
  explicit NormSums(const Block& u)
      : u(u), norms(u.norms()), sums(u.out_depth, u.images), slopes(u.out_depth, u.images) {}

  void add(long image, Band band) {
    for (long v = 0; v < u.out_depth; v++) {
      const auto gradient = u.column(u.y_gradient, u.y_pitch, band, v);
      const auto product = u.column(u.product, u.outputs, band, v);
      vec sum = {}, slope = {}, mean = norms[v].mean;
      for (long p = 0; p < band.pixels; p++) {
        gradient.prefetch(p + band.pixels);
        product.prefetch(p + band.pixels);
        sum += gradient[p];
        slope += gradient[p] * (product[p] - mean);
      }
      sums[v][image] += sum * u.kept(image);
      slopes[v][image] += slope * u.kept(image);
    }
  }

  void add(long image) {
    u.each_band(image, [&](const Band band) { add(image, band); });
  }

  void write() const {
    for (long o = 0; o < u.outputs; o++) {
      u.shift_gradient[o] = u.sum_images(sums, o);
      u.scale_gradient[o] = u.sum_images(slopes, o) * u.inverse_deviation(o);
    }
  }

 private:
  const Block& u;
  std::vector<Affine> norms;
  Planes sums, slopes;
};

// The product's gradient from y's, once its `NormSums` are written.
class ThroughNorm {
 public:
  explicit ThroughNorm(const Block& u)
      : u(u), norms(u.norms()), levels(u.out_depth), slopes(u.out_depth) {
    const long count = u.images * u.pixels;
    for (long o = 0; o < u.outputs; o++) {
      levels[o / LANES][o % LANES] = u.shift_gradient[o] / count;
      slopes[o / LANES][o % LANES] = u.scale_gradient[o] * u.inverse_deviation(o) / count;
    }
  }

  // For one vector of an image's channels: a function of the pixel.
  auto of_product(long image, long v) const {
    const Band whole = {0, u.out_height, u.pixels, image * u.pixels};
    const auto gradient = u.column(u.y_gradient, u.y_pitch, whole, v);
    const auto product = u.column(u.product, u.outputs, whole, v);
    const vec gain = norms[v].gain, mean = norms[v].mean, level = levels[v], slope = slopes[v];
    const real kept = u.kept(image);
    return [=](long p) { return gain * (kept * gradient[p] - level - slope * (product[p] - mean)); };
  }

 private:
  const Block& u;
  std::vector<Affine> norms;
  Vectors levels, slopes;
};
