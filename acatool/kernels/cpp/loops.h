// The inner loops of a separable block: the depthwise convolution, and then the pointwise one.
#pragma once

#include "parallel.h"

// Asks for memory a little at a time while the arithmetic runs. Otherwise the two take turns, and
// a pass waits for memory for a third of its time.
class Prefetcher {
 public:
  // Pixels of a channels-last tensor that will soon be read or written. They may lie past its end.
  void want(const real* tensor, long pitch, long channels, long first, long pixels) {
    if (!tensor) return;
    const uintptr_t start = reinterpret_cast<uintptr_t>(tensor) + first * pitch * sizeof(real);
    const long bytes = sizeof(real), gap = (pitch - channels) * bytes;
    if (gap < LINE) add(start, LINE, pixels * pitch * bytes / LINE);
    else
      for (long offset = 0; offset < channels * bytes; offset += LINE)
        add(start + offset, pitch * bytes, pixels);
  }

  void forget() { streams = current = 0; }

  // To be called after about a hundred multiply-adds.
  void step() {
    if (current == streams) return;
    Stream& stream = wanted[current];
    for (long line = 0; line < LINES_A_STEP; line++)
      __builtin_prefetch(reinterpret_cast<const void*>(stream.at + line * stream.stride), 0, 2);
    stream.at += LINES_A_STEP * stream.stride;
    stream.lines -= LINES_A_STEP;
    if (stream.lines <= 0) current++;
  }

 private:
  static constexpr long LINE = 64, LINES_A_STEP = 8, MOST_STREAMS = 32;

  struct Stream {
    uintptr_t at;
    long stride, lines;
  };

  void add(uintptr_t start, long stride, long lines) {
    if (streams < MOST_STREAMS) wanted[streams++] = {start, stride, lines};
  }

  Stream wanted[MOST_STREAMS];
  long streams = 0, current = 0;
};

// The depthwise convolution works on one plane, a strip of a row at a time.
// A canvas is a plane with a border of zeros, and with room for a row's last strip to overshoot.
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

// The pointwise convolution of a band of pixels: a product with a block-diagonal matrix.
class Matrix {
 public:
  Matrix(long inputs, long outputs, long groups)
      : group_inputs(inputs / groups), group_outputs(outputs / groups),
        is_packed(group_inputs == group_outputs && group_inputs < LANES &&
                  LANES % group_inputs == 0),
        values(vectors(outputs), is_packed ? group_inputs : rounded_up(inputs, LANES)) {
    for (long first = 0; first < outputs; first += LANES) {
      const long last = std::min(first + LANES, outputs) - 1;
      reaches.push_back({first / group_outputs * group_inputs,
                         (last / group_outputs + 1) * group_inputs});
    }
    for (long lane = 0; lane < LANES; lane++) group_starts[lane] = lane - lane % group_inputs;
  }

  real& at(long input, long output) {
    const long row = is_packed ? input % group_inputs : input;
    return scalars(values[output / LANES] + row)[output % LANES];
  }

  // It goes on to the end of the last strip.
  void multiply(const Planes& band, long pixels, Planes& result, Prefetcher& ahead) const {
    for (size_t v = 0; v < reaches.size(); v++)
      if (is_packed) multiply_packed(values[v], band[v], pixels, result[v], ahead);
      else multiply_dense(values[v], reaches[v], band, pixels, result[v], ahead);
  }

  void add_gradient(const Planes& band, const Planes& of_result, long pixels, Prefetcher& ahead) {
    for (size_t v = 0; v < reaches.size(); v++)
      if (is_packed) add_packed_gradient(band[v], of_result[v], pixels, values[v], ahead);
      else add_dense_gradient(reaches[v], band, of_result[v], pixels, values[v], ahead);
  }

 private:
  struct Reach {  // the inputs that reach a vector of outputs
    long first, end;
  };

  // Channel i of pixel p; the next pixel's is a vector further on.
  static const real* channel(const Planes& band, size_t i, long p) {
    return scalars(band[i / LANES] + p) + i % LANES;
  }

  static void multiply_dense(const vec* weights, Reach reach, const Planes& band, long pixels,
                             vec* result, Prefetcher& ahead) {
    for (long p = 0; p < pixels; p += STRIP) {
      vec sums[STRIP] = {};
      for (long i = reach.first; i < reach.end;) {
        ahead.step();
        const real* input = channel(band, i, p);
        for (const long end = std::min(rounded_up(i + 1, LANES), reach.end); i < end; i++, input++)
          for (long j = 0; j < STRIP; j++) sums[j] += input[j * LANES] * weights[i];
      }
      for (long j = 0; j < STRIP; j++) result[p + j] = sums[j];
    }
  }

  static void add_dense_gradient(Reach reach, const Planes& band, const vec* gradient, long pixels,
                                 vec* of_weights, Prefetcher& ahead) {
    constexpr long ABREAST = std::min(STRIP, LANES);  // inputs that are summed at once
    for (long i = reach.first - reach.first % ABREAST; i < reach.end; i += ABREAST) {
      const real* inputs = channel(band, i, 0);
      vec sums[ABREAST] = {};
      for (long p = 0; p < pixels; p++) {
        if (p % (2 * STRIP) == 0) ahead.step();
        for (long j = 0; j < ABREAST; j++) sums[j] += inputs[p * LANES + j] * gradient[p];
      }
      for (long j = 0; j < ABREAST; j++) of_weights[i + j] += sums[j];
    }
  }

  // Several groups share a vector, as narrow stacked edges do. Row k then holds each group's k-th
  // input, and a permutation brings that to the group's lanes, so no zeros are multiplied.
  void multiply_packed(const vec* weights, const vec* band, long pixels, vec* result,
                       Prefetcher& ahead) const {
    for (long p = 0; p < pixels; p += STRIP) {
      ahead.step();
      vec sums[STRIP] = {};
      for (whole k = 0; k < group_inputs; k++)
        for (long j = 0; j < STRIP; j++)
          sums[j] += permuted(band[p + j], group_starts + k) * weights[k];
      for (long j = 0; j < STRIP; j++) result[p + j] = sums[j];
    }
  }

  void add_packed_gradient(const vec* band, const vec* gradient, long pixels, vec* of_weights,
                           Prefetcher& ahead) const {
    for (whole k = 0; k < group_inputs; k++) {
      ahead.step();
      const places from = group_starts + k;
      of_weights[k] +=
          sum_over(pixels, [=](long p) { return permuted(band[p], from) * gradient[p]; });
    }
  }

  long group_inputs, group_outputs;
  bool is_packed;
  Planes values;  // a plane for each vector of outputs, with a row for each input
  std::vector<Reach> reaches;
  places group_starts;
};
