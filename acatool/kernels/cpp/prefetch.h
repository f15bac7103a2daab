// Asking for memory a little at a time while the arithmetic runs. Otherwise the two take turns,
// and a pass waits for memory for a third of its time.
#pragma once

#include "lanes.h"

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
