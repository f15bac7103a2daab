// A block of ReLU, convolution and batch norm: its arguments, and its batch norm both ways.
#pragma once

#include "batch.h"
#include "copies.h"

constexpr long BAND = 64;  // pixels, as far as whole rows allow

struct BlockArguments : Batch {  // field for field as in cpu.py
  long height, width, inputs, copies, outputs, groups, kernel, stride, dilation;
  long is_dense, rectifies, pool;
  long x_pitch, y_pitch, winners_pitch;  // a pitch is the distance between pixels
  double epsilon;
  const real *x, *depthwise, *weight, *scale, *shift, *onto, *keep, *y_gradient;
  real *product, *moments, *y;  // moments: each output's mean, then its variance
  uint8_t* winners;             // which pixel of its window each pooled value came from
  real *x_gradient, *depthwise_gradient, *weight_gradient, *scale_gradient, *shift_gradient;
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
  real gain(long o) const { return (scale ? scale[o] : 1) * inverse_deviation(o); }

  template <class Value> Vectors per_output(Value value) const {
    return per_channel(outputs, value);
  }
};

static void normalise(const Block& u) {
  const Vectors means = u.per_output([&](long o) { return u.moments[o]; });
  const Vectors gains = u.per_output([&](long o) { return u.gain(o); });
  const Vectors shifts = u.per_output([&](long o) { return u.shift ? u.shift[o] : 0; });
  u.each_image(true, [&](long, long n) {
    u.each_band(n, [&](const Band band) {
      for (long v = 0; v < u.out_depth; v++) {
        const vec mean = means[v], gain = gains[v] * u.kept(n), shift = shifts[v] * u.kept(n);
        const auto product = u.column(u.product, u.outputs, band, v);
        const auto y = u.column(u.y, u.outputs, band, v);
        if (u.onto) {
          const auto onto = u.column(u.onto, u.y_pitch, band, v);
          for (long p = 0; p < band.pixels; p++)
            y.store(p, (product[p] - mean) * gain + shift + onto[p]);
        } else {
          for (long p = 0; p < band.pixels; p++) y.store(p, (product[p] - mean) * gain + shift);
        }
      }
    });
  });
}

static void norm_gradients(const Block& u) {
  const Vectors means = u.per_output([&](long o) { return u.moments[o]; });
  Planes sums(u.out_depth, u.images), slopes(u.out_depth, u.images);
  u.each_image(true, [&](long, long n) {
    u.each_band(n, [&](const Band band) {
      for (long v = 0; v < u.out_depth; v++) {
        const auto gradient = u.column(u.y_gradient, u.y_pitch, band, v);
        const auto product = u.column(u.product, u.outputs, band, v);
        vec sum = {}, slope = {}, mean = means[v];
        for (long p = 0; p < band.pixels; p++) {
          sum += gradient[p];
          slope += gradient[p] * (product[p] - mean);
        }
        sums[v][n] += sum * u.kept(n);
        slopes[v][n] += slope * u.kept(n);
      }
    });
  });
  for (long o = 0; o < u.outputs; o++) {
    u.shift_gradient[o] = u.sum_images(sums, o);
    u.scale_gradient[o] = u.sum_images(slopes, o) * u.inverse_deviation(o);
  }
}

// The product's gradient from y's, once `norm_gradients` has run.
class ThroughNorm {
 public:
  explicit ThroughNorm(const Block& u)
      : u(u), means(u.per_output([&](long o) { return u.moments[o]; })),
        gains(u.per_output([&](long o) { return u.gain(o); })),
        levels(u.per_output([&](long o) { return u.shift_gradient[o] / count(); })),
        slopes(u.per_output(
            [&](long o) { return u.scale_gradient[o] * u.inverse_deviation(o) / count(); })) {}

  // For one vector of an image's channels: a function of the pixel.
  auto of_product(long image, long v) const {
    const Band whole = {0, u.out_height, u.pixels, image * u.pixels};
    const auto gradient = u.column(u.y_gradient, u.y_pitch, whole, v);
    const auto product = u.column(u.product, u.outputs, whole, v);
    const vec gain = gains[v], level = levels[v], slope = slopes[v], mean = means[v];
    const real kept = u.kept(image);
    return [=](long p) { return gain * (kept * gradient[p] - level - slope * (product[p] - mean)); };
  }

 private:
  long count() const { return u.images * u.pixels; }

  const Block& u;
  Vectors means, gains, levels, slopes;
};
