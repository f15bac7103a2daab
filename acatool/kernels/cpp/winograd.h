// Winograd's F(4×4, 3×3), after Lavin and Gray (2016), with the points 0, ±1 and ±2.
//
// A 4×4 tile of the output is Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A, for the filter g and the 6×6 patch d. That
// takes 36 products in place of 144, and over the channels they are 36 products of matrices.
#pragma once

#include <memory>

#include "parallel.h"

constexpr long TILE = 4, PATCH = 6, POINTS = PATCH * PATCH;

constexpr real B_T[PATCH][PATCH] = {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0},
                                    {0, 4, -4, -1, 1, 0}, {0, -2, -1, 2, 1, 0},
                                    {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
constexpr real G[PATCH][3] = {{1. / 4, 0, 0},
                              {-1. / 6, -1. / 6, -1. / 6},
                              {-1. / 6, 1. / 6, -1. / 6},
                              {1. / 24, 1. / 12, 1. / 6},
                              {1. / 24, -1. / 12, 1. / 6},
                              {0, 0, 1}};
constexpr real A_T[TILE][PATCH] = {
    {1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0}, {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}};

// M X Mᵀ, from read(row, column) to write(row, column, value). Its gradient is the TRANSPOSED one.
// The loops are unrolled, so that the zeros of M cost nothing.
template <const auto& M, bool TRANSPOSED = false, class Read, class Write>
__attribute__((always_inline, flatten)) inline void transform(Read read, Write write) {
  constexpr long ROWS = std::size(M), COLUMNS = std::size(M[0]);
  constexpr long FROM = TRANSPOSED ? ROWS : COLUMNS, TO = TRANSPOSED ? COLUMNS : ROWS;
  const auto combined = [](long to, const vec* values) __attribute__((always_inline)) {
    vec sum = {};
#pragma GCC unroll 6
    for (long from = 0; from < FROM; from++) {
      const real factor = TRANSPOSED ? M[from][to] : M[to][from];
      if (factor != 0) sum += factor * values[from];
    }
    return sum;
  };
  vec half[TO][FROM];
#pragma GCC unroll 6
  for (long row = 0; row < FROM; row++) {
    vec values[FROM];
#pragma GCC unroll 6
    for (long column = 0; column < FROM; column++) values[column] = read(row, column);
#pragma GCC unroll 6
    for (long column = 0; column < TO; column++) half[column][row] = combined(column, values);
  }
#pragma GCC unroll 6
  for (long column = 0; column < TO; column++) {
    vec values[FROM];
#pragma GCC unroll 6
    for (long row = 0; row < FROM; row++) values[row] = half[column][row];
#pragma GCC unroll 6
    for (long row = 0; row < TO; row++) write(row, column, combined(row, values));
  }
}

// A matrix for each point, with `depth` vectors in a row. It starts with any values.
struct Matrices {
  long depth, size;  // the size is odd, so that the points do not compete for the cache's lines
  std::unique_ptr<vec[]> values;

  Matrices(long rows, long depth)
      : depth(depth), size(rows * depth | 1), values(new vec[POINTS * size]) {}
  vec* operator[](long point) const { return &values[point * size]; }

  auto reader(long row, long v) const {
    return [start = &values[row * depth + v], size = size](long i, long j) {
      return start[(i * PATCH + j) * size];
    };
  }

  auto writer(long row, long v) const {
    return [start = &values[row * depth + v], size = size](long i, long j, vec value) {
      start[(i * PATCH + j) * size] = value;
    };
  }
};

// So many rows and vectors of a product are summed at once, in the registers.
constexpr long SUM_ROWS = std::min(VECTOR_BYTES == 64 ? 8L : 4L, LANES), SUM_VECTORS = 3;

struct Factor {  // the left one, which is read a number at a time
  const real* start;
  long row_step, term_step;
};

template <long VECTORS>
inline void multiply_part(Factor left, const vec* right, long terms, long depth, bool adds,
                          vec* result) {
  vec sums[SUM_ROWS][VECTORS];
  for (long r = 0; r < SUM_ROWS; r++)
    for (long v = 0; v < VECTORS; v++) sums[r][v] = adds ? result[r * depth + v] : vec{};
  for (long k = 0; k < terms; k++, right += depth, left.start += left.term_step)
#pragma GCC unroll 8
    for (long r = 0; r < SUM_ROWS; r++)
      for (long v = 0; v < VECTORS; v++) sums[r][v] += left.start[r * left.row_step] * right[v];
  for (long r = 0; r < SUM_ROWS; r++)
    for (long v = 0; v < VECTORS; v++) result[r * depth + v] = sums[r][v];
}

// result = left · right, or the result `adds` that. It goes on to a multiple of SUM_ROWS.
static void multiply(Factor left, const vec* right, long rows, long terms, long depth, bool adds,
                     vec* result) {
  for (long v = 0, count; v < depth; v += count) {
    count = depth - v == 4 ? 2 : std::min(depth - v, SUM_VECTORS);
    const auto part = count == 3 ? multiply_part<3> : count == 2 ? multiply_part<2> : multiply_part<1>;
    for (long r = 0; r < rows; r += SUM_ROWS) {
      const Factor own = {left.start + r * left.row_step, left.row_step, left.term_step};
      part(own, right + v, terms, depth, adds, result + r * depth + v);
    }
  }
}
