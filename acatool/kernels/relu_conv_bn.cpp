// ReLU, a depthwise convolution, a pointwise one and batch norm as one CPU kernel; see cpu.py.
//
// Run as four layers, each pass sends the whole batch through memory. Here one image at a time
// stays in the cache, a band of its rows in the innermost one, and only the pointwise product is
// kept for the backward pass. Tensors are channels-last. The command line defines `real`.

#include <cmath>
#include <new>

#include "copies.h"
#include "depthwise.h"
#include "pointwise.h"

constexpr long BAND = 64;  // pixels, as far as whole rows allow

struct Arguments {  // field for field as in cpu.py
  long images, height, width, inputs, copies, outputs, groups, kernel, stride, dilation;
  long x_pitch, y_pitch, threads;  // a pitch is the distance between pixels
  double epsilon;
  const real *x, *depthwise, *pointwise, *scale, *shift, *onto, *keep, *y_gradient;
  real *product, *moments, *y;  // moments: each output's mean, then its variance
  real *x_gradient, *depthwise_gradient, *pointwise_gradient, *scale_gradient, *shift_gradient;
};

struct Band {  // of one image's output
  long first_row, end_row, pixels;
  long start;  // its first pixel, counted over the batch
};

// The sizes, and the weights as the loops want them.
struct Layout : Arguments {
  long channels = inputs * copies, depth = vectors(channels), out_depth = vectors(outputs);
  long out_height = (height + stride - 1) / stride, out_width = (width + stride - 1) / stride;
  long pixels = out_height * out_width, taps = kernel * kernel;
  long band_rows = std::max(BAND / out_width, 1L), band_size = band_rows * out_width + STRIP;
  long padding = dilation * ((kernel - 1) / 2), border = dilation * (kernel - 1);
  long canvas_pitch = rounded_up(out_width, STRIP) * stride + border;
  long canvas_size = (height + border) * canvas_pitch + STRIP;
  Sweep sweep = {{kernel, stride, dilation}, out_width, canvas_pitch, padding, padding + height};
  bool is_pointwise = !depthwise && stride == 1;  // then it needs no canvas
  Copies stacked = Copies(inputs, copies);
  Planes filters = Planes(depth, taps);

  explicit Layout(const Arguments& arguments) : Arguments(arguments) {
    for (long c = 0; c < channels; c++)
      for (long t = 0; t < taps; t++)
        filters[c / LANES][t][c % LANES] = depthwise ? depthwise[c * taps + t] : 1;
  }

  // Calls visit(input, output, position in `pointwise`).
  template <class Visit> void each_weight(Visit visit) const {
    const long fan_in = channels / groups, fan_out = outputs / groups;
    for (long o = 0; o < outputs; o++)
      for (long i = 0, base = o / fan_out * fan_in; i < fan_in; i++)
        visit(base + i, o, o * fan_in + i);
  }

  // Calls visit(thread, image). A thread has the same images in every pass, and a pass that goes
  // `backwards` starts with those that the last one left in the cache.
  template <class Visit> void each_image(bool backwards, Visit visit) const {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (long thread = 0; thread < threads; thread++) {
      const long first = images * thread / threads, end = images * (thread + 1) / threads;
      for (long n = first; n < end; n++) visit(thread, backwards ? first + end - 1 - n : n);
    }
  }

  template <class Visit> void each_band(long image, Visit visit) const {
    for (long row = 0; row < out_height; row += band_rows) {
      const long end = std::min(row + band_rows, out_height);
      visit(Band{row, end, (end - row) * out_width, image * pixels + row * out_width});
    }
  }

  template <class Real> Column<Real> column(Real* tensor, long pitch, Band band, long v) const {
    return {tensor, pitch, outputs, band.start, v};
  }

  long inside_canvas(long row) const { return (row + padding) * canvas_pitch + padding; }
  Planes make_canvas() const { return Planes(is_pointwise ? 0 : stacked.period, canvas_size); }

  void paint(long image, Planes& canvas) const {
    for (long row = 0; row < height && !is_pointwise; row++)
      for (long v = 0; v < stacked.period; v++)
        stacked.read(x + (image * height + row) * width * x_pitch, x_pitch, width, v,
                     canvas[v] + inside_canvas(row));
  }

  // What the pointwise convolution reads.
  void filter_band(const Planes& canvas, Band band, Planes& filtered, Prefetcher& ahead) const {
    for (long v = 0; v < depth; v++)
      if (is_pointwise)
        stacked.read(x + band.start * x_pitch, x_pitch, band.pixels, v, filtered[v]);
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
      stacked.write_gradient(planes, from, count, v, {x, x_pitch, inputs, start, v},
                             {x_gradient, inputs, inputs, start, v});
  }

  real kept(long image) const { return keep ? keep[image] : 1; }
  real inverse_deviation(long o) const { return 1 / std::sqrt(moments[outputs + o] + epsilon); }
  real gain(long o) const { return (scale ? scale[o] : 1) * inverse_deviation(o); }

  template <class Value> Vectors per_output(Value value) const {
    Vectors result(out_depth);
    for (long o = 0; o < outputs; o++) result[o / LANES][o % LANES] = value(o);
    return result;
  }

  // Of planes that have a vector for each image.
  double sum_images(const Planes& sums, long o) const {
    double sum = 0;
    for (long n = 0; n < images; n++) sum += sums[o / LANES][n][o % LANES];
    return sum;
  }
};

// A thread's working memory is allocated before the threads start, because an exception cannot
// leave a parallel region.
template <class Memory> std::vector<Memory> for_each_thread(const Layout& u) {
  std::vector<Memory> memories;
  memories.reserve(u.threads);
  for (long thread = 0; thread < u.threads; thread++) memories.emplace_back(u);
  return memories;
}

struct ForwardMemory {
  Planes canvas, filtered, product;
  Prefetcher ahead;

  explicit ForwardMemory(const Layout& u)
      : canvas(u.make_canvas()), filtered(u.depth, u.band_size),
        product(u.out_depth, u.band_size) {}
};

// Chan's update of a mean and of the squares about it. A large mean costs it no digits.
static void add_moments(const vec* values, long count, long earlier, vec& mean, vec& squares) {
  const vec own_mean = sum_over(count, [=](long p) { return values[p]; }) / real(count);
  const vec own_squares =
      sum_over(count, [=](long p) { return (values[p] - own_mean) * (values[p] - own_mean); });
  const vec gap = own_mean - mean;
  const real share = real(count) / (earlier + count);
  mean += gap * share;
  squares += own_squares + gap * (share * earlier) * gap;
}

static void convolve(const Layout& u) {
  Matrix matrix(u.channels, u.outputs, u.groups);
  u.each_weight([&](long i, long o, long at) { matrix.at(i, o) = u.pointwise[at]; });
  Planes means(u.out_depth, u.images), squares(u.out_depth, u.images);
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
        add_moments(values, band.pixels, band.first_row * u.out_width, means[v][n], squares[v][n]);
      }
    });
  });
  for (long o = 0; o < u.outputs; o++) {
    const double mean = u.sum_images(means, o) / u.images;
    double spread = u.sum_images(squares, o) / u.pixels;
    for (long n = 0; n < u.images; n++) {
      const double gap = means[o / LANES][n][o % LANES] - mean;
      spread += gap * gap;
    }
    u.moments[o] = mean;
    u.moments[u.outputs + o] = spread / u.images;
  }
}

static void normalise(const Layout& u) {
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

static void run_forward(const Layout& u) {
  convolve(u);
  normalise(u);
}

static void norm_gradients(const Layout& u, const Vectors& means) {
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

  static bool learns(const Layout& u) { return u.depthwise_gradient || u.pointwise_gradient; }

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
  if (u.pointwise_gradient)
    u.each_weight([&](long i, long o, long at) {
      u.pointwise_gradient[at] = 0;
      for (BackwardMemory& own : memories) u.pointwise_gradient[at] += own.of_matrix.at(i, o);
    });
  for (long c = 0; c < u.channels && u.depthwise_gradient; c++)
    for (long t = 0; t < u.taps; t++) {
      real& total = u.depthwise_gradient[c * u.taps + t] = 0;
      for (BackwardMemory& own : memories) total += own.of_filters[c / LANES][t][c % LANES];
    }
}

// A gradient whose pointer is null is not wanted, and not computed.
static void run_backward(const Layout& u) {
  const Vectors means = u.per_output([&](long o) { return u.moments[o]; });
  norm_gradients(u, means);
  const bool learns = BackwardMemory::learns(u);
  if (!(learns || u.x_gradient)) return;

  const long count = u.images * u.pixels;
  const Vectors gains = u.per_output([&](long o) { return u.gain(o); });
  const Vectors levels = u.per_output([&](long o) { return u.shift_gradient[o] / count; });
  const Vectors slopes =
      u.per_output([&](long o) { return u.scale_gradient[o] * u.inverse_deviation(o) / count; });
  Matrix transposed(u.outputs, u.channels, u.groups);
  u.each_weight([&](long i, long o, long at) { transposed.at(o, i) = u.pointwise[at]; });
  Planes flipped = u.filters;
  for (long v = 0; v < u.depth; v++) std::reverse(flipped[v], flipped[v] + u.taps);
  auto memories = for_each_thread<BackwardMemory>(u);

  u.each_image(false, [&](long thread, long n) {
    BackwardMemory& own = memories[thread];
    if (learns) u.paint(n, own.canvas);
    u.each_band(n, [&](const Band band) {
      for (long v = 0; v < u.out_depth; v++) {
        const auto gradient = u.column(u.y_gradient, u.y_pitch, band, v);
        const auto product = u.column(u.product, u.outputs, band, v);
        const vec gain = gains[v], level = levels[v], slope = slopes[v], mean = means[v];
        const real kept = u.kept(n);
        vec* of_product = own.of_product[v];
        for (long p = 0; p < band.pixels; p++)
          of_product[p] = gain * (kept * gradient[p] - level - slope * (product[p] - mean));
      }
      want_for_backward(u, n, band, own.ahead);
      if (u.pointwise_gradient) {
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
  });
  write_weight_gradients(u, memories);
}

static bool had_memory(void (*run)(const Layout&), const Arguments* arguments) {
  try {
    run(Layout(*arguments));
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

extern "C" int forward(const Arguments* arguments) { return had_memory(run_forward, arguments); }
extern "C" int backward(const Arguments* arguments) { return had_memory(run_backward, arguments); }
