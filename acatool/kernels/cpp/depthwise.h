// The depthwise convolution of one plane, a strip of a row at a time.
//
// A canvas is a plane with a border of zeros, and with room for a row's last strip to overshoot.
#pragma once

#include "lanes.h"
#include "prefetch.h"

struct Window {
  long side, stride, dilation;
};

// Where the window is known to the compiler, neighbouring pixels share their loads.
template <long SIDE, long STRIDE, long DILATION> struct Fixed {
  static constexpr long side = SIDE, stride = STRIDE, dilation = DILATION;
};

template <class Work, class First, class... Others>
void with_one_of(Window window, Work work, First first, Others... others) {
  if (window.side == first.side && window.stride == first.stride &&
      window.dilation == first.dilation)
    work(first);
  else if constexpr (sizeof...(others))
    with_one_of(window, work, others...);
  else
    work(window);
}

template <class Work> void with_window(Window window, Work work) {
  with_one_of(window, work, Fixed<3, 1, 1>(), Fixed<5, 1, 1>(), Fixed<3, 1, 2>(), Fixed<5, 1, 2>(),
              Fixed<3, 2, 1>(), Fixed<5, 2, 1>(), Fixed<3, 2, 2>(), Fixed<5, 2, 2>(),
              Fixed<2, 2, 1>());
}

// How a window moves over a canvas.
struct Sweep {
  Window window;
  long width;          // of the output
  long pitch;          // between the canvas's rows
  long top, bottom;    // the canvas's rows outside [top, bottom) are all zero

  bool is_border(long row) const { return row < top || row >= bottom; }
};

// The output's rows [first, end), one after the other. It writes up to a strip past their end.
inline void filter(const Sweep sweep, const vec* weights, const vec* canvas, long first, long end,
                   vec* output, Prefetcher& ahead) {
  with_window(sweep.window, [=, &ahead](auto window) {
    for (long y = first; y < end; y++)
      for (long x = 0; x < sweep.width; x += STRIP) {
        ahead.step();
        vec sums[STRIP] = {};
#pragma GCC unroll 1
        for (long down = 0; down < window.side; down++) {
          const long row = y * window.stride + down * window.dilation;
          if (sweep.is_border(row)) continue;
          const vec* pixels = canvas + row * sweep.pitch + x * window.stride;
          for (long across = 0; across < window.side; across++)
            for (long j = 0; j < STRIP; j++)
              sums[j] += weights[down * window.side + across] *
                         pixels[j * window.stride + across * window.dilation];
        }
        for (long j = 0; j < STRIP; j++) output[(y - first) * sweep.width + x + j] = sums[j];
      }
  });
}

// The output's `gradient` has `height` rows, which are filled with zeros up to a whole strip.
inline void add_filter_gradient(const Sweep sweep, const vec* canvas, const vec* gradient,
                                long height, long gradient_pitch, vec* of_weights, Prefetcher& ahead) {
  constexpr long ABREAST = 5;  // taps that are summed at once
  with_window(sweep.window, [=, &ahead](auto window) {
    for (long down = 0; down < window.side; down++)
      for (long left = 0; left < window.side; left += ABREAST) {
        const long taps = std::min(ABREAST, window.side - left);
        vec sums[ABREAST][2] = {};  // of the even and the odd pixels
        for (long y = 0; y < height; y++) {
          const long row = y * window.stride + down * window.dilation;
          if (sweep.is_border(row)) continue;
          ahead.step();
          for (long x = 0; x < sweep.width; x += STRIP) {
            const vec* pixels = canvas + row * sweep.pitch + x * window.stride;
#pragma GCC unroll 8
            for (long j = 0; j < STRIP; j++)
#pragma GCC unroll 5
              for (long tap = 0; tap < taps; tap++)
                sums[tap][j % 2] += gradient[y * gradient_pitch + x + j] *
                                    pixels[j * window.stride + (left + tap) * window.dilation];
          }
        }
        for (long tap = 0; tap < taps; tap++)
          of_weights[down * window.side + left + tap] += sums[tap][0] + sums[tap][1];
      }
  });
}

// Adds each output's gradient to the pixels of its window. At stride 1, `filter` with the flipped
// weights does the same with far fewer stores.
inline void scatter(const Sweep sweep, const vec* weights, const vec* gradient, long height,
                    long gradient_pitch, vec* canvas) {
  with_window(sweep.window, [=](auto window) {
    for (long y = 0; y < height; y++)
      for (long x = 0; x < sweep.width; x += STRIP) {
        vec strip[STRIP];
        for (long j = 0; j < STRIP; j++) strip[j] = gradient[y * gradient_pitch + x + j];
#pragma GCC unroll 1
        for (long down = 0; down < window.side; down++) {
          const long row = y * window.stride + down * window.dilation;
          if (sweep.is_border(row)) continue;
          vec* pixels = canvas + row * sweep.pitch + x * window.stride;
          for (long across = 0; across < window.side; across++) {
            const vec weight = weights[down * window.side + across];
            for (long j = 0; j < STRIP; j++)
              pixels[j * window.stride + across * window.dilation] += weight * strip[j];
          }
        }
      }
  });
}
