// A kernel as the interpreter runs it: instructions whose opcodes are decoded, and whose operands
// are slots in a warp's registers.
#pragma once

#include <cfenv>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace ptx {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i32 = std::int32_t;
using i64 = std::int64_t;

constexpr int kLanes = 32;
constexpr u32 kAllLanes = ~0u;

// What a card would refuse or leave undefined, or PTX that the interpreter does not know.
struct Fault {
  std::string message;
};

[[noreturn, gnu::cold, gnu::format(printf, 1, 2)]] inline void fail(const char* format, ...) {
  char message[1024];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw Fault{message};
}

enum class Kind : u8 { kUnsigned, kSigned, kFloat, kHalf, kBFloat, kTensorFloat };

struct Type {
  Kind kind = Kind::kUnsigned;
  u8 bits = 32;            // a 16-bit kind with 32 is a pair
  bool flushes = false;    // subnormal numbers to zero
  bool saturates = false;  // to [0, 1]

  bool is_integer() const { return kind <= Kind::kSigned; }
  bool is_narrow_float() const { return kind == Kind::kHalf || kind == Kind::kBFloat; }
};

constexpr Type kPredicate{Kind::kUnsigned, 1}, kWord{Kind::kUnsigned, 32};
constexpr Type kDoubleWord{Kind::kUnsigned, 64}, kSingle{Kind::kFloat, 32};

// A generic address has its space in the top bits. A global one is an address of the host.
enum class Space : u8 { kGlobal, kShared, kLocal, kParameter, kGeneric };
constexpr int kSpaceShift = 60;

enum class Flow : u8 {
  kAlone,    // each lane on its own
  kMembers,  // waits for the lanes that its last operand names
  kWarp,     // waits for all 32 lanes
  kBarrier,  // waits for the block
  kBranch,
  kExit,
};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&);

// What an opcode, such as `mul.wide.s32`, does.
struct Operation {
  Handler run = nullptr;
  Flow flow = Flow::kAlone;
  Type types[5];  // of the result, and of each source
  Space space = Space::kGeneric;
  int mode = 0;                // for the handler to read
  std::optional<u32> implied;  // a constant that the handler gets as a last source
  int rounding = FE_TONEAREST;
  Handler rounded = nullptr;  // what `run` calls, where the rounding is another
};

struct Operand {
  u32 slot = 0;
  i32 offset = 0;           // of an address
  bool is_wide = false;     // the next slot holds bits 32 to 63
  bool is_negated = false;  // of a predicate
};

struct Instruction {
  const Operation* operation = nullptr;
  std::optional<Operand> guard;
  std::vector<Operand> operands;  // with the braces taken away
  int results = 0;                // the operands before the first comma, unless they are an address
  int target = 0;                 // of a branch
  int line = 0;
};

// These have the first slots.
constexpr const char* kSpecialRegisters[] = {
    "%laneid",  "%tid.x",   "%tid.y",   "%tid.z",    "%ntid.x",   "%ntid.y",  "%ntid.z",
    "%ctaid.x", "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z"};

struct Program {
  std::vector<std::string> lines;
  std::map<std::string, Operation> operations;
  std::vector<Instruction> code;
  std::map<u64, u32> constants;  // each value's wide slot
  u32 slots = 0;
  u32 parameter_bytes = 0, static_shared_bytes = 0, local_bytes = 0;
  u32 required_threads = 0, most_threads = 1024;
  bool has_fences = false;  // by which its blocks may hand each other data
};

}  // namespace ptx
