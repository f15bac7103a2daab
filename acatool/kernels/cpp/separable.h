// A block whose convolution is a depthwise one and then a pointwise one, or the pointwise alone.
// One image at a time stays in the cache, and a band of its rows in the innermost one.
#pragma once

#include <numeric>

#include "block.h"
#include "loops.h"

namespace separable {

// Moves values between a channels-last tensor and planes, through the ReLU. The planes hold x's
// channels once for each stacked edge, with no gap between the copies.
class Copies {
 public:
  long period;  // after so many planes the same channels come again

  Copies(long inputs, long copies)
      : period(std::min(vectors(inputs * copies), inputs / std::gcd(inputs, LANES))),
        into_plane(vectors(inputs * copies)), into_x(vectors(inputs)) {
    for (long stacked = 0, count; stacked < inputs * copies; stacked += count) {
      const long own = stacked % inputs, lane = stacked % LANES, own_lane = own % LANES;
      count = std::min({inputs - own, LANES - lane, LANES - own_lane});
      into_plane[stacked / LANES].push_back({0, own - lane, Lanes(lane, count)});
      into_x[own / LANES].push_back({stacked / LANES, lane - own_lane, Lanes(own_lane, count)});
    }
  }

  // Plane v of relu(norm(x)), for `count` pixels. Only a single copy may have a norm.
  void read(const real* x, long pitch, long count, long v, const Affine norm, vec* plane) const {
    bool is_first = true;
    for (const Run run : into_plane[v]) {
      for (long p = 0; p < count; p++) {
        const vec value = norm(run.lanes.load(x + p * pitch + run.offset)), zero = {};
        plane[p] = (is_first ? zero : plane[p]) + (value < 0 ? zero : value);
      }
      is_first = false;
    }
  }

  // Vector v of norm(x)'s gradient, from its copies'. They start at pixel `from` of the planes.
  void write_gradient(const Planes& planes, long from, long count, long v, const Affine norm,
                      const Column<const real> x, const Column<real> of_x, bool adds) const {
    for (long p = 0; p < count; p += STRIP) {
      vec sums[STRIP] = {}, zero = {};
      for (const Run& run : into_x[v]) {
        const real* strip = scalars(planes[run.plane] + from + p) + run.offset;
        for (long j = 0; j < STRIP; j++) sums[j] += run.lanes.load(strip + j * LANES);
      }
      for (long j = 0; j < STRIP; j++)
        if (p + j < count) {
          const vec own = norm(x[p + j]) <= 0 ? zero : sums[j];
          of_x.store(p + j, adds ? of_x[p + j] + own : own);
        }
    }
  }

 private:
  struct Run {  // channels that lie side by side both in a plane and in a vector of x
    long plane, offset;  // where to load, so that they arrive in these lanes
    Lanes lanes;
  };
  std::vector<std::vector<Run>> into_plane, into_x;
};

// The sizes, and the weights as the loops want them.
struct Layout : Block {
  long taps = kernel * kernel, band_size = band_rows * out_width + STRIP;
  long padding = dilation * ((kernel - 1) / 2), border = dilation * (kernel - 1);
  long canvas_pitch = rounded_up(out_width, STRIP) * stride + border;
  long canvas_size = (height + border) * canvas_pitch + STRIP;
  Sweep sweep = {{kernel, stride, dilation}, out_width, canvas_pitch, padding, padding + height};
  bool is_pointwise = !depthwise && stride == 1;  // then it needs no canvas
  Copies stacked = Copies(inputs, copies);
  Planes filters = Planes(depth, taps);
  std::vector<Affine> x_norms = before ? before->norms() : std::vector<Affine>(depth);

  explicit Layout(const Block& block) : Block(block) {
    for (long c = 0; c < channels; c++)
      for (long t = 0; t < taps; t++)
        filters[c / LANES][t][c % LANES] = depthwise ? depthwise[c * taps + t] : 1;
  }

  // Calls visit(input, output, position in `weight`).
  template <class Visit> void each_weight(Visit visit) const {
    const long group_inputs = channels / groups, group_outputs = outputs / groups;
    for (long o = 0; o < outputs; o++)
      for (long i = 0, base = o / group_outputs * group_inputs; i < group_inputs; i++)
        visit(base + i, o, o * group_inputs + i);
  }

  long inside_canvas(long row) const { return (row + padding) * canvas_pitch + padding; }
  Planes make_canvas() const { return Planes(is_pointwise ? 0 : stacked.period, canvas_size); }

  void paint(long image, Planes& canvas) const {
    for (long row = 0; row < height && !is_pointwise; row++)
      for (long v = 0; v < stacked.period; v++)
        stacked.read(x + (image * height + row) * width * x_pitch, x_pitch, width, v, x_norms[v],
                     canvas[v] + inside_canvas(row));
  }

  // What the pointwise convolution reads.
  void filter_band(const Planes& canvas, Band band, Planes& filtered, Prefetcher& ahead) const {
    for (long v = 0; v < depth; v++)
      if (is_pointwise)
        stacked.read(x + band.start * x_pitch, x_pitch, band.pixels, v, x_norms[v], filtered[v]);
      else
        filter(sweep, filters[v], canvas[v % stacked.period], band.first_row, band.end_row,
               filtered[v], ahead);
  }

  // x is read a band at a time, or else an image at a time into the canvas.
  void want_next_x(Band band, Prefetcher& ahead) const {
    const long image = band.start / pixels;
    if (is_pointwise) ahead.want(x, x_pitch, inputs, band.start + band.pixels, band.pixels);
    else want_rows(x, x_pitch, image + 1, band, ahead);
  }

  // Of a tensor in x's shape: the rows that lie under a band.
  void want_rows(const real* tensor, long pitch, long image, Band band, Prefetcher& ahead) const {
    const long first = (image * height + band.first_row * stride) * width;
    ahead.want(tensor, pitch, inputs, first, (band.end_row - band.first_row) * stride * width);
  }

  // For `count` pixels of x from `start` on, which the planes hold from `from` on.
  void write_x_gradient(const Planes& planes, long from, long start, long count) const {
    for (long v = 0; v < vectors(inputs); v++)
      stacked.write_gradient(planes, from, count, v, x_norms[v], {x, x_pitch, inputs, start, v},
                             {x_gradient, inputs, inputs, start, v}, adds);
  }
};

struct ForwardMemory {
  Planes canvas, filtered, product;
  Prefetcher ahead;

  explicit ForwardMemory(const Layout& u)
      : canvas(u.make_canvas()), filtered(u.depth, u.band_size),
        product(u.out_depth, u.band_size) {}
};

static void convolve(const Layout& u) {
  Matrix matrix(u.channels, u.outputs, u.groups);
  u.each_weight([&](long i, long o, long at) { matrix.at(i, o) = u.weight[at]; });
  Moments moments(u, u.outputs);
  auto memories = for_each_thread<ForwardMemory>(u);
  u.each_image(false, [&](long thread, long n) {
    ForwardMemory& own = memories[thread];
    u.paint(n, own.canvas);
    u.each_band(n, [&](const Band band) {
      own.ahead.forget();
      u.want_next_x(band, own.ahead);
      own.ahead.want(u.product, u.outputs, u.outputs, band.start, band.pixels);
      u.filter_band(own.canvas, band, own.filtered, own.ahead);
      matrix.multiply(own.filtered, band.pixels, own.product, own.ahead);
      for (long v = 0; v < u.out_depth; v++) {
        const vec* values = own.product[v];
        const auto product = u.column(u.product, u.outputs, band, v);
        for (long p = 0; p < band.pixels; p++) product.store(p, values[p]);
        moments.add(n, v, values, band.pixels, band.first_row * u.out_width);
      }
    });
  });
  moments.write(u.pixels, u.moments);
}

// Here `of_a` is the gradient of a. Each thread has its own sums for the weights, which are added
// in a fixed order, so that a run repeats bit for bit.
struct BackwardMemory {
  Planes canvas, filtered, of_product;  // `filtered` later holds its own gradient
  Planes of_filtered;                   // a canvas, of the whole image
  Planes of_canvas, of_filters;
  Matrix of_matrix;
  Prefetcher ahead;

  explicit BackwardMemory(const Layout& u)
      : canvas(learns(u) ? u.make_canvas() : Planes(0, 0)), filtered(u.depth, u.band_size),
        of_product(u.out_depth, u.band_size),
        of_filtered(u.is_pointwise ? 0 : u.depth, u.canvas_size),
        of_canvas(gathers(u) || u.is_pointwise ? 0 : u.depth, u.canvas_size),
        of_filters(u.depth, u.taps), of_matrix(u.channels, u.outputs, u.groups) {}

  static bool learns(const Layout& u) { return u.depthwise_gradient || u.weight_gradient; }

  // Whether x's gradient is a convolution with the flipped filters.
  static bool gathers(const Layout& u) { return u.stride == 1 && u.kernel % 2; }
};

static void through_depthwise(const Layout& u, const Planes& flipped, long n, BackwardMemory& own) {
  const long corner = u.inside_canvas(0);
  own.ahead.forget();
  if (u.depthwise_gradient) u.want_rows(u.x, u.x_pitch, n + 1, {0, u.out_height}, own.ahead);
  for (long v = 0; v < u.depth && u.depthwise_gradient; v++)
    add_filter_gradient(u.sweep, own.canvas[v % u.stacked.period], own.of_filtered[v] + corner,
                        u.out_height, u.canvas_pitch, own.of_filters[v], own.ahead);
  if (!u.x_gradient) return;
  if (BackwardMemory::gathers(u)) {
    u.each_band(n, [&](const Band band) {
      own.ahead.forget();
      u.want_rows(u.x_gradient, u.inputs, n, band, own.ahead);
      for (long v = 0; v < u.depth; v++)
        filter(u.sweep, flipped[v], own.of_filtered[v], band.first_row, band.end_row,
               own.filtered[v], own.ahead);
      u.write_x_gradient(own.filtered, 0, band.start, band.pixels);
    });
    return;
  }
  for (long v = 0; v < u.depth; v++) {
    std::fill_n(own.of_canvas[v], u.canvas_size, vec{});
    scatter(u.sweep, u.filters[v], own.of_filtered[v] + corner, u.out_height, u.canvas_pitch,
            own.of_canvas[v]);
  }
  for (long row = 0; row < u.height; row++)
    u.write_x_gradient(own.of_canvas, u.inside_canvas(row), (n * u.height + row) * u.width,
                       u.width);
}

static void want_for_backward(const Layout& u, long n, Band band, Prefetcher& ahead) {
  const long next = band.start + band.pixels;
  ahead.forget();
  if (u.is_pointwise) u.want_next_x(band, ahead);
  else if (!u.depthwise_gradient) u.want_rows(u.x, u.x_pitch, n, band, ahead);  // for the ReLU
  ahead.want(u.y_gradient, u.y_pitch, u.outputs, next, band.pixels);
  ahead.want(u.product, u.outputs, u.outputs, next, band.pixels);
  if (u.is_pointwise || u.stride > 1) u.want_rows(u.x_gradient, u.inputs, n, band, ahead);
}

static void write_weight_gradients(const Layout& u, std::vector<BackwardMemory>& memories) {
  if (u.weight_gradient)
    u.each_weight([&](long i, long o, long at) {
      u.weight_gradient[at] = 0;
      for (BackwardMemory& own : memories) u.weight_gradient[at] += own.of_matrix.at(i, o);
    });
  for (long c = 0; c < u.channels && u.depthwise_gradient; c++)
    for (long t = 0; t < u.taps; t++) {
      real& total = u.depthwise_gradient[c * u.taps + t] = 0;
      for (BackwardMemory& own : memories) total += own.of_filters[c / LANES][t][c % LANES];
    }
}

// The block before it, if there is one, takes its sums while an image's gradient is in the cache.
static void backward(const Layout& u, NormSums* of_before) {
  const bool learns = BackwardMemory::learns(u);
  const ThroughNorm norm(u);
  Matrix transposed(u.outputs, u.channels, u.groups);
  u.each_weight([&](long i, long o, long at) { transposed.at(o, i) = u.weight[at]; });
  Planes flipped = u.filters;
  for (long v = 0; v < u.depth; v++) std::reverse(flipped[v], flipped[v] + u.taps);
  auto memories = for_each_thread<BackwardMemory>(u);

  u.each_image(false, [&](long thread, long n) {
    BackwardMemory& own = memories[thread];
    if (learns) u.paint(n, own.canvas);
    u.each_band(n, [&](const Band band) {
      for (long v = 0; v < u.out_depth; v++) {
        const auto of_product = norm.of_product(n, v);
        const long first = band.first_row * u.out_width;
        for (long p = 0; p < band.pixels; p++) own.of_product[v][p] = of_product(first + p);
      }
      want_for_backward(u, n, band, own.ahead);
      if (u.weight_gradient) {
        u.filter_band(own.canvas, band, own.filtered, own.ahead);
        own.of_matrix.add_gradient(own.filtered, own.of_product, band.pixels, own.ahead);
      }
      transposed.multiply(own.of_product, band.pixels, own.filtered, own.ahead);
      if (u.is_pointwise && u.x_gradient)
        u.write_x_gradient(own.filtered, 0, band.start, band.pixels);
      for (long v = 0; v < u.depth && !u.is_pointwise; v++)
        for (long row = band.first_row; row < band.end_row; row++)
          std::copy_n(own.filtered[v] + (row - band.first_row) * u.out_width, u.out_width,
                      own.of_filtered[v] + u.inside_canvas(row));
    });
    if (!u.is_pointwise) through_depthwise(u, flipped, n, own);
    if (of_before) of_before->add(n);
  });
  write_weight_gradients(u, memories);
}

}  // namespace separable
