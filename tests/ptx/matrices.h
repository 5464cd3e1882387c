// The tensor cores' instructions.
//
// All of them deal in fragments. A fragment is one register of the whole warp, seen as a matrix of
// 8 rows of 16 bytes: four lanes in turn hold a row.
#pragma once

#include "collectives.h"

namespace ptx {

constexpr int kFragmentRows = 8, kRowBytes = 16;

inline Register transposed(const Register& fragment) {
  const auto& halves = reinterpret_cast<const Halves&>(fragment);
  return std::bit_cast<Register>(Halves::from([&](int i) { return halves[i % 8 * 8 + i / 8]; }));
}

template <typename F>
Register load_fragment(Warp& warp, bool transposes, F address_of_row) {
  Register fragment;
  for (int row = 0; row < kFragmentRows; ++row) {
    const u8* bytes = warp.memory->read(Space::kShared, address_of_row(row), kRowBytes);
    std::memcpy(&fragment[4 * row], bytes, kRowBytes);
  }
  return transposes ? transposed(fragment) : fragment;
}

// Lanes 8i to 8i + 7 address the rows of fragment i.
inline void load_matrices(Warp& warp, const Instruction& instruction) {
  const Lanes<u64> rows = warp.addresses(instruction.operands.back());
  for (int i = 0; i < instruction.results; ++i) {
    const auto address = [&](int row) { return rows[kFragmentRows * i + row]; };
    warp.assign(instruction.operands[i].slot,
                load_fragment(warp, instruction.operation->mode, address));
  }
}

inline void store_matrices(Warp& warp, const Instruction& instruction) {
  const Lanes<u64> rows = warp.addresses(instruction.operands[0]);
  for (size_t i = 0; i + 1 < instruction.operands.size(); ++i) {
    const Register& given = warp.bits(instruction.operands[1 + i]);
    const Register fragment = instruction.operation->mode ? transposed(given) : given;
    for (int row = 0; row < kFragmentRows; ++row) {
      warp.memory->write(Space::kShared, rows[kFragmentRows * i + row], &fragment[4 * row],
                         kRowBytes);
    }
  }
}

// D[16][8] = A[16][depth] B[depth][8] + C. Products are exact, and their sum is rounded once.
class Product {
 public:
  explicit Product(Kind kind) : kind_(kind), columns_(kind == Kind::kTensorFloat ? 4 : 8) {}

  // A's fragments go down first, and then across.
  void set_left(int index, const Register& fragment) {
    const Pairs values = elements(fragment);
    for (int row = 0; row < kFragmentRows; ++row) {
      double* target = &left_[index % 2 * kFragmentRows + row][index / 2 * columns_];
      std::copy_n(&values[row * columns_], columns_, target);
    }
    depth_ = (index / 2 + 1) * columns_;
  }

  // A row of B's fragment is a piece of a column of B.
  void set_right(int index, const Register& fragment) {
    const Pairs values = elements(fragment);
    for (int k = 0; k < columns_; ++k) {
      for (int n = 0; n < 8; ++n) right_[index * columns_ + k][n] = values[n * columns_ + k];
    }
  }

  // C and D are four registers, or null for zeros. Two in turn hold 8 rows, by alternate columns.
  void accumulate(Warp& warp, const Operand* d, const Operand* c) const {
    for (int half = 0; half < 2; ++half) {
      Lanes<double, 2 * kLanes> sums{};
      for (int lane = 0; c && lane < kLanes; ++lane) {
        sums[2 * lane] = float_of(warp.bits(c[2 * half])[lane]);
        sums[2 * lane + 1] = float_of(warp.bits(c[2 * half + 1])[lane]);
      }
      for (int k = 0; k < depth_; ++k) {
        for (int row = 0; row < kFragmentRows; ++row) {
          const double factor = left_[half * kFragmentRows + row][k];
          for (int n = 0; n < 8; ++n) sums[8 * row + n] += factor * right_[k][n];
        }
      }
      const Pairs rounded = Pairs::from([&](int i) { return truncated(sums[i]); });
      for (int odd = 0; odd < 2; ++odd) {
        const auto element = [&](int lane) { return bits_of(rounded[2 * lane + odd]); };
        warp.assign(d[2 * half + odd].slot, Register::from(element));
      }
    }
  }

 private:
  Pairs elements(const Register& fragment) const {
    if (kind_ != Kind::kTensorFloat) return widen(fragment, kind_);
    return Pairs::from([&](int i) { return from_tensor_float(fragment[i % kLanes]); });
  }

  Kind kind_;
  int columns_, depth_ = 0;  // the first of a fragment
  double left_[16][16], right_[16][8];
};

// The operands are D, A, B and C. A has twice B's fragments.
inline void multiply(Warp& warp, const Instruction& instruction) {
  const int steps = (instruction.operands.size() - 8) / 3;
  const Operand *d = instruction.operands.data(), *a = d + 4, *b = a + 2 * steps, *c = b + steps;
  Product product(instruction.operation->types[1].kind);
  for (int i = 0; i < 2 * steps; ++i) product.set_left(i, warp.bits(a[i]));
  for (int i = 0; i < steps; ++i) product.set_right(i, warp.bits(b[i]));
  product.accumulate(warp, d, c);
}

// An operand of `wgmma` in shared memory, as the PTX ISA's matrix descriptor lays it out.
class SharedMatrix {
 public:
  SharedMatrix(u64 descriptor, bool is_transposed)
      : start_(field(descriptor, 0)),
        leading_(field(descriptor, 16)),
        stride_(field(descriptor, 32)),
        span_(descriptor >> 62 ? 16 >> (descriptor >> 62) : 1),
        is_transposed_(is_transposed) {
    if (descriptor >> 49 & 7) fail("unknown form of a descriptor: it has a base offset");
  }

  // The fragment that is `outer` fragments along m or n, and `inner` along k.
  Register fragment(Warp& warp, u32 outer, u32 inner) const {
    u32 first = start_;
    if (span_ == 1) {
      first += outer * stride_ + inner * leading_;
    } else if (is_transposed_) {
      first += outer % span_ + outer / span_ * leading_ + inner * stride_;
    } else {
      first += outer * stride_ + inner;
    }
    return load_fragment(warp, is_transposed_, [&](u32 row) {
      const u32 place = first + row * span_;
      return (place ^ place / 8 % span_) * kRowBytes;
    });
  }

 private:
  static u32 field(u64 descriptor, int shift) { return descriptor >> shift & 0x3fff; }

  u32 start_, leading_, stride_, span_;  // in units of 16 bytes; the span is that of the swizzle
  bool is_transposed_;
};

// Each warp of a group of four computes its 16 rows, at once. After D come A's four registers or
// its descriptor, B's descriptor, whether to add D, two signs, and for 16-bit types whether each
// matrix in shared memory is transposed.
inline void multiply_in_group(Warp& warp, const Instruction& instruction) {
  const Kind kind = instruction.operation->types[1].kind;
  const Operand *d = instruction.operands.data(), *a = d + instruction.results;
  const bool a_is_shared = instruction.operands.size() - instruction.results < 8;
  const Operand* b = a + (a_is_shared ? 1 : 4);
  const auto uniform = [&](const Operand& operand) {
    return warp.read<u64>(operand, kDoubleWord)[0];
  };
  const auto matrix = [&](const Operand& descriptor, int flag) {
    return SharedMatrix(uniform(descriptor), kind != Kind::kTensorFloat && uniform(b[flag]));
  };
  if (uniform(b[2]) != 1 || uniform(b[3]) != 1) fail("unknown form of wgmma: it negates a matrix");

  Product product(kind);
  const int first = warp.first_thread / kLanes % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    product.set_left(
        i, a_is_shared ? matrix(*a, 4).fragment(warp, first + i % 2, i / 2) : warp.bits(a[i]));
  }
  const SharedMatrix right = matrix(*b, 4 + a_is_shared);
  const bool adds = warp.lanes_where(b[1]);
  for (int panel = 0; panel < instruction.results / 4; ++panel) {
    for (int i = 0; i < 2; ++i) product.set_right(i, right.fragment(warp, panel, i));
    product.accumulate(warp, d + 4 * panel, adds ? d + 4 * panel : nullptr);
  }
}

inline Handler decode_matrix(Opcode& opcode, Operation& operation) {
  operation.flow = Flow::kWarp;
  if (opcode.is("ldmatrix") || opcode.is("stmatrix")) {
    if (!opcode.take("m8n8") || opcode.take_space() != Space::kShared) return nullptr;
    operation.mode = opcode.take("trans");
    return opcode.is("ldmatrix") ? load_matrices : store_matrices;
  }
  if (opcode.take_one({"fence", "commit_group", "wait_group"}) >= 0) return do_nothing;
  if (operation.types[0].kind != Kind::kFloat || operation.types[1].is_integer()) return nullptr;
  if (opcode.take("mma_async")) return opcode.take_shape("m64n") ? multiply_in_group : nullptr;
  return opcode.take("row") && opcode.take("col") && opcode.take_shape("m16n8k") ? multiply
                                                                                 : nullptr;
}

}  // namespace ptx
