// A plain read of memory, to measure the limit on decoding.
#pragma once

#include "simd/vector.h"

namespace longstride {
namespace {

uint32_t read_memory(const uint8_t* data, size_t bytes, int streams) {
  const size_t length = bytes / streams / kLine * kLine;
  Words seen{};
  for (size_t at = 0; at < length; at += kLine) {
    for (int stream = 0; stream < streams; ++stream) {
      const uint8_t* line = data + stream * length + at;
      __builtin_prefetch(line + 2048);
      LS_UNROLL for (size_t i = 0; i < kLine; i += sizeof(Words)) seen ^= load<Words>(line + i);
    }
  }
  uint32_t folded = 0;
  for (int lane = 0; lane < kLanes; ++lane) folded ^= seen[lane];
  return folded;
}

}  // namespace
}  // namespace longstride
