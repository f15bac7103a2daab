// Sums of tensors side by side, and then a channel shuffle; see join.py.
#pragma once

#include "batch.h"
#include "copies.h"

namespace join {

constexpr long BAND = 64;  // pixels

struct Term : Batch {  // field for field as in cpu.py
  long height, width, x_pitch, first, channels;  // `first` is its place before the shuffle
  const real* x;
};

struct Arguments : Batch {
  long count, channels, groups;
  const Term* each;
  real* y;
};

struct Pick {  // the lanes that a vector of y takes from one plane
  long plane;
  places lanes, is_taken;
};

struct Layout : Arguments {
  long depth = vectors(channels), pixels = each->height * each->width;
  std::vector<std::vector<Pick>> picks = std::vector<std::vector<Pick>>(depth);

  explicit Layout(const Arguments& arguments) : Arguments(arguments) {
    for (long c = 0; c < channels; c++) {
      const long source = c % groups * (channels / groups) + c / groups;
      std::vector<Pick>& own = picks[c / LANES];
      auto pick = std::find_if(own.begin(), own.end(),
                               [&](const Pick& one) { return one.plane == source / LANES; });
      if (pick == own.end()) pick = own.insert(pick, Pick{source / LANES, {}, {}});
      pick->lanes[c % LANES] = source % LANES;
      pick->is_taken[c % LANES] = -1;
    }
  }
};

struct Memory : Planes {
  explicit Memory(const Layout& u) : Planes(u.depth, BAND) {}
};

static void add(const Term& term, long start, long count, Planes& sums) {
  for (long c = term.first, end = term.first + term.channels; c < end; c += LANES - c % LANES) {
    const Lanes lanes(c % LANES, end - c);
    const real* x = term.x + start * term.x_pitch + (c - c % LANES - term.first);
    vec* plane = sums[c / LANES];
    for (long p = 0; p < count; p++) {
      __builtin_prefetch(x + (p + BAND) * term.x_pitch + c % LANES, 0, 2);
      plane[p] += lanes.load(x + p * term.x_pitch);
    }
  }
}

static void write(const Layout& u, long start, long count, const Planes& sums) {
  for (long v = 0; v < u.depth; v++) {
    const Column<real> y(u.y, u.channels, u.channels, start, v);
    for (long p = 0; p < count; p++) {
      y.prefetch(p + BAND);
      vec value = {};
      for (const Pick& pick : u.picks[v])
        value = pick.is_taken ? permuted(sums[pick.plane][p], pick.lanes) : value;
      y.store(p, value);
    }
  }
}

static void forward(const Layout& u) {
  auto memories = for_each_thread<Memory>(u);
  u.each_image(false, [&](long thread, long n) {
    Planes& sums = memories[thread];
    for (long start = n * u.pixels, end = start + u.pixels; start < end; start += BAND) {
      const long count = std::min(BAND, end - start);
      std::fill(sums.values.begin(), sums.values.end(), vec{});
      for (long t = 0; t < u.count; t++) add(u.each[t], start, count, sums);
      write(u, start, count, sums);
    }
  });
}

}  // namespace join
