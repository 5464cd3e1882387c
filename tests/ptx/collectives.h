// The instructions by which lanes exchange values. The scheduler has brought those lanes together.
#pragma once

#include "transfers.h"

namespace ptx {

inline void do_nothing(Warp&, const Instruction&) {}

enum Shuffle { kUp, kDown, kButterfly, kIndexed };

// The sources are the value, a distance or a lane, the limits of a segment, and the members.
inline void shuffle(Warp& warp, const Instruction& instruction) {
  const Operand* sources = &instruction.operands[instruction.results];
  const int how = instruction.operation->mode;
  Register values{}, is_inside{};
  for_each_lane(warp.active, [&](int lane) {
    const int step = warp.bits(sources[1])[lane] & 31, limits = warp.bits(sources[2])[lane];
    const int segment = limits >> 8 & 31, bound = (lane & segment) | (limits & 31 & ~segment);
    const int choices[] = {lane - step, lane + step, lane ^ step,
                           (lane & segment) | (step & ~segment)};
    is_inside[lane] = how == kUp ? choices[how] >= bound : choices[how] <= bound;
    const int source = is_inside[lane] ? choices[how] : lane;
    if (!((warp.active & warp.bits(sources[3])[lane]) >> source & 1)) {
      fail("divergence: lane %d reads lane %d, which takes no part", lane, source);
    }
    values[lane] = warp.bits(sources[0])[source];
  });
  warp.assign(instruction.operands[0].slot, values);
  if (instruction.results == 2) warp.assign(instruction.operands[1].slot, is_inside);
}

enum Vote { kBallot, kAny, kAll };

inline void vote(Warp& warp, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  const u32 ayes = warp.lanes_where(operands[1]);
  const auto result = [&](int lane) -> u32 {
    const u32 voters = warp.bits(operands[2])[lane] & warp.active, ballot = ayes & voters;
    const int how = instruction.operation->mode;
    return how == kBallot ? ballot : how == kAny ? ballot != 0 : ballot == voters;
  };
  warp.assign(operands[0].slot, Register::from(result));
}

inline void reduce(Warp& warp, const Instruction& instruction) {
  const Operation& operation = *instruction.operation;
  const Register& values = warp.bits(instruction.operands[1]);
  Register totals = values;
  for_each_lane(warp.active, [&](int lane) {
    const u32 others = warp.bits(instruction.operands[2])[lane] & warp.active & ~(1u << lane);
    for_each_lane(others, [&](int other) {
      totals[lane] = fold(operation.mode, operation.types[0].kind, totals[lane], values[other]);
    });
  });
  warp.assign(instruction.operands[0].slot, totals);
}

// What a barrier makes of a predicate of all the block's threads.
enum Tally { kNoTally = -1, kCount, kAnyThread, kAllThreads };

inline Handler decode_collective(Opcode& opcode, Operation& operation) {
  operation.flow = Flow::kMembers;
  if (opcode.is("shfl")) {
    operation.mode = opcode.take_one({"up", "down", "bfly", "idx"});
    return shuffle;
  }
  if (opcode.is("vote")) {
    operation.mode = opcode.take_one({"ballot", "any", "all"});
    return operation.mode >= 0 ? vote : nullptr;
  }
  if (opcode.is("redux")) {
    operation.mode = take_fold(opcode);
    return operation.types[0].is_integer() ? reduce : nullptr;
  }
  if (!opcode.take("warp")) {
    operation.flow = Flow::kBarrier;
    operation.mode = opcode.take("red") ? opcode.take_one({"popc", "or", "and"}) : kNoTally;
  }
  return do_nothing;
}

}  // namespace ptx
