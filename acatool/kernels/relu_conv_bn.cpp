// ReLU, a depthwise convolution, a pointwise one and batch norm as one CPU kernel; see cpu.py.
//
// Run as four layers, each pass sends the whole batch through memory. Here one image at a time
// stays in the cache, and only the pointwise product is kept for the backward pass. All is
// channels-last. The compiler's command line defines `real`.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>
#include <vector>

#include "lanes.h"

extern "C" int omp_get_thread_num();  // declared here, because Apple's compiler has no omp.h

constexpr long BLOCK = 8;  // pixels in flight: enough sums to hide the latency of a multiply-add
constexpr long GUARD = 8;  // spare vectors, so that two threads' buffers share no cache line

struct Arguments {  // field for field as in cpu.py
  long images, height, width, inputs, copies, outputs, groups, kernel, stride, dilation;
  long x_pitch, y_pitch, threads;  // a pitch is the distance between pixels
  double epsilon;
  const real *x, *depthwise, *pointwise, *scale, *shift, *onto, *y_gradient;
  real *product, *moments, *y;  // moments: each output's mean, then its variance
  real *x_gradient, *depthwise_gradient, *pointwise_gradient, *scale_gradient, *shift_gradient;
};

// A block-diagonal matrix, stored in full with a row for each input.
struct Matrix {
  long group_inputs, group_outputs, outputs, row;
  Vectors values;

  Matrix(long inputs, long outputs, long groups)
      : group_inputs(inputs / groups), group_outputs(outputs / groups), outputs(outputs),
        row(vectors(outputs)), values(inputs * row) {}

  real& at(long input, long output) { return scalars(&values[input * row])[output]; }
  // The inputs that reach the outputs in vector v.
  long first(long v) const { return v * LANES / group_outputs * group_inputs; }
  long last(long v) const {
    return ((std::min((v + 1) * LANES, outputs) - 1) / group_outputs + 1) * group_inputs;
  }

  // A block holds each pixel's vectors side by side.
  void multiply(const Vectors& block, Vectors& result) const {
    const real* in = scalars(block.data());
    const long pitch = block.size() / BLOCK * LANES;
    for (long v = 0; v < row; v++) {
      vec sums[BLOCK] = {};
      for (long i = first(v), end = last(v); i < end; i++)
        for (long j = 0; j < BLOCK; j++) sums[j] += in[j * pitch + i] * values[i * row + v];
      for (long j = 0; j < BLOCK; j++) result[j * row + v] = sums[j];
    }
  }

  void add_gradient(const Vectors& block, const Vectors& result_gradient) {
    const real* in = scalars(block.data());
    const long pitch = block.size() / BLOCK * LANES;
    for (long v = 0; v < row; v++) {
      vec out[BLOCK];
      for (long j = 0; j < BLOCK; j++) out[j] = result_gradient[j * row + v];
      for (long i = first(v), end = last(v); i < end; i++) {
        vec sum = {};
        for (long j = 0; j < BLOCK; j++) sum += in[j * pitch + i] * out[j];
        values[i * row + v] += sum;
      }
    }
  }
};

// The sizes, and the weights as the loops want them. A canvas is one image with its zero border.
struct Layout : Arguments {
  long channels, depth, padding, out_height, out_width, pixels, canvas_width, canvas_size;
  std::vector<long> origins, taps;  // in a canvas: each output's window, and the places in one
  Vectors filters, flipped_filters;

  explicit Layout(const Arguments& arguments) : Arguments(arguments) {
    channels = inputs * copies, depth = vectors(channels), padding = dilation * ((kernel - 1) / 2);
    out_height = (height + stride - 1) / stride, out_width = (width + stride - 1) / stride;
    pixels = out_height * out_width;
    const long border = dilation * (kernel - 1);
    canvas_width = width + border, canvas_size = (height + border) * canvas_width * depth;
    origins.resize(pixels + BLOCK);  // a last block's spare pixels look at the first window
    for (long p = 0; p < pixels; p++)
      origins[p] = (p / out_width * canvas_width + p % out_width) * stride * depth;
    filters.resize(kernel * kernel * depth);
    for (long t = 0; t < kernel * kernel; t++) {
      taps.push_back((t / kernel * canvas_width + t % kernel) * dilation * depth);
      for (long c = 0; c < channels; c++)
        scalars(&filters[t * depth])[c] = depthwise ? depthwise[c * kernel * kernel + t] : 1;
    }
    for (long t = kernel * kernel - 1; t >= 0; t--)
      for (long v = 0; v < depth; v++) flipped_filters.push_back(filters[t * depth + v]);
  }

  // Calls visit(input, output, position in `pointwise`).
  template <class Visit> void each_weight(Visit visit) const {
    const long fan_in = channels / groups, fan_out = outputs / groups;
    for (long o = 0; o < outputs; o++)
      for (long i = 0, base = o / fan_out * fan_in; i < fan_in; i++)
        visit(base + i, o, o * fan_in + i);
  }

  // Calls visit(pixel of x, first channel, how many, its first copy's place in the canvas).
  template <class Visit> void each_input(long image, Vectors& canvas, Visit visit) const {
    for (long h = 0; h < height; h++) {
      real* place = scalars(&canvas[((h + padding) * canvas_width + padding) * depth]);
      for (long w = 0; w < width; w++, place += depth * LANES)
        for (long c = 0; c < inputs; c += LANES)
          visit((image * height + h) * width + w, c, inputs - c, place + c);
    }
  }

  void paint(long image, Vectors& canvas) const {
    each_input(image, canvas, [&](long pixel, long c, long count, real* place) {
      const vec value = load(x + pixel * x_pitch + c, count), zero = {};
      for (long t = 0; t < copies; t++) store(place + t * inputs, value < 0 ? zero : value, count);
    });
  }

  // From the gradients of a pixel's copies, through the ReLU.
  void store_x_gradient(long pixel, long c, long count, const real* place) const {
    vec sum = {}, zero = {}, value = load(x + pixel * x_pitch + c, count);
    for (long t = 0; t < copies; t++) sum += load(place + t * inputs, count);
    store(x_gradient + pixel * inputs + c, value <= 0 ? zero : sum, count);
  }

  // At stride 1, x's gradient is a convolution with the flipped filters. That keeps its sums in
  // registers, where scattering each output's gradient over its window stores once for each tap.
  bool gathers() const { return stride == 1 && kernel % 2; }

  void gather_x_gradient(long image, const Vectors& canvas, Vectors& block) const {
    for (long p = 0; p < pixels; p += BLOCK) {
      filter(flipped_filters, canvas, p, block);
      for (long j = 0; j < std::min(BLOCK, pixels - p); j++)
        for (long c = 0; c < inputs; c += LANES)
          store_x_gradient(image * pixels + p + j, c, inputs - c, scalars(&block[j * depth]) + c);
    }
  }

  void filter(const Vectors& weights, const Vectors& canvas, long p, Vectors& block) const {
    for (long v = 0; v < depth; v++) {
      vec sums[BLOCK] = {};
      for (size_t t = 0; t < taps.size(); t++)
        for (long j = 0; j < BLOCK; j++)
          sums[j] += weights[t * depth + v] * canvas[origins[p + j] + taps[t] + v];
      for (long j = 0; j < BLOCK; j++) block[j * depth + v] = sums[j];
    }
  }

  // Calls visit(position in `filters`, the block's canvas positions less the origins, its values).
  template <class Visit> void each_tap(const Vectors& block, Visit visit) const {
    for (long v = 0; v < depth; v++) {
      vec values[BLOCK];
      for (long j = 0; j < BLOCK; j++) values[j] = block[j * depth + v];
      for (size_t t = 0; t < taps.size(); t++) visit(t * depth + v, taps[t] + v, values);
    }
  }

  real inverse_deviation(long o) const { return 1 / std::sqrt(moments[outputs + o] + epsilon); }
  real gain(long o) const { return (scale ? scale[o] : 1) * inverse_deviation(o); }

  template <class Value> Vectors per_output(Value value) const {
    Vectors result(vectors(outputs));
    for (long o = 0; o < outputs; o++) scalars(result.data())[o] = value(o);
    return result;
  }

  // An image's sum of term(pixel, first channel, how many), for each output.
  template <class Term> void sum_pixels(long image, real* sums, Term term) const {
    for (long o = 0; o < outputs; o += LANES) {
      vec sum = {};
      for (long p = image * pixels, end = p + pixels; p < end; p++) sum += term(p, o, outputs - o);
      store(sums + image * outputs + o, sum, outputs - o);
    }
  }

  double sum_images(const std::vector<real>& sums, long o) const {
    double sum = 0;
    for (long n = 0; n < images; n++) sum += sums[n * outputs + o];
    return sum;
  }

  vec product_at(long p, long o) const { return load(product + p * outputs + o, outputs - o); }
};

// One thread's working memory. It is allocated before the threads start, because an exception
// cannot leave a parallel region.
struct Scratch {
  Vectors canvas, canvas_gradient, filtered, block, mean;

  Scratch(const Layout& u, bool reads_x, bool writes_x_gradient)
      : canvas(reads_x ? u.canvas_size : 0), canvas_gradient(writes_x_gradient ? u.canvas_size : 0),
        filtered(BLOCK * u.depth + GUARD), block(BLOCK * vectors(u.outputs) + GUARD),
        mean(vectors(u.outputs) + GUARD) {
    filtered.resize(filtered.size() - GUARD);
    block.resize(block.size() - GUARD);
  }
};

static std::vector<Scratch> scratches(const Layout& u, bool reads_x, bool writes_x_gradient) {
  std::vector<Scratch> result;
  result.reserve(u.threads);
  for (long thread = 0; thread < u.threads; thread++)
    result.emplace_back(u, reads_x, writes_x_gradient);
  return result;
}

static void run_forward(const Layout& u) {
  Matrix matrix(u.channels, u.outputs, u.groups);
  u.each_weight([&](long i, long o, long at) { matrix.at(i, o) = u.pointwise[at]; });
  // Squares are taken about each image's own mean, so a large mean costs the variance no digits.
  std::vector<real> sums(u.images * u.outputs), squares(sums.size());
  std::vector<Scratch> scratch = scratches(u, true, false);
#pragma omp parallel num_threads(u.threads)
  {
    Scratch& own = scratch[omp_get_thread_num()];
    Vectors &canvas = own.canvas, &filtered = own.filtered, &block = own.block, &mean = own.mean;
#pragma omp for schedule(static)
    for (long n = 0; n < u.images; n++) {
      u.paint(n, canvas);
      for (long p = 0; p < u.pixels; p += BLOCK) {
        u.filter(u.filters, canvas, p, filtered);
        matrix.multiply(filtered, block);
        for (long j = 0; j < std::min(BLOCK, u.pixels - p); j++)
          for (long v = 0; v < matrix.row; v++)
            store(u.product + (n * u.pixels + p + j) * u.outputs + v * LANES,
                  block[j * matrix.row + v], u.outputs - v * LANES);
      }
      u.sum_pixels(n, sums.data(), [&](long p, long o, long) { return u.product_at(p, o); });
      for (long o = 0; o < u.outputs; o++)
        scalars(mean.data())[o] = sums[n * u.outputs + o] / u.pixels;
      u.sum_pixels(n, squares.data(), [&](long p, long o, long) {
        const vec centred = u.product_at(p, o) - mean[o / LANES];
        return centred * centred;
      });
    }
  }
  for (long o = 0; o < u.outputs; o++) {
    const double count = u.images * u.pixels, mean = u.sum_images(sums, o) / count;
    double spread = u.sum_images(squares, o);
    for (long n = 0; n < u.images; n++)
      spread += u.pixels * std::pow(double(sums[n * u.outputs + o]) / u.pixels - mean, 2);
    u.moments[o] = mean, u.moments[u.outputs + o] = spread / count;
  }
  const Vectors mean = u.per_output([&](long o) { return u.moments[o]; });
  const Vectors gain = u.per_output([&](long o) { return u.gain(o); });
  const Vectors shift = u.per_output([&](long o) { return u.shift ? u.shift[o] : 0; });
#pragma omp parallel for num_threads(u.threads) schedule(static)
  for (long p = 0; p < u.images * u.pixels; p++)
    for (long v = 0, o = 0; o < u.outputs; v++, o += LANES) {
      vec y = (u.product_at(p, o) - mean[v]) * gain[v] + shift[v];
      if (u.onto) y += load(u.onto + p * u.y_pitch + o, u.outputs - o);
      store(u.y + p * u.outputs + o, y, u.outputs - o);
    }
}

// A gradient whose pointer is null is not wanted, and not computed.
static void run_backward(const Layout& u) {
  const Vectors mean = u.per_output([&](long o) { return u.moments[o]; });
  auto incoming = [&](long p, long o, long count) {
    return load(u.y_gradient + p * u.y_pitch + o, count);
  };
  std::vector<real> sums(u.images * u.outputs), slopes(sums.size());
#pragma omp parallel for num_threads(u.threads) schedule(static)
  for (long n = 0; n < u.images; n++) {
    u.sum_pixels(n, sums.data(), incoming);
    u.sum_pixels(n, slopes.data(), [&](long p, long o, long count) {
      return incoming(p, o, count) * (u.product_at(p, o) - mean[o / LANES]);
    });
  }
  for (long o = 0; o < u.outputs; o++) {
    u.shift_gradient[o] = u.sum_images(sums, o);
    u.scale_gradient[o] = u.sum_images(slopes, o) * u.inverse_deviation(o);
  }
  if (!(u.x_gradient || u.depthwise_gradient || u.pointwise_gradient)) return;

  const long count = u.images * u.pixels, row = vectors(u.outputs);
  const Vectors gain = u.per_output([&](long o) { return u.gain(o); });
  const Vectors level = u.per_output([&](long o) { return u.shift_gradient[o] / count; });
  const Vectors slope =
      u.per_output([&](long o) { return u.scale_gradient[o] * u.inverse_deviation(o) / count; });
  Matrix transposed(u.outputs, u.channels, u.groups);
  u.each_weight([&](long i, long o, long at) { transposed.at(o, i) = u.pointwise[at]; });
  // Each thread has its own sums, added in a fixed order, so that a run repeats bit for bit.
  std::vector<Matrix> matrices(u.threads, Matrix(u.channels, u.outputs, u.groups));
  std::vector<Vectors> filters(u.threads, Vectors(u.filters.size()));
  const long centre = u.taps[u.taps.size() / 2];
  const bool learns = u.depthwise_gradient || u.pointwise_gradient;
  std::vector<Scratch> scratch = scratches(u, learns, u.x_gradient);
#pragma omp parallel num_threads(u.threads)
  {
    Scratch& own = scratch[omp_get_thread_num()];
    Vectors &canvas = own.canvas, &back = own.canvas_gradient;
    Vectors &block = own.block, &filtered = own.filtered;
    Vectors& own_filters = filters[omp_get_thread_num()];
#pragma omp for schedule(static)
    for (long n = 0; n < u.images; n++) {
      if (learns) u.paint(n, canvas);
      if (!u.gathers()) std::fill(back.begin(), back.end(), vec{});
      for (long p = 0; p < u.pixels; p += BLOCK) {
        for (long j = 0, at = n * u.pixels + p; j < BLOCK; j++, at++)
          for (long v = 0, o = 0; v < row; v++, o += LANES)
            block[j * row + v] = p + j >= u.pixels ? vec{}
                : gain[v] * (incoming(at, o, u.outputs - o) - level[v] -
                             slope[v] * (u.product_at(at, o) - mean[v]));
        if (u.pointwise_gradient) {
          u.filter(u.filters, canvas, p, filtered);
          matrices[omp_get_thread_num()].add_gradient(filtered, block);
        }
        transposed.multiply(block, filtered);
        const long* origins = &u.origins[p];
        if (u.depthwise_gradient)
          u.each_tap(filtered, [&](long filter, long tap, const vec* values) {
            vec sum = {};
            for (long j = 0; j < BLOCK; j++) sum += values[j] * canvas[origins[j] + tap];
            own_filters[filter] += sum;
          });
        if (u.x_gradient && u.gathers())
          for (long j = 0; j < std::min(BLOCK, u.pixels - p); j++)
            for (long v = 0; v < u.depth; v++)
              back[origins[j] + centre + v] = filtered[j * u.depth + v];
        else if (u.x_gradient)
          u.each_tap(filtered, [&](long filter, long tap, const vec* values) {
            const vec weight = u.filters[filter];
            for (long j = 0; j < BLOCK; j++) back[origins[j] + tap] += weight * values[j];
          });
      }
      if (u.x_gradient && u.gathers())
        u.gather_x_gradient(n, back, filtered);
      else if (u.x_gradient)
        u.each_input(n, back, [&](long pixel, long c, long count, real* place) {
          u.store_x_gradient(pixel, c, count, place);
        });
    }
  }
  for (long thread = 0, taps = u.taps.size(); thread < u.threads; thread++) {
    auto add = [&](real& total, real part) { total = (thread ? total : 0) + part; };
    if (u.pointwise_gradient)
      u.each_weight([&](long i, long o, long at) {
        add(u.pointwise_gradient[at], matrices[thread].at(i, o));
      });
    for (long c = 0; u.depthwise_gradient && c < u.channels; c++)
      for (long t = 0; t < taps; t++)
        add(u.depthwise_gradient[c * taps + t], scalars(&filters[thread][t * u.depth])[c]);
  }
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
