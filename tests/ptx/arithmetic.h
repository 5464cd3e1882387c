// The instructions that compute each lane's result from that lane's sources.
//
// Approximate functions give the correctly rounded value, which is within the card's error.
#pragma once

#include <limits>
#include <utility>

#include "opcode.h"
#include "warp.h"

namespace ptx {

inline void expect_operands(const Instruction& instruction, size_t count) {
  if (instruction.operands.size() != count) fail("unknown form of this instruction");
}

template <typename F, typename Result, typename... Sources, size_t... kPlaces>
void apply(Warp& warp, const Instruction& instruction, Result (F::*)(Sources...) const,
           std::index_sequence<kPlaces...>) {
  expect_operands(instruction, 1 + sizeof...(Sources));
  const Operand* operands = instruction.operands.data();
  const Type* types = instruction.operation->types;
  [&](const Lanes<Sources>&... sources) {
    const auto result = [&](int lane) { return F{}(sources[lane]...); };
    warp.write(operands[0], types[0], Lanes<Result>::from(result));
  }(warp.read<Sources>(operands[1 + kPlaces], types[1 + kPlaces])...);
}

template <typename F, typename Result, typename... Sources>
constexpr auto places_of(Result (F::*)(Sources...) const) {
  return std::index_sequence_for<Sources...>{};
}

// The handler that applies a function to each lane. Its signature says how registers are read.
template <typename F>
Handler lanewise(F) {
  return [](Warp& warp, const Instruction& instruction) {
    apply(warp, instruction, &F::operator(), places_of(&F::operator()));
  };
}

// The same for both 16-bit floats of each lane. A function of fewer sources ignores the others.
template <typename F>
Handler pairwise(F) {
  return [](Warp& warp, const Instruction& instruction) {
    const auto& operands = instruction.operands;
    const Type type = instruction.operation->types[0];
    const auto source = [&](size_t place) {
      return widen(warp.bits(operands[std::min(place, operands.size() - 1)]), type.kind);
    };
    const Pairs a = source(1), b = source(2), c = source(3);
    warp.write(operands[0], type, Pairs::from([&](int i) { return F{}(a[i], b[i], c[i]); }));
  };
}

// Calls `action` with a value of the C++ type that holds `type`.
template <typename F>
Handler with_value_of(Type type, F action) {
  if (!type.is_integer()) return type.bits == 64 ? action(double{}) : action(float{});
  if (type.kind == Kind::kSigned) return type.bits == 64 ? action(i64{}) : action(i32{});
  return type.bits == 64 ? action(u64{}) : action(u32{});
}

// A third of all that attention runs, so it works on the registers in place.
inline void multiply_add(Warp& warp, const Instruction& instruction) {
  const Operand* operands = instruction.operands.data();
  const Register &a = warp.bits(operands[1]), &b = warp.bits(operands[2]);
  const Register& c = warp.bits(operands[3]);
  const auto result = [&](int lane) {
    return bits_of(std::fma(float_of(a[lane]), float_of(b[lane]), float_of(c[lane])));
  };
  warp.assign(operands[0].slot, Register::from(result));
}

// A number wins over a NaN, and -0 is below +0.
template <typename T>
T lesser(T a, T b) {
  return b != b || a < b || (a == b && std::signbit(a)) ? a : b;
}

// As a card does it: by the reciprocal, of a divisor that is first brought into its range.
inline float quick_quotient(float a, float b) {
  const float scale = std::fabs(b) > 0x1p126f ? 0.25f : std::fabs(b) < 0x1p-126f ? 0x1p24f : 1;
  return a * scale * (1 / (b * scale));
}

template <typename T>
Handler decode_float(Opcode& opcode, Operation& operation) {
  const bool is_approximate = opcode.take_one({"approx", "full"}) >= 0;
  if (opcode.is("add")) return lanewise([](T a, T b) { return a + b; });
  if (opcode.is("sub")) return lanewise([](T a, T b) { return a - b; });
  if (opcode.is("mul")) return lanewise([](T a, T b) { return a * b; });
  if (opcode.is("fma")) {
    const Type type = operation.types[0];
    if (type.bits == 32 && !type.flushes && !type.saturates) return multiply_add;
    return lanewise([](T a, T b, T c) { return std::fma(a, b, c); });
  }
  if (opcode.is("div")) {
    if (is_approximate) return lanewise([](float a, float b) { return quick_quotient(a, b); });
    return lanewise([](T a, T b) { return a / b; });
  }
  if (opcode.is("neg")) return lanewise([](T a) { return -a; });
  if (opcode.is("abs")) return lanewise([](T a) { return std::fabs(a); });
  if (opcode.is("copysign")) return lanewise([](T a, T b) { return std::copysign(b, a); });
  if (opcode.is("min") || opcode.is("max")) {
    operation.implied = opcode.take("NaN");
    operation.types[3] = kWord;
    if (opcode.is("min")) {
      return lanewise([](T a, T b, u32 keeps_nan) -> T {
        return keeps_nan && std::isunordered(a, b) ? NAN : lesser(a, b);
      });
    }
    return lanewise([](T a, T b, u32 keeps_nan) -> T {
      return keeps_nan && std::isunordered(a, b) ? NAN : -lesser(-a, -b);
    });
  }
  if (opcode.is("rcp")) return lanewise([](T a) { return 1 / a; });
  if (opcode.is("sqrt")) return lanewise([](T a) { return std::sqrt(a); });
  if (opcode.is("rsqrt")) return lanewise([](T a) -> T { return 1 / std::sqrt(double{a}); });
  if (opcode.is("ex2")) return lanewise([](float a) { return std::exp2(a); });
  if (opcode.is("lg2")) return lanewise([](float a) { return std::log2(a); });
  if (opcode.is("tanh")) return lanewise([](float a) { return std::tanh(a); });
  return nullptr;
}

// A sum or product in fp32 has so many more bits that rounding it again does no harm.
inline Handler decode_narrow_float(const Opcode& opcode) {
  if (opcode.is("add")) return pairwise([](float a, float b, float) { return a + b; });
  if (opcode.is("sub")) return pairwise([](float a, float b, float) { return a - b; });
  if (opcode.is("mul")) return pairwise([](float a, float b, float) { return a * b; });
  if (opcode.is("fma"))
    return pairwise([](float a, float b, float c) { return fma_to_odd(a, b, c); });
  if (opcode.is("neg")) return pairwise([](float a, float, float) { return -a; });
  if (opcode.is("abs")) return pairwise([](float a, float, float) { return std::fabs(a); });
  if (opcode.is("min")) return pairwise([](float a, float b, float) { return lesser(a, b); });
  if (opcode.is("max")) return pairwise([](float a, float b, float) { return -lesser(-a, -b); });
  return nullptr;
}

template <typename T>
T bit_field(T value, u32 start, u32 length) {
  constexpr u32 kBits = 8 * sizeof(T);
  const u32 end = std::min(start + length, kBits);
  if (!length) return 0;
  if (start >= kBits) return value < 0 ? -1 : 0;
  return static_cast<T>(value << (kBits - end)) >> (kBits - end + start);
}

// Signed overflow wraps, by the compiler's flag.
template <typename T>
Handler decode_integer(Opcode& opcode, Operation& operation) {
  using Bits = std::make_unsigned_t<T>;
  using Wide = std::conditional_t<std::is_signed_v<T>, i64, u64>;
  using Product = std::conditional_t<sizeof(T) == 4, Wide, __int128>;
  constexpr u32 kBits = 8 * sizeof(T);
  Type* types = operation.types;

  if (opcode.is("add")) return lanewise([](T a, T b) { return a + b; });
  if (opcode.is("sub")) return lanewise([](T a, T b) { return a - b; });
  if (opcode.is("mul") && opcode.take("hi")) {
    operation.implied = types[0].bits;
    types[3] = kWord;
    return lanewise([](T a, T b, u32 bits) -> T { return Product{a} * b >> bits; });
  }
  if ((opcode.is("mul") || opcode.is("mad")) && opcode.take("wide")) {
    types[0].bits = types[3].bits *= 2;
    if (opcode.is("mul")) return lanewise([](Wide a, Wide b) { return a * b; });
    return lanewise([](Wide a, Wide b, Wide c) { return a * b + c; });
  }
  if (opcode.is("mul") && opcode.take("lo")) return lanewise([](T a, T b) { return a * b; });
  if (opcode.is("mad") && opcode.take("lo"))
    return lanewise([](T a, T b, T c) { return a * b + c; });
  // A card does not trap on these, and idle lanes hold anything.
  if (opcode.is("div")) return lanewise([](T a, T b) -> T { return b ? Product{a} / b : -1; });
  if (opcode.is("rem")) return lanewise([](T a, T b) -> T { return b ? Product{a} % b : -1; });
  if (opcode.is("neg")) return lanewise([](T a) { return -a; });
  if (opcode.is("abs")) return lanewise([](T a) { return a < 0 ? -a : a; });
  if (opcode.is("min")) return lanewise([](T a, T b) { return a < b ? a : b; });
  if (opcode.is("max")) return lanewise([](T a, T b) { return a < b ? b : a; });
  if (opcode.is("and")) return lanewise([](Bits a, Bits b) { return a & b; });
  if (opcode.is("or")) return lanewise([](Bits a, Bits b) { return a | b; });
  if (opcode.is("xor")) return lanewise([](Bits a, Bits b) { return a ^ b; });
  if (opcode.is("not")) return lanewise([](Bits a) { return ~a; });

  types[2] = types[3] = kWord;  // counts of bits
  if (opcode.is("shl")) return lanewise([](T a, u32 n) -> T { return n < kBits ? a << n : 0; });
  if (opcode.is("shr"))
    return lanewise([](T a, u32 n) -> T { return n < kBits ? a >> n : -(a < 0); });
  if (opcode.is("bfe"))
    return lanewise([](T a, u32 at, u32 n) { return bit_field(a, at & 255, n & 255); });
  if (opcode.is("bfi")) {
    types[2] = types[1], types[4] = kWord;
    return lanewise([](Bits field, Bits base, u32 at, u32 n) -> Bits {
      if ((at &= 255) >= kBits) return base;
      const Bits mask = bit_field(~Bits{0}, 0, n & 255) << at;
      return (base & ~mask) | (field << at & mask);
    });
  }
  types[0] = kWord;
  if (opcode.is("popc")) return lanewise([](Bits a) -> u32 { return std::popcount(a); });
  if (opcode.is("clz")) return lanewise([](Bits a) -> u32 { return std::countl_zero(a); });
  return nullptr;
}

// Those that exist for 32 bits alone.
inline Handler decode_word(Opcode& opcode, Operation& operation) {
  if (opcode.is("prmt")) {
    return lanewise([](u32 a, u32 b, u32 selectors) {
      u32 result = 0;
      for (int place = 0; place < 4; ++place, selectors >>= 4) {
        const u32 byte = (selectors & 4 ? b : a) >> 8 * (selectors & 3) & 255;
        result |= (selectors & 8 ? 255 * (byte >> 7) : byte) << 8 * place;
      }
      return result;
    });
  }
  if (opcode.is("lop3")) {
    return lanewise([](u32 a, u32 b, u32 c, u32 table) {
      u32 result = 0;
      for (int row = 0; row < 8; ++row) {
        result |=
            -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
      }
      return result;
    });
  }
  if (opcode.is("shf")) {
    operation.implied = opcode.take_one({"wrap", "clamp"}) ? ~0u : 31;
    if (opcode.take_one({"l", "r"})) {
      return lanewise([](u32 low, u32 high, u32 n, u32 wrap) -> u32 {
        return (u64{high} << 32 | low) >> std::min(n & wrap, 32u);
      });
    }
    return lanewise([](u32 low, u32 high, u32 n, u32 wrap) -> u32 {
      return (u64{high} << 32 | low) << std::min(n & wrap, 32u) >> 32;
    });
  }
  return nullptr;
}

inline Handler decode_comparison(Opcode& opcode, Operation& operation) {
  enum : u32 { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };
  // A name's place is the set of relations for which it holds.
  int holds = opcode.take_one({"", "lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ",
                               "leu", "gtu", "neu", "geu"});
  if (holds < 0) holds = opcode.take_one({"", "lo", "", "ls", "hi", "", "hs"});
  operation.implied = holds;
  operation.types[0] = kPredicate, operation.types[3] = kWord;
  return with_value_of(operation.types[1], []<typename T>(T) {
    return lanewise([](T a, T b, u32 holds) -> u32 {
      return (holds & (a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered)) != 0;
    });
  });
}

inline Handler decode_selection(Operation& operation) {
  Type* types = operation.types;
  types[0] = types[1] = types[2] = types[0].bits == 64 ? kDoubleWord : kWord;
  types[3] = kPredicate;
  if (types[0].bits == 64) return lanewise([](u64 a, u64 b, u32 first) { return first ? a : b; });
  return lanewise([](u32 a, u32 b, u32 first) { return first ? a : b; });
}

// The first source goes to the upper half.
inline void convert_to_pair(Warp& warp, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  const auto upper = warp.read<float>(operands[1], kSingle);
  const auto lower = warp.read<float>(operands[2], kSingle);
  Pairs pairs;
  for (int lane = 0; lane < kLanes; ++lane) {
    pairs[2 * lane] = lower[lane], pairs[2 * lane + 1] = upper[lane];
  }
  warp.write(operands[0], instruction.operation->types[0], pairs);
}

template <typename To>
To nearest_in_range(double whole) {
  using Limits = std::numeric_limits<To>;
  if (whole != whole) return 0;
  if (whole >= static_cast<double>(Limits::max())) return Limits::max();
  return whole <= static_cast<double>(Limits::min()) ? Limits::min() : static_cast<To>(whole);
}

constexpr int kRoundings[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};

inline Handler decode_conversion(Opcode& opcode, Operation& operation) {
  const Type to = operation.types[0], from = operation.types[1];
  if (to.is_narrow_float() && to.bits == 32) return convert_to_pair;
  if (to.kind == Kind::kTensorFloat) return nullptr;
  const int to_whole = opcode.take_one({"rni", "rzi", "rmi", "rpi"});
  if (to_whole >= 0) operation.rounding = kRoundings[to_whole];
  return with_value_of(to, [&]<typename To>(To) {
    return with_value_of(from, [&]<typename From>(From) -> Handler {
      if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
        if (to.bits < 32) return nullptr;
        return lanewise([](From a) { return nearest_in_range<To>(std::nearbyint(a)); });
      } else {
        if constexpr (std::is_floating_point_v<From> && std::is_same_v<From, To>) {
          if (to_whole >= 0) return lanewise([](From a) { return std::nearbyint(a); });
        }
        return lanewise([](From a) { return static_cast<To>(a); });
      }
    });
  });
}

inline void run_with_rounding(Warp& warp, const Instruction& instruction) {
  std::fesetround(instruction.operation->rounding);
  instruction.operation->rounded(warp, instruction);
  std::fesetround(FE_TONEAREST);
}

inline Handler decode_by_type(Opcode& opcode, Operation& operation) {
  const Type type = operation.types[0];
  if (opcode.is("cvt")) return decode_conversion(opcode, operation);
  if (opcode.is("setp")) return decode_comparison(opcode, operation);
  if (opcode.is("selp")) return decode_selection(operation);
  if (type.is_narrow_float()) return decode_narrow_float(opcode);
  if (const Handler handler = decode_word(opcode, operation)) return handler;
  return with_value_of(type, [&]<typename T>(T) {
    if constexpr (std::is_integral_v<T>)
      return decode_integer<T>(opcode, operation);
    else
      return decode_float<T>(opcode, operation);
  });
}

inline Handler decode_arithmetic(Opcode& opcode, Operation& operation) {
  Type& result = operation.types[0];
  // The 16-bit floats are rounded to nearest alone, and neither flushed nor saturated.
  if (result.is_narrow_float()) {
    opcode.take("rn");
  } else {
    operation.rounding = kRoundings[std::max(0, opcode.take_one({"rn", "rz", "rm", "rp"}))];
    result.saturates = result.kind == Kind::kFloat && opcode.take("sat");
    const bool flushes = opcode.take("ftz");
    for (Type& type : operation.types) type.flushes = flushes;
  }
  operation.rounded = decode_by_type(opcode, operation);
  const bool is_directed = operation.rounded && operation.rounding != FE_TONEAREST;
  return is_directed ? run_with_rounding : operation.rounded;
}

}  // namespace ptx
