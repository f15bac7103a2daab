// A mixed operation's skip and 3×3 pools, for all the edges that leave a state; see weightless.py.
// The pools are cheap to compute again, so none is ever written to memory.
#pragma once

#include <utility>

#include "parallel.h"

namespace weightless {

enum Op { MAXIMUM, AVERAGE, SKIP, OPS };
constexpr long POOLS = SKIP;
constexpr long ROWS_AHEAD = 2;  // that are prefetched

struct Arguments : Batch {  // field for field as in cpu.py
  long height, width, channels, copies, stride, normalises, x_pitch, y_pitch;
  double epsilon;
  const real *x, *y_gradient;
  const real* strengths[OPS];  // for each stacked channel; null if the edges lack the operation
  real *moments, *y, *x_gradient;  // moments: each pool's means, then its variances
  real* strength_gradients;        // operations × stacked channels
};

struct Window {  // its bounds, without the padding
  long top, bottom, left, right;

  real share() const { return real(1) / ((bottom - top) * (right - left)); }
};

struct Results {  // of the operations at one pixel
  vec of[OPS];
  places winner;  // the pixel that holds the maximum
};

struct Layout : Arguments {
  long depth = vectors(channels), outputs = copies * channels;
  long out_height = (height + stride - 1) / stride, out_width = (width + stride - 1) / stride;
  long pixels = out_height * out_width;
  Planes weights = Planes(copies * depth, OPS), means = Planes(depth, OPS), gains = Planes(depth, OPS);

  explicit Layout(const Arguments& arguments) : Arguments(arguments) {
    for (long op = 0; op < OPS; op++)
      for (long c = 0; c < channels; c++) {
        gains[c / LANES][op][c % LANES] = 1;
        for (long edge = 0; edge < copies && strengths[op]; edge++)
          weights[edge * depth + c / LANES][op][c % LANES] = strengths[op][edge * channels + c];
      }
  }

  void read_moments() {
    for (long op = 0; op < POOLS && normalises; op++)
      for (long c = 0; c < channels; c++) {
        const real* own = moments + 2 * op * channels;
        means[c / LANES][op][c % LANES] = own[c];
        gains[c / LANES][op][c % LANES] = 1 / std::sqrt(own[channels + c] + epsilon);
      }
  }

  template <class Real> Column<Real> like_x(Real* tensor, long pitch, long image, long v) const {
    return {tensor, pitch, channels, image * height * width, v};
  }

  template <class Real>
  Column<Real> like_y(Real* tensor, long pitch, long image, long edge, long v) const {
    return {tensor + edge * channels, pitch, channels, image * pixels, v};
  }

  Window window(long row, long column) const {
    const long y = row * stride, x = column * stride;
    return {std::max(y - 1, 0L), std::min(y + 2, height), std::max(x - 1, 0L), std::min(x + 2, width)};
  }

  // One row of the output. The first of equal values wins, and so does NaN, as in torch.
  void compute(long image, long v, long row, Results* results) const {
    const auto values = like_x(x, x_pitch, image, v);
    const vec *mean = means[v], *gain = gains[v];
    for (long column = 0; column < out_width; column++) {
      const Window w = window(row, column);
      values.prefetch((w.bottom + ROWS_AHEAD) * width + w.left);
      vec sum = {}, most = values[w.top * width + w.left];
      places winner = places{} + whole(w.top * width + w.left);
      for (long i = w.top; i < w.bottom; i++)
        for (whole p = i * width + w.left; p < i * width + w.right; p++) {
          const vec value = values[p];
          sum += value;
          if (!strengths[MAXIMUM]) continue;
          const auto wins = (value > most) | (value != value);
          most = wins ? value : most;
          winner = wins ? places{} + p : winner;
        }
      Results& own = results[column];
      own.of[MAXIMUM] = strengths[MAXIMUM] ? (most - mean[MAXIMUM]) * gain[MAXIMUM] : vec{};
      own.of[AVERAGE] = (sum * w.share() - mean[AVERAGE]) * gain[AVERAGE];
      own.of[SKIP] = strengths[SKIP] ? values[row * width + column] : vec{};
      own.winner = winner;
    }
  }
};

struct Memory {
  std::vector<Results> results, gradients;  // of a row
  Vectors row, of_x;                        // `of_x` is one vector of an image's channels

  explicit Memory(const Layout& u)
      : results(u.out_width), gradients(u.out_width), row(u.out_width),
        of_x(u.x_gradient ? u.height * u.width : 0) {}
};

// Calls visit(memory, image, vector, row), with that row's results in the memory.
template <class Visit> void each_row(const Layout& u, bool backwards, Visit visit) {
  auto memories = for_each_thread<Memory>(u);
  u.each_image(backwards, [&](long thread, long n) {
    for (long v = 0; v < u.depth; v++)
      for (long row = 0; row < u.out_height; row++) {
        u.compute(n, v, row, memories[thread].results.data());
        visit(memories[thread], n, v, row);
      }
  });
}

static void measure_pools(const Layout& u) {
  Moments moments[POOLS] = {Moments(u, u.channels), Moments(u, u.channels)};
  each_row(u, true, [&](Memory& own, long n, long v, long row) {
    for (long op = 0; op < POOLS; op++) {
      for (long p = 0; p < u.out_width; p++) own.row[p] = own.results[p].of[op];
      moments[op].add(n, v, own.row.data(), u.out_width, row * u.out_width);
    }
  });
  for (long op = 0; op < POOLS; op++) moments[op].write(u.pixels, u.moments + 2 * op * u.channels);
}

static void forward(Layout u) {
  if (u.normalises) measure_pools(u);
  u.read_moments();
  each_row(u, false, [&](Memory& own, long n, long v, long row) {
    for (long edge = 0; edge < u.copies; edge++) {
      const vec* weights = u.weights[edge * u.depth + v];
      const auto y = u.like_y(u.y, u.outputs, n, edge, v);
      for (long column = 0, p = row * u.out_width; column < u.out_width; column++, p++) {
        y.prefetch(p + ROWS_AHEAD * u.out_width);
        vec sum = {};
        for (long op = 0; op < OPS; op++) sum += weights[op] * own.results[column].of[op];
        y.store(p, sum);
      }
    }
  });
}

// What batch norm takes off a pool's gradient: level + slope · its normalised value.
struct Corrections {
  Planes levels, slopes;
};

static Corrections strength_gradients(const Layout& u) {
  // For each edge, Σ gradient · result for each operation, and then Σ gradient.
  std::vector<Planes> sums(u.copies * (OPS + 1), Planes(u.depth, u.images));
  each_row(u, true, [&](Memory& own, long n, long v, long row) {
    for (long edge = 0; edge < u.copies; edge++) {
      const auto gradient = u.like_y(u.y_gradient, u.y_pitch, n, edge, v);
      vec totals[OPS + 1] = {};
      for (long column = 0; column < u.out_width; column++) {
        gradient.prefetch((row + ROWS_AHEAD) * u.out_width + column);
        const vec value = gradient[row * u.out_width + column];
        for (long op = 0; op < OPS; op++) totals[op] += value * own.results[column].of[op];
        totals[OPS] += value;
      }
      for (long k = 0; k <= OPS; k++) sums[edge * (OPS + 1) + k][v][n] += totals[k];
    }
  });
  Corrections corrections = {Planes(u.depth, OPS), Planes(u.depth, OPS)};
  for (long edge = 0; edge < u.copies; edge++)
    for (long c = 0; c < u.channels; c++) {
      const long stacked = edge * u.channels + c;
      const double level = u.sum_images(sums[edge * (OPS + 1) + OPS], c);
      for (long op = 0; op < OPS; op++) {
        const double slope = u.sum_images(sums[edge * (OPS + 1) + op], c);
        u.strength_gradients[op * u.outputs + stacked] = slope;
        if (!u.normalises || op == SKIP || !u.strengths[op]) continue;
        const double share = u.strengths[op][stacked] / double(u.images * u.pixels);
        corrections.levels[c / LANES][op][c % LANES] += share * level;
        corrections.slopes[c / LANES][op][c % LANES] += share * slope;
      }
    }
  return corrections;
}

// The gradients of a row's results, before the pools' batch norm.
static void gather_gradients(const Layout& u, const Corrections& corrections, long n, long v,
                             long row, Memory& own) {
  for (long column = 0; column < u.out_width; column++) {
    vec sums[OPS] = {};
    for (long edge = 0; edge < u.copies; edge++) {
      const auto gradient = u.like_y(u.y_gradient, u.y_pitch, n, edge, v);
      gradient.prefetch((row + ROWS_AHEAD) * u.out_width + column);
      const vec value = gradient[row * u.out_width + column];
      for (long op = 0; op < OPS; op++) sums[op] += u.weights[edge * u.depth + v][op] * value;
    }
    for (long op = 0; op < OPS; op++) {
      const vec slant = corrections.slopes[v][op] * own.results[column].of[op];
      own.gradients[column].of[op] = u.gains[v][op] * (sums[op] - corrections.levels[v][op] - slant);
    }
  }
}

static void scatter_gradients(const Layout& u, long row, Memory& own) {
  for (long column = 0; column < u.out_width; column++) {
    const Window w = u.window(row, column);
    const vec* gradient = own.gradients[column].of;
    const vec spread = gradient[AVERAGE] * w.share(), whole_share = spread + gradient[MAXIMUM];
    const places winner = own.results[column].winner;
    for (long i = w.top; i < w.bottom; i++)
      for (whole p = i * u.width + w.left; p < i * u.width + w.right; p++)
        own.of_x[p] += winner == p ? whole_share : spread;
    if (u.strengths[SKIP]) own.of_x[row * u.width + column] += gradient[SKIP];
  }
}

static void backward(Layout u) {
  u.read_moments();
  const Corrections corrections = strength_gradients(u);
  if (!u.x_gradient) return;
  each_row(u, false, [&](Memory& own, long n, long v, long row) {
    gather_gradients(u, corrections, n, v, row, own);
    scatter_gradients(u, row, own);
    if (row < u.out_height - 1) return;
    const auto of_x = u.like_x(u.x_gradient, u.channels, n, v);
    for (long p = 0; p < u.height * u.width; p++) of_x.store(p, std::exchange(own.of_x[p], vec{}));
  });
}

}  // namespace weightless
