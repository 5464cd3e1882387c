// From an opcode's text to its operation.
#pragma once

#include "matrices.h"

namespace ptx {

inline Handler decode_control(Opcode& opcode, Operation& operation) {
  if (opcode.is("trap")) return [](Warp&, const Instruction&) { fail("the kernel traps"); };
  if (opcode.is("bra")) operation.flow = Flow::kBranch;
  if (opcode.is("ret") || opcode.is("exit")) operation.flow = Flow::kExit;
  // Every write is seen at once, so a fence has nothing to do.
  if (opcode.take("proxy") && opcode.take("async")) opcode.take_space();
  return do_nothing;
}

// It has no handler if the opcode is unknown.
inline Operation decode(std::string_view text) {
  Opcode opcode(text);
  Operation operation;
  for (size_t i = 0; i < std::size(operation.types) && !opcode.types.empty(); ++i) {
    operation.types[i] = opcode.types[std::min(i, opcode.types.size() - 1)];
  }
  const auto is_among = [&](Names names) { return index_of(opcode.name, names) >= 0; };
  if (is_among({"bra", "ret", "exit", "trap", "fence", "membar"})) {
    operation.run = decode_control(opcode, operation);
  } else if (is_among({"mov", "cvta", "ld", "st", "atom", "red", "cp"})) {
    operation.run = decode_transfer(opcode, operation);
  } else if (is_among({"shfl", "vote", "redux", "bar", "barrier"})) {
    operation.run = decode_collective(opcode, operation);
  } else if (is_among({"ldmatrix", "stmatrix", "mma", "wgmma"})) {
    operation.run = decode_matrix(opcode, operation);
  } else {
    operation.run = decode_arithmetic(opcode, operation);
  }
  if (!opcode.is_used_up()) operation.run = nullptr;
  return operation;
}

// Whether it makes a block's writes visible to other blocks, or theirs to it.
inline bool is_fence(std::string_view text) {
  const auto has = [&](std::string_view part) { return text.find(part) != text.npos; };
  if (has(".cta") || has(".proxy")) return false;
  return text.starts_with("membar") || text.starts_with("fence") || has(".acq") || has(".release");
}

}  // namespace ptx
