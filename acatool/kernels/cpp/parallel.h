// How work is shared out: channels over the lanes of the widest vector, and images over threads.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <new>
#include <optional>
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

struct Batch {
  long images, threads;

  long first_image(long thread) const { return images * thread / threads; }

  template <class Visit> void each_thread(Visit visit) const {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (long thread = 0; thread < threads; thread++) visit(thread);
  }

  // Calls visit(thread, image). A thread has the same images in every pass, and a pass that goes
  // `backwards` starts with those that the last one left in the cache.
  template <class Visit> void each_image(bool backwards, Visit visit) const {
    each_thread([&](long thread) {
      const long first = first_image(thread), end = first_image(thread + 1);
      for (long n = first; n < end; n++) visit(thread, backwards ? first + end - 1 - n : n);
    });
  }

  // Of planes that have a vector for each image.
  double sum_images(const Planes& sums, long channel) const {
    double sum = 0;
    for (long n = 0; n < images; n++) sum += sums[channel / LANES][n][channel % LANES];
    return sum;
  }
};

template <class Work> bool had_memory(Work work) {
  try {
    work();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

// Each thread clears its own working memory, which is then in its own cache. An exception cannot
// leave a parallel region, so it is thrown again afterwards.
template <class Memory, class Sizes> std::vector<Memory> for_each_thread(const Sizes& sizes) {
  std::vector<std::optional<Memory>> made(sizes.threads);
  sizes.each_thread([&](long thread) { had_memory([&] { made[thread].emplace(sizes); }); });
  std::vector<Memory> memories;
  for (std::optional<Memory>& own : made) {
    if (!own) throw std::bad_alloc();
    memories.push_back(std::move(*own));
  }
  return memories;
}

// Each image's mean, and its squares about that mean. A large mean costs them no digits.
class Moments {
 public:
  Moments(Batch batch, long channels)
      : batch(batch), channels(channels), means(vectors(channels), batch.images),
        squares(vectors(channels), batch.images) {}

  // Chan's update, with `count` values of an image that has had `earlier` ones.
  void add(long image, long v, const vec* values, long count, long earlier) {
    const vec mean = sum_over(count, [=](long p) { return values[p]; }) / real(count);
    const vec spread =
        sum_over(count, [=](long p) { return (values[p] - mean) * (values[p] - mean); });
    const vec gap = mean - means[v][image];
    const real share = real(count) / (earlier + count);
    means[v][image] += gap * share;
    squares[v][image] += spread + gap * (share * earlier) * gap;
  }

  // Each channel's mean over the batch, and then its variance.
  void write(long pixels, real* moments) const {
    for (long c = 0; c < channels; c++) {
      const double mean = batch.sum_images(means, c) / batch.images;
      double spread = batch.sum_images(squares, c) / pixels;
      for (long n = 0; n < batch.images; n++) {
        const double gap = means[c / LANES][n][c % LANES] - mean;
        spread += gap * gap;
      }
      moments[c] = mean;
      moments[channels + c] = spread / batch.images;
    }
  }

 private:
  Batch batch;
  long channels;
  Planes means, squares;
};
