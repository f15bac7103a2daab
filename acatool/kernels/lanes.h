// The widest vector that the processor has, and loads and stores of its first few lanes.

#include <algorithm>
#include <cstring>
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

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
using Vectors = std::vector<vec>;
constexpr long LANES = VECTOR_BYTES / sizeof(real);

inline long vectors(long count) { return (count + LANES - 1) / LANES; }
inline real* scalars(vec* v) { return reinterpret_cast<real*>(v); }
inline const real* scalars(const vec* v) { return reinterpret_cast<const real*>(v); }

// Masks count 32-bit words, so that they serve both precisions.
#if defined(__AVX512F__)
inline __mmask16 mask(long count) { return (1u << count * sizeof(real) / 4) - 1; }
inline vec load_part(const real* p, long count) {
  return vec(_mm512_maskz_loadu_ps(mask(count), p));
}
inline void store_part(real* p, vec v, long count) {
  _mm512_mask_storeu_ps(p, mask(count), __m512(v));
}
#elif defined(__AVX2__)
inline __m256i mask(long count) {
  const __m256i words = _mm256_set1_epi32(count * sizeof(real) / 4);
  return _mm256_cmpgt_epi32(words, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
inline vec load_part(const real* p, long count) {
  return vec(_mm256_maskload_ps(reinterpret_cast<const float*>(p), mask(count)));
}
inline void store_part(real* p, vec v, long count) {
  _mm256_maskstore_ps(reinterpret_cast<float*>(p), mask(count), __m256(v));
}
#else
inline vec load_part(const real* p, long count) {
  vec v = {};
  for (long i = 0; i < count; i++) v[i] = p[i];
  return v;
}
inline void store_part(real* p, vec v, long count) {
  for (long i = 0; i < count; i++) p[i] = v[i];
}
#endif

typedef real unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));

// `count` is how many values are left at p, and may be more than a vector holds.
inline vec load(const real* p, long count) {
  return count < LANES ? load_part(p, count) : *reinterpret_cast<const unaligned*>(p);
}
inline void store(real* p, vec v, long count) {
  if (count < LANES) store_part(p, v, count);
  else *reinterpret_cast<unaligned*>(p) = v;
}
