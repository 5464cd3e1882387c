// Rotary positions: one pass over the heads, in the order that the result has in memory.
#include <array>

#include "kernels.h"
#include "rows/tasks.h"

namespace ff::FF_ISA {
namespace {

// Takes every other lane of two vectors.
template <int Parity>
struct Alternate {
  static constexpr int at(int l) { return 2 * l + Parity; }
};

// Undoes that: interleaves one half of a with the same half of b.
template <int Half>
struct Interleave {
  static constexpr int at(int l) { return Half * kLanes / 2 + l / 2 + (l & 1) * kLanes; }
};

// A position on the three leading axes. Stepping spares the divisions, which rival a short row.
class Cursor {
 public:
  Cursor(const Tensor& out, Index row) : size_(out.size) {
    std::sort(axes_.begin(), axes_.end(),
              [&](int a, int b) { return out.stride[a] < out.stride[b]; });
    for (const int axis : axes_) at_[axis] = row % size_[axis], row /= size_[axis];
  }

  FF_INLINE void step() {
    for (const int axis : axes_) {
      if (++at_[axis] < size_[axis]) return;
      at_[axis] = 0;
    }
  }
  FF_INLINE Index offset(const Tensor& t) const {
    return at_[0] * t.stride[0] + at_[1] * t.stride[1] + at_[2] * t.stride[2];
  }
  FF_INLINE Row row(const Tensor& t) const {
    return {t.data + offset(t) * (t.dtype == DType::kFloat32 ? 4 : 2), t.dtype};
  }

 private:
  const Index* size_;
  std::array<int, 3> axes_ = {0, 1, 2};  // the fastest first
  Index at_[3];
};

template <bool Interleaved, class T>
FF_INLINE void rotate(const T* x, Row cosines, Row sines, float sign, Index pairs, T* out) {
  for_each_vector(pairs, [&](Index i, int count) FF_LAMBDA {
    // The elements of `count` pairs lie in two vectors.
    const Index first = Interleaved ? 2 * i : i, second = first + (Interleaved ? kLanes : pairs);
    const int in_first = Interleaved ? std::min(2 * count, kLanes) : count;
    const int in_second = 2 * count - in_first;
    const Vec p = load_floats(x + first, in_first);
    const Vec q = in_second ? load_floats(x + second, in_second) : Vec{};
    const Vec a = Interleaved ? shuffle<Alternate<0>>(p, q) : p;
    const Vec b = Interleaved ? shuffle<Alternate<1>>(p, q) : q;
    const Vec cos = cosines.load(i, count), sin = sines.load(i, count) * sign;
    const Vec u = a * cos - b * sin, v = b * cos + a * sin;
    store_floats(out + first, Interleaved ? shuffle<Interleave<0>>(u, v) : u, in_first);
    if (!in_second) return;
    store_floats(out + second, Interleaved ? shuffle<Interleave<1>>(u, v) : v, in_second);
  });
}

template <bool Interleaved, class T>
void rotate_rows(const RotaryProblem& p, const Tensor& out, Index first_row, Index end) {
  const Index pairs = p.cos.size[3], unrotated = out.data == p.x.data ? 0 : out.size[3] - 2 * pairs;
  const float sign = p.inverse ? -1 : 1;
  Cursor cursor(out, first_row);
  for (Index row = first_row; row < end; ++row, cursor.step()) {
    const T* const from = p.x.as<T>() + cursor.offset(p.x);
    T* const to = out.as<T>() + cursor.offset(out);
    rotate<Interleaved>(from, cursor.row(p.cos), cursor.row(p.sin), sign, pairs, to);
    if (unrotated) std::memcpy(to + 2 * pairs, from + 2 * pairs, unrotated * sizeof(T));
  }
}

}  // namespace

void rotary(const RotaryProblem& p, const Tensor& out, int threads) {
  const RowTasks tasks(out.size[0] * out.size[1] * out.size[2], out.size[3], threads);
  const auto run = with_elements(out.data, out.dtype, [&](auto* elements) {
    using T = std::remove_pointer_t<decltype(elements)>;
    return p.interleaved ? rotate_rows<true, T> : rotate_rows<false, T>;
  });
  run_tasks(tasks.count, tasks.threads, [&] {
    return [&](Index task) { run(p, out, tasks.first_row(task), tasks.first_row(task + 1)); };
  });
}

}  // namespace ff::FF_ISA
