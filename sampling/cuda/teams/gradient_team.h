// The team that writes a gradient on a GPU: see sampling/rules/gradient.h.
#pragma once

#include "sampling/cuda/primitives/block.h"
#include "sampling/cuda/primitives/segment.h"
#include "sampling/rules/gradient.h"

namespace samedraw::cuda {

// What one block writes of a row.
inline constexpr int kGradientColumns = 4 * kThreads * kSegment;

struct GradientTeam : Block {
  SAMEDRAW_DEVICE static void map(const Row& row, Columns columns, const SoftmaxGradient& f,
                                  const OutRow& out) {
    const int first = first_aligned(columns, out);
    const SegmentReader<false> reader(
        static_cast<const char*>(row.data) + std::int64_t{first} * size_of(row.dtype), row.dtype,
        row.size - first);
    Fetched words{};
    const auto fetch = [&](int id) {
      if (id < columns.end) reader.fetch(id - first, words);
    };
    fetch(first + thread_index() * kSegment);
    const auto segment = [&](int id) {
      reader.align(id - first, words);
      Segment x = reader.decode(words);
      fetch(id + kThreads * kSegment);  // this thread's next
      SAMEDRAW_UNROLL
      for (float& value : x) value = f(value);
      return x;
    };
    write(columns, out, segment, [&](int id) { return f(row.stored(id)); });
  }

  SAMEDRAW_DEVICE static void clear(Columns columns, const OutRow& out) {
    if (columns.begin == columns.end) return;
    write(columns, out, [](int) { return Segment{}; }, [](int) { return 0.0F; });
  }

 private:
  SAMEDRAW_DEVICE static int first_aligned(Columns columns, const OutRow& out) {
    const auto bytes = (0 - reinterpret_cast<std::uintptr_t>(out.at(columns.begin))) % 16;
    return lesser(columns.begin + static_cast<int>(bytes) / size_of(out.dtype), columns.end);
  }

  // Whole segments go out in aligned vectors, and the few values before and after them one by one.
  // It has no barrier, since the ranges that a block maps and clears do not overlap.
  template <class Segments, class Values>
  SAMEDRAW_DEVICE static void write(Columns columns, const OutRow& out, Segments segment,
                                    Values value) {
    const int first = first_aligned(columns, out);
    const int end = first + ((columns.end - first) & -kSegment);
    SAMEDRAW_NO_UNROLL
    for (int id = first + thread_index() * kSegment; id < end; id += kThreads * kSegment) {
      const Segment x = segment(id);
      const auto word = [&](int i) {
        return out.dtype == DType::float32 ? bits_as<std::uint32_t>(x[i])
                                           : pack_halves(out.dtype, x[2 * i], x[2 * i + 1]);
      };
      auto* vectors = static_cast<uint4*>(out.at(id));
      SAMEDRAW_UNROLL
      for (int i = 0; i < size_of(out.dtype); ++i)
        vectors[i] = {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
    }
    const int head = first - columns.begin;
    const int id = thread_index() + (thread_index() < head ? columns.begin : end - head);
    if (id < columns.end) out.set(id, value(id));
  }
};

}  // namespace samedraw::cuda
