// The widest vector that the processor has, and loads and stores of some of its lanes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <vector>

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr long VECTOR_BYTES = 64;
#elif defined(__AVX2__)
#include <immintrin.h>
constexpr long VECTOR_BYTES = 32;
#else
constexpr long VECTOR_BYTES = 16;
#endif

using whole = std::conditional_t<sizeof(real) == 4, int32_t, int64_t>;
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));
typedef whole places __attribute__((vector_size(VECTOR_BYTES)));
using Vectors = std::vector<vec>;

constexpr long LANES = VECTOR_BYTES / sizeof(real);
constexpr long STRIP = 8;  // pixels in flight: enough sums to hide the latency of a multiply-add

inline long rounded_up(long count, long step) { return (count + step - 1) / step * step; }
inline long vectors(long count) { return rounded_up(count, LANES) / LANES; }
inline real* scalars(vec* v) { return reinterpret_cast<real*>(v); }
inline const real* scalars(const vec* v) { return reinterpret_cast<const real*>(v); }

inline vec permuted(vec values, places from) {
#if defined(__clang__)
  vec result;
  for (long lane = 0; lane < LANES; lane++) result[lane] = values[from[lane]];
  return result;
#else
  return __builtin_shuffle(values, from);
#endif
}

// A run of lanes. The others load as 0, and their memory is never touched.
class Lanes {
 public:
  Lanes(long first, long count) : first(first), end(std::min(first + count, LANES)) {
#if defined(__AVX512F__)  // its masks count 32-bit words, so that they serve both precisions
    mask = (1u << end * sizeof(real) / 4) - (1u << first * sizeof(real) / 4);
#elif defined(__AVX2__)
    for (long lane = first; lane < end; lane++) mask[lane] = -1;
#endif
  }

  vec load(const real* p) const {
#if defined(__AVX512F__)
    return vec(_mm512_maskz_loadu_ps(mask, p));
#elif defined(__AVX2__)
    return vec(_mm256_maskload_ps(reinterpret_cast<const float*>(p), __m256i(mask)));
#else
    if (are_all()) return *reinterpret_cast<const unaligned*>(p);
    vec values = {};
    for (long lane = first; lane < end; lane++) values[lane] = p[lane];
    return values;
#endif
  }

  void store(real* p, vec values) const {
    if (are_all()) {  // masked stores are slow on some processors
      *reinterpret_cast<unaligned*>(p) = values;
      return;
    }
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(p, mask, __m512(values));
#elif defined(__AVX2__)
    _mm256_maskstore_ps(reinterpret_cast<float*>(p), __m256i(mask), __m256(values));
#else
    for (long lane = first; lane < end; lane++) p[lane] = values[lane];
#endif
  }

 private:
  bool are_all() const { return end - first == LANES; }

  long first, end;
#if defined(__AVX512F__)
  __mmask16 mask;
#elif defined(__AVX2__)
  places mask = {};
#endif
};

// Working memory. Plane v holds channels v·LANES and up, with one vector for each pixel.
struct Planes {
  long size;  // odd, so that the planes do not compete for the same lines of the cache
  Vectors values;

  Planes(long count, long pixels) : size(pixels | 1), values(count * size) {}
  vec* operator[](long v) { return &values[v * size]; }
  const vec* operator[](long v) const { return &values[v * size]; }
};

// The sum of term(p) for p < count, in four parts that do not wait for each other.
template <class Term> vec sum_over(long count, Term term) {
  vec parts[4] = {};
  long p = 0;
  for (; p + 4 <= count; p += 4)
    for (long j = 0; j < 4; j++) parts[j] += term(p + j);
  for (; p < count; p++) parts[0] += term(p);
  return (parts[0] + parts[1]) + (parts[2] + parts[3]);
}

// One vector of a tensor's channels, from some pixel on.
template <class Real> struct Column {
  Real* start;
  long pitch;
  Lanes lanes;

  Column(Real* tensor, long pitch, long channels, long pixel, long v)
      : start(tensor + pixel * pitch + v * LANES), pitch(pitch), lanes(0, channels - v * LANES) {}
  vec operator[](long p) const { return lanes.load(start + p * pitch); }
  void prefetch(long p) const { __builtin_prefetch(start + p * pitch, 0, 2); }
  void store(long p, vec values) const { lanes.store(start + p * pitch, values); }
};
