// A block whose convolution is a dense 3×3 one, perhaps with a 2×2 max pool after it.
// Each thread takes its images' tiles in groups, whose transforms stay in the cache.
#pragma once

#include "block.h"
#include "winograd.h"

namespace dense {

constexpr long GROUP = 16, TAPS = 9;
constexpr long WIDEST_VECTOR = 16;  // lanes, as in fused.py
typedef uint8_t bytes __attribute__((vector_size(LANES), aligned(1)));

struct Tile {
  long image, top, left;
  long rows, columns;  // that lie in the image
};

struct Layout : Block {
  long across = (width + TILE - 1) / TILE, tiles = across * ((height + TILE - 1) / TILE);
  long winners_pitch = rounded_up(outputs, WIDEST_VECTOR);

  explicit Layout(const Block& block) : Block(block) {}

  Tile tile(long number) const {
    const long top = number % tiles / across * TILE, left = number % across * TILE;
    return {number / tiles, top, left, std::min(height - top, TILE), std::min(width - left, TILE)};
  }

  // Calls visit(thread, first tile, tiles, whether it is the thread's first group).
  template <class Visit> void each_group(Visit visit) const {
    each_thread([&](long thread) {
      const long start = first_image(thread) * tiles, end = first_image(thread + 1) * tiles;
      for (long first = start; first < end; first += GROUP)
        visit(thread, first, std::min(GROUP, end - first), first == start);
    });
  }

  template <class Real> Column<Real> like_x(Real* tensor, long pitch, long image, long v) const {
    return {tensor, pitch, inputs, image * height * width, v};
  }

  // The pixel at row i and column j of a tile's patch, or -1 in the padding.
  long under(Tile tile, long i, long j) const {
    const unsigned long row = tile.top + i - 1, column = tile.left + j - 1;
    return row < size_t(height) && column < size_t(width) ? row * width + column : -1;
  }

  // The output's pixel for row i and column j of a tile, which count pooled pixels.
  long output_pixel(Tile tile, long i, long j) const {
    const long halvings = pool - 1;
    return ((tile.top >> halvings) + i) * out_width + (tile.left >> halvings) + j;
  }

  bytes& winner(long image, long pixel, long v) const {
    return *reinterpret_cast<bytes*>(winners + (image * pixels + pixel) * winners_pitch + v * LANES);
  }

  // The weights lie as outputs × taps × inputs, as those of a channels-last convolution do.
  template <class Real> Column<Real> taps_of(Real* tensor, long output, long v) const {
    return {tensor, inputs, inputs, output * TAPS, v};
  }
};

// G g Gᵀ, with a row for each output; or, for the forward pass, for each input.
static Matrices transformed_filters(const Layout& u, bool by_input) {
  const long rows = by_input ? u.inputs : u.outputs, columns = by_input ? u.outputs : u.inputs;
  Matrices filters(rows, vectors(columns));
  u.each_thread([&](long thread) {
    for (long v = 0; v < filters.depth; v++)
      for (long row = rows * thread / u.threads; row < rows * (thread + 1) / u.threads; row++) {
        const auto tap = [&](long i, long j) {
          if (!by_input) return u.taps_of(u.weight, row, v)[3 * i + j];
          vec values = {};
          for (long lane = 0; lane < std::min(LANES, columns - v * LANES); lane++)
            values[lane] = u.weight[((v * LANES + lane) * TAPS + 3 * i + j) * u.inputs + row];
          return values;
        };
        transform<G>(tap, filters.writer(row, v));
      }
  });
  return filters;
}

// Bᵀ d B, of relu(x).
static void transform_patches(const Layout& u, long first, long count, const Matrices& patches) {
  const vec zero = {}, least = u.rectifies ? zero : zero - INFINITY;
  for (long t = 0; t < count; t++) {
    const Tile tile = u.tile(first + t);
    for (long v = 0; v < u.depth; v++) {
      const auto x = u.like_x(u.x, u.x_pitch, tile.image, v);
      const auto read = [&](long i, long j) {
        const long pixel = u.under(tile, i, j);
        const vec value = pixel < 0 ? zero : x[pixel];
        return value < least ? least : value;
      };
      transform<B_T>(read, patches.writer(t, v));
    }
  }
}

struct Memory {
  Matrices of_inputs, of_outputs;  // a row for each tile

  explicit Memory(const Layout& u) : of_inputs(GROUP, u.depth), of_outputs(GROUP, u.out_depth) {
    for (const Matrices* each : {&of_inputs, &of_outputs})  // a last group leaves rows unwritten
      std::fill_n((*each)[0], POINTS * each->size, vec{});
  }
};

// The first of equal values wins, and so does NaN, as in torch.
static vec pooled(const vec (&values)[TILE][TILE], Tile tile, long i, long j, bytes& winner) {
  vec most = values[2 * i][2 * j];
  places place = {};
  for (whole k = 1; k < 4; k++) {
    const long row = 2 * i + k / 2, column = 2 * j + k % 2;
    if (row >= tile.rows || column >= tile.columns) continue;
    const vec value = values[row][column];
    const auto wins = (value > most) | (value != value);
    most = wins ? value : most;
    place = wins ? places{} + k : place;
  }
  winner = __builtin_convertvector(place, bytes);
  return most;
}

static void write_tile(const Layout& u, Tile tile, long v, const vec (&values)[TILE][TILE],
                       Moments& moments) {
  const long halvings = u.pool - 1;
  const long rows = (tile.rows + halvings) >> halvings;
  const long columns = (tile.columns + halvings) >> halvings;
  const Column<real> product(u.product, u.outputs, u.outputs, tile.image * u.pixels, v);
  vec written[TILE * TILE];
  for (long i = 0; i < rows; i++)
    for (long j = 0; j < columns; j++) {
      const long pixel = u.output_pixel(tile, i, j);
      const vec value =
          halvings ? pooled(values, tile, i, j, u.winner(tile.image, pixel, v)) : values[i][j];
      product.store(pixel, written[i * columns + j] = value);
    }
  const long earlier = (tile.top >> halvings) * u.out_width + (tile.left >> halvings) * rows;
  moments.add(tile.image, v, written, rows * columns, earlier);
}

static void convolve(const Layout& u) {
  const Matrices filters = transformed_filters(u, true);
  Moments moments(u, u.outputs);
  const auto memories = for_each_thread<Memory>(u);
  u.each_group([&](long thread, long first, long count, bool) {
    const Matrices &patches = memories[thread].of_inputs, &products = memories[thread].of_outputs;
    transform_patches(u, first, count, patches);
    for (long point = 0; point < POINTS; point++)
      multiply({scalars(patches[point]), u.depth * LANES, 1}, filters[point], count, u.inputs,
               u.out_depth, false, products[point]);
    for (long t = 0; t < count; t++) {
      const Tile tile = u.tile(first + t);
      for (long v = 0; v < u.out_depth; v++) {
        vec values[TILE][TILE];
        transform<A_T>(products.reader(t, v), [&](long i, long j, vec sum) { values[i][j] = sum; });
        write_tile(u, tile, v, values, moments);
      }
    }
  });
  moments.write(u.pixels, u.moments);
}

// The backward pass takes the same steps in reverse, each transposed. `of_a` is a's gradient.

static void transform_gradients(const Layout& u, const ThroughNorm& norm, long first, long count,
                                const Matrices& of_products) {
  for (long t = 0; t < count; t++) {
    const Tile tile = u.tile(first + t);
    for (long v = 0; v < u.out_depth; v++) {
      const auto of_product = norm.of_product(tile.image, v);
      const auto read = [&](long i, long j) {
        if (i >= tile.rows || j >= tile.columns) return vec{};
        if (u.pool == 1) return of_product(u.output_pixel(tile, i, j));
        const long pixel = u.output_pixel(tile, i / 2, j / 2);
        const places place = __builtin_convertvector(u.winner(tile.image, pixel, v), places);
        return place == whole(i % 2 * 2 + j % 2) ? of_product(pixel) : vec{};
      };
      transform<A_T, true>(read, of_products.writer(t, v));
    }
  }
}

// Patches overlap, so an image's gradient is cleared before its first tile, and passes the ReLU
// after its last. What other blocks have added has passed the same ReLU.
static void add_x_gradient(const Layout& u, long first, long count, const Matrices& of_patches) {
  const long pixels = u.height * u.width;
  for (long t = 0; t < count; t++) {
    const Tile tile = u.tile(first + t);
    const long place = (first + t) % u.tiles;
    for (long v = 0; v < u.depth; v++) {
      const auto x = u.like_x(u.x, u.x_pitch, tile.image, v);
      const auto of_x = u.like_x(u.x_gradient, u.inputs, tile.image, v);
      if (place == 0 && !u.adds)
        for (long p = 0; p < pixels; p++) of_x.store(p, vec{});
      transform<B_T, true>(of_patches.reader(t, v), [&](long i, long j, vec value) {
        if (const long pixel = u.under(tile, i, j); pixel >= 0) of_x.store(pixel, of_x[pixel] + value);
      });
      if (place == u.tiles - 1 && u.rectifies)
        for (long p = 0; p < pixels; p++) of_x.store(p, x[p] <= 0 ? vec{} : of_x[p]);
    }
  }
}

// Each thread has its own sums, which are added in a fixed order, so that a run repeats bit for bit.
struct FilterGradient : Matrices {
  explicit FilterGradient(const Layout& u)
      : Matrices(u.weight_gradient ? rounded_up(u.outputs, SUM_ROWS) : 0, u.depth) {}
};

static void write_weight_gradient(const Layout& u, const std::vector<FilterGradient>& parts) {
  u.each_thread([&](long thread) {
    for (long o = u.outputs * thread / u.threads; o < u.outputs * (thread + 1) / u.threads; o++)
      for (long v = 0; v < u.depth; v++) {
        const auto total = [&](long i, long j) {
          vec sum = {};
          for (const FilterGradient& part : parts) sum += part.reader(o, v)(i, j);
          return sum;
        };
        const auto of_taps = u.taps_of(u.weight_gradient, o, v);
        transform<G, true>(total, [&](long i, long j, vec sum) { of_taps.store(3 * i + j, sum); });
      }
  });
}

static void backward(const Layout& u) {
  const ThroughNorm norm(u);
  const Matrices filters = u.x_gradient ? transformed_filters(u, false) : Matrices(0, 0);
  const auto memories = for_each_thread<Memory>(u);
  const auto of_filters = for_each_thread<FilterGradient>(u);
  const long pitch = u.out_depth * LANES;
  u.each_group([&](long thread, long first, long count, bool is_first) {
    const Matrices &patches = memories[thread].of_inputs;  // and then their gradient
    const Matrices &of_products = memories[thread].of_outputs;
    transform_gradients(u, norm, first, count, of_products);
    if (u.weight_gradient) transform_patches(u, first, count, patches);
    for (long point = 0; point < POINTS; point++) {
      const real* gradient = scalars(of_products[point]);
      if (u.weight_gradient)
        multiply({gradient, 1, pitch}, patches[point], u.outputs, count, u.depth, !is_first,
                 of_filters[thread][point]);
      if (u.x_gradient)
        multiply({gradient, pitch, 1}, filters[point], count, u.outputs, u.depth, false,
                 patches[point]);
    }
    if (u.x_gradient) add_x_gradient(u, first, count, patches);
  });
  if (u.weight_gradient) write_weight_gradient(u, of_filters);
}

}  // namespace dense
