// Between a channels-last tensor and planes, through the ReLU. The planes hold x's channels once
// for each stacked edge, with no gap between the copies.
#pragma once

#include <numeric>

#include "lanes.h"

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

// A batch norm, for one vector of channels. As it is made, it changes nothing.
struct Affine {
  vec mean = {}, gain = vec{} + 1, shift = {};

  vec operator()(vec value) const { return (value - mean) * gain + shift; }
};

class Copies {
 public:
  long period;  // after so many planes the same channels come again

  Copies(long inputs, long copies)
      : period(std::min(vectors(inputs * copies), inputs / std::gcd(inputs, LANES))),
        into_plane(vectors(inputs * copies)), into_x(vectors(inputs)) {
    for (long stacked = 0, count; stacked < inputs * copies; stacked += count) {
      const long own = stacked % inputs, lane = stacked % LANES, own_lane = own % LANES;
      count = std::min({inputs - own, LANES - lane, LANES - own_lane});
      into_plane[stacked / LANES].push_back({0, own - lane, Lanes(lane, count)});
      into_x[own / LANES].push_back({stacked / LANES, lane - own_lane, Lanes(own_lane, count)});
    }
  }

  // Plane v of relu(norm(x)), for `count` pixels. Only a single copy may have a norm.
  void read(const real* x, long pitch, long count, long v, const Affine norm, vec* plane) const {
    bool is_first = true;
    for (const Run run : into_plane[v]) {
      for (long p = 0; p < count; p++) {
        const vec value = norm(run.lanes.load(x + p * pitch + run.offset)), zero = {};
        plane[p] = (is_first ? zero : plane[p]) + (value < 0 ? zero : value);
      }
      is_first = false;
    }
  }

  // Vector v of norm(x)'s gradient, from its copies'. They start at pixel `from` of the planes.
  void write_gradient(const Planes& planes, long from, long count, long v, const Affine norm,
                      const Column<const real> x, const Column<real> of_x, bool adds) const {
    for (long p = 0; p < count; p += STRIP) {
      vec sums[STRIP] = {}, zero = {};
      for (const Run& run : into_x[v]) {
        const real* strip = scalars(planes[run.plane] + from + p) + run.offset;
        for (long j = 0; j < STRIP; j++) sums[j] += run.lanes.load(strip + j * LANES);
      }
      for (long j = 0; j < STRIP; j++)
        if (p + j < count) {
          const vec own = norm(x[p + j]) <= 0 ? zero : sums[j];
          of_x.store(p + j, adds ? of_x[p + j] + own : own);
        }
    }
  }

 private:
  struct Run {  // channels that lie side by side both in a plane and in a vector of x
    long plane, offset;  // where to load, so that they arrive in these lanes
    Lanes lanes;
  };
  std::vector<std::vector<Run>> into_plane, into_x;
};
