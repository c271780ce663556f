// Many uneven pieces in one launch: each is cut into tiles of one size, and blocks stride over the tiles.
#pragma once
#include <algorithm>

#include "checks.h"
#include "device.cuh"
#include "kernels.h"

namespace dpfast {

using std::int64_t;
using std::uint64_t;

constexpr int kUnroll = 4;                 // loads that a thread has in flight before its first store
constexpr int64_t kTileBytes = 16 * 1024;  // one pass of a block: 256 threads, 4 loads, 16 bytes

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

__device__ __forceinline__ int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// The widest access, up to 16 bytes, that divides everything or-ed into `bits`.
__host__ __device__ __forceinline__ int widest(uint64_t bits) {
  bits |= 16;
  return static_cast<int>(bits & (0 - bits));
}

// Calls `body` with a value of the type that is `width` bytes wide.
template <class Body>
__device__ __forceinline__ void with_unit(int width, Body body) {
  switch (width) {
    case 16: return body(uint4{});
    case 8: return body(uint64_t{});
    case 4: return body(std::uint32_t{});
    case 2: return body(std::uint16_t{});
    default: return body(std::uint8_t{});
  }
}

template <class Piece, int Capacity>
struct Tiles {
  Piece pieces[Capacity];
  std::uint32_t first_tile[Capacity + 1];  // enough for 4 Ti of elements
  int count;

  bool full() const { return count == Capacity; }

  void add(const Piece& piece, int64_t tiles) {
    require(tiles <= UINT32_MAX - first_tile[count], "the pieces are too large for one launch");
    pieces[count] = piece;
    first_tile[count + 1] = first_tile[count] + static_cast<std::uint32_t>(tiles);
    ++count;
  }

  __host__ __device__ __forceinline__ int64_t tiles() const { return first_tile[count]; }

  // The last piece that starts at or before `tile`, which passes over empty ones.
  __device__ __forceinline__ int find(int64_t tile) const {
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (first_tile[middle] <= tile) low = middle;
      else high = middle;
    }
    return low;
  }
};

template <class Table>
void run(void (*kernel)(Table), const Table& table, int64_t tiles, Launch launch) {
  if (!tiles) return;
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(tiles, launch.max_blocks));
  check(device::launch(kernel, blocks, reinterpret_cast<cudaStream_t>(launch.stream), table));
}

// Launches what a table holds, and empties it.
template <class Table>
void flush(void (*kernel)(Table), Table& table, Launch launch) {
  run(kernel, table, table.tiles(), launch);
  table.count = 0;
}

}  // namespace dpfast
