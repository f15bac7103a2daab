// Work on a batch, an image at a time: the threads, and batch norm's sums over the images.
#pragma once

#include <cmath>
#include <new>
#include <optional>

#include "lanes.h"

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

template <class Value> Vectors per_channel(long channels, Value value) {
  Vectors result(vectors(channels));
  for (long c = 0; c < channels; c++) result[c / LANES][c % LANES] = value(c);
  return result;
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
