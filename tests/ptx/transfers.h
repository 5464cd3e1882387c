// The instructions that move data: between registers, to and from memory, and within memory.
#pragma once

#include "arithmetic.h"

namespace ptx {

// `mov` also joins the registers in braces into one, or splits one among them.
inline void move(Warp& warp, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  if (operands.size() == 2) {
    const u32 target = operands[0].slot, source = operands[1].slot;
    warp.assign(target, warp.registers[source]);
    if (operands[0].is_wide) warp.assign(target + 1, warp.registers[source + 1]);
    return;
  }
  const int parts = operands.size() - 1;
  const Type whole_type{Kind::kUnsigned, instruction.operation->types[0].bits};
  const Type part_type{Kind::kUnsigned, static_cast<u8>(whole_type.bits / parts)};
  if (instruction.results == 1) {
    Lanes<u64> whole{};
    for (int i = 0; i < parts; ++i) {
      const auto part = warp.read<u64>(operands[1 + i], part_type);
      for (int lane = 0; lane < kLanes; ++lane) whole[lane] |= part[lane] << i * part_type.bits;
    }
    return warp.write(operands[0], whole_type, whole);
  }
  const auto whole = warp.read<u64>(operands.back(), whole_type);
  for (int i = 0; i < parts; ++i) {
    const auto part = [&](int lane) { return whole[lane] >> i * part_type.bits; };
    warp.assign(operands[i].slot, Register::from(part));
  }
}

template <typename Element>
void load(Warp& warp, const Instruction& instruction) {
  static constexpr Element kNothing[4] = {};
  const int count = instruction.results, size = count * sizeof(Element);
  const Operation& operation = *instruction.operation;
  const Lanes<u64> addresses = warp.addresses(instruction.operands[count]);
  auto sources = Lanes<const void*>::from([](int) { return kNothing; });
  const auto locate = [&](Space space) __attribute__((always_inline)) {
    for (u32 lanes = warp.active; lanes; lanes &= lanes - 1) {
      const int lane = std::countr_zero(lanes);
      sources[lane] = warp.memory->read(space, addresses[lane], size, warp.first_thread + lane);
    }
  };
  operation.space == Space::kShared ? locate(Space::kShared) : locate(operation.space);

  for (int i = 0; i < count; ++i) {
    const Operand& target = instruction.operands[i];
    const auto element = [&](int lane) { return static_cast<const Element*>(sources[lane])[i]; };
    if (target.is_wide) {
      warp.write(target, kDoubleWord, Lanes<u64>::from(element));
    } else {
      warp.assign(target.slot, Register::from(element));
    }
  }
}

template <typename Element>
void store(Warp& warp, const Instruction& instruction) {
  const int count = instruction.operands.size() - 1;
  const Lanes<u64> addresses = warp.addresses(instruction.operands[0]);
  Element elements[kLanes][4];
  for (int i = 0; i < count; ++i) {
    const auto values = warp.read<u64>(instruction.operands[1 + i], kDoubleWord);
    for (int lane = 0; lane < kLanes; ++lane) elements[lane][i] = values[lane];
  }
  for_each_lane(warp.active, [&](int lane) {
    warp.memory->write(instruction.operation->space, addresses[lane], elements[lane],
                       count * sizeof(Element), warp.first_thread + lane);
  });
}

// The ways to fold values into one, for atomics and `redux`.
enum Fold { kAdd, kMin, kMax, kAnd, kOr, kXor, kExchange, kIncrement };

inline int take_fold(Opcode& opcode) {
  return opcode.take_one({"add", "min", "max", "and", "or", "xor", "exch", "inc"});
}

inline u32 fold(int how, Kind kind, u32 total, u32 value) {
  const bool is_less = kind == Kind::kSigned ? i32(value) < i32(total) : value < total;
  switch (how) {
    case kAdd:
      if (kind != Kind::kFloat) return total + value;
      return bits_of(flushed(flushed(float_of(total)) + flushed(float_of(value))));
    case kMin:
      return is_less ? value : total;
    case kMax:
      return is_less ? total : value;
    case kAnd:
      return total & value;
    case kOr:
      return total | value;
    case kXor:
      return total ^ value;
    case kExchange:
      return value;
    default:
      return total >= value ? 0 : total + 1;
  }
}

// `red` is `atom` without the result.
inline void update_atomically(Warp& warp, const Instruction& instruction) {
  expect_operands(instruction, instruction.results + 2);
  const Operation& operation = *instruction.operation;
  const Lanes<u64> addresses = warp.addresses(instruction.operands[instruction.results]);
  const Register& values = warp.bits(instruction.operands.back());
  Register before{};
  for_each_lane(warp.active, [&](int lane) {
    u8* place = warp.memory->update_atomically(operation.space, addresses[lane], sizeof(u32));
    u32& word = *reinterpret_cast<u32*>(place);
    before[lane] = word;
    word = fold(operation.mode, operation.types[0].kind, word, values[lane]);
  });
  if (instruction.results) warp.assign(instruction.operands[0].slot, before);
}

// The operands are the target, the source, the size, and perhaps how much of it is not zeros.
inline void start_copy(Warp& warp, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  const Lanes<u64> targets = warp.addresses(operands[0]), sources = warp.addresses(operands[1]);
  for_each_lane(warp.active, [&](int lane) {
    Copy copy{static_cast<u32>(targets[lane]), warp.bits(operands[2])[lane], {}};
    const u32 taken = warp.bits(operands.back())[lane];
    if (taken > copy.size) fail("it takes %u bytes for a copy of %u", taken, copy.size);
    Memory::check_alignment(copy.target, copy.size);
    if (taken) Memory::check_alignment(sources[lane], copy.size);
    const u32 step = taken == copy.size ? taken : 1;
    for (u32 at = 0; at < taken; at += step) {
      std::memcpy(copy.data + at, warp.memory->read(Space::kGlobal, sources[lane] + at, step),
                  step);
    }
    warp.memory->spoil(copy.target, copy.data, copy.size);
    warp.copies.back().push_back(copy);
  });
}

inline void commit_copies(Warp& warp, const Instruction&) { warp.copies.emplace_back(); }

// A copy lands as late as it may. `wait_all`, which has no operand, also commits.
inline void wait_for_copies(Warp& warp, const Instruction& instruction) {
  if (instruction.operands.empty()) commit_copies(warp, instruction);
  const u32 pending = instruction.operands.empty() ? 0 : warp.bits(instruction.operands[0])[0];
  for (; warp.copies.size() > pending + 1; warp.copies.pop_front()) {
    for (const Copy& copy : warp.copies.front()) {
      warp.memory->write(Space::kShared, copy.target, copy.data, copy.size);
    }
  }
}

inline Handler decode_copy(Opcode& opcode, Operation& operation) {
  if (opcode.take_space() != Space::kGeneric) {
    return opcode.take_space() != Space::kGeneric ? start_copy : nullptr;
  }
  operation.flow = Flow::kWarp;  // each thread has groups of its own, but they are kept by warp
  if (opcode.take("commit_group")) return commit_copies;
  return opcode.take_one({"wait_group", "wait_all"}) >= 0 ? wait_for_copies : nullptr;
}

inline Handler decode_address_conversion(Opcode& opcode, Operation& operation) {
  operation.implied = static_cast<u32>(opcode.take_space());
  if (opcode.take("to")) {
    return lanewise([](u64 address, u64 space) { return address - (space << kSpaceShift); });
  }
  return lanewise([](u64 address, u64 space) { return address + (space << kSpaceShift); });
}

inline Handler decode_transfer(Opcode& opcode, Operation& operation) {
  constexpr Handler kLoads[] = {load<u8>, load<u16>, load<u32>, load<u64>};
  constexpr Handler kSignedLoads[] = {load<std::int8_t>, load<std::int16_t>, load<i32>, load<u64>};
  constexpr Handler kStores[] = {store<u8>, store<u16>, store<u32>, store<u64>};
  if (opcode.is("mov")) return move;
  if (opcode.is("cvta")) return decode_address_conversion(opcode, operation);
  if (opcode.is("cp")) return opcode.take("async") ? decode_copy(opcode, operation) : nullptr;

  const Type type = operation.types[0];
  const int size = std::countr_zero(type.bits / 8u);
  operation.space = opcode.take_space();
  if (opcode.is("ld")) return (type.kind == Kind::kSigned ? kSignedLoads : kLoads)[size];
  if (opcode.is("st")) return kStores[size];
  operation.mode = take_fold(opcode);
  const bool is_known = operation.mode >= 0 && type.bits == 32 && !type.is_narrow_float();
  return is_known ? update_atomically : nullptr;
}

}  // namespace ptx
